"""The scalar functions of the graph, as vector code.

A register holds a 16-bit float as the float32 of the same value, and a type with no arithmetic as
the unsigned integer of the same bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from firesteel import dtypes, lang
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT16, UINT32, DType
from firesteel.lang import Number, bitcast, cast, instructions, math, select

_OPERATORS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": operator.abs,
    "where": select,
}
_VECTOR_MATH: dict[str, Any] = {
    f.__name__: f
    for f in (
        math.exp,
        math.log,
        math.tanh,
        math.erf,
        math.sin,
        math.cos,
        math.asin,
        math.acos,
        math.atan,
        math.pow,
        math.fmod,
    )
}


def in_memory(dtype: DType) -> DType:
    """The type that loads and stores see."""
    is_plain = dtypes.is_arithmetic(dtype) and not dtypes.is_half(dtype)
    return dtype if is_plain else np.dtype(f"u{dtype.itemsize}")


def in_register(dtype: DType) -> DType:
    return FLOAT32 if dtypes.is_half(dtype) else in_memory(dtype)


def from_memory(bits: Number, dtype: DType, target: Target) -> Number:
    if dtype != FLOAT16:
        return bitcast(cast(bits, UINT32) << 16, FLOAT32) if dtypes.is_half(dtype) else bits
    if target.converts_float16:
        return cast(bitcast(bits, FLOAT16), FLOAT32)
    wide = cast(bits, UINT32)
    shifted = (wide & 0x7FFF) << 13
    finite = bitcast(bitcast(shifted, FLOAT32) * 2.0**112, UINT32)
    magnitude = select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return bitcast(magnitude | (wide & 0x8000) << 16, FLOAT32)


def to_memory(x: Number, dtype: DType, target: Target) -> Number:
    """The bits to store. A 16-bit float is rounded to nearest, ties to even."""
    if not dtypes.is_half(dtype):
        return x
    if dtype == FLOAT16 and target.converts_float16:
        return bitcast(cast(x, FLOAT16), UINT16)
    bits = bitcast(x, UINT32)
    if dtype != FLOAT16:
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return cast(select(x != x, bits >> 16 | 0x40, rounded), UINT16)
    size = bits & 0x7FFFFFFF
    normal = lang.minimum((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    subnormal = bitcast(abs(x) + 0.5, UINT32) & 0x7FF  # The addition does the rounding.
    magnitude = select(x != x, 0x7E00, select(abs(x) < 2.0**-14, subnormal, normal))
    return cast(magnitude | (bits >> 16 & 0x8000), UINT16)


def apply(
    function: str, dtype: DType, source: DType, operands: Sequence[Number], target: Target
) -> Number:
    """`graph.functions.compute`, from operands of type `source` to a result of type `dtype`."""
    if function == "bitcast":
        return from_memory(
            _reinterpret(to_memory(operands[0], source, target), dtype), dtype, target
        )
    is_cast = function == "cast"
    result = _convert(operands[0], dtype, target) if is_cast else compute(function, *operands)
    if dtypes.is_half(dtype) and function != "where":
        return from_memory(to_memory(result, dtype, target), dtype, target)
    return result


def _reinterpret(bits: Number, dtype: DType) -> Number:
    return (cast if BOOL in (bits.dtype, dtype) else bitcast)(bits, in_memory(dtype))


def _convert(x: Number, dtype: DType, target: Target) -> Number:
    if x.dtype == FLOAT32 and dtype in (INT32, dtypes.INT8, dtypes.UINT8):
        # Past the range of int32, the low byte is 0 either way.
        return cast(instructions.cvttps2dq(target.features, x), dtype)
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        via = dtype if dtype in (INT32, dtypes.UINT64) else INT64
        return cast(instructions.to_integer(x, via), dtype)
    if dtype == FLOAT16 and x.dtype == FLOAT64:
        # Rounding twice could turn a near tie into a tie. An odd last bit records the difference.
        near = cast(x, FLOAT32)
        bits = bitcast(near, UINT32) - cast(abs(cast(near, FLOAT64)) > abs(x), UINT32)
        return select(cast(near, FLOAT64) != x, bitcast(bits | 1, FLOAT32), near)
    return cast(x, in_register(dtype))


def compute(function: str, *operands: Number) -> Number:
    """A function of `graph.functions.FUNCTIONS` on registers."""
    if function in _OPERATORS:
        return _OPERATORS[function](*operands)
    if function in ("min", "max"):
        return _extreme(function, *operands)
    if function in ("shift_left", "shift_right"):
        return _shift(function, *operands)
    if not dtypes.is_float(operands[0].dtype):
        return _divide(function, *operands)
    if function in ("sqrt", "floor", "ceil", "trunc", "round"):
        return lang.unary(function, operands[0])
    if function == "div":
        return operands[0] / operands[1]
    alike = [lang.splat(x, max(x.lanes for x in operands)) for x in operands]
    function = "fmod" if function == "rem" else function
    if function in (_VECTOR_MATH if operands[0].dtype == FLOAT32 else ("exp", "tanh")):
        return _VECTOR_MATH[function](*alike)
    return math.library(function, *alike)


def _extreme(function: str, a: Number, b: Number) -> Number:
    if a.constant is not None:
        a, b = b, a
    picked = (lang.minimum if function == "min" else lang.maximum)(a, b)
    # That passes on a NaN in `a` alone, which is enough for ReLU and clipping.
    is_number = b.constant is not None and not np.isnan(b.constant).any()
    if is_number or not dtypes.is_float(a.dtype):
        return picked
    return _or_nan(picked, b != b)


def extreme_of_parts(function: str, total: Number, x: Number) -> Number:
    """The min or max of floats: of `total`, and of each part of `x` that is as long."""
    pick = lang.minimum if function == "min" else lang.maximum
    parts = [lang.part(x, first, total.lanes) for first in range(0, x.lanes, total.lanes)]
    # One instruction looks for a NaN in two vectors.
    pairs = zip(parts[::2], parts[::-2], strict=True)
    has_nan = functools.reduce(operator.or_, ((a != a) | (b != b) for a, b in pairs))
    return _or_nan(pick(total, lang.across(pick, x, total.lanes)), has_nan)


def _or_nan(x: Number, is_nan: Number) -> Number:
    """All ones are a NaN, and a comparison gives them. A choice would cost a slower blend."""
    bits = bitcast(x, f"int{8 * x.dtype.itemsize}")
    return bitcast(bits | -cast(is_nan, bits.dtype), x.dtype)


def _shift(function: str, x: Number, count: Number) -> Number:
    width = 8 * x.dtype.itemsize
    fits = (count >= 0) & (count < width)
    count = select(fits, count, width - 1)
    if function == "shift_right" and x.dtype.kind == "i":
        return x >> count
    return select(fits, x << count if function == "shift_left" else x >> count, 0)


def _divide(function: str, a: Number, b: Number) -> Number:
    """Integer division that never traps: by zero, nor of the lowest value by -1."""
    negates = (b == -1) if b.dtype.kind == "i" else lang.number(False)
    divisor = select((b == 0) | negates, 1, b)
    if a.dtype.itemsize <= 4 and divisor.lanes > 1:
        # Only floats divide in vectors. In float64, no rounding can reach the next integer.
        wide = INT64 if a.dtype == UINT32 else INT32
        quotient = cast(cast(cast(a, FLOAT64) / cast(divisor, FLOAT64), wide), a.dtype)
        result = quotient if function == "div" else a - quotient * divisor
    else:
        result = lang.binary(function, a, divisor)
    return select(b == 0, 0, select(negates, -result, result))
