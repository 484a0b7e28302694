"""Reductions, and the row operators composed from them. Those fuse into one kernel per row."""

from collections.abc import Sequence
from typing import TypeAlias

from firesteel import dtypes, symbolic
from firesteel.graph import Value, emit
from firesteel.graph.primitives import Reduce
from firesteel.graph.serial import Scan, Sort
from firesteel.ops import elementwise, views
from firesteel.ops.elementwise import cast, widen
from firesteel.ops.sizes import iota, require
from firesteel.symbolic import Dim

Axes: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, axes: Axes) -> list[int]:
    return sorted(views.normalize_axes(range(x.rank) if axes is None else axes, x.rank))


def reduce(function: str, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Combine with add, mul, min or max, by default along all axes."""
    gone = _axes(x, axes)
    long = tuple(axis for axis in gone if x.shape[axis] != 1)
    if long:
        x = cast(emit(Reduce(function, long), widen(x)), x.dtype)
        x = views.unsqueeze(x, long)
    return x if keepdims else views.squeeze(x, gone)


def reduce_sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("add", x, axes, keepdims)


def reduce_max(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("max", x, axes, keepdims)


def reduce_min(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("min", x, axes, keepdims)


def mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    count = symbolic.product(x.shape[axis] for axis in _axes(x, axes))
    return cast(reduce_sum(widen(x), axes, keepdims) / count, x.dtype)


def arg_extreme(function: str, x: Value, axis: int, last: bool = False) -> Value:
    """The first (or last) position of the min or max along an axis, kept as size 1. NaN wins."""
    axis = views.normalize_axis(axis, x.rank)
    n = x.shape[axis]
    require(symbolic.at_least(n, 1), f"an empty axis has no position of its {function}")
    is_best = elementwise.equal(x, reduce(function, x, axis, True)) | elementwise.is_nan(x)
    # Narrow positions fill a vector as the data does, and most targets have their min and max.
    dtype = dtypes.INT32 if symbolic.bounds(n)[1] < 2**31 else dtypes.INT64
    positions = iota(x.shape, symbolic.axes(x.shape)[axis], dtype)
    candidates = elementwise.where(is_best, positions, 0 if last else n - 1)
    return cast(reduce("max" if last else "min", candidates, axis, True), dtypes.INT64)


def softmax(x: Value, axes: Axes = -1) -> Value:
    wide = widen(x)
    weights = elementwise.exp(wide - reduce_max(wide, axes, True))
    return cast(weights / reduce_sum(weights, axes, True), x.dtype)


def log_softmax(x: Value, axes: Axes = -1) -> Value:
    shifted = widen(x) - reduce_max(widen(x), axes, True)
    weights = elementwise.exp(shifted)
    total = reduce_sum(weights, axes, True)
    # A near certainty has a logarithm far below the rounding of the 1 that it adds to the sum.
    others = reduce_sum(elementwise.where(weights < 1, weights, 0), axes, True)
    excess = elementwise.where(total < 2, others, total - 1)
    return cast(shifted - elementwise.apply("log1p", excess), x.dtype)


def standardize(x: Value, axes: Axes, epsilon: float) -> Value:
    """Zero mean and unit variance along some axes: the core of layer, group and instance norm."""
    centred = widen(x) - mean(widen(x), axes, True)
    variance = mean(centred * centred, axes, True)
    return cast(centred * (1 / elementwise.sqrt(variance + epsilon)), x.dtype)


def scan(function: str, x: Value, axis: int) -> Value:
    """The running add, mul, min or max along an axis, each element's own value included."""
    totals = emit(Scan(function), views.move_axis(widen(x), axis, -1))
    return cast(views.move_axis(totals, -1, axis), x.dtype)


def argsort(x: Value, axis: int, descending: bool = False, count: Dim | None = None) -> Value:
    """The positions of the first `count` elements in stable sorted order. NaN is greatest."""
    rows = views.move_axis(widen(x), axis, -1)
    n = rows.shape[-1]
    count = n if count is None else count
    fits = symbolic.at_least(n, count) * symbolic.at_least(count, 0)
    require(fits, "cannot take ", count, " elements from an axis of size ", n)
    return views.move_axis(emit(Sort(count, descending), rows), -1, axis)
