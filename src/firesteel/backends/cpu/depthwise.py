"""Convolutions whose groups are single channels, or a few. Vectors run along the channels.

A block of neighbouring outputs shares each input that it loads. Where a block meets the padding,
the addresses of its inputs go in a table, so the inner loop knows no borders.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends import convolutions
from firesteel.backends.cpu import arithmetic, microkernel
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT64
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv, Window
from firesteel.lang import Number, Pointer, Registers, kernel, parallel, unroll
from firesteel.passes.matching import assume_below
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# As many sums as two multiply-adds a cycle need, to cover their latency.
_BLOCK = 8
_MAX_ROWS, _MAX_TAPS = 31, 128  # Along an outer axis, and along the last.
# Larger groups are faster as matrix products.
_MAX_GROUP = 24
_TASK_VECTORS = 256
# Up to this many, a block that is clear of the padding has straight code of its own.
_UNROLLED_TAPS = 25
# Blocks that go down a band of rows find most of their inputs in the first-level cache. With fewer
# rows of taps or fewer channels, it is faster to follow one row, which the processor prefetches.
_BAND, _TALL_WINDOW, _CHANNELS_FOR_BANDS = 6, 4, 64
# A band takes as many lines of channels at a time as keep the inputs of a block within this.
_CACHED_BYTES, _LINE = 20 * 1024, 16


@dataclass(frozen=True)
class DepthwiseConv(Primitive):
    """`Conv` with as many filters as channels. Its weights are `[taps * C / groups, C]`, packed.
    They and the sums are float32, and the input may be narrower."""

    conv: Conv
    fill: int = 0  # What the input is padded with.
    skips_padding: bool = False  # Its products are all zero, so whole rows of it are left out.

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x = inputs[0]
        return [(FLOAT32, (*x.shape[:2], *self.conv.places(x.shape)))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, taps = inputs[0].astype(FLOAT32), [window.size for window in self.conv.windows]
        w = microkernel.unpack(inputs[1], x.shape[1]).reshape(*taps, -1, x.shape[1])
        w = np.moveaxis(w, (-1, -2), (0, 1))
        return [convolutions.evaluate_filled(self.conv, sizes, x, w, self.fill)]

    def needs_dense(self, operand: int) -> bool:
        return operand == 1

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.conv.products(result, *inputs)

    def inner_axis(self, operand: int | None) -> int | None:
        return -1 if operand == 1 else 1


def lower(conv: Conv, x: Value, w: Value, target: Target, fill: int = 0) -> Value | None:
    """The convolution by this kernel, if it has enough channels and its groups suit a vector."""
    channels, group = w.shape[:2]
    if not (
        isinstance(channels, int)
        and isinstance(group, int)
        and channels == x.shape[1]
        and channels >= 4
    ):
        return None
    lanes = min(target.lanes(FLOAT32), 1 << channels.bit_length() - 1)
    if group > 1 and lanes % group:
        lanes = math.gcd(lanes, group)  # A vector holds whole groups, or lies within one.
    is_short = group <= _MAX_GROUP and all(w.size <= _MAX_ROWS for w in conv.windows[:-1])
    is_short &= all(w.size <= _MAX_TAPS for w in conv.windows)
    if w.dtype != FLOAT32 or conv.groups == 1 or not conv.windows or not is_short or lanes < 4:
        return None
    finite = assume_below(w, math.inf) if fill == 0 else None  # Zero times infinity is NaN.
    w = w if finite is None else finite
    by_tap = ops.reshape(ops.transpose(w, (*range(2, w.rank), 1, 0)), (-1, channels))
    return emit(DepthwiseConv(conv, fill, finite is not None), x, microkernel.pack(by_tap, lanes))


def generate(spec: Kernel, target: Target) -> Dim:
    generator = _Generator(spec, target)
    generator.tasks()
    outputs = symbolic.product(generator.shape)
    return outputs * (generator.w.shape[1] + 12) // (2 * generator.lanes)


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        assert isinstance(spec.primitive, DepthwiseConv)
        self.primitive, conv = spec.primitive, spec.primitive.conv
        self.x, self.w = (x for x in spec.operands if isinstance(x, Strided))
        self.scope = Scope(target)
        self.channels, self.lanes = int(self.x.shape[1]), int(self.w.shape[-1])
        self.group = self.channels // conv.groups
        *self.outer, self.last = conv.windows
        self.outer_taps = list(np.ndindex(*(window.size for window in self.outer)))
        self.shape = (self.x.shape[0], self.channels, *conv.places(self.x.shape))
        self.position = symbolic.axes(self.shape, "at")
        self.epilogue = Epilogue(spec, self.position, self.position[1], self.lanes)
        width = self.shape[-1]
        self.block = _even_part(width, _BLOCK) if isinstance(width, int) and width else _BLOCK
        # For each input of a block along the last axis: the outputs and taps that use it.
        self.uses: dict[int, list[tuple[int, int]]] = {}
        for output, tap in np.ndindex(self.block, self.last.size):
            offset = output * self.last.stride + tap * self.last.dilation
            self.uses.setdefault(offset, []).append((output, tap))
        self.uses = dict(sorted(self.uses.items()))
        # An entry is the number of a row of taps, and then the address of each input under it.
        self.entry = 1 + len(self.uses)
        self.table = lang.scratch(INT64, len(self.outer_taps) * self.entry)
        self.padding = lang.scratch(arithmetic.in_memory(self.x.dtype), self.channels)
        self.sums = lang.local(FLOAT32, self.block * self.lanes)

    @kernel
    def tasks(self) -> None:
        """A task is some channels of a stretch of a band of rows. Its blocks go down the band."""
        sample, _, *rows, _ = self.position
        width, is_filled = self.shape[-1], lang.memo()
        band, chunk = self._band_and_chunk()
        stretch = -(-_TASK_VECTORS * self.lanes // (band * self.block * chunk)) * self.block
        heights = (self.shape[0], *self.shape[2:-1])
        height = symbolic.product(heights)
        bands = symbolic.ceil_div(height, band)
        extents = (bands, symbolic.ceil_div(width, stretch), -(-self.channels // chunk))
        task, row = symbolic.index("task", symbolic.product(extents)), symbolic.index("row", height)
        which_band, which_stretch, which_chunk = symbolic.unflatten(task, extents)
        where = dict(zip((sample, *rows), symbolic.unflatten(row, heights), strict=True))
        for number in parallel(symbolic.product(extents)):
            if is_filled[0] == 0:
                is_filled[0] = 1
                for channel in range(self.channels):
                    self.padding[channel] = self.primitive.fill
            here = self.scope.at({task: number})
            top, bottom = (here.size((which_band + n) * height // bands) for n in (0, 1))
            start, low = here.size(which_stretch * stretch), here.size(which_chunk * chunk)
            for first in range(start, lang.minimum(start + stretch, width), self.block):
                for y in range(top, bottom):
                    at = here.at({row: y})
                    at = at.at({axis: at.size(dim) for axis, dim in where.items()})
                    self._block(at, first, low, lang.minimum(low + chunk, self.channels))

    def _band_and_chunk(self) -> tuple[int, int]:
        """How many rows and channels a task takes."""
        if len(self.outer_taps) < _TALL_WINDOW or self.channels < _CHANNELS_FOR_BANDS:
            return 1, self.channels
        line_bytes = len(self.outer_taps) * len(self.uses) * _LINE * self.x.dtype.itemsize
        lines = _even_part(-(-self.channels // _LINE), max(_CACHED_BYTES // line_bytes, 1))
        return _BAND, min(lines * _LINE, self.channels)

    @kernel
    def _block(self, scope: Scope, first: Any, low: Any, high: Any) -> None:
        """The outputs from `first` on, for the channels from `low` to `high`."""
        x, start = self.x, first * self.last.stride - self.last.before
        rows, is_inside = [], []
        for taps in self.outer_taps:
            sources = list(map(Window.source, self.outer, self.position[2:], taps))
            rows.append(
                scope.pointer(x, (self.position[0], 0, *sources, 0)) + start * x.strides[-1]
            )
            inside = convolutions.is_inside(sources, x.shape[2:])
            is_inside.append(lang.cast(scope.size(inside), bool))
        is_clear: Any = False
        if self.group == 1 and len(rows) * self.last.size <= _UNROLLED_TAPS:
            fits = (start >= 0) & (start + max(self.uses) < x.shape[-1])
            is_clear = fits & is_inside[0] & is_inside[-1]
        entries = lang.number(0)
        if ~lang.number(is_clear):
            entries = self._fill_table(rows, is_inside, start)

        def vector(scope: Scope, channel: Any) -> None:
            sums = Registers((self.block,), lang.splat(0.0, scope.lanes))
            if is_clear:
                for number, row in enumerate(rows):
                    pixels = [row + offset * x.strides[-1] for offset in self.uses]
                    self._add(scope, channel, sums, number, lambda n: pixels[n])
            else:
                for index in range(entries):
                    entry, dtype = self.table + index * self.entry, self.padding.dtype
                    self._add(
                        scope, channel, sums, entry[0], lambda n: lang.pointer(entry[1 + n], dtype)
                    )
            self._finish(scope, first, sums)

        # A vector of 16 has masks that cost nothing, and an odd length would be loaded in pieces.
        pads_tail = self.lanes == 16 and (self.channels % 16).bit_count() > 1
        sweep(scope, self.position[1], low, high, [self.lanes], vector, pads_tail)

    def _fill_table(
        self, rows: Sequence[Pointer], is_inside: Sequence[Number], start: Number
    ) -> Number:
        """Returns how many entries there are."""
        x, offsets, count = self.x, lang.number(list(self.uses)), lang.number(0)
        fits = (offsets >= -start) & (offsets < x.shape[-1] - start)
        steps = offsets * (x.dtype.itemsize * x.strides[-1])
        for number, (row, inside) in enumerate(zip(rows, is_inside, strict=True)):
            is_input = fits if self.primitive.skips_padding else fits & inside
            addresses = lang.select(is_input, steps + row.address, self.padding.address)
            self.table[count * self.entry] = number
            self.table.store(count * self.entry + 1, addresses)
            count += lang.cast(inside, INT64) if self.primitive.skips_padding else 1
        return count

    @kernel
    def _add(
        self,
        scope: Scope,
        channel: Any,
        sums: Registers,
        number: Any,
        pixel: Callable[[int], Pointer],
    ) -> None:
        """Add the products of the row of taps with this number. `pixel(n)` is its nth input."""
        lanes, group, size = scope.lanes, self.group, self.last.size
        panel = scope.pointer(self.w, (0, 0, 0)) + channel * self.w.shape[1]

        def add(member: Any, read: Callable[[Pointer], Number]) -> None:
            row = panel + (number * (size * group) + member) * self.lanes
            # Each is loaded when it is first needed, as a long window's do not fit the registers.
            weight = functools.cache(lambda t: row.load(t * group * self.lanes, lanes))
            for n, uses in enumerate(self.uses.values()):
                x = arithmetic.from_memory(read(pixel(n)), self.x.dtype, scope.target)
                for output, t in uses:
                    sums[output] = lang.fma(lang.cast(x, FLOAT32), weight(t), sums[output])

        if group >= lanes > 1:
            first = channel // group * group
            for n in range(group):
                add(n, lambda at: at[first + n])
        else:
            for member in unroll(group):
                picks = [lane // group * group + member for lane in unroll(lanes)]
                add(member, lambda at: _spread(at.load(channel, lanes, scope.mask), picks))

    @kernel
    def _finish(self, scope: Scope, first: Number, sums: Registers) -> None:
        place, count, lanes = self.position[-1], self.shape[-1] - first, scope.lanes
        if self.epilogue.chains == 1 and count >= self.block:
            self.epilogue.store(
                [(scope.at({place: first + n}), sums[n]) for n in unroll(self.block)]
            )
        else:
            for n in unroll(self.block):
                self.sums.store(n * lanes, sums[n])
            count = lang.minimum(count, self.block)
            for start in range(0, count, self.epilogue.chains):
                some = [lang.minimum(start + n, count - 1) for n in unroll(self.epilogue.chains)]
                self.epilogue.store(
                    [(scope.at({place: first + n}), self.sums.load(n * lanes, lanes)) for n in some]
                )


def _even_part(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts of `total` that are at most this large."""
    return -(-total // -(-total // most))


def _spread(x: Number, picks: list[int]) -> Number:
    return x if x.lanes == 1 else lang.shuffle(x, x, picks)
