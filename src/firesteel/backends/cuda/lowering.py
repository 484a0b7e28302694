"""Choose the layout that each product, convolution and attention reads."""

from __future__ import annotations

import functools
from dataclasses import replace

from firesteel import dtypes, ops
from firesteel.backends import convolutions
from firesteel.backends.cuda.attention import FlashAttention
from firesteel.backends.cuda.product import TiledConv, TiledMatMul, uses_tensor_cores
from firesteel.backends.cuda.targets import Settings
from firesteel.graph import Primitive, Rule, Value, emit
from firesteel.graph.products import Attention, Conv, MatMul

# With fewer channels, the input is padded in space too, so that no tap needs a mask.
_FEW_CHANNELS = 8


def rules(settings: Settings) -> list[Rule]:
    return [functools.partial(_lower, settings)]


def _lower(settings: Settings, primitive: Primitive, *inputs: Value) -> Value | None:
    if isinstance(primitive, Attention):
        return emit(FlashAttention(primitive.score, primitive.zeroes_nan), *inputs)
    if not isinstance(primitive, MatMul | Conv):
        return None
    dtype = inputs[0].dtype
    if dtypes.is_integer(dtype) and dtype.itemsize < 4:
        # Integer sums wrap to the same result in a wider type.
        wide = _lower(settings, primitive, *(ops.cast(x, dtypes.INT32) for x in inputs))
        return None if wide is None else ops.cast(wide, dtype)
    # Tensor cores read weights along their depth, and other units across it.
    along_depth = uses_tensor_cores(dtype, settings)
    a, b = inputs
    if isinstance(primitive, Conv):
        return _conv(primitive, a, b, along_depth)
    if b.shape[-1] == 1:
        products = ops.widen(a)[..., None] * ops.widen(b)[..., None, :, :]
        return ops.cast(ops.reduce_sum(products, -2), dtype)
    if b.data is not None:
        return emit(TiledMatMul(-2 if along_depth else -1), a, b)
    # Rows of a ragged length are unaligned, as those of transposed keys would be.
    is_ragged = along_depth and b.shape[-1] % 8 != 0 and b.shape[-2] % 8 == 0
    return emit(TiledMatMul(-2 if is_ragged else None), a, b)


def _conv(conv: Conv, x: Value, w: Value, along_depth: bool) -> Value:
    if conv.groups > 1 and w.shape[1] == 1:
        return ops.cast(convolutions.depthwise(conv, ops.widen(x), ops.widen(w)), x.dtype)
    windows, channels = conv.windows, x.shape[1]
    if conv.groups == 1 and isinstance(channels, int):
        # Channels are padded with zeros until a pixel is a whole number of asynchronous copies.
        is_thin = channels < _FEW_CHANNELS
        extra = -channels % (4 if is_thin or not dtypes.is_half(x.dtype) else 8)
        edges = [(window.before, window.after) if is_thin else (0, 0) for window in windows]
        x = ops.pad(x, (0, 0, *(n for n, _ in edges)), (0, extra, *(n for _, n in edges)))
        w = ops.pad(w, [0] * w.rank, [0, extra] + [0] * len(windows))
        if is_thin:
            windows = tuple(replace(window, before=0, after=0) for window in windows)
    return emit(TiledConv(windows, conv.groups, 1 if along_depth else 0), x, w)
