"""Operators that choose elements by their values."""

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.importers.onnx.refusals import unsupported
from firesteel.importers.onnx.registry import operator
from firesteel.ops import selection


def _numbers(x: Value) -> Value:
    if not dtypes.is_arithmetic(x.dtype):
        kind = "strings" if x.dtype == dtypes.OBJECT else x.dtype.name
        raise unsupported(f"it does not take {kind}")
    return x


@operator("NonZero")
def nonzero(x: Value) -> Value:
    found = selection.nonzero(_numbers(x))
    return ops.stack(found)[: x.rank]


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = ops.reshape(x, [x.size]) if axis is None else x
    axis = ops.normalize_axis(axis or 0, x.rank)
    chosen = ops.flat_nonzero(ops.conform(condition, [condition.size], "the condition"))
    if symbolic.at_least(x.shape[axis], condition.size) != 1:
        return ops.take(x, chosen, axis)
    return ops.take_unchecked(x, chosen, axis)


@operator("TopK", since=10)
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    return selection.top_k(x, ops.to_size(k), axis, bool(largest))


@operator("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return selection.top_k(x, k, axis)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x = ops.reshape(x, [x.size]) if axis is None else x
    axis = ops.normalize_axis(axis or 0, x.rank)
    slices = ops.move_axis(_numbers(x), axis, 0)
    rows = ops.reshape(slices, (slices.shape[0], symbolic.product(slices.shape[1:])))
    found = selection.unique(rows, bool(sorted))
    return [ops.take_unchecked(x, found.first, axis), *found]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    most, overlap, threshold = (
        None if x is None or x.size == 0 else ops.reshape(x, ()) for x in (most, overlap, threshold)
    )
    images, classes, _ = scores.shape
    boxes = ops.conform(boxes, (images, boxes.shape[1], 4), "the box tensor")
    scores = ops.conform(scores, (images, classes, boxes.shape[1]), "the score tensor")
    if center_point_box:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = ops.concat([centres - halves, centres + halves], -1)
    most = ops.constant(0, dtypes.INT64) if most is None else ops.maximum(most, 0)
    overlap = ops.constant(0, dtypes.FLOAT32) if overlap is None else overlap
    return selection.non_max_suppression(boxes, scores, most, overlap, threshold)
