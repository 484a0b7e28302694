"""The kernels for scans, and the loop over rows that sorts and suppression share with them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.targets import Target
from firesteel.graph import Value, emit, functions
from firesteel.graph.primitives import View
from firesteel.graph.serial import Scan
from firesteel.lang import Number, kernel, parallel
from firesteel.schedule.plan import Kernel, Strided, extent, volume
from firesteel.symbolic import Dim, Shape

Write = Callable[[Any, Number], None]

# A page of float32. With less, each core fetches ahead into the lines that the next is writing.
_SIDE_BY_SIDE = 1024


@kernel
def each_row(spec: Kernel, target: Target, body: Callable[[Scope, Shape, Write], None]) -> None:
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

    each_row(spec, target, row)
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
                    total = arithmetic.compute(scan.function, before, own)
                    totals.store(first - start, total)
                    epilogue.store([(inner, total)])

                sweep(row, side, start, stop, [2 * lanes, lanes], add)

    tasks()
    return volume(spec.rows) * 4 // lanes
