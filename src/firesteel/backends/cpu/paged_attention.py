"""Attention over a paged cache, which is read where it lies: a page is already a panel.

The query heads that share a key head are rows of one product. So a single token reads the cache
once for its whole group, and a prompt never looks at the pages after a block of its queries.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import lang, symbolic
from firesteel.backends.cpu import attention, dots, microkernel
from firesteel.backends.cpu.elements import Scope, buffer
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32
from firesteel.graph import Primitive, Value, emit, terms
from firesteel.graph.core import Sizes, Type
from firesteel.graph.terms import Term
from firesteel.lang import CACHE_LINE, Number, Pointer, Registers, kernel
from firesteel.ops.paging import PagedAttention
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim


@dataclass(frozen=True)
class CachedAttention(Primitive):
    """`PagedAttention`, with an epilogue."""

    attention: PagedAttention

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.attention.infer(*inputs)

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self.attention.evaluate(sizes, *inputs)

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.attention.products(result, *inputs)

    def inlines(self, operand: int) -> bool:
        return self.attention.inlines(operand)

    def rarely_reads(self, operand: int) -> bool:
        return operand in (1, 2)  # How much of the cache it reads comes from data.


def lower(attention: PagedAttention, inputs: Sequence[Value]) -> Value:
    return emit(CachedAttention(attention), *inputs)


def generate(spec: Kernel, target: Target) -> Dim:
    problem = _Problem(spec, target)
    problem.tasks()
    pairs = symbolic.product(problem.q.shape[:-1]) * problem.room
    return pairs * (problem.size + problem.features + 32) // (2 * problem.key_tile.lanes)


def _tile(target: Target, panel: Strided) -> Shape:
    """The best tile that a page's columns are a whole number of."""
    columns = int(panel.shape[-1])
    lanes = math.gcd(target.lanes(FLOAT32), columns)
    tiles = target.tiles_for(dots.FMA, has_few_rows=True)
    tile = next(tile for tile in tiles if columns % (tile.vectors * lanes) == 0)
    dot = dots.FMA if panel.dtype == FLOAT32 else dots.widening(panel.dtype)
    return Shape(tile.rows, tile.vectors, lanes, dot)


