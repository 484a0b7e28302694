"""Convolutions with no padding and few weights, as in mobile networks and in most first layers.

Their sums are short, so what surrounds the products matters. A tile of pixels meets every panel in
turn, at fixed distances in memory, and the epilogue takes the sums from their registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic, microkernel, product
from firesteel.backends.cpu.elements import Scope, buffer, sweep
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.product import PackedConv
from firesteel.backends.cpu.targets import Target
from firesteel.graph import Value, emit, terms
from firesteel.graph.products import Window
from firesteel.graph.terms import Term
from firesteel.lang import Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided, extent
from firesteel.symbolic import Dim

# A window's taps are written out, so its sums must be no longer than this.
_WINDOW_DEPTH = 48
# So is a loop over up to this many words.
_SHORT_DEPTH = 12
_TASK_CYCLES = 10_000


@dataclass(frozen=True)
class ThinConv(PackedConv):
    """A `PackedConv` that this kernel computes."""

    depth: int = 0  # The input's channels.

    @property
    def takes_prologue(self) -> bool:
        return all(window.size == window.stride == 1 for window in self.conv.windows)

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.conv.products(result, (1, self.depth))


def prefer(sums: Value) -> Value:
    """The result of `product.lower_conv`, by this kernel if it suits."""
    if not isinstance(packed := sums.primitive, PackedConv):
        return sums
    (x, panels), windows = sums.operands, packed.conv.windows
    depth, taps = x.shape[1], math.prod(window.size for window in windows)
    if (
        not (isinstance(depth, int) and isinstance(panels.size, int))
        or not 0 < panels.size * panels.dtype.itemsize <= product.RESIDENT_BYTES
        or packed.conv.groups > 1
        or any(window.before != 0 or window.after != 0 for window in windows)
        or (taps > 1 and taps * depth > _WINDOW_DEPTH)
        # Its tiles have one height, which a single pixel would waste.
        or (
            isinstance(pixels := symbolic.product(sums.shape[2:]), int)
            and pixels < packed.tile.rows
        )
    ):
        return sums
    return emit(ThinConv(**vars(packed), depth=depth), x, panels)


def generate(spec: Kernel, target: Target) -> Dim:
    generator = _Generator(spec, target)
    generator.tasks()
    return generator.rows * generator.row_cycles


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        assert isinstance(spec.primitive, ThinConv) and isinstance(spec.operands[1], Strided)
        conv, self.tile, self.depth = spec.primitive.conv, spec.primitive.tile, spec.primitive.depth
        self.x, self.w, self.scope = spec.operands[0], spec.operands[1], Scope(target)
        samples, columns, *space = map(extent, spec.rows)
        self.rows, self.columns = symbolic.product((samples, *space)), int(columns)
        self.row, self.column = symbolic.index("row", self.rows), symbolic.index("column", columns)
        self.channel = symbolic.index("channel", self.depth)
        sample, *places = symbolic.unflatten(self.row, (samples, *space))
        # A tile's pixels are steps from its first one, so their addresses differ by constants.
        self.step = symbolic.index("step", self.tile.rows)
        places[max(axis for axis, n in enumerate(space) if n != 1)] += self.step
        self.epilogue = Epilogue(spec, (sample, self.column, *places), self.column, self.tile.lanes)
        corner = [window.source(at, 0) for window, at in zip(conv.windows, places, strict=True)]
        roots = [self.epilogue.place, self.epilogue.value]
        self.offset: Dim = 0
        self.runs: list[tuple[Dim, int]] = [(0, self.depth)]
        if isinstance(self.x, Term):
            axes = symbolic.axes((samples, self.depth, *space), "s")
            changes = dict(zip(axes, (sample, self.channel, *places), strict=True))
            (self.x,) = terms.substitute([self.x], changes)
            self.inputs = lang.scratch(
                arithmetic.in_memory(self.x.dtype), self.tile.rows * self.depth
            )
            roots.append(self.x)
        else:
            self.offset = self.x.locate((sample, 0, *corner))
            self.runs = _runs(conv.windows, self.x)
        # The divisions that find a pixel's sample and line, where an address needs them.
        used = symbolic.calls([self.offset, *(i for t in terms.walk(roots) for i in t.indices)])
        others = {self.step, self.column, self.channel}
        self.divisions = [x for x in used if self.row in x.symbols and not x.symbols & others]
        length = sum(depth for _, depth in self.runs)
        per_cycle = int(2 * self.tile.lanes * self.tile.dot.speed)
        self.row_cycles = self.columns * (length + 8) // per_cycle + 1

    @kernel
    def tasks(self) -> None:
        height = self.tile.rows
        stretch = max(_TASK_CYCLES // (self.row_cycles * height), 1) * height
        for task in parallel(symbolic.ceil_div(self.rows, stretch)):
            for top in range(task * stretch, lang.minimum((task + 1) * stretch, self.rows), height):
                first, last = (self.scope.at({self.row: top + i}) for i in (0, height - 1))
                is_even = lang.number(top + height) <= self.rows
                for division in self.divisions:
                    is_even &= lang.number(first.size(division)) == last.size(division)
                if is_even:
                    self._pixels(lambda i: first.at({self.step: i}))
                else:  # Each pixel finds its own place. Any past the end repeat the last.
                    still, end = self.scope.at({self.step: 0}), self.rows - 1
                    self._pixels(lambda i: still.at({self.row: lang.minimum(top + i, end)}))

    @kernel
    def _pixels(self, pixel: Callable[[Any], Scope]) -> None:
        scopes = [pixel(i) for i in unroll(self.tile.rows)]
        if isinstance(self.x, Term):
            rows = [self.inputs + i * self.depth for i in unroll(len(scopes))]
            for n in range(len(scopes)):
                self._prologue(self.x, pixel(n), self.inputs + n * self.depth)
        else:
            rows = [buffer(self.x.slot, self.x.dtype) + scope.size(self.offset) for scope in scopes]
        whole, rest = divmod(self.columns, self.tile.width)
        if whole:
            for panel in range(whole):
                self._tile(scopes, rows, panel, self.tile.width)
        if rest:
            self._tile(scopes, rows, whole, rest)

    def _prologue(self, x: Term, scope: Scope, row: Pointer) -> None:
        """One pixel at a time, since the processor prefetches one run of memory better than six."""

        def compute(vector: Scope, channel: Any) -> None:
            bits = arithmetic.to_memory(vector.value(x), x.dtype, scope.target)
            row.store(channel, lang.splat(bits, vector.lanes))

        sweep(scope, self.channel, 0, self.depth, [4 * self.tile.lanes, self.tile.lanes], compute)

    def _tile(
        self, scopes: Sequence[Scope], rows: Sequence[Pointer], panel: Any, width: int
    ) -> None:
        lanes, dot, stride = self.tile.lanes, self.tile.dot, self.w.strides[-2]
        vectors = [min(width - start, lanes) for start in range(0, width, lanes)]
        sums = Registers((len(rows), len(vectors)), lang.splat(0, lanes, dot.sums))
        weights = self.scope.pointer(self.w, (0, 0, 0, 0)) + panel * self.w.strides[-3]
        for shift, depth in self.runs:
            words = depth // dot.group
            whole = replace(dot, unroll=words) if dot.unroll > 1 and words <= _SHORT_DEPTH else dot
            tile = replace(self.tile, vectors=len(vectors), dot=whole)
            moved = [row + shift for row in rows]
            microkernel.add_products(self.scope.target, tile, sums, moved, [weights], stride, depth)
            weights += words * stride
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


def _runs(windows: Sequence[Window], x: Strided) -> list[tuple[Dim, int]]:
    """The offset and length of each run of memory under a window, in the order of its taps."""
    runs: list[tuple[Dim, int]] = []
    for taps in np.ndindex(*(window.size for window in windows)):
        steps = zip(taps, windows, x.strides[2:], strict=True)
        offset, length = sum(tap * w.dilation * step for tap, w, step in steps), int(x.shape[1])
        if runs and sum(runs[-1]) == offset:
            offset, length = runs[-1][0], runs.pop()[1] + length
        runs.append((offset, length))
    return runs
