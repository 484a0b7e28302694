"""Products in 16-bit integers, with scales that each run finds for itself.

A sum is at most the product of its two vectors' Euclidean norms. So scaling by norms rules out
overflow for any input, and nothing is ever clipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.dtypes import FLOAT32, INT32
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.products import Conv, MatMul
from firesteel.ops import pooling
from firesteel.quantize import products

_INT16 = dtypes.of("int16")
# An activation's norm, which bounds each element too: that saves a search for the largest. It
# leaves room for the rounding of the sum of squares.
_NORM = 32700
_TINY = float(np.finfo(np.float32).tiny)
# Past this many terms, each keeps so few bits that the product stays in float32.
MAX_DEPTH = 1 << 16

ByColumns: TypeAlias = Callable[[Value, Value, float], Value | None]
"""A back end's own kernel, if one suits, for an int16 matrix times an activation whose columns it
scales to the given norm, rounds, and scales back."""


def _weight_step(w: Value, axes: Sequence[int], depth: int) -> Value:
    # Rounding adds up to half a unit to each element.
    slack = math.sqrt(depth) / 2
    norm = (2**31 - 1) / (32767 + slack) * 0.999 - slack
    largest = ops.reduce_max(abs(w), axes, True)
    relative = ops.where(largest > 0, w / largest, 0)
    length = ops.sqrt(ops.reduce_sum(relative * relative, axes, True))
    return largest * ops.maximum(length / norm, 1 / _NORM)


def left_product(w: Value, x: Value, by_columns: ByColumns) -> Value:
    """`w @ x`, where every matrix of `w` is the same stored one."""
    matrix = ops.view(w, w.shape[-2:], (*[0] * (w.rank - 2), *symbolic.axes(w.shape[-2:])))
    step = _weight_step(matrix, (1,), symbolic.hint(matrix.shape[1]))
    sums = by_columns(ops.cast(products.rounded(matrix, step, _INT16), _INT16), x, _NORM)
    if sums is None:
        turned = product(MatMul(), ops.move_axis(x, -1, -2), ops.move_axis(matrix, -1, -2))
        result = ops.move_axis(turned, -1, -2)
    else:
        result = sums * step
    return ops.broadcast_to(result, (*w.shape[:-1], x.shape[-1]))


def product(primitive: Primitive, x: Value, w: Value) -> Value:
    depth = products.depth(primitive, w)
    w_step = _weight_step(w, products.summed_axes(primitive, w), depth)
    # A square that underflows must not make the norm look smaller than it is.
    x_norm = ops.sqrt(_squares(primitive, x) + depth * _TINY)
    narrow = products.stored(ops.rint(x * (_NORM / x_norm)), _INT16)
    sums = emit(primitive, ops.cast(narrow, INT32), products.rounded(w, w_step, _INT16))
    by_channel = products.along(w_step / _NORM, sums, products.channel_axis(primitive, sums))
    return ops.cast(sums, FLOAT32) * by_channel * x_norm


def _squares(primitive: Primitive, x: Value) -> Value:
    """The sum of squares of each row or pixel, or else of each picture's heaviest window."""
    squares = ops.reduce_sum(x * x, products.channel_axis(primitive, x), True)
    if not isinstance(primitive, Conv) or all(w == ops.Window(1) for w in primitive.windows):
        return squares
    windows = pooling.pool("add", squares, primitive.windows)
    return ops.reduce_max(windows, range(2, x.rank), True)
