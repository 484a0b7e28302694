"""The scalar functions that `Map` applies, each with its type rule and its NumPy meaning.

A back end implements exactly this table. Anything that can be composed from it without losing
accuracy belongs in `ops` instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import dtypes
from firesteel.dtypes import DType


@dataclass(frozen=True)
class Function:
    compute: Callable[..., Any]
    arity: int
    kinds: str  # Of the operands: b for bool, i for integers, f for floats.
    compares: bool = False
    cost: int = 1  # In vector instructions, roughly.

    def takes(self, dtype: DType) -> bool:
        kind = "f" if dtypes.is_float(dtype) else "i" if dtypes.is_integer(dtype) else "b"
        return dtypes.is_arithmetic(dtype) and kind in self.kinds


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not dtypes.is_integer(a.dtype):
        return a / b
    return (a - np.fmod(a, b)) // b


_erf = np.vectorize(math.erf, otypes=[np.float64])

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, 2, "if"),
    "sub": Function(np.subtract, 2, "if"),
    "mul": Function(np.multiply, 2, "if"),
    # Integers round toward zero, and both give 0 for a divisor of 0. `ops` checks for that.
    "div": Function(_divide, 2, "if", cost=6),
    "rem": Function(np.fmod, 2, "if", cost=20),
    # A NaN in either operand wins.
    "min": Function(np.minimum, 2, "bif"),
    "max": Function(np.maximum, 2, "bif"),
    "pow": Function(np.power, 2, "f", cost=100),
    "atan2": Function(np.arctan2, 2, "f", cost=100),
    "and": Function(np.bitwise_and, 2, "bi"),
    "or": Function(np.bitwise_or, 2, "bi"),
    "xor": Function(np.bitwise_xor, 2, "bi"),
    # A count outside the type's width shifts every bit out. Signed values keep their sign.
    "shift_left": Function(np.left_shift, 2, "i"),
    "shift_right": Function(np.right_shift, 2, "i"),
    "equal": Function(np.equal, 2, "bif", compares=True),
    "less": Function(np.less, 2, "bif", compares=True),
    "less_equal": Function(np.less_equal, 2, "bif", compares=True),
    "not": Function(np.invert, 1, "bi"),
    "neg": Function(np.negative, 1, "if"),
    "abs": Function(np.abs, 1, "if"),
    "floor": Function(np.floor, 1, "f"),
    "ceil": Function(np.ceil, 1, "f"),
    "trunc": Function(np.trunc, 1, "f"),
    "round": Function(np.rint, 1, "f"),  # Ties go to the even neighbour.
    "sqrt": Function(np.sqrt, 1, "f", cost=8),
    "exp": Function(np.exp, 1, "f", cost=16),
    "log": Function(np.log, 1, "f", cost=24),
    "tanh": Function(np.tanh, 1, "f", cost=20),
    "erf": Function(_erf, 1, "f", cost=20),
    "sin": Function(np.sin, 1, "f", cost=40),
    "cos": Function(np.cos, 1, "f", cost=40),
    "tan": Function(np.tan, 1, "f", cost=100),
    "asin": Function(np.arcsin, 1, "f", cost=24),
    "acos": Function(np.arccos, 1, "f", cost=24),
    "atan": Function(np.arctan, 1, "f", cost=24),
    "sinh": Function(np.sinh, 1, "f", cost=100),
    "cosh": Function(np.cosh, 1, "f", cost=100),
    "asinh": Function(np.arcsinh, 1, "f", cost=100),
    "acosh": Function(np.arccosh, 1, "f", cost=100),
    "atanh": Function(np.arctanh, 1, "f", cost=100),
    "expm1": Function(np.expm1, 1, "f", cost=100),
    "log1p": Function(np.log1p, 1, "f", cost=100),
}

REDUCTIONS = ("add", "mul", "min", "max")


def identity(function: str, dtype: DType) -> float:
    """The result of reducing no elements."""
    low, high = dtypes.extremes(dtype)
    return {"add": 0, "mul": 1, "min": high, "max": low}[function]


def convert(x: np.ndarray, dtype: DType) -> np.ndarray:
    """A cast. A float becomes an integer by way of int64, as on x86: toward zero and then
    wrapped, with NaN and anything past int64 counting as int64's lowest value. Into int32, those
    and anything past int32 give int32's lowest value."""
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        wide = x.astype(np.float64)
        via = dtype if dtype in (dtypes.INT32, dtypes.UINT64) else dtypes.INT64
        low, high = dtypes.extremes(via)
        fits = (np.trunc(wide) >= low) & (wide < float(high + 1))
        return np.where(fits, np.where(fits, wide, 0).astype(via), via.type(low)).astype(dtype)
    return x.astype(dtype)


def compute(function: str, dtype: DType, operands: list[np.ndarray]) -> np.ndarray:
    """Apply a function of the table, or where, cast or bitcast, for a result of type `dtype`."""
    with np.errstate(all="ignore"):
        if function == "where":
            return np.where(*operands)
        if function == "cast":
            return convert(operands[0], dtype)
        if function == "bitcast":
            return operands[0].view(dtype)
        wide = [x.astype(dtypes.accumulator(x.dtype), copy=False) for x in operands]
        return np.asarray(FUNCTIONS[function].compute(*wide)).astype(dtype, copy=False)
