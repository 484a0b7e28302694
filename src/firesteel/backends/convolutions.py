"""Forms of convolution that every back end lowers alike."""

from collections.abc import Sequence

import numpy as np

from firesteel import ops, symbolic
from firesteel.graph import Value
from firesteel.graph.core import Sizes
from firesteel.graph.products import Conv, Window
from firesteel.symbolic import Dim


def depthwise(conv: Conv, x: Value, w: Value) -> Value:
    """A sum over each window, as pooling is."""
    rank = len(conv.windows)
    patches = ops.windows(x, conv.windows)
    shape = (x.shape[0], w.shape[0], *patches.shape[2:])
    sample, filter, *rest = symbolic.axes(shape)
    patches = ops.view(patches, shape, (sample, filter // (w.shape[0] // conv.groups), *rest))
    by_tap = ops.move_axis(ops.squeeze(w, 1), 0, -1)
    weights = ops.view(by_tap, shape, (*rest[rank:], filter))
    return ops.reduce_sum(patches * weights, range(-rank, 0))


def is_padded(conv: Conv) -> bool:
    return any(window.before != 0 or window.after != 0 for window in conv.windows)


def share_inside(window: Window, extent: Dim) -> float:
    """How many of a window's taps are clear of the padding, at typical sizes."""
    size, places, before = map(symbolic.hint, (extent, window.count(extent), window.before))
    firsts = np.arange(window.size) * window.dilation - before
    low, high = (np.clip(-((firsts - end) // window.stride), 0, places) for end in (0, size))
    return float((high - low).mean() / places) if places > 0 else 1.0


def is_inside(position: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """Whether a position is clear of the padding. It may leave out the last axes."""
    ends = (end for at, n in zip(position, shape, strict=False) for end in (at, n - 1 - at))
    return symbolic.product(symbolic.at_least(end, 0) for end in ends)


def evaluate_filled(
    conv: Conv, sizes: Sizes, x: np.ndarray, w: np.ndarray, fill: int
) -> np.ndarray:
    """The NumPy meaning of a convolution whose input is padded with `fill`, and not with zeros."""
    (result,) = conv.evaluate(sizes, x - fill, w)
    totals = w.sum(tuple(range(1, w.ndim)), w.dtype).reshape(-1, *[1] * len(conv.windows))
    return result + fill * totals if fill else result
