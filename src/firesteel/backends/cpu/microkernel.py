"""The one matrix microkernel, and the packing of its right-hand operand into panels.

The left operand is read in place, one broadcast at a time, through a pointer to each row. So the
same loop serves matrix products, convolutions with no im2col copy, Winograd and attention.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends.cpu.targets import Target
from firesteel.graph import Value
from firesteel.lang import CACHE_LINE, Pointer, Registers, kernel, unroll
from firesteel.symbolic import Dim

_UNROLL = 4
# Two multiply-adds start in a cycle, and each takes four.
_FULL_SUMS = 8
# Each tile prefetches this share of the next panel: a pace that memory can keep up with.
PREFETCH_SHARES = 4


@dataclass(frozen=True)
class Shape:
    """A tile of the target's table, for one element type."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        """How many columns a panel has."""
        return self.vectors * self.lanes

    def next_height(self, left: Any) -> Any:
        """How many of the rows that are left the next tile takes. A tile with few sums waits on
        their latency, so the last two tiles share their rows evenly instead."""
        is_short = (left > self.rows) & (left < self.rows + _FULL_SUMS // self.vectors)
        return lang.select(is_short, (left + 1) // 2, lang.minimum(left, self.rows))

    def heights(self, total_rows: Dim) -> list[int]:
        """The numbers of rows to generate code for. A partial tile takes the next one up."""
        if not isinstance(total_rows, int):
            return [*(n for n in (1, 2, 3, 4, 5, 6, 8) if n < self.rows), self.rows]
        # The last block of rows may be the last tile alone, or have whole tiles before it.
        last = total_rows % self.rows
        shared = self.next_height(self.rows + last)
        some = (
            (self.rows, last, shared, self.rows + last - shared)
            if total_rows > self.rows
            else (total_rows,)
        )
        return sorted(set(some) - {0}) or [1]


def choose(target: Target, dtype: np.dtype, columns: Dim, rows: Dim = 0) -> Shape:
    """The tile that takes the fewest cycles for a row of this many columns."""

    def cycles(shape: Shape) -> float:
        # Two multiply-adds and two loads issue in a cycle, and a sum takes four.
        step = max(shape.rows * shape.vectors, shape.rows + shape.vectors, _FULL_SUMS) / 2
        # Fewer rows pull the panel through the cache more often.
        traffic = 1 + 0.25 / shape.rows
        return -(-max(symbolic.hint(columns), 1) // shape.width) * step / shape.rows * traffic

    shapes = [Shape(tile.rows, tile.vectors, target.lanes(dtype)) for tile in target.tiles]
    if rows in (1, 2) and symbolic.hint(columns) >= _FULL_SUMS * shapes[0].lanes:
        # So few rows need a wider panel to have enough sums.
        return Shape(int(rows), _FULL_SUMS // int(rows), shapes[0].lanes)
    best = min(shapes, key=cycles)
    return shapes[0] if cycles(shapes[0]) <= 1.05 * cycles(best) else best


def pack(matrix: Value, width: int) -> Value:
    """`[..., K, N]` as panels, `[..., N / width, K, width]`, padded with zeros."""
    *batch, depth, columns = matrix.shape
    panels = symbolic.ceil_div(columns, width)
    padded = ops.pad(
        matrix, [0] * matrix.rank, [*[0] * (matrix.rank - 1), panels * width - columns]
    )
    shape = (*batch, panels, depth, width)
    *outer, panel, k, column = symbolic.axes(shape)
    return ops.view(padded, shape, (*outer, k, panel * width + column))


def unpack(panels: np.ndarray, columns: int) -> np.ndarray:
    """The matrix that `pack` took."""
    *batch, count, depth, width = panels.shape
    return np.moveaxis(panels, -3, -2).reshape(*batch, depth, count * width)[..., :columns]


@kernel
def multiply(
    shape: Shape,
    heights: Sequence[int],
    count: Any,
    accumulate: Callable[[Registers], None],
    result: Pointer,
    stride: Any,
) -> None:
    """Sum a tile of at least `count` rows from zero, and store it with this stride between rows."""
    *shorter, height = heights
    if not shorter or count > shorter[-1]:
        sums = Registers((height, shape.vectors), lang.splat(0, shape.lanes, result.dtype))
        accumulate(sums)
        for i in unroll(height):
            for j in unroll(shape.vectors):
                result.store(i * stride + j * shape.lanes, sums[i, j])
    else:
        multiply(shape, shorter, count, accumulate, result, stride)


def strided_rows(
    heights: Sequence[int], sums: Registers, first: Pointer, stride: Dim, count: Any
) -> list[Pointer]:
    """The rows for `multiply`, where they are evenly spaced. Any past `count` repeat the last."""
    height = sums.shape[0]
    certain = max((other for other in heights if other < height), default=0) + 1
    return [
        first + (i if i < certain else lang.minimum(count - 1, i)) * stride for i in range(height)
    ]


@kernel
def add_products(
    shape: Shape,
    sums: Registers,
    rows: Sequence[Pointer],
    panel: Pointer,
    stride: Dim,
    depth: Dim,
    ahead: Pointer | None = None,
    shares: int = PREFETCH_SHARES,
) -> None:
    """Add `rows[i][k] * panel[k * stride + j]` over `k`, in order.

    Meanwhile, prefetch from `ahead` one share of as many bytes as it reads of the panel.
    """

    def step(k: Any) -> None:
        columns = [
            panel.load(k * stride + j * shape.lanes, shape.lanes) for j in unroll(shape.vectors)
        ]
        for i, row in enumerate(rows):
            element = lang.splat(row[k], shape.lanes)
            for j, column in enumerate(columns):
                sums[i, j] = lang.fma(element, column, sums[i, j])

    line, unrolled = CACHE_LINE // panel.dtype.itemsize, depth // _UNROLL * _UNROLL
    for k in range(0, unrolled, _UNROLL):
        for offset in unroll(0, 0 if ahead is None else shape.width * _UNROLL // shares, line):
            ahead.prefetch(k * (shape.width // shares) + offset, 2)  # type: ignore[union-attr]
        for n in unroll(_UNROLL):
            step(k + n)
    if unrolled != depth:
        for k in range(unrolled, depth):
            step(k)
