"""The loop kernel's cost model: which loop its vectors run along, and how wide they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes, symbolic
from firesteel.backends.cpu.elements import cost, steepest
from firesteel.backends.cpu.targets import Target
from firesteel.graph.terms import Term
from firesteel.schedule.plan import Kernel, extent, volume
from firesteel.symbolic import Dim, Index

# Independent sums, to cover the latency of an addition.
_CHAINS = 4
_SHORT_LOOPS, _WOVEN = 16, 8
# A long walk that does little work waits for memory, unless each step reads this many vectors.
_LONG_WALK, _LIGHT, _STRETCH = 64, 4, 16
# Half of a small second-level cache.
_CACHED_BYTES = 256 << 10


@dataclass(frozen=True)
class Nest:
    spec: Kernel
    target: Target
    rows: list[Dim]  # In the order of their loops.
    axis: Dim  # The loop along which vectors run: a row, the last column, or none.
    lanes: int
    in_columns: set[Term]  # The terms that change along a row.

    @staticmethod
    def of(spec: Kernel, target: Target) -> Nest:
        # The work of an argmax is on its data, not on the int64 that it stores.
        lanes = target.lanes(next((x for x in spec.terms if x.kind == "reduced"), spec.value).dtype)
        choices = [*spec.columns[-1:], *reversed(spec.rows)]
        if spec.is_ordered:
            moving = symbolic.symbols(*choices[:1])
            is_safe = not any(pick.symbols & moving for pick in spec.place.operands)
            choices = choices[:1] if is_safe and _stride(spec.place, choices[:1]) == 1 else []
        axis = min([*choices, 0], key=lambda loop: _price(spec, loop, lanes))
        if axis in spec.columns and isinstance(length := extent(axis), int):
            lanes = min(lanes, 1 << (length - 1).bit_length())
        in_columns: set[Term] = set()
        for term in spec.terms:
            uses = symbolic.symbols(*term.indices) & set(spec.columns)
            if term.kind != "reduced" and (uses or in_columns.intersection(term.operands)):
                in_columns.add(term)
        # Short loops stay inside the vector's, so that it passes through memory once.
        rows = list(spec.rows)
        inner = volume(_after(rows, axis))
        if not (isinstance(inner, int) and inner <= _SHORT_LOOPS):
            rows.sort(key=lambda loop: loop is axis)
        return Nest(spec, target, rows, axis, lanes, in_columns)

    @property
    def widths(self) -> tuple[int, ...]:
        edges = (term.indices for term in self.spec.terms if term.kind == "masked")
        if (
            self.axis in self.spec.rows
            and self.spec.columns
            and any(self.axis in symbolic.symbols(*x) for x in edges)
        ):
            return (self.lanes,)  # Few of a pool's vectors then meet the padding.
        if self._stores_lane_by_lane:
            return (self.lanes,)  # With more rows at once, their lines could evict each other.
        work = cost([x for x in self.spec.terms if x in self.in_columns or not self.spec.columns])
        if work < _LIGHT and self._walks_down_columns:
            return self.lanes * _STRETCH, self.lanes * _CHAINS, self.lanes
        if packed := self._packed:
            return self.lanes * 2 * packed, self.lanes * 2, self.lanes
        # A light row needs several sums at once, and a long chain of steps several chains.
        if (0 if self.spec.columns else 16) <= work < 40:
            return self.lanes * _CHAINS, self.lanes
        return (self.lanes * 2, self.lanes) if work < 80 else (self.lanes,)

    @property
    def _stores_lane_by_lane(self) -> bool:
        place = self.spec.place
        is_across = self.axis in self.spec.rows and _stride(place, [self.axis]) != 1
        return is_across and place in self.in_columns

    @property
    def _packed(self) -> int:
        """How many elements fit the place of a float32, if all are narrow and read in order."""
        size = max(term.dtype.itemsize for term in self.spec.terms)
        is_plain = all(x.kind != "masked" and not dtypes.is_float(x.dtype) for x in self.spec.terms)
        return 4 // size if size <= 2 and is_plain and self.is_in_order else 0

    @property
    def is_in_order(self) -> bool:
        """Whether each vector is loaded and stored in one piece, or is a broadcast."""
        loads = (term for term in self.spec.terms if term.kind == "load")
        return isinstance(self.axis, Index) and all(
            not load.operands and _stride(load, [self.axis]) in (0, 1) for load in loads
        )

    def rereads(self, loop: Index) -> bool:
        """Whether each step of this loop reads the same operands, too large to stay in the cache.
        A task's part of them then serves every step, before the next part is read."""
        shared = (x for x in self.spec.terms if x.kind == "load" and loop not in x.symbols)
        inner = [*_after(self.rows, loop), *self.spec.columns]
        sizes = (volume([n for n in inner if n in x.symbols]) * x.dtype.itemsize for x in shared)
        return symbolic.hint(loop.extent) > 2 and symbolic.hint(sum(sizes)) > _CACHED_BYTES

    @property
    def _walks_down_columns(self) -> bool:
        """Whether a reduction steps over many long rows of memory, and takes a little of each."""
        is_wide = symbolic.hint(extent(self.axis)) >= 4 * _STRETCH * self.lanes
        return self.axis in self.rows and is_wide and _may_reach(self.spec.columns, _LONG_WALK)


