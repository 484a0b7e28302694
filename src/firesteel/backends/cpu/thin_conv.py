"""Convolutions with few weights: the 1 by 1 layers of mobile networks, and most first layers.

Their sums are short, so what surrounds the products matters. A tile of pixels meets every panel in
turn, at fixed distances in memory, and the epilogue takes the sums from their registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firesteel import lang, symbolic
from firesteel.backends import convolutions
from firesteel.backends.cpu import arithmetic, microkernel, product
from firesteel.backends.cpu.elements import Scope, buffer, sweep
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.product import PackedConv
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import INT64
from firesteel.graph import Value, emit, terms
from firesteel.graph.products import Conv, Window
from firesteel.graph.terms import Term
from firesteel.lang import Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided, extent
from firesteel.symbolic import Dim

# The longest sums of a window. Where they are longer, the general kernel is as fast.
_WINDOW_DEPTH = 48
# A loop over up to this many words is written out too.
_SHORT_DEPTH = 12
_TASK_CYCLES = 10_000
# How far ahead it asks for the lines that it will write.
_TILES_AHEAD = 2


@dataclass(frozen=True)
class ThinConv(PackedConv):
    """A `PackedConv` that this kernel computes."""

    depth: int = 0  # The input's channels.
    reads_any_layout: bool = False  # Only then may it have padding.

    @property
    def takes_prologue(self) -> bool:
        return self.conv.is_pointwise and not self.reads_any_layout

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.conv.products(result, (1, self.depth))

    def inner_axis(self, operand: int | None) -> int | None:
        return None if operand == 0 and self.reads_any_layout else super().inner_axis(operand)


def lower(sums: Value, reads_any_layout: bool = False) -> Value | None:
    """The result of `product.lower_conv`, by this kernel if it suits."""
    if not isinstance(packed := sums.primitive, PackedConv):
        return None
    (x, panels), conv = sums.operands, packed.conv
    depth, taps = x.shape[1], math.prod(window.size for window in conv.windows)
    pixels = symbolic.product(sums.shape[2:])
    if (
        not (isinstance(depth, int) and isinstance(panels.size, int))
        or not 0 < panels.size * panels.dtype.itemsize <= product.RESIDENT_BYTES
        or conv.groups > 1
        or (packed.tile.dot.group > 1 if reads_any_layout else convolutions.is_padded(conv))
        or (taps > 1 and taps * depth > _WINDOW_DEPTH)
        or (isinstance(pixels, int) and pixels < packed.tile.rows)  # Its tiles have one height.
    ):
        return None
    return emit(ThinConv(**vars(packed), depth=depth, reads_any_layout=reads_any_layout), x, panels)


def generate(spec: Kernel, target: Target) -> Dim:
    generator = _Generator(spec, target)
    generator.tasks()
    return generator.rows * generator.row_cycles


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        primitive, (x, w) = spec.primitive, spec.operands
        assert isinstance(primitive, ThinConv) and isinstance(w, Strided)
        self.tile, self.fill, self.w, self.scope = primitive.tile, primitive.fill, w, Scope(target)
        samples, columns, *space = map(extent, spec.rows)
        self.rows, self.columns = symbolic.product((samples, *space)), int(columns)
        self.row, self.column = symbolic.index("row", self.rows), symbolic.index("column", columns)
        self.channel = symbolic.index("channel", primitive.depth)
        sample, *places = symbolic.unflatten(self.row, (samples, *space))
        # A tile's pixels are steps from its first one, so their addresses differ by constants.
        self.step = symbolic.index("step", self.tile.rows)
        places[max(axis for axis, n in enumerate(space) if n != 1)] += self.step
        self.epilogue = Epilogue(spec, (sample, self.column, *places), self.column, self.tile.lanes)
        if isinstance(x, Term):
            axes = symbolic.axes((samples, primitive.depth, *space), "s")
            changes = dict(zip(axes, (sample, self.channel, *places), strict=True))
            (x,) = terms.substitute([x], changes)
            self.runs = [_Run(0, primitive.depth)]
        else:
            self.runs = _runs(primitive.conv, x, sample, places)
        self.x, self.length = x, sum(run.length for run in self.runs)
        self.is_inside = symbolic.product(run.is_inside for run in (self.runs[0], self.runs[-1]))
        # For a tile whose inputs are computed, or whose windows are uneven or meet the padding.
        self.copies = lang.scratch(arithmetic.in_memory(x.dtype), self.tile.rows * self.length)
        per_cycle = int(2 * self.tile.lanes * self.tile.dot.speed)
        self.row_cycles = self.columns * (self.length + 8) // per_cycle + 1

    def _divisions(self) -> list[Dim]:
        """Those that find a pixel's sample and line, where an address needs them."""
        roots = (self.epilogue.place, self.epilogue.value, self.x)
        dims = [self.runs[0].offset, self.is_inside]
        for term in terms.walk(root for root in roots if isinstance(root, Term)):
            dims += term.indices
        others = {self.step, self.column, self.channel}
        return [x for x in symbolic.calls(dims) if self.row in x.symbols and not x.symbols & others]

    @kernel
    def tasks(self) -> None:
        height = self.tile.rows
        stretch = max(_TASK_CYCLES // (self.row_cycles * height), 1) * height
        for task in parallel(symbolic.ceil_div(self.rows, stretch)):
            for top in range(task * stretch, lang.minimum((task + 1) * stretch, self.rows), height):
                first, last = (self.scope.at({self.row: top + i}) for i in (0, height - 1))
                is_even = lang.number(top + height) <= self.rows
                for division in self._divisions():
                    is_even &= lang.number(first.size(division)) == last.size(division)
                for end in (0, height - 1):
                    is_even &= lang.cast(first.at({self.step: end}).size(self.is_inside), bool)
                if is_even:
                    self._pixels(lambda i: first.at({self.step: i}), False)
                else:  # Each pixel finds its own place. Any past the end repeat the last.
                    still, final = self.scope.at({self.step: 0}), self.rows - 1
                    self._pixels(
                        lambda i: still.at({self.row: lang.minimum(top + i, final)}),
                        self.is_inside != 1 or len(self.runs) > 1,
                    )

    @kernel
    def _pixels(self, pixel: Callable[[Any], Scope], copies_windows: bool) -> None:
        scopes, x = [pixel(i) for i in unroll(self.tile.rows)], self.x
        if isinstance(x, Term) or copies_windows:
            for n in range(len(scopes)):
                if isinstance(x, Term):
                    self._prologue(x, pixel(n), self.copies + n * self.length)
                else:
                    self._copy_window(x, pixel(n), self.copies + n * self.length)
            rows = [self.copies + i * self.length for i in unroll(len(scopes))]
            runs = [_Run(0, self.length)]
        else:
            corner = self.runs[0].offset
            rows = [buffer(x.slot, x.dtype) + scope.size(corner) for scope in scopes]
            runs = [replace(run, offset=run.offset - corner) for run in self.runs]
        whole, rest = divmod(self.columns, self.tile.width)
        if whole:
            for panel in range(whole):
                self._tile(scopes, rows, runs, panel, self.tile.width)
        if rest:
            self._tile(scopes, rows, runs, whole, rest)

    def _copy_window(self, x: Strided, scope: Scope, row: Pointer) -> None:
        longest = max(run.length for run in self.runs)
        padding = lang.local(row.dtype, longest)
        padding.store(0, lang.splat(self.fill, longest, row.dtype))
        for run in self.runs:
            is_inside = lang.cast(scope.size(run.is_inside), bool)
            source = buffer(x.slot, x.dtype) + scope.size(run.offset)
            row.store(0, lang.select(is_inside, source, padding).load(0, run.length))
            row += run.length

    def _prologue(self, x: Term, scope: Scope, row: Pointer) -> None:
        """One pixel at a time: the processor prefetches one run of memory better than many."""

        def compute(vector: Scope, channel: Any) -> None:
            bits = arithmetic.to_memory(vector.value(x), x.dtype, scope.target)
            row.store(channel, lang.splat(bits, vector.lanes))

        sweep(scope, self.channel, 0, self.length, [4 * self.tile.lanes, self.tile.lanes], compute)

    def _tile(
        self,
        scopes: Sequence[Scope],
        rows: Sequence[Pointer],
        runs: Sequence[_Run],
        panel: Any,
        width: int,
    ) -> None:
        lanes, dot = self.tile.lanes, self.tile.dot
        vectors = [min(width - start, lanes) for start in range(0, width, lanes)]
        sums = Registers((len(rows), len(vectors)), lang.splat(0, lanes, dot.sums))
        weights = self.scope.pointer(self.w, (0, 0, 0, 0)) + panel * self.w.strides[-3]
        if self.columns > self.length:  # Then most of its traffic is the result's.
            for i in range(len(rows)):
                later = scopes[0].at({self.step: i + _TILES_AHEAD * len(rows)})
                self.epilogue.prefetch(later, self.step, panel * self.tile.width, width)
        self._add_products(sums, rows, runs, weights)
        start = panel * self.tile.width
        for size in dict.fromkeys(vectors):
            self.epilogue.store(
                [
                    (
                        scope.along(self.column, start + j * lanes, size),
                        lang.part(sums[i, j], 0, size),
                    )
                    for i, scope in enumerate(scopes)
                    for j in range(len(vectors))
                    if vectors[j] == size
                ]
            )

    @kernel
    def _add_products(
        self, sums: Registers, rows: Sequence[Pointer], runs: Sequence[_Run], weights: Pointer
    ) -> None:
        """A loop takes runs of equal length. Were they written out, LLVM would keep the inputs
        that neighbouring windows share, and spill."""
        dot, stride, target = self.tile.dot, self.w.strides[-2], self.scope.target
        for length, group in itertools.groupby(runs, lambda run: run.length):
            offsets, words = [run.offset for run in group], length // dot.group
            table = lang.local(INT64, len(offsets))
            for n, offset in enumerate(offsets):
                table[n] = offset
            unrolled = words if dot.unroll > 1 and words <= _SHORT_DEPTH else dot.unroll
            tile = replace(self.tile, vectors=sums.shape[1], dot=replace(dot, unroll=unrolled))
            for n in range(len(offsets)):
                moved = [row + table[n] for row in rows]
                microkernel.add_products(target, tile, sums, moved, [weights], stride, length)
                weights += words * stride


@dataclass(frozen=True)
class _Run:
    """Neighbours in memory that are neighbours in a pixel's sums too."""

    offset: Dim
    length: int
    is_inside: Dim = 1  # And not in the padding.


def _runs(conv: Conv, x: Strided, sample: Dim, places: Sequence[Dim]) -> list[_Run]:
    """All that a pixel reads, in the order of the weights."""
    runs, depth = list[_Run](), int(x.shape[1])
    length = depth if x.strides[1] == 1 else 1
    for taps in np.ndindex(*(window.size for window in conv.windows)):
        sources = list(map(Window.source, conv.windows, places, taps))
        is_inside = (
            convolutions.is_inside(sources, x.shape[2:]) if convolutions.is_padded(conv) else 1
        )
        for channel in range(0, depth, length):
            run = _Run(x.locate((sample, channel, *sources)), length, is_inside)
            last = runs[-1] if runs else run
            if last.offset + last.length == run.offset and last.is_inside == is_inside:
                run = replace(last, length=runs.pop().length + length)
            runs.append(run)
    return runs
