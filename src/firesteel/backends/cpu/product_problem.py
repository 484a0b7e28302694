"""What a kernel needs to know of a matrix product or a direct convolution: where its rows are.

A row of the left operand is one output pixel. For each tap it is the input pixel's channels, or a
row of zeros where the tap falls in the padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic, microkernel
from firesteel.backends.cpu.elements import Scope, buffer
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.product import PackedConv, PackedMatMul
from firesteel.dtypes import INT64
from firesteel.graph.products import Window
from firesteel.lang import Pointer, Registers, kernel
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim


@dataclass(frozen=True)
class Problem:
    """`batches` independent products. The expressions are over `batch`, `row` and `panel`."""

    tile: Shape
    left: Strided
    right: Strided
    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim  # For each tap.
    row_offset: Dim
    panel_offset: Dim
    epilogue: Epilogue
    # For each axis with taps: its window, the stride of the input, the input's extent, and the
    # position of the row's first tap.
    sliding: tuple[tuple[Window, Dim, Dim, Dim], ...] = ()
    fill: int = 0
    skips_padding: bool = False

    @property
    def taps(self) -> int:
        return math.prod(window.size for window, *_ in self.sliding)

    @property
    def loops(self) -> tuple[Dim, ...]:
        """`batch`, `row`, `panel` and `column`."""
        return _loops(self.batches, self.rows, self.columns, self.tile)

    @property
    def is_padded(self) -> bool:
        return any(w.before != 0 or w.after != 0 for w, *_ in self.sliding)


def _loops(batches: Dim, rows: Dim, columns: Dim, tile: Shape) -> tuple[Dim, ...]:
    extents = (batches, rows, symbolic.ceil_div(columns, tile.width), columns)
    return tuple(map(symbolic.index, ("batch", "row", "panel", "column"), extents))


def problem(spec: Kernel, primitive: PackedMatMul | PackedConv) -> Problem:
    left, right, *_ = (x for x in spec.operands if isinstance(x, Strided))
    if isinstance(primitive, PackedMatMul):
        return _of_matmul(spec, primitive, left, right)
    return _of_conv(spec, primitive, left, right)


def _of_matmul(spec: Kernel, primitive: PackedMatMul, a: Strided, b: Strided) -> Problem:
    outer, inner = b.shape[:-3], a.shape[len(b.shape) - 3 : -1]
    sizes = (symbolic.product(outer), symbolic.product(inner), primitive.columns)
    batch, row, panel, column = _loops(*sizes, primitive.tile)
    matrix = symbolic.unflatten(batch, outer)
    position = (*matrix, *symbolic.unflatten(row, inner))
    epilogue = Epilogue(spec, (*position, column), column, primitive.tile.lanes)
    offsets = a.locate((*position, 0)), b.locate((*matrix, panel, 0, 0))
    return Problem(primitive.tile, a, b, *sizes, a.shape[-1], *offsets, epilogue)


def _of_conv(spec: Kernel, primitive: PackedConv, x: Strided, w: Strided) -> Problem:
    conv = primitive.conv
    pixels = (x.shape[0], *conv.places(x.shape))
    depth, filters = x.shape[1] // conv.groups, primitive.filters // conv.groups
    sizes = (conv.groups, symbolic.product(pixels), filters)
    group, row, panel, column = _loops(*sizes, primitive.tile)
    sample, *places = symbolic.unflatten(row, pixels)
    corner = [window.source(at, 0) for window, at in zip(conv.windows, places, strict=True)]
    sliding = list(zip(conv.windows, x.strides[2:], x.shape[2:], corner, strict=True))
    # Taps that follow each other in memory are one longer tap.
    while sliding:
        window, stride, *_ = sliding[-1]
        is_unpadded = window.before == 0 and window.after == 0
        if not is_unpadded or (window.size > 1 and stride * window.dilation != depth):
            break
        depth *= sliding.pop()[0].size
    epilogue = Epilogue(
        spec, (sample, group * filters + column, *places), column, primitive.tile.lanes
    )
    row_offset = x.locate((sample, group * (x.shape[1] // conv.groups), *corner))
    offsets = row_offset, w.locate((group, panel, 0, 0))
    p = Problem(primitive.tile, x, w, *sizes, depth, *offsets, epilogue, tuple(sliding))
    return replace(p, fill=primitive.fill, skips_padding=primitive.skips_padding)


class RowTable:
    """For each row of a block: the address under its first tap, and a bit for each tap that is
    inside the input. It is filled once for all the panels that a thread takes of that block."""

    def __init__(self, p: Problem, row: Dim, rows: int) -> None:
        self.p, self.row = p, row
        self.holds = lang.memo()
        self.addresses, self.inside = lang.scratch(INT64, rows), lang.scratch(INT64, rows)
        self.zeros = lang.scratch(arithmetic.in_memory(p.left.dtype), p.depth if p.is_padded else 0)

    @kernel
    def fill(self, scope: Scope, first: Any, end: Any, block: Any) -> None:
        p = self.p
        if self.holds[0] != block + 1:
            self.holds[0] = block + 1
            for k in range(p.depth if p.is_padded else 0):
                self.zeros[k] = p.fill
            for n in range(first, end + p.tile.rows):
                # The rows that fill up a partial tile repeat the last row, and are not stored.
                at = scope.at({self.row: lang.minimum(n, p.rows - 1)})
                self.addresses[n - first] = (
                    buffer(p.left.slot, p.left.dtype) + at.size(p.row_offset)
                ).address
                if p.is_padded:
                    self.inside[n - first] = self._taps_inside(at)

    def address(self, n: Any) -> Pointer:
        return lang.pointer(self.addresses[n], self.zeros.dtype)

    def rows(self, sums: Registers, top: Any, count: Any) -> list[Pointer]:
        """A tile's. Where they are a constant distance apart, they need only one register."""
        form = symbolic.affine(self.p.row_offset, [self.row])
        if form is None or not isinstance(pitch := form[1][0], int) or self.p.is_padded:
            return [self.address(top + i) for i in range(sums.shape[0])]
        heights = self.p.tile.heights(self.p.rows)
        return microkernel.strided_rows(heights, sums, self.address(top), pitch, count)

    def is_inside(self, tap: Any, n: Any) -> Any:
        return self.inside[n] >> tap & 1

    def under(self, tap: Any, top: Any, rows: Sequence[Pointer]) -> list[Pointer]:
        """What one tap reads, for these rows from `top` on."""
        p, number = self.p, symbolic.index("tap", self.p.taps)
        position = symbolic.unflatten(number, [window.size for window, *_ in p.sliding])
        shift = sum(
            at * w.dilation * step for at, (w, step, *_) in zip(position, p.sliding, strict=True)
        )
        distance = lang.size(shift, {number: tap})
        moved = [row + distance for row in rows]
        if not p.is_padded:
            return moved
        return [
            lang.select(self.is_inside(tap, top + i), row, self.zeros)
            for i, row in enumerate(moved)
        ]

    def _taps_inside(self, scope: Scope) -> Any:
        bits: Any = 1
        later = self.p.taps
        for window, _, extent, corner in self.p.sliding:
            later //= window.size
            along: Any = 0
            for tap in range(window.size):
                at = corner + tap * window.dilation
                fits = symbolic.at_least(at, 0) * symbolic.at_least(extent - 1, at)
                along += scope.size(fits) * (1 << tap * later)
            bits *= along  # No two products share a bit, so this is their outer product.
        return bits
