"""Resize, its forerunner Upsample, and CenterCropPad."""

from collections.abc import Sequence
from dataclasses import replace

from firesteel import dtypes, ops, symbolic
from firesteel.errors import ModelError
from firesteel.graph import Value
from firesteel.graph.primitives import Concat
from firesteel.importers.onnx.refusals import choice, invalid
from firesteel.importers.onnx.registry import operator
from firesteel.ops import resize


def _scalars(vector: Value, count: int, what: str) -> list[Value]:
    """The elements. Exporters join constants for the axes that stay to values computed for those
    that change, and the constants must stay constant."""
    vector = ops.conform(vector, [count], what)
    parts = vector.operands if isinstance(vector.primitive, Concat) else [vector]
    if not all(isinstance(part.size, int) for part in parts):
        parts = [vector]
    return [part[n] for part in parts for n in range(symbolic.hint(part.size))]


def _given(x: Value | None) -> Value | None:
    return None if x is None or x.size == 0 else x


def _axes(x: Value, axes: Sequence[int] | None) -> list[int]:
    return ops.normalize_axes(range(x.rank) if axes is None else axes, x.rank)


@operator("Resize", since=11)
def resize_(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    method = resize.Method(
        choice(mode, ("nearest", *resize.REACH), "mode"),
        choice(coordinate_transformation_mode, resize.ALIGNMENTS, "coordinate_transformation_mode"),
        choice(nearest_mode, resize.ROUNDINGS, "nearest_mode"),
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    axes = _axes(x, axes)
    extents = [x.shape[axis] for axis in axes]
    roi, scales, sizes = _given(roi), _given(scales), _given(sizes)
    if sizes is not None:
        spare = 0 if scales is None else scales.size
        ops.require(symbolic.equal(spare, 0), "it has both scales and sizes", error=ModelError)
        plans = _to_sizes(extents, sizes, keep_aspect_ratio_policy)
    elif scales is not None:
        plans = list(map(resize.by_scale, extents, _scalars(scales, len(axes), "scales")))
    else:
        raise invalid("it has neither scales nor sizes")
    if method.alignment == "tf_crop_and_resize":
        whole = ops.constant([0] * len(axes) + [1] * len(axes), dtypes.FLOAT32)
        ends = _scalars(whole if roi is None else roi, 2 * len(axes), "roi")
        plans = list(map(_cropped, plans, ends, ends[len(axes) :]))
    return resize.resize(x, dict(zip(axes, plans, strict=True)), method)


def _to_sizes(extents: list[symbolic.Dim], sizes: Value, policy: str) -> list[resize.Axis]:
    counts = ops.to_sizes(ops.conform(sizes, [len(extents)], "sizes"))
    policies = ("stretch", "not_larger", "not_smaller")
    if choice(policy, policies, "keep_aspect_ratio_policy") == "stretch":
        return list(map(resize.to_size, extents, counts))
    return resize.keeping_aspect(extents, counts, cover=policy == "not_smaller")


def _cropped(axis: resize.Axis, start: Value, end: Value) -> resize.Axis:
    untouched = axis.scale == (1, 1) and start.data == 0 and end.data == 1
    return axis if untouched else replace(axis, region=(start, end))


@operator("Resize", since=10)
@operator("Upsample", since=9)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    choice(mode, ("nearest", "linear", "bilinear"), "mode")
    plans = map(resize.by_scale, x.shape, _scalars(scales, x.rank, "scales"))
    method = resize.Method(mode.removeprefix("bi"), "asymmetric", rounding=None)
    return resize.resize(x, dict(enumerate(plans)), method)


@operator("Upsample")
def upsample_by_attributes(
    x: Value,
    *,
    scales: Sequence[float] | None = None,
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    mode: str = "nearest",
) -> Value:
    scales = (1, 1, height_scale, width_scale) if scales is None else scales
    return upsample(x, ops.constant(scales, dtypes.FLOAT32), mode=mode)


@operator("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    axes = _axes(x, axes)
    counts = ops.to_sizes(ops.conform(shape, [len(axes)], "shape"))
    for axis, count in zip(axes, counts, strict=True):
        ops.require(symbolic.at_least(count, 0), "cannot crop to a size of ", count)
        missing = symbolic.maximum(count - x.shape[axis], 0)
        sides = (missing // 2, missing - missing // 2)
        before, after = ([side if n == axis else 0 for n in range(x.rank)] for side in sides)
        x = ops.pad(x, before, after)
        x = ops.narrow(x, axis, (x.shape[axis] - count) // 2, count)
    return x
