"""Quantization, and the products of quantized tensors. Integer sums are exact."""

from collections.abc import Sequence
from typing import Any

from firesteel import dtypes, ops
from firesteel.dtypes import FLOAT32
from firesteel.graph import Value
from firesteel.importers.onnx.linear import conv
from firesteel.importers.onnx.refusals import invalid, unsupported
from firesteel.importers.onnx.registry import element_type, microsoft, operator
from firesteel.ops import gguf, narrow_types, quantization
from firesteel.ops.quantization import of_columns, of_rows, spread


@microsoft("QuantizeLinear")
@operator("QuantizeLinear", since=10)
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtypes.UINT8 if zero is None else zero.dtype
    if output_dtype:
        dtype = element_type(output_dtype)
    if zero is not None and zero.dtype != dtype:
        raise invalid(f"output_dtype is {dtype.name}, but the zero point is {zero.dtype.name}")
    working = element_type(precision) if precision else scale.dtype
    working = working if dtypes.is_float(working) else FLOAT32
    scale = spread(narrow_types.convert(scale, working), x.shape, axis, block_size)
    zero = None if zero is None else spread(zero, x.shape, axis, block_size)
    return quantization.round_to(ops.cast(x, working) / scale, zero, dtype, bool(saturate))


@microsoft("DequantizeLinear")
@operator("DequantizeLinear", since=10)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    zero = None if zero is None else spread(zero, x.shape, axis, block_size)
    real = quantization.dequantize(x, spread(scale, x.shape, axis, block_size), zero)
    return ops.cast(real, dtype if dtypes.is_float(dtype) else FLOAT32)


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Value) -> Sequence[Value]:
    return quantization.quantize_dynamically(x)


@operator("DequantizePacked", since=29)
def dequantize_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    family, _, name = format.partition(":")
    if family != "gguf":
        raise unsupported(f"the format {format!r} is not GGUF's")
    return ops.cast(gguf.decode(x, name, shape), element_type(output_dtype))


@microsoft("MatMulInteger16")
@operator("MatMulInteger", since=10)
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    product = quantization.matmul(a, b, a_zero, b_zero)
    return ops.cast(product, dtypes.UINT32) if a.dtype == b.dtype == dtypes.UINT16 else product


def requantize(sums: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """Store sums whose unit is `scale`. The two scales make one factor, so this rounds once."""
    factor = scale / ops.widen(ops.reshape(y_scale, ()))
    steps = ops.cast(sums, FLOAT32) * ops.broadcast_to(factor, sums.shape)
    return quantization.round_to(steps, ops.reshape(y_zero, ()), y_zero.dtype)


def product_scale(a_scale: Value, b_scale: Value) -> Value:
    return ops.widen(of_rows(a_scale)) * ops.widen(of_columns(b_scale))


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    sums = quantization.matmul(a, b, a_zero, b_zero)
    return requantize(sums, product_scale(a_scale, b_scale), y_scale, y_zero)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **window: Any
) -> Value:
    # The zero point goes first, so that the padding is a real 0.
    x = quantization.centre(x, None if x_zero is None else ops.reshape(x_zero, ()))
    w = quantization.centre(w, None if w_zero is None else spread(w_zero, w.shape, 0))
    return conv(x, w, **window)


@operator("QLinearConv", since=10)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    sums = conv_integer(x, w, x_zero, w_zero, **window)
    if bias is not None:
        sums = sums + spread(bias, sums.shape, 1)
    scale = ops.reshape(x_scale, ()) * spread(w_scale, sums.shape, 1)
    return requantize(sums, scale, y_scale, y_zero)
