"""Products with a third fewer multiplications, for cores whose adders would otherwise idle.

Winograd's identity gives two products for one multiplication and two additions:

    a0 w0 + a1 w1 = (a0 + w1) (a1 + w0) - a0 a1 - w0 w1

Summed over the depth, the last two terms are one number for each row and one for each column. Of
every three steps, two are paired and one is plain, which keeps adders and multipliers equally busy.

Those extra terms cost accuracy unless they are as large as the real ones. So powers of two bring
each row and column of the weights, and at run time each row of the input, to one magnitude.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from firesteel import ops, symbolic
from firesteel.backends.cpu import microkernel, product
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.product import PackedConv, PackedMatMul
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, FLOAT64, INT32
from firesteel.graph import Primitive, Value, builder, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv
from firesteel.passes.matching import assume_below
from firesteel.symbolic import Dim

STEPS = 3
MAGNITUDE = 20
"""Operands are scaled to about 2 to this power. So beside the largest float, 1 is still normal."""
_LARGEST_WEIGHT, _MOST_DEPTH = 2.0**30, 1 << 16
# Training leaves dead rows and columns. Beside the largest, these are as good as zero.
_DEAD_ROW, _DEAD_COLUMN = 2.0**-60, 2.0**-40
_LEAST_SCALE = 2.0**-100
# An output is taken not to see an input through a weight this much below its column's mean.
_NEGLIGIBLE = 2.0**-8
# A panel that would ask a row for more large inputs than both of these is multiplied plainly.
_MOST_NEEDED, _MOST_NEEDED_SHARE = 12, 1 / 8
# With a smaller share of paired panels, scaling the rows costs what pairing saves.
_LEAST_PAIRED = 0.4
# Of AVX-512's 32, what two inputs and their two sums with weights leave.
_REGISTERS = 28
# For the cost model: the time of paired products against plain ones, and the cycles to scale a row
# and each vector of it.
_PAIRED_TIME, _ROW_CYCLES, _VECTOR_CYCLES = 0.72, 50, 4
_WORTHWHILE = 0.95


@dataclass(frozen=True)
class PairedProduct(Primitive):
    """A packed product with scaled weights. A panel has two more rows: it starts with minus each
    column's sum of `w0 w1`, and ends with each column's scale.

    Three inputs follow: the scale of each step of the depth, how many large inputs a row needs if
    it is to be paired, and whether each panel may be.
    """

    direct: PackedMatMul | PackedConv

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.direct.infer(*inputs)

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, panels, scales, *_ = inputs
        weights = panels[..., 1 : 1 + len(scales), :] * scales[:, None] * panels[..., -1:, :]
        return self.direct.evaluate(sizes, x, weights)

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.direct.products(result, *inputs)

    def needs_dense(self, operand: int) -> bool:
        return operand > 0

    def inner_axis(self, operand: int | None) -> int | None:
        return -1 if operand else self.direct.inner_axis(operand)


def largest_extra(depth: int) -> float:
    """A row's or a column's sum of extra terms is paired only below this. That is several times an
    ordinary sum, whose rounding error it would multiply by as much."""
    return 6 * math.sqrt(depth) * 4.0**MAGNITUDE


def _tile(target: Target, columns: Dim) -> Shape:
    """It holds two steps of weights in registers."""
    tile = microkernel.choose(target, columns)
    return replace(tile, rows=min(tile.rows, _REGISTERS // tile.vectors - 2))


def relative_time(depth: Dim, columns: Dim, target: Target) -> float:
    """For weights of this shape, whatever the number of rows. It is 1 if they are not paired."""
    tile = _tile(target, columns)
    if not (target.has_spare_adders and isinstance(depth, int) and isinstance(columns, int)):
        return 1
    if not (0 < depth <= _MOST_DEPTH and columns > 0 and tile.vectors > 1):
        return 1
    vectors = -(-columns // tile.width) * tile.vectors
    scaling = _ROW_CYCLES + _VECTOR_CYCLES * depth / tile.lanes + vectors
    time = _PAIRED_TIME + scaling / (depth * vectors / 2)
    return time if time < _WORTHWHILE else 1


def relative_time_of_conv(conv: Conv, x: symbolic.Shape, filters: Dim, target: Target) -> float:
    """The plain kernel has groups, and skips padding."""
    if conv.groups > 1 or product.meets_much_padding(conv, x):
        return 1
    return relative_time(x[1] * symbolic.product(w.size for w in conv.windows), filters, target)


def lower_matmul(a: Value, b: Value, target: Target) -> Value | None:
    if b.rank != 2 or b.dtype != FLOAT32 or relative_time(b.shape[0], b.shape[1], target) == 1:
        return None
    return _lower(PackedMatMul(b.shape[1], _tile(target, b.shape[1])), a, b)


def lower_conv(
    conv: Conv, x: Value, w: Value, typical: symbolic.Shape, target: Target
) -> Value | None:
    if w.dtype != FLOAT32 or relative_time_of_conv(conv, typical, w.shape[0], target) == 1:
        return None
    direct = PackedConv(conv, w.shape[0], _tile(target, w.shape[0]))
    return _lower(direct, x, w)


def _lower(direct: PackedMatMul | PackedConv, x: Value, w: Value) -> Value | None:
    weights = builder.fold_whole(_weights, w, direct.tile.width)
    return emit(PairedProduct(direct), x, *weights) if weights else None


def _weights(given: Value, width: int) -> Sequence[Value]:
    """The inputs that stand for a matrix, or for filters, unless too few panels could be paired."""
    if (w := assume_below(given, _LARGEST_WEIGHT)) is None:
        return ()
    w = w if given.rank == 2 else product.as_matrices(w, 1)
    *batch, depth, columns = map(int, w.shape)
    w = ops.reshape(w, (depth, columns))
    by_row, by_column, negligible = _balance(w)
    # Every other pair has a sign flipped, so that the extra terms of a ReLU's output cancel.
    signs = np.where(np.arange(depth) % (2 * STEPS) == 0, -1, 1)
    by_row = by_row * ops.constant(signs[:, None], FLOAT32)
    w = w / ops.where(by_column > 0, by_column, 1.0) / by_row
    w = ops.pad(w, (0, 0), (-depth % STEPS, 0))
    extra = ops.cast(_sums(ops.cast(w[0::STEPS] * w[1::STEPS], FLOAT64)), FLOAT32)
    # With so many large inputs, each output sees at least four, and more than it could miss.
    needs = ops.reduce_max(microkernel.pack(2 * negligible + 4, width), (1, 2))
    is_dense = needs <= max(_MOST_NEEDED, _MOST_NEEDED_SHARE * depth)
    is_even = ops.reduce_max(microkernel.pack(abs(extra), width), (1, 2)) < largest_extra(depth)
    is_paired = ops.cast(is_dense & is_even, FLOAT32)
    if is_paired.data is None or is_paired.data.mean() < _LEAST_PAIRED:
        return ()
    w = ops.reshape(ops.concat([-extra, w, by_column], 0), (*batch, -1, columns))
    needed = ops.reduce_max(needs * is_paired, keepdims=True)
    return microkernel.pack(w, width), ops.reshape(by_row, (depth,)), needed, is_paired


def _balance(w: Value) -> tuple[Value, Value, Value]:
    """Powers of two for the rows and columns of a matrix that leave its entries of one magnitude,
    and how many negligible entries each column then has. No row's is above 1."""
    sizes = abs(w)
    totals = _sums(sizes)
    least = ops.maximum(ops.reduce_max(totals, keepdims=True) * _DEAD_COLUMN, _LEAST_SCALE)
    rows = ops.reduce_sum(sizes * ops.where(totals > least, 1 / totals, 0.0), 1, keepdims=True)
    rows = rows / ops.maximum(ops.reduce_max(rows, keepdims=True), _LEAST_SCALE)
    by_row = _power_below(ops.maximum(rows, _DEAD_ROW))
    sizes = sizes / by_row
    means = _sums(sizes) / int(w.shape[0])
    is_negligible = sizes < ops.where(totals > least, means * _NEGLIGIBLE, 0.0)
    negligible = _sums(ops.cast(is_negligible & (rows > _DEAD_ROW), FLOAT32))
    # This factor leads from the mean to the root mean square, and rounds that to the nearest power.
    by_column = _power_below(ops.maximum(1.8 * means, _LEAST_SCALE)) * 2.0**-MAGNITUDE
    return by_row, ops.where(totals > 0, by_column, 0.0), negligible


def _sums(matrix: Value) -> Value:
    return ops.reduce_sum(matrix, 0, keepdims=True)


def _power_below(x: Value) -> Value:
    return ops.bitcast(ops.bitcast(x, INT32) & 0xFF << 23, FLOAT32)
