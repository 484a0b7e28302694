"""Matrix products and direct convolutions on packed weights. A product is a convolution with one
tap, so they share their kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firesteel import ops, symbolic
from firesteel.backends import convolutions
from firesteel.backends.cpu import microkernel
from firesteel.backends.cpu.dots import Dot
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv, MatMul
from firesteel.passes.matching import assume_below
from firesteel.symbolic import Dim

MAX_PADDED_TAPS = 63
"""Which taps of a row fall in the padding is one word of bits."""
# Weights up to this size stay in the second-level cache while rows stream past them.
RESIDENT_BYTES = 192 * 1024
# Where this share of the taps is clear of the padding, few tiles have one that they could skip.
_MOSTLY_INSIDE = 0.8


@dataclass(frozen=True)
class PackedMatMul(Primitive):
    """`MatMul` whose second input has been through `microkernel.pack`."""

    columns: Dim
    tile: Shape

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(self.tile.dot.sums, (*inputs[0].shape[:-1], self.columns))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        a, panels = (x.astype(self.tile.dot.sums) for x in inputs)
        columns = symbolic.evaluate(self.columns, sizes)
        return MatMul().evaluate(sizes, a, microkernel.unpack(panels, columns, self.tile.dot.group))

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return MatMul().products(result, *inputs)

    def needs_dense(self, operand: int) -> bool:
        return operand == 1


@dataclass(frozen=True)
class PackedConv(Primitive):
    """`Conv` whose weights have been through `pack_filters`."""

    conv: Conv
    filters: Dim
    tile: Shape
    fill: int = 0  # What the input is padded with.
    skips_padding: bool = False  # Its products are all zero, and whole tiles often meet it.

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x = inputs[0]
        return [(self.tile.dot.sums, (x.shape[0], self.filters, *self.conv.places(x.shape)))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        filters, groups = symbolic.evaluate(self.filters, sizes), self.conv.groups
        x, panels = (x.astype(self.tile.dot.sums) for x in inputs[:2])
        matrices = microkernel.unpack(panels, filters // groups, self.tile.dot.group)
        taps = [window.size for window in self.conv.windows]
        w = matrices.swapaxes(1, 2).reshape(filters, *taps, x.shape[1] // groups)
        return [convolutions.evaluate_filled(self.conv, sizes, x, np.moveaxis(w, -1, 1), self.fill)]

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.conv.products(result, *inputs)

    def inner_axis(self, operand: int | None) -> int | None:
        return 1 if operand in (0, None) else -1


def pack_filters(w: Value, groups: int, tile: Shape) -> Value:
    """`[O, C, *taps]` as the panels of a `[taps * C, O / groups]` matrix for each group."""
    return microkernel.pack(as_matrices(w, groups), tile.width, tile.dot.group)


def as_matrices(w: Value, groups: int) -> Value:
    rows = ops.reshape(
        ops.move_axis(w, 1, -1), (groups, w.shape[0] // groups, symbolic.product(w.shape[1:]))
    )
    return ops.transpose(rows, (0, 2, 1))


def lower_matmul(a: Value, b: Value, target: Target, dot: Dot) -> Value:
    a, b = _in_whole_words(a, -1, dot), _in_whole_words(b, -2, dot)
    tile = microkernel.choose(target, b.shape[-1], dot).for_pitch(a.shape[-1])
    return emit(PackedMatMul(b.shape[-1], tile), a, microkernel.pack(b, tile.width, dot.group))


def lower_conv(conv: Conv, x: Value, w: Value, target: Target, dot: Dot, fill: int = 0) -> Value:
    if w.shape[1] % dot.group != 0:
        grouped = ops.reshape(x, (x.shape[0], conv.groups, w.shape[1], *x.shape[2:]))
        grouped, w = _in_whole_words(grouped, 2, dot), _in_whole_words(w, 1, dot)
        x = ops.reshape(grouped, (x.shape[0], conv.groups * w.shape[1], *x.shape[2:]))
    tile = microkernel.choose(target, w.shape[0] // conv.groups, dot)
    tile = tile.for_pitch(x.shape[1] * math.prod(window.stride for window in conv.windows[-1:]))
    gains = meets_much_padding(conv, x.shape) and fill == 0 and w.dtype == FLOAT32
    finite = assume_below(w, math.inf) if gains else None  # Zero times infinity is NaN.
    panels = pack_filters(w if finite is None else finite, conv.groups, tile)
    return emit(PackedConv(conv, w.shape[0], tile, fill, finite is not None), x, panels)


def meets_much_padding(conv: Conv, x: symbolic.Shape) -> bool:
    return math.prod(map(convolutions.share_inside, conv.windows, x[2:])) < _MOSTLY_INSIDE


def _in_whole_words(x: Value, axis: int, dot: Dot) -> Value:
    after: list[Dim] = [0] * x.rank
    after[axis] = symbolic.ceil_div(x.shape[axis], dot.group) * dot.group - x.shape[axis]
    return ops.pad(x, [0] * x.rank, after)
