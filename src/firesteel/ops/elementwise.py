"""Elementwise operators, with NumPy's broadcasting. A Python number takes the other operand's
type; tensors of different types never mix."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes
from firesteel.errors import DataError, ModelError
from firesteel.graph import Value, builder, constant, emit
from firesteel.graph.functions import FUNCTIONS
from firesteel.graph.primitives import Check, Map
from firesteel.ops.sizes import from_sizes
from firesteel.ops.views import broadcast
from firesteel.symbolic import Expr


def tensors(*operands: Any) -> list[Value]:
    """Tensors of one type from tensors, arrays, numbers and sizes."""
    typed = [x.dtype for x in operands if isinstance(x, Value | np.ndarray | np.generic)]
    if len({x.dtype for x in operands if isinstance(x, Value)}) > 1:
        message = f"the operands must have one type, not {' and '.join(t.name for t in typed)}"
        raise builder.failure(ModelError, message).exception()
    plain = dtypes.FLOAT32 if any(isinstance(x, float) for x in operands) else dtypes.INT64
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), typed[0] if typed else plain)
    return [x if isinstance(x, Value) else _tensor(x, dtype) for x in operands]


def _tensor(x: Any, dtype: np.dtype) -> Value:
    if isinstance(x, float) and dtypes.is_integer(dtype) and not x.is_integer():
        message = f"{x} is not an integer, but the other operand is {dtype.name}. Cast it first"
        raise builder.failure(ModelError, message).exception()
    if isinstance(x, np.ndarray | np.generic) and dtype.kind in "biu" and x.dtype != dtype:
        with np.errstate(invalid="ignore"):
            if not np.array_equal(x.astype(dtype), x):
                message = f"{dtype.name} cannot hold this {x.dtype.name} operand. Cast one of them"
                raise builder.failure(ModelError, message).exception()
    return from_sizes(x, dtype) if isinstance(x, Expr) else constant(x, dtype)


def apply(name: str, *operands: Any) -> Value:
    """A function of `graph.functions.FUNCTIONS`."""
    function, values = FUNCTIONS[name], tensors(*operands)
    dtype = values[0].dtype
    if not function.takes(dtype):
        raise builder.failure(ModelError, f"{name} does not take {dtype.name}").exception()
    return emit(Map(name, dtypes.BOOL if function.compares else dtype), *broadcast(*values))


def _named(name: str) -> Callable[..., Value]:
    return lambda *operands: apply(name, *operands)


add, subtract, multiply = _named("add"), _named("sub"), _named("mul")
minimum, maximum = _named("min"), _named("max")
equal, less, less_equal = _named("equal"), _named("less"), _named("less_equal")
floor, ceil, trunc, rint = _named("floor"), _named("ceil"), _named("trunc"), _named("round")
sqrt, exp, log, tanh, erf = map(_named, ("sqrt", "exp", "log", "tanh", "erf"))
sin, cos = _named("sin"), _named("cos")


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Convert between arithmetic types. Floats round to nearest, and toward zero into integers."""
    dtype = dtypes.of(dtype)
    if dtype != x.dtype and not (dtypes.is_arithmetic(dtype) and dtypes.is_arithmetic(x.dtype)):
        raise builder.failure(ModelError, f"cannot cast {x.dtype} to {dtype}").exception()
    return x if dtype == x.dtype else emit(Map("cast", dtype), x)


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    """The same bits as another type of the same width."""
    dtype = dtypes.of(dtype)
    if dtype.itemsize != x.dtype.itemsize:
        raise builder.failure(ModelError, f"cannot read {x.dtype} as {dtype}").exception()
    return x if dtype == x.dtype else emit(Map("bitcast", dtype), x)


def widen(x: Value) -> Value:
    """A 16-bit float as float32, and anything else as it is."""
    return cast(x, dtypes.accumulator(x.dtype))


def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = tensors(a, b)
    return emit(Map("where", a.dtype), *broadcast(cast(condition, dtypes.BOOL), a, b))


def check(x: Value, valid: Value, *message: Any) -> Value:
    """`x`, an integer tensor. The run fails if it is not valid anywhere. The message may hold
    sizes, and `graph.core.VALUE` for the element at fault."""
    x, valid = broadcast(x, valid)
    if valid.data is not None and valid.data.all():
        return x
    return emit(Check(builder.failure(DataError, *message)), x, valid)


def _divisor(b: Value) -> Value:
    if dtypes.is_integer(b.dtype):
        return check(b, ~equal(b, 0), "an integer is divided by zero")
    return b


def divide(a: Any, b: Any) -> Value:
    """`a / b`. Integers round toward zero, and a zero divisor fails the run."""
    a, b = tensors(a, b)
    return apply("div", a, _divisor(b))


def fmod(a: Any, b: Any) -> Value:
    """The remainder that has the sign of `a`."""
    a, b = tensors(a, b)
    return apply("rem", a, _divisor(b))


def mod(a: Any, b: Any) -> Value:
    """The remainder that has the sign of `b`, as Python's `%`."""
    a, b = tensors(a, b)
    rest = fmod(a, b)
    return where(~equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_divide(a: Any, b: Any) -> Value:
    a, b = tensors(a, b)
    return divide(a - mod(a, b), b) if dtypes.is_integer(a.dtype) else floor(a / b)


def power(x: Any, exponent: Any) -> Value:
    """`x ** exponent`, for floats."""
    return apply("pow", x, exponent)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def clip(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def relu(x: Value) -> Value:
    return maximum(x, 0)


def sigmoid(x: Value) -> Value:
    return cast(1 / (1 + exp(-widen(x))), x.dtype)
