"""Integer expressions, for sizes and for loop indices.

A `Dim` is a plain `int` or an interned `Expr` in normal form, so equal expressions are the same
object and `==` asks "provably equal?". A condition is a `Dim` whose value is 0 or 1: `a * b` is
"and", `1 - a` is "not" and `maximum(a, b)` is "or".
"""

from firesteel.symbolic.analysis import (
    Arithmetic,
    affine,
    calls,
    evaluate,
    hint,
    substitute,
)
from firesteel.symbolic.expressions import (
    MAX_SIZE,
    Call,
    Dim,
    Expr,
    Index,
    Shape,
    Symbol,
    at_least,
    axes,
    bounds,
    ceil_div,
    clamp,
    equal,
    flatten,
    index,
    maximum,
    minimum,
    never_negative,
    product,
    select,
    symbol,
    symbols,
    terms,
    unflatten,
)

__all__ = [
    "MAX_SIZE",
    "Arithmetic",
    "Call",
    "Dim",
    "Expr",
    "Index",
    "Shape",
    "Symbol",
    "affine",
    "at_least",
    "axes",
    "bounds",
    "calls",
    "ceil_div",
    "clamp",
    "equal",
    "evaluate",
    "flatten",
    "hint",
    "index",
    "maximum",
    "minimum",
    "never_negative",
    "product",
    "select",
    "substitute",
    "symbol",
    "symbols",
    "terms",
    "unflatten",
]
