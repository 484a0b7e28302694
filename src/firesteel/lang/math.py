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
# erf(x) / x in x², for |x| <= 1.
_ERF_SMALL = (1.12837912, -0.376123262, 0.112801801, -0.0267113114, 0.00491755135, -0.00056314213)
# The eighth root of erfc(1 + t), for t up to 3, where erf rounds to 1. It is nearly straight.
_ERF_LARGE = (
    0.793580195,
    -0.261779608,
    -0.0404496841,
    0.0186766495,
    0.00271002316,
    -0.00143777258,
    7.86208141e-05,
    1.41511316e-05,
)
# (tanh(x) - x) / x³ in x², for |x| <= 0.625.
_TANH_SMALL = (-0.333332851, 0.133315152, -0.0537451456, 0.020655221, -0.00572163217)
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


@kernel
def exp(x: Number) -> Number:
    """Within 1.5 ULP, through the subnormal results too."""
    if any_lane(abs(x) > 87.0):
        vanishes = x < -104.0  # Kept out of the products, since underflow is slow on some cores.
        m, bits = _exp_parts(select(vanishes, 0.0, minimum(x, 89.0)))
        n = bits - bitcast(number(_ROUNDER), INT32)
        result = select(vanishes, 0.0, m * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1)))
    else:
        m, bits = _exp_parts(x)
        result = m * _power_of_two(bits)
    return result


def exp_nonpositive(x: Number) -> Number:
    """`exp` for softmax, where `x <= 0`. Within 1.5 ULP, and zero below exp(-87)."""
    m, bits = _exp_parts(maximum(x, -87.0))
    return select(x < -87.0, 0.0, m * _power_of_two(bits))


def _with_sign_of(x: Number, magnitude: Number) -> Number:
    return bitcast(bitcast(magnitude, INT32) | bitcast(x, INT32) & -(2**31), FLOAT32)


def erf(x: Number) -> Number:
    """Within 3.5 ULP, and closest in the tails, which GELU subtracts from 1. It reaches 1."""
    size = abs(x)
    rest = polynomial(minimum(size, 4.0) - 1.0, _ERF_LARGE)
    rest *= rest
    rest *= rest
    return select(
        size < 1.0, x * polynomial(x * x, _ERF_SMALL), _with_sign_of(x, fma(-rest, rest, 1.0))
    )


def tanh(x: Number) -> Number:
    """Within 2 ULP. It reaches 1, and never passes it."""
    size, square = abs(x), x * x
    m, bits = _exp_parts(minimum(size + size, 20.0))
    large = 1.0 - 2.0 / fma(m, _power_of_two(bits), 1.0)
    small = fma(size * square, polynomial(square, _TANH_SMALL), size)
    return _with_sign_of(x, select(size < 0.625, small, large))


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
