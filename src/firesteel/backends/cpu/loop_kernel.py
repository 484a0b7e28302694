"""The kernel for everything that fuses by composition: maps, copies, gathers, scatters, pools,
and rows with any number of reductions, such as softmax and the norms."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from firesteel import dtypes, lang, symbolic
from firesteel.backends.cpu import arithmetic, transposing
from firesteel.backends.cpu.elements import Scope, cost, sweep, unmasked
from firesteel.backends.cpu.nest import Nest, transposes, weaves
from firesteel.backends.cpu.targets import Target
from firesteel.graph import functions, terms
from firesteel.graph.terms import Term
from firesteel.lang import Number, kernel, parallel
from firesteel.schedule.plan import Kernel, volume
from firesteel.symbolic import Dim, Index

# Large enough to hide the cost of finding a task's place, small enough to balance the threads.
_TASK_ELEMENTS = 2048
# A value that two passes over a row both need is kept if it costs at least this much.
_WORTH_KEEPING = 12
_UNROLLED_TAPS = 9
# In a row up to this long, a masked store and its reload would be much of the time.
_SHORT_ROW = 256
# The core itself looks past a shorter row, and two longer ones do not fit its caches.
_PREFETCHED_ROWS = range(64, 16384)


def generate(spec: Kernel, target: Target) -> Dim:
    """Trace the kernel, and return an estimate of its cycles."""
    if spec.columns and not _rounds(spec):  # Its statistics come from other kernels after all.
        spec = replace(spec, rows=(*spec.rows, *spec.columns), columns=())
    nest = Nest.of(spec, target)
    if transposes(spec, nest.axis, nest.lanes):
        transposing.tasks(spec, Scope(target), nest.axis, nest.lanes)
    else:
        _tasks(nest)
    return volume([*spec.rows, *spec.columns]) * (cost(spec.terms) + 4) // (2 * nest.lanes)


@kernel
def _tasks(nest: Nest) -> None:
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
    if len(outer) > 1 and nest.rereads(outer[-2]):
        *places, chunk, last = symbolic.unflatten(task, [*extents[:-2], chunks, extents[-2]])
        places.append(last)
    for number in parallel(symbolic.product(extents)):
        here = scope.at({task: number})
        start = here.size(chunk * step)
        stop = lang.minimum(lang.number(start + step), outer[-1].extent)
        here = here.at({loop: here.size(at) for loop, at in zip(outer, places, strict=False)})
        _loops(nest, here, [outer[-1], *inside], start, stop)


def _partition(nest: Nest) -> tuple[list[Any], list[Any], int]:
    outer: list[Any] = list(nest.rows)
    inside: list[Any] = []
    elements = max(symbolic.hint(volume(nest.spec.columns)), 1)
    is_only_loop = nest.axis is outer[-1] and symbolic.hint(volume(outer[:-1])) == 1
    if is_only_loop and not isinstance(volume(nest.spec.columns), int):
        elements = _TASK_ELEMENTS  # The columns may be a whole recording, whatever their hint.
    while (
        len(outer) > 1 and isinstance(n := outer[-1].extent, int) and n * elements <= _TASK_ELEMENTS
    ):
        elements *= n
        inside.insert(0, outer.pop())
    unit = nest.widths[0] if outer[-1] is nest.axis else 1
    return outer, inside, max(_TASK_ELEMENTS // (elements * unit), 1) * unit


@kernel
def _loops(nest: Nest, scope: Scope, rows: Sequence[Any], start: Any = 0, stop: Any = None) -> None:
    if not rows:
        interior = scope.interior([nest.spec.value], nest.spec.columns)
        if interior is not None and interior[0]:
            _row(nest, interior[1])
        else:
            _row(nest, scope.at({}))
        return
    if scope.lanes > 1 and scope.mask is None and weaves(nest.spec, nest.axis):
        _weave(nest, scope, rows)
        return
    stop = rows[0].extent if stop is None else stop
    if rows[0] is nest.axis:

        def inside(inner: Scope, _: Any) -> None:
            _loops(nest, inner, rows[1:])

        # A sum is carried from step to step, which LLVM does slowly in a vector of odd length.
        pads_tail = bool(nest.spec.columns) and nest.is_in_order
        sweep(scope, rows[0], start, stop, nest.widths, inside, pads_tail)
    else:
        for position in range(start, stop):
            _loops(nest, scope.at({rows[0]: position}), rows[1:])


def _weave(nest: Nest, scope: Scope, loops: Sequence[Any]) -> None:
    """Compute a vector for each place of these short loops, and store them lane by lane in turn."""
    places = itertools.product(*(range(loop.extent) for loop in loops))
    scopes = [scope.at(dict(zip(loops, place, strict=True))) for place in places]
    count, lanes = len(scopes), scope.lanes
    joined = lang.join([lang.splat(each.value(nest.spec.value), lanes) for each in scopes])
    woven = lang.shuffle(
        joined, joined, [n * lanes + at for at in range(lanes) for n in range(count)]
    )
    scopes[0].along(loops[-1], 0, count * lanes).store(nest.spec.place, woven)


def _row(nest: Nest, scope: Scope) -> None:
    """One pass over the columns for each round of reductions, and one more to store."""
    spec = nest.spec
    rounds = _rounds(spec)
    passes = [[term.operands[0] for term in reductions] for reductions in rounds] + [[spec.value]]
    kept = _Kept(nest, scope, passes)
    for reductions, roots in zip([*rounds, []], passes, strict=True):
        _hoist(nest, scope, roots)
        sums = [_Sum(term, nest, scope) for term in reductions]
        columns = spec.columns if sums or spec.place in nest.in_columns else ()
        # The second pass finds its row in the cache, which leaves memory free to bring the next.
        prefetch = _next_row(nest, scope) if columns and roots in passes[1:2] else None

        def step(
            inner: Scope, sums: list[_Sum] = sums, roots: Any = roots, prefetch: Any = prefetch
        ) -> None:
            if prefetch:
                prefetch(inner)
            kept.supply(inner, roots)
            for total in sums:
                total.add(inner)
            if not sums:
                inner.store(spec.place, inner.value(spec.value))

        _columns(nest, scope, columns, step)
        kept.finish_pass(roots)
        scope.values.update((total.term, total.result()) for total in sums)


def _next_row(nest: Nest, scope: Scope) -> Callable[[Scope], None] | None:
    """A function that starts to fetch what the next row reads and writes at a vector's columns."""
    spec, length = nest.spec, symbolic.hint(volume(nest.spec.columns))
    if not nest.rows or nest.axis not in spec.columns or length not in _PREFETCHED_ROWS:
        return None
    row: Any = nest.rows[-1]
    elements = (term.operands[0] for term in spec.terms if term.kind == "reduced")
    loads = [
        term
        for term in unmasked([spec.place, spec.value, *elements])
        if term.kind == "load" and term in nest.in_columns and row in term.symbols
        if not any(x in nest.in_columns or x.kind == "reduced" for x in terms.walk(term.operands))
    ]
    ahead = scope.moved({row: lang.minimum(scope.indices[row] + 1, row.extent - 1)})
    _hoist(nest, ahead, loads)

    def prefetch(inner: Scope) -> None:
        there = ahead.at({column: inner.indices[column] for column in spec.columns})
        for load in loads:
            replace(there, axis=inner.axis, lanes=inner.lanes).prefetch(load, load is spec.place)

    return prefetch


