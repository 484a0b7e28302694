"""Operators that choose elements by their values, so that most results have a size from data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from firesteel import dtypes, ops
from firesteel.graph import Value, emit
from firesteel.graph.serial import Suppress
from firesteel.symbolic import Dim


def nonzero(mask: Value) -> list[Value]:
    """For each axis, the positions along it of the true elements, in row-major order."""
    offsets, found = ops.flat_nonzero(mask), list[Value]()
    for extent in mask.shape[:0:-1]:
        # An axis can only be empty when there is nothing to divide.
        outer = ops.apply("div", offsets, extent)
        found.insert(0, offsets - outer * extent)
        offsets = outer
    return [offsets, *found]


def top_k(x: Value, count: Dim, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """The best elements along an axis and their positions. Of equal ones, the first comes first."""
    axis = ops.normalize_axis(axis, x.rank)
    order = ops.argsort(x, axis, largest, count)
    grid = ops.positions(order.shape)
    return ops.gather_unchecked(x, *grid[:axis], order, *grid[axis + 1 :]), order


class Unique(NamedTuple):
    """The distinct rows of a tensor."""

    first: Value  # For each, the first row that equals it.
    inverse: Value  # For each row of the tensor, which of them it is.
    counts: Value


def unique(rows: Value, in_order: bool = True) -> Unique:
    """The distinct rows of a matrix, sorted or as they first appear. NaN equals NaN here."""
    count = rows.shape[0]
    order = _lexical_order(rows)
    ranked, places = ops.take_unchecked(rows, order, 0), ops.arange(count)
    before = ops.take_unchecked(ranked, ops.maximum(places - 1, 0), 0)
    same = ops.equal(ranked, before) | (ops.is_nan(ranked) & ops.is_nan(before))
    is_new = ops.reduce_max(~same, 1) | ops.equal(places, 0)
    starts = ops.flat_nonzero(is_new)
    ends = ops.pad(starts, [0], [1], ops.from_sizes(count))
    first = ops.take_unchecked(order, starts, 0)
    counts = ops.narrow(ends, 0, 1, starts.shape[0]) - starts
    groups = ops.scan("add", ops.cast(is_new, dtypes.INT64), 0) - 1
    if not in_order:
        appearance = ops.argsort(first, 0)
        first, counts = (
            ops.gather_unchecked(first, appearance),
            ops.gather_unchecked(counts, appearance),
        )
        groups = ops.gather_unchecked(_inverse(appearance), groups)
    return Unique(first, ops.gather_unchecked(groups, _inverse(order)), counts)


def _inverse(order: Value) -> Value:
    return ops.scatter(ops.full(order.shape, 0, dtypes.INT64), ops.arange(order.size), order)


def _lexical_order(rows: Value) -> Value:
    """A stable sort by each column in turn, from the last to the first."""
    count, width = rows.shape
    keys = ops.cast(rows, dtypes.INT32) if rows.dtype == dtypes.BOOL else rows
    if width == 1:
        return ops.argsort(keys[:, 0], 0)

    def step(trip: Dim, carried: list[Value]) -> tuple[Dim, Sequence[Value], Sequence[Value]]:
        (order,) = carried
        column = ops.gather_unchecked(keys, order, ops.from_sizes(width - 1 - trip))
        return 1, [ops.gather_unchecked(order, ops.argsort(column, 0))], []

    return ops.loop(width, [ops.arange(count)], step)[0][0]


def non_max_suppression(
    corners: Value, scores: Value, most: Value, overlap: Value, threshold: Value | None
) -> Value:
    """The `(image, class, box)` of each box that is kept, best first within each class.

    `corners` is `[images, boxes, 4]`, with two opposite corners for each box, and `scores` is
    `[images, classes, boxes]`. Only a box that scores above the threshold is a candidate.
    """
    images, classes, boxes = scores.shape
    if threshold is None:
        candidates, longest = ops.broadcast_to(ops.from_sizes(boxes), (images, classes)), boxes
    else:
        passes = scores > threshold
        candidates = ops.reduce_sum(ops.cast(passes, dtypes.INT64), 2)
        # Few boxes of a detector pass, so most of them need not be sorted or copied.
        longest = ops.to_size(ops.maximum(ops.reduce_max(candidates), 0))
        scores = ops.where(passes, scores, -math.inf)
    order = ops.argsort(scores, 2, True, longest)
    image, _, _, side = ops.positions((images, classes, longest, 4))
    ranked = ops.gather_unchecked(corners, image, order[..., None], side)
    image, label, rank = nonzero(emit(Suppress(), ranked, candidates, most, overlap))
    return ops.stack([image, label, ops.gather_unchecked(order, image, label, rank)], 1)