class _Problem:
    def __init__(self, spec: Kernel, target: Target) -> None:
        assert isinstance(spec.primitive, CachedAttention)
        self.spec, self.target, self.attention = spec, target, spec.primitive.attention
        strided = (x for x in spec.operands if isinstance(x, Strided))
        self.q, self.keys, self.values, self.table, self.lengths = strided
        self.biases = [x for x in spec.operands if isinstance(x, Term)]
        self.shared, self.size, self.page = map(int, self.keys.shape[1:])
        self.group, self.features = int(self.q.shape[1]) // self.shared, int(self.values.shape[3])
        self.key_tile, self.value_tile = _tile(target, self.keys), _tile(target, self.values)
        self.lanes, self.room = target.lanes(FLOAT32), self.table.shape[1] * self.page
        self.block_rows = attention.queries_at_once(self.key_tile, self.value_tile)

        line = CACHE_LINE // FLOAT32.itemsize  # One more, so that rows fall in different sets.
        self.stride = (symbolic.ceil_div(self.room, line) + 1) * line
        self.scores = lang.scratch(FLOAT32, self.block_rows * self.stride)
        self.queries = lang.scratch(FLOAT32, self.block_rows * self.size)
        self.scales = lang.local(FLOAT32, self.block_rows)
        self.sums = lang.local(FLOAT32, self.value_tile.rows * self.value_tile.width)

    def _score(self, position: Sequence[Dim]) -> Term:
        scale = self.size**-0.5 if self.attention.scale is None else self.attention.scale
        factors = terms.argument(0, FLOAT32), terms.constant(scale, FLOAT32)
        score = terms.apply("mul", FLOAT32, *factors)
        axes = symbolic.axes((*self.q.shape[:-1], self.room), "s")
        for bias in terms.substitute(self.biases, dict(zip(axes, position, strict=True))):
            score = terms.apply("add", FLOAT32, score, bias)
        return score

    @kernel
    def tasks(self) -> None:
        """Each is a block of the rows of one key head: its group's queries, token by token."""
        batch, _, tokens, _ = self.q.shape
        rows, value_tile = tokens * self.group, self.value_tile
        extents = (batch, self.shared, symbolic.ceil_div(rows, self.block_rows))
        task = symbolic.index("task", symbolic.product(extents))
        sample, head, block = symbolic.unflatten(task, extents)
        row, column = symbolic.index("row", rows), symbolic.index("column", self.features)
        position = (sample, head * self.group + row % self.group, row // self.group)
        key = symbolic.index("key", symbolic.symbol("visible keys"))
        score = self._score((*position, key))
        epilogue = Epilogue(self.spec, (*position, column), column, value_tile.lanes)

        for number in lang.parallel(symbolic.product(extents)):
            here = Scope(self.target).at({task: number})
            first = here.size(block * self.block_rows)
            count = lang.minimum(lang.number(rows - first), self.block_rows)
            length = here.pointer(self.lengths, [sample])[0]
            table = here.pointer(self.table, (sample, 0))

            def visible(i: Any) -> Number:
                is_causal = self.attention.is_causal
                return length - tokens + 1 + (first + i) // self.group if is_causal else length

            def page(x: Strided, n: Any) -> Pointer:
                start = table[n] * x.strides[0] + here.size(x.locate((0, head, 0, 0)))
                return buffer(x.slot, x.dtype) + start

            seen = visible(count - 1)
            pages = (seen + (self.page - 1)) // self.page
            for i in range(count):
                query = here.at({row: first + i}).pointer(self.q, (*position, 0))
                self.queries.store(i * self.size, query.load(0, self.size))
            for n in range(pages):
                if count <= self.group:  # A lone token is bound by memory.
                    _prefetch(page(self.keys, lang.minimum(n + 1, pages - 1)), self.keys)
                    _prefetch(page(self.values, n), self.values)
                self._rate(page(self.keys, n), self.scores + n * self.page, count)
            for i in range(count):
                weights, own = self.scores + i * self.stride, visible(i)
                self.scales[i] = attention.softmax(
                    here.at({row: first + i}), key, own, score, weights, bool(self.biases)
                )
                for at in range(own + self.lanes - 1 & -self.lanes, seen, self.lanes):
                    weights.store(at, lang.splat(0.0, self.lanes))
            for start in range(0, self.features, value_tile.width):
                for top in range(0, count, value_tile.rows):
                    self._weigh(lambda n: page(self.values, n) + start, top, count - top, seen)
                    for i in range(lang.minimum(count - top, value_tile.rows)):
                        sums = self.sums + i * value_tile.width
                        read = attention.scaled(sums, self.scales[top + i])
                        at_row = here.at({row: first + top + i})
                        epilogue.finish([(at_row, read)], start, value_tile.width)

    def _heights(self, tile: Shape) -> list[int]:
        return sorted({self.group % tile.rows or tile.rows, tile.rows})

    @kernel
    def _rate(self, keys: Pointer, scores: Pointer, count: Number) -> None:
        """The products of the block's queries with one page of keys."""
        tile, stride = self.key_tile, self.keys.strides[-2]
        heights = self._heights(tile)
        for start in range(0, self.page, tile.width):
            for top in range(0, count, tile.rows):

                def accumulate(sums: Registers) -> None:
                    first = self.queries + top * self.size
                    rows = microkernel.strided_rows(heights, sums, first, self.size, count - top)
                    panels = [keys + start]
                    microkernel.add_products(
                        self.target, tile, sums, rows, panels, stride, self.size
                    )

                result = scores + (top * self.stride + start)
                microkernel.multiply(tile, heights, count - top, accumulate, result, self.stride)

    def _weigh(self, page: Any, top: Any, count: Number, seen: Number) -> None:
        """The products of a tile's weights with some columns of the values, over all the pages."""
        tile, stride = self.value_tile, self.values.strides[-2]
        heights = self._heights(tile)

        @kernel
        def accumulate(sums: Registers) -> None:
            first = self.scores + top * self.stride
            rows = microkernel.strided_rows(heights, sums, first, self.stride, count)
            for key in range(0, seen, self.page):
                own, panels = [row + key for row in rows], [page(key // self.page)]
                depth = lang.minimum(seen - key, self.page)
                microkernel.add_products(self.target, tile, sums, own, panels, stride, depth)

        microkernel.multiply(tile, heights, count, accumulate, self.sums, tile.width)


@kernel
def _prefetch(page: Pointer, x: Strided) -> None:
    for offset in range(0, x.shape[-2] * x.strides[-2], CACHE_LINE // x.dtype.itemsize):
        page.prefetch(offset, 2)
