"""Everyday operators, in the form that users call. The compiler's own forms check less."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes, symbolic
from firesteel.errors import ModelError, OptionError
from firesteel.graph import Value, builder
from firesteel.ops import elementwise, indexing, reductions, selection, views
from firesteel.ops.elementwise import apply
from firesteel.ops.sizes import arange as unchecked_arange
from firesteel.ops.sizes import from_sizes, require
from firesteel.symbolic import Dim


def unary(function: str, summary: str) -> Callable[[Any], Value]:
    def operator(x: Any) -> Value:
        return apply(function, x)

    operator.__doc__ = summary
    return operator


def binary(function: str, summary: str, mirrored: bool = False) -> Callable[[Any, Any], Value]:
    def operator(a: Any, b: Any) -> Value:
        return apply(function, b, a) if mirrored else apply(function, a, b)

    operator.__doc__ = summary
    return operator


def not_equal(a: Any, b: Any) -> Value:
    return ~elementwise.equal(a, b)


def shape(x: Value) -> Value:
    """The sizes of `x`, as an int64 vector."""
    return from_sizes(x.shape)


def _sizes(shape: Sequence[Dim]) -> Sequence[Dim]:
    for n in shape:
        require(symbolic.at_least(n, 0), "an axis cannot have size ", n)
    return shape


def arange(count: Dim, dtype: DTypeLike = dtypes.INT64) -> Value:
    """0, 1, ... up to but not including `count`."""
    return unchecked_arange(_sizes([count])[0], dtype)


def full(shape: Sequence[Dim], fill: Any, dtype: DTypeLike) -> Value:
    """A tensor with one number everywhere."""
    return views.full(_sizes(shape), fill, dtype)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    """Repeat `x` along new leading axes, and along those of size 1."""
    return views.broadcast_to(x, _sizes(shape))


def reshape(x: Value, shape: Sequence[Dim] | Dim) -> Value:
    """The same elements in row-major order. One size may be -1."""
    return views.reshape(x, [shape] if isinstance(shape, Dim) else shape)


def _countable(x: Value) -> Value:
    return elementwise.cast(x, dtypes.INT64) if x.dtype == dtypes.BOOL else x


def reduce_sum(x: Value, axes: reductions.Axes = None, keepdims: bool = False) -> Value:
    """The sum, by default along all axes. Bools are counted in int64, and integers wrap."""
    return reductions.reduce_sum(_countable(x), axes, keepdims)


def concat(values: Sequence[Value], axis: int = 0) -> Value:
    """Join tensors along an axis that they have."""
    return views.concat(values, axis)


def split(
    x: Value, axis: int, sizes: Sequence[Dim] | None = None, *, parts: int | None = None
) -> list[Value]:
    """Cut an axis into pieces of these sizes, or into this many equal parts."""
    if sizes is None and parts is not None and parts > 0:
        n = x.shape[views.normalize_axis(axis, x.rank)]
        require(symbolic.equal(n % parts, 0), "cannot split a size of ", n, f" into {parts} parts")
        return views.split(x, axis, [n // parts] * parts)
    if not isinstance(sizes, Sequence) or parts is not None:
        raise OptionError("split takes either a list of `sizes` or a positive number of `parts`")
    return views.split(x, axis, sizes)


def _integers(indices: Value) -> Value:
    if not dtypes.is_integer(indices.dtype):
        message = f"indices must be integers, not {indices.dtype.name}"
        raise builder.failure(ModelError, message).exception()
    return indices


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    """NumPy's `take`. A negative index counts from the end, and one out of range fails the run."""
    return indexing.take(x, _integers(indices), axis)


def gather_along_axis(x: Value, indices: Value, axis: int) -> Value:
    """Pick along one axis, with an index for each element of the result."""
    return indexing.take_along_axis(x, _integers(indices), axis)


def scatter_along_axis(x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """A copy of `x` with `updates` in the places that `gather_along_axis` would read."""
    return indexing.scatter(x, updates, *indexing.along_axis(x, _integers(indices), axis))


def subscript(x: Value, key: Any) -> Value:
    """`x[key]`, for sizes, slices, None and an ellipsis, or for one tensor of indices."""
    if isinstance(key, Value | list | np.ndarray):
        return gather(x, key if isinstance(key, Value) else builder.constant(key))
    for item in key if isinstance(key, tuple) else [key]:
        if isinstance(item, Value | list | np.ndarray):
            raise OptionError("a tensor of indices must be the whole subscript: use `ops.gather`")
    return views.subscript(x, key)


def argmax(x: Value, axis: int = -1) -> Value:
    """The first position of the greatest element along an axis."""
    return views.squeeze(reductions.arg_extreme("max", x, axis), axis)


def argmin(x: Value, axis: int = -1) -> Value:
    """The first position of the least element along an axis."""
    return views.squeeze(reductions.arg_extreme("min", x, axis), axis)


def cumsum(x: Value, axis: int = -1) -> Value:
    """The running sum along an axis."""
    return reductions.scan("add", _countable(x), axis)


def top_k(x: Value, count: Dim, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The best elements along an axis, best first, and their positions."""
    return selection.top_k(x, count, axis, largest)


def nonzero(mask: Value) -> tuple[Value, ...]:
    """For each axis, the positions along it of the true elements."""
    return tuple(selection.nonzero(mask))
