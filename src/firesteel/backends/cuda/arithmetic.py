"""The scalar functions of the graph, as Triton source.

A register holds a 16-bit float as the float32 of the same value, and a type with no arithmetic as
the unsigned integer of the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from firesteel import dtypes
from firesteel.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    UINT8,
    UINT64,
    DType,
)
from firesteel.graph import terms
from firesteel.graph.terms import Term

_ON_ANY = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "equal": "{} == {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "not": "~{}",
    "min": "device.min({}, {})",
    "max": "device.max({}, {})",
    "where": "tl.where({}, {}, {})",
}
_ON_INTEGERS = {
    "neg": "-{}",
    "abs": "tl.abs({})",
    "div": "device.quotient({}, {})",
    "rem": "device.remainder({}, {})",
    "shift_left": "device.shift_left({}, {})",
    "shift_right": "device.shift_right({}, {})",
}
# The rest are libdevice's. Triton's own `/`, `sqrt` and `exp` are approximate in float32.
_ON_FLOATS = {
    "neg": "{} * -1.0",  # Triton's `-x` is `0 - x`, which is not -0.0 for 0.0.
    "abs": "tl.abs({})",
    "div": "device.divide({}, {})",
    "sqrt": "device.sqrt({})",
    "rem": "libdevice.fmod({}, {})",
    "round": "libdevice.rint({})",
}
# Within about 1e-6, for a float32 that is on its way to 16 bits.
_ROUGHLY = {
    "div": "{} / {}",
    "exp": "device.rough_exp({})",
    "erf": "device.rough_erf({})",
}
_CONTINUOUS = {*_ROUGHLY, "add", "sub", "mul", "min", "max", "neg", "abs", "sqrt", "tanh", "log"}


def in_memory(dtype: DType) -> DType:
    """The type that loads and stores see."""
    is_plain = dtypes.is_arithmetic(dtype) and dtype != BOOL
    return dtype if is_plain else np.dtype(f"u{dtype.itemsize}")


def in_register(dtype: DType) -> DType:
    return dtypes.accumulator(dtype) if dtypes.is_arithmetic(dtype) else in_memory(dtype)


def name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def from_memory(text: str, dtype: DType) -> str:
    if dtype == BOOL:
        return f"({text} != 0)"
    return f"{text}.to(tl.float32)" if dtypes.is_half(dtype) else text


def to_memory(text: str, dtype: DType) -> str:
    is_same = in_memory(dtype) == in_register(dtype)
    return text if is_same else f"{text}.to({name(in_memory(dtype))})"


def literal(term: Term) -> str:
    """A constant, as a scalar in a register."""
    held = in_register(term.dtype)
    is_number = dtypes.is_arithmetic(term.dtype)
    number = np.asarray(terms.number(term) if is_number else np.frombuffer(term.detail, held)[0])
    value = number.astype(held)
    # Triton has no literal for these, and takes -0.0 for 0.0.
    if held.kind == "f" and not (np.isfinite(value) and (value != 0 or not np.signbit(value))):
        bits = value.view(f"u{held.itemsize}")
        return f"tl.full([], {bits}, {name(bits.dtype)}).to({name(held)}, bitcast=True)"
    return f"tl.full([], {value.item()!r}, {name(held)})"


def apply(
    function: str, dtype: DType, source: DType, operands: Sequence[object], is_rough: bool = False
) -> str:
    """`graph.functions.compute`, from operands of type `source` to a result of type `dtype`."""
    if function == "bitcast":
        bits = to_memory(str(operands[0]), source)
        return from_memory(f"{bits}.to({name(in_memory(dtype))}, bitcast=True)", dtype)
    if function == "cast":
        result = _convert(str(operands[0]), in_register(source), dtype)
    else:
        result = compute(function, in_register(source), operands, is_rough)
    if dtypes.is_half(dtype) and function not in ("where", "min", "max"):
        return from_memory(to_memory(f"({result})", dtype), dtype)
    return result


def compute(function: str, held: DType, operands: Sequence[object], is_rough: bool = False) -> str:
    """A function of `graph.functions.FUNCTIONS`, on registers of one type."""
    if is_rough and held == FLOAT32 and function in _ROUGHLY:
        return _ROUGHLY[function].format(*operands)
    forms = _ON_ANY | (_ON_FLOATS if held.kind == "f" else _ON_INTEGERS)
    library = f"libdevice.{function}({', '.join(['{}'] * len(operands))})"
    return forms.get(function, library).format(*operands)


def _convert(x: str, held: DType, dtype: DType) -> str:
    if dtype == BOOL:
        return x if held == BOOL else f"~({x} == 0)"
    if held.kind == "f" and dtypes.is_integer(dtype):
        via = dtype if dtype in (INT32, UINT64) else INT64
        return f"device.truncate({x}, {name(via)}).to({name(dtype)})"
    is_direct = (held, dtype) == (FLOAT64, FLOAT16)  # Rounding twice could make a tie.
    return f"{x}.to({name(dtype if is_direct else in_register(dtype))})"


def saturated(term: Term) -> tuple[Term, str] | None:
    """If a term clips a float32 to the range of a byte and converts it: that float, and PTX's name
    for the rounding."""
    if term.dtype not in (INT8, UINT8) or (term.kind, term.detail) != ("apply", "cast"):
        return None
    (x,) = term.operands
    if (x.kind, x.detail, x.dtype) == ("apply", "cast", INT32):
        (x,) = x.operands
    is_nearest = (x.kind, x.detail) == ("apply", "round")
    x = x.operands[0] if is_nearest else x
    for function, limit in zip(("min", "max"), dtypes.extremes(term.dtype)[::-1], strict=True):
        if (x.kind, x.detail) != ("apply", function):
            return None
        x, bound = x.operands
        if bound is not terms.constant(limit, FLOAT32):
            return None
    return x, "rni" if is_nearest else "rzi"


def rough_terms(roots: Sequence[Term]) -> set[Term]:
    """The terms whose small errors stay small in `roots`: none leads to a comparison, a rounding
    to an integer or an address."""
    everything = terms.walk(roots)
    exact: set[Term] = set()
    for term in reversed(everything):
        if term.kind == "apply":
            is_smooth = term.detail in (*_CONTINUOUS, "cast", "where")
        else:
            is_smooth = term.kind in ("masked", "reduced")
        if term in exact or not (is_smooth and dtypes.is_float(term.dtype)):
            exact.update(term.operands)
    return set(everything) - exact
