"""A block of rows for a `PairedProduct`, copied into a thread's cache and scaled.

Pairing spreads the rounding error of a row's largest inputs to outputs that hardly see them. So a
row with an infinity, a NaN or only a few large values is noticed, to be multiplied plainly.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from firesteel import lang, symbolic
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.backends.cpu.pairing import MAGNITUDE, STEPS, largest_extra
from firesteel.backends.cpu.product_problem import Problem, RowTable
from firesteel.dtypes import FLOAT32, INT32, INT64
from firesteel.lang import Number, Pointer, kernel, unroll
from firesteel.schedule.plan import Strided

# An input is large if it is this share of its row's Euclidean norm. Smaller ones count by their
# squares, as parts of one.
_LARGE = 2.0**-9


def pitch(p: Problem) -> int:
    """With an odd number of lines to each, a tile's rows fall in different sets of the cache."""
    return _length(p) | p.tile.lanes


def _length(p: Problem) -> int:
    depth = int(p.depth) * p.taps
    return depth + -depth % (STEPS * p.tile.lanes)


class Block:
    """For each copy it has the number of its row, its scale, and its sum of `a0 a1`. The first
    `paired[0]` of them may be paired."""

    def __init__(self, p: Problem, most: int, by_step: Strided, needed: Strided) -> None:
        self.p, self.lanes, self.by_step, self.needed = p, p.tile.lanes, by_step, needed
        self.depth, self.length, self.pitch = int(p.depth) * p.taps, _length(p), pitch(p)
        self.table = RowTable(p, p.loops[1], most + p.tile.rows)
        self.copies = lang.scratch(FLOAT32, symbolic.minimum(p.rows, most) * self.pitch)
        self.sources, self.paired = lang.scratch(INT64, most), lang.scratch(INT64, 1)
        self.scales, self.extras = lang.scratch(FLOAT32, most), lang.scratch(FLOAT32, most)

    @kernel
    def fill(self, scope: Scope, first: Number, count: Number, block: Any) -> None:
        """Unless this thread holds that block already."""
        if self.table.holds[0] != block + 1:
            self.table.fill(scope, first, first + count, block)
            self._copy(scope, first, count)

    @kernel
    def _copy(self, scope: Scope, first: Number, count: Number) -> None:
        needed, paired = scope.pointer(self.needed, (0,))[0], lang.number(0)
        squares = lang.number(0.0, FLOAT32)
        # One row is gathered while the scale of the one before it is being worked out.
        for later in range(count + 1):
            # Half the exponent of the mean square, which is 0 or 127 if that is out of range.
            half = lang.bitcast(squares * (1 / self.depth), INT32) >> 24 & 127
            exponent, n = half + (64 - MAGNITUDE), later - 1
            if later < count:
                squares = self._gather(scope, later)
            if later > 0:
                self.extras[n], large = self._scale(n, lang.bitcast(254 - exponent << 23, FLOAT32))
                self.sources[n], self.scales[n] = first + n, lang.bitcast(exponent << 23, FLOAT32)
                is_even = abs(self.extras[n]) < largest_extra(self.depth)
                if (large >= needed) & is_even & (half > 0) & (half < 127):
                    if paired < n:
                        self._swap(paired, n)
                    paired += 1
        self.paired[0] = paired

    def row(self, n: Any) -> Pointer:
        return self.copies + n * self.pitch

    @kernel
    def _gather(self, scope: Scope, n: Any) -> Number:
        """Copy a row, times the scales of the steps, and return the sum of its squares."""
        p, lanes = self.p, self.lanes
        squares, step = lang.Variable(lang.splat(0.0, lanes)), symbolic.index("step", p.depth)
        for k in unroll(self.depth // lanes * lanes, self.length, lanes):
            self.row(n).store(k, lang.splat(0.0, lanes))
        for tap in range(p.taps):
            (source,) = self.table.under(tap, n, [self.table.address(n)])
            scales = scope.pointer(self.by_step, (0,)) + tap * p.depth
            copy = self.row(n) + tap * p.depth

            def vector(inner: Scope, k: Any) -> None:
                x = operator.mul(*(at.load(k, inner.lanes, inner.mask) for at in (source, scales)))
                copy.store(k, x, inner.mask)
                squares.set(squares.get() + lang.across(operator.add, x * x, lanes))

            sweep(scope, step, 0, p.depth, [4 * lanes, lanes], vector, pads_tail=True)
        return lang.across(operator.add, squares.get())

    @kernel
    def _scale(self, n: Any, factor: Number) -> tuple[Number, Number]:
        """Returns the row's sum of `a0 a1`, and how many of its inputs are large."""
        lanes, copy, stretch = self.lanes, self.row(n), STEPS * self.lanes
        enough = (_LARGE * 2.0**MAGNITUDE) ** 2 * self.depth
        extra, large = lang.splat(0.0, lanes), lang.splat(0.0, lanes)
        for k in range(0, self.length, stretch):
            x = [copy.load(k + i * lanes, lanes) * factor for i in unroll(STEPS)]
            for i, part in enumerate(x):
                copy.store(k + i * lanes, part)
            large += functools.reduce(operator.add, (lang.minimum(y * y, enough) for y in x))
            halves = lang.join(x[:2]), lang.join([x[2], x[2]])
            a0, a1 = (lang.shuffle(*halves, list(unroll(i, stretch, STEPS))) for i in (0, 1))
            extra = lang.fma(a0, a1, extra)
        return lang.across(operator.add, extra), lang.across(operator.add, large) * (1 / enough)

    @kernel
    def _swap(self, m: Any, n: Any) -> None:
        for table in self.sources, self.scales, self.extras:
            table[m], table[n] = table[n], table[m]
        for k in range(0, self.length, self.lanes):
            kept = self.row(m).load(k, self.lanes)
            self.row(m).store(k, self.row(n).load(k, self.lanes))
            self.row(n).store(k, kept)
