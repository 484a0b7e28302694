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
from firesteel.backends.cpu import arithmetic
from firesteel.backends.cpu.dots import FMA, Dot
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import INT32
from firesteel.graph import Value
from firesteel.lang import CACHE_LINE, Number, Pointer, Registers, kernel, unroll
from firesteel.symbolic import Dim

# Two multiply-adds start in a cycle, and each takes four.
_FULL_SUMS = 8
# Each tile prefetches this share of the next panel: a pace that memory can keep up with.
PREFETCH_SHARES = 4


@dataclass(frozen=True)
class Shape:
    """A tile of the target's table, for one way to multiply."""

    rows: int
    vectors: int
    lanes: int
    dot: Dot = FMA

    @property
    def width(self) -> int:
        """How many columns a panel has."""
        return self.vectors * self.lanes

    @property
    def panels_for_one_row(self) -> int:
        """How many panels a single row must meet at once, not to wait on the latency of sums."""
        return -(-_FULL_SUMS // self.vectors)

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


def choose(target: Target, columns: Dim, dot: Dot = FMA) -> Shape:
    """The tile that takes the fewest cycles for a row of this many columns. The number of rows has
    no say, so engines for different shapes pack the same weights, and share them."""

    def cycles(shape: Shape) -> float:
        # Two multiply-adds and two loads issue in a cycle, and a sum takes four.
        step = max(shape.rows * shape.vectors, shape.rows + shape.vectors, _FULL_SUMS) / 2
        # Fewer rows pull the panel through the cache more often.
        traffic = 1 + 0.25 / shape.rows
        return -(-max(symbolic.hint(columns), 1) // shape.width) * step / shape.rows * traffic

    tiles, lanes = dict(target.dots).get(dot, target.tiles), target.lanes(dot.sums)
    shapes = [Shape(tile.rows, tile.vectors, lanes, dot) for tile in tiles]
    best = min(shapes, key=cycles)
    return shapes[0] if cycles(shapes[0]) <= 1.05 * cycles(best) else best


def pack(matrix: Value, width: int, group: int = 1) -> Value:
    """`[..., K, N]` as panels, `[..., N / width, K / group, width * group]`, padded with zeros.
    Each column's `group` elements are neighbours, and K is a multiple of that."""
    *batch, depth, columns = matrix.shape
    panels = symbolic.ceil_div(columns, width)
    padded = ops.pad(
        matrix, [0] * matrix.rank, [*[0] * (matrix.rank - 1), panels * width - columns]
    )
    shape = (*batch, panels, depth // group, width, group)
    *outer, panel, word, column, k = symbolic.axes(shape)
    words = ops.view(padded, shape, (*outer, word * group + k, panel * width + column))
    return ops.reshape(words, (*shape[:-2], width * group))


def unpack(panels: np.ndarray, columns: int, group: int = 1) -> np.ndarray:
    """The matrix that `pack` took."""
    *batch, count, words, size = panels.shape
    split = panels.reshape(*batch, count, words, size // group, group)
    in_order = np.moveaxis(split, (-3, -1), (-4, -3))
    return in_order.reshape(*batch, words * group, count * size // group)[..., :columns]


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
    target: Target,
    shape: Shape,
    sums: Registers,
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    stride: Dim,
    depth: Dim,
    ahead: Pointer | None = None,
    shares: int = PREFETCH_SHARES,
) -> None:
    """Add the products of `depth` elements of each row with the panels' columns, in order. A
    panel has a row for each word of the depth, and this stride between them.

    Meanwhile, prefetch from `ahead` one share of as many bytes as it reads of a panel.
    """
    dot, lanes = shape.dot, shape.lanes

    def left(row: Pointer, k: Any) -> Number:
        if dot.group == 1:
            return lang.splat(row[k], lanes)
        return lang.reinterpret(lang.splat(row.of(INT32)[k], lanes), dot.left)

    def right(panel: Pointer, k: Any, j: int) -> Number:
        bits = panel.load(k * stride + j * lanes * dot.group, lanes * dot.group)
        if dot.group == 1:
            return arithmetic.from_memory(bits, dot.right, target)
        return lang.reinterpret(bits, dot.right)

    def step(k: Any) -> None:
        columns = [
            [right(panel, k + n, j) for n in unroll(dot.words)]
            for panel in panels
            for j in unroll(shape.vectors)
        ]
        for i, row in enumerate(rows):
            words = [left(row, k + n) for n in unroll(dot.words)]
            for j, column in enumerate(columns):
                pairs = list(zip(words, column, strict=True))
                sums[i, j] = dot.add(target.features, sums[i, j], pairs)

    line, size = CACHE_LINE // dot.right.itemsize, shape.width * dot.group
    count = depth // dot.group
    unrolled = count // dot.unroll * dot.unroll
    for k in range(0, unrolled, dot.unroll):
        for offset in unroll(0, 0 if ahead is None else size * dot.unroll // shares, line):
            ahead.prefetch(k * (size // shares) + offset, 2)  # type: ignore[union-attr]
        for n in unroll(0, dot.unroll, dot.words):
            step(k + n)
    if unrolled != count:
        for k in range(unrolled, count, dot.words):
            step(k)