def _may_reach(loops: Sequence[Dim], count: int) -> bool:
    """For a choice that costs little if they turn out short, where a batch's hint of 1 misleads."""
    return symbolic.bounds(volume(loops))[1] >= count


def _stride(load: Term, loops: Sequence[Dim]) -> Dim | None:
    form = symbolic.affine(load.indices[0], loops)
    return form[1][0] if form and loops else None


def _price(spec: Kernel, loop: Any, lanes: int) -> float:
    """The cost of one element, if vectors run along this loop. Along 0, there are none."""
    taps = symbolic.hint(volume(spec.columns)) or 1
    total = float(cost(spec.terms))
    if not isinstance(loop, Index):
        return total + 2
    for term in spec.terms:
        if term.kind == "load" and loop in term.symbols:
            stride = _stride(term, [loop])
            low, high = symbolic.bounds(-1 if stride is None else stride)
            share = 1 if term.symbols & set(spec.columns) else 1 / taps
            if stride is None and not term.operands and steepest(term.indices[0], loop) == 1:
                total += 4 * share
            elif stride is None or any(loop in pick.symbols for pick in term.operands):
                total += 3 * lanes * share
            elif term is spec.place and weaves(spec, loop):
                total += 2
            elif term is spec.place and transposes(spec, loop, lanes):
                total += 5
            elif (low, high) not in ((0, 0), (0, 1), (1, 1)) and (
                term is spec.place or stride not in (-1, 2)
            ):
                total += 1.5 * lanes * share
        if term.kind == "masked" and loop in symbolic.symbols(*term.indices):
            total += 4
    for call in symbolic.calls(dim for term in spec.terms for dim in term.indices):
        if loop in call.symbols and call.function not in ("nonnegative", "min", "max"):
            total += lanes * (4 if call.function == "floordiv" else 1) / 2  # In lanes of 64 bits.
    length = max(symbolic.hint(loop.extent), 1)
    if not isinstance(loop.extent, int) and loop in (*spec.rows[-1:], *spec.columns):
        length = max(length, lanes)
    # A vector loop that is moved inside others makes each of them walk through memory again.
    disorder = 1 + 0.2 * sum(symbolic.hint(x.extent) > 1 for x in _after(spec.rows, loop))
    folding = 8 / taps if loop in spec.columns else 0
    return disorder * total * -(-length // lanes) / length + folding


def _after(loops: Sequence[Any], loop: Dim) -> Sequence[Any]:
    return loops[loops.index(loop) + 1 :] if loop in loops else ()


def weaves(spec: Kernel, axis: Dim) -> bool:
    """Whether the loops inside this one are so short that their vectors can be stored as one."""
    inside = _after(spec.rows, axis)
    if spec.columns or spec.is_ordered or not inside:
        return False
    is_dense = all(
        _stride(spec.place, [x]) == volume(_after(spec.rows, x)) for x in (axis, *inside)
    )
    return isinstance(count := volume(inside), int) and count <= _WOVEN and is_dense


def transposes(spec: Kernel, axis: Dim, lanes: int) -> bool:
    """Whether vectors along this loop can be stored by turning tiles of them."""
    if spec.columns or spec.is_ordered or not _after(spec.rows, axis):
        return False
    is_long = _may_reach([axis], lanes // 2 + 1) and _may_reach(spec.rows[-1:], lanes)
    return is_long and _stride(spec.place, spec.rows[-1:]) == 1
