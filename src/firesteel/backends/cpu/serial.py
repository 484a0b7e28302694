"""The kernels for scans, sorts and non-maximum suppression. Each row is one task."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from firesteel import dtypes, lang, symbolic
from firesteel.backends.cpu import arithmetic
from firesteel.backends.cpu.elements import Scope
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT64
from firesteel.graph import functions
from firesteel.graph.serial import Scan, Sort
from firesteel.lang import Number, Pointer, kernel, parallel
from firesteel.schedule.plan import Kernel, Strided, extent, volume
from firesteel.symbolic import Dim, Shape

Write = Callable[[Any, Number], None]


@kernel
def _rows(spec: Kernel, target: Target, body: Callable[[Scope, Shape, Write], None]) -> None:
    """Call `body` with each row's position, and a function that writes one of its results."""
    extents = [extent(axis) for axis in spec.rows[:-1]]
    task = symbolic.index("task", symbolic.product(extents))
    position, column = symbolic.unflatten(task, extents), spec.rows[-1]
    epilogue = Epilogue(spec, (*position, column), column, 1)
    for number in parallel(symbolic.product(extents)):
        scope = Scope(target).at({task: number})
        body(scope, position, lambda at, x: epilogue.finish([(scope, lambda *_: x)], at, 1))


def generate_scan(spec: Kernel, target: Target) -> Dim:
    (x,) = spec.operands
    scan = spec.primitive
    assert isinstance(scan, Scan) and isinstance(x, Strided)

    @kernel
    def row(scope: Scope, position: Shape, write: Write) -> None:
        elements = scope.pointer(x, (*position, 0))
        total = lang.number(functions.identity(scan.function, x.dtype), x.dtype)
        for n in range(x.shape[-1]):
            total = arithmetic.compute(scan.function, total, elements[n])
            write(n, total)

    _rows(spec, target, row)
    return volume(spec.rows) * 4


def generate_sort(spec: Kernel, target: Target) -> Dim:
    """A heap holds the best `count` so far, with the worst of them on top."""
    (x,) = spec.operands
    sort = spec.primitive
    assert isinstance(sort, Sort) and isinstance(x, Strided)
    keys, places = lang.scratch(INT64, sort.count), lang.scratch(INT64, sort.count)

    @kernel
    def row(scope: Scope, position: Shape, write: Write) -> None:
        elements, count = scope.pointer(x, (*position, 0)), lang.number(sort.count)
        for n in range(count):
            keys[n], places[n] = _key(elements[n], sort.descending), n
        for n in range(count // 2):
            parent = count // 2 - 1 - n
            _sift(keys, places, count, parent, keys[parent], places[parent])
        for n in range(count, lang.select(count > 0, x.shape[-1], 0)):
            key = _key(elements[n], sort.descending)
            if key < keys[0]:
                _sift(keys, places, count, 0, key, n)
        for n in range(count):
            last = count - 1 - n
            write(last, places[0])
            _sift(keys, places, last, 0, keys[last], places[last])

    _rows(spec, target, row)
    return symbolic.product(x.shape) * 4 + volume(spec.rows) * 100


def _key(x: Number, descending: bool) -> Number:
    """An int64 that sorts as `x` should."""
    if dtypes.is_float(x.dtype):
        bits = lang.bitcast(lang.cast(abs(x), dtypes.FLOAT64), INT64)
        key = lang.select(x != x, dtypes.extremes(INT64)[1], lang.select(x < 0.0, -bits, bits))
    else:
        key = lang.cast(x, INT64) ^ (-(2**63) if x.dtype == dtypes.UINT64 else 0)
    return ~key if descending else key


@kernel
def _sift(keys: Pointer, places: Pointer, size: Any, hole: Any, key: Number, place: Any) -> None:
    """Put an element in the heap, at the hole or below it."""
    hole, sinking = lang.number(hole), lang.number(True)
    while sinking & (2 * hole + 1 < size):
        left = 2 * hole + 1
        right = lang.minimum(left + 1, size - 1)
        child = lang.select(
            _follows(keys[right], places[right], keys[left], places[left]), right, left
        )
        sinking = _follows(keys[child], places[child], key, place)
        if sinking:
            keys[hole], places[hole] = keys[child], places[child]
            hole = child
    keys[hole], places[hole] = key, place


def _follows(key: Number, place: Number, other_key: Number, other_place: Any) -> Number:
    return (key > other_key) | ((key == other_key) & (place > other_place))


def generate_suppress(spec: Kernel, target: Target) -> Dim:
    boxes, candidates, most, overlap = (x for x in spec.operands if isinstance(x, Strided))
    total, lanes = boxes.shape[-2], target.lanes(FLOAT32)
    kept = [lang.scratch(FLOAT32, total + lanes) for _ in range(4)]

    @kernel
    def row(scope: Scope, position: Shape, write: Write) -> None:
        own, limit = scope.pointer(boxes, (*position, 0, 0)), scope.pointer(most, ())[0]
        offered, threshold = scope.pointer(candidates, position)[0], scope.pointer(overlap, ())[0]
        count = lang.number(0)
        for n in range(total):
            keeps = (n < offered) & (count < limit)
            if keeps:
                box = [own[n * boxes.strides[-2] + side] for side in lang.unroll(4)]
                first = lang.number(0)
                while keeps & (first < count):
                    others = [sides.load(first, lanes) for sides in kept]
                    clashes = _overlaps(box, others, threshold) & lang.first_lanes(
                        count - first, lanes
                    )
                    keeps, first = ~lang.any_lane(clashes), first + lanes
                for sides, side in zip(kept, box, strict=True):
                    sides[count] = side
                count += lang.cast(keeps, INT64)
            write(n, keeps)

    _rows(spec, target, row)
    return volume(spec.rows) * 50


def _overlaps(a: list[Number], b: list[Number], threshold: Number) -> Number:
    sides = [
        lang.maximum(lang.minimum(b[n + 2], a[n + 2]) - lang.maximum(b[n], a[n]), 0.0)
        for n in (0, 1)
    ]
    shared = sides[0] * sides[1]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (b, a)]
    return (shared > 0.0) & (shared / (areas[0] + areas[1] - shared) > threshold)
