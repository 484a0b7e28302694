"""`firesteel compare`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

import firesteel as fs
from firesteel.cli import (
    description,
    failures,
    free_sizes,
    layer_report,
    options,
    samples,
    terminal,
    values,
)
from firesteel.cli.building import Recipe, takes_recipe
from firesteel.cli.destinations import file_path
from firesteel.cli.differences import differences

_USUAL = 1e-4
# About ten times the spacing of each type's numbers.
_TOLERANCES = {"float16": 1e-2, "fp16": 1e-2, "bfloat16": 8e-2, "bf16": 8e-2}
_TOLERANCES |= {"int16": 1e-2, "all-fp16": 3e-2, "int8": 2e-1}
# ONNX Runtime's own sigmoid and tanh are this far off, however small their result.
_ROUNDING = 3e-7


@takes_recipe
def command(
    recipe: Recipe,
    model: options.ModelPath,
    path: Annotated[
        Path | None,
        typer.Argument(metavar="ENGINE", help="The model's engine. Without it, one is built."),
    ] = None,
    inputs: options.Inputs = None,
    sizes: options.Sizes = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR",
            help="The most that an output's largest difference may be, over its largest value. "
            "By default 1e-4, but 1e-2 for fp16 and int16, 3e-2 for all-fp16, 8e-2 for bf16 and "
            "0.2 for int8.",
        ),
    ] = None,
    absolute_tolerance: Annotated[
        float, typer.Option(metavar="ERROR", help="A difference up to this always passes.")
    ] = _ROUNDING,
    by_layer: Annotated[
        bool,
        typer.Option(
            "--layers", help="Instead, show each layer's error against fp32, and its statistics."
        ),
    ] = False,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="With --layers: samples, a .npz or .npy file each."),
    ] = None,
    chart: Annotated[
        Path | None,
        typer.Option(metavar="FILE", parser=file_path, help="With --layers: draw an SVG chart."),
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Check an engine's outputs against ONNX Runtime's, or its layers against fp32."""
    if by_layer:
        if path or device or threads or tolerance is not None:
            raise fs.OptionError(
                "--layers builds engines of its own from the model, and gives no verdict. It takes "
                "no engine, --device, --threads or --tolerance"
            )
        layer_report.show(recipe, model, data, inputs, sizes, chart, as_json)
        return
    if data or chart:
        raise fs.OptionError("--data and --chart go with --layers")
    from firesteel.cli import reference

    options.check_amount("--tolerance", tolerance or 0)
    options.check_amount("--absolute-tolerance", absolute_tolerance)
    version = reference.onnxruntime().__version__
    assignments = list(map(values.assignment, inputs or ()))
    if description.is_engine(model):
        raise fs.OptionError(f"{str(model)!r} is an engine. Give its model first, and then it")
    rest = dataclasses.replace(recipe, constants=None, weights=None, signature=None)
    if path is not None and not rest.is_default:
        raise fs.OptionError(
            "the engine is already built, so of the options for reading and compiling only "
            "--constant applies. For the size of an input, use --size"
        )
    own = recipe.reading()["operators"]
    engine = fs.load(path or recipe.build(model), device=device, threads=threads, operators=own)
    if engine.image.manifest.pictures:
        raise fs.OptionError("ONNX Runtime takes no pictures: compare an engine without --image")
    sample = samples.sample(engine, assignments, free_sizes.asked(sizes, engine.inputs))
    original = reference.as_onnx(model, recipe.reading(), sample.inputs, list(sample.outputs))
    expected = reference.outputs(original, recipe.pinned() | sample.inputs, list(sample.outputs))
    rows, precisions = [], [recipe.precision, *recipe.compiling()["layers"].values()]
    for spec, theirs in zip(engine.outputs, expected, strict=True):
        usual = max(_TOLERANCES.get(name, _USUAL) for name in (spec.dtype.name, *precisions))
        limit = usual if tolerance is None else tolerance
        for x in differences(spec.name, sample.outputs[spec.name], theirs):
            passes = x.relative <= limit or x.absolute <= absolute_tolerance
            rows.append(dataclasses.asdict(x) | {"tolerance": limit, "passes": passes})
    failed = sum(not row["passes"] for row in rows)
    if as_json:
        report = {"onnxruntime": version, "inputs": sample.report(), "outputs": rows}
        terminal.show_json(report | {"passes": not failed})
    else:
        sample.show()
        heading = ("Output", "Shape", "Largest difference", "Relative", "Tolerance", "")
        table = [heading, *map(_cells, rows)]
        terminal.show_section(f"Against ONNX Runtime {version}", table, "<<>>>")
    if failed:
        print(end="", flush=True)  # In a log, the verdict follows the table.
        verdict = f"{failed} of {len(rows)} outputs differ from ONNX Runtime's past the tolerance."
        failures.stop(verdict + _caveats(engine, sample), failures.OUTPUTS_DIFFER)


def _caveats(engine: "fs.Engine", sample: samples.Sample) -> str:
    text = ""
    if engine.program.uses_seed:
        text += "\nThe model draws random numbers, which differ unless its inputs turn them off."
    if sample.made_up:
        text += "\nA model may magnify rounding on made-up inputs. Try real ones, with --input."
    return text


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    name, shape = row["name"], list(row["shape"])
    if row["fault"]:
        return name, shape, "", "", "", f"FAILED: {row['fault']}"
    verdict = "ok" if row["relative"] <= row["tolerance"] else "ok by the absolute tolerance"
    errors = (f"{row[key]:.2e}" for key in ("absolute", "relative", "tolerance"))
    return name, shape, *errors, verdict if row["passes"] else "FAILED"
