"""The kernel with no primitive: maps, gathers, reductions and scatters.

A block covers up to three axes: the innermost row, the other rows as one, and the columns as one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from firesteel import symbolic
from firesteel.backends.cuda import arithmetic
from firesteel.backends.cuda.elements import Scope, stride
from firesteel.backends.cuda.source import Code, Source
from firesteel.graph import functions, terms
from firesteel.graph.terms import Term
from firesteel.schedule.plan import Kernel, extent, volume
from firesteel.symbolic import Dim

_BLOCK = 1024
# A row up to this long stays in registers, and is read once for all its reductions.
_RESIDENT = 8192
# A lane takes a window alone if it is this short, or among few rows half as long.
_UNROLLED, _MANY_ROWS = 64, 32768
# With a lane for each thread, Triton would pass each tap's weights through shared memory.
_WINDOW_LANES = 64
_PER_WARP = 256
_SCATTER_LANES, _FEW_TURNS = 64, 4


def power_of_two(size: Dim, most: int) -> int:
    """The least that covers a size, or `most`."""
    return min(1 << (max(symbolic.bounds(size)[1], 1) - 1).bit_length(), most)


def _lanes(size: Dim, most: int) -> int:
    """The widest block that leaves few of its lanes idle."""
    lanes = power_of_two(size, most)
    if not isinstance(size, int):
        return min(lanes, power_of_two(symbolic.hint(size) * 4, most))
    while lanes > 16 and -size % lanes > size // 4:
        lanes //= 2
    return lanes


def _joined(name: str, loops: Sequence[Dim], roots: Sequence[Term]) -> tuple[Dim, list[Term]]:
    """One index for several loops, and the terms over it."""
    joined = symbolic.index(name, volume(loops))
    position = symbolic.unflatten(joined, [extent(loop) for loop in loops])
    return joined, terms.substitute(roots, dict(zip(loops, position, strict=True)))


@dataclass(frozen=True)
class _Tile:
    outer: int
    columns: int
    inner: int

    @property
    def shape(self) -> list[int]:
        return [n for n in (self.outer, self.columns, self.inner) if n > 1]

    @property
    def column_axis(self) -> int:
        return int(self.outer > 1)


def _choose(spec: Kernel) -> tuple[list[Dim], list[Dim], _Tile]:
    """The outer rows, the inner row if it gets an axis, and the lanes along each axis."""
    loads = [term for term in terms.walk([spec.value]) if term.kind == "load"]
    *outer, inner = spec.rows or (0,)
    length = volume(spec.columns)
    if not spec.columns:
        # A transpose reads along one axis of its block and writes along the other.
        across = [x for x in loads if stride(x, inner) not in (0, 1)]
        along = [row for row in outer if any(stride(x, row) == 1 for x in across)]
        outer.sort(key=lambda row: row in along[:1])
        lanes = _lanes(extent(inner), 32 if along else _BLOCK)
        return outer, [inner], _Tile(power_of_two(volume(outer), _BLOCK // lanes), 1, lanes)
    is_many = symbolic.hint(volume(spec.rows)) >= _MANY_ROWS
    is_window = isinstance(length, int) and length <= (_UNROLLED if is_many else _UNROLLED // 2)
    along_rows = sum(stride(x, inner) == 1 and stride(x, spec.columns[-1]) != 0 for x in loads)
    along_columns = sum(stride(x, spec.columns[-1]) == 1 and stride(x, inner) != 0 for x in loads)
    if along_rows > along_columns:
        columns = 1 if is_window else power_of_two(length, 64)
        lanes = _lanes(extent(inner), _WINDOW_LANES if is_window else 32)
        count = power_of_two(volume(outer), max(_BLOCK // (lanes * columns), 1))
        return outer, [inner], _Tile(count, columns, lanes)
    is_resident = symbolic.bounds(length)[1] <= _RESIDENT and isinstance(length, int)
    columns = power_of_two(length, _RESIDENT if is_resident else 2048)
    columns = columns if is_resident else min(columns, _lanes(length, 2048))
    return (
        list(spec.rows),
        [],
        _Tile(power_of_two(volume(spec.rows), max(512 // columns, 1)), columns, 1),
    )


def generate(spec: Kernel, source: Source) -> None:
    if spec.is_ordered:
        return _scatter(spec, source)
    outer_rows, inner_rows, tile = _choose(spec)
    outer, roots = _joined("outer", outer_rows, [spec.place, spec.value])
    inner, roots = _joined("inner", inner_rows, roots)
    column, (place, value) = _joined("column", spec.columns, roots)
    source.warps = min(max(math.prod(tile.shape) // _PER_WARP, 1), 16)
    scope, rank = Scope(source), len(tile.shape)
    scope.relax(place.dtype, value)
    counts = map(symbolic.ceil_div, (extent(outer), extent(inner)), (tile.outer, tile.inner))
    blocks = scope.task(list(counts))
    scope.cover(outer, blocks[0] * tile.outer, tile.outer, 0, rank)
    scope.cover(inner, blocks[1] * tile.inner, tile.inner, rank - 1, rank)
    sweeper = _Sweeper(scope, column, tile)
    scope.wait(*[value] * (sweeper.steps == 1))
    for term in terms.walk([place, value]):
        if term.kind == "reduced":
            scope.known[term] = sweeper.reduce(term)
    if column in place.symbols:
        sweeper.store(place, value)
    else:
        scope.store(place, scope.value(value))


class _Sweeper:
    """Runs over the columns: at once if the block covers them, and else in a loop each time."""

    def __init__(self, scope: Scope, column: Dim, tile: _Tile) -> None:
        self.scope, self.source, self.column, self.tile = scope, scope.source, column, tile
        self.steps = symbolic.ceil_div(extent(column), tile.columns)
        self.mask = self._cover(scope, 0) if self.steps == 1 else None

    def _cover(self, scope: Scope, step: Dim) -> Code | None:
        tile = self.tile
        return scope.cover(
            self.column, step * tile.columns, tile.columns, tile.column_axis, len(tile.shape)
        )

    def _loop(self) -> tuple[str, str]:
        is_short = (
            isinstance(self.steps, int) and 0 < self.steps <= _UNROLLED and self.tile.columns == 1
        )
        counter, kind = self.source.fresh("step"), "tl.static_range" if is_short else "range"
        return counter, f"for {counter} in {kind}({self.scope.index(self.steps)})"

    def _enter(self, counter: str) -> tuple[Scope, Code | None]:
        inner, step = self.scope.inner(), symbolic.index("step", self.steps)
        inner.count(step, counter)
        return inner, self._cover(inner, step)

    def store(self, place: Term, value: Term) -> None:
        if self.steps == 1:
            return self.scope.store(place, self.scope.value(value))
        counter, header = self._loop()
        with self.source.block(header):
            inner, _ = self._enter(counter)
            inner.store(place, inner.value(value))

    def reduce(self, term: Term) -> Code:
        source, function, held = self.source, term.detail, arithmetic.in_register(term.dtype)
        nothing = self.scope.value(terms.constant(functions.identity(function, held), held))
        shape = self.tile.shape

        def elements(scope: Scope, mask: Code | None) -> tuple[str, frozenset[str]]:
            x = scope.value(term.operands[0])
            if mask is None:
                return x.text, x.masks
            return f"tl.where({mask}, {x}, {nothing})", x.masks - mask.masks

        if self.steps == 1:
            total, masks = elements(self.scope, self.mask)
            total = f"tl.broadcast_to({total}, {shape})" if shape else total
        else:
            total = source.let(
                f"tl.broadcast_to({nothing}, {shape})" if shape else nothing.text
            ).text
            counter, header = self._loop()
            with source.block(header):
                more, masks = elements(*self._enter(counter))
                source.write(f"{total} = {arithmetic.compute(function, held, [total, more])}")
        if self.tile.columns > 1:
            total = (
                f"tl.reduce({total}, {self.tile.column_axis}, device.{function}, keep_dims=True)"
            )
        rounded = arithmetic.apply("cast", term.dtype, held, [total])
        return source.let(rounded, Code(total, bool(shape), masks))


def _independent(spec: Kernel) -> list[Dim]:
    """The loops along which two stores never meet, as each gives the place an axis of its own."""
    form = symbolic.affine(spec.place.indices[0], spec.rows)
    steps = (
        [(step, loop) for step, loop in zip(form[1], spec.rows, strict=True) if step != 0]
        if form
        else []
    )
    reach: Dim = 1
    for step, loop in sorted(steps, key=lambda pair: symbolic.hint(pair[0])):
        if not symbolic.never_negative(step - reach):
            return []
        reach = step * extent(loop)
    return [loop for _, loop in steps]


def _scatter(spec: Kernel, source: Source) -> None:
    """Independent loops are spread over the GPU, and each block takes the rest in order."""
    free = _independent(spec)
    apart, roots = _joined("apart", free, [spec.place, spec.value])
    turn, (place, value) = _joined("turn", [row for row in spec.rows if row not in free], roots)
    # Each turn of a block waits for memory. So lanes take turns together, unless few are to come.
    is_brief = symbolic.bounds(extent(turn))[1] <= _FEW_TURNS
    is_wide = symbolic.hint(extent(apart)) >= (_SCATTER_LANES if is_brief else _MANY_ROWS)
    lanes = _lanes(extent(apart), 128) if is_wide else 1
    turns = 1 if is_wide else power_of_two(extent(turn), _SCATTER_LANES)
    scope = Scope(source)
    (block,) = scope.task([symbolic.ceil_div(extent(apart), lanes)])
    scope.cover(apart, block * lanes, lanes)
    source.wait()
    # A GPU goes on after a failed check, and an output may be an input that is updated in place.
    sound = scope.is_sound() if source.settings.writes_output else 1
    steps = symbolic.ceil_div(extent(turn), turns)
    with source.block(f"for step in range({scope.index(steps)})"):
        scope.count(step := symbolic.index("step", steps), "step")
        used = scope.cover(turn, step * turns, turns)
        if turns == 1:
            scope.store(place, scope.value(value), sound)
            return source.write("tl.debug_barrier()")
        # Lanes that share a place take turns. Each one's is the number of earlier ones that do.
        offsets = source.let(
            f"tl.broadcast_to(tl.cast({scope.offset(place)}, tl.int64), [{turns}])"
        )
        lane = source.let(f"tl.arange(0, {turns})")
        meets = f"({offsets}[:, None] == {offsets}[None, :]) & ({lane}[None, :] < {lane}[:, None])"
        earlier = source.let(f"tl.sum(({meets}).to(tl.int32), 1)")
        earlier = source.let(f"tl.where({used}, {earlier}, -1)") if used else earlier
        with source.block(f"for wave in range(tl.max({earlier}) + 1)"):
            inner = scope.where(source.let(f"{earlier} == wave", Code("", True)))
            update = inner.value(value)
            inner.store(place, source.let(f"tl.broadcast_to({update}, [{turns}])", update), sound)
            source.write("tl.debug_barrier()")
