"""Fold what surrounds a convolution or a product into it."""

import math
from dataclasses import replace

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.primitives import Map, Pad, Reduce, Table, View
from firesteel.graph.products import Conv, MatMul
from firesteel.graph.rewriting import is_shared
from firesteel.passes.matching import (
    applied,
    assume_below,
    redone,
    uniform,
    untransposed,
    unviewed,
)
from firesteel.symbolic import Dim


def fold_padding(primitive: Primitive, *inputs: Value) -> Value | None:
    """A pad with zeros becomes the convolution's own. TensorFlow's has a transposition after it."""
    if not isinstance(primitive, Conv):
        return None
    padded, order = untransposed(inputs[0])
    if not isinstance(pad := padded.primitive, Pad):
        return None
    x, fill = padded.operands
    before, after = ([side[axis] for axis in order] for side in (pad.before, pad.after))
    if uniform(fill) != 0 or before[:2] + after[:2] != [0, 0, 0, 0]:
        return None
    amounts = zip(primitive.windows, before[2:], after[2:], strict=True)
    windows = tuple(replace(w, before=w.before + b, after=w.after + a) for w, b, a in amounts)
    return emit(replace(primitive, windows=windows), ops.transpose(x, order), inputs[1])


def fold_cropping(primitive: Primitive, *inputs: Value) -> Value | None:
    """Outputs that are cut off come off the padding, as those of a causal convolution do."""
    if not isinstance(primitive, View) or len(primitive.shape) != inputs[0].rank:
        return None
    product, bias = _product_and_bias(inputs[0])
    if product is None or not isinstance(conv := product.primitive, Conv):
        return None
    shape = primitive.shape
    starts = [at - axis for at, axis in zip(primitive.index, symbolic.axes(shape), strict=True)]
    if starts[:2] != [0, 0] or shape[:2] != product.shape[:2]:
        return None
    windows = []
    for w, start, kept, n in zip(
        conv.windows, starts[2:], shape[2:], product.shape[2:], strict=True
    ):
        before, after = w.before - start * w.stride, w.after - (n - start - kept) * w.stride
        if not all(isinstance(amount, int) and amount >= 0 for amount in (before, after)):
            return None
        windows.append(replace(w, before=before, after=after))
    cropped = redone(product, *product.operands, primitive=replace(conv, windows=tuple(windows)))
    return cropped if bias is None else cropped + _spread(bias, cropped)


def pool_first(primitive: Primitive, *inputs: Value) -> Value | None:
    """The mean over a picture of a 1x1 convolution is the convolution of its input's mean.

    A squeeze-and-excite gate then need not wait for the convolution, and becomes its epilogue.
    A sum stays as it is, since a product in 16 bits could not take it.
    """
    if not isinstance(primitive, Map) or primitive.function not in ("div", "mul"):
        return None
    sums, scale = inputs
    total = unviewed(sums)
    if not isinstance(reduce := total.primitive, Reduce) or reduce.function != "add":
        return None
    y, order = untransposed(total.operands[0])
    product, added = applied(y, "add") or (y, None)
    space = [axis for axis in range(2, y.rank) if y.shape[axis] != 1]
    if not (
        is_pointwise(product.primitive, *product.operands)
        and sorted(order[axis] for axis in reduce.axes) == space
        and _divides_by(primitive.function, scale, symbolic.product(y.shape[2:]))
    ):
        return None
    (x, w), bias = product.operands, None if added is None else _by_channel(added, product)
    is_wider = symbolic.hint(x.shape[1]) > symbolic.hint(y.shape[1])
    if (bias is None) != (added is None) or (is_wider and is_shared(total.operands[0])):
        return None
    pooled = redone(product, ops.mean(x, space, keepdims=True), w)
    pooled = pooled if bias is None else pooled + _spread(bias, pooled)
    means = ops.squeeze(ops.transpose(pooled, order), reduce.axes)
    return means if sums is total else redone(sums, means)


def _divides_by(function: str, operand: Value, size: Dim) -> bool:
    """Earlier passes may have turned a division by a fixed size into a product."""
    if isinstance(size, int):
        return size > 0 and uniform(operand) == np.float32(size if function == "div" else 1 / size)
    tables = (x.primitive for x in applied(unviewed(operand), "cast") if function == "div")
    return any(isinstance(table, Table) and table.entries == (size,) for table in tables)


def is_pointwise(primitive: Primitive | None, *inputs: Value) -> bool:
    """Whether it only mixes the channels of each pixel, in float32 and with stored weights."""
    if not isinstance(primitive, Conv) or not primitive.is_pointwise:
        return False
    x, w = inputs
    return primitive.groups == 1 and x.dtype == dtypes.FLOAT32 and w.data is not None


def fold_scales(primitive: Primitive, *inputs: Value) -> Value | None:
    """Scales and shifts by channel, such as a batch norm's, go into the weights and one bias."""
    if not isinstance(primitive, Map) or primitive.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    function = primitive.function
    orders = {"add": (1, -1), "mul": (1, -1), "sub": (1,), "div": (1,)}.get(function, ())
    for y, other in (inputs[::order] for order in orders):
        product, bias = _product_and_bias(y)
        if product is None or (numbers := _by_channel(other, product)) is None:
            continue
        if function in ("add", "sub"):
            shift = numbers if function == "add" else -numbers
            return product + _spread(shift if bias is None else bias + shift, product)
        return _scaled(product, bias, numbers if function == "mul" else 1 / numbers)
    return None


def _scaled(product: Value, bias: Value | None, scale: Value) -> Value | None:
    x, w = product.operands
    by_filter = ops.reshape(scale, (-1, *[1] * (w.rank - 1))) if _is_conv(product) else scale
    # An infinite weight times an input of zero would make a NaN that the model does not.
    weights = assume_below(w * by_filter, math.inf)
    shift = None if bias is None else assume_below(bias * scale, math.inf)
    if weights is None or (shift is None) != (bias is None):
        return None
    result = redone(product, x, weights)
    return result if shift is None else result + _spread(shift, product)


def _is_conv(product: Value) -> bool:
    return isinstance(product.primitive, Conv)


def _product_and_bias(y: Value) -> tuple[Value | None, Value | None]:
    product, added = applied(y, "add") or (y, None)
    if is_shared(y) or is_shared(product) or not isinstance(product.primitive, Conv | MatMul):
        return None, None
    if product.operands[1].data is None:
        return None, None
    bias = None if added is None else _by_channel(added, product)
    return (None, None) if added is not None and bias is None else (product, bias)


def _by_channel(value: Value, product: Value) -> Value | None:
    """The vector, if `value` is a constant that changes only along the product's channels."""
    axis = 1 if _is_conv(product) else -1
    channel, count = symbolic.axes(value.shape)[axis], value.shape[axis]
    index = (
        value.primitive.index if isinstance(value.primitive, View) else symbolic.axes(value.shape)
    )
    source = unviewed(value)
    if source.data is None or not symbolic.symbols(*index) <= symbolic.symbols(channel):
        return None
    changes = {channel: symbolic.axes([count])[0]}
    return ops.view(source, [count], [symbolic.substitute(i, changes) for i in index])


def _spread(vector: Value, product: Value) -> Value:
    return ops.view(
        vector, product.shape, [symbolic.axes(product.shape)[1 if _is_conv(product) else -1]]
    )
