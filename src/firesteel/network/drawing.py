"""A network as a picture: SVG that needs no other program, or DOT for Graphviz."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from statistics import fmean

import onnx_ir as ir

from firesteel.errors import OptionError
from firesteel.format import container
from firesteel.network.model import bodies
from firesteel.network.recorder import Recorder
from firesteel.network.text import contents, plain, type_of

_COLOURS = {"end": "#e3f2e1", "layer": "#e8eefb", "inner": "#fdf1dc"}
_LONGEST_LINE = 48
# In pixels. A monospace font's characters are 0.6 of its size wide.
_FONT, _CHARACTER, _LINE, _MARGIN, _GAP = 12, 7.3, 16, 8, 32


@dataclass(eq=False)
class _Box:
    """One with no lines is a point that an edge passes through."""

    lines: list[str]
    sources: list[_Box] = field(default_factory=list)
    kind: str = "layer"
    row: int = 0
    x: float = 0  # Of its middle.

    @property
    def shown(self) -> list[str]:
        return [x if len(x) <= _LONGEST_LINE else f"{x[: _LONGEST_LINE - 1]}…" for x in self.lines]

    @property
    def width(self) -> float:
        return max(map(len, self.shown)) * _CHARACTER + 2 * _MARGIN if self.lines else 0

    @property
    def height(self) -> float:
        return len(self.lines) * _LINE + _MARGIN


def _boxes(recorder: Recorder) -> list[_Box]:
    """Each comes after its sources. Constants are written in the boxes that read them."""
    model, boxes = recorder.model, list[_Box]()
    live, makers = set(model.layers), dict[ir.Value, _Box]()

    def add(lines: list[str], reads: list[ir.Value], kind: str) -> _Box:
        boxes.append(
            _Box(lines, list(dict.fromkeys(makers[x] for x in reads if x in makers)), kind)
        )
        return boxes[-1]

    def walk(graph: ir.Graph, kind: str) -> None:
        for x in filter(lambda x: graph is model.main or model.is_used(x), graph.inputs):
            makers[x] = add(
                [plain(x.name), type_of(model, x)], [], "end" if kind == "layer" else kind
            )
        for node in graph:
            if node in live and node.op_type != "Constant":
                for body in bodies(node):
                    walk(body, "inner")
                layer = recorder.layer(node)
                reads = [x.value for x in layer.inputs if x is not None]
                lines = [plain(node.op_type), plain(layer.name)]
                lines += [contents(model, x) for x in reads if x not in makers]
                lines += [f"→ {type_of(model, x.value)}" for x in layer.outputs]
                reads += [x for body in bodies(node) for x in body.outputs]
                makers.update(dict.fromkeys(node.outputs, add(lines, reads, kind)))

    walk(model.main, "layer")
    for name, x in zip(model.output_names, model.main.outputs, strict=True):
        add([plain(name), type_of(model, x)], [x], "end")
    return boxes


def dot(recorder: Recorder) -> str:
    numbers = {box: n for n, box in enumerate(_boxes(recorder))}
    lines = ["digraph {", '  node [shape=box, style="rounded,filled", fontname=monospace];']
    for box, n in numbers.items():
        # Graphviz reads HTML's entities even in a quoted label.
        label = "\\n".join(escape(line).replace("\\", "\\\\") for line in box.shown)
        lines.append(f'  {n} [label="{label}", fillcolor="{_COLOURS[box.kind]}"];')
        lines += [f"  {numbers[source]} -> {n};" for source in box.sources]
    return "\n".join([*lines, "}\n"])


def _rows(boxes: list[_Box]) -> list[list[_Box]]:
    """Rows in which each edge comes from the row above. Long edges from one box share points."""
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
    lowest: dict[_Box, int] = {}
    for box in reversed(boxes):
        if box.kind != "end" and box in lowest:
            box.row = lowest[box]
        for source in box.sources:
            lowest[source] = min(lowest.get(source, box.row), box.row - 1)
    rows: list[list[_Box]] = [[] for _ in range(max((box.row + 1 for box in boxes), default=0))]
    trails = {box: [box] for box in boxes}
    for box in boxes:
        for n, source in enumerate(box.sources):
            trail = trails[source]
            while trail[-1].row < box.row - 1:
                trail.append(_Box([], [trail[-1]], row=trail[-1].row + 1))
                rows[trail[-1].row].append(trail[-1])
            box.sources[n] = trail[box.row - 1 - source.row]
        rows[box.row].append(box)
    return rows


def _spread(row: list[_Box]) -> None:
    """Put each box under its sources, as nearly as its neighbours allow."""
    wishes = {box: fmean(x.x for x in box.sources) if box.sources else 0 for box in row}
    row.sort(key=wishes.__getitem__)
    edge = -float("inf")
    for box in row:
        box.x = max(wishes[box], edge + box.width / 2)
        edge = box.x + box.width / 2 + _GAP / 2
    drift = fmean(box.x - wishes[box] for box in row) if row else 0
    for box in row:
        box.x -= drift


def svg(recorder: Recorder) -> str:
    rows, shapes, top = _rows(_boxes(recorder)), list[str](), float(_GAP)
    for row in rows:
        _spread(row)
    every = [box for row in rows for box in row]
    left = min((box.x - box.width / 2 for box in every), default=0) - _GAP
    width = max((box.x + box.width / 2 for box in every), default=0) + _GAP - left
    bottoms: dict[_Box, float] = {}
    for row in rows:
        for box in row:
            x, end = box.x - left, ' marker-end="url(#arrow)"' if box.lines else ""
            for source in box.sources:
                start, bend = source.x - left, top - _GAP / 2
                path = f"M{start:.0f} {bottoms[source]:.0f}V{top - _GAP:.0f}"
                path += f"C{start:.0f} {bend:.0f} {x:.0f} {bend:.0f} {x:.0f} {top:.0f}"
                shapes.append(f'<path d="{path}" fill="none" stroke="#667"{end}/>')
            bottoms[box] = top + box.height if box.lines else top
            shapes += [_drawn(box, x, top)] if box.lines else []
        top += max((box.height for box in row), default=0) + _GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{top:.0f}" '
            f'font-family="monospace" font-size="{_FONT}" text-anchor="middle">',
            '<marker id="arrow" refX="7" refY="4" markerWidth="8" markerHeight="8" orient="auto">'
            '<path d="M0 0L8 4L0 8Z" fill="#667"/></marker>',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _drawn(box: _Box, x: float, top: float) -> str:
    title = escape("\n".join(box.lines))
    texts = (
        f'<text x="{x:.0f}" y="{top + (n + 1) * _LINE:.0f}" '
        f'font-weight="{"normal" if n else "bold"}">{escape(line)}</text>'
        for n, line in enumerate(box.shown)
    )
    return (
        f'<g><title>{title}</title><rect x="{x - box.width / 2:.0f}" y="{top:.0f}" rx="6" '
        f'width="{box.width:.0f}" height="{box.height:.0f}" fill="{_COLOURS[box.kind]}" '
        f'stroke="#667"/>{"".join(texts)}</g>'
    )


def write(recorder: Recorder, path: str | os.PathLike[str]) -> None:
    form = {".svg": svg, ".dot": dot}.get(Path(path).suffix.lower())
    if form is None:
        raise OptionError(f"a drawing's file must end in .svg or .dot, unlike {os.fspath(path)!r}")
    picture = form(recorder).encode()
    with container.replacing(path) as file:
        file.write(picture)
