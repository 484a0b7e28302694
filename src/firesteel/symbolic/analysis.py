"""Questions about finished expressions: their value, their strides, their parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from firesteel.symbolic.expressions import (
    Call,
    Dim,
    Expr,
    Index,
    Symbol,
    at_least,
    divide,
    equal,
    maximum,
    minimum,
    select,
    symbols,
)

Arithmetic: TypeAlias = Callable[[Call, list[Any]], Any]
"""The meaning of a call, given the values of its arguments, in some domain."""

_NUMBERS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // np.maximum(b, 1),
    "min": np.minimum,
    "max": np.maximum,
    "nonnegative": lambda a: (a >= 0) * 1,
    "zero": lambda a: (a == 0) * 1,
    "select": np.where,
}
_EXPRESSIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": lambda a, b: a // b if b != 0 else a,
    "min": minimum,
    "max": maximum,
    "nonnegative": lambda a: at_least(a, 0),
    "zero": lambda a: equal(a, 0),
    "select": select,
}


def call_on_numbers(call: Call, arguments: list[Any]) -> Any:
    plain = all(isinstance(argument, int) for argument in arguments)
    return (_EXPRESSIONS if plain else _NUMBERS)[call.function](*arguments)


def evaluate(dim: Dim, known: dict[Any, Any], arithmetic: Arithmetic = call_on_numbers) -> Any:
    """The value of `dim`, for symbols bound to anything with `+` and `*`: by default, to
    integers or arrays. The value of each part is added to `known`."""
    if not isinstance(dim, Expr):
        return dim
    if dim not in known:
        if isinstance(dim, Symbol):
            raise KeyError(f"the symbol {dim} has no value")
        if isinstance(dim, Call):
            arguments = [evaluate(argument, known, arithmetic) for argument in dim.arguments]
            known[dim] = arithmetic(dim, arguments)
        else:
            total: Any = 0
            for monomial, scale in dim.terms.items():
                term: Any = scale
                for atom in monomial:
                    term = term * evaluate(atom, known, arithmetic)
                total = total + term
            known[dim] = total
    return known[dim]


def substitute(dim: Dim, changes: Mapping[Any, Dim]) -> Dim:
    """Replace symbols, all at once, and simplify. Keys that are not symbols are ignored, so
    `dict(zip(axes(shape), position))` serves even where an axis is the constant 0."""
    used = symbols(dim)
    if all(changes.get(s, s) is s for s in used):
        return dim
    return _rebuilt(dim, {s: changes.get(s, s) for s in used})


def replace_call(dim: Dim, call: Call, value: Dim) -> Dim:
    """Replace one part of `dim`, and simplify."""
    return _rebuilt(dim, {s: s for s in symbols(dim)} | {call: value})


def _rebuilt(dim: Dim, known: dict[Any, Dim]) -> Dim:
    return evaluate(dim, known, lambda call, arguments: _EXPRESSIONS[call.function](*arguments))


def hint(dim: Dim) -> int:
    """A typical value, for choices that affect only speed."""
    return int(evaluate(dim, {s: s.hint for s in symbols(dim)}))


def affine(dim: Dim, loops: Sequence[Dim]) -> tuple[Dim, tuple[Dim, ...]] | None:
    """Write `dim` as `offset + sum(stride * loop)`, with no loop in the offset or a stride."""
    strides: list[Dim] = []
    for loop in loops:
        stride, dim = divide(dim, loop) if isinstance(loop, Index) else (0, dim)
        strides.append(stride)
    return None if symbols(dim, *strides) & symbols(*loops) else (dim, tuple(strides))


def calls(dims: Iterable[Dim]) -> list[Call]:
    """Every call inside `dims`, inner ones first."""
    found: dict[Call, None] = {}

    def visit(dim: Dim) -> None:
        for monomial in dim.terms if isinstance(dim, Expr) else ():
            for atom in monomial:
                if isinstance(atom, Call) and atom not in found:
                    for argument in atom.arguments:
                        visit(argument)
                    found[atom] = None

    for dim in dims:
        visit(dim)
    return list(found)
