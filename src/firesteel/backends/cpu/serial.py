"""The kernels for scans, sorts and non-maximum suppression. Each row is one task."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes, lang, symbolic
from firesteel.backends.cpu import arithmetic
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT64
from firesteel.graph import Value, emit, functions
from firesteel.graph.primitives import View
from firesteel.graph.serial import Scan, Sort
from firesteel.lang import Number, Pointer, kernel, parallel
from firesteel.schedule.plan import Kernel, Strided, extent, volume
from firesteel.symbolic import Dim, Shape

Write = Callable[[Any, Number], None]

# Enough for long reads, and few enough to give each thread some.
_SIDE_BY_SIDE = 256
_DIGITS = 256
# A pass for each digit beats a heap that keeps this many, if they are this share of the row.
_RADIX_COUNT, _RADIX_SHARE = 96, 16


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


@dataclass(frozen=True)
class ScanAcross(Scan):
    """`Scan` of rows that lie side by side in memory, so that a vector holds several."""

    axis: int = 0  # Along which they are neighbours.

    takes_epilogue = True

    def inner_axis(self, operand: int | None) -> int | None:
        return self.axis


def lower_scan(scan: Scan, x: Value) -> Value | None:
    if not isinstance(x.primitive, View) or not x.primitive.index:
        return None
    last = x.primitive.index[-1]
    across = [n for n, at in enumerate(symbolic.axes(x.shape)[:-1]) if at is last and at != 0]
    return emit(ScanAcross(scan.function, across[0]), x) if across else None


def generate_scan_across(spec: Kernel, target: Target) -> Dim:
    (x,) = spec.operands
    scan = spec.primitive
    assert isinstance(scan, ScanAcross) and isinstance(x, Strided)
    lanes, side, step = target.lanes(x.dtype), spec.rows[scan.axis], spec.rows[-1]
    others = [loop for loop in spec.rows[:-1] if loop is not side]
    extents = [*map(extent, others), symbolic.ceil_div(extent(side), _SIDE_BY_SIDE)]
    task = symbolic.index("task", symbolic.product(extents))
    *places, stretch = symbolic.unflatten(task, extents)
    epilogue, totals = Epilogue(spec, spec.rows, side, lanes), lang.local(x.dtype, _SIDE_BY_SIDE)
    identity = lang.splat(lang.number(functions.identity(scan.function, x.dtype), x.dtype), lanes)

    @kernel
    def tasks() -> None:
        for number in parallel(symbolic.product(extents)):
            here = Scope(target).at({task: number})
            start = lang.number(here.size(stretch * _SIDE_BY_SIDE))
            stop = lang.minimum(start + _SIDE_BY_SIDE, extent(side))
            here = here.at(dict(zip(others, map(here.size, places), strict=True)))
            for n in range(0, _SIDE_BY_SIDE, lanes):
                totals.store(n, identity)
            for n in range(extent(step)):
                row = here.at({step: n})

                def add(inner: Scope, first: Any) -> None:
                    own = inner.pointer(x, spec.rows).load(0, inner.lanes, inner.mask)
                    before = totals.load(first - start, inner.lanes)
                    totals.store(first - start, arithmetic.compute(scan.function, before, own))

                sweep(row, side, start, stop, [lanes], add)
                for first in range(start, stop, lanes):
                    epilogue.finish([(row, (totals + (first - start)).load)], first, lanes)

    tasks()
    return volume(spec.rows) * 4 // lanes


def generate_sort(spec: Kernel, target: Target) -> Dim:
    (x,) = spec.operands
    sort = spec.primitive
    assert isinstance(sort, Sort) and isinstance(x, Strided)
    length = x.shape[-1]
    is_most = symbolic.at_least(sort.count, symbolic.maximum(_RADIX_COUNT, length // _RADIX_SHARE))
    keys, places = (
        lang.scratch(INT64, symbolic.select(is_most, 2 * length, sort.count)) for _ in "kp"
    )

    @kernel
    def row(scope: Scope, position: Shape, write: Write) -> None:
        def key(n: Any) -> Number:
            return _key(elements[n], sort.descending)

        elements = scope.pointer(x, (*position, 0))
        if scope.size(is_most):
            order = _by_digits(key, keys, places, length)
            for n in range(sort.count):
                write(n, order[n])
        else:
            _by_heap(key, keys, places, length, lang.number(sort.count), write)

    _rows(spec, target, row)
    return symbolic.product(x.shape) * 4 + volume(spec.rows) * 100


@kernel
def _by_heap(
    key_of: Callable[[Any], Number],
    keys: Pointer,
    places: Pointer,
    length: Dim,
    count: Number,
    write: Write,
) -> None:
    """A heap holds the best `count` so far, with the worst of them on top."""
    for n in range(count):
        keys[n], places[n] = key_of(n), n
    for n in range(count // 2):
        parent = count // 2 - 1 - n
        _sift(keys, places, count, parent, keys[parent], places[parent])
    for n in range(count, lang.select(count > 0, length, 0)):
        key = key_of(n)
        if key < keys[0]:
            _sift(keys, places, count, 0, key, n)
    for n in range(count):
        last = count - 1 - n
        write(last, places[0])
        _sift(keys, places, last, 0, keys[last], places[last])


@kernel
def _by_digits(
    key_of: Callable[[Any], Number], keys: Pointer, places: Pointer, length: Dim
) -> Pointer:
    """A radix sort between the two halves of the arrays. It skips the bits that all keys share."""
    starts, differing, source = lang.local(INT64, _DIGITS), lang.number(0), lang.number(0)
    for n in range(length):
        keys[n], places[n] = key_of(n) ^ -(2**63), n
        differing |= keys[n] ^ keys[0]
    shift = lang.number(0)
    while shift < 64:
        if differing >> shift & 1:
            for digit in range(_DIGITS):
                starts[digit] = 0
            for n in range(source, source + length):
                starts[keys[n] >> shift & _DIGITS - 1] += 1
            total = length - source
            for digit in range(_DIGITS):
                starts[digit], total = total, total + starts[digit]
            for n in range(source, source + length):
                key = keys[n]
                at = starts[key >> shift & _DIGITS - 1]
                starts[key >> shift & _DIGITS - 1], keys[at], places[at] = at + 1, key, places[n]
            source, shift = length - source, shift + 7
        shift += 1
    return places + source


def _key(x: Number, descending: bool) -> Number:
    """An int64 that sorts as `x` should."""
    if dtypes.is_float(x.dtype):
        size = lang.bitcast(lang.select(x != x, math.nan, abs(x)), f"int{8 * x.dtype.itemsize}")
        bits = lang.cast(size, INT64) << 64 - 8 * x.dtype.itemsize
        key = lang.select(x < 0.0, -bits, bits)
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
