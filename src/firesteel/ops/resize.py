"""Resizing, one axis at a time.

Where the scale is a ratio of sizes, so is each source coordinate, and rounding it is exact.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from firesteel import dtypes, ops, symbolic
from firesteel.dtypes import DType
from firesteel.graph import Value
from firesteel.symbolic import Dim

Ratio: TypeAlias = tuple[Dim, Dim]

ALIGNMENTS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
REACH = {"linear": 1, "cubic": 2}
"""How far from a coordinate each filter is not zero."""

# A float with a larger denominator stands for a decimal such as 0.7, which it only approximates.
# Products with it are rounded to float32, so that 10 * 0.7 is 7 and not a little less.
_EXACT_DENOMINATOR = 256


@dataclass(frozen=True)
class Axis:
    """What becomes of one axis."""

    count: Dim
    scale: Ratio | Value
    # For tf_crop_and_resize: where the first and the last element fall, from 0 to 1.
    region: tuple[Value, Value] | None = None


@dataclass(frozen=True)
class Method:
    mode: str = "nearest"
    alignment: str = "half_pixel"
    # None rounds up along an axis that shrinks, and down along one that grows.
    rounding: str | None = "round_prefer_floor"
    sharpness: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0


def to_size(extent: Dim, count: Dim) -> Axis:
    """An axis that is resized to `count` elements."""
    ops.require(symbolic.at_least(count, 0), "cannot resize to a size of ", count)
    top, bottom = symbolic.hint(count), symbolic.hint(extent)
    if top > 0 and bottom > 0 and count * bottom == extent * top:
        return Axis(count, Fraction(top, bottom).as_integer_ratio())
    return Axis(count, (symbolic.maximum(count, 1), symbolic.maximum(extent, 1)))


def by_scale(extent: Dim, scale: Value) -> Axis:
    """An axis that is resized by a float32 scalar."""
    positive = ops.to_size((scale > 0) & (scale < math.inf))
    ops.require(positive, "a scale must be positive and finite")
    if scale.data is not None and positive == 1:
        top, bottom = float(scale.data).as_integer_ratio()
        if bottom <= _EXACT_DENOMINATOR and top <= symbolic.MAX_SIZE:
            return Axis(extent * top // bottom, (top, bottom))
    count = ops.to_size(ops.cast(scale * extent, dtypes.INT64), hint=symbolic.hint(extent))
    ops.require(symbolic.at_least(count, 0), "a scale is too large")
    return Axis(count, scale)


def keeping_aspect(extents: list[Dim], box: list[Dim], cover: bool) -> list[Axis]:
    """Axes with one scale: the largest that fits inside the box, or the smallest that covers it."""
    (top, bottom), *others = ratios = list(zip(box, extents, strict=True))
    for count, extent in ratios:
        message = ("cannot keep the aspect ratio of a size of ", extent, " resized to ", count)
        ops.require(symbolic.at_least(count, 1) * symbolic.at_least(extent, 1), *message)
    for count, extent in others:
        gain = count * bottom - top * extent
        better = symbolic.at_least(gain if cover else -gain, 0)
        top, bottom = symbolic.select(better, count, top), symbolic.select(better, extent, bottom)
    return [Axis((2 * n * top + bottom) // (2 * bottom), (top, bottom)) for n in extents]


def resize(x: Value, axes: Mapping[int, Axis], method: Method) -> Value:
    """Resize some axes of `x`. Interpolated integers round to nearest and saturate."""
    changed = {
        n: axis for n, axis in axes.items() if axis.scale != (1, 1) or axis.region is not None
    }
    smooth = method.mode != "nearest" and bool(changed)
    y = to_float(x) if smooth else x

    def urgency(n: int) -> tuple[bool, int]:
        # A pass along an inner axis costs most, so it runs while the tensor is small.
        grows = symbolic.hint(changed[n].count) > symbolic.hint(x.shape[n])
        return grows, -n if grows else n

    for n in sorted(changed, key=urgency):
        count = changed[n].count
        # A count that is at most some multiple of the extent is zero when that is.
        if not symbolic.never_negative(x.shape[n] * symbolic.MAX_SIZE - count):
            possible = symbolic.maximum(symbolic.at_least(x.shape[n], 1), symbolic.equal(count, 0))
            ops.require(possible, "cannot resize an empty axis to a size of ", count)
        y = (_interpolate if smooth else _nearest)(y, n, changed[n], method)
    for n, axis in changed.items():
        if axis.region is not None:
            at = _coordinates(x.shape[n], axis, method, dtypes.FLOAT32)
            outside = _along((at < 0) | (at > x.shape[n] - 1), n, x.rank)
            y = ops.where(outside, from_float(ops.constant(method.fill), y.dtype), y)
    return from_float(y, x.dtype) if smooth else y


def to_float(x: Value) -> Value:
    """`x` in a type that holds all its values and can interpolate between them."""
    if dtypes.is_float(x.dtype):
        return ops.widen(x)
    return ops.cast(x, dtypes.FLOAT32 if x.dtype.itemsize <= 2 else dtypes.FLOAT64)


def from_float(x: Value, dtype: DType) -> Value:
    if dtypes.is_integer(dtype):
        low, high = dtypes.extremes(dtype)
        if dtype.itemsize < 4:  # Vector instructions convert to int32, and narrow that.
            return ops.cast(ops.cast(ops.rint(ops.clip(x, low, high)), dtypes.INT32), dtype)
        # The largest 64-bit integers are not floats, and would round up out of range.
        x = ops.clip(ops.rint(x), low, high if dtype.itemsize < 8 else math.nextafter(high, 0))
    return ops.cast(x, dtype)


def filter_weight(mode: str, distance: Value, sharpness: float = -0.75) -> Value:
    """The weight of an element at this distance: a tent, or Keys' cubic with that `a`."""
    d, a = abs(distance), sharpness
    if mode == "linear":
        return ops.maximum(1 - d, 0)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    return ops.where(d <= 1, near, ops.where(d >= 2, 0, a * (((d - 5) * d + 8) * d - 4)))


