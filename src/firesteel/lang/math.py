"""Vector math on float32. Each bound is the worst error found, in units in the last place (ULP),
with and without fused multiply-add. NaN and infinities give what the C library gives.

The coefficients are minimax fits of the relative error, on the interval stated.
"""

import math
from collections.abc import Sequence

from firesteel.dtypes import FLOAT32, FLOAT64, INT32
from firesteel.lang.control import call
from firesteel.lang.parser import kernel
from firesteel.lang.values import (
    Number,
    any_lane,
    bitcast,
    cast,
    fma,
    maximum,
    minimum,
    number,
    select,
    unary,
    vector,
)

# (exp(r) - 1 - r) / r², for |r| <= ln(2) / 2.
_EXP = (0.499999996, 0.166665772, 0.0416668536, 0.00836316223, 0.00139012938)
# ln(2) in two parts. The first has so few bits that its product with any exponent is exact.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
# Ratios of polynomials in x², up to where the result rounds to 1.
_ERF_LIMIT = 3.92
_ERF_P = (1.12837915, 0.190407432, 0.0527488591, 0.00376566028, 0.000284883987, 2.05008361e-06)
_ERF_Q = (1.0, 0.502076933, 0.114109518, 0.0149693036, 0.00116254653, 3.80917433e-05)
_TANH_LIMIT = 9.02
_TANH_P = (1.0, 0.13379719, 0.00349403582, 2.05835013e-05, 1.33190978e-08)
_TANH_Q = (1.0, 0.467130343, 0.025871078, 0.000328309487, 7.76203045e-07)
# (2 atanh(s) - 2s) / s³ in s², for |s| <= 0.1716.
_LOG = (0.666666851, 0.39988758, 0.295808036)
# (sin(r) - r) / r³ in r², for |r| <= pi / 2.
_SIN = (-0.166666667, 0.00833333272, -0.00019841076, 2.75357127e-06, -2.40636939e-08)
# pi in two parts, the first exact when multiplied by any count of half turns below the limit.
_PI = (3.1415926218032837, 3.178650954705639e-08)
_SIN_LIMIT = 2.0**24


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """Horner's rule, for coefficients from the constant one up."""
    total = number(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _exp_parts(x: Number) -> tuple[Number, Number]:
    """`m` and `n` with `exp(x) = m * 2**n`. The low bits of `n` are the exponent."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2[1], fma(n, -_LN2[0], x))
    return polynomial(r, (1.0, 1.0, *_EXP)), bitcast(shifted, INT32)


def _power_of_two(n: Number) -> Number:
    return bitcast((n + 127) << 23, FLOAT32)


def exp(x: Number) -> Number:
    """Within 1.5 ULP, through the subnormal results too."""
    vanishes = x < -104.0  # Kept out of the products, since underflow is slow on some cores.
    m, bits = _exp_parts(select(vanishes, 0.0, minimum(x, 89.0)))
    n = bits - bitcast(number(_ROUNDER), INT32)
    return select(vanishes, 0.0, m * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1)))


def exp_nonpositive(x: Number) -> Number:
    """`exp` for softmax, where `x <= 0`. Within 1.5 ULP, and zero below exp(-87)."""
    m, bits = _exp_parts(maximum(x, -87.0))
    return select(x < -87.0, 0.0, m * _power_of_two(bits))


def _odd_ratio(x: Number, limit: float, p: Sequence[float], q: Sequence[float]) -> Number:
    x = minimum(maximum(x, -limit), limit)
    square = x * x
    ratio = x * polynomial(square, p) / polynomial(square, q)
    # At the limit, `x` stands in for the ratio, and the clamp then makes it exactly 1.
    ratio = select(square >= limit * limit * (1 - 1e-6), x, ratio)
    return minimum(maximum(ratio, -1.0), 1.0)


def erf(x: Number) -> Number:
    """Within 8 ULP. It never passes 1, and reaches it, so GELU's tails are exact."""
    return _odd_ratio(x, _ERF_LIMIT, _ERF_P, _ERF_Q)


def tanh(x: Number) -> Number:
    """Within 8 ULP. It never passes 1, and reaches it."""
    return _odd_ratio(x, _TANH_LIMIT, _TANH_P, _TANH_Q)


def log(x: Number) -> Number:
    """Within 2.5 ULP."""
    is_subnormal = x < 2.0**-126
    bits = bitcast(select(is_subnormal, x * 2.0**23, x), INT32)
    exponent = (bits - bitcast(number(math.sqrt(0.5)), INT32)) >> 23
    m = bitcast(bits - (exponent << 23), FLOAT32)
    n = cast(exponent, FLOAT32) - select(is_subnormal, 23.0, 0.0)
    s = (m - 1.0) / (m + 1.0)
    small = fma(s * s * s, polynomial(s * s, _LOG), fma(n, _LN2[1], s + s))
    result = select(x < math.inf, fma(n, _LN2[0], small), x)
    return select(x <= 0.0, select(x == 0.0, -math.inf, math.nan), result)


@kernel
def _sine(x: Number, name: str, phase: float) -> Number:
    wide = cast(x, FLOAT64)
    turns = unary("round", fma(wide, 1 / math.pi, phase))
    r = cast(fma(turns - phase, -_PI[1], fma(turns - phase, -_PI[0], wide)), FLOAT32)
    result = r * fma(r * r, polynomial(r * r, _SIN), 1.0)
    result = bitcast(bitcast(result, INT32) ^ (cast(turns, INT32) << 31), FLOAT32)
    result = select(x == 0.0, x if name == "sin" else 1.0, result)
    is_large = ~(abs(x) < _SIN_LIMIT)
    if any_lane(is_large):
        result = select(is_large, library(name, x), result)
    return result


def sin(x: Number) -> Number:
    """Within 3.5 ULP."""
    return _sine(x, "sin", 0.0)


def cos(x: Number) -> Number:
    """Within 3.5 ULP."""
    return _sine(x, "cos", 0.5)


def library(name: str, *operands: Number) -> Number:
    """A function of the C library, called for each lane. It also takes float64."""
    name += "f" if operands[0].dtype == FLOAT32 else ""
    lanes = [[x[lane] for x in operands] for lane in range(operands[0].lanes)]
    return vector([call(name, scalars[0].type, *scalars) for scalars in lanes])
