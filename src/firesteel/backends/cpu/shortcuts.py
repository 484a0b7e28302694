"""Shorter code for some whole terms: quantizing casts, softmax, sigmoid and GELU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from firesteel import lang
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, FLOAT64, INT32, UINT8
from firesteel.graph import terms
from firesteel.graph.terms import Term
from firesteel.lang import Number, instructions

_ONE = terms.constant(1, FLOAT32)


def value(term: Term, of: Callable[[Term], Number], target: Target) -> Number | None:
    """The value of a term, if it has a shorter form. `of` computes any other term."""
    if _is_weight(term):
        return lang.math.exp_nonpositive(of(term.operands[0]), has_subnormals=True)
    if term.detail == "div" and _is_weight(term.operands[0]) and _reduces("add", *term.operands):
        weight, total = map(of, term.operands)
        return weight * (1.0 / total)  # The total is from 1 to the row's length.
    is_inverse = term.detail == "div" and term.operands[0] is _ONE
    if is_inverse and (exponent := _added_to_one(term.operands[1], "exp")) is not None:
        negated = _operand(exponent, "neg")
        return lang.math.sigmoid(-of(exponent) if negated is None else of(negated))
    if (x := _added_to_one(term, "tanh")) is not None:
        return lang.math.sigmoid(of(x) * 2.0) * 2.0
    if (x := _gelu_input(term)) is not None:
        return lang.math.gelu(of(x))
    return _quantized(term, of, target)


def _gelu_input(term: Term) -> Term | None:
    """The `x` of a float32 `x * 0.5 * (1 + erf(x / sqrt(2)))`, with its factors in any order."""
    for product, last in _sides(term, "mul") if term.dtype == FLOAT32 else ():
        for pair in _sides(product, "mul"):
            for half, x, total in itertools.permutations((*pair, last)):
                if _is_near(half, 0.5) and _is_root_half_of(x, _added_to_one(total, "erf")):
                    return x
    return None


def _is_root_half_of(x: Term, term: Term | None) -> bool:
    quotients = ((a, b, math.sqrt(2)) for a, b in _sides(term, "div")[:1])
    products = ((a, b, math.sqrt(0.5)) for a, b in _sides(term, "mul"))
    return any(a is x and _is_near(b, number) for a, b, number in (*quotients, *products))


def _is_near(term: Term, number: float) -> bool:
    return term.kind == "constant" and math.isclose(terms.number(term), number, rel_tol=2**-24)


def _added_to_one(term: Term, function: str) -> Term | None:
    """The `y` of a float32 `1 + function(y)`."""
    return next((_operand(a, function) for a, b in _sides(term, "add") if b is _ONE), None)


def _sides(term: Term | None, function: str) -> list[tuple[Term, ...]]:
    """The operands, in order and reversed, if the term applies this function."""
    if term is None or (term.kind, term.detail) != ("apply", function):
        return []
    return [term.operands, term.operands[::-1]]


def _is_weight(term: Term) -> bool:
    """Whether it is `exp(x - max(x))`."""
    shifted = _operand(term, "exp")
    if shifted is None or shifted.detail != "sub" or term.dtype not in (FLOAT32, FLOAT64):
        return False
    return _reduces("max", *shifted.operands)


def _reduces(function: str, element: Term, total: Term) -> bool:
    return total is terms.reduced(function, element)


def _quantized(term: Term, value: Callable[[Term], Number], target: Target) -> Number | None:
    """A cast that rounds or clips a float. It gives the same result for every input."""
    is_byte = term.dtype == UINT8
    whole = _operand(term, "cast") if is_byte else term
    real = _operand(whole, "cast") if whole is not None and whole.dtype == INT32 else None
    if real is None or real.dtype != FLOAT32:
        return None
    unrounded = _operand(real, "round")
    convert = instructions.cvttps2dq if unrounded is None else instructions.cvtps2dq
    if not is_byte:
        return None if unrounded is None else convert(target.features, value(unrounded))
    clipped = real if unrounded is None else unrounded
    if (unclipped := _operand(_operand(clipped, "min", 255), "max", 0)) is None:
        return None
    # A NaN, or a number too low for an int32, becomes the lowest one. The clamp costs nothing, as
    # the instructions that narrow also saturate.
    steps = convert(target.features, lang.minimum(value(unclipped), 255.0))
    return lang.cast(lang.minimum(lang.maximum(steps, 0), 255), UINT8)


def _operand(term: Term | None, function: str, *constants: float) -> Term | None:
    """The first operand, if the term applies this function to that and to these constants."""
    if term is None or term.kind != "apply" or term.detail != function:
        return None
    first, *rest = term.operands
    given = tuple(terms.number(x) if x.kind == "constant" else None for x in rest)
    return first if given == constants else None
