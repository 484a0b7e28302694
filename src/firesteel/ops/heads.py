"""Scaled dot-product attention and rotary embedding, on `[batch, heads, tokens, head size]`."""

from dataclasses import dataclass

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.errors import OptionError, ShapeError
from firesteel.graph import Value, builder
from firesteel.ops import elementwise, products, reductions, views
from firesteel.ops.elementwise import cast, is_nan, sqrt, tanh, where, widen
from firesteel.ops.sizes import arange, from_sizes, require
from firesteel.symbolic import Dim, Shape


@dataclass(frozen=True)
class Attended:
    """The result, and the stages before it, which are `[batch, heads, queries, keys]`.
    A stage that nothing reads is never stored."""

    output: Value
    scaled: Value
    capped: Value
    masked: Value
    weights: Value


def require_rank(x: Value, what: str, *ranks: int) -> None:
    if x.rank not in ranks:
        message = f"{what} is {x}, but needs rank {' or '.join(map(str, ranks))}"
        raise builder.failure(ShapeError, message).exception()


def require_groups(heads: Dim, shared: Dim) -> None:
    divides = symbolic.equal(heads % shared, 0) if shared != 0 else 0
    require(divides, heads, " query heads cannot share ", shared, " key heads")


def split_heads(x: Value, heads: int) -> Value:
    """`[batch, tokens, heads * size]` as `[batch, heads, tokens, size]`."""
    require_rank(x, "a tensor of packed heads", 3)
    batch, tokens, width = x.shape
    message = ("a size of ", width, f" does not split into {heads} heads")
    require(symbolic.equal(width % heads, 0) if heads > 0 else 0, *message)
    return views.move_axis(views.reshape(x, (batch, tokens, heads, width // heads)), 2, 1)


def merge_heads(x: Value) -> Value:
    """`[batch, heads, tokens, size]` as `[batch, tokens, heads * size]`."""
    require_rank(x, "a tensor of heads", 4)
    batch, heads, tokens, size = x.shape
    return views.reshape(views.move_axis(x, 1, 2), (batch, tokens, heads * size))


def per_sample(x: Value, batch: Dim, what: str) -> Value:
    """A vector of lengths or positions, as int64 that broadcasts against the scores."""
    flat = views.conform(views.reshape(x, [x.size]), [batch], what)
    return cast(flat, dtypes.INT64)[:, None, None, None]


def band(
    queries: Dim, keys: Dim, offset: Value | Dim, before: int | None, after: int | None
) -> Value | None:
    """Which keys each query may see: those from `before` places behind it to `after` ahead of it,
    where None is no limit. Query 0 is at the place of key `offset`. Causal is `after=0`."""
    if before is None and after is None:
        return None
    ahead = arange(keys) - arange(queries)[:, None] - offset
    return both(
        None if before is None else ahead >= -before, None if after is None else ahead <= after
    )


def both(a: Value | None, b: Value | None) -> Value | None:
    """The keys that two masks let through. None lets all through."""
    return b if a is None else a if b is None else a & b


def attend(
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: Value | None = None,
    visible: Value | None = None,
    sink: Value | None = None,
    precision: dtypes.DType = dtypes.FLOAT32,
    may_see_nothing: bool = False,
) -> Attended:
    """`softmax(cap(q @ k.T * scale) + bias) @ v`, over the keys that are `visible`.

    Neighbouring query heads share a key head where `k` has fewer. `bias` and `visible` broadcast
    against the scores. `sink` is one more score for each head, whose value is zero. With
    `may_see_nothing`, a query whose keys are all masked gives zeros, not NaN. The softmax runs in
    float32, or in `precision` if that is wider.
    """
    for name, x in (("the query", q), ("the key", k), ("the value", v)):
        require_rank(x, name, 4)
    (batch, heads, queries, size), (_, shared, keys, _) = q.shape, k.shape
    k = views.conform(k, (batch, shared, keys, size), "the key")
    v = views.conform(v, (batch, shared, keys, v.shape[3]), "the value")
    require_groups(heads, shared)
    # With an axis of its own for the group, a shared head is a broadcast and not a division.
    lead: Shape = (batch, heads) if heads == shared else (batch, shared, heads // shared)

    def grouped(x: Value, rows: Dim, columns: Dim) -> Value:
        x = views.broadcast_to(x, (batch, heads, rows, columns))
        return views.reshape(x, (*lead, rows, columns))

    def ungrouped(x: Value) -> Value:
        return views.reshape(x, (batch, heads, *x.shape[-2:]))

    if heads != shared:
        k, v = views.unsqueeze(k, 2), views.unsqueeze(v, 2)
    scaled = _scaled_products(grouped(q, queries, size), k, scale)
    capped = tanh(scaled / softcap) * softcap if softcap > 0 else scaled
    masked = capped if bias is None else capped + grouped(cast(bias, capped.dtype), queries, keys)
    if visible is not None:
        masked = where(grouped(visible, queries, keys), masked, -np.inf)
    scores = cast(masked, precision) if precision == dtypes.FLOAT64 else masked
    if sink is None:
        weights = reductions.softmax(scores)
    else:
        column = grouped(cast(views.reshape(sink, (sink.size, 1, 1)), scores.dtype), queries, 1)
        weights = views.narrow(reductions.softmax(views.concat([scores, column], -1)), -1, 0, keys)
    weights = cast(weights, v.dtype)
    if may_see_nothing:
        weights = where(is_nan(weights), 0, weights)
    stages = (products.matmul(weights, v), scaled, capped, masked, weights)
    return Attended(*(ungrouped(cast(stage, q.dtype)) for stage in stages))


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Value:
    """`softmax(q @ k.T * scale + mask) @ v`, on `[batch, heads, tokens, size]`.

    `k` and `v` may have fewer heads, each shared by neighbouring query heads. A boolean mask is
    true where a key is seen, and a query that sees none gives zeros. The queries are the last
    tokens: a `causal` one sees no later key, and one with a `window` no key that far back.
    """
    for name, x in (("the query", q), ("the key", k)):
        require_rank(x, name, 4)
    if window is not None and window < 1:
        raise builder.failure(OptionError, f"a window must be positive, not {window}").exception()
    queries, keys = q.shape[2], k.shape[2]
    before = None if window is None else window - 1
    visible = band(queries, keys, keys - queries, before, 0 if causal else None)
    is_boolean = mask is not None and mask.dtype == dtypes.BOOL
    return attend(
        q,
        k,
        v,
        scale=scale,
        softcap=softcap,
        bias=None if is_boolean else mask,
        visible=both(visible, mask) if is_boolean else visible,
        may_see_nothing=mask is not None
        or (causal and not symbolic.never_negative(keys - queries)),
    ).output


def _scaled_products(q: Value, k: Value, scale: float | None) -> Value:
    wide = dtypes.accumulator(q.dtype)
    factor = 1 / sqrt(from_sizes(q.shape[-1], wide)) if scale is None else scale
    k = views.move_axis(k, -1, -2)
    if q.dtype == dtypes.FLOAT16:
        # The product is rounded to float16, which it may overflow unless it is scaled first.
        return widen(products.matmul(cast(widen(q) * factor, q.dtype), k))
    return widen(products.matmul(q, k)) * factor


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Rotary embedding: turn pairs of each head's first elements, and leave the rest as they are.

    `cos` and `sin` are `[batch or 1, tokens, pairs]`. A pair is two neighbours if `interleaved`,
    and otherwise has one element in each half of the part that turns.
    """
    require_rank(cos, "the table of cosines", 3)
    (*lead, size), pairs = x.shape, cos.shape[-1]
    require(symbolic.at_least(size, 2 * pairs), "cannot turn ", pairs, " pairs in a head of ", size)
    shape = (*lead, pairs, 2) if interleaved else (*lead, 2, pairs)
    side = -1 if interleaved else -2

    def for_both(table: Value) -> Value:
        table = views.conform(table, (*cos.shape[:2], pairs), "the table of sines")
        table = views.unsqueeze(cast(table, dtypes.accumulator(x.dtype))[:, None], side)
        return views.broadcast_to(table, shape)

    part = views.reshape(widen(views.narrow(x, -1, 0, 2 * pairs)), shape)
    sign = arange(2, part.dtype) * 2 - 1
    partners = views.flip(part, side) * (sign if interleaved else sign[:, None])
    turned = cast(part * for_both(cos) + partners * for_both(sin), x.dtype)
    rest = views.narrow(x, -1, 2 * pairs, size - 2 * pairs)
    return views.concat([views.reshape(turned, (*lead, 2 * pairs)), rest], -1)


def rotary_tables(positions: Value, size: int, theta: float = 10000.0) -> tuple[Value, Value]:
    """The float32 cosines and sines that turn `size` elements of a head at these positions."""
    if size < 2 or size % 2 or not theta > 0:
        message = f"rotary tables need an even size and a positive theta, not {size} and {theta}"
        raise builder.failure(OptionError, message).exception()
    # In float32, as the models were trained.
    rates = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    angles = cast(positions, dtypes.FLOAT32)[..., None] * rates
    return elementwise.cos(angles), elementwise.sin(angles)


def rotary_embedding(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Turn the heads of `[batch, heads, tokens, size]` by tables of `[tokens, pairs]`, or of
    `[batch, tokens, pairs]`. Only a head's first `2 * pairs` elements turn.

    A pair is two neighbours if `interleaved`, and else has one element in each half of those.
    """
    require_rank(x, "the input", 4)
    cos, sin = (table[None] if table.rank == 2 else table for table in (cos, sin))
    return rotate(x, cos, sin, interleaved)
