"""The generated end of a hand-scheduled kernel: bias, activation, residual, and the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from firesteel import lang
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.graph import terms
from firesteel.lang import Number, kernel, unroll
from firesteel.schedule.plan import Kernel, extent
from firesteel.symbolic import Dim


class Epilogue:
    """A kernel's epilogue, with its result's position given over the kernel's own loops."""

    def __init__(self, spec: Kernel, position: Sequence[Dim], column: Dim, lanes: int) -> None:
        changes = dict(zip(spec.rows, position, strict=True))
        self.place, self.value = terms.substitute([spec.place, spec.value], changes)
        self.result = next((t for t in terms.walk([self.value]) if t.kind == "argument"), None)
        self.column, self.lanes = column, lanes

    @kernel
    def finish(
        self, scope: Scope, start: Any, width: int, read: Callable[[Any, int], Number]
    ) -> None:
        """Finish up to `width` columns of one row. `read(offset, lanes)` gives their sums."""

        def store(inner: Scope, offset: Any) -> None:
            if self.result is not None:
                inner.values[self.result] = read(offset, inner.lanes)
            inner.store(self.place, inner.value(self.value))

        columns = extent(self.column)
        if columns % width == 0:
            for offset in unroll(0, width, self.lanes):
                store(scope.along(self.column, start + offset, self.lanes), offset)
        else:
            stop = lang.minimum(lang.number(start + width), columns)
            sweep(
                scope,
                self.column,
                start,
                stop,
                [self.lanes],
                lambda inner, first: store(inner, first - start),
            )
