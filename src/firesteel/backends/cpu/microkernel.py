"""The one matrix microkernel, and the packing of its right-hand operand into panels.

The left operand is read in place, one broadcast at a time, through a pointer to each row. So the
same loop serves matrix products, convolutions with no im2col copy, Winograd and attention.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends.cpu import arithmetic
from firesteel.backends.cpu.dots import FMA, Dot
from firesteel.backends.cpu.elements import buffer
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import INT32, UINT8
from firesteel.graph import Value
from firesteel.lang import CACHE_LINE, Number, Pointer, Registers, kernel, unroll
from firesteel.schedule.plan import Strided
from firesteel.symbolic import Dim

# Two multiply-adds start in a cycle, and each takes four.
_FULL_SUMS = 8
# Addresses this far apart share a set of the first-level cache, which may hold only so many lines.
_CACHE_PERIOD, _CACHE_WAYS = 4096, 8
# A prefetch takes the place of a load, so there is one for every two lines that a tile reads.
_BYTES_PER_PREFETCH = 2 * CACHE_LINE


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

    def for_pitch(self, pitch: Dim) -> Shape:
        """With no more rows than the cache can hold, if they are this many elements apart."""
        collides = pitch * self.dot.left.itemsize % _CACHE_PERIOD == 0
        return replace(self, rows=min(self.rows, _CACHE_WAYS)) if collides else self

    def next_height(self, left: Any) -> Any:
        """How many of the rows that are left the next tile takes. A tile with few sums waits on
        their latency, so the last two tiles share their rows evenly instead."""
        is_short = (left > self.rows) & (left < self.rows + _FULL_SUMS // self.vectors)
        half = (left + 1) // 2
        if self.rows > 6:
            half = lang.select(half > 6, (half + 1) // 2 * 2, half)  # One of `heights`.
        return lang.select(is_short, half, lang.minimum(left, self.rows))

    def heights(self, total_rows: Dim) -> list[int]:
        """The numbers of rows to generate code for. A partial tile takes the next one up."""
        if not isinstance(total_rows, int):
            return [*(n for n in (1, 2, 3, 4, 5, 6, 8, 10) if n < self.rows), self.rows]
        # The last block of rows may be the last tile alone, or have whole tiles before it.
        last = total_rows % self.rows
        shared = self.next_height(self.rows + last)
        some = (
            (self.rows, last, shared, self.rows + last - shared)
            if total_rows > self.rows
            else (total_rows,)
        )
        return sorted(set(some) - {0}) or [1]


def choose(target: Target, columns: Dim, dot: Dot = FMA, has_few_rows: bool = False) -> Shape:
    """The tile that takes the fewest cycles for a row of this many columns. The number of rows has
    no say, so engines for different shapes pack the same weights, and share them."""

    def cycles(shape: Shape) -> float:
        # Two multiply-adds and two loads issue in a cycle, and a sum takes four.
        step = max(shape.rows * shape.vectors, shape.rows + shape.vectors, _FULL_SUMS) / 2
        # Fewer rows pull the panel through the cache more often.
        traffic = 1 + 0.25 / shape.rows
        return -(-max(symbolic.hint(columns), 1) // shape.width) * step / shape.rows * traffic

    tiles, lanes = target.tiles_for(dot, has_few_rows), target.lanes(dot.sums)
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


class Prefetcher:
    """Brings `size` elements of weights from memory, spread evenly over `words` steps of a tile's
    depth, of which a loop takes `trip` at a time. Any faster, and the prefetches would hold up the
    loads behind them."""

    def __init__(
        self, shape: Shape, weights: Strided, size: Dim, words: Any, trip: int | None = None
    ) -> None:
        dot, self._total = shape.dot, symbolic.product(weights.shape)
        self._end = buffer(weights.slot, weights.dtype) + (weights.offset + self._total)
        trip = trip or dot.unroll
        read = trip * shape.width * dot.group * dot.right.itemsize
        self._lines = -(-read // _BYTES_PER_PREFETCH)
        trips = lang.maximum(lang.number(words) // trip, 1)
        self._step = lang.minimum(size * dot.right.itemsize // trips, self._lines * CACHE_LINE)
        self._next = lang.Variable(lang.pointer(0, UINT8))

    def start(self, first: Pointer) -> None:
        """Past the last weights come the first. What lies there may not be mapped, and then each
        prefetch would walk the page tables."""
        is_past = first.address >= self._end.address
        self._next.set(lang.select(is_past, first + -self._total, first).of(UINT8))

    def advance(self) -> None:
        """Take as many steps as one trip of the microkernel's loop has."""
        for line in range(self._lines):
            self._next.get().prefetch(line * CACHE_LINE, 2)
        self._next.set(self._next.get() + self._step)


@kernel
def at_height(heights: Sequence[int], count: Any, body: Callable[[int], None]) -> None:
    """Run the body for the lowest of these heights that has `count` rows."""
    *shorter, height = heights
    if not shorter or count > shorter[-1]:
        body(height)
    else:
        at_height(shorter, count, body)


def multiply(
    shape: Shape,
    heights: Sequence[int],
    count: Any,
    accumulate: Callable[[Registers], None],
    result: Pointer,
    stride: Any,
    adds: bool = False,
) -> None:
    """Sum a tile of at least `count` rows, and store it with this stride between rows. The sums
    start from zero or, if it `adds`, from what is there."""

    def body(height: int) -> None:
        sums = Registers((height, shape.vectors), lang.splat(0, shape.lanes, result.dtype))
        places = {(i, j): i * stride + j * shape.lanes for i, j in np.ndindex(sums.shape)}
        for at, offset in places.items() if adds else ():
            sums[at] = result.load(offset, shape.lanes)
        accumulate(sums)
        for at, offset in places.items():
            result.store(offset, sums[at])

    at_height(heights, count, body)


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
    ahead: Prefetcher | None = None,
) -> None:
    """Add the products of `depth` elements of each row with the panels' columns, in order. A
    panel has a row for each word of the depth, and this stride between them."""
    dot, lanes = shape.dot, shape.lanes

    def left(row: Pointer, k: Any) -> Number:
        if dot.group == 1:
            return lang.splat(row[k], lanes)
        return lang.reinterpret(lang.splat(row.of(INT32)[k], lanes), dot.left)

    def right(panel: Pointer, n: int, j: int) -> Number:
        bits = panel.load(n * stride + j * lanes * dot.group, lanes * dot.group)
        if dot.group == 1:
            return arithmetic.from_memory(bits, dot.right, target)
        return lang.reinterpret(bits, dot.right)

    def steps(k: Any, count: int) -> None:
        for first in unroll(0, count, dot.words):
            own = range(first, first + dot.words)
            columns = [
                [right(panel.get(), n, j) for n in own]
                for panel in moving
                for j in range(shape.vectors)
            ]
            for i, row in enumerate(rows):
                words = [left(row, k + n) for n in own]
                for j, column in enumerate(columns):
                    pairs = list(zip(words, column, strict=True))
                    sums[i, j] = dot.add(target.features, sums[i, j], pairs)
        for panel in moving:
            panel.set(panel.get() + count * stride)

    # Given an index into a panel, LLVM loads several steps' weights at once, and spills them.
    moving = [lang.Variable(panel) for panel in panels]
    count = depth // dot.group
    unrolled = count // dot.unroll * dot.unroll
    for k in range(0, unrolled, dot.unroll):
        if ahead is not None:
            ahead.advance()
        steps(k, dot.unroll)
    if unrolled != count:
        for k in range(unrolled, count, dot.words):
            steps(k, dot.words)
