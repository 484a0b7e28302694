"""Convolutions, pools and resizing over `[N, C, *space]`, with the usual keywords."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from firesteel import symbolic
from firesteel.errors import OptionError, ShapeError
from firesteel.graph import Value, builder
from firesteel.graph.products import Window
from firesteel.ops import pooling, products, resize, views
from firesteel.ops.elementwise import sqrt
from firesteel.symbolic import Dim

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | tuple[int, int]]
"""For all axes or for each, the amount on both sides or a pair `(before, after)`."""


def _each(setting: Any, x: Value, what: str) -> list[Any]:
    if x.rank < 3:
        raise builder.failure(ShapeError, f"{x} is not [batch, channels, *space]").exception()
    if isinstance(setting, str):
        raise OptionError(f"{what} is a number, or one for each axis, and not {setting!r}")
    found = list(setting) if isinstance(setting, Sequence) else [setting] * (x.rank - 2)
    if len(found) != x.rank - 2:
        message = f"{what} has {len(found)} entries, but {x} has {x.rank - 2} axes of space"
        raise builder.failure(ShapeError, message).exception()
    return found


def sliding(
    x: Value, size: Any, stride: PerAxis | None, padding: Padding, dilation: PerAxis = 1
) -> list[Window]:
    """The windows for these keywords. With no stride, they lie side by side."""
    given = {"the window": size, "stride": size if stride is None else stride, "dilation": dilation}
    settings = [map(operator.index, _each(each, x, what)) for what, each in given.items()]
    pads = [
        pad if isinstance(pad, Sequence) else (pad, pad) for pad in _each(padding, x, "padding")
    ]
    return [
        Window(n, step, gap, *map(operator.index, pad))
        for n, step, gap, pad in zip(*settings, pads, strict=True)
    ]


def _per_channel(parameter: Value, x: Value, what: str) -> Value:
    return views.unsqueeze(views.conform(parameter, x.shape[1:2], what), range(1, x.rank - 1))


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Convolve `[N, C, *space]` with `[O, C / groups, *taps]`, and add a bias `[O]`."""
    y = products.conv(x, weight, sliding(x, weight.shape[2:], stride, padding, dilation), groups)
    return y if bias is None else y + _per_channel(bias, y, "the bias")


def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The transpose of a convolution, for a weight `[C, O / groups, *taps]`."""
    windows = sliding(x, weight.shape[2:], stride, padding, dilation)
    y = products.conv_transpose(x, weight, windows, groups)
    return y if bias is None else y + _per_channel(bias, y, "the bias")


def max_pool(
    x: Value, size: PerAxis, *, stride: PerAxis | None = None, padding: Padding = 0
) -> Value:
    """The greatest element of each window. The stride is the window's size unless it is given."""
    return pooling.max_pool(x, sliding(x, size, stride, padding))


def average_pool(
    x: Value, size: PerAxis, *, stride: PerAxis | None = None, padding: Padding = 0
) -> Value:
    """The mean of each window, in which padding does not count."""
    return pooling.average_pool(x, sliding(x, size, stride, padding))


def batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float = 1e-5
) -> Value:
    """Normalize each channel by statistics from training."""
    given = {"the scale": scale, "the bias": bias, "the mean": mean, "the variance": variance}
    scale, bias, mean, variance = (_per_channel(each, x, what) for what, each in given.items())
    factor = scale / sqrt(variance + epsilon)
    return x * factor + (bias - mean * factor)


def interpolate(x: Value, size: Sequence[Dim], mode: str = "linear") -> Value:
    """Resize the axes of space, with pixels as squares: "nearest", "linear" or "cubic"."""
    if mode not in ("nearest", *resize.REACH):
        raise OptionError(f"mode is {mode!r}, not 'nearest', 'linear' or 'cubic'")
    counts = [n if isinstance(n, symbolic.Expr) else int(n) for n in _each(size, x, "the size")]
    axes = {axis: resize.to_size(x.shape[axis], n) for axis, n in enumerate(counts, 2)}
    return resize.resize(x, axes, resize.Method(mode))
