"""`firesteel inspect`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import firesteel as fs
from firesteel.cli import description, free_sizes, options, terminal
from firesteel.cli.building import Recipe, takes_recipe
from firesteel.format import container, manifest
from firesteel.format.manifest import Program
from firesteel.format.operators import PREFIX

_METADATA_SHOWN = 100


@takes_recipe
def command(
    recipe: Recipe,
    path: Annotated[Path, typer.Argument(metavar="FILE", help="An engine or a model.")],
    lists_kernels: Annotated[
        bool,
        typer.Option(
            "--kernels", help="List each launch with its layers. A model is compiled for this."
        ),
    ] = False,
    stage: Annotated[
        str | None,
        typer.Option(
            "--stage",
            metavar="STAGE",
            help="Print a model's graph after this stage: imported, optimized, lowered or plan.",
        ),
    ] = None,
    sizes: options.Sizes = None,
    as_json: options.Json = False,
) -> None:
    """Describe an engine or a model."""
    if description.is_engine(path):
        if stage is not None or not recipe.is_default:
            raise fs.OptionError(
                f"{str(path)!r} is an engine, which holds no graph. --stage and the options for "
                "reading and compiling need the model. For the size of an input, use --size"
            )
        engine = fs.Engine(container.read(path), operators=recipe.reading()["operators"])
        _engine(engine, sizes, lists_kernels, as_json)
    elif stage is not None:
        if as_json or lists_kernels or sizes:
            raise fs.OptionError("--stage goes with none of --json, --kernels and --size")
        _stage(path, stage, recipe)
    elif lists_kernels or sizes or not recipe.only_reads:
        _engine(recipe.build(path), sizes, lists_kernels, as_json)
    else:
        _model(path, recipe, as_json)


def _stage(path: Path, stage: str, recipe: Recipe) -> None:
    from firesteel import compiler

    keywords = recipe.compiling()
    target, *others = keywords.pop("target")
    if others:
        raise fs.OptionError("--stage shows the graph for one target. Give only one")
    text = compiler.stage_text(path, stage, target=target, **keywords, **recipe.reading())
    for line in text.split("\n"):
        terminal.show(line)


def _model(path: Path, recipe: Recipe, as_json: bool) -> None:
    from firesteel import compiler
    from firesteel.backends import custom
    from firesteel.graph.control import HostCall

    network = fs.read(path, **recipe.reading())
    inputs, outputs = compiler.specs(network)
    # A GPU takes every kind of body, and falls back on Python just where a CPU does.
    nodes = list(custom.choose_bodies(network.graph, is_gpu=True).walk())
    layers = dict.fromkeys(str(n.source) for n in nodes if isinstance(n.primitive, HostCall))
    if as_json:
        terminal.show_json(_common(inputs, outputs, list(layers), network.metadata))
        return
    description.show_tensors(inputs, outputs)
    description.show_host_layers(list(layers))
    _show_metadata(network.metadata)
    terminal.show("This is a model. --kernels compiles it, and shows its kernels and memory.")


def _common(
    inputs: Sequence[manifest.TensorSpec],
    outputs: Sequence[manifest.TensorSpec],
    host_layers: Sequence[str],
    metadata: Mapping[str, str],
) -> dict[str, Any]:
    return {
        "inputs": list(map(manifest.to_json, inputs)),
        "outputs": list(map(manifest.to_json, outputs)),
        "host_operators": host_layers,
        "metadata": metadata,
    }


def _engine(
    engine: "fs.Engine", sizes: Sequence[str] | None, lists_kernels: bool, as_json: bool
) -> None:
    image, layers = engine.image, description.host_layers(engine.image)
    targets = [_target(image, program) for program in image.manifest.programs]
    workspace = _workspace(engine, free_sizes.asked(sizes, engine.inputs))
    if as_json:
        report = _common(engine.inputs, engine.outputs, layers, engine.metadata)
        report["cpu_operators"] = description.cpu_layers(image)
        facts = {"built_by": image.manifest.built_by, "bytes": image.nbytes}
        terminal.show_json(report | facts | {"targets": targets, "workspace": workspace})
        return
    size = terminal.byte_text(image.nbytes)
    terminal.show(f"An engine of {size}, built by Firesteel {image.manifest.built_by}")
    description.show_tensors(engine.inputs, engine.outputs)
    for target in targets:
        _show_target(target, lists_kernels)
    if "bytes" in workspace:
        shapes = ", ".join(f"{name} {shape}" for name, shape in workspace["shapes"].items())
        size = terminal.byte_text(workspace["bytes"])
        terminal.show(f"Workspace: {size} at the start of a run{f' on {shapes}' if shapes else ''}")
    else:
        terminal.show(f"Workspace: unknown, as {workspace['unknown']}")
    description.show_host_layers(layers)
    description.show_cpu_layers(image)
    _show_metadata(engine.metadata)


def _target(image: container.Image, program: Program) -> dict[str, Any]:
    prefix = f"{program.target}/"
    return {
        "target": program.target,
        "device": program.device,
        "obstacle": _obstacle(program),
        "sections": {
            name.removeprefix(prefix): sum(map(len, image.parts(name)))
            for name in image.sections
            if name.startswith(prefix)
        },
        "c_functions": [name.removeprefix(PREFIX) for name in program.functions],
        "kernels": len(program.kernels),
        "launches": list(map(manifest.to_json, program.launches)),
    }


def _obstacle(program: Program) -> str | None:
    """Why this machine cannot run the program, if it cannot."""
    try:
        missing = fs.Device(program.device).lacks(program)
    except fs.DeviceError as error:
        return str(error)
    return f"this machine lacks {', '.join(missing)}" if missing else None


def _workspace(engine: "fs.Engine", sizes: Mapping[str, int]) -> dict[str, Any]:
    """The engine's own code computes it, so only a machine that can run that code can tell."""
    try:
        shapes = next(free_sizes.candidates(engine, sizes, {}))
    except (fs.TargetError, fs.DeviceError, fs.HostOperatorError):
        return {"unknown": "the engine cannot run here"}
    except fs.ShapeError:
        if sizes:
            raise
        return {"unknown": "it depends on the inputs' sizes. Set them with --size"}
    named = {spec.name: list(shape) for spec, shape in zip(engine.inputs, shapes, strict=True)}
    return {"shapes": named, "bytes": engine.workspace_size(shapes)}


