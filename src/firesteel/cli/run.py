"""`firesteel run`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import firesteel as fs
from firesteel import tensor_files
from firesteel.cli import operators, options, terminal, values
from firesteel.cli.destinations import check_destination, file_path

_SHOWN_ELEMENTS = 8


def command(
    path: options.EnginePath,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="The same as --input: a picture, for one."),
    ] = None,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            parser=file_path,
            help="A .npz file for all outputs, or a .npy file for the only one. "
            "Without it, a summary is printed.",
        ),
    ] = None,
    device: options.Device = None,
    threads: options.Threads = None,
    operator_files: options.Operators = None,
) -> None:
    """Run an engine once."""
    assignments = list(map(values.assignment, [*(files or ()), *(inputs or ())]))
    if output:
        check_destination(output, [path, *values.paths(assignments)])
        tensor_files.check_ending(output)
    engine = fs.load(path, device=device, threads=threads, operators=operators.load(operator_files))
    outputs = engine.run(values.given_inputs(assignments, engine.inputs))
    if output:
        tensor_files.write(output, outputs)
        return
    rows = []
    for name, item in outputs.items():
        arrays = list(tensor_files.flattened(name, item))
        for key, array in arrays:
            dtype = item.dtype if key == name and array.dtype.kind != "U" else array.dtype
            kind = "string" if dtype.kind == "U" else dtype.name
            rows.append((key, f"{kind}{list(array.shape)}", _summary(array)))
        rows += [] if arrays else [(name, "empty", "")]
    terminal.show_table(rows)


def _summary(array: np.ndarray) -> str:
    is_short = array.size <= _SHOWN_ELEMENTS
    if is_short or array.dtype.kind not in "biuf":
        shown = array.flat[:_SHOWN_ELEMENTS].tolist()
        text = ", ".join(f"{x:.6g}" if isinstance(x, float) else repr(x) for x in shown)
        return text if is_short else f"{text}, ..."
    if array.dtype.kind == "b":
        return f"{np.count_nonzero(array)} of {array.size} are true"
    facts = []
    if (finite := array[np.isfinite(array)]).size:
        digits = ".6g" if array.dtype.kind == "f" else "d"
        place = np.unravel_index(np.argmax(array == finite.max()), array.shape)
        facts += [
            f"min {finite.min():{digits}}",
            f"mean {finite.mean(dtype=np.float64):.6g}",
            f"max {finite.max():{digits}} at {list(map(int, place))}",
        ]
    for label, test in (("NaN", np.isnan), ("infinite", np.isinf)):
        if count := np.count_nonzero(test(array)):
            facts.append(f"{count} {label}")
    return ", ".join(facts)