def _rounds(spec: Kernel) -> list[list[Term]]:
    """The reductions, in rounds that each need only the rounds before."""
    depth: dict[Term, int] = {}
    rounds: dict[int, list[Term]] = {}
    for term in spec.terms:
        depth[term] = max((depth[x] for x in term.operands), default=0) + (term.kind == "reduced")
        if term.kind == "reduced":
            rounds.setdefault(depth[term], []).append(term)
    return [rounds[n] for n in sorted(rounds)]


def _hoist(nest: Nest, scope: Scope, roots: Sequence[Term]) -> None:
    """Compute, before a pass, what does not change along it. An empty row may have none of it."""
    if symbolic.bounds(volume(nest.spec.columns))[0] > 0:
        for term in unmasked(roots):
            if term not in nest.in_columns:
                scope.value(term)


@kernel
def _columns(
    nest: Nest, scope: Scope, columns: Sequence[Index], body: Callable[[Scope], None]
) -> None:
    if not columns:
        body(scope)
    elif columns[0] is nest.axis:
        extent = columns[0].extent
        sweep(
            scope, columns[0], 0, extent, nest.widths, lambda inner, _: body(inner), pads_tail=True
        )
    elif isinstance(taps := volume(columns), int) and taps <= _UNROLLED_TAPS:
        for position in lang.unroll(columns[0].extent):
            _columns(nest, scope.at({columns[0]: position}), columns[1:], body)
    else:
        for position in range(columns[0].extent):
            _columns(nest, scope.at({columns[0]: position}), columns[1:], body)


