"""Fourier transforms, window functions and the mel scale."""

import math
from collections.abc import Sequence

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.importers.onnx.registry import element_type, operator
from firesteel.ops import fourier
from firesteel.symbolic import Dim

_MEL_CORNER_HERTZ = 700


def _signal(x: Value) -> Value:
    """`x` with a last axis that is certainly 1 or certainly 2."""
    parts = x.shape[-1]
    valid = symbolic.at_least(parts, 1) * symbolic.at_least(2, parts)
    ops.require(valid, "a signal's last axis has size ", parts, ", but must have 1 or 2")
    if not isinstance(parts, int):
        x = ops.conform(fourier.fit(x[..., None], 2)[..., 0], (*x.shape[:-1], 2))
    return ops.widen(x)


def _transform(x: Value, length: Dim | None, axis: int, inverse: bool, onesided: bool) -> Value:
    z = ops.move_axis(_signal(x), axis, -2)
    if length is None:
        length = 2 * (z.shape[-2] - 1) if inverse and onesided else z.shape[-2]
    ops.require(symbolic.at_least(length, 1), "cannot transform a signal of length ", length)
    half = length // 2 + 1
    if inverse and onesided:
        z = ops.conform(z, (*z.shape[:-1], 2), "the spectrum")
        y = fourier.inverse_real(fourier.fit(z, half), length)
    else:
        y = fourier.dft(fourier.fit(z, length), inverse, half if onesided else length)
    return ops.cast(ops.move_axis(y, -2, axis), x.dtype)


@operator("DFT", since=20)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    count = None if length is None else ops.to_size(length)
    given = -2 if axis is None else ops.to_size(axis, -x.rank, x.rank)
    chosen = symbolic.select(symbolic.at_least(given, 0), given, given + x.rank)
    valid = symbolic.at_least(chosen, 0) * symbolic.at_least(x.rank - 2, chosen)
    ops.require(valid, "cannot transform along axis ", given, f" at rank {x.rank}")

    def from_axis(n: int) -> list[Value]:
        return ops.branch(
            1 if n == x.rank - 2 else symbolic.equal(chosen, n),
            lambda: [_transform(x, count, n, bool(inverse), bool(onesided))],
            lambda: from_axis(n + 1),
        )

    return from_axis(0)[0]


@operator("DFT")
def dft_by_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, length, ops.from_sizes(axis), inverse=inverse, onesided=onesided)


@operator("STFT")
def stft(
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    # ONNX Runtime takes a real signal without its last axis, and PyTorch has exported such.
    signal = _signal(x[..., None] if x.rank == 2 else x)
    batch, samples, parts = signal.shape
    hop, size = ops.to_size(step), samples if length is None else ops.to_size(length)
    if window is not None:
        size = window.size if length is None else ops.views.common_size([size, window.size])
        if length is not None:
            ops.conform(window, [ops.to_size(length)], "the window")
        window = ops.conform(window, [size], "the window")
    fits = symbolic.product(symbolic.at_least(n, 0) for n in (hop - 1, size - 1, samples - size))
    ops.require(fits, "cannot take frames of ", size, " every ", hop, " from ", samples, " samples")
    shape = (batch, (samples - size) // hop + 1, size, parts)
    row, frame, at, part = symbolic.axes(shape)
    frames = ops.view(signal, shape, (row, frame * hop + at, part))
    if window is not None:
        frames = frames * ops.widen(window)[:, None]
    return ops.cast(fourier.dft(frames, bins=size // 2 + 1 if onesided else size), x.dtype)


def _cosine_sum(size: Value, scales: Sequence[float], periodic: int, dtype: int) -> Value:
    count = ops.to_size(size)
    ops.require(symbolic.at_least(count, 0), "a window's size is ", count)
    period = symbolic.maximum(count if periodic else count - 1, 1)
    angles = ops.arange(count, dtypes.FLOAT64) * math.tau / period
    first, *rest = (scale * ops.cos(angles * n) for n, scale in enumerate(scales))
    return ops.cast(sum(rest, first), element_type(dtype))


@operator("HannWindow")
def hann_window(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@operator("HammingWindow", since=29)
def hamming_window(
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
) -> Value:
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)


@operator("HammingWindow")
def exact_hamming_window(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(size, (25 / 46, -21 / 46), periodic, output_datatype)


@operator("BlackmanWindow")
def blackman_window(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    count, size = ops.to_size(bands), ops.to_size(length)
    valid = symbolic.at_least(count, 0) * symbolic.at_least(size, 0)
    ops.require(valid, "cannot make ", count, " bands for a transform of length ", size)
    rate, low, high = (ops.cast(ops.reshape(x, ()), dtypes.FLOAT64) for x in (rate, low, high))
    # Mels are a multiple of this logarithm, so equal steps in one are equal steps in the other.
    first, last = (ops.apply("log1p", hertz / _MEL_CORNER_HERTZ) for hertz in (low, high))
    steps = ops.arange(count + 2, dtypes.FLOAT64) * ((last - first) / (count + 2)) + first
    edges = ops.floor(ops.apply("expm1", steps) * _MEL_CORNER_HERTZ * (size + 1) / rate)
    left, centre, right = (ops.narrow(edges, 0, n, count) for n in range(3))
    bins = ops.arange(size // 2 + 1, dtypes.FLOAT64)[:, None]
    rising, falling = (bins - left) / (centre - left), (right - bins) / (right - centre)
    weights = ops.where(ops.equal(bins, centre), 1, ops.where(bins < centre, rising, falling))
    return ops.cast(ops.maximum(weights, 0), element_type(output_datatype))
