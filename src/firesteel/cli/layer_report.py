"""`firesteel compare --layers`: each layer's error and statistics, as a table, JSON or a chart."""

from __future__ import annotations

import dataclasses
import html
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import firesteel as fs
from firesteel.cli import free_sizes, samples, terminal, values
from firesteel.cli.building import Recipe
from firesteel.cli.destinations import check_destination
from firesteel.format import container
from firesteel.printing import printable

if TYPE_CHECKING:
    from firesteel.quantize.analysis import LayerReport

_HEADING = ("Layer", "Precision", "Own error", "Total error", "Low", "High", "Mean", "NaN", "Inf")
_BAR = 20
# The chart's axis is logarithmic, from float32's own rounding up to the size of the signal.
_DECADES = 7
_LABELS, _PLOT, _ROW, _TOP, _LABEL_LENGTH = 420, 490, 16, 50, 56


def show(
    recipe: Recipe,
    model: Path,
    data: Path | None,
    inputs: list[str] | None,
    sizes: list[str] | None,
    chart: Path | None,
    as_json: bool,
) -> None:
    assignments = list(map(values.assignment, inputs or ()))
    if chart is not None:
        if chart.suffix.lower() != ".svg":
            raise fs.FileError(f"cannot write {str(chart)!r}: the chart goes in a .svg file")
        check_destination(chart, [model, *recipe.files()])
    if data is not None and (inputs or sizes):
        raise fs.OptionError("--data has all the inputs, so it goes with no --input or --size")
    folder = data or (None if inputs or sizes else recipe.calibration_data)
    reading, compiling = recipe.reading(), recipe.compiling()
    given, sample = recipe.samples(folder), None
    if folder is None:
        with terminal.progress_bar() as progress:
            engine = fs.build(model, progress=progress, images=compiling["images"], **reading)
        sample = samples.sample(engine, assignments, free_sizes.asked(sizes, engine.inputs))
        given = [sample.inputs]
    with terminal.progress_bar() as progress:
        reports = fs.compare_layers(model, given, progress=progress, **reading, **compiling)
    if chart is not None:
        with container.replacing(chart) as file:
            file.write(svg(reports).encode())
    if as_json:
        source = {"data": str(folder)} if sample is None else {"inputs": sample.report()}
        terminal.show_json(source | {"layers": list(map(dataclasses.asdict, reports))})
        return
    if sample is not None:
        sample.show()
    worst = max((x.own_error for x in reports if math.isfinite(x.own_error)), default=0) or 1
    rows = [(*_HEADING, "Clipped", ""), *(_cells(x, worst) for x in reports)]
    terminal.show_section("Against fp32", rows if reports else [], "<<>>>>>>>>")


def _cells(x: LayerReport, worst: float) -> tuple[object, ...]:
    errors = (f"{error:.2e}" for error in (x.own_error, x.total_error))
    numbers = (f"{number:.4g}" for number in (x.low, x.high, x.mean))
    clipped = "" if x.clipped is None else f"{x.clipped:.3%}"
    bar = "#" * round(_BAR * min(x.own_error / worst, 1))
    return x.name, x.precision, *errors, *numbers, x.nans, x.infinities, clipped, bar


def svg(reports: Sequence[LayerReport]) -> str:
    """A bar for each layer's own error, and a dot for its total error."""

    def place(error: float) -> float:
        return _LABELS + _PLOT * min(max(1 + math.log10(error or 1e-99) / _DECADES, 0), 1)

    def text(x: float, y: float, anchor: str, words: str) -> str:
        return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{html.escape(words)}</text>'

    width, bottom = _LABELS + _PLOT + 30, _TOP + _ROW * len(reports)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 10}" '
        'font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="white"/>',
        text(_LABELS, 18, "start", "Relative error against fp32: own (bars) and total (dots)"),
    ]
    for decade in range(-_DECADES, 1):
        x = place(10.0**decade)
        parts.append(f'<path d="M{x:.0f} {_TOP}V{bottom}" stroke="#ddd"/>')
        parts.append(text(x, _TOP - 6, "middle", f"1e{decade}"))
    for n, layer in enumerate(reports):
        y, name = _TOP + _ROW * n, printable(layer.name)[-_LABEL_LENGTH:]
        colour = "#c33" if layer.nans or layer.infinities else "#47a"
        parts += [
            text(_LABELS - 8, y + 12, "end", f"{name} ({layer.precision})"),
            f'<rect x="{_LABELS}" y="{y + 3}" width="{place(layer.own_error) - _LABELS:.1f}" '
            f'height="10" fill="{colour}"/>',
            f'<circle cx="{place(layer.total_error):.1f}" cy="{y + 8}" r="3" fill="#e80"/>',
        ]
    return "\n".join([*parts, "</svg>\n"])
