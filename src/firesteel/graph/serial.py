"""The primitives in which each step depends on the steps before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.graph import functions
from firesteel.graph.core import Primitive, Sizes, Type, Value
from firesteel.symbolic import Dim


@dataclass(frozen=True)
class Scan(Primitive):
    """The running total along the last axis, each element's own value included."""

    function: str

    def infer(self, *inputs: Value) -> Sequence[Type]:
        assert self.function in functions.REDUCTIONS and inputs[0].rank > 0
        return [inputs[0].type]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (x,) = inputs
        combine: Any = functions.FUNCTIONS[self.function].compute
        wide = dtypes.accumulator(x.dtype)
        return [combine.accumulate(x.astype(wide), -1, wide).astype(x.dtype)]


@dataclass(frozen=True)
class Sort(Primitive):
    """The indices of the first `count` elements in sorted order, along the last axis.

    Equal elements keep their order, and NaN is greater than any number.
    """

    count: Dim
    descending: bool

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(dtypes.INT64, (*inputs[0].shape[:-1], self.count))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x = inputs[0].astype(dtypes.accumulator(inputs[0].dtype))
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return [order[..., : symbolic.evaluate(self.count, sizes)]]


@dataclass(frozen=True)
class Suppress(Primitive):
    """Greedy non-maximum suppression: which of the boxes `[..., N, 4]` to keep.

    Boxes come best first, each as two opposite corners in float32. The other inputs are how many
    of each row's boxes are candidates (`[...]`, int64), the most to keep in a row (an int64
    scalar), and the overlap (a float32 scalar) above which a kept box suppresses a later one.
    """

    def infer(self, *inputs: Value) -> Sequence[Type]:
        boxes, candidates, most, overlap = inputs
        assert boxes.type == (dtypes.FLOAT32, (*candidates.shape, boxes.shape[-2], 4))
        assert candidates.dtype == dtypes.INT64 and most.type == (dtypes.INT64, ())
        assert overlap.type == (dtypes.FLOAT32, ())
        return [(dtypes.BOOL, boxes.shape[:-1])]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        boxes, candidates, most, overlap = inputs
        keep = np.zeros(boxes.shape[:-1], bool)
        for row in np.ndindex(candidates.shape):
            corners = boxes[row].reshape(-1, 2, 2)
            low, high = corners.min(1), corners.max(1)
            areas = (high - low).prod(-1)
            kept: list[int] = []
            for n in range(min(int(candidates[row]), len(areas))):
                sides = np.minimum(high[kept], high[n]) - np.maximum(low[kept], low[n])
                shared = np.maximum(sides, 0).prod(-1)
                ratios = shared / (areas[kept] + areas[n] - shared)
                if len(kept) < most and not ((shared > 0) & (ratios > overlap)).any():
                    kept.append(n)
            keep[row][kept] = True
        return [keep]
