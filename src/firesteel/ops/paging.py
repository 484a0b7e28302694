"""A paged cache of keys and values: writing to it, and attending over it.

Keys are `[pages, heads, size, page length]` and values `[pages, heads, page length, size]`, which
is how a product reads each. Row `b` of the table, `[batch, most pages]`, lists the pages of
sequence `b` in order. `lengths[b]` is how many tokens it has, the new ones included.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.dtypes import FLOAT32, INT64
from firesteel.errors import DataError, ModelError, ShapeError
from firesteel.graph import Failure, Value, builder, emit
from firesteel.graph.core import VALUE, Type
from firesteel.graph.primitives import Check
from firesteel.ops import heads, indexing, views
from firesteel.ops.composite import Composite
from firesteel.ops.elementwise import apply, cast, where, widen
from firesteel.ops.sizes import arange, require
from firesteel.symbolic import Dim, Shape


@dataclass(frozen=True)
class PagedAttention(Composite):
    """The inputs are the queries, the keys, the values, a checked table, checked lengths and,
    optionally, a `[batch, heads, queries, most tokens]` bias of the scores."""

    scale: float | None
    is_causal: bool

    def infer(self, *inputs: Value) -> Sequence[Type]:
        q, _, values, *_ = inputs
        return [(q.dtype, (*q.shape[:-1], values.shape[-1]))]

    def expand(self, *inputs: Value) -> Sequence[Value]:
        q, keys, values, table, lengths, *bias = inputs
        k, v = (cast(_in_order(x, table), q.dtype) for x in (views.move_axis(keys, -1, -2), values))
        queries, tokens, ends = q.shape[2], k.shape[2], lengths[:, None, None, None]
        is_held = arange(tokens) < ends
        # What was never written may be NaN, which a weight of zero would not hide.
        v = where(views.move_axis(is_held, -1, -2), v, 0)
        past = heads.band(queries, tokens, ends - queries, None, 0) if self.is_causal else None
        attended = heads.attend(
            q,
            k,
            v,
            scale=self.scale,
            bias=bias[0] if bias else None,
            visible=is_held if past is None else past,
            may_see_nothing=bool(bias),
        )
        return [attended.output]

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        q, keys, _, table, *_ = inputs
        return symbolic.product(result[:-1]) * table[1] * keys[-1] * (q[-1] + result[-1])

    def inlines(self, operand: int) -> bool:
        return operand == 5


def _in_order(pages: Value, table: Value) -> Value:
    """Each sequence's rows of `[pages, heads, page length, size]`, as one matrix for each head."""
    own = views.move_axis(indexing.take_unchecked(pages, table, 0), 2, 1)
    batch, shared, count, length, size = own.shape
    return views.reshape(own, (batch, shared, count * length, size))


def _checked(x: Value, valid: Value, *message: str | Dim) -> Value:
    # It names no layer, so that all the layers of a model share one check.
    return emit(Check(Failure(DataError, message)), x, valid)


def _cache(keys: Value, values: Value) -> Value:
    """The values, with their sizes spelled as those of the keys."""
    for name, x in (("the cache of keys", keys), ("the cache of values", values)):
        heads.require_rank(x, name, 4)
        if not dtypes.is_float(x.dtype):
            raise builder.failure(ModelError, f"{name} must hold floats, not {x}").exception()
        if not all(isinstance(n, int) and n > 0 for n in x.shape[1:]):
            message = f"{name} is {x}, but only its number of pages may be free, and no size 0"
            raise builder.failure(ShapeError, message).exception()
    pages, shared, _, length = keys.shape
    require(symbolic.at_least(pages, 1), "the cache has no pages")
    return views.conform(values, (pages, shared, length, values.shape[3]), "the cache of values")


