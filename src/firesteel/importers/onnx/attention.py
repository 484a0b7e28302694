"""Attention and rotary embedding of the standard domain."""

from collections.abc import Sequence

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.importers.onnx.refusals import invalid
from firesteel.importers.onnx.registry import element_type, operator
from firesteel.ops import heads as attention
from firesteel.symbolic import Dim


def append_to_cache(
    past_key: Value | None, past_value: Value | None, k: Value, v: Value
) -> tuple[Value, Value, Dim]:
    """All the keys, all the values, and how many of them are from the past."""
    if past_key is None and past_value is None:
        return k, v, 0
    if past_key is None or past_value is None:
        raise invalid("past keys and past values go together")
    return ops.concat([past_key, k], 2), ops.concat([past_value, v], 2), past_key.shape[2]


@operator("Attention", since=23)
def standard_attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Sequence[Value]:
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise invalid("a window size is below -1, or qk_matmul_output_mode is not from 0 to 3")
    attention.require_rank(q, "the query", 3, 4)
    for name, x in (("the key", k), ("the value", v)):
        attention.require_rank(x, name, q.rank)
    if packed := q.rank == 3:
        q = attention.split_heads(q, q_num_heads)
        k, v = attention.split_heads(k, kv_num_heads), attention.split_heads(v, kv_num_heads)
    k, v, past = append_to_cache(past_key, past_value, k, v)
    queries, keys = q.shape[2], k.shape[2]

    offset: Value | Dim = past
    visible = bias = None
    if key_counts is not None:
        counts = attention.per_sample(key_counts, q.shape[0], "nonpad_kv_seqlen")
        visible = ops.arange(keys) < counts
        offset = counts - queries if past_key is None else past
    before = left_window_size if left_window_size >= 0 else None
    after = 0 if is_causal else right_window_size if right_window_size >= 0 else None
    visible = attention.both(visible, attention.band(queries, keys, offset, before, after))
    if mask is not None and mask.dtype == dtypes.BOOL:
        visible = attention.both(visible, _cover(mask, keys, False))
    elif mask is not None:
        bias = _cover(ops.cast(mask, dtypes.accumulator(q.dtype)), keys, -np.inf)

    result = attention.attend(
        *(q, k, v),
        scale=scale,
        softcap=softcap,
        bias=bias,
        visible=visible,
        precision=element_type(softmax_precision) if softmax_precision else dtypes.FLOAT32,
        may_see_nothing=any(limit is not None for limit in (mask, key_counts, before)),
    )
    stage = (result.scaled, result.capped, result.masked, result.weights)[qk_matmul_output_mode]
    return attention.merge_heads(result.output) if packed else result.output, k, v, stage


def _cover(mask: Value, keys: Dim, hidden: float) -> Value:
    """A mask that stops short of the last keys hides them."""
    if mask.rank == 0:
        return mask
    have = mask.shape[-1]
    ops.require(symbolic.at_least(keys, have), "the mask covers ", have, " keys of only ", keys)
    return ops.pad(mask, [0] * mask.rank, [0] * (mask.rank - 1) + [keys - have], hidden)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    attention.require_rank(x, "the input", 3, 4)
    heads = attention.split_heads(x, num_heads) if x.rank == 3 else x
    if positions is not None:
        cos, sin = ops.take(cos, positions), ops.take(sin, positions)
    attention.require_rank(cos, "the cosines of the tokens", 3)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    cos = ops.conform(cos, (*cos.shape[:2], pairs), "the table of cosines")
    turned = attention.rotate(heads, cos, sin, bool(interleaved))
    return attention.merge_heads(turned) if x.rank == 3 else turned
