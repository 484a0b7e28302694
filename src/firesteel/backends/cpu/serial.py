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

# A page of float32. With less, each core fetches ahead into the lines that the next is writing.
_SIDE_BY_SIDE = 1024
_DIGITS, _PLACE_MASK, _BATCH = 256, 2**32 - 1, 8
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
            for n in range(0, stop - start, lanes):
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
    is_most *= symbolic.at_least(_PLACE_MASK, length)
    memory = lang.scratch(INT64, 2 * symbolic.select(is_most, length, sort.count))

    @kernel
    def row(scope: Scope, position: Shape, write: Write) -> None:
        elements = _Row(scope.pointer(x, (*position, 0)), length, sort.descending)
        if scope.size(is_most):
            order = _by_digits(elements, memory)
            for n in range(sort.count):
                write(n, order[n] & _PLACE_MASK)
        else:
            _by_heap(elements, memory, lang.number(sort.count), target.lanes(x.dtype), write)

    _rows(spec, target, row)
    return symbolic.product(x.shape) + volume(spec.rows) * 100


@dataclass(frozen=True)
class _Row:
    elements: Pointer
    length: Dim
    descending: bool

    def key(self, n: Any) -> Number:
        """An int64 that sorts as element `n` should. A narrow one's is all in the upper half."""
        x = self.elements[n]
        spare = 64 - 8 * x.dtype.itemsize
        if dtypes.is_float(x.dtype):
            size = lang.bitcast(lang.select(x != x, math.nan, abs(x)), f"int{64 - spare}")
            key = lang.cast(lang.select(x < 0.0, -size, size), INT64) << spare
        else:
            key = lang.cast(x, INT64) << spare ^ (0 if x.dtype.kind == "i" else -(2**63))
        return ~key if self.descending else key

    def may_precede(self, n: Any, lanes: int, other: Number) -> Number:
        """Whether any of some elements from `n` on is better than `other`, or either is NaN."""
        x = self.elements.load(n, lanes)
        return lang.any_lane(~(x <= other if self.descending else x >= other))


@kernel
def _by_heap(row: _Row, keys: Pointer, count: Number, lanes: int, write: Write) -> None:
    """A heap holds the best `count` so far, with the worst of them on top."""
    places, length = keys + count, lang.select(count > 0, row.length, 0)
    for n in range(count):
        keys[n], places[n] = row.key(n), n
    for n in range(count // 2):
        parent = count // 2 - 1 - n
        _sift(keys, places, count, parent, keys[parent], places[parent])
    first = count
    while first < length:
        worst = row.elements[places[0]]
        while _lacks_better(row, first, lanes, worst):
            first += lanes
        stop = lang.minimum(first + lanes, length)
        for n in range(first, stop):
            key = row.key(n)
            if key < keys[0]:
                _sift(keys, places, count, 0, key, n)
        first = stop
    for n in range(count):
        last = count - 1 - n
        write(last, places[0])
        _sift(keys, places, last, 0, keys[last], places[last])


@kernel
def _lacks_better(row: _Row, first: Number, lanes: int, worst: Number) -> Number:
    """Whether a whole vector starts here, and none of it can enter the heap."""
    lacks = first + lanes <= row.length
    if lacks:
        lacks = ~row.may_precede(first, lanes, worst)
    return lacks


@kernel
def _by_digits(row: _Row, memory: Pointer) -> Pointer:
    """A radix sort of words that hold half of a key above a place, between the two halves of the
    memory. A key of 64 bits takes a round for each half. Bits that all keys share are skipped."""
    starts, words, spare = lang.local(INT64, _DIGITS), memory, memory + row.length
    halves = (32, 0) if row.elements.dtype.itemsize == 8 else (0,)
    for half in halves:
        some, every = lang.number(0), lang.number(-1)
        for n in range(row.length):
            place = n if half == halves[0] else words[n] & _PLACE_MASK
            word = (row.key(place) ^ -(2**63)) << half & ~_PLACE_MASK | place
            words[n], some, every = word, some | word, every & word
        shift = lang.number(32)
        while shift < 64:
            if (some ^ every) >> shift & 1:
                _by_digit(words, spare, row.length, shift, starts)
                words, spare, shift = spare, words, shift + 7
            shift += 1
    return words


@kernel
def _by_digit(words: Pointer, into: Pointer, length: Dim, shift: Number, starts: Pointer) -> None:
    def count(batch: list[Number]) -> list[Number]:
        places = []
        for digit in [word >> shift & _DIGITS - 1 for word in batch]:
            places.append(starts[digit])
            starts[digit] = places[-1] + 1
        return places

    def move(batch: list[Number]) -> None:
        for word, place in zip(batch, count(batch), strict=True):
            into[place] = word

    for digit in range(_DIGITS):
        starts[digit] = 0
    _in_batches(words, length, count)
    total = lang.number(0)
    for digit in range(_DIGITS):
        starts[digit], total = total, total + starts[digit]
    _in_batches(words, length, move)


@kernel
def _in_batches(words: Pointer, length: Dim, body: Callable[[list[Number]], Any]) -> None:
    """Several words at a time, since a load may wait for the addresses of the stores before it."""
    whole = length // _BATCH * _BATCH
    for first in range(0, whole, _BATCH):
        body([words[first + n] for n in lang.unroll(_BATCH)])
    for n in range(whole, length):
        body([words[n]])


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
        n, count = lang.number(0), lang.number(0)
        while (n < lang.minimum(offered, total)) & (count < limit):
            corners = [own[n * boxes.strides[-2] + side] for side in lang.unroll(4)]
            box = [arithmetic.compute(f, *corners[at::2]) for f in ("min", "max") for at in (0, 1)]
            keeps, first = lang.number(True), lang.number(0)
            while keeps & (first < count):
                others = [sides.load(first, lanes) for sides in kept]
                is_there = lang.first_lanes(count - first, lanes)
                keeps = ~lang.any_lane(_overlaps(box, others, threshold) & is_there)
                first += lanes
            for sides, side in zip(kept, box, strict=True):
                sides[count] = side
            write(n, keeps)
            n, count = n + 1, count + lang.cast(keeps, INT64)
        for rest in range(n, total):
            write(rest, lang.number(False))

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