def _places(keys: Value, table: Value, lengths: Value, new: Value) -> tuple[Value, Value]:
    """The table and the lengths, checked. Entries past a sequence's last page become 0."""
    (pages, _, _, length), (batch, _, tokens, _) = keys.shape, new.shape
    for name, x, rank in (("the page table", table, 2), ("the list of lengths", lengths, 1)):
        heads.require_rank(x, name, rank)
        if not dtypes.is_integer(x.dtype):
            raise builder.failure(ModelError, f"{name} must hold integers, not {x}").exception()
    table = cast(views.conform(table, (batch, table.shape[1]), "the page table"), INT64)
    lengths = cast(views.conform(lengths, [batch], "the list of lengths"), INT64)
    room = table.shape[1] * length
    require(symbolic.at_least(room, tokens), tokens, " tokens do not fit in a table of ", room)
    rule = (", but must be from the ", tokens, " new tokens to the ", room, " of the page table")
    fits = (lengths >= tokens) & (lengths <= room)
    lengths = _checked(lengths, fits, "a sequence's length is ", VALUE, *rule)
    table = where(arange(table.shape[1]) * length < lengths[:, None], table, 0)
    message = ("the page table has page ", VALUE, ", but the cache has ", pages, " pages")
    return _checked(table, (table >= 0) & (table < pages), *message), lengths


def write_cache(
    k: Value, v: Value, keys: Value, values: Value, table: Value, lengths: Value
) -> tuple[Value, Value]:
    """The cache, with `k` and `v` of `[batch, heads, tokens, size]` as each sequence's last tokens.

    Nothing is copied if the results are outputs, and are given the memory of `keys` and `values`.
    """
    heads.require_rank(k, "the key", 4)
    _cache(keys, values)
    table, lengths = _places(keys, table, lengths, k)
    (batch, _, tokens, _), (_, shared, _, length) = k.shape, keys.shape
    at = apply("max", lengths[:, None] - tokens + arange(tokens), 0)
    page = indexing.gather(table, arange(batch)[:, None], apply("div", at, length))[..., None, None]
    slot = apply("rem", at, length)[..., None, None]

    def written(cache: Value, new: Value, size: Dim, name: str, order: int) -> Value:
        new = views.move_axis(views.conform(new, (batch, shared, tokens, size), name), 1, 2)
        _, _, head, element = indexing.positions(new.shape)
        return indexing.scatter(
            cache, cast(new, cache.dtype), page, head, *(slot, element)[::order]
        )

    return (
        written(keys, k, keys.shape[2], "the key", -1),
        written(values, v, values.shape[3], "the value", 1),
    )


def paged_attention(
    q: Value,
    keys: Value,
    values: Value,
    table: Value,
    lengths: Value,
    mask: Value | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
) -> Value:
    """`attention` of each sequence's last tokens, `[batch, heads, tokens, size]`, over its cache.

    The mask broadcasts to `[batch, heads, tokens, most pages * page length]`.
    """
    heads.require_rank(q, "the query", 4)
    values = _cache(keys, values)
    table, lengths = _places(keys, table, lengths, q)
    (batch, count, tokens, _), (_, shared, size, length) = q.shape, keys.shape
    wide = widen(views.conform(q, (batch, count, tokens, size), "the query"))
    if not isinstance(count, int) or not dtypes.is_float(q.dtype):
        message = f"the query must be floats with a fixed number of heads, not {q}"
        raise builder.failure(ModelError, message).exception()
    heads.require_groups(count, shared)
    inputs = [wide, keys, values, table, lengths]
    if mask is not None:
        bias = where(mask, 0.0, -np.inf) if mask.dtype == dtypes.BOOL else mask
        scores = (batch, count, tokens, table.shape[1] * length)
        inputs.append(views.broadcast_to(cast(bias, wide.dtype), scores))
    primitive = PagedAttention(None if scale is None else float(scale), bool(causal))
    if all(dtypes.accumulator(x.dtype) == FLOAT32 for x in (q, keys, values)):
        return cast(emit(primitive, *inputs), q.dtype)
    return cast(primitive.expand(*inputs)[0], q.dtype)
