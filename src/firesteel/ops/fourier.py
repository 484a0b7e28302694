"""The discrete Fourier transform, as matrix products.

A signal is `[..., length, 2]` with real and imaginary parts, or `[..., length, 1]` if it is real.
A short one is multiplied by the whole matrix, a long one is split into short ones (Cooley and
Tukey), and one whose length does not split becomes a convolution whose length does (Bluestein).
"""

import math
from collections.abc import Callable, Sequence

from firesteel import dtypes, ops, symbolic
from firesteel.dtypes import DType
from firesteel.graph import Value
from firesteel.symbolic import Dim

# Up to this length, one product at full speed costs less than the passes between smaller ones.
_DIRECT = 512
# ONNX has no atan2, so models take a phase as atan(imaginary / real). A real signal's first and
# middle bins have no imaginary part, and their real one can round to 0 too, which makes that NaN.
# Other runtimes escape by their rounding noise. This much, far below any rounding, does the same.
_NOISE = 2.0**-70


def dft(z: Value, inverse: bool = False, bins: Dim | None = None) -> Value:
    """The first `bins` frequencies, by default all. The inverse divides by the length."""
    length = z.shape[-2]
    ops.require(symbolic.at_least(length, 1), "cannot transform a signal of length 0")
    spectrum = _transform(z, 1 if inverse else -1, length if bins is None else bins)
    return spectrum / length if inverse else spectrum


def inverse_real(half: Value, length: Dim) -> Value:
    """The real signal whose spectrum starts with `half`, which has `length // 2 + 1` bins."""
    shape = (*half.shape[:-2], length, 2)
    *lead, at, part = symbolic.axes(shape)
    mirrored = ops.view(half, shape, (*lead, symbolic.minimum(at, length - at), part))
    conjugate = ops.iota(shape, part * symbolic.at_least(2 * at, length + 1), dtypes.BOOL)
    return dft(ops.where(conjugate, -mirrored, mirrored), inverse=True)[..., :1]


def _transform(z: Value, sign: int, bins: Dim) -> Value:
    length = z.shape[-2]

    def long() -> Value:
        divisors = range(math.isqrt(length), 1, -1) if isinstance(length, int) else ()
        if factor := next((n for n in divisors if length % n == 0), None):
            return _split(z, sign, factor, length // factor, _whole, _whole)
        return _bluestein(z, sign)

    (spectrum,) = ops.branch(
        symbolic.at_least(_DIRECT, length),
        lambda: [_direct(z, sign, bins)],
        lambda: [ops.narrow(long(), -2, 0, bins)],
    )
    return spectrum


def _whole(z: Value, sign: int) -> Value:
    return _transform(z, sign, z.shape[-2])


def _roots(steps: Value, period: Dim, sign: int, dtype: DType) -> Value:
    """`exp(sign * 2πi * steps / period)`, for integer steps that are not negative."""
    # The cosine of a turn that is folded into its first half is the sine of what is left of a
    # quarter turn. That way the zeros are exact.
    quarters = steps[..., None] * 4 + ops.arange(2) * ((4 - sign) % 4 * period)
    turn = ops.apply("rem", quarters, 4 * period)
    left = ops.cast(period - ops.minimum(turn, 4 * period - turn), dtypes.FLOAT64)
    return ops.cast(ops.sin(left / period * (math.pi / 2)), dtype)


def _times_i(z: Value) -> Value:
    return ops.flip(z, -1) * ops.constant([-1, 1], z.dtype)


def _multiply(z: Value, factor: Value) -> Value:
    real = z[..., :1] * factor
    return real if z.shape[-1] == 1 else real + z[..., 1:] * _times_i(factor)


def _direct(z: Value, sign: int, bins: Dim | None = None) -> Value:
    *lead, length, parts = z.shape
    bins = length if bins is None else bins
    roots = _roots(ops.arange(length)[:, None] * ops.arange(bins), length, sign, z.dtype)
    noise = (ops.arange(length, z.dtype)[:, None, None] + 1) * _NOISE
    matrix = roots + noise if parts == 1 else ops.stack([roots, _times_i(roots)], 1)
    rows = ops.reshape(z, (*lead, length * parts))
    product = rows @ ops.reshape(matrix, (length * parts, bins * 2))
    return ops.reshape(product, (*lead, bins, 2))


def _split(
    z: Value,
    sign: int,
    rows: Dim,
    columns: Dim,
    down: Callable[[Value, int], Value],
    across: Callable[[Value, int], Value],
) -> Value:
    """Lay the signal out as a matrix, transform its columns, twist it, and transform its rows."""
    lead: Sequence[Dim] = z.shape[:-2]
    matrix = ops.reshape(z, (*lead, rows, columns, z.shape[-1]))
    partial = down(ops.move_axis(matrix, -2, -3), sign)
    twist = _roots(ops.arange(columns)[:, None] * ops.arange(rows), rows * columns, sign, z.dtype)
    spectrum = across(ops.move_axis(_multiply(partial, twist), -2, -3), sign)
    return ops.reshape(ops.move_axis(spectrum, -2, -3), (*lead, rows * columns, 2))


def _bluestein(z: Value, sign: int) -> Value:
    """Since `jk = (j² + k² - (k - j)²) / 2`, the transform is a convolution with a chirp.

    The convolution is circular over a cube, so three products transform it whatever the length.
    """
    length = z.shape[-2]
    root = ops.power(ops.from_sizes(2 * length, dtypes.FLOAT64), 1 / 3)
    side = ops.to_size(ops.cast(root, dtypes.INT64) + 1, 1, 1 << 11, hint=16)
    size = side * side * side

    def square(z: Value, sign: int) -> Value:
        return _split(z, sign, side, side, _direct, _direct)

    def cube(z: Value, sign: int) -> Value:
        return _split(z, sign, side, side * side, _direct, square)

    at = ops.arange(size)
    distance = ops.minimum(at, size - at)
    steps = ops.apply("rem", distance * distance, 2 * length)
    chirp = ops.narrow(_roots(steps, 2 * length, sign, z.dtype), 0, 0, length)
    response = cube(_roots(steps, 2 * length, -sign, z.dtype), -1) / size
    padded = fit(_multiply(z, chirp), size)
    convolved = cube(_multiply(cube(padded, -1), response), 1)
    return _multiply(ops.narrow(convolved, -2, 0, length), chirp)


def fit(z: Value, length: Dim) -> Value:
    """The signal cut to this length, or filled up to it with zeros."""
    missing = symbolic.maximum(length - z.shape[-2], 0)
    return ops.narrow(ops.pad(z, [0] * z.rank, [0] * (z.rank - 2) + [missing, 0]), -2, 0, length)
