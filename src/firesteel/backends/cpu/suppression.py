"""The kernels for non-maximum suppression. Each image and class is one task."""

from __future__ import annotations

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic, sorting
from firesteel.backends.cpu.elements import Scope
from firesteel.backends.cpu.serial import Write, each_row
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT64
from firesteel.lang import Number, Pointer, kernel
from firesteel.schedule.plan import Kernel, Strided, extent, volume
from firesteel.symbolic import Dim, Shape


class _Kept:
    """The boxes that one row has kept so far, a side to an array."""

    def __init__(self, most: Dim, target: Target) -> None:
        self.lanes = target.lanes(FLOAT32)
        self.sides = [lang.scratch(FLOAT32, most + self.lanes) for _ in range(4)]

    @kernel
    def offer(self, corners: Pointer, count: Number, overlap: Number) -> Number:
        """Whether a box is clear of the first `count`. It is put after them in any case."""
        box = [
            arithmetic.compute(function, corners[at], corners[at + 2])
            for function in ("min", "max")
            for at in (0, 1)
        ]
        keeps, first = lang.number(True), lang.number(0)
        while keeps & (first < count):
            others = [sides.load(first, self.lanes) for sides in self.sides]
            is_there = lang.first_lanes(count - first, self.lanes)
            keeps = ~lang.any_lane(_overlaps(box, others, overlap) & is_there)
            first += self.lanes
        for sides, side in zip(self.sides, box, strict=True):
            sides[count] = side
        return keeps


def generate_ranked(spec: Kernel, target: Target) -> Dim:
    """It ranks only as many boxes as it has to look at."""
    corners, scores, *scalars = (x for x in spec.operands if isinstance(x, Strided))
    ranks, memory = extent(spec.rows[-1]), sorting.workspace(scores)
    kept = _Kept(ranks, target)

    @kernel
    def one(scope: Scope, position: Shape, write: Write) -> None:
        most, overlap, *threshold = (scope.pointer(x, ())[0] for x in scalars)
        row = sorting.Row(scope.pointer(scores, (*position, 0)), scores.shape[-1], descending=True)
        best, boxes = sorting.Tournament(row, memory), scope.pointer(corners, (position[0], 0, 0))
        best.enter((lambda some: some > threshold[0]) if threshold else None, kept.lanes)
        rank, count = lang.number(0), lang.number(0)
        while (rank < lang.minimum(best.count.get(), ranks)) & (count < most):
            place = best.take()
            keeps = kept.offer(boxes + place * corners.strides[-2], count, overlap)
            write(rank, lang.select(keeps, place, -1))
            rank, count = rank + 1, count + lang.cast(keeps, INT64)
        for rest in range(rank, ranks):
            write(rest, lang.number(-1))

    each_row(spec, target, one)
    return symbolic.product(scores.shape) + volume(spec.rows) * 20


def generate_suppress(spec: Kernel, target: Target) -> Dim:
    """For boxes that are ranked already, as in an engine that is also built for a GPU."""
    corners, candidates, *scalars = (x for x in spec.operands if isinstance(x, Strided))
    kept = _Kept(corners.shape[-2], target)

    @kernel
    def one(scope: Scope, position: Shape, write: Write) -> None:
        most, overlap = (scope.pointer(x, ())[0] for x in scalars)
        boxes, count = scope.pointer(corners, (*position, 0, 0)), lang.number(0)
        for n in range(corners.shape[-2]):
            keeps = (n < scope.pointer(candidates, position)[0]) & (count < most)
            if keeps:
                keeps = kept.offer(boxes + n * corners.strides[-2], count, overlap)
            write(n, keeps)
            count += lang.cast(keeps, INT64)

    each_row(spec, target, one)
    return volume(spec.rows) * 50


def _overlaps(a: list[Number], b: list[Number], threshold: Number) -> Number:
    sides = [
        lang.maximum(lang.minimum(b[n + 2], a[n + 2]) - lang.maximum(b[n], a[n]), 0.0)
        for n in (0, 1)
    ]
    shared = sides[0] * sides[1]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (b, a)]
    return (shared > 0.0) & (shared / (areas[0] + areas[1] - shared) > threshold)
