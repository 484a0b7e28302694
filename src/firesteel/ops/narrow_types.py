"""Conversions to and from the types of 8 bits or fewer that kernels only move.

Each element is one byte, with its code in the low bits. The conversions are composed from integer
and float arithmetic, so a back end knows nothing about these formats.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes
from firesteel.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType
from firesteel.errors import ModelError, UnsupportedError
from firesteel.graph import Value, builder
from firesteel.ops.elementwise import bitcast, cast, equal, is_nan, maximum, minimum, rint, where


@dataclass(frozen=True)
class _Format:
    """A float with a sign, an exponent, a mantissa and subnormal numbers."""

    exponent: int
    mantissa: int
    bias: int
    largest: int  # The code of the largest finite number.
    nan: int | None = None  # The code of NaN. In the "fnuz" formats it is that of -0.
    infinity: int | None = None

    @property
    def sign(self) -> int:
        return 1 << (self.exponent + self.mantissa)


_FLOATS = {
    "float8_e4m3fn": _Format(4, 3, bias=7, largest=0x7E, nan=0x7F),
    "float8_e4m3fnuz": _Format(4, 3, bias=8, largest=0x7F, nan=0x80),
    "float8_e5m2": _Format(5, 2, bias=15, largest=0x7B, nan=0x7E, infinity=0x7C),
    "float8_e5m2fnuz": _Format(5, 2, bias=16, largest=0x7F, nan=0x80),
    "float6_e2m3fn": _Format(2, 3, bias=1, largest=0x1F),
    "float6_e3m2fn": _Format(3, 2, bias=3, largest=0x1F),
    "float4_e2m1fn": _Format(2, 1, bias=1, largest=0x7),
}
_INTEGERS = ("int4", "uint4", "int2", "uint2")

# Code `n` of this format is 2 ** (n - 127), and the last one is NaN.
_POWER_OF_TWO = "float8_e8m0fnu"
_POWER_BIAS, _POWER_NAN = 127, 0xFF


def integer_range(dtype: DType) -> tuple[int, int] | None:
    """The lowest and highest value of an integer type, narrow or not. None for other types."""
    if not dtypes.is_integer(dtype) and dtype.name not in _INTEGERS:
        return None
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def convert(x: Value, dtype: DTypeLike, saturate: bool = True, round_mode: str = "up") -> Value:
    """A cast between any two number types, by ONNX's rules.

    With `saturate`, a number past an 8-bit float's range becomes its largest, not infinity or NaN.
    `round_mode` (up, down or nearest) is for float8_e8m0fnu. Other floats round to nearest even.
    """
    dtype = dtypes.of(dtype)
    if dtype == x.dtype:
        return x
    x = decode(x)
    if dtypes.is_arithmetic(dtype):
        return cast(x, dtype)
    if dtype.name in _INTEGERS:
        code = _encode_integer(x, dtype)
    elif dtype.name in _FLOATS:
        code = _encode_float(x, _FLOATS[dtype.name], saturate)
    elif dtype.name == _POWER_OF_TWO:
        code = _encode_power(x, saturate, round_mode)
    else:
        raise builder.failure(UnsupportedError, f"cannot cast to {dtype.name}").exception()
    return bitcast(cast(code, UINT8), dtype)


def decode(x: Value) -> Value:
    """The same numbers in a type that kernels compute with: float32 or int8 for a narrow one."""
    if dtypes.is_arithmetic(x.dtype):
        return x
    if x.dtype.name in _INTEGERS:
        limits = ml_dtypes.iinfo(x.dtype)
        # Counting from the lowest value extends the sign, whatever the unused bits hold.
        return ((bitcast(x, INT8) - limits.min) & (limits.max - limits.min)) + limits.min
    if x.dtype.name in _FLOATS:
        return _decode_float(cast(bitcast(x, UINT8), INT32), _FLOATS[x.dtype.name])
    if x.dtype.name == _POWER_OF_TWO:
        code = cast(bitcast(x, UINT8), INT32)
        # Code 0 is subnormal in float32: the highest bit of its mantissa.
        number = bitcast(maximum(code << 23, 1 << 22), FLOAT32)
        return where(equal(code, _POWER_NAN), np.nan, number)
    raise builder.failure(UnsupportedError, f"cannot cast from {x.dtype.name}").exception()


def _decode_float(code: Value, form: _Format) -> Value:
    magnitude = code & (form.sign - 1)
    normal = bitcast((magnitude << (23 - form.mantissa)) + ((127 - form.bias) << 23), FLOAT32)
    subnormal = cast(magnitude, FLOAT32) * 2.0 ** (1 - form.bias - form.mantissa)
    number = where(magnitude < (1 << form.mantissa), subnormal, normal)
    if form.nan is not None:
        missing = equal(code, form.nan) if form.nan == form.sign else magnitude > form.largest
        number = where(missing, np.nan, number)
    if form.infinity is not None:
        number = where(equal(magnitude, form.infinity), np.inf, number)
    return where(code >= form.sign, -number, number)


def _encode_integer(x: Value, dtype: DType) -> Value:
    limits = ml_dtypes.iinfo(dtype)
    if dtypes.is_float(x.dtype):
        # ONNX leaves a float that is out of range undefined. ml_dtypes gives 0.
        x = where((x > limits.min - 1) & (x < limits.max + 1), x, 0)
    return cast(x, INT32) & (limits.max - limits.min)


def _encode_float(x: Value, form: _Format, saturate: bool) -> Value:
    # Narrowing float64 first would round twice.
    wide, integer = (FLOAT64, INT64) if x.dtype == FLOAT64 else (FLOAT32, INT32)
    x, source = cast(x, wide), np.finfo(wide)
    bias = source.maxexp - 1
    magnitude = minimum(abs(x), 2.0 ** ((1 << form.exponent) - form.bias))
    lowest = bias + 1 - form.bias  # Subnormal numbers share the spacing of this exponent.
    exponent = maximum(bitcast(magnitude, integer) >> source.nmant, lowest)
    steps_per_unit = bitcast((2 * bias + form.mantissa - exponent) << source.nmant, wide)
    # The steps include the leading 1, so a mantissa that rounds up carries into the exponent.
    code = ((exponent - lowest) << form.mantissa) + cast(rint(magnitude * steps_per_unit), integer)
    overflow = form.largest if saturate else form.infinity or form.nan or form.largest
    code = where(code > form.largest, overflow, code)
    negative = bitcast(x, integer) < 0
    if form.nan is None:
        # ONNX leaves NaN undefined here. ml_dtypes gives the zero of the opposite sign.
        code, negative = where(is_nan(x), 0, code), negative ^ is_nan(x)
    else:
        code = where(is_nan(x), form.nan, code)
    if form.nan == form.sign:
        negative = negative & (code > 0)
    return where(negative, code | form.sign, code)


def _encode_power(x: Value, saturate: bool, round_mode: str) -> Value:
    # The smallest code is subnormal in float32, so its exponent is read from a float64.
    magnitude, source = abs(cast(x, FLOAT64)), np.finfo(FLOAT64)
    unit = 1 << source.nmant
    carries = {"down": 0, "nearest": unit // 2, "up": unit - 1}
    if round_mode not in carries:
        message = f"round_mode is {round_mode!r}, not up, down or nearest"
        raise builder.failure(ModelError, message).exception()
    inside = minimum(maximum(magnitude, 2.0**-_POWER_BIAS), 2.0**_POWER_BIAS)
    exponent = (bitcast(inside, INT64) + carries[round_mode]) >> source.nmant
    valid = equal(magnitude, magnitude if saturate else inside)
    return where(valid, exponent - (source.maxexp - 1) + _POWER_BIAS, _POWER_NAN)
