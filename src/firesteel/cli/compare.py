"""`firesteel compare`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import firesteel as fs
from firesteel.cli import description, failures, free_sizes, options, samples, terminal, values
from firesteel.cli.building import Recipe, takes_recipe
from firesteel.cli.differences import Difference, differences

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
        float,
        typer.Option(
            metavar="ERROR",
            help="The most that an output's largest difference may be, over its largest value.",
        ),
    ] = 1e-4,
    absolute_tolerance: Annotated[
        float, typer.Option(metavar="ERROR", help="A difference up to this always passes.")
    ] = _ROUNDING,
    device: options.Device = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Check an engine's outputs against ONNX Runtime's."""
    from firesteel.cli import reference

    options.check_amount("--tolerance", tolerance)
    options.check_amount("--absolute-tolerance", absolute_tolerance)
    version = reference.onnxruntime().__version__
    assignments = list(map(values.assignment, inputs or ()))
    if description.is_engine(model):
        raise fs.OptionError(f"{str(model)!r} is an engine. Give its model first, and then it")
    if path is not None and not dataclasses.replace(recipe, constants=None).is_default:
        raise fs.OptionError(
            "the engine is already built, so of the options for reading and compiling only "
            "--constant applies. For the size of an input, use --size"
        )
    engine = fs.load(path or recipe.build(model), device=device, threads=threads)
    sample = samples.sample(engine, assignments, free_sizes.asked(sizes, engine.inputs))
    expected = reference.outputs(model, recipe.pinned() | sample.inputs, list(sample.outputs))
    found = [
        difference
        for (name, actual), theirs in zip(sample.outputs.items(), expected, strict=True)
        for difference in differences(name, actual, theirs)
    ]
    passes = [x.relative <= tolerance or x.absolute <= absolute_tolerance for x in found]
    if as_json:
        rows = [dataclasses.asdict(x) | {"passes": ok} for x, ok in zip(found, passes, strict=True)]
        report = {"onnxruntime": version, "tolerance": tolerance, "inputs": sample.report()}
        terminal.show_json(report | {"outputs": rows, "passes": all(passes)})
    else:
        sample.show()
        heading = ("Output", "Shape", "Largest difference", "Relative", "")
        table = [heading, *(_row(*pair, tolerance) for pair in zip(found, passes, strict=True))]
        terminal.show_section(f"Against ONNX Runtime {version}", table, "<<>>")
    if not all(passes):
        print(end="", flush=True)  # In a log, the verdict follows the table.
        failures.stop(
            f"{passes.count(False)} of {len(passes)} outputs differ from ONNX Runtime's by more "
            f"than the tolerance of {tolerance:g}{_caveats(engine, sample)}",
            failures.OUTPUTS_DIFFER,
        )


def _caveats(engine: "fs.Engine", sample: samples.Sample) -> str:
    text = ""
    if engine.program.uses_seed:
        text += "\nThe model draws random numbers, which differ unless its inputs turn them off."
    if sample.made_up:
        text += "\nA model may magnify rounding on made-up inputs. Try real ones, with --input."
    return text


def _row(difference: Difference, passes: bool, tolerance: float) -> tuple[object, ...]:
    name, shape = difference.name, list(difference.shape)
    if difference.fault:
        return name, shape, "", "", f"FAILED: {difference.fault}"
    errors = f"{difference.absolute:.2e}", f"{difference.relative:.2e}"
    if not passes:
        return name, shape, *errors, "FAILED"
    if difference.relative > tolerance:
        return name, shape, *errors, "ok by the absolute tolerance"
    return name, shape, *errors, "ok"