def clamped_index(position: Value, extent: Dim) -> Value:
    """A whole float as the nearest index into an axis that is not empty. NaN gives 0."""
    near = ops.cast(ops.minimum(position, extent), dtypes.INT64)
    return ops.clip(near, 0, extent - 1)


def _source(
    alignment: str, at: Any, top: Any, bottom: Any, extent: Dim, count: Dim
) -> tuple[Any, Any]:
    """The coordinate in the input of position `at` in the result, as a fraction. The scale is
    `top / bottom`. These are either sizes or float tensors."""
    if alignment == "align_corners":
        return at * (extent - 1), symbolic.maximum(count - 1, 1)
    if alignment == "asymmetric":
        return at * bottom, top
    centre = (2 * at + 1) * bottom
    if alignment == "tf_half_pixel_for_nn":
        return centre, 2 * top
    if alignment == "half_pixel_symmetric":
        centre = centre + (top * extent - bottom * count)
    several = symbolic.at_least(count, 2) if alignment == "pytorch_half_pixel" else 1
    return (centre - top) * several, 2 * top


def _scale(axis: Axis, dtype: DType) -> tuple[Value, Value]:
    if isinstance(axis.scale, Value):
        return ops.cast(axis.scale, dtype), ops.constant(1, dtype)
    return ops.from_sizes(axis.scale[0], dtype), ops.from_sizes(axis.scale[1], dtype)


def _coordinates(extent: Dim, axis: Axis, method: Method, dtype: DType) -> Value:
    at = ops.arange(axis.count, dtype)
    if axis.region is None:
        top, bottom = _source(method.alignment, at, *_scale(axis, dtype), extent, axis.count)
        return top / bottom
    start, end = (ops.cast(side, dtype) for side in axis.region)
    offsets = at * (end - start) * (extent - 1) / symbolic.maximum(axis.count - 1, 1)
    several = ops.from_sizes(symbolic.at_least(axis.count, 2))
    return ops.where(several, start * (extent - 1) + offsets, (start + end) / 2 * (extent - 1))


