"""Attention in one pass over the keys, with a running softmax: the scores are never stored."""

from __future__ import annotations

from dataclasses import dataclass

from firesteel import dtypes, symbolic
from firesteel.backends.cuda import arithmetic, product
from firesteel.backends.cuda.elements import Scope, element, epilogue
from firesteel.backends.cuda.loop_kernel import power_of_two
from firesteel.backends.cuda.source import Code, Source
from firesteel.backends.cuda.tiles import Tile
from firesteel.graph import terms
from firesteel.graph.products import Attention
from firesteel.graph.terms import Term
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim


@dataclass(frozen=True)
class FlashAttention(Attention):
    def inner_axis(self, operand: int | None) -> int | None:
        return -2 if operand == 1 else -1


def head_lanes(size: Dim, operand: Strided) -> int:
    """A longer head takes several steps, for the queries, or several blocks, for the values."""
    return max(power_of_two(size, 128 if dtypes.is_half(operand.dtype) else 64), 16)


def generate(spec: Kernel, source: Source, tile: Tile) -> None:
    q, k, v = (x for x in spec.operands if isinstance(x, Strided))
    attention = spec.primitive
    assert isinstance(attention, Attention)
    *heads, rows, depth = q.shape
    keys, width = v.shape[-2:]
    deep, wide = head_lanes(depth, q), head_lanes(width, v)
    source.warps, source.stages = tile.warps, tile.stages
    scope = Scope(source)
    counts = symbolic.ceil_div(rows, tile.rows), symbolic.ceil_div(width, wide)
    *head, row_block, column_block = scope.task([*heads, *counts])
    row, key, d, column = map(
        symbolic.index, ("row", "key", "d", "column"), (rows, keys, depth, width)
    )
    top, left = row_block * tile.rows, column_block * wide

    def covering(outer: Scope, *axes: tuple[Dim, Dim, int]) -> Scope:
        inner = outer.inner()
        for axis, (loop, first, lanes) in enumerate(axes):
            inner.cover(loop, first, lanes, axis, 2)
        return inner

    def block(outer: Scope, operand: Strided, *axes: tuple[Dim, Dim, int]) -> Code:
        """Zero past the end of either axis, also where the operand is the same all along it."""
        inner = outer.inner()
        masks = [inner.cover(*along, axis, 2) for axis, along in enumerate(axes)]
        for mask in filter(None, masks):
            inner = inner.where(mask)
        bits = inner.read(element(operand, (*head, axes[0][0], axes[1][0])))
        return source.let(f"tl.broadcast_to({bits}, {[lanes for *_, lanes in axes]})")

    source.wait()
    slabs = symbolic.ceil_div(depth, deep)
    queries = block(scope, q, (row, top, tile.rows), (d, 0, deep)) if slabs == 1 else None
    source.write(f'peak = tl.full([{tile.rows}], -float("inf"), tl.float32)')
    source.write(f"total = tl.zeros([{tile.rows}], tl.float32)")
    source.write(f"sums = tl.zeros([{tile.rows}, {wide}], tl.float32)")
    steps = symbolic.ceil_div(keys, tile.columns)
    with source.block(f"for step in range({scope.index(steps)})"):
        inner = scope.inner()
        inner.count(step := symbolic.index("step", steps), "step")
        these = key, step * tile.columns, tile.columns
        source.write(f"products = tl.zeros([{tile.rows}, {tile.columns}], tl.float32)")
        if queries:
            pair = queries, block(inner, k, (d, 0, deep), these)
            source.write(f"products = {product.dot(*pair, 'products', source.settings)}")
        else:
            with source.block(f"for slab in range({inner.index(slabs)})"):
                part = inner.inner()
                part.count(slab := symbolic.index("slab", slabs), "slab")
                along = d, slab * deep, deep
                pair = block(part, q, (row, top, tile.rows), along), block(part, k, along, these)
                source.write(f"products = {product.dot(*pair, 'products', source.settings)}")
        scoring = covering(inner, (row, top, tile.rows))
        is_key = scoring.cover(*these, 1, 2)
        score = _score(spec, attention, (*head, row, key))
        scoring.relax(q.dtype, score)
        scoring.give(score, Code("products", True))
        scores = f"tl.broadcast_to({scoring.value(score)}, products.shape)"
        scores = f'tl.where({is_key}, {scores}, -float("inf"))' if is_key else scores
        is_rough = dtypes.is_half(q.dtype)
        source.write(f"weights, fade, peak = device.softmax_step({scores}, peak, {is_rough})")
        source.write("total = total * fade + tl.sum(weights, 1)")
        pair = (
            Code(arithmetic.to_memory("weights", v.dtype)),
            block(inner, v, these, (column, left, wide)),
        )
        source.write(f"sums = {product.dot(*pair, 'sums * fade[:, None]', source.settings)}")
    result = "sums * device.divide(tl.full([], 1.0, tl.float32), total)[:, None]"
    if attention.zeroes_nan:
        result = f"tl.where(total[:, None] > 0, {result}, 0.0)"
    elif symbolic.bounds(keys)[0] == 0:
        result = f"tl.where({scope.index(keys)} > 0, {result}, 0.0)"
    end = covering(scope, (row, top, tile.rows), (column, left, wide))
    end.finish(*epilogue(spec, (*head, row, column)), source.let(result, Code("", True)))


def _score(spec: Kernel, attention: Attention, position: tuple[Dim, ...]) -> Term:
    q, k, _, *extras = spec.operands
    assert isinstance(q, Strided) and isinstance(k, Strided)
    axes = symbolic.axes((*q.shape[:-1], k.shape[-1]), "s")
    inlined = [x for x in extras if isinstance(x, Term)]
    given = terms.substitute(inlined, dict(zip(axes, position, strict=True)))

    def fill(term: Term) -> Term:
        return given[term.detail - 1] if term.kind == "argument" and term.detail else term

    return terms.transform([attention.score], fill)[0]
