"""Algebraic simplification. By default NaN, infinities and the sign of zero keep their meaning."""

import math

import numpy as np

from firesteel import dtypes, ops
from firesteel.graph import Primitive, Value
from firesteel.graph.primitives import Map
from firesteel.passes.matching import applied, uniform

_MAX_MULTIPLIED_POWER = 4


def identities(primitive: Primitive, *inputs: Value) -> Value | None:
    if not isinstance(primitive, Map):
        return None
    function, numbers = primitive.function, [uniform(x) for x in inputs]
    if function == "where":
        if numbers[0] is not None or inputs[1] is inputs[2]:
            return inputs[1 if numbers[0] else 2]
        return None
    if function in ("not", "neg") and (inner := applied(inputs[0], function)):
        return inner[0]
    for kept, number in enumerate(reversed(numbers) if len(inputs) == 2 else ()):
        is_in_place = kept == 0 or function in ("add", "mul", "and", "or")
        if number is not None and is_in_place and _is_neutral(function, number):
            return inputs[kept]
    if function == "div" and dtypes.is_float(primitive.dtype) and numbers[1] is not None:
        if abs(math.frexp(numbers[1])[0]) == 0.5 and 2.0**-14 <= abs(numbers[1]) <= 2.0**14:
            return inputs[0] * (1 / float(numbers[1]))
    return None


def _is_neutral(function: str, number: np.generic) -> bool:
    if number.dtype == dtypes.BOOL:
        return function == ("and" if number else "or")
    if function in ("add", "sub"):
        # -0.0 + 0.0 is 0.0, so the float that changes nothing when added is -0.0.
        is_negative = math.copysign(1, number) < 0
        return number == 0 and (
            dtypes.is_integer(number.dtype) or is_negative == (function == "add")
        )
    return function in ("mul", "div") and number == 1


def powers(primitive: Primitive, *inputs: Value) -> Value | None:
    """Small whole powers as products, and square roots as such."""
    if not isinstance(primitive, Map) or primitive.function != "pow":
        return None
    if (exponent := uniform(inputs[1])) is None:
        return None
    x = result = ops.widen(inputs[0])
    if abs(exponent) == 0.5:
        result = ops.where(ops.equal(x, -math.inf), math.inf, abs(ops.sqrt(x)))
    elif exponent == -1 or exponent in range(1, _MAX_MULTIPLIED_POWER + 1):
        for _ in range(int(exponent) - 1):
            result = result * x
    else:
        return None
    return ops.cast(1 / result if exponent < 0 else result, primitive.dtype)


def casts(primitive: Primitive, *inputs: Value) -> Value | None:
    """Drop a cast there and back, if the type in between holds every value."""
    if isinstance(primitive, Map) and primitive.function == "cast":
        for original in applied(inputs[0], "cast"):
            between = inputs[0].dtype
            # NumPy also counts int64 to float64 as safe.
            is_exact = np.can_cast(original.dtype, between) and original.dtype.itemsize < 8
            if original.dtype == primitive.dtype and is_exact:
                return original
    return None


def unsafe_math(primitive: Primitive, *inputs: Value) -> Value | None:
    """Rules that hold for finite numbers only, ignore the sign of zero, or round differently."""
    if not isinstance(primitive, Map) or len(inputs) != 2 or not dtypes.is_float(primitive.dtype):
        return None
    function, numbers = primitive.function, [uniform(x) for x in inputs]
    if (function == "mul" and 0 in numbers) or (function == "sub" and inputs[0] is inputs[1]):
        return ops.full(inputs[0].shape, 0, primitive.dtype)
    if function == "add" and 0 in numbers:
        return inputs[1 - numbers.index(0)]
    if function == "div" and numbers[1]:
        return inputs[0] * (1 / float(numbers[1]))
    return None