def _along(vector: Value, n: int, rank: int) -> Value:
    """A tensor whose first axis broadcasts against axis `n` of one with this rank."""
    return ops.reshape(vector, (*vector.shape, *[1] * (rank - 1 - n)))


def _nearest(x: Value, n: int, axis: Axis, method: Method) -> Value:
    extent = x.shape[n]
    if isinstance(axis.scale, Value) or axis.region is not None:
        at = _coordinates(extent, axis, method, dtypes.FLOAT32)
        top, bottom = _scale(axis, dtypes.FLOAT32)
        rounded: dict[str | None, Callable[[], Value]] = {
            "floor": lambda: ops.floor(at),
            "ceil": lambda: ops.ceil(at),
            "round_prefer_floor": lambda: ops.ceil(at - 0.5),
            "round_prefer_ceil": lambda: ops.floor(at + 0.5),
            None: lambda: ops.where(top < bottom, ops.ceil(at), ops.floor(at)),
        }
        return ops.take_unchecked(x, clamped_index(rounded[method.rounding](), extent), n)
    if 1 in axis.scale and method.alignment != "align_corners":
        shape = (*x.shape[:n], axis.count, *x.shape[n + 1 :])
        index = list(symbolic.axes(shape))
        index[n] = symbolic.clamp(_round(index[n], axis.scale, extent, axis, method), 0, extent - 1)
        return ops.view(x, shape, index)
    (place,) = symbolic.axes([axis.count])
    sources = ops.iota([axis.count], _round(place, axis.scale, extent, axis, method))
    return ops.take_unchecked(x, ops.clip(sources, 0, extent - 1), n)


def _round(at: Dim, scale: Ratio, extent: Dim, axis: Axis, method: Method) -> Dim:
    top, bottom = _source(method.alignment, at, *scale, extent, axis.count)
    if method.rounding in ("round_prefer_floor", "round_prefer_ceil"):
        return (2 * top + bottom - int(method.rounding == "round_prefer_floor")) // (2 * bottom)
    shrinks = symbolic.at_least(scale[1], scale[0] + 1)
    upward = shrinks if method.rounding is None else int(method.rounding == "ceil")
    return (top + upward * (bottom - 1)) // bottom


def _interpolate(x: Value, n: int, axis: Axis, method: Method) -> Value:
    extent = x.shape[n]
    # In float32, a coordinate in the thousands would keep only four digits of its fraction.
    at = _coordinates(extent, axis, method, dtypes.FLOAT64)[:, None]
    top, bottom = _scale(axis, dtypes.FLOAT64)
    squeeze = ops.minimum(top / bottom, 1) if method.antialias else ops.constant(1, dtypes.FLOAT64)
    reach = ops.to_size(ops.cast(ops.ceil(REACH[method.mode] / squeeze), dtypes.INT64), hint=4)
    taps = ops.floor(at) + (ops.arange(2 * reach, dtypes.FLOAT64) + (1 - reach))
    weights = filter_weight(method.mode, (taps - at) * squeeze, method.sharpness)
    if method.exclude_outside:
        weights = ops.where((taps >= 0) & (taps < extent), weights, 0)
    if method.exclude_outside or method.antialias:
        total = ops.reduce_sum(weights, 1, True)
        weights = weights / ops.where(ops.equal(total, 0), 1, total)
    # A neighbour with no weight is not read, or its NaN would cross an axis that keeps its size.
    taps = ops.where(ops.equal(weights, 0), ops.rint(at), taps)
    index, weights = clamped_index(taps, extent), ops.cast(weights, x.dtype)
    if not isinstance(reach, int) or reach > REACH["cubic"]:
        return ops.reduce_sum(ops.take_unchecked(x, index, n) * _along(weights, n, x.rank), n + 1)
    first, *rest = (
        ops.take_unchecked(x, index[:, tap], n) * _along(weights[:, tap], n, x.rank)
        for tap in range(2 * reach)
    )
    return sum(rest, first)
