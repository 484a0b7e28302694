"""The kernels for scans and non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence

from firesteel import symbolic
from firesteel.backends.cuda import arithmetic
from firesteel.backends.cuda.elements import Scope, element, epilogue
from firesteel.backends.cuda.loop_kernel import power_of_two
from firesteel.backends.cuda.source import Code, Source
from firesteel.graph import functions, terms
from firesteel.graph.serial import Scan
from firesteel.schedule.plan import Kernel, Strided, extent
from firesteel.symbolic import Dim


def _row(spec: Kernel, scope: Scope) -> Sequence[Dim]:
    """The position of this block's row."""
    position = scope.task(list(map(extent, spec.rows[:-1])))
    scope.source.wait()
    return position


def _lanes(length: Dim, most: int) -> int:
    return max(power_of_two(length, most), 2)


def generate_scan(spec: Kernel, source: Source) -> None:
    (x,), scan = spec.operands, spec.primitive
    assert isinstance(scan, Scan) and isinstance(x, Strided)
    scope, held, lanes = Scope(source), arithmetic.in_register(x.dtype), _lanes(x.shape[-1], 1024)
    row = _row(spec, scope)
    nothing = scope.value(terms.constant(functions.identity(scan.function, held), held))
    source.write(f"carry = {nothing}")
    steps = symbolic.ceil_div(x.shape[-1], lanes)
    with source.block(f"for step in range({scope.index(steps)})"):
        scope.count(step := symbolic.index("step", steps), "step")
        scope.cover(at := symbolic.index("at", x.shape[-1]), step * lanes, lanes)
        given = scope.value(element(x, (*row, at)))
        combine = f"device.{scan.function}"
        within = f"tl.associative_scan(tl.broadcast_to({given}, [{lanes}]), 0, {combine})"
        totals = source.let(f"{combine}(carry, {within})", given)
        last = f"tl.where(tl.arange(0, {lanes}) == {lanes - 1}, {totals}, {nothing})"
        source.write(f"carry = tl.reduce({last}, 0, {combine})")
        if x.shape[-1] == 1:
            totals = source.let(f"{combine}({nothing}, {given})", given)
        scope.finish(*epilogue(spec, (*row, at)), totals)


def generate_suppress(spec: Kernel, source: Source) -> None:
    """The result holds which boxes are still alive. Each box that is kept sweeps over the later
    ones, and that also finds the next to keep."""
    boxes, candidates, most, overlap = (x for x in spec.operands if isinstance(x, Strided))
    total = boxes.shape[-2]
    scope, lanes = Scope(source), _lanes(total, 1024)
    row = _row(spec, scope)
    offered, limit, threshold = (
        scope.value(element(x, at)) for x, at in ((candidates, row), (most, ()), (overlap, ()))
    )
    end = source.let(f"tl.maximum(tl.minimum({offered}, {scope.index(total)}), 0).to(tl.int32)")
    steps = symbolic.ceil_div(total, lanes)
    at = symbolic.index("at", total)
    flag, _ = epilogue(spec, (*row, at))

    def enter(outer: Scope, counter: str) -> tuple[Scope, Code]:
        inner = outer.inner()
        inner.count(step := symbolic.index("step", steps), counter)
        inner.cover(at, step * lanes, lanes)
        return inner, source.let(f"{counter} * {lanes} + tl.arange(0, {lanes})", Code("", True))

    with source.block(f"for part in range({scope.index(steps)})"):
        inner, where = enter(scope, "part")
        inner = inner.where(source.let(f"{where} < {scope.index(total)}", where))
        inner.store(flag, source.let(f"({where} < {end}) & ({limit} > 0)", where))
    source.write("tl.debug_barrier()")
    source.write("best = tl.full([], 0, tl.int32)")
    source.write("kept = tl.full([], 0, tl.int64)")
    with source.block(f"while (best < {end}) & (kept < {limit})"):
        outer = scope.inner()
        outer.count(best := symbolic.index("best", total), "best")
        own = [outer.value(element(boxes, (*row, best, side))) for side in range(4)]
        source.write("kept += 1")
        source.write(f"following = {end}")
        with source.block(f"for step in range(best // {lanes}, tl.cdiv({end}, {lanes}))"):
            inner, where = enter(outer, "step")
            is_later = source.let(f"({where} > best) & ({where} < {end})", where)
            inner = inner.where(is_later)
            other = [inner.value(element(boxes, (*row, at, side))) for side in range(4)]
            clashes = f"device.overlaps({', '.join(map(str, (*own, *other, threshold)))})"
            alive = source.let(
                f"{inner.value(flag)} & {is_later} & ~{clashes} & (kept < {limit})", where
            )
            source.write(
                f"following = tl.minimum(following, tl.min(tl.where({alive}, {where}, {end})))"
            )
            inner.store(flag, alive)
        source.write("tl.debug_barrier()")
        source.write("best = following")
