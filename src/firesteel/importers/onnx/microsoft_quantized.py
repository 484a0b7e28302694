"""The operators that ONNX Runtime's quantizers write."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from firesteel import dtypes, ops, symbolic
from firesteel.dtypes import FLOAT32, UINT8
from firesteel.graph import Value
from firesteel.importers.onnx.quantization import product_scale, qlinear_conv, requantize
from firesteel.importers.onnx.refusals import invalid, unsupported
from firesteel.importers.onnx.registry import microsoft
from firesteel.importers.onnx.standard import standard, standard_all
from firesteel.ops import projections, quantization
from firesteel.ops.block_weights import QuantizedWeights
from firesteel.ops.quantization import spread

_INT8_ACCURACY = 4


def real(x: Value, scale: Value, zero: Value | None) -> Value:
    """The numbers in a tensor that has one scale."""
    zero = None if zero is None else ops.reshape(zero, ())
    return quantization.dequantize(x, ops.reshape(scale, ()), zero)


def _stored(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    zero = None if zero is None else ops.reshape(zero, ())
    return quantization.quantize(y, ops.reshape(scale, ()), zero, like.dtype)


def _channels_first(function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return ops.move_axis(function(ops.move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


def _unary(
    name: str,
    x: Value,
    scale: Value,
    zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    function = partial(standard, name, **attributes)
    return _stored(
        _channels_first(function, real(x, scale, zero), channels_last), y_scale, y_zero, x
    )


def _binary(
    name: str,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    y = standard(name, real(a, a_scale, a_zero), real(b, b_scale, b_zero))
    return _stored(y, y_scale, y_zero, a)


for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"):
    microsoft(f"QLinear{_name}")(partial(_unary, _name))
for _name in ("Add", "Mul"):
    microsoft(f"QLinear{_name}")(partial(_binary, _name))


@microsoft("QLinearReduceMean")
def qlinear_reduce_mean(*inputs: Any, **attributes: Any) -> Value:
    return _unary("ReduceMean", *inputs, version=13, **attributes)


@microsoft("QLinearSoftmax")
def qlinear_softmax(*inputs: Any, axis: int = -1, **attributes: int) -> Value:
    # Its attribute `opset` says which Softmax it stands for.
    return _unary("Softmax", *inputs, version=attributes["opset"], axis=axis)


@microsoft("QLinearConcat")
def qlinear_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    parts = [real(*triples[n : n + 3]) for n in range(0, len(triples), 3)]
    return ops.concat([_stored(part, y_scale, y_zero, y_zero) for part in parts], axis)


@microsoft("QLinearWhere")
def qlinear_where(condition: Value, *operands: Value) -> Value:
    y_scale, y_zero = operands[6:]
    chosen = ops.where(condition, real(*operands[:3]), real(*operands[3:6]))
    return _stored(chosen, y_scale, y_zero, y_zero)


@microsoft("QLinearConv")
def qlinear_conv_in_layout(x: Value, *rest: Any, channels_last: int = 0, **window: Any) -> Value:
    return _channels_first(lambda x: qlinear_conv(x, *rest, **window), x, channels_last)


@microsoft("NhwcMaxPool")
def nhwc_max_pool(x: Value, **window: Any) -> Value:
    return _channels_first(partial(standard, "MaxPool", **window), x, channels_last=1)


@microsoft("QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = ops.transpose(a) if transA else a, ops.transpose(b) if transB else b
    sums = quantization.matmul(a, b, a_zero, b_zero)
    if c is not None:
        sums = sums + ops.broadcast_to(c, sums.shape)
    scale = product_scale(a_scale * alpha, b_scale)
    if y_scale is None:
        return ops.cast(sums, FLOAT32) * scale
    return requantize(sums, scale, y_scale, ops.constant(0, a.dtype) if y_zero is None else y_zero)


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = ops.cast(quantization.matmul(a, b, a_zero, b_zero), FLOAT32)
    # Unlike QLinearMatMul's, these scales may be any that broadcast against the product.
    y = sums * (ops.widen(a_scale) * ops.widen(b_scale))
    return ops.cast(y if bias is None else y + ops.widen(bias), a_scale.dtype)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    stored, scale, zero = quantization.quantize_dynamically(a)
    return matmul_integer_to_float(stored, b, scale, b_scale, zero, b_zero, bias)


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value, w: Value, r: Value, *rest: Any, **attributes: Any
) -> Sequence[Value]:
    """Only the weights are quantized. ONNX Runtime also rounds each step's input and state to 8
    bits, which the operator does not specify, so this is closer than it to the original model."""
    *states, w_scale, w_zero, r_scale, r_zero = rest

    def weights(stored: Value, scale: Value, zero: Value) -> Value:
        scale, zero = (ops.reshape(p, (stored.shape[0], 1, -1)) for p in (scale, zero))
        return ops.move_axis(quantization.dequantize(stored, scale, zero), 1, 2)

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return standard_all("LSTM", x, w, r, *states, count=3, **attributes)


@microsoft("MatMulNBits")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # The least precision that it allows for `a`.
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked or bits not in (2, 4, 8):
        raise unsupported("its weights must have 2, 4 or 8 bits, and must not be packed for a GPU")
    blocks = symbolic.ceil_div(K, block_size)
    packed = ops.reshape(packed, (N, blocks * block_size * bits // 8))
    if zeros is not None and zeros.dtype == UINT8:
        rows = ops.reshape(zeros, (N, symbolic.ceil_div(blocks * bits, 8)))
        zeros = ops.narrow(quantization.unpack(rows, bits), 1, 0, blocks)
    scales = ops.reshape(scales, (N, blocks))
    zeros = None if zeros is None else ops.reshape(zeros, (N, blocks))
    if groups is None:
        weight = QuantizedWeights(packed, scales, K, bits, block_size, zeros)
        return projections.linear(a, weight, bias, round_inputs=accuracy_level == _INT8_ACCURACY)
    zeros = ops.full((N, blocks), 1 << (bits - 1), UINT8) if zeros is None else zeros
    scales, zeros = (ops.take(table, groups[:K], 1) for table in (scales, zeros))
    weights = quantization.dequantize(quantization.unpack(packed, bits)[:, :K], scales, zeros)
    return projections.linear(a, ops.cast(weights, a.dtype), bias)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    gathered, blocked = (ops.normalize_axis(n, data.rank) for n in (gather_axis, quantize_axis))
    is_packed, count = data.dtype == UINT8, data.shape[gathered]
    if is_packed and bits < 8 and gathered in (blocked, data.rank - 1):
        raise invalid("it cannot gather along an axis whose elements share bytes or blocks")
    # An index that is out of range gives zeros.
    flat = ops.cast(ops.reshape(indices, [indices.size]), dtypes.INT64)
    inside = (flat >= -count) & (flat < count)
    flat = ops.where(inside, ops.where(flat < 0, flat + count, flat), 0)
    block = block_size or data.shape[blocked]
    if not isinstance(block, int):
        raise unsupported("its block size is not known")

    # Only the rows that are picked get unpacked, so a table of embeddings stays small.
    codes = ops.take(data, flat, gathered)
    codes = quantization.unpack(codes, bits) if is_packed else codes

    def picked(table: Value) -> Value:
        if table.shape[gathered] == 1:
            return table
        return ops.take(table, flat // block if gathered == blocked else flat, gathered)

    offsets = None if zeros is None else picked(zeros)
    if is_packed and offsets is None:
        offsets = ops.full([1] * data.rank, 1 << (bits - 1), UINT8)
    elif is_packed and offsets is not None and bits < 8:
        offsets = quantization.unpack(offsets, bits)[..., : scales.shape[-1]]
    each = partial(
        spread, shape=codes.shape, axis=blocked, block=1 if gathered == blocked else block
    )
    rows = quantization.dequantize(
        codes, each(picked(scales)), None if offsets is None else each(offsets)
    )
    rows = ops.where(spread(inside, rows.shape, gathered), rows, 0)
    shape = (*rows.shape[:gathered], *indices.shape, *rows.shape[gathered + 1 :])
    return ops.reshape(ops.cast(rows, scales.dtype), shape)
