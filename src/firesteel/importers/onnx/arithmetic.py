"""Elementwise arithmetic, comparisons, logic and casts."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from firesteel import dtypes, ops
from firesteel.graph import Value
from firesteel.importers.onnx import strings
from firesteel.importers.onnx.refusals import choice
from firesteel.importers.onnx.registry import element_type, operator
from firesteel.ops import narrow_types
from firesteel.ops.activations import in_float32, tanh_or_mish_gate

# Up to this exponent, multiplying is faster than `pow` and loses under 2 ULP.
_SMALL_POWER = 4
# A base other than 0, 1 and -1 overflows every integer type at an exponent with more bits.
_EXPONENT_BITS = 6


def _unary(name: str, function: Callable[[Value], Value]) -> None:
    operator(name)(lambda x: function(x))


def _binary(name: str, function: Callable[[Value, Value], Value]) -> None:
    def before_numpy_broadcasting(
        a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None
    ) -> Value:
        if broadcast and axis is not None:
            b = ops.unsqueeze(b, range(b.rank, a.rank - ops.normalize_axis(axis, a.rank)))
        return function(a, b)

    operator(name)(before_numpy_broadcasting)
    operator(name, since=7)(lambda a, b: function(a, b))


for _name in (
    *("Abs", "Neg", "Not", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
):
    _unary(_name, partial(ops.apply, _name.lower()))
for _name in ("Add", "Sub", "Mul", "And", "Or", "Xor"):
    _binary(_name, partial(ops.apply, _name.lower()))
for _name in ("And", "Or", "Xor"):
    _binary(f"Bitwise{_name}", partial(ops.apply, _name.lower()))
_unary("Tanh", tanh_or_mish_gate)
_unary("BitwiseNot", lambda x: ~x)
_unary("Reciprocal", lambda x: 1 / x)
_binary("Div", ops.divide)
_binary("Less", ops.less)
_binary("LessOrEqual", ops.less_equal)
_binary("Greater", lambda a, b: b < a)
_binary("GreaterOrEqual", lambda a, b: b <= a)


def _equal(a: Value, b: Value) -> Value:
    return strings.equal(a, b) if a.dtype == dtypes.OBJECT else ops.equal(a, b)


_binary("Equal", _equal)


@operator("Erf")
def erf(x: Value) -> Value:
    return ops.erf(x) if dtypes.is_float(x.dtype) else ops.cast(erf(ops.cast(x, "f8")), x.dtype)


@operator("Sign")
def sign(x: Value) -> Value:
    steps = ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)
    return ops.where(ops.is_nan(x), x, steps) if dtypes.is_float(x.dtype) else steps


def _as_float(x: Value) -> Value:
    return x if dtypes.is_float(x.dtype) else narrow_types.convert(x, dtypes.FLOAT32)


@operator("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.is_nan(_as_float(x))


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = _as_float(x)
    if detect_negative and detect_positive:
        return ops.equal(abs(x), np.inf)
    return ops.equal(x, np.inf if detect_positive else -np.inf if detect_negative else np.nan)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    if fmod:
        return ops.fmod(a, b)
    rest = ops.mod(a, b)
    if not dtypes.is_float(a.dtype):
        return rest
    return ops.where(ops.equal(rest, 0), ops.where(b < 0, np.array(-0.0, a.dtype), 0), rest)


@operator("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    return x << count if choice(direction, ("LEFT", "RIGHT"), "direction") == "LEFT" else x >> count


@in_float32
def _power(x: Value, exponent: Value) -> Value:
    scalar = ops.reshape(exponent, ()).data if exponent.size == 1 else None
    known = np.nan if scalar is None else scalar.item()
    if known in range(1, _SMALL_POWER + 1):
        square = x * x if known > 1 else x
        result = square * square if known == 4 else square * x if known == 3 else square
        return ops.broadcast(result, exponent)[0]
    if not dtypes.is_float(x.dtype):
        if dtypes.is_integer(exponent.dtype):
            return _integer_power(x, ops.cast(exponent, dtypes.INT64))
        return ops.cast(ops.cast(x, dtypes.FLOAT64) ** ops.cast(exponent, dtypes.FLOAT64), x.dtype)
    if known == 0.5:
        # Unlike the square root, the power is positive at -0 and at minus infinity.
        root = ops.where(ops.equal(x, -np.inf), np.inf, abs(ops.sqrt(x)))
        return ops.broadcast(root, exponent)[0]
    return x ** ops.cast(exponent, x.dtype)


def _integer_power(x: Value, exponent: Value) -> Value:
    """By squaring, as floats would lose the low bits. A negative power rounds toward zero."""
    is_small = (exponent >= 0) & (exponent < 2**_EXPONENT_BITS)
    bits = ops.where(is_small, exponent, (exponent & 1) + (2**_EXPONENT_BITS - 2))
    result, square = ops.constant(1, x.dtype), x
    for bit in range(_EXPONENT_BITS):
        result = ops.where(bits & (1 << bit), result * square, result)
        square = square * square
    return ops.where((exponent < 0) & ~ops.equal(abs(x), 1), 0, result)


_binary("Pow", _power)


@operator("Min")
def minimum(*operands: Value) -> Value:
    return reduce(ops.minimum, operands)


@operator("Max")
def maximum(*operands: Value) -> Value:
    return reduce(ops.maximum, operands)


@operator("Sum")
@in_float32
def total(*operands: Value) -> Value:
    return reduce(ops.add, operands)


@operator("Mean")
@in_float32
def mean(*operands: Value) -> Value:
    return reduce(ops.add, operands) / len(operands)


@operator("Clip")
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    with np.errstate(over="ignore"):
        return ops.clip(x, min, max)


@operator("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    low, high = (None if end is None else ops.reshape(end, ()) for end in (low, high))
    return ops.clip(x, low, high)


@operator("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


def _convert(x: Value, dtype: dtypes.DType, saturate: int, round_mode: str) -> Value:
    convert = strings.cast if dtypes.OBJECT in (x.dtype, dtype) else narrow_types.convert
    return convert(x, dtype, bool(saturate), round_mode)


@operator("Cast")
def cast(x: Value, *, to: Any, saturate: int = 1, round_mode: str = "up") -> Value:
    code = ir.DataType[to] if isinstance(to, str) else to  # A name, before opset 6.
    return _convert(x, element_type(code), saturate, round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(x, like.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return ops.bitcast(x, element_type(to))
