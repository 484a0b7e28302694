"""Attention. A task keeps the scores of a few queries in cache, from their product with the keys,
through the softmax, to their product with the values. The score matrix is never stored."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends.cpu import heads, microkernel
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.microkernel import Shape
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32
from firesteel.graph import Primitive, Value, emit, terms
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Attention
from firesteel.graph.terms import Term
from firesteel.lang import Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided, extent
from firesteel.symbolic import Dim

# Enough to reuse a panel of keys, and few enough for their scores to stay in cache.
_QUERIES = 24
# An exponential is a long chain, so several vectors go through it together.
_CHAINS = 4
# Rows are a run-time distance apart here. With more, LLVM runs out of pointers and spills vectors.
_MOST_ROWS = 6
# Past so many elements of a row, the processor prefetches the rest by itself.
_PREFETCHED = 128


@dataclass(frozen=True)
class PackedAttention(Primitive):
    """`Attention` whose keys and values are in place, or have been through `microkernel.pack`."""

    attention: Attention
    features: Dim
    key_tile: Shape
    value_tile: Shape
    # In place, each is `[..., keys, features]`, for `heads.Panels` to read.
    keys_in_place: bool = False
    values_in_place: bool = False

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].dtype, (*inputs[0].shape[:-1], self.features))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        q, k, v, *extras = inputs
        keys = k.swapaxes(-1, -2) if self.keys_in_place else microkernel.unpack(k, v.shape[-2])
        features = symbolic.evaluate(self.features, sizes)
        values = v if self.values_in_place else microkernel.unpack(v, features)
        return self.attention.evaluate(sizes, q, keys, values, *extras)

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.attention.products(result, *inputs)

    def needs_dense(self, operand: int) -> bool:
        return operand in (1, 2) and not (self.keys_in_place, self.values_in_place)[operand - 1]

    def inlines(self, operand: int) -> bool:
        return self.attention.inlines(operand)


def lower(attention: Attention, inputs: Sequence[Value], target: Target) -> Value:
    def attend(q: Value, k: Value, v: Value, *extras: Value) -> Value:
        tiles = _tile_for(target, k.shape[-1]), _tile_for(target, v.shape[-1])
        by_key, fills_panels = ops.move_axis(k, -1, -2), v.shape[-1] % tiles[1].width == 0
        in_place = heads.reads_in_place(by_key), heads.reads_in_place(v) and fills_panels
        keys = by_key if in_place[0] else microkernel.pack(k, tiles[0].width)
        values = v if in_place[1] else microkernel.pack(v, tiles[1].width)
        packed = PackedAttention(attention, v.shape[-1], *tiles, *in_place)
        return emit(packed, q, keys, values, *extras)

    q, k, *rest = inputs
    return heads.by_key_head(attend, [*heads.with_scale_on_queries(q, k), *rest])


def _tile_for(target: Target, columns: Dim) -> Shape:
    tile = microkernel.choose(target, columns, has_few_rows=True)
    return replace(tile, rows=min(tile.rows, max(_MOST_ROWS, tile.panels_for_one_row)))


def generate(spec: Kernel, target: Target) -> Dim:
    q, _, v = (x for x in spec.operands if isinstance(x, Strided))
    primitive = spec.primitive
    assert isinstance(primitive, PackedAttention)
    _tasks(spec, primitive, Scope(target))
    pairs = symbolic.product(q.shape[:-1]) * v.shape[-2]
    return pairs * (q.shape[-1] + primitive.features + 32) // (2 * primitive.key_tile.lanes)


def queries_at_once(key_tile: Shape, value_tile: Shape) -> int:
    whole_tiles = math.lcm(key_tile.rows, value_tile.rows)
    return max(_QUERIES // whole_tiles, 1) * whole_tiles


def _score(
    spec: Kernel, primitive: PackedAttention, shape: Sequence[Dim], position: Sequence[Dim]
) -> Term:
    """The score at a position, in terms of argument 0 alone."""
    changes = dict(zip(symbolic.axes(shape, "s"), position, strict=True))
    extras = terms.substitute([x for x in spec.operands if isinstance(x, Term)], changes)

    def fill_in(term: Term) -> Term:
        return extras[term.detail - 1] if term.kind == "argument" and term.detail else term

    return terms.transform([primitive.attention.score], fill_in)[0]


@kernel
def _tasks(spec: Kernel, primitive: PackedAttention, scope: Scope) -> None:
    q, k, v = (x for x in spec.operands if isinstance(x, Strided))
    *lead, queries, depth = q.shape
    keys, key_tile, value_tile = v.shape[-2], primitive.key_tile, primitive.value_tile
    block_rows = queries_at_once(key_tile, value_tile)
    extents = (*lead, symbolic.ceil_div(queries, block_rows))
    task = symbolic.index("task", symbolic.product(extents))
    *head, block = symbolic.unflatten(task, extents)
    query, key, column = map(
        symbolic.index, ("query", "key", "column"), (queries, keys, primitive.features)
    )
    score = _score(spec, primitive, (*lead, queries, keys), (*head, query, key))
    epilogue = Epilogue(spec, (*head, query, column), column, value_tile.lanes)
    panel_count = symbolic.ceil_div(keys, key_tile.width)
    line = lang.CACHE_LINE // FLOAT32.itemsize
    stride = panel_count * key_tile.width + line  # Rows fall in different sets.
    key_panels = primitive.keys_in_place and heads.Panels(k, key_tile, extents[-1])
    value_panels = primitive.values_in_place and heads.Panels(v, value_tile, extents[-1])
    last_head = lang.memo()
    scores = lang.scratch(FLOAT32, block_rows * stride)
    scales, sums = (
        lang.local(FLOAT32, block_rows),
        lang.local(FLOAT32, value_tile.rows * value_tile.width),
    )

    for number in parallel(symbolic.product(extents)):
        here = scope.at({task: number})
        first = here.size(block * block_rows)
        count = lang.minimum(lang.number(queries - first), block_rows)
        own_queries = here.pointer(q, (*head, block * block_rows, 0))
        own_keys, own_values = (
            here.pointer(x, (*head, *[0] * (len(x.shape) - len(head)))) for x in (k, v)
        )
        this_head = here.size(task // extents[-1] + 1)
        is_new = last_head[0] != this_head
        last_head[0] = this_head
        for panel in range(panel_count):
            right = (
                key_panels.of_keys(own_keys, panel, is_new)
                if key_panels
                else own_keys + panel * k.strides[-3]
            )
            for top in range(0, count, key_tile.rows):
                left = (own_queries + top * q.strides[-2], q.strides[-2], count - top)
                result = (scores + (top * stride + panel * key_tile.width), stride)
                _tile(scope.target, key_tile, queries, *left, right, key_tile.width, depth, *result)
        for i in range(count):
            inner, zeroes_nan = here.at({query: first + i}), primitive.attention.zeroes_nan
            # The exponentials hide the wait for this row's result, and for the next block's query.
            epilogue.prefetch(inner, query, 0, min(symbolic.hint(primitive.features), _PREFETCHED))
            for offset in unroll(0, min(symbolic.hint(depth), _PREFETCHED), line):
                own_queries.prefetch((block_rows + i) * q.strides[-2] + offset)
            scales[i] = softmax(inner, key, keys, score, scores + i * stride, zeroes_nan)
        for panel in range(symbolic.ceil_div(primitive.features, value_tile.width)):

            def weigh(right: Pointer, step: Dim) -> None:
                for top in range(0, count, value_tile.rows):
                    left = (scores + top * stride, stride, count - top)
                    result = (sums, value_tile.width)
                    _tile(scope.target, value_tile, queries, *left, right, step, keys, *result)
                    for i in range(lang.minimum(count - top, value_tile.rows)):
                        read = scaled(sums + i * value_tile.width, scales[top + i])
                        row = here.at({query: first + top + i})
                        epilogue.finish([(row, read)], panel * value_tile.width, value_tile.width)

            if value_panels:
                value_panels.of_values(own_values, panel, is_new, weigh)
            else:
                weigh(own_values + panel * v.strides[-3], v.strides[-2])


def scaled(row: Pointer, scale: lang.Number) -> Callable[[Any, int], lang.Number]:
    return lambda offset, lanes: row.load(offset, lanes) * scale


def _tile(
    target: Target,
    tile: Shape,
    total: Dim,
    left: Pointer,
    left_stride: Dim,
    count: Any,
    panel: Pointer,
    panel_stride: Dim,
    depth: Dim,
    result: Pointer,
    stride: Dim,
) -> None:
    def accumulate(sums: Registers) -> None:
        rows = microkernel.strided_rows(tile.heights(total), sums, left, left_stride, count)
        microkernel.add_products(target, tile, sums, rows, [panel], panel_stride, depth)

    microkernel.multiply(tile, tile.heights(total), count, accumulate, result, stride)


@kernel
def softmax(
    scope: Scope, key: Dim, count: Any, score: Term, row: Pointer, zeroes_nan: bool
) -> lang.Number:
    """Turn a row of products into weights, and return what they must be scaled by to sum to 1.
    `count` is the extent of `key`, or else comes from data."""
    lanes, keys = scope.target.lanes(FLOAT32), extent(key)
    widths, padded = (_CHAINS * lanes, lanes), (count + (lanes - 1)) // lanes * lanes
    top, totals = (lang.Variable(lang.splat(first, lanes)) for first in (-math.inf, 0.0))

    def rate(inner: Scope, first: Any) -> None:
        inner.values[terms.argument(0, FLOAT32)] = row.load(first, inner.lanes)
        scores = lang.splat(inner.value(score), max(inner.lanes, lanes))
        mask = lang.first_lanes(1, lanes) if keys == 1 else inner.mask
        scores = scores if mask is None else lang.select(mask, scores, -math.inf)
        row.store(first, scores)
        top.set(lang.maximum(top.get(), lang.across(lang.maximum, scores, lanes)))

    def weigh(inner: Scope, first: Any) -> None:
        weights = lang.math.exp_nonpositive(row.load(first, inner.lanes) - highest)
        row.store(first, weights)
        totals.set(totals.get() + lang.across(operator.add, weights, lanes))

    sweep(scope, key, 0, count, widths, rate, pads_tail=True)
    highest = lang.across(lang.maximum, top.get())
    whole = symbolic.index("padded", symbolic.ceil_div(keys, lanes) * lanes)
    sweep(scope, whole, 0, padded, widths, weigh)
    total = lang.across(operator.add, totals.get())
    if zeroes_nan:
        if total != total:
            total = lang.number(1.0)
            for first in range(0, padded, lanes):
                row.store(first, lang.splat(0.0, lanes))
    return 1.0 / lang.maximum(total, 1.0)  # It is less than 1 only when there are no keys.
