"""`firesteel tune`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import firesteel as fs
from firesteel.cli import options, terminal
from firesteel.cli.building import Recipe, takes_recipe
from firesteel.cli.destinations import check_destination, file_path


@takes_recipe
def command(
    recipe: Recipe,
    model: options.ModelPath,
    data: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Samples to judge by, a .npz or .npy file each.")
    ],
    budget: Annotated[
        float,
        typer.Option(
            metavar="ERROR",
            help="The most that an output's largest difference from fp32 may be, over its largest "
            "value, on any sample.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="FILE", parser=file_path, help="For build's --layer-file."
        ),
    ],
    as_json: options.Json = False,
) -> None:
    """Find the layers that must stay in fp32 to meet an error budget."""
    check_destination(output, [model, data, *recipe.files()])
    if output.suffix.lower() != ".json":
        raise fs.FileError(f"cannot write {str(output)!r}: the choice goes in a .json file")
    keywords = recipe.reading() | recipe.compiling()
    if recipe.precision == "model" and not keywords["layers"]:
        raise fs.OptionError("give the --precision to tune, such as int8")
    with terminal.progress_bar() as progress:
        found = fs.tune(model, recipe.samples(data), budget=budget, progress=progress, **keywords)
    found.save(output)
    if as_json:
        terminal.show_json(dataclasses.asdict(found))
        return
    terminal.show_section("Raised to fp32", [[name] for name in found.raised])
    terminal.show(f"The error was {found.error_before:.2e}, and is now {found.error:.2e}")
    terminal.show(f"Build with the same options and --layer-file {output}")
