"""Products with block-quantized weights, which stay as narrow in memory as they are given.

The depth falls in runs that share a scale. A thread first rounds the runs of its rows to bytes.
Then each run of a panel is an integer product, which is scaled and added to float32 totals. The
weights are the dot instruction's unsigned operand, so their zero point costs one number for each
run of a row, and nothing more to read. Where rows may not be rounded, the same loops run on floats.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends.cpu import arithmetic, dots, microkernel
from firesteel.backends.cpu.elements import Scope
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT8, INT16, INT32, UINT16
from firesteel.graph import Graph, Primitive, Rule, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.primitives import Gather
from firesteel.lang import CACHE_LINE, Number, Pointer, Registers, instructions, kernel, unroll
from firesteel.ops import indexing
from firesteel.ops.projections import SHORTEST_BLOCK, BlockMatMul
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# Sixteen products of a 4-bit code and a byte still fit in 16 bits: each lane's share of this run.
_RUN = 32
_LARGEST = 127
# A smaller peak would overflow its reciprocal.
_LEAST_PEAK = int(np.float32(1e-35).view(np.int32))
# A block of rows stays in the second-level cache, and its totals in the first.
_BLOCK_BYTES, _MOST_ROWS = 192 * 1024, 128
# So many rows that are left over take a whole tile, rather than one pass each.
_WORTH_A_TILE = 3
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class PackedBlockMatMul(Primitive):
    """`BlockMatMul` whose codes, scales and zeros have been through `pack`."""

    product: BlockMatMul
    columns: int
    tile: Shape

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(FLOAT32, (*inputs[0].shape[:-1], self.columns))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, *parts = inputs
        plain = (microkernel.unpack(p, self.columns, p.shape[-1] // self.tile.width) for p in parts)
        return self.product.evaluate(sizes, x, *(matrix.T for matrix in plain))

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.product.products(result, *inputs)

    def needs_dense(self, operand: int) -> bool:
        return operand > 0


def lower(product: BlockMatMul, inputs: Sequence[Value], target: Target) -> Value:
    x, *parts = inputs
    tile, layouts = _layouts(product, parts, target)
    packed = (_pack(*layout) for layout in layouts)
    return emit(PackedBlockMatMul(product, int(parts[0].shape[0]), tile), x, *packed)


def _layouts(
    product: BlockMatMul, parts: Sequence[Value], target: Target
) -> tuple[Shape, list[tuple[Value, int, int]]]:
    """The tile, and what `_pack` takes for the codes and for each table."""
    # Sums of two words in 16 bits would cost the rows most of a bit.
    exact = (dot for dot, _ in target.dots if dot.sums == INT32 and dot.short_words <= 1)
    dot = next(exact) if product.rounds else dots.FMA
    tile = microkernel.choose(target, parts[0].shape[0], dot, has_few_rows=True)
    return tile, [(part, tile.width, 1 if n else dot.group) for n, part in enumerate(parts)]


def _pack(part: Value, width: int, group: int) -> Value:
    """Bytes move whole. The rows of the other operand take the order that this leaves codes in."""
    return microkernel.pack(ops.transpose(part), width, group)


def tied_tables(graph: Graph, target: Target) -> Rule:
    """An embedding that is also a product's weights reads their panels, and is stored only once."""

    def identity(part: Value) -> Hashable:
        if part.data is None or part.node is not None:
            return part
        return part.recipe, part.type, part.data.ctypes.data, part.data.strides

    layouts = {
        identity(layout[0]): layout
        for node in graph.walk()
        if isinstance(node.primitive, BlockMatMul)
        for layout in _layouts(node.primitive, node.inputs[1:], target)[1]
        if layout[0].data is not None and layout[0].node is None
    }

    def rule(primitive: Primitive, *inputs: Value) -> Value | None:
        if not isinstance(primitive, Gather) or identity(inputs[0]) not in layouts:
            return None
        _, width, group = layout = layouts[identity(inputs[0])]
        (panel, column), (word, byte) = (
            (ops.apply("div", index, size), ops.apply("rem", index, size))
            for index, size in zip(inputs[1:], (width, group), strict=True)
        )
        return indexing.gather(_pack(*layout), panel, word, column * group + byte)

    return rule


