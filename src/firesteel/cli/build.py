"""`firesteel build`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from firesteel.cli import description, options, terminal
from firesteel.cli.building import Recipe, takes_recipe
from firesteel.cli.destinations import check_destination, file_path
from firesteel.errors import FileError, ModelError


@takes_recipe
def command(
    recipe: Recipe,
    model: options.ModelPath,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="ENGINE", parser=file_path, help="The file to write."
        ),
    ],
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print no summary.")] = False,
) -> None:
    """Compile a model into an engine file."""
    start = time.perf_counter()
    check_destination(output, [model, *recipe.files()])
    if description.is_engine(model):
        raise ModelError(f"{str(model)!r} is already an engine. Give the model that it came from")
    if output.suffix.lower() == ".onnx":
        raise FileError(f"an engine is not an ONNX file: give {str(output)!r} another ending")
    if (
        (model.is_file() or model.is_dir())
        and output.is_file()
        and not description.is_engine(output)
    ):
        check_destination(output, _weight_files(model))
    effects: list[str] = []
    engine = recipe.build(model, effects.append)
    engine.save(output)
    if not quiet:
        targets = ", ".join(program.target for program in engine.image.manifest.programs)
        size, seconds = terminal.byte_text(engine.image.nbytes), time.perf_counter() - start
        terminal.show(f"Built {output} for {targets}: {size} in {seconds:.1f} s")
        description.show_tensors(engine.inputs, engine.outputs)
        if effects:
            terminal.show_section("Precision", [[line] for line in effects])
        description.show_host_layers(description.host_layers(engine.image))
        description.show_cpu_layers(engine.image)


def _weight_files(model: Path) -> set[Path]:
    """The files beside a model that are part of it."""
    from firesteel.importers import external_data, formats
    from firesteel.importers.onnx import files

    if formats.recognize(model) is not formats.Format.ONNX:
        return set(formats.companions(model))
    locations = external_data.locations(files.parse(model, repr(str(model))))
    return {path for name in locations if (path := external_data.find(model, name))}