def _show_target(target: Mapping[str, Any], lists_kernels: bool) -> None:
    launches, obstacle = target["launches"], target["obstacle"]
    kinds = Counter(launch["kind"] for launch in launches).most_common()
    sections = target["sections"].items()
    rows = [
        ("memory", ", ".join(f"{name} {terminal.byte_text(size)}" for name, size in sections)),
        ("kernels", target["kernels"]),
        (
            "launches",
            f"{len(launches)}{': ' if kinds else ''}"
            + ", ".join(f"{n} {kind}" for kind, n in kinds),
        ),
        ("refittable", "yes" if "recipe" in target["sections"] else "no"),
    ]
    if target["c_functions"]:
        rows.append(("C functions", ", ".join(target["c_functions"])))
    verdict = f" (cannot run here: {obstacle})" if obstacle else ""
    terminal.show_section(f"Target {target['target']}{verdict}", rows)
    if lists_kernels:
        lines = [
            (
                n,
                x["kernel"],
                x["kind"],
                description.brief(x["result"]),
                description.layer_names(x["layers"]),
            )
            for n, x in enumerate(launches)
        ]
        terminal.show_table([("#", "Kernel", "Kind", "Result", "Layers"), *lines], ">>", indent=2)


def _show_metadata(metadata: Mapping[str, str]) -> None:
    rows = [(key, description.brief(text, _METADATA_SHOWN)) for key, text in metadata.items()]
    terminal.show_section("Metadata", rows)
