"""Matrix products and convolutions: one kernel, as a convolution is a product whose left operand
is read through its windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.backends.cuda import arithmetic
from firesteel.backends.cuda.elements import Scope, element, epilogue, stride
from firesteel.backends.cuda.loop_kernel import power_of_two
from firesteel.backends.cuda.source import SCRATCH, Code, Matrix, Source
from firesteel.backends.cuda.targets import Settings
from firesteel.backends.cuda.tiles import Tile
from firesteel.dtypes import FLOAT32, INT8, INT32, DType
from firesteel.format.cuda import COUNTERS, VECTOR_BYTES
from firesteel.graph import Primitive, Value, core
from firesteel.graph.core import Type
from firesteel.graph.products import Conv, MatMul
from firesteel.graph.terms import Term
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

_LINE_BYTES = 128
# Up to this many sums for each thread, there are registers to read the epilogue's operands early.
# That of a product of bytes has more of them.
_FEW_SUMS, _FEW_BYTE_SUMS = 32, 16


def _sums(dtype: DType) -> DType:
    return INT32 if dtype == INT8 else dtypes.accumulator(dtype)


class _Tiled(Primitive):
    """A product of bytes has int32 results."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        ((dtype, shape),) = super().infer(*inputs)
        return [(INT32 if dtype == INT8 else dtype, shape)]

    def evaluate(self, sizes: core.Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return super().evaluate(sizes, *(x.astype(INT32) if x.dtype == INT8 else x for x in inputs))


@dataclass(frozen=True)
class TiledMatMul(_Tiled, MatMul):
    """`MatMul` that reads its second input along the given axis, or else wherever it is."""

    weights_axis: int | None = None

    def inner_axis(self, operand: int | None) -> int | None:
        return self.weights_axis if operand == 1 else -1


@dataclass(frozen=True)
class TiledConv(_Tiled, Conv):
    weights_axis: int = 1

    def inner_axis(self, operand: int | None) -> int | None:
        return self.weights_axis if operand == 1 else 1


def dot(a: object, b: object, sums: object, settings: Settings) -> str:
    return f'tl.dot({a}, {b}, {sums}, input_precision="{"tf32" if settings.tf32 else "ieee"}")'


@dataclass(frozen=True)
class Problem:
    """`batches` independent products. The functions take a batch and two more indices."""

    dtype: DType
    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    # Of a row and a depth: the element, and whether it is there. If not, it counts as zero.
    left: Callable[[Dim, Dim, Dim], tuple[Term, Dim]]
    right: Callable[[Dim, Dim, Dim], tuple[Term, Dim]]  # Of a column and a depth.
    position: Callable[[Dim, Dim, Dim], Sequence[Dim]]  # Of a row and a column.

    def matrix(self, side: int, box: tuple[int, int] = (0, 0)) -> Matrix | None:
        """An operand as the copy engine needs it, if it is a plain and aligned matrix."""
        count = (self.rows, self.columns)[side]
        line, k = symbolic.index("line", count), symbolic.index("k", self.depth)
        load, is_there = (self.left, self.right)[side](0, line, k)
        form = symbolic.affine(load.indices[0], [line, k])
        if not (form and self.batches == 1 and is_there == 1):
            return None
        offset, (step, along) = form
        lanes = VECTOR_BYTES // self.dtype.itemsize
        is_aligned = along == 1 and offset % lanes == 0 and step % lanes == 0
        if not (is_aligned and symbolic.never_negative(step - self.depth)):
            return None
        is_filled = symbolic.bounds(self.depth)[0] > 0
        return (
            Matrix(load.detail, self.dtype, offset, count, self.depth, step, box)
            if is_filled
            else None
        )


def problem(spec: Kernel) -> Problem:
    a, b = (x for x in spec.operands if isinstance(x, Strided))
    return _conv(spec.primitive, a, b) if isinstance(spec.primitive, Conv) else _matmul(a, b)


def _matmul(a: Strided, b: Strided) -> Problem:
    outer, inner = b.shape[:-2], a.shape[len(b.shape) - 2 : -1]

    def position(batch: Dim, row: Dim, last: Dim) -> Sequence[Dim]:
        return *symbolic.unflatten(batch, outer), *symbolic.unflatten(row, inner), last

    return Problem(
        a.dtype,
        *(symbolic.product(outer), symbolic.product(inner), b.shape[-1], a.shape[-1]),
        lambda batch, row, k: (element(a, position(batch, row, k)), 1),
        lambda batch, column, k: (element(b, (*symbolic.unflatten(batch, outer), k, column)), 1),
        position,
    )


def _conv(conv: Conv, x: Strided, w: Strided) -> Problem:
    pixels = (x.shape[0], *conv.places(x.shape))
    channels, filters = w.shape[1], w.shape[0] // conv.groups
    under = (*w.shape[2:], channels)

    def left(group: Dim, row: Dim, k: Dim) -> tuple[Term, Dim]:
        (sample, *places), (*taps, channel) = map(symbolic.unflatten, (row, k), (pixels, under))
        space: list[Dim] = []
        is_there: Dim = 1
        for window, place, tap, size in zip(conv.windows, places, taps, x.shape[2:], strict=True):
            space.append(at := window.source(place, tap))
            is_there *= symbolic.at_least(at, 0) if window.before != 0 else 1
            is_there *= symbolic.at_least(size - 1, at) if window.after != 0 else 1
        return element(x, (sample, group * channels + channel, *space)), is_there

    def right(group: Dim, column: Dim, k: Dim) -> tuple[Term, Dim]:
        *taps, channel = symbolic.unflatten(k, under)
        return element(w, (group * filters + column, channel, *taps)), 1

    def position(group: Dim, row: Dim, column: Dim) -> Sequence[Dim]:
        sample, *places = symbolic.unflatten(row, pixels)
        return sample, group * filters + column, *places

    sizes = conv.groups, symbolic.product(pixels), filters, symbolic.product(under)
    return Problem(x.dtype, *sizes, left, right, position)


def blocks(p: Problem, tile: Tile) -> list[Dim]:
    return [p.batches, *map(symbolic.ceil_div, (p.rows, p.columns), (tile.rows, tile.columns))]


def generate(spec: Kernel, source: Source, tile: Tile) -> None:
    p, scope = problem(spec), Scope(source)
    source.warps, source.stages = tile.warps, tile.stages
    if tile.splits > 1:
        source.requires = symbolic.at_least(COUNTERS, symbolic.product(blocks(p, tile)))
    if not tile.residents:
        return _Block(spec, p, tile, scope, scope.task([*blocks(p, tile), tile.splits])).compute()
    total = symbolic.product(blocks(p, tile))
    source.wait()
    everything = f"tl.program_id(0), {scope.index(total)}, tl.num_programs(0), flatten=True"
    with source.block(f"for task in tl.range({everything})"):
        _Block(spec, p, tile, scope, [*scope.task(blocks(p, tile), "task"), 0]).compute()
    source.tasks = symbolic.minimum(total, tile.residents * source.settings.target.processors)


class _Block:
    """One tile of the result. Its columns are in panels, whose widths are powers of 2."""

    def __init__(
        self, spec: Kernel, p: Problem, tile: Tile, scope: Scope, where: Sequence[Dim]
    ) -> None:
        self.spec, self.p, self.tile, self.scope, self.source = spec, p, tile, scope, scope.source
        self.batch, self.row_block, self.column_block, self.split = where
        self.steps = symbolic.ceil_div(p.depth, tile.depth * tile.splits)
        self.row, self.column = symbolic.index("row", p.rows), symbolic.index("column", p.columns)
        self.top, left = self.row_block * tile.rows, self.column_block * tile.columns
        widths = [1 << n for n in range(8, -1, -1) if tile.columns >> n & 1]
        self.panels = [(left + sum(widths[:n]), width) for n, width in enumerate(widths)]
        self.place, self.value = epilogue(spec, p.position(self.batch, self.row, self.column))

    def compute(self) -> None:
        source, tile = self.source, self.tile
        ends = [self._covering(first, width) for first, width in self.panels]
        if not tile.residents:
            self._prefetch()
            few = _FEW_BYTE_SUMS if self.p.dtype == INT8 else _FEW_SUMS
            has_room = tile.rows * tile.columns <= few * 32 * tile.warps
            ends[0].wait(*[self.value] * has_room)
        held = arithmetic.name(_sums(self.p.dtype))
        sums = [
            source.let(f"tl.zeros([{tile.rows}, {n}], {held})", Code("", True))
            for _, n in self.panels
        ]
        with source.block(f"for step in range({self.scope.index(self.steps)})"):
            self._accumulate(sums)
        if tile.splits > 1:
            return self._gather(sums[0], ends[0])
        for end, total in zip(ends, sums, strict=True):
            end.finish(self.place, self.value, total)

    def _covering(self, first: Dim, width: int) -> Scope:
        scope = self.scope.inner()
        scope.cover(self.row, self.top, self.tile.rows, 0, 2)
        scope.cover(self.column, first, width, 1, 2)
        return scope

    def _prefetch(self) -> None:
        """Weights come from device memory, and can be on their way while earlier launches end."""
        p, tile, scope = self.p, self.tile, self.scope.inner()
        k = symbolic.index("k", p.depth)
        is_along_depth = stride(p.right(0, self.column, k)[0], k) == 1
        if not (
            scope.source.settings.target.is_hopper and is_along_depth and isinstance(p.depth, int)
        ):
            return
        per_line, span = _LINE_BYTES // p.dtype.itemsize, self.steps * tile.depth
        lines = power_of_two(symbolic.ceil_div(span, per_line), 4096 // self.panels[0][1])
        with self.source.block(f"if {scope.index(self.row_block)} == 0"):
            across, along = (
                symbolic.index("across", self.panels[0][1]),
                symbolic.index("along", lines),
            )
            scope.cover(across, 0, self.panels[0][1], 0, 2)
            scope.cover(along, 0, lines, 1, 2)
            column = symbolic.minimum(self.panels[0][0] + across, p.columns - 1)
            depth = symbolic.minimum(self.split * span + along * per_line, p.depth - 1)
            load, _ = p.right(self.batch, column, depth)
            self.source.write(
                f"device.prefetch({scope.buffer(load.detail, p.dtype)} + {scope.offset(load)})"
            )

    def _accumulate(self, sums: Sequence[Code]) -> None:
        scope, tile, source = self.scope.inner(), self.tile, self.source
        scope.count(step := symbolic.index("step", self.steps), "step")
        # One index, so that a tap that is the same for the whole step is provably a scalar.
        slab = symbolic.index("slab", self.steps * tile.splits)
        scope.count(slab, scope.index(self.split * self.steps + step).text)
        a = self._operand(scope, 0, self.top, tile.rows, slab)
        for total, (first, width) in zip(sums, self.panels, strict=True):
            b = self._operand(scope, 1, first, width, slab)
            if dtypes.accumulator(self.p.dtype) == FLOAT32:
                source.write(f"{total} = {dot(a, b, total, source.settings)}")
            elif self.p.dtype == INT8:
                source.write(f"{total} = tl.dot({a}, {b}, {total}, out_dtype=tl.int32)")
            else:
                source.write(
                    f"{total} += tl.reduce({a}[:, :, None] * {b}[None, :, :], 1, device.add)"
                )

    def _operand(self, outer: Scope, side: int, first: Dim, lanes: int, slab: Dim) -> Code:
        """A block of the left operand by row and depth, or of the right one by depth and column."""
        p, depth, scope = self.p, self.tile.depth, outer.inner()
        if self.tile.uses_maps and (matrix := p.matrix(side, (lanes, depth))):
            corner = ", ".join(
                f"tl.cast({scope.index(at)}, tl.int32)" for at in (first, slab * depth)
            )
            return self.source.let(f"{self.source.matrix(matrix)}.load([{corner}]){'.T' * side}")
        line = (self.row, self.column)[side]
        scope.cover(line, first, lanes, side, 2)
        scope.cover(within := symbolic.index("within", depth), 0, depth, 1 - side, 2)
        k = slab * depth + within
        load, is_there = (p.left, p.right)[side](self.batch, line, k)
        is_whole = p.depth % (depth * self.tile.splits) == 0
        bits = scope.where(is_there * (1 if is_whole else symbolic.at_least(p.depth - 1, k))).read(
            load
        )
        shape = [depth, lanes] if side else [lanes, depth]
        return self.source.let(f"tl.broadcast_to({bits}, {shape})")

    def _gather(self, sums: Code, end: Scope) -> None:
        """The last block of a tile to finish adds up all their sums, always in the same order."""
        source, tile, counts = self.source, self.tile, blocks(self.p, self.tile)
        size = tile.rows * tile.columns
        source.scratch_bytes = math.prod([*counts, tile.splits * size * 4])
        number = symbolic.flatten((self.batch, self.row_block, self.column_block), counts)
        scratch = source.parameter(SCRATCH, "*i32")
        counter = source.let(f"{scratch} + {end.index(number)}")
        lanes = (
            f"tl.arange(0, {tile.rows})[:, None] * {tile.columns} + tl.arange(0, {tile.columns})"
        )
        first = f"{scratch} + {end.index(COUNTERS + number * tile.splits * size)}"
        held = arithmetic.name(_sums(self.p.dtype))
        parts = source.let(f"({first}).to(tl.pointer_type({held})) + ({lanes})")
        source.write(f"tl.store({parts} + {end.index(self.split * size)}, {sums})")
        source.write("tl.debug_barrier()")
        with source.block(f"if tl.atomic_add({counter}, 1) == {tile.splits - 1}"):
            source.write(f"tl.store({counter}, 0)")
            each = (
                f'tl.load({parts} + {n * size}, cache_modifier=".cg")' for n in range(tile.splits)
            )
            end.finish(self.place, self.value, source.let(" + ".join(each), sums))