def generate(spec: Kernel, target: Target) -> Dim:
    problem = _Problem(spec, target)
    problem.tasks()
    weights, tile = problem.columns * problem.depth, problem.tile
    reading = weights * problem.bits // (8 * target.memory_bytes)
    return problem.rows * (weights // int(2 * tile.lanes * tile.dot.speed)) + reading


class _Problem:
    def __init__(self, spec: Kernel, target: Target) -> None:
        primitive = spec.primitive
        assert isinstance(primitive, PackedBlockMatMul)
        self.spec, self.target, self.tile = spec, target, primitive.tile
        self.x, self.codes, *self.tables = (x for x in spec.operands if isinstance(x, Strided))
        self.bits, self.block = primitive.product.bits, primitive.product.block
        self.rows, self.columns = symbolic.product(self.x.shape[:-1]), primitive.columns
        self.depth, self.dot = int(self.x.shape[-1]), self.tile.dot
        self.run = _RUN if self.block % _RUN == 0 else SHORTEST_BLOCK
        self.runs, self.words = self.depth // self.run, self.run // self.dot.group
        self.fields = 8 // self.bits
        self.rounds = self.dot.sums == INT32
        self.has_short_sums = self.dot.short_words > 0 and self.bits < 8
        # A signed operand takes a byte's code less 128.
        self.bias = 128 if self.bits == 8 and self.dot.left == INT8 else 0
        self.zero = None if len(self.tables) > 1 else (1 << self.bits - 1) - self.bias

        fitting = _BLOCK_BYTES // (self.depth * self.dot.right.itemsize)
        self.block_tiles = max(min(fitting, _MOST_ROWS) // self.tile.rows, 4)
        most = symbolic.minimum(symbolic.ceil_div(self.rows, self.tile.rows), self.block_tiles)
        # For each run, and in it each row: its elements, and then its scale and its shift.
        self.elements = lang.scratch(self.dot.right, most * self.tile.rows * self.depth)
        self.factors = lang.scratch(FLOAT32, most * self.tile.rows * self.runs * 2)
        self.totals = lang.scratch(FLOAT32, most * self.tile.rows * self.tile.width)
        self.unpacked = lang.local(self.dot.left, self.run * self.tile.width)

    @kernel
    def tasks(self) -> None:
        """Each is a block of rows by one panel. A thread keeps its block from task to task."""
        tile, holds = self.tile, lang.memo()
        tiles = symbolic.ceil_div(self.rows, tile.rows)
        extents = (symbolic.ceil_div(tiles, self.block_tiles), self.codes.shape[0])
        task = symbolic.index("task", symbolic.product(extents))
        block, panel = symbolic.unflatten(task, extents)
        row, column = symbolic.index("row", self.rows), symbolic.index("column", self.columns)
        position = symbolic.unflatten(row, self.x.shape[:-1])
        epilogue = Epilogue(self.spec, (*position, column), column, tile.lanes)
        together = epilogue.rows_at_once(tile.width)

        for number in lang.parallel(symbolic.product(extents)):
            here = Scope(self.target).at({task: number})
            first, end = (
                lang.number(here.size((block + n) * tiles // extents[0] * tile.rows))
                for n in (0, 1)
            )
            count = lang.minimum(end, self.rows) - first
            height = lang.select(count % tile.rows >= _WORTH_A_TILE, end - first, count)
            if holds[0] != first + 1:
                holds[0] = first + 1
                for i in range(height):  # Rows that fill up the last tile repeat the last row.
                    at = here.at({row: first + lang.minimum(i, count - 1)})
                    self._take_row(at.pointer(self.x, (*position, 0)), i, height)
            codes, *tables = (here.pointer(x, (panel, 0, 0)) for x in (self.codes, *self.tables))
            self._panel(codes, tables, height)
            for i in range(0, count, together):
                some = [lang.minimum(i + n, count - 1) if n else i for n in unroll(together)]
                rows = [
                    (here.at({row: first + n}), (self.totals + n * tile.width).load) for n in some
                ]
                epilogue.finish(rows, here.size(panel * tile.width), tile.width)

    @kernel
    def _take_row(self, source: Pointer, i: Any, height: Number) -> None:
        group, fields = self.dot.group, self.fields
        order = [
            (word * group + byte) * fields + field
            for word in unroll(self.words // fields)
            for field in unroll(fields)
            for byte in unroll(group)
        ]
        for run in range(self.runs):
            x, place = source.load(run * self.run, self.run), run * height + i
            if self.rounds:
                x = self._round(x, self.factors + 2 * place)
            self.elements.store(place * self.run, lang.shuffle(x, x, order))

    def _round(self, x: Number, factors: Pointer) -> Number:
        """A run as whole numbers. Magnitudes are compared as integers, so that a NaN wins."""
        sizes = lang.bitcast(abs(x), INT32)
        if self.dot.short_words and not self.has_short_sums:
            # Two products are added in 16 bits. With codes up to 255, that holds a sum of 128.
            pairs = x + lang.shuffle(x, x, [n ^ 1 for n in range(self.run)])
            sizes = lang.maximum(sizes, lang.bitcast(abs(pairs), INT32))
        peak = lang.bitcast(lang.maximum(lang.across(lang.maximum, sizes), _LEAST_PEAK), FLOAT32)
        whole = instructions.cvtps2dq(self.target.features, x * (float(_LARGEST) / peak))
        total = lang.cast(lang.across(operator.add, whole), FLOAT32)
        factors[0] = peak * (1 / _LARGEST)
        factors[1] = total * -float(1 if self.zero is None else self.zero)
        return lang.cast(whole, self.dot.right)

    @kernel
    def _panel(self, codes: Pointer, tables: Sequence[Pointer], height: Number) -> None:
        tile = self.tile
        run_bytes, size = self.run * tile.width // self.fields, tile.lanes * self.dot.group
        tiled = height // tile.rows * tile.rows
        for i in range(height):
            self.totals.store(i * tile.width, lang.splat(0.0, tile.width))
        for run in range(self.runs):
            own = codes + run * run_bytes
            for line in unroll(0, run_bytes, CACHE_LINE):
                own.prefetch(_PREFETCH_BYTES + line)
            scales, *zeros = (
                self._parameters(table + run // (self.block // self.run) * tile.width, x.dtype)
                for table, x in zip(tables, self.tables, strict=True)
            )

            def packed(word: int, j: int) -> Number:
                return self._unpack(own, word, j, zeros)

            def unpacked(word: Any, j: int) -> Number:
                return self.unpacked.load((word * tile.vectors + j) * size, size)

            if tiled > 0:
                for word in unroll(self.words):
                    for j in unroll(tile.vectors):
                        self.unpacked.store((word * tile.vectors + j) * size, packed(word, j))
                for top in range(0, tiled, tile.rows):
                    self._tile(tile.rows, top, run * height + top, unpacked, scales, zeros)
            for top in range(tiled, height):
                self._tile(1, top, run * height + top, packed, scales, zeros)

    def _parameters(self, table: Pointer, dtype: np.dtype) -> Callable[[int], Number]:
        """A function from a vector's number to its columns' scales, or zeros."""
        lanes = self.tile.lanes
        table.prefetch(_PREFETCH_BYTES // self.run * self.fields)
        return lambda j: lang.cast(
            arithmetic.from_memory(table.load(j * lanes, lanes), dtype, self.target), FLOAT32
        )

    def _unpack(self, codes: Pointer, word: int, j: int, zeros: Sequence[Any]) -> Number:
        """One word of each column of a vector, as the dot instruction takes it."""
        size, (which, field) = self.tile.lanes * self.dot.group, divmod(word, self.fields)
        whole = codes.load((which * self.tile.vectors + j) * size, size)
        mask = (1 << self.bits) - 1
        if self.dot.left.itemsize > 1:
            whole = lang.cast(whole, self.dot.left if self.rounds else INT32)
            whole = whole >> field * self.bits & mask
        elif self.fields > 1:
            # x86 has no shift of bytes, and the mask removes what a wider one brings in.
            shifted = lang.reinterpret(whole, UINT16) >> field * self.bits
            whole = lang.reinterpret(shifted, whole.dtype) & mask
        if self.rounds:
            return lang.bitcast(whole ^ self.bias, self.dot.left)
        return lang.cast(whole, FLOAT32) - (zeros[0](j) if zeros else float(1 << self.bits - 1))

    @kernel
    def _tile(
        self,
        rows: int,
        top: Any,
        place: Number,
        weights: Callable[[Any, int], Number],
        scales: Callable[[int], Number],
        zeros: Sequence[Callable[[int], Number]],
    ) -> None:
        """Add one run's products to the totals of some rows. Every row gets the same sums in the
        same order, whether it is in a tile or alone."""
        tile, dot, features = self.tile, self.dot, self.target.features
        short = lang.splat(0, 2 * tile.lanes, INT16)
        nothing = short if self.has_short_sums else lang.splat(0, tile.lanes, dot.sums)
        sums, elements = Registers((rows, tile.vectors), nothing), self.elements + place * self.run

        def step(word: Any) -> None:
            columns = [weights(word, j) for j in unroll(tile.vectors)]
            for i in unroll(rows):
                words = (elements + i * self.run).of(INT32 if dot.group > 1 else dot.right)
                row = lang.reinterpret(lang.splat(words[word], tile.lanes), dot.right)
                for j, column in enumerate(columns):
                    if self.has_short_sums:
                        sums[i, j] += instructions.pmaddubsw(features, column, row)
                    else:
                        sums[i, j] = dot.add(features, sums[i, j], [(column, row)])

        # The first words stand outside the loop, where no sum need be set to zero and added to.
        # With several integer words in a trip, LLVM spills sums.
        trip = 1 if self.rounds else dot.unroll
        outside = self.words if rows == 1 else trip
        for word in unroll(outside):
            step(word)
        if rows > 1:
            for first in range(outside, self.words, trip):
                for n in unroll(trip):
                    step(first + n)

        factors, totals = self.factors + 2 * place, self.totals + top * tile.width
        steps = [scales(j) for j in unroll(tile.vectors)]
        for i in unroll(rows):
            scale, shift = factors[2 * i], factors[2 * i + 1]
            for j, factor in enumerate(steps):
                total, at = sums[i, j], i * tile.width + j * tile.lanes
                if self.has_short_sums:
                    total = instructions.pmaddwd(features, total, short + 1)
                if self.rounds:
                    total, factor = lang.cast(total, FLOAT32), factor * scale
                    if zeros:
                        total = lang.fma(zeros[0](j) - float(self.bias), shift, total)
                    else:
                        total += shift
                totals.store(at, lang.fma(total, factor, totals.load(at, tile.lanes)))
