"""The kernel for sorts: a radix sort for most of a long row, and else a tournament."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes, lang, symbolic
from firesteel.backends.cpu.elements import Scope, report
from firesteel.backends.cpu.serial import Write, each_row
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import INT64
from firesteel.errors import LimitError
from firesteel.graph import Failure
from firesteel.graph.serial import Sort
from firesteel.lang import Number, Pointer, kernel, unroll
from firesteel.schedule.plan import Kernel, Strided, volume
from firesteel.symbolic import Dim, Shape

# A word holds 32 bits of a key above a place in the row.
_PLACE_MASK = 2**32 - 1
MAX_LENGTH = _PLACE_MASK - 1
_DIGITS, _BATCH = 256, 8
# A pass for each digit beats a tournament with this many winners, if they are this share of a row.
_RADIX_COUNT, _RADIX_SHARE = 192, 2
# With fewer elements than this in each group, a bound from the groups would keep most of them.
_GROUP = 6
_BEATEN = 2**63 - 1


def generate(spec: Kernel, target: Target) -> Dim:
    (x,) = spec.operands
    sort = spec.primitive
    assert isinstance(sort, Sort) and isinstance(x, Strided)
    length, lanes = x.shape[-1], target.lanes(x.dtype)
    is_most = symbolic.at_least(sort.count, symbolic.maximum(_RADIX_COUNT, length // _RADIX_SHARE))
    groups = symbolic.ceil_div(sort.count, lanes) * lanes
    if isinstance(sort.count, int) and 0 < sort.count < lanes:
        groups = 1 << (sort.count - 1).bit_length()
    has_bound = symbolic.at_least(length, symbolic.maximum(_GROUP * groups, lanes))
    memory = workspace(x)

    @kernel
    def one(scope: Scope, position: Shape, write: Write) -> None:
        row = Row(scope.pointer(x, (*position, 0)), length, sort.descending)
        if scope.size(is_most):
            order = _by_digits(row, memory)
            for n in range(sort.count):
                write(n, order[n] & _PLACE_MASK)
        else:
            best = Tournament(row, memory)
            if scope.size(has_bound * symbolic.at_least(groups, 1)):
                bound = _bound(row, groups, lanes, memory.of(x.dtype))
                best.enter(lambda some: ~row.is_better(bound, some), lanes)
            else:
                best.enter()
            for n in range(sort.count):
                write(n, best.take())

    each_row(spec, target, one)
    return symbolic.product(x.shape) + volume(spec.rows) * 50


@kernel
def workspace(x: Strided) -> Pointer:
    """The scratch memory to rank one row of `x` in. The run fails if the rows are too long."""
    length = x.shape[-1]
    if symbolic.at_least(length, MAX_LENGTH + 1):
        message = ("cannot sort an axis of size ", length, f": the most is {MAX_LENGTH:,}")
        report(Failure(LimitError, message), {})
        lang.finish()
    return lang.scratch(INT64, (5 if x.dtype.itemsize == 8 else 3) * length)


@dataclass(frozen=True)
class Row:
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

    def is_better(self, a: Number, b: Number) -> Number:
        """It never is if either is NaN."""
        return a > b if self.descending else a < b


@kernel
def _bound(row: Row, groups: Dim, lanes: int, best: Pointer) -> Number:
    """A value that at least `groups` elements reach: the worst of the best of so many groups."""
    low, high = (lang.splat(x, lanes, best.dtype) for x in dtypes.extremes(best.dtype))
    better, worse = (lang.maximum, lang.minimum)[:: 1 if row.descending else -1]
    worst, bound = (low, high) if row.descending else (high, low)
    step, apart = symbolic.maximum(groups, lanes), min(symbolic.bounds(groups)[1], lanes)
    for first in range(0, step, lanes):
        best.store(first, worst)
    following = best + step  # LLVM would turn an update in place into a slow masked store.
    for start in range(0, row.length - step + 1, step):
        for first in range(0, step, lanes):
            some = row.elements.load(start + first, lanes)
            following.store(first, better(best.load(first, lanes), some))
        best, following = following, best
    for first in range(0, step, lanes):
        bound = worse(bound, best.load(first, lanes))
    return lang.across(worse, lang.across(better, bound, apart))


class Tournament:
    """Hands out elements of a row best first, so that only those taken cost a logarithm each.

    Node `n` of a binary tree holds the lesser of the entries at `2n` and `2n + 1`, and the leaves
    start at `count`. An entry is a key and the number of its leaf, in one word if they fit.
    """

    def __init__(self, row: Row, memory: Pointer) -> None:
        self.row, self.places, self.tree = row, memory, memory + row.length
        self.words = 2 if row.elements.dtype.itemsize == 8 else 1
        self.count = lang.Variable(0)

    @kernel
    def enter(self, passes: Callable[[Number], Number] | None = None, lanes: int = 1) -> None:
        """Start with the elements that pass a test, which takes vectors, or else with all."""
        if passes is None:
            count = lang.number(self.row.length)
            for n in range(count):
                self.places[n] = n
        else:
            whole = self.row.length // lanes * lanes
            count = self._sift(passes, 0, whole, lanes, lang.number(0))
            count = self._sift(passes, whole, self.row.length, 1, count)
        self.count.set(count)
        for n in range(count):
            key = self.row.key(n if passes is None else self.places[n])
            self._set(count + n, [key, n] if self.words == 2 else [key & ~_PLACE_MASK | n])
        for node in range(count - 1, 0, -1):
            self._set(node, _lesser(self._get(2 * node), self._get(2 * node + 1)))

    @kernel
    def _sift(
        self, passes: Callable[[Number], Number], start: Dim, stop: Dim, lanes: int, count: Number
    ) -> Number:
        for first in range(start, stop, lanes):
            passed = passes(self.row.elements.load(first, lanes))
            if lang.any_lane(passed):
                for lane in unroll(lanes):
                    self.places[count] = first + lane
                    count += lang.cast(passed[lane], INT64)
        return count

    @kernel
    def take(self) -> Number:
        """The place of the best element left. It can be called `count` times."""
        leaf = self._get(1)[-1] & _PLACE_MASK
        node, entry = self.count.get() + leaf, lang.Registers((self.words,), _BEATEN)
        while node > 1:
            own = [entry[n] for n in unroll(self.words)]
            self._set(node, own)
            for n, word in enumerate(_lesser(own, self._get(node ^ 1))):
                entry[n] = word
            node >>= 1
        self._set(1, [entry[n] for n in unroll(self.words)])
        return self.places[leaf]

    def _get(self, node: Any) -> list[Number]:
        return [self.tree[node * self.words + n] for n in range(self.words)]

    def _set(self, node: Any, entry: list[Any]) -> None:
        for n, word in enumerate(entry):
            self.tree[node * self.words + n] = word


def _lesser(a: list[Number], b: list[Number]) -> list[Number]:
    wins = a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0] == b[0]) & (a[1] < b[1])
    return [lang.select(wins, x, y) for x, y in zip(a, b, strict=True)]


@kernel
def _by_digits(row: Row, memory: Pointer) -> Pointer:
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
