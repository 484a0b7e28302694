"""Vector math on float32, and `exp` and `tanh` on float64 too. Each bound is the worst error found,
in units in the last place (ULP), with and without fused multiply-add. NaN and infinities give what
the C library gives.

The coefficients are minimax fits of the relative error, on the interval stated.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from firesteel.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from firesteel.errors import KernelError
from firesteel.lang.control import call
from firesteel.lang.parser import kernel
from firesteel.lang.values import (
    Number,
    across,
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

_Function = Callable[..., Number]


@dataclass(frozen=True)
class _Format:
    integer: DType  # Of the same width.
    fraction_bits: int
    bias: int  # Of the exponent.
    # ln(2) in two parts. The first has so few bits that its product with any exponent is exact.
    ln2: tuple[float, float]
    exp: tuple[float, ...]  # (exp(r) - 1 - r) / r², for |r| <= ln(2) / 2.

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2**self.fraction_bits


_LN2 = (0.693359375, math.log(2) - 0.693359375)
_EXP = (0.499999996, 0.166665772, 0.0416668536, 0.00836316223, 0.00139012938)
_TAYLOR = tuple(1 / math.factorial(n) for n in range(2, 14))
_FORMATS = {
    FLOAT32: _Format(INT32, 23, 127, _LN2, _EXP),
    FLOAT64: _Format(INT64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), _TAYLOR),
}
# r * coth(r / 2) in r², for |r| <= ln(2) / 2.
_COTH = (2.0, 0.166666166, -0.00276588014)
# 4 * (1 - erfc(x) ** (1 / 8)) / x - 1 / 2, until erf rounds to 1. That root is nearly straight.
_ERF = (
    0.064189576,
    0.278521629,
    0.00835476256,
    -0.02635275,
    -0.000751897104,
    0.00205533488,
    -0.000356776923,
    1.93600624e-05,
)
_ERF_LIMIT = 3.95
# (1 - erfc(x * sqrt(2)) ** (1 / 8)) / x, from the same fit.
_GELU = tuple((c + 0.5 * (n == 1)) / 4 * 2 ** (n / 2) for n, c in enumerate(_ERF, 1))
# (asin(x) - x) / x³ in x², for |x| <= 0.5.
_ASIN = (0.166667539, 0.0749524173, 0.0454771043, 0.0241475724, 0.0422186186)
# (atan(x) - x) / x³ in x², for |x| <= 1.
_ATAN = (
    -0.33333167,
    0.199941371,
    -0.142142086,
    0.10678938,
    -0.0758057275,
    0.0435534709,
    -0.016581139,
    0.00297457843,
)
# (2 atanh(s) - 2s) / s³ in s², for |s| <= 0.1716.
_LOG = (0.666666851, 0.39988758, 0.295808036)
# (sin(r) - r) / r³ in r², for |r| <= pi / 2.
_SIN = (-0.166666667, 0.00833333272, -0.00019841076, 2.75357127e-06, -2.40636939e-08)
# pi in two parts, the first exact when multiplied by any count of half turns below the limit.
_PI = (3.1415926218032837, 3.178650954705639e-08)
_SIN_LIMIT = 2.0**24


def _takes(*types: DType) -> Callable[[_Function], _Function]:
    """In any other type, a function's constants would give wrong or rough results."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def checked(x: Number, *others: Number, **named: Number) -> Number:
            if x.dtype not in types:
                names = " or ".join(dtype.name for dtype in types)
                raise KernelError(f"{function.__name__} takes {names}, not {x.dtype}: cast it")
            return function(x, *others, **named)

        return checked

    return decorate