class _Sum:
    """One reduction in progress. A sum of products has a partial result for each width of vector.
    Any other folds a wide vector first, which spares registers."""

    def __init__(self, term: Term, nest: Nest, scope: Scope) -> None:
        self.term, self.folds = term, nest.axis in nest.spec.columns
        (element,), dtype = term.operands, arithmetic.in_register(term.dtype)
        self.is_dot = (term.detail, element.kind, element.detail) == ("add", "apply", "mul")
        self.is_dot &= not dtypes.is_half(element.dtype)
        first = lang.number(functions.identity(term.detail, term.dtype), dtype)
        widths = nest.widths[0 if self.is_dot else -1 :] if self.folds else [scope.lanes]
        self.partial = {lanes: lang.Variable(lang.splat(first, lanes)) for lanes in widths}

    def add(self, scope: Scope) -> None:
        (element,) = self.term.operands
        lanes = min(scope.lanes, max(self.partial))
        partial = self.partial[lanes]
        if self.is_dot and element not in scope.values:
            a, b = map(scope.value, element.operands)
            total = lang.fma(a, b, partial.get())
        elif self.term.detail in ("min", "max") and dtypes.is_float(element.dtype):
            some = lang.splat(scope.value(element), scope.lanes)
            total = arithmetic.extreme_of_parts(self.term.detail, partial.get(), some)
        else:
            some = lang.splat(scope.value(element), scope.lanes)
            total = self._combine(partial.get(), lang.across(self._combine, some, lanes))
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

    def __init__(self, nest: Nest, scope: Scope, passes: Sequence[Sequence[Term]]) -> None:
        spec, length = nest.spec, volume(nest.spec.columns)
        self.spec, folds = spec, nest.axis in spec.columns
        self.is_short = isinstance(length, int) and length <= _SHORT_ROW
        # Where vectors run along the rows, each column has a vector of its own.
        spacing = 1 if folds else scope.lanes
        self.place = spacing * symbolic.flatten(spec.columns, [x.extent for x in spec.columns])
        self.size = spacing * length + nest.lanes
        self.rows: dict[Term, lang.Pointer | None] = {}
        self.ready: set[Term] = set()
        earlier: set[Term] = set()
        for roots in passes if folds or self.is_short else ():
            for term in unmasked(roots, earlier.__contains__):
                is_shared = term in earlier and term not in self.rows
                if is_shared and cost(unmasked([term])) >= _WORTH_KEEPING:
                    self.rows[term] = self._memory(term)
            earlier |= nest.in_columns.intersection(unmasked(roots))

    def _memory(self, term: Term) -> lang.Pointer | None:
        """Scratch memory, which has room for a whole last vector, or None for the result's own
        row. That serves a long one, so that its cache misses hide behind the work."""
        place, dtype = self.spec.place, arithmetic.in_register(term.dtype)
        fits = not symbolic.symbols(place.indices[0] - self.place) & set(self.spec.columns)
        if fits and dtype == place.dtype and not self.rows and not self.is_short:
            return None
        return lang.scratch(dtype, self.size)

    def supply(self, scope: Scope, roots: Sequence[Term]) -> None:
        needed = unmasked(roots, self.ready.__contains__)
        for term in (term for term in needed if term in self.ready):
            if (row := self.rows[term]) is None:
                scope.values[term] = scope.value(self.spec.place)
            else:
                scope.values[term] = row.load(scope.size(self.place), scope.lanes)
        for term in (term for term in needed if term in self.rows and term not in self.ready):
            if (row := self.rows[term]) is None:
                scope.store(self.spec.place, scope.value(term))
            else:
                row.store(scope.size(self.place), lang.splat(scope.value(term), scope.lanes))

    def finish_pass(self, roots: Sequence[Term]) -> None:
        self.ready |= self.rows.keys() & set(unmasked(roots, self.ready.__contains__))
