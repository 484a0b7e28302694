"""The attention operators that ONNX Runtime's optimizer and model builder write."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.graph.core import VALUE
from firesteel.importers.onnx.attention import append_to_cache, rotary_embedding
from firesteel.importers.onnx.microsoft_quantized import matmul_integer_to_float
from firesteel.importers.onnx.refusals import invalid, unsupported
from firesteel.importers.onnx.registry import microsoft
from firesteel.ops import heads as attention
from firesteel.symbolic import Dim, Shape


def _refuse(**features: Any) -> None:
    for name, setting in features.items():
        if isinstance(setting, Value) or setting:
            raise unsupported(f"{name} is not supported")


def _unpadded(mask: Value, scores: Shape) -> Value:
    """Which keys are not padding, for each of the forms that such a mask takes."""
    batch, _, queries, keys = scores
    attention.require_rank(mask, "the mask", 1, 2, 3, 4)
    if mask.rank == 4:
        return mask[:, :, keys - queries : keys, :keys] > 0
    if mask.rank > 1:
        return ops.unsqueeze(mask, range(1, 5 - mask.rank)) > 0
    # Where each sample's keys end. If there are two for each sample, where they start follows.
    (count,) = mask.shape
    has_starts = symbolic.equal(count, 2 * batch)
    has_none = symbolic.maximum(symbolic.equal(count, batch), symbolic.equal(count, 3 * batch + 2))
    message = ("a mask of ", count, " lengths does not fit a batch of ", batch)
    ops.require(symbolic.maximum(has_starts, has_none), *message)
    visible = ops.arange(keys) < attention.per_sample(ops.narrow(mask, 0, 0, batch), batch, "mask")
    if has_none == 1:
        return visible
    starts = attention.per_sample(ops.narrow(mask, 0, batch * has_starts, batch), batch, "mask")
    return visible & (ops.arange(keys) >= starts * has_starts)


def _attend_with_padding(
    q: Value,
    k: Value,
    v: Value,
    past: Dim,
    mask: Value | None,
    bias: Value | None,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> attention.Attended:
    queries, keys, wide = q.shape[2], k.shape[2], dtypes.accumulator(q.dtype)
    # A single query sees every key, even those that do not come from a past.
    offset = symbolic.select(symbolic.equal(queries, 1), keys, past)
    visible = attention.band(queries, keys, offset, None, 0 if unidirectional else None)
    if mask is not None:
        # Every penalty is finite, so a query that sees only padding still gives numbers. They are
        # ONNX Runtime's only if later keys get the lowest float, which padding may also have.
        unpadded = _unpadded(mask, (*q.shape[:3], keys))
        penalty = ops.where(unpadded, ops.constant(0, wide), mask_filter_value)
        if visible is not None:
            penalty, visible = ops.where(visible, penalty, float(np.finfo(np.float32).min)), None
        bias = penalty if bias is None else penalty + ops.cast(bias, wide)
    return attention.attend(q, k, v, scale=scale or None, bias=bias, visible=visible)


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: Sequence[bool],
    **options: Any,
) -> Sequence[Value]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    widths: Sequence[Dim] = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    if len(widths) != 3:
        raise invalid("qkv_hidden_sizes needs three sizes")
    q, k, v = (attention.split_heads(x, num_heads) for x in ops.split(projected, -1, widths))
    seen: Dim = 0
    if past is not None:
        k, v, seen = append_to_cache(past[0], past[1], k, v)
    y = attention.merge_heads(_attend_with_padding(q, k, v, seen, mask, bias, **options).output)
    return (y, ops.stack([k, v])) if any(outputs[1:]) else (y,) * len(outputs)


@microsoft("Attention")
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    outputs: Sequence[bool],
    **options: Any,
) -> Sequence[Value]:
    projected = x @ weights if bias is None else x @ weights + bias
    return _self_attention(projected, mask, past, attention_bias, outputs=outputs, **options)


@microsoft("QAttention")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    outputs: Sequence[bool],
    **options: Any,
) -> Sequence[Value]:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _self_attention(projected, mask, past, None, outputs=outputs, **options)


@microsoft("MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> Sequence[Value]:
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    if k is None:
        q, k, v = _unstack(q, 3)
    elif v is None:
        k, v = _unstack(k, 2)
    for name, x in (("the query", q), ("the key", k), ("the value", v)):
        attention.require_rank(x, name, 3, 4)
    if bias is not None:
        width = q.shape[-1]
        biases = ops.split(bias, 0, [width, width, bias.size - 2 * width])
        # Keys and values that are already in heads come from a cache, and have had their bias.
        q, k, v = (x + b if x.rank == 3 else x for x, b in zip((q, k, v), biases, strict=True))
    q, k, v = (attention.split_heads(x, num_heads) if x.rank == 3 else x for x in (q, k, v))
    k, v, past = append_to_cache(past_key, past_value, k, v)
    result = _attend_with_padding(q, k, v, past, mask, attention_bias, **options)
    return attention.merge_heads(result.output), k, v, result.masked


def _unstack(x: Value, count: int) -> list[Value]:
    """The parts of `[batch, tokens, heads, count, size]`, each as `[batch, tokens, width]`."""
    attention.require_rank(x, "a packed input", 5)
    shape = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [ops.reshape(part, shape) for part in ops.split(x, 3, [1] * count)]


@microsoft("RotaryEmbedding")
def rotary_embedding_from_offset(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    num_heads: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
    **options: int,
) -> Value:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    attention.require_rank(x, "the input", 3, 4)
    attention.require_rank(cos, "the table of cosines", 2)
    if positions.rank < 2:
        positions = ops.reshape(positions, (1, 1)) + ops.arange(x.shape[-2], positions.dtype)
    if x.rank == 3 and not num_heads:
        count = x.shape[2] // symbolic.maximum(2 * cos.shape[1], 1)
        if not isinstance(count, int):
            raise unsupported("the number of heads is not known until run time")
        num_heads = count
    return rotary_embedding(x, cos, sin, positions, num_heads=num_heads, **options)


@microsoft("GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_counts: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> Sequence[Value]:
    _refuse(
        sliding_window_cache=sliding_window_cache,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
    )
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = ops.split(attention.split_heads(q, sum(counts)), 1, counts)
    else:
        q = attention.split_heads(q, num_heads)
        k, v = attention.split_heads(k, kv_num_heads), attention.split_heads(v, kv_num_heads)
    batch, _, queries, size = q.shape
    k, v = (ops.conform(x, (batch, kv_num_heads, queries, size), "a key or value") for x in (k, v))
    keys = ops.to_size(total_length)
    ops.require(symbolic.at_least(keys, queries), queries, " queries have only ", keys, " keys")

    # Each sample has its own number of past tokens, so the cache is not simply concatenated.
    last = attention.per_sample(last_positions, batch, "seqlens_k")
    message = ("seqlens_k holds ", VALUE, ", but total_sequence_length is ", keys)
    ends = ops.check(last, (last >= symbolic.minimum(keys - 1, 0)) & (last < keys), *message) + 1
    fresh: Value | Dim = queries
    if query_counts is not None:
        fresh = attention.per_sample(query_counts, batch, "query_seqlens")
    starts = ops.maximum(ends - fresh, 0)
    room = 0 if past_key is None else past_key.shape[2]
    starts = ops.check(starts, starts <= room, VALUE, " past tokens are not in a cache of ", room)

    if do_rotary:
        if cos is None or sin is None:
            raise invalid("do_rotary needs both of its tables")
        steps = ops.arange(queries)
        if positions is None:
            # Padding after the last token must not reach past the tables.
            positions = ops.minimum(starts[:, 0, 0] + steps, ops.maximum(ends[:, 0, 0] - 1, 0))
        elif query_counts is None:
            is_prompt = ops.from_sizes(symbolic.equal(keys, queries), dtypes.BOOL)
            positions = ops.where(is_prompt, positions[:1, :1] + steps, positions[:, :queries])
        tables = ops.take(cos, positions), ops.take(sin, positions)
        q, k = (attention.rotate(x, *tables, bool(rotary_interleaved)) for x in (q, k))

    length = symbolic.maximum(keys, room)
    k, v = _write_cache(past_key, k, starts, length), _write_cache(past_value, v, starts, length)
    before = local_window_size - 1 if local_window_size >= 0 else None
    band = attention.band(queries, keys, starts, before, 0 if causal else None)
    if sink is None and smooth_softmax == 1:
        sink = ops.constant([0], q.dtype)
    result = attention.attend(
        *(q, ops.narrow(k, 2, 0, keys), ops.narrow(v, 2, 0, keys)),
        scale=scale or None,
        softcap=softcap,
        bias=None if bias is None else bias[..., :keys],
        visible=attention.both(ops.arange(keys) < ends, band),
        sink=sink,
        may_see_nothing=before is not None,
    )
    stage = result.weights if qk_output == 2 else result.masked
    return attention.merge_heads(result.output), k, v, stage


def _write_cache(past: Value | None, new: Value, starts: Value, length: Dim) -> Value:
    """Each sample's first `starts` past tokens, its new ones, then zeros up to `length`."""
    batch, heads, tokens, size = new.shape
    sample, head, place, element = ops.positions((batch, heads, length, size))
    with_zeros = ops.pad(new, [0] * 4, [0, 0, 1, 0])
    tail = ops.gather_unchecked(
        with_zeros, sample, head, ops.clip(place - starts, 0, tokens), element
    )
    if past is None:
        return tail
    attention.require_rank(past, "the cache", 4)
    past = ops.conform(past, (batch, heads, past.shape[2], size), "the cache")
    past = ops.pad(past, [0] * 4, [0, 0, length - past.shape[2], 0])
    return ops.where(place < starts, ops.conform(past, tail.shape, "the cache"), tail)