def polynomial(x: Number, coefficients: Sequence[float | Number]) -> Number:
    """Horner's rule, for coefficients from the constant one up."""
    total = number(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _whole(x: Number, scale: float, bias: int) -> tuple[Number, Number]:
    """The integer `n` nearest to `x * scale`, and the float whose exponent field is `n + bias`."""
    form = _FORMATS[x.dtype]
    shifted = fma(x, scale, form.rounder + bias)
    power = bitcast(bitcast(shifted, form.integer) << form.fraction_bits, x.dtype)
    return shifted - (form.rounder + bias), power


def _exp_parts(x: Number, lift: int = 0) -> tuple[Number, Number, Number]:
    """`m`, `n` and `2**(n + lift)`, where `exp(x) = m * 2**(n + lift)`. The power is right only if
    it is a normal number. One step below those, it is zero."""
    form = _FORMATS[x.dtype]
    n, power = _whole(x, 1 / math.log(2), form.bias + lift)
    r = fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    return polynomial(r, [c / 2**lift for c in (1.0, 1.0, *form.exp)]), n, power


def _power_of_two(n: Number) -> Number:
    return _whole(n, 1.0, _FORMATS[n.dtype].bias)[1]


def _any_beyond(x: Number, limit: float) -> Number:
    """Whether any lane is NaN, or larger than this in size."""
    integer = _FORMATS[x.dtype].integer
    sizes = bitcast(abs(x), integer)
    if x.lanes > 16 and x.lanes % 8 == 0:  # To join the masks of several registers takes shuffles.
        sizes = across(maximum, sizes, 8 if x.lanes % 64 else 16)
    return any_lane(sizes > bitcast(number(limit, x.dtype), integer))


@_takes(FLOAT32, FLOAT64)
@kernel
def exp(x: Number) -> Number:
    """Within 1.5 ULP, through the subnormal results too."""
    form = _FORMATS[x.dtype]
    if _any_beyond(x, (form.bias - 1.5) * math.log(2)):
        # Kept out of the products, since underflow is slow on some cores.
        vanishes = x < -(form.bias + form.fraction_bits + 1) * math.log(2)
        m, n, _ = _exp_parts(select(vanishes, 0.0, minimum(x, (form.bias + 2) * math.log(2))))
        half = unary("floor", n * 0.5)
        result = select(vanishes, 0.0, m * _power_of_two(half) * _power_of_two(n - half))
    else:
        m, _, power = _exp_parts(x)
        result = m * power
    return result


def exp_nonpositive(x: Number, has_subnormals: bool = False) -> Number:
    """`exp` for softmax, where `x <= 0`. Within 1.5 ULP. Subnormal results, which slow the products
    that they enter, are zero unless they are asked for, and so are the least normal ones."""
    form = _FORMATS[x.dtype]
    lift = form.fraction_bits + 1 if has_subnormals else -1
    m, _, power = _exp_parts(maximum(x, -(form.bias + lift) * math.log(2)), lift)
    return m * power


def _with_sign_of(x: Number, magnitude: Number) -> Number:
    integer, sign = _FORMATS[x.dtype].integer, -(1 << 8 * x.dtype.itemsize - 1)
    return bitcast(bitcast(magnitude, integer) | bitcast(x, integer) & sign, x.dtype)


@_takes(FLOAT32)
def erf(x: Number) -> Number:
    """Within 3.5 ULP, and closest in the tails, which GELU subtracts from 1. It reaches 1."""
    size = minimum(abs(x), _ERF_LIMIT)
    # Each step squares 1 - v. Before the last, v is scaled up, so that a tiny one loses no bits.
    v = fma(size, polynomial(size, _ERF), size * 0.5)
    v = fma(v * -0.125, v, v)
    v = fma(v * -0.25, v, v)
    return _with_sign_of(x, fma(-v, v, v + v))


@_takes(FLOAT32)
def gelu(x: Number) -> Number:
    """`x / 2 * (1 + erf(x / sqrt(2)))`. Within 2 ULP of `x`."""
    half = x * 0.5
    # More of a core's units compare integers than floats. `half` brings a NaN back.
    limit = bitcast(number(_ERF_LIMIT / math.sqrt(2)), INT32)
    size = bitcast(minimum(bitcast(abs(half), INT32), limit), FLOAT32)
    # Coefficients in pairs make a shorter chain of steps than Horner's rule alone.
    pairs = [fma(size, b, a) for a, b in zip(_GELU[::2], _GELU[1::2], strict=True)]
    v = size * polynomial(size * size, pairs)
    for _ in range(3):
        v = fma(-v, v, v + v)
    return fma(abs(half), v, half)


@_takes(FLOAT32, FLOAT64)
def tanh(x: Number) -> Number:
    """Within 2.5 ULP. It reaches 1, and never passes it."""
    form, size = _FORMATS[x.dtype], minimum(abs(x), 20.0)
    n, power = _whole(size, 2 / math.log(2), form.bias)
    # One part of ln(2) is enough: the curve flattens faster than that error grows.
    r = fma(n, -math.log(2), size + size)
    less_one = fma(fma(r * r, polynomial(r, form.exp), r), power, power - 1.0)
    plus_one = less_one + 2.0
    result = less_one / plus_one
    if x.dtype == FLOAT64:  # Accuracy is what that is for, so make up for the divisor's rounding.
        gained = select(less_one < 2.0, plus_one - 2.0 - less_one, 0.0)
        result = fma(result * gained, fma(result, -0.5, 0.5), result)
    return _with_sign_of(x, result)


@_takes(FLOAT32)
def sigmoid(x: Number) -> Number:
    """Within 2.5 ULP, and zero below -88. Its one division serves the exponential too, as
    `exp(-r) = (a - r) / (a + r)` where `a = r * coth(r / 2)`."""
    x = minimum(maximum(x, -89.0), 32.0)
    n, power = _whole(x, -1 / math.log(2), _FORMATS[FLOAT32].bias)
    r = fma(n, _LN2[1], fma(n, _LN2[0], x))
    a = polynomial(r * r, _COTH)
    return (a + r) / fma(power, a - r, a + r)


@_takes(FLOAT32)
@kernel
def fmod(x: Number, y: Number) -> Number:
    """Exact: in float64, a quotient this small cannot round to the next integer."""
    a, b = cast(abs(x), FLOAT64), cast(abs(y), FLOAT64)
    times = unary("floor", a / b)
    result = _with_sign_of(x, cast(a - times * b, FLOAT32))
    if any_lane(~(cast(times, FLOAT32) < 2.0**28) | (result != result)):
        result = library("fmod", x, y)
    return result


def _near_one(bits: Number) -> tuple[Number, Number]:
    """`m` within a factor of the root of 2 from 1, and `n`, such that the float is `m * 2**n`."""
    exponent = (bits - bitcast(number(math.sqrt(0.5)), INT32)) >> 23
    return bitcast(bits - (exponent << 23), FLOAT32), exponent


@_takes(FLOAT32)
def log(x: Number) -> Number:
    """Within 2.5 ULP."""
    is_subnormal = x < 2.0**-126
    bits = bitcast(select(is_subnormal, x * 2.0**23, x), INT32)
    m, exponent = _near_one(bits)
    n = cast(exponent, FLOAT32) - select(is_subnormal, 23.0, 0.0)
    s = (m - 1.0) / (m + 1.0)
    small = fma(s * s * s, polynomial(s * s, _LOG), fma(n, _LN2[1], s + s))
    result = select(x < math.inf, fma(n, _LN2[0], small), x)
    return select(x <= 0.0, select(x == 0.0, -math.inf, math.nan), result)


@_takes(FLOAT32)
@kernel
def pow(x: Number, y: Number) -> Number:
    """Within 1.5 ULP. The exponent magnifies the logarithm's error, so that is in float64."""
    m, exponent = _near_one(bitcast(x, INT32))
    s = cast(m - 1.0, FLOAT64) / (cast(m, FLOAT64) + 1.0)
    series = polynomial(s * s, [2 / math.log(2) / n for n in range(1, 12, 2)])
    doublings = fma(s, series, cast(exponent, FLOAT64)) * cast(y, FLOAT64)
    whole = unary("round", doublings)
    r, n = cast((doublings - whole) * math.log(2), FLOAT32), cast(whole, FLOAT32)
    result = polynomial(r, (1.0, 1.0, *_EXP)) * _power_of_two(n)
    is_zero = (bitcast(x, INT32) == 0) & (y > 0.0)
    is_usual = is_zero | (x >= 2.0**-126) & (x < math.inf) & (abs(n) < 126.0)
    result = select(is_zero, 0.0, result)
    if any_lane(~is_usual):
        result = select(is_usual, result, library("pow", x, y))
    return result


def _arc(x: Number) -> tuple[Number, Number]:
    """Whether `|x|` is below a half, and then its asin, or else its acos."""
    is_small = abs(x) < 0.5
    square = select(is_small, x * x, fma(abs(x), -0.5, 0.5))
    sine = select(is_small, abs(x), 2.0 * unary("sqrt", square))
    return is_small, fma(sine * square, polynomial(square, _ASIN), sine)


@_takes(FLOAT32)
def asin(x: Number) -> Number:
    """Within 3 ULP."""
    is_small, angle = _arc(x)
    return _with_sign_of(x, abs(select(is_small, angle, math.pi / 2 - angle)))


@_takes(FLOAT32)
def acos(x: Number) -> Number:
    """Within 2 ULP."""
    is_small, angle = _arc(x)
    large = select(x < 0.0, math.pi - angle, angle)
    return select(is_small, math.pi / 2 - _with_sign_of(x, angle), large)


@_takes(FLOAT32)
def atan(x: Number) -> Number:
    """Within 2.5 ULP."""
    is_large = abs(x) > 1.0
    t = select(is_large, 1.0 / abs(x), abs(x))
    angle = fma(t * t * t, polynomial(t * t, _ATAN), t)
    return _with_sign_of(x, select(is_large, math.pi / 2 - angle, angle))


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


@_takes(FLOAT32)
def sin(x: Number) -> Number:
    """Within 3.5 ULP."""
    return _sine(x, "sin", 0.0)


@_takes(FLOAT32)
def cos(x: Number) -> Number:
    """Within 3.5 ULP."""
    return _sine(x, "cos", 0.5)


def library(name: str, *operands: Number) -> Number:
    """A function of the C library, called for each lane. It also takes float64."""
    name += "f" if operands[0].dtype == FLOAT32 else ""
    lanes = [[x[lane] for x in operands] for lane in range(operands[0].lanes)]
    return vector([call(name, scalars[0].type, *scalars) for scalars in lanes])
