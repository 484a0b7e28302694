"""Terms as vector code. Every kernel's generated parts come through here."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from firesteel import dtypes, lang, symbolic
from firesteel.backends.cpu import arithmetic, shortcuts
from firesteel.backends.cpu.targets import Target
from firesteel.backends.program import FAILURE_RECORD, Slot
from firesteel.format import abi
from firesteel.graph import Failure, functions, terms
from firesteel.graph.core import VALUE
from firesteel.graph.terms import Term
from firesteel.lang import Number, Pointer, kernel
from firesteel.schedule.plan import Strided
from firesteel.symbolic import Call, Dim, Index


def buffer(slot: int, dtype: np.dtype) -> Pointer:
    return lang.pointer_argument(Slot(slot), arithmetic.in_memory(dtype))


def cost(parts: Sequence[Term]) -> int:
    """Roughly how many instructions these terms take."""
    table = functions.FUNCTIONS
    applied = (t.detail for t in parts if t.kind == "apply")
    loads = sum(t.kind == "load" for t in parts)
    return loads + sum(table[name].cost if name in table else 1 for name in applied)


def unmasked(roots: Sequence[Term], stop: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """The terms that computing `roots` always computes, each before its operands."""
    found: dict[Term, None] = {}
    stack = list(roots)
    while stack:
        if (term := stack.pop()) not in found:
            found[term] = None
            stack += () if term.kind in ("masked", "reduced") or stop(term) else term.operands
    return list(found)


@dataclass(frozen=True)
class Scope:
    """A point in a kernel's loops. Along one of them it may cover a vector of positions."""

    target: Target
    indices: dict[Any, Any] = field(default_factory=dict)  # For the vector, of its first lane.
    values: dict[Term, Number] = field(default_factory=dict)
    axis: Index | None = None
    lanes: int = 1
    mask: Number | None = None
    holding: frozenset[Dim] = frozenset()  # Conditions that are true in every lane.

    def at(self, positions: Mapping[Any, Any]) -> Scope:
        """The scope inside further loops."""
        bound = {loop: at for loop, at in positions.items() if isinstance(loop, Index)}
        return replace(self, indices={**self.indices, **bound}, values=dict(self.values))

    def moved(self, positions: dict[Any, Any]) -> Scope:
        """The scope at other positions of its loops."""
        fixed = {d: x for d, x in self.indices.items() if positions.keys().isdisjoint(d.symbols)}
        return replace(self, indices=fixed | positions, values={})

    def along(self, axis: Dim, first: Any, lanes: int, mask: Number | None = None) -> Scope:
        """The scope of a vector. `first` is a multiple of `lanes`, rounded up to a power of 2."""
        if not isinstance(axis, Index) or lanes == 1:
            return self.at({axis: first})
        return replace(self.at({axis: first}), axis=axis, lanes=lanes, mask=mask)

    def size(self, dim: Dim) -> Any:
        """The value of an expression in the first lane."""
        return lang.size(dim, self.indices)

    def pointer(self, operand: Strided, position: Sequence[Dim]) -> Pointer:
        return buffer(operand.slot, operand.dtype) + self.size(operand.locate(position))

    def value(self, term: Term) -> Number:
        """A vector, or a scalar if the term is the same in every lane."""
        if term not in self.values:
            self.values[term] = getattr(self, f"_{term.kind}")(term)
        return self.values[term]

    def store(self, place: Term, value: Number) -> None:
        memory = buffer(place.detail, place.dtype)
        bits = lang.splat(arithmetic.to_memory(value, place.dtype, self.target), self.lanes)
        offset, stride = self._address(place)
        if stride == 1 and self.mask is not None and self.mask.constant is not None:
            # A tail of known length. Some cores take a dozen cycles for a store with a mask.
            memory.store(offset, lang.part(bits, 0, int(self.mask.constant.sum())))
        elif stride == 1 or self.lanes == 1:
            memory.store(offset, bits, self.mask)
        elif stride is not None and self.mask is None:
            for lane in range(self.lanes):
                memory.store(offset + self.size(lane * stride), bits[lane])
        else:
            memory.scatter(self._offsets(offset, stride), bits, self.mask)

    def prefetch(self, load: Term, to_write: bool = False) -> None:
        """Start to fetch the lines of this vector."""
        offset, stride = self._address(load)
        if stride == 1:
            for lane in range(0, self.lanes, lang.CACHE_LINE // load.dtype.itemsize):
                buffer(load.detail, load.dtype).prefetch(offset + lane, to_write=to_write)

    def _constant(self, term: Term) -> Number:
        if dtypes.is_arithmetic(term.dtype):
            return lang.number(np.asarray(terms.number(term)), arithmetic.in_register(term.dtype))
        return lang.number(np.frombuffer(term.detail, arithmetic.in_memory(term.dtype))[0])

    def _integer(self, term: Term) -> Number:
        index = lang.number(self._in_lanes(term.indices[0], {}))
        if max(map(abs, symbolic.bounds(term.indices[0]))) < 2**31:
            index = lang.cast(index, dtypes.INT32)  # Few targets convert vectors of int64.
        return arithmetic.apply("cast", term.dtype, index.dtype, [index], self.target)

    def _apply(self, term: Term) -> Number:
        if (short := shortcuts.value(term, self.value, self.target)) is not None:
            return short
        operands = [self.value(operand) for operand in term.operands]
        source = term.operands[-1].dtype
        return arithmetic.apply(term.detail, term.dtype, source, operands, self.target)

    def _in_lanes(self, dim: Dim, picks: dict[Any, Number]) -> Any:
        """The value of an expression in each lane."""
        moving: dict[Any, Any] = dict(picks)
        if self.axis in symbolic.symbols(dim):
            moving[self.axis] = self.indices[self.axis] + lang.lane_numbers(self.lanes)
        return (self.moved(moving) if moving else self).size(dim)

    def _in_lane(self, dim: Dim, lane: int) -> Any:
        return self.moved({self.axis: self.indices[self.axis] + lane}).size(dim)

    def _address(self, load: Term) -> tuple[Any, Dim | None]:
        """The first lane's offset and the stride between lanes, or else every lane's offset."""
        (offset,) = load.indices
        picks: dict[Any, Number] = {
            terms.pick(n): self.value(x) for n, x in enumerate(load.operands)
        }
        stride = None if any(x.lanes > 1 for x in picks.values()) else self._stride(offset)
        if stride is None or symbolic.symbols(stride) & picks.keys():
            return self._in_lanes(offset, picks), None
        return lang.size(offset, self.indices | picks if picks else self.indices), stride

    def _stride(self, dim: Dim) -> Dim | None:
        if self.axis is None:
            return 0
        if form := symbolic.affine(dim, [self.axis]):
            return form[1][0]
        # Within one aligned vector, a division by a multiple of its length is constant.
        lane = symbolic.index("lane", self.lanes)
        first = symbolic.symbol("vector") * (1 << (self.lanes - 1).bit_length())
        form = symbolic.affine(symbolic.substitute(dim, {self.axis: first + lane}), [lane])
        return form[1][0] if form and isinstance(form[1][0], int) else None

    def _offsets(self, offset: Any, stride: Dim | None) -> Number:
        if stride is None:
            return lang.splat(offset, self.lanes)
        return lang.lane_numbers(self.lanes) * self.size(stride) + offset

    @kernel
    def _load(self, term: Term) -> Number:
        memory, lanes = buffer(term.detail, term.dtype), self.lanes
        offset, stride = self._address(term)
        if stride == 0:
            bits = memory[offset]
        elif stride == 1:
            bits = memory.load(offset, lanes, self.mask)
        elif stride is None and self._is_often_contiguous(term):
            first = self._in_lane(term.indices[0], 0)
            last = self._in_lane(term.indices[0], lanes - 1)
            if last - first == lanes - 1:  # noqa: SIM108
                bits = memory.load(first, lanes)
            else:
                bits = memory.gather(offset)
        elif stride is None:
            bits = memory.gather(self._offsets(offset, stride), self.mask)
        elif stride == 2 and self.mask is not None:
            # One load of twice the length, which touches only the elements that are wanted.
            off = lang.splat(False, lanes)
            spread = lang.shuffle(
                self.mask, off, [lanes if n % 2 else n // 2 for n in range(2 * lanes)]
            )
            both = memory.load(offset, 2 * lanes, spread)
            bits = lang.shuffle(both, both, range(0, 2 * lanes, 2))
        elif symbolic.bounds(stride) != (0, 1):
            if self.mask is not None and lang.any_lane(~self.mask):
                bits = memory.gather(self._offsets(offset, stride), self.mask)
            else:
                bits = self._strided(memory + offset, stride)
        elif self.size(stride) == 1:  # A broadcast that is decided at run time.
            bits = memory.load(offset, lanes, self.mask)
        else:
            bits = lang.splat(memory[offset], lanes)
        return arithmetic.from_memory(bits, term.dtype, self.target)

    def _is_often_contiguous(self, load: Term) -> bool:
        """As in a reflected pad: no step is longer than 1, so its ends show if all are 1."""
        return self.mask is None and not load.operands and steepest(load.indices[0], self.axis) == 1

    def _strided(self, first: Pointer, stride: Dim) -> Number:
        lanes = self.lanes
        if stride == -1:
            backwards = first.load(1 - lanes, lanes)
            return lang.shuffle(backwards, backwards, range(lanes)[::-1])
        if stride == 2:
            # The second load overlaps the first, so that it ends on the last element needed.
            halves = first.load(0, lanes), first.load(lanes - 1, lanes)
            return lang.shuffle(*halves, [2 * n + (2 * n >= lanes) for n in range(lanes)])
        return lang.vector([first[self.size(n * stride)] for n in range(lanes)])

    def interior(
        self, roots: Sequence[Term], columns: Sequence[Index]
    ) -> tuple[Number, Scope] | None:
        """Whether this vector is clear of the padding that cuts across it, at every column, and
        the scope for when it is. None if no padding does that."""
        edges = {
            term.indices[0]: None
            for term in terms.walk(roots)
            if term.kind == "masked" and self.axis in symbolic.symbols(*term.indices)
        }
        is_clear, known = lang.number(True), set()
        for edge in edges if self.mask is None else ():
            if (nearest := _distances(edge, [self.axis, *columns])) is not None:
                known.add(edge)
                for distance, slope in nearest:
                    is_clear &= (
                        lang.number(self._in_lane(distance, (slope < 0) * (self.lanes - 1))) >= 0
                    )
        return (is_clear, replace(self.at({}), holding=frozenset(known))) if known else None

    @kernel
    def _masked(self, term: Term) -> Number:
        if term.indices[0] in self.holding:
            return lang.splat(self.value(term.operands[0]), self.lanes)
        inside, outside = term.operands
        holds = self._condition(term.indices[0])
        mask = self.mask
        if holds.lanes > 1:
            holds = mask = holds if mask is None else holds & mask
        lanes = self.lanes if self.axis in term.symbols else 1
        result = lang.splat(self.value(outside), lanes)
        if (holds.lanes > 1 and self._is_plain_load(inside)) or lang.any_lane(holds):
            result = lang.select(holds, replace(self.at({}), mask=mask).value(inside), result)
        return result

    def _is_plain_load(self, term: Term) -> bool:
        """Whether it is one instruction, which costs less under an empty mask than a branch."""
        is_load = term.kind == "load" and not term.operands and term.dtype.itemsize >= 4
        return is_load and self._stride(term.indices[0]) == 1

    def _condition(self, dim: Dim) -> Number:
        result = lang.number(True)
        for factor, slack in _edges(dim).items():
            stride = None if slack is None else self._stride(slack)
            if slack is not None and isinstance(stride, int) and 0 < abs(stride) < 2**20:
                # Clamped, it can be compared in lanes as narrow as the data's.
                first = lang.number(self.size(slack))
                near = lang.cast(lang.minimum(lang.maximum(first, -(2**30)), 2**30), dtypes.INT32)
                result &= lang.lane_numbers(self.lanes, dtypes.INT32) * stride + near >= 0
            else:
                result &= lang.cast(self._in_lanes(factor, {}), dtypes.BOOL)
        return result

    @kernel
    def _checked(self, term: Term) -> Number:
        value, valid = map(self.value, term.operands)
        failed = ~valid if self.mask is None else ~valid & self.mask
        if lang.any_lane(failed):
            lowest = dtypes.extremes(value.dtype)[0]
            culprit = lang.across(lang.maximum, lang.select(failed, value, lowest))
            report(term.detail, {VALUE: lang.cast(culprit, dtypes.INT64)})
        return lang.select(valid, value, 0)


def _edges(condition: Dim) -> dict[Dim, Dim | None]:
    """The factors of a pad's condition. Each that is a bound comes with its slack: the expression
    that it keeps from being negative."""
    (factors, scale), *others = symbolic.terms(condition).items()
    return {
        x: x.arguments[0] if isinstance(x, Call) and x.function == "nonnegative" else None
        for x in (factors if scale == 1 and not others else [condition])
    }


def _distances(condition: Dim, loops: Sequence[Any]) -> list[tuple[Dim, int]] | None:
    """For a product of linear bounds: each one's least slack over all loops but the first, and its
    slope along the first."""
    found = []
    for slack in _edges(condition).values():
        form = None if slack is None else symbolic.affine(slack, loops)
        if form is None or not all(isinstance(slope, int) for slope in form[1]):
            return None
        slope, *rest = map(int, form[1])
        ends = (min(s, 0) * (loop.extent - 1) for s, loop in zip(rest, loops[1:], strict=True))
        found.append((form[0] + slope * loops[0] + sum(ends), slope))
    return found


def steepest(dim: Dim, loop: Any) -> float:
    """A bound on how far `dim` moves in one step of a loop."""
    total = 0.0
    for factors, scale in symbolic.terms(dim).items():
        if loop in symbolic.symbols(*factors):
            first, *others = factors
            if not others and isinstance(first, Call) and first.function in ("min", "max"):
                total += abs(scale) * max(steepest(x, loop) for x in first.arguments)
            else:
                total += abs(scale) if not others and first is loop else math.inf
    return total


@kernel
def report(failure: Failure, known: dict[Any, Number]) -> None:
    """Fill in the run's failure record, unless another thread was first."""
    record = lang.pointer_argument(FAILURE_RECORD, dtypes.INT64)
    if record.atomic("compare_exchange", 0, 0, lang.argument(failure)) == 0:
        for n, detail in enumerate(failure.details[: abi.MAX_DETAILS], 1):
            record[n] = lang.size(detail, known)


@kernel
def sweep(
    scope: Scope,
    axis: Dim,
    start: Any,
    stop: Any,
    widths: Sequence[int],
    body: Callable[[Scope, Any], None],
    pads_tail: bool = False,
) -> None:
    """Call `body(scope, first)` for vectors that cover `start` to `stop` along a loop.

    Widths are powers of 2, widest first, and `start` is a multiple of them all. `stop` is one too,
    or is the end of the loop. A tail of known length is a shorter vector, unless it `pads_tail`.
    """
    start, stop = (lang.number(x) if isinstance(x, symbolic.Expr) else x for x in (start, stop))
    extent = axis.extent if isinstance(axis, Index) else 1
    wider = 0
    for width in widths:
        left = extent % wider if wider else extent
        if not isinstance(left, int) or left >= width:
            end = start + (stop - start) // width * width
            for first in range(start, end, width):
                body(scope.along(axis, first, width), first)
            start = end
        wider = width
    tail = extent % wider
    if tail != 0:
        if start < stop:
            if isinstance(tail, int) and not pads_tail:
                body(scope.along(axis, start, tail), start)
            else:
                mask = lang.first_lanes(tail if isinstance(tail, int) else stop - start, wider)
                body(scope.along(axis, start, wider, mask), start)
