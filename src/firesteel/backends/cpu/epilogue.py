"""The generated end of a hand-scheduled kernel: bias, activation, residual, and the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from firesteel import lang, symbolic
from firesteel.backends.cpu.elements import Scope, cost, sweep, unmasked
from firesteel.graph import terms
from firesteel.lang import Number, kernel, unroll
from firesteel.schedule.plan import Kernel, extent
from firesteel.symbolic import Dim

Read: TypeAlias = Callable[[Any, int], Number]
"""`read(offset, lanes)` gives the sums of some of one row's columns."""

# An epilogue this costly is a long chain, and runs on several vectors at once to fill the core.
_LONG_CHAIN = 12
_CHAINS = 4


class Epilogue:
    """A kernel's epilogue, with its result's position given over the kernel's own loops."""

    def __init__(self, spec: Kernel, position: Sequence[Dim], column: Dim, lanes: int) -> None:
        changes = dict(zip(spec.rows, position, strict=True))
        self.place, self.value = terms.substitute([spec.place, spec.value], changes)
        self.column, self.lanes = column, lanes
        self.parts = unmasked([self.value], lambda term: term.kind != "apply")
        self.results = [term for term in terms.walk([self.value]) if term.kind == "argument"]
        self.chains = _CHAINS if cost(self.parts) >= _LONG_CHAIN else 1

    def rows_at_once(self, width: int) -> int:
        return max(self.chains * self.lanes // width, 1)

    @kernel
    def finish(self, rows: Sequence[tuple[Scope, Read]], start: Any, width: int) -> None:
        """Finish up to `width` columns of these rows. A row may be there twice."""
        columns, lanes = extent(self.column), self.lanes
        is_narrow = isinstance(columns, int) and columns < width
        if not is_narrow and (columns % width == 0 or lang.number(columns - start) >= width):
            vectors = [
                (scope.along(self.column, start + offset, lanes), read(offset, lanes))
                for scope, read in rows
                for offset in unroll(0, width, lanes)
            ]
            self.store(vectors)
        else:
            for scope, read in rows:

                def tail(inner: Scope, first: Any) -> None:
                    self.store([(inner, read(first - start, inner.lanes))])

                sweep(scope, self.column, start, columns, [lanes], tail)

    def store(self, vectors: Sequence[tuple[Scope, Number]]) -> None:
        """Finish vectors of sums, each in its scope."""
        for first in range(0, len(vectors), self.chains):
            self._store_together(vectors[first : first + self.chains])

    def _store_together(self, vectors: Sequence[tuple[Scope, Number]]) -> None:
        """Join the vectors into one, which the code generator splits again, but interleaved."""
        scopes, lanes = [scope for scope, _ in vectors], vectors[0][1].lanes
        wide = Scope(scopes[0].target)
        for scope, sums in vectors:  # An index may come from the sums too.
            scope.values.update(dict.fromkeys(self.results, sums))
        for term in self.parts:
            if term.kind not in ("apply", "constant"):
                wide.values[term] = lang.join([lang.splat(s.value(term), lanes) for s in scopes])
        result = lang.splat(wide.value(self.value), lanes * len(scopes))
        for n, scope in enumerate(scopes):
            scope.store(self.place, lang.part(result, n * lanes, lanes))

    def prefetch(self, scope: Scope, row: Dim, start: Any, width: int) -> None:
        """Start to fetch what one row will read and write, while its sums are being computed."""
        if not isinstance(row, symbolic.Index):
            return
        scope = scope.along(self.column, start, width)
        for term in (self.place, *self.parts):
            if term.kind == "load" and not term.operands and row in term.symbols:
                scope.prefetch(term, to_write=term is self.place)
