"""Choosing the next token from a language model's logits."""

import math

from firesteel import dtypes, ops, symbolic
from firesteel.dtypes import FLOAT64, INT64
from firesteel.errors import ModelError, OptionError
from firesteel.graph import Value, builder
from firesteel.ops import random, selection
from firesteel.symbolic import Dim


def sample(
    logits: Value,
    uniform: Value | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Value:
    """Draw one int64 id from each row of `[..., vocabulary]` logits.

    Only the `top_k` likeliest can be drawn (0 is all), and of those the fewest whose probabilities
    add up to `top_p`. A temperature of 0 takes the likeliest. `uniform` has a number from 0 to 1
    for each row, which makes a draw repeatable. Without it, every run has new ones.
    """
    _check(logits, temperature, top_k, top_p)
    *rows, vocabulary = logits.shape
    ops.require(symbolic.at_least(vocabulary, 1), "there are no tokens to draw from")
    if temperature == 0 or top_k == 1:
        return ops.arg_extreme("max", logits, -1)[..., 0]
    scores, order = ops.widen(logits), None
    if top_k:
        scores, order = selection.top_k(scores, symbolic.minimum(int(top_k), vocabulary), -1)
    best = ops.reduce_max(scores, -1, True)
    weights = ops.exp(ops.where(ops.equal(scores, best), 0, (scores - best) / temperature))
    whole = ops.reduce_sum(weights, -1, True)
    if top_p < 1 and order is None:
        weights, order = selection.top_k(weights, _candidates(weights, whole, top_p), -1)
    totals = ops.scan("add", ops.cast(weights, FLOAT64), -1)
    if top_p < 1:
        last = _first_above(totals, ops.cast(whole, FLOAT64) * top_p, or_equal=True)
        reach = ops.take_along_axis(totals, last, -1)
    else:
        reach = totals[..., -1:]
    if uniform is None:
        uniform = random.uniform(rows, FLOAT64)
    share = ops.cast(ops.conform(uniform, rows, "the list of uniform numbers"), FLOAT64)
    place = _first_above(totals, ops.clip(share, 0, 1 - 2**-52)[..., None] * reach)
    return (place if order is None else ops.take_along_axis(order, place, -1))[..., 0]


def _check(logits: Value, temperature: float, top_k: int, top_p: float) -> None:
    if logits.rank == 0 or not dtypes.is_float(logits.dtype):
        message = f"logits must be floats with an axis of tokens, not {logits}"
        raise builder.failure(ModelError, message).exception()
    for holds, rule in (
        (0 <= temperature < math.inf, f"the temperature must be 0 or more, not {temperature}"),
        (top_k >= 0 and top_k % 1 == 0, f"top_k must be a count, or 0 for all, not {top_k}"),
        (0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}"),
    ):
        if not holds:
            raise builder.failure(OptionError, rule).exception()


def _candidates(weights: Value, whole: Value, top_p: float) -> Dim:
    """How many tokens need sorting. Those below an even share of what `top_p` leaves out do not
    add up to that, so none of them is needed."""
    vocabulary = weights.shape[-1]
    counts = ops.reduce_sum(ops.cast(weights * vocabulary >= whole * (1 - top_p), INT64), -1)
    return ops.to_size(ops.maximum(ops.reduce_max(counts), 1), low=1)


def _first_above(totals: Value, limit: Value, or_equal: bool = False) -> Value:
    """The first place along the last axis at which running totals pass a limit, or the last."""
    is_before = totals < limit if or_equal else totals <= limit
    return ops.minimum(ops.reduce_sum(ops.cast(is_before, INT64), -1, True), totals.shape[-1] - 1)
