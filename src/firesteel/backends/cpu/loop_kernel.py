"""The kernel for everything that fuses by composition: maps, copies, gathers, scatters, pools,
and rows with any number of reductions, such as softmax and the norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes, lang, symbolic
from firesteel.backends.cpu import arithmetic, transposing
from firesteel.backends.cpu.elements import Scope, buffer, cost, steepest, sweep, unmasked
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import DType
from firesteel.graph import functions
from firesteel.graph.terms import Term
from firesteel.lang import Number, kernel, parallel
from firesteel.schedule.plan import Kernel, volume
from firesteel.symbolic import Dim, Index

# Large enough to hide the cost of finding a task's place, small enough to balance the threads.
_TASK_ELEMENTS = 2048
# Independent sums, to cover the latency of an addition.
_CHAINS = 4
# A value that two passes over a row both need is kept if it costs at least this much.
_WORTH_KEEPING = 12
_UNROLLED_TAPS = 7
_SHORT_LOOPS = 16


def generate(spec: Kernel, target: Target) -> Dim:
    """Trace the kernel, and return an estimate of its cycles."""
    nest = _Nest.of(spec, target)
    if _transposes(spec, nest.axis, nest.lanes):
        transposing.tasks(spec, Scope(target), nest.axis, nest.lanes)
    else:
        _tasks(nest)
    return volume([*spec.rows, *spec.columns]) * (cost(spec.terms) + 4) // (2 * nest.lanes)


@dataclass(frozen=True)
class _Nest:
    spec: Kernel
    target: Target
    rows: list[Dim]  # In the order of their loops.
    axis: Dim  # The loop along which vectors run: a row, the last column, or none.
    lanes: int
    in_columns: set[Term]  # The terms that change along a row.

    @staticmethod
    def of(spec: Kernel, target: Target) -> _Nest:
        lanes = target.lanes(spec.value.dtype)
        choices = [*spec.columns[-1:], *reversed(spec.rows)]
        if spec.is_ordered:
            moving = symbolic.symbols(*choices[:1])
            is_safe = not any(pick.symbols & moving for pick in spec.place.operands)
            choices = choices[:1] if is_safe and _stride(spec.place, choices[:1]) == 1 else []
        axis = min([*choices, 0], key=lambda loop: _price(spec, loop, lanes))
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
        return _Nest(spec, target, rows, axis, lanes, in_columns)

    @property
    def widths(self) -> tuple[int, ...]:
        edges = (term.indices for term in self.spec.terms if term.kind == "masked")
        if (
            self.axis in self.spec.rows
            and self.spec.columns
            and any(self.axis in symbolic.symbols(*x) for x in edges)
        ):
            return (self.lanes,)  # Few of a pool's vectors then meet the padding.
        # A light row needs several sums at once, and a long chain of steps several chains.
        if (0 if self.spec.columns else 16) <= cost(self.spec.terms) < 40:
            return self.lanes * _CHAINS, self.lanes
        return (self.lanes * 2, self.lanes) if cost(self.spec.terms) < 80 else (self.lanes,)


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
            elif term is spec.place and _transposes(spec, loop, lanes):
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
    extent = max(symbolic.hint(loop.extent), 1)
    if not isinstance(loop.extent, int) and loop in (*spec.rows[-1:], *spec.columns):
        extent = max(extent, lanes)
    # A vector loop that is moved inside others makes each of them walk through memory again.
    disorder = 1 + 0.2 * sum(symbolic.hint(x.extent) > 1 for x in _after(spec.rows, loop))
    folding = 8 / taps if loop in spec.columns else 0
    return disorder * total * -(-extent // lanes) / extent + folding


def _after(loops: Sequence[Any], loop: Dim) -> Sequence[Any]:
    return loops[loops.index(loop) + 1 :] if loop in loops else ()


def _transposes(spec: Kernel, axis: Dim, lanes: int) -> bool:
    """Whether vectors along this loop can be stored by turning tiles of them."""
    if spec.columns or spec.is_ordered or not _after(spec.rows, axis):
        return False
    is_long = all(symbolic.hint(volume([loop])) >= lanes for loop in (axis, spec.rows[-1]))
    return is_long and _stride(spec.place, spec.rows[-1:]) == 1


@kernel
def _tasks(nest: _Nest) -> None:
    """Each task takes a stretch of one loop, and all of the short loops inside it."""
    scope = Scope(nest.target)
    if nest.spec.is_ordered or not nest.rows:
        _loops(nest, scope, nest.rows)
        return
    outer, inside, step = _partition(nest)
    chunks = symbolic.ceil_div(volume(outer[-1:]), step)
    extents = [*(loop.extent for loop in outer[:-1]), chunks]
    task = symbolic.index("task", symbolic.product(extents))
    *places, chunk = symbolic.unflatten(task, extents)
    for number in parallel(symbolic.product(extents)):
        here = scope.at({task: number})
        start = here.size(chunk * step)
        stop = lang.minimum(lang.number(start + step), outer[-1].extent)
        here = here.at({loop: here.size(at) for loop, at in zip(outer, places, strict=False)})
        _loops(nest, here, [outer[-1], *inside], start, stop)


def _partition(nest: _Nest) -> tuple[list[Any], list[Any], int]:
    outer: list[Any] = list(nest.rows)
    inside: list[Any] = []
    elements = max(symbolic.hint(volume(nest.spec.columns)), 1)
    while (
        len(outer) > 1 and isinstance(n := outer[-1].extent, int) and n * elements <= _TASK_ELEMENTS
    ):
        elements *= n
        inside.insert(0, outer.pop())
    unit = nest.widths[0] if outer[-1] is nest.axis else 1
    return outer, inside, max(_TASK_ELEMENTS // (elements * unit), 1) * unit


@kernel
def _loops(
    nest: _Nest, scope: Scope, rows: Sequence[Any], start: Any = 0, stop: Any = None
) -> None:
    if not rows:
        interior = scope.interior([nest.spec.value], nest.spec.columns)
        if interior is not None and interior[0]:
            _row(nest, interior[1])
        else:
            _row(nest, scope.at({}))
        return
    stop = rows[0].extent if stop is None else stop
    if rows[0] is nest.axis:
        sweep(
            scope, rows[0], start, stop, nest.widths, lambda inner, _: _loops(nest, inner, rows[1:])
        )
    else:
        for position in range(start, stop):
            _loops(nest, scope.at({rows[0]: position}), rows[1:])


def _row(nest: _Nest, scope: Scope) -> None:
    """One pass over the columns for each round of reductions, and one more to store."""
    spec = nest.spec
    rounds = _rounds(spec)
    passes = [[term.operands[0] for term in reductions] for reductions in rounds] + [[spec.value]]
    kept = _Kept(nest, scope, passes)
    for reductions, elements in zip(rounds, passes, strict=False):
        _hoist(nest, scope, elements)
        sums = [_Sum(term, nest, scope) for term in reductions]

        def add(inner: Scope, sums: list[_Sum] = sums, elements: list[Term] = elements) -> None:
            kept.supply(inner, elements)
            for total in sums:
                total.add(inner)

        _columns(nest, scope, spec.columns, add)
        kept.finish_pass(elements)
        scope.values.update((total.term, total.result()) for total in sums)

    def store(inner: Scope) -> None:
        kept.supply(inner, [spec.value])
        inner.store(spec.place, inner.value(spec.value))

    _hoist(nest, scope, [spec.value])
    _columns(nest, scope, spec.columns if spec.place in nest.in_columns else (), store)


def _rounds(spec: Kernel) -> list[list[Term]]:
    """The reductions, in rounds that each need only the rounds before."""
    depth: dict[Term, int] = {}
    rounds: dict[int, list[Term]] = {}
    for term in spec.terms:
        depth[term] = max((depth[x] for x in term.operands), default=0) + (term.kind == "reduced")
        if term.kind == "reduced":
            rounds.setdefault(depth[term], []).append(term)
    return [rounds[n] for n in sorted(rounds)]


def _hoist(nest: _Nest, scope: Scope, roots: Sequence[Term]) -> None:
    """Compute, before a pass, what does not change along it. An empty row may have none of it."""
    if symbolic.bounds(volume(nest.spec.columns))[0] > 0:
        for term in unmasked(roots):
            if term not in nest.in_columns:
                scope.value(term)


@kernel
def _columns(
    nest: _Nest, scope: Scope, columns: Sequence[Index], body: Callable[[Scope], None]
) -> None:
    if not columns:
        body(scope)
    elif columns[0] is nest.axis:
        extent = columns[0].extent
        sweep(
            scope, columns[0], 0, extent, nest.widths, lambda inner, _: body(inner), pads_tail=True
        )
    elif (
        len(columns) == 1
        and isinstance(columns[0].extent, int)
        and columns[0].extent <= _UNROLLED_TAPS
    ):
        for position in lang.unroll(columns[0].extent):
            body(scope.at({columns[0]: position}))
    else:
        for position in range(columns[0].extent):
            _columns(nest, scope.at({columns[0]: position}), columns[1:], body)


class _Sum:
    """One reduction in progress, with a partial result for each width of vector."""

    def __init__(self, term: Term, nest: _Nest, scope: Scope) -> None:
        self.term, self.folds = term, nest.axis in nest.spec.columns
        dtype = arithmetic.in_register(term.dtype)
        self.first = lang.number(functions.identity(term.detail, term.dtype), dtype)
        widths = nest.widths if self.folds else [scope.lanes]
        self.partial = {lanes: lang.Variable(lang.splat(self.first, lanes)) for lanes in widths}

    def add(self, scope: Scope) -> None:
        (element,) = self.term.operands
        partial = self.partial[scope.lanes]
        is_product = element.kind == "apply" and (self.term.detail, element.detail) == (
            "add",
            "mul",
        )
        if is_product and element not in scope.values and not dtypes.is_half(element.dtype):
            total = lang.fma(*map(scope.value, element.operands), partial.get())  # type: ignore[call-arg]
        else:
            total = self._combine(partial.get(), scope.value(element))
        is_masked = self.folds and scope.mask is not None
        partial.set(lang.select(scope.mask, total, partial.get()) if is_masked else total)

    def _combine(self, a: Number, b: Number) -> Number:
        return arithmetic.compute(self.term.detail, a, b)

    def result(self) -> Number:
        total, *narrower = (partial.get() for partial in self.partial.values())
        for part in narrower:
            total = self._combine(lang.across(self._combine, total, part.lanes), part)
        return lang.across(self._combine, total) if self.folds else total


class _Kept:
    """Costly values that several passes over a row need. The first pass leaves them in memory."""

    def __init__(self, nest: _Nest, scope: Scope, passes: Sequence[Sequence[Term]]) -> None:
        spec = nest.spec
        self.place = symbolic.flatten(spec.columns, [column.extent for column in spec.columns])
        self.rows: dict[Term, lang.Pointer] = {}
        self.ready: set[Term] = set()
        earlier: set[Term] = set()
        for roots in passes if nest.axis in spec.columns else ():
            for term in unmasked(roots, earlier.__contains__):
                is_shared = term in earlier and term not in self.rows
                if is_shared and cost(unmasked([term])) >= _WORTH_KEEPING:
                    self.rows[term] = self._memory(spec, scope, arithmetic.in_register(term.dtype))
            earlier |= nest.in_columns.intersection(unmasked(roots))

    def _memory(self, spec: Kernel, scope: Scope, dtype: DType) -> lang.Pointer:
        """The result's own row if that fits, so that its cache misses hide behind the work."""
        start = spec.place.indices[0] - self.place
        if self.rows or dtype != spec.place.dtype or symbolic.symbols(start) & set(spec.columns):
            return lang.scratch(dtype, volume(spec.columns))
        return buffer(spec.place.detail, dtype) + scope.size(start)

    def supply(self, scope: Scope, roots: Sequence[Term]) -> None:
        needed = unmasked(roots, self.ready.__contains__)
        for term in (term for term in needed if term in self.ready):
            scope.values[term] = self.rows[term].load(
                scope.size(self.place), scope.lanes, scope.mask
            )
        for term in needed:
            if term in self.rows and term not in self.ready:
                value = lang.splat(scope.value(term), scope.lanes)
                self.rows[term].store(scope.size(self.place), value, scope.mask)

    def finish_pass(self, roots: Sequence[Term]) -> None:
        self.ready |= self.rows.keys() & set(unmasked(roots, self.ready.__contains__))
