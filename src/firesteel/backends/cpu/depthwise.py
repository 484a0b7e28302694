"""Depthwise convolution, with vectors along the channels.

A block of neighbouring outputs shares each input that it loads. The addresses of the block's
inputs go in a table, with a row of zeros for the padding, so the inner loop knows no borders.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT64
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv
from firesteel.lang import Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# As many sums as two multiply-adds a cycle need, to cover their latency.
_BLOCK = 8
_MAX_TAPS = 31
_TASK_VECTORS = 256


@dataclass(frozen=True)
class DepthwiseConv(Primitive):
    """`Conv` with one filter for each channel, whose weights are `[*taps, C]`."""

    conv: Conv

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x = inputs[0]
        return [(x.dtype, (*x.shape[:2], *self.conv.places(x.shape)))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self.conv.evaluate(sizes, inputs[0], np.moveaxis(inputs[1], -1, 0)[:, None])

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.conv.products(result, *inputs)

    def inner_axis(self, operand: int | None) -> int | None:
        return -1 if operand == 1 else 1


def lower(conv: Conv, x: Value, w: Value) -> Value | None:
    """The convolution by this kernel, if it has enough channels and few enough taps."""
    fits = x.dtype == FLOAT32 and w.shape[0] == conv.groups and conv.groups >= 4
    if not fits or not conv.windows or max(window.size for window in conv.windows) > _MAX_TAPS:
        return None
    by_tap = ops.move_axis(ops.squeeze(w, 1), 0, -1)
    return emit(DepthwiseConv(conv), x, by_tap)


def generate(spec: Kernel, target: Target) -> Dim:
    generator = _Generator(spec, target)
    generator.tasks()
    outputs = symbolic.product(generator.shape)
    return outputs * (generator.outer_taps * generator.last.size + 12) // (2 * generator.lanes)


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        assert isinstance(spec.primitive, DepthwiseConv)
        conv = spec.primitive.conv
        self.x, self.w = (x for x in spec.operands if isinstance(x, Strided))
        self.scope, self.channels = Scope(target), conv.groups
        self.lanes = min(target.lanes(FLOAT32), 1 << self.channels.bit_length() - 1)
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
        self.zeros = lang.scratch(FLOAT32, self.channels)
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
                    self.zeros[channel] = 0.0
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
        steps = offsets * (4 * x.strides[-1])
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
        tap = symbolic.index("tap", self.outer_taps)
        outer = symbolic.unflatten(tap, [window.size for window in self.outer])
        for number in range(self.outer_taps):
            row = scope.at({tap: number}).pointer(self.w, (*outer, 0, 0)) + channel
            weights = [row.load(t * self.w.strides[-2], lanes) for t in unroll(self.last.size)]
            addresses = self.table + number * len(self.uses)
            for n, uses in enumerate(self.uses.values()):
                x = lang.pointer(addresses[n], FLOAT32).load(channel, lanes)
                for output, t in uses:
                    sums[output] = lang.fma(x, weights[t], sums[output])
        for output in unroll(self.block):
            self.sums.store(output * self.channels + channel, sums[output])

    @kernel
    def _finish(self, scope: Scope, sums: Pointer) -> None:
        width = self.lanes * min(4, 1 << (self.channels // self.lanes).bit_length() - 1)
        for start in range(0, self.channels, width):
            self.epilogue.finish([(scope, (sums + start).load)], start, width)
