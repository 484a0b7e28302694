"""Choose how the CPU computes each product, convolution, attention and long reduction.

Packing is itself a part of the graph. For weights it is folded at build time, and for any other
operand it fuses into whatever produces it, or vanishes where the operand can be read in place.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from firesteel import dtypes, ops, symbolic
from firesteel.backends.cpu import attention, product, winograd
from firesteel.backends.cpu.targets import Target
from firesteel.graph import Primitive, Rule, Value, terms
from firesteel.graph.products import Attention, Conv, MatMul
from firesteel.graph.terms import Term

# With this few channels a tap is too short a loop, so the input is padded and its taps merge.
_FEW_CHANNELS = 8


def rules(target: Target) -> list[Rule]:
    return [functools.partial(_lower, target)]


def _lower(target: Target, primitive: Primitive, *inputs: Value) -> Value | None:
    if not isinstance(primitive, MatMul | Conv | Attention):
        return None
    dtype = inputs[0].dtype
    # Integer sums wrap to the same result in a wider type.
    wide = (
        dtypes.accumulator(dtype) if dtype.itemsize >= 4 or dtypes.is_float(dtype) else dtypes.INT32
    )
    operands = [x if primitive.inlines(n) else ops.cast(x, wide) for n, x in enumerate(inputs)]
    if isinstance(primitive, MatMul):
        result = _matmul(operands[0], operands[1], target)
    elif isinstance(primitive, Conv):
        result = _conv(primitive, operands[0], operands[1], target)
    else:
        result = attention.lower(
            replace(primitive, score=_on_float32(primitive.score)), operands, target
        )
    return ops.cast(result, dtype)


def _on_float32(score: Term) -> Term:
    def widen(term: Term) -> Term:
        if term.kind == "argument" and term.detail == 0 and term.dtype != dtypes.FLOAT32:
            return terms.apply("cast", term.dtype, terms.argument(0, dtypes.FLOAT32))
        return term

    (score,) = terms.transform([score], widen)
    return score if score.dtype == dtypes.FLOAT32 else terms.apply("cast", dtypes.FLOAT32, score)


def _matmul(a: Value, b: Value, target: Target) -> Value:
    is_one_row = symbolic.product(a.shape[b.rank - 2 : -1]) == 1
    if b.shape[-1] == 1 or (is_one_row and b.data is None):
        # Each element of one operand is used once, so packing would cost as much as the product.
        return ops.reduce_sum(a[..., None] * b[..., None, :, :], -2)
    return product.lower_matmul(a, b, target)


def _conv(conv: Conv, x: Value, w: Value, target: Target) -> Value:
    if conv.groups > 1 and w.shape[1] == 1:
        return _depthwise(conv, x, w)
    if (fast := winograd.lower(conv, x, w, target)) is not None:
        return fast
    taps = math.prod(window.size for window in conv.windows)
    is_thin = symbolic.hint(x.shape[1]) < _FEW_CHANNELS and conv.groups == 1
    if is_thin or taps > product.MAX_PADDED_TAPS:
        before, after = zip(
            *((window.before, window.after) for window in conv.windows), strict=True
        )
        x = ops.pad(x, (0, 0, *before), (0, 0, *after))
        conv = replace(
            conv, windows=tuple(replace(window, before=0, after=0) for window in conv.windows)
        )
    return product.lower_conv(conv, x, w, target)


def _depthwise(conv: Conv, x: Value, w: Value) -> Value:
    """A sum over each window, as pooling is."""
    rank = len(conv.windows)
    patches = ops.windows(x, conv.windows)
    shape = (x.shape[0], w.shape[0], *patches.shape[2:])
    sample, filter, *rest = symbolic.axes(shape)
    patches = ops.view(patches, shape, (sample, filter // (w.shape[0] // conv.groups), *rest))
    by_tap = ops.move_axis(ops.squeeze(w, 1), 0, -1)
    weights = ops.view(by_tap, shape, (*rest[rank:], filter))
    return ops.reduce_sum(patches * weights, range(-rank, 0))
