"""Activation functions. Each computes a 16-bit float in float32, and rounds once."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from firesteel import dtypes
from firesteel.graph import Value
from firesteel.graph.primitives import Map
from firesteel.ops import views
from firesteel.ops.elementwise import (
    cast,
    clip,
    erf,
    exp,
    log,
    maximum,
    minimum,
    sigmoid,
    tanh,
    where,
    widen,
)

# From here on, tanh(softplus(x)) is 1 even in float64.
_MISH_IS_LINEAR = 20


def in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """Widen the 16-bit operands of a function, and give its result the first operand's type."""

    @wraps(function)
    def widened(*operands: Any, **options: Any) -> Value:
        wide = (widen(x) if isinstance(x, Value) else x for x in operands)
        result = function(*wide, **options)
        return cast(result, operands[0].dtype) if dtypes.is_half(operands[0].dtype) else result

    return widened


@in_float32
def leaky_relu(x: Value, slope: Value | float = 0.01) -> Value:
    return where(x < 0, x * slope, x)


@in_float32
def elu(x: Value, alpha: float = 1.0) -> Value:
    return where(x < 0, (exp(x) - 1) * alpha, x)


@in_float32
def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


@in_float32
def swish(x: Value, alpha: float = 1.0) -> Value:
    return x * sigmoid(x if alpha == 1 else x * alpha)


def silu(x: Value) -> Value:
    """`x * sigmoid(x)`."""
    return swish(x)


@in_float32
def gelu(x: Value, approximate: bool = False) -> Value:
    if approximate:
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@in_float32
def softplus(x: Value) -> Value:
    small = exp(-abs(x))
    rounded = 1 + small
    # The last term restores what `1 + small` rounded away, as log1p would at four times the cost.
    return maximum(x, 0) + (log(rounded) - (rounded - 1 - small) / rounded)


@in_float32
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@in_float32
def mish(x: Value) -> Value:
    """`x * tanh(softplus(x))`, with one exponential."""
    return x * _mish_gate(x)


def tanh_or_mish_gate(y: Value) -> Value:
    """`tanh(y)`. Before opset 18 a Mish is spelled out, and its softplus is found by making it
    again, since equal nodes merge."""
    x = y
    for function in ("add", "max"):
        if x.primitive != Map(function, y.dtype):
            return tanh(y)
        x = x.operands[0]
    return _mish_gate(x) if softplus(x) is y else tanh(y)


def _mish_gate(x: Value) -> Value:
    grown = exp(minimum(x, _MISH_IS_LINEAR))
    numerator = grown * (grown + 2)
    return numerator / (numerator + 2)


def _halves(x: Value, axis: int) -> list[Value]:
    half = x.shape[views.normalize_axis(axis, x.rank)] // 2
    return views.split(x, axis, [half, half])


@in_float32
def glu(x: Value, axis: int = -1) -> Value:
    """The first half of an axis, times the sigmoid of the second."""
    up, gate = _halves(x, axis)
    return up * sigmoid(gate)


@in_float32
def swiglu(gate: Value, up: Value | None = None, axis: int = -1) -> Value:
    """`silu(gate) * up`. One tensor alone holds both along an axis, the gate first."""
    gate, up = _halves(gate, axis) if up is None else (gate, up)
    return swish(gate) * widen(up)


@in_float32
def geglu(gate: Value, up: Value | None = None, axis: int = -1, approximate: bool = False) -> Value:
    """`gelu(gate) * up`. One tensor alone holds both along an axis, the gate first."""
    gate, up = _halves(gate, axis) if up is None else (gate, up)
    return gelu(gate, approximate) * widen(up)
