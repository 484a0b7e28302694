"""Choose the layout that each product, convolution and attention reads."""

from __future__ import annotations

import functools
from dataclasses import replace

from firesteel import dtypes, ops, symbolic
from firesteel.backends import convolutions
from firesteel.backends.cuda import integers, resample, sorting
from firesteel.backends.cuda.attention import FlashAttention
from firesteel.backends.cuda.product import TiledConv, TiledMatMul
from firesteel.backends.cuda.targets import Settings
from firesteel.backends.cuda.tiles import uses_tensor_cores
from firesteel.format.cuda import VECTOR_BYTES
from firesteel.graph import Graph, Primitive, Rule, Value, emit
from firesteel.graph.functions import identity
from firesteel.graph.primitives import Reduce
from firesteel.graph.products import Attention, Conv, MatMul
from firesteel.graph.resample import Resample
from firesteel.graph.serial import Sort
from firesteel.symbolic import Shape

# With fewer channels, the input is padded in space too, so that no tap needs a mask.
_FEW_CHANNELS = 8
# One block reduces a row. So a few long rows are cut into pieces, which are reduced first.
_FEW_ROWS, _LONG_ROW, _PIECE = 256, 16384, 2048


def rules(graph: Graph, settings: Settings) -> list[Rule]:
    return [functools.partial(_lower, settings), integers.share_bytes(graph)]


def is_depthwise(conv: Conv, w: Shape) -> bool:
    """Such a convolution is no matrix product, and gains nothing from tensor cores."""
    return conv.groups > 1 and w[1] == 1


def _lower(settings: Settings, primitive: Primitive, *inputs: Value) -> Value | None:
    if isinstance(primitive, Resample):
        return resample.lower(primitive, *inputs)
    if isinstance(primitive, Sort):
        return sorting.lower(primitive, *inputs)
    if isinstance(primitive, Reduce):
        return _in_pieces(primitive, *inputs)
    if isinstance(primitive, Attention):
        return emit(FlashAttention(primitive.score, primitive.zeroes_nan), *inputs)
    if not isinstance(primitive, MatMul | Conv):
        return None
    dtype = inputs[0].dtype
    if dtypes.is_integer(dtype) and dtype.itemsize < 4:
        # Integer sums wrap to the same result in a wider type.
        wide = _lower(settings, primitive, *(ops.cast(x, dtypes.INT32) for x in inputs))
        return None if wide is None else ops.cast(wide, dtype)
    a, b = inputs
    if isinstance(primitive, Conv) and is_depthwise(primitive, b.shape):
        return ops.cast(convolutions.depthwise(primitive, ops.widen(a), ops.widen(b)), dtype)
    if isinstance(primitive, MatMul) and b.shape[-1] == 1:
        products = ops.widen(a)[..., None] * ops.widen(b)[..., None, :, :]
        return ops.cast(ops.reduce_sum(products, -2), dtype)
    tiled = functools.partial(_tiled, settings, primitive)
    of_bytes = integers.product(primitive, a, b, tiled) if dtype == dtypes.INT32 else None
    return tiled(a, b) if of_bytes is None else of_bytes


def _in_pieces(reduction: Reduce, x: Value) -> Value | None:
    kept = [axis for axis in range(x.rank) if axis not in reduction.axes]
    rows = [x.shape[axis] for axis in kept]
    length = symbolic.product(x.shape[axis] for axis in reduction.axes)
    if symbolic.hint(symbolic.product(rows)) > _FEW_ROWS or symbolic.hint(length) <= _LONG_ROW:
        return None
    flat = ops.reshape(ops.transpose(x, [*kept, *reduction.axes]), (*rows, length))
    pieces, nothing = symbolic.ceil_div(length, _PIECE), identity(reduction.function, x.dtype)
    after = [*[0] * len(rows), pieces * _PIECE - length]
    cut = ops.reshape(ops.pad(flat, [0] * flat.rank, after, nothing), (*rows, pieces, _PIECE))
    partial = emit(Reduce(reduction.function, (len(rows) + 1,)), cut)
    return emit(Reduce(reduction.function, (len(rows),)), partial)


def _tiled(settings: Settings, primitive: MatMul | Conv, a: Value, b: Value) -> Value:
    # Tensor cores read weights along their depth, and other units across it.
    along_depth = uses_tensor_cores(a.dtype, settings)
    if isinstance(primitive, Conv):
        return _conv(primitive, a, b, along_depth)
    if b.data is not None or a.dtype == dtypes.INT8:  # They cannot transpose bytes.
        return emit(TiledMatMul(-2 if along_depth else -1), a, b)
    # Rows of a ragged length are unaligned, as those of transposed keys would be.
    is_ragged = along_depth and b.shape[-1] % 8 != 0 and b.shape[-2] % 8 == 0
    return emit(TiledMatMul(-2 if is_ragged else None), a, b)


def _conv(conv: Conv, x: Value, w: Value, along_depth: bool) -> Value:
    windows, channels = conv.windows, x.shape[1]
    if conv.groups == 1 and isinstance(channels, int):
        # Channels are padded with zeros until a pixel is a whole number of asynchronous copies.
        is_thin = channels < _FEW_CHANNELS
        extra = -channels % (4 if is_thin else max(VECTOR_BYTES // x.dtype.itemsize, 4))
        edges = [(window.before, window.after) if is_thin else (0, 0) for window in windows]
        x = ops.pad(x, (0, 0, *(n for n, _ in edges)), (0, extra, *(n for _, n in edges)))
        w = ops.pad(w, [0] * w.rank, [0, extra] + [0] * len(windows))
        if is_thin:
            windows = tuple(replace(window, before=0, after=0) for window in windows)
    return emit(TiledConv(windows, conv.groups, 1 if along_depth else 0), x, w)
