"""Integer products on tensor cores, which multiply signed bytes.

Each operand is split into such bytes and an offset, and the offsets' shares join the epilogue. The
sums are those of the int32 product, for any input.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

import numpy as np

from firesteel import ops, symbolic
from firesteel.dtypes import FLOAT32, INT8, INT32, UINT8
from firesteel.graph import Graph, Primitive, Rule, Value, emit
from firesteel.graph.primitives import Map, View
from firesteel.graph.products import Conv, MatMul, Window
from firesteel.graph.rewriting import original
from firesteel.ops import pooling
from firesteel.passes.matching import applied, assume_below, uniform, unviewed
from firesteel.symbolic import Dim, Shape

# With more terms a sum could overflow, and tensor cores would saturate where int32 wraps.
_MAX_DEPTH = (2**31 - 1) // 128**2
_SIGN = 128

Product = MatMul | Conv


def product(
    primitive: Product, x: Value, w: Value, multiply: Callable[[Value, Value], Value]
) -> Value | None:
    """The product of two int32 values, if both are bytes. `multiply` takes signed ones."""
    axes = tuple(range(1, w.rank)) if isinstance(primitive, Conv) else (w.rank - 2,)
    depth = symbolic.product(w.shape[axis] for axis in axes)
    if _stored(x) is None or symbolic.bounds(depth)[1] > _MAX_DEPTH:
        return None
    if (right := _weights(w, axes)) is None:
        return None
    (a, a_offset), (b, b_offset) = _split(x), right
    sums = multiply(a, b)
    if uniform(a_offset) != 0:
        # An offset that a run finds is applied in the epilogue, and a fixed one is folded.
        fixed, late = (a_offset, None) if a_offset.data is not None else (1, a_offset)
        share = ops.broadcast_to(_share(primitive, fixed, b, x.shape, sums.shape), sums.shape)
        sums += share if late is None else late * share
    if uniform(b_offset) == 0:
        return sums
    if isinstance(primitive, MatMul):
        return sums + b_offset * ops.reduce_sum(x, -1, keepdims=True)
    by_filter = ops.reshape(b_offset, (b_offset.size, *[1] * len(primitive.windows)))
    return sums + by_filter * _window_sums(primitive, x, sums.shape)


def share_bytes(graph: Graph) -> Rule:
    """Whatever else widens a product's unsigned bytes, as a residual sum does, reads the signed
    ones too. Then only those are stored."""
    products = (node for node in graph.walk() if isinstance(node.primitive, Product))
    return functools.partial(_widen, {_stored(x) for node in products for x in node.inputs})


def _widen(
    operands: Collection[Value | None], primitive: Primitive, *inputs: Value
) -> Value | None:
    if not isinstance(primitive, Map) or primitive not in (
        Map("cast", INT32),
        Map("cast", FLOAT32),
    ):
        return None
    source = unviewed(original().inputs[0])
    if source.dtype != UINT8 or source.node is None or source not in operands:
        return None
    return emit(primitive, _split(inputs[0])[0]) + _SIGN


def _stored(x: Value) -> Value | None:
    """The bytes that `x` is a view of, or is widened from and then shifted by one number."""
    if isinstance(x.primitive, View):
        return _stored(x.operands[0])
    if x.dtype != INT32:
        return x if x.dtype in (INT8, UINT8) else None
    if parts := applied(x, "sub") or applied(x, "add"):
        return _stored(parts[0]) if unviewed(parts[1]).size == 1 else None
    return next(map(_stored, applied(x, "cast")), None)


def _split(x: Value) -> tuple[Value, Value]:
    """For a value that `_stored` accepts: signed bytes, and the scalar to add to them."""
    if isinstance(x.primitive, View):
        signed, offset = _split(x.operands[0])
        return emit(x.primitive, signed), offset
    if x.dtype == INT8:
        return x, ops.constant(0, INT32)
    if x.dtype == UINT8:
        return ops.bitcast(x ^ _SIGN, INT8), ops.constant(_SIGN, INT32)
    signed, offset = _split(x.operands[0])
    if applied(x, "cast"):
        return signed, offset
    assert x.primitive is not None
    return signed, emit(x.primitive, offset, ops.reshape(unviewed(x.operands[1]), ()))


def _weights(w: Value, axes: tuple[int, ...]) -> tuple[Value, Value] | None:
    """Signed bytes, and what to add to those of each sum."""
    if w.data is None:
        return None if _stored(w) is None else _split(w)
    if (signed := _narrowed(w)) is not None:
        return signed, ops.constant(0, INT32)
    offset = ops.reduce_min(w, axes, keepdims=True) + _SIGN
    return None if (signed := _narrowed(w - offset)) is None else (signed, offset)


def _narrowed(w: Value) -> Value | None:
    checked = assume_below(ops.cast(w, FLOAT32) + 0.5, _SIGN)
    return None if checked is None else ops.cast(ops.cast(checked - 0.5, INT32), INT8)


def _share(primitive: Product, offset: Value | int, w: Value, x: Shape, result: Shape) -> Value:
    """The product of `w` with an input that has `offset` in every element.

    A convolution pads its bytes with zeros, which lets copies stay asynchronous. So at a border
    only the taps inside count, and a small table has each way in which a window can be cut.
    """
    if isinstance(primitive, MatMul):
        return offset * ops.reduce_sum(ops.cast(w, INT32), -2, keepdims=True)
    table = ops.reduce_sum(ops.cast(w, INT32), 1)
    _, filter, *places = symbolic.axes(result)
    index = []
    for window, place, extent in zip(primitive.windows, places, x[2:], strict=True):
        is_inside, which = _cuts(window, place, extent)
        taps = ops.move_axis(table, 1, -1)[..., None, :]
        table = ops.reduce_sum(taps * ops.constant(is_inside, INT32), -1)
        index.append(which)
    return ops.view(offset * ops.move_axis(table, 0, -1), result, (*index, filter))


def _cuts(window: Window, place: Dim, extent: Dim) -> tuple[np.ndarray, Dim]:
    """Which taps are inside for each way to cut a window, and the way at one place."""
    beyond = -window.source(place, 0), window.source(place, window.size - 1) - (extent - 1)
    ways, cut = [], []
    for pad, distance in zip((window.before, window.after), beyond, strict=True):
        most = min(max(-(-symbolic.bounds(pad)[1] // window.dilation), 0), window.size)
        taps = symbolic.ceil_div(distance, window.dilation)
        ways.append(most + 1)
        cut.append(symbolic.minimum(symbolic.maximum(taps, 0), most))
    first, last, tap = np.indices((*ways, window.size))
    is_inside = (tap >= first) & (tap < window.size - last)
    return is_inside.reshape(-1, window.size), symbolic.flatten(cut, ways)


def _window_sums(conv: Conv, x: Value, result: Shape) -> Value:
    """At each element of the result, the sum of the inputs that its filter covers."""
    samples, channels, *space = x.shape
    grouped = ops.reshape(x, (samples, conv.groups, channels // conv.groups, *space))
    sums = pooling.pool("add", ops.reduce_sum(grouped, 2), conv.windows)
    sample, filter, *places = symbolic.axes(result)
    return ops.view(sums, result, (sample, filter // (result[1] // conv.groups), *places))
