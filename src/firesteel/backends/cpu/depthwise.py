"""Convolutions whose groups are single channels, or a few. Vectors run along the channels.

A block of neighbouring outputs shares each input that it loads. The addresses of the block's
inputs go in a table, with a row of zeros for the padding, so the inner loop knows no borders.
"""

from __future__ import annotations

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
from firesteel.graph.products import Conv
from firesteel.lang import Number, Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# As many sums as two multiply-adds a cycle need, to cover their latency.
_BLOCK = 8
_MAX_TAPS = 31
# Larger groups are faster as matrix products.
_MAX_GROUP = 24
_TASK_VECTORS = 256


@dataclass(frozen=True)
class DepthwiseConv(Primitive):
    """`Conv` with as many filters as channels. Its weights are `[taps * C / groups, C]`, packed.
    They and the sums are float32, and the input may be narrower."""

    conv: Conv
    fill: int = 0  # What the input is padded with.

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
    is_short = all(window.size <= _MAX_TAPS for window in conv.windows) and group <= _MAX_GROUP
    if w.dtype != FLOAT32 or conv.groups == 1 or not conv.windows or not is_short or lanes < 4:
        return None
    by_tap = ops.reshape(ops.transpose(w, (*range(2, w.rank), 1, 0)), (-1, channels))
    return emit(DepthwiseConv(conv, fill), x, microkernel.pack(by_tap, lanes))


def generate(spec: Kernel, target: Target) -> Dim:
    generator = _Generator(spec, target)
    generator.tasks()
    outputs = symbolic.product(generator.shape)
    return outputs * (generator.w.shape[1] + 12) // (2 * generator.lanes)


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        assert isinstance(spec.primitive, DepthwiseConv)
        conv, self.fill = spec.primitive.conv, spec.primitive.fill
        self.x, self.w = (x for x in spec.operands if isinstance(x, Strided))
        self.scope, self.channels, self.lanes = (
            Scope(target),
            int(self.x.shape[1]),
            int(self.w.shape[-1]),
        )
        self.group = self.channels // conv.groups
        *self.outer, self.last = conv.windows
        self.outer_taps = math.prod(window.size for window in self.outer)
        self.shape = (self.x.shape[0], self.channels, *conv.places(self.x.shape))
        self.position = symbolic.axes(self.shape, "at")
        self.epilogue = Epilogue(spec, self.position, self.position[1], self.lanes)
        width = self.shape[-1]
        self.block = (
            -(-width // -(-width // _BLOCK)) if isinstance(width, int) and width else _BLOCK
        )
        # For each input of a block along the last axis: the outputs and taps that use it.
        self.uses: dict[int, list[tuple[int, int]]] = {}
        for output, tap in np.ndindex(self.block, self.last.size):
            offset = output * self.last.stride + tap * self.last.dilation
            self.uses.setdefault(offset, []).append((output, tap))
        self.uses = dict(sorted(self.uses.items()))
        self.table = lang.local(INT64, self.outer_taps * len(self.uses))
        self.zeros = lang.scratch(arithmetic.in_memory(self.x.dtype), self.channels)
        self.sums = lang.scratch(FLOAT32, self.block * self.channels + self.lanes)

    @kernel
    def tasks(self) -> None:
        """A task is a stretch of one row of outputs."""
        sample, _, *rows, place = self.position
        width, is_zeroed = self.shape[-1], lang.memo()
        stretch = -(-_TASK_VECTORS * self.lanes // (self.block * self.channels)) * self.block
        extents = (self.shape[0], *self.shape[2:-1], symbolic.ceil_div(width, stretch))
        task = symbolic.index("task", symbolic.product(extents))
        *where, part = symbolic.unflatten(task, extents)
        for number in parallel(symbolic.product(extents)):
            if is_zeroed[0] == 0:
                is_zeroed[0] = 1
                for channel in range(self.channels):
                    self.zeros[channel] = self.fill
            here = self.scope.at({task: number})
            here = here.at(dict(zip((sample, *rows), map(here.size, where), strict=True)))
            start = lang.number(here.size(part * stretch))
            for first in range(start, lang.minimum(start + stretch, width), self.block):
                self._locate(here, first)
                sweep(here, self.position[1], 0, self.channels, [self.lanes], self._sum)
                for n in range(lang.minimum(width - first, self.block)):
                    self._finish(here.at({place: first + n}), self.sums + n * self.channels)

    def _locate(self, scope: Scope, first: Any) -> None:
        x, offsets = self.x, lang.number(list(self.uses))
        start = first * self.last.stride - self.last.before
        fits = (offsets >= -start) & (offsets < x.shape[-1] - start)
        steps = offsets * (x.dtype.itemsize * x.strides[-1])
        for n, taps in enumerate(np.ndindex(*(window.size for window in self.outer))):
            rows = [
                w.source(at, t)
                for w, at, t in zip(self.outer, self.position[2:], taps, strict=False)
            ]
            inside = symbolic.product(
                symbolic.at_least(at, 0) * symbolic.at_least(extent - 1, at)
                for at, extent in zip(rows, x.shape[2:], strict=False)
            )
            row = scope.pointer(x, (self.position[0], 0, *rows, 0)) + start * x.strides[-1]
            is_input = fits & lang.cast(scope.size(inside), bool)
            addresses = lang.select(is_input, steps + row.address, self.zeros.address)
            self.table.store(n * len(self.uses), addresses)

    @kernel
    def _sum(self, scope: Scope, channel: Any) -> None:
        lanes, sums = scope.lanes, Registers((self.block,), lang.splat(0.0, scope.lanes))
        group, size = self.group, self.last.size
        panel = scope.pointer(self.w, (0, 0, 0)) + channel * self.w.shape[1]

        def add(addresses: Pointer, row: Pointer, read: Callable[[Pointer], Number]) -> None:
            weights = [row.load(t * group * self.lanes, lanes) for t in unroll(size)]
            for n, uses in enumerate(self.uses.values()):
                bits = read(lang.pointer(addresses[n], self.zeros.dtype))
                x = lang.cast(arithmetic.from_memory(bits, self.x.dtype, scope.target), FLOAT32)
                for output, t in uses:
                    sums[output] = lang.fma(x, weights[t], sums[output])

        for number in range(self.outer_taps):
            addresses, row = (
                self.table + number * len(self.uses),
                panel + number * (size * group * self.lanes),
            )
            if group >= lanes > 1:
                first = channel // group * group
                for n in range(group):
                    add(addresses, row + n * self.lanes, lambda pixel: pixel[first + n])
            else:
                for member in unroll(group):
                    picks = [lane // group * group + member for lane in unroll(lanes)]
                    add(
                        addresses,
                        row + member * self.lanes,
                        lambda pixel: _spread(pixel.load(channel, lanes), picks),
                    )
        for output in unroll(self.block):
            self.sums.store(output * self.channels + channel, sums[output])

    @kernel
    def _finish(self, scope: Scope, sums: Pointer) -> None:
        width = self.lanes * min(4, 1 << (self.channels // self.lanes).bit_length() - 1)
        for start in range(0, self.channels, width):
            self.epilogue.finish([(scope, (sums + start).load)], start, width)


def _spread(x: Number, picks: list[int]) -> Number:
    return x if x.lanes == 1 else lang.shuffle(x, x, picks)
