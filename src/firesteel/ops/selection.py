"""Operators that choose elements by their values, so that most results have a size from data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.serial import Suppress
from firesteel.ops.composite import Composite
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


@dataclass(frozen=True)
class RankedBoxes(Composite):
    """For each image and class, its first boxes from the best down, with -1 for any that is not
    kept. The inputs are those of `non_max_suppression`. No row has over `count` candidates."""

    count: Dim

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(dtypes.INT64, (*inputs[1].shape[:2], self.count))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return Composite.evaluate(RankedBoxes(symbolic.evaluate(self.count, sizes)), sizes, *inputs)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        corners, scores, most, overlap, *threshold = inputs
        candidates = _candidates(scores, *threshold)
        scores = ops.where(scores > threshold[0], scores, -math.inf) if threshold else scores
        order = ops.argsort(scores, 2, True, self.count)
        image, _, _, side = ops.positions((*order.shape, 4))
        ranked = ops.gather_unchecked(corners, image, order[..., None], side)
        return [ops.where(emit(Suppress(), ranked, candidates, most, overlap), order, -1)]


def _candidates(scores: Value, threshold: Value | None = None) -> Value:
    *rows, boxes = scores.shape
    if threshold is None:
        return ops.broadcast_to(ops.from_sizes(boxes), rows)
    dtype = dtypes.INT32 if symbolic.bounds(boxes)[1] < 2**31 else dtypes.INT64
    return ops.cast(ops.reduce_sum(ops.cast(scores > threshold, dtype), 2), dtypes.INT64)


def non_max_suppression(
    corners: Value, scores: Value, most: Value, overlap: Value, threshold: Value | None
) -> Value:
    """The `(image, class, box)` of each box that is kept, best first within each class.

    `corners` is `[images, boxes, 4]`, with two opposite corners for each box, and `scores` is
    `[images, classes, boxes]`. Only a box that scores above the threshold is a candidate.
    """
    count, scalars = scores.shape[2], [most, overlap]
    if threshold is not None:
        # Few boxes of a detector pass, so most of them need no place in the ranking.
        count = ops.to_size(ops.maximum(ops.reduce_max(_candidates(scores, threshold)), 0))
        scalars.append(threshold)
    ranked = emit(RankedBoxes(count), corners, scores, *scalars)
    image, label, rank = nonzero(ranked >= 0)
    return ops.stack([image, label, ops.gather_unchecked(ranked, image, label, rank)], 1)
