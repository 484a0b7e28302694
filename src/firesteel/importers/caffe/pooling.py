"""Pools and resampling."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from firesteel.importers.caffe.registry import layer
from firesteel.importers.caffe.writer import FLOAT, Tensor, Writer, check, unsupported

_Method = Literal["MAX", "AVE", "STOCHASTIC"]
_LOWEST, _TINY = float(np.finfo(np.float32).min), float(np.finfo(np.float32).tiny)
_MAX_PYRAMID = 12


def per_axis(
    name: str, listed: Sequence[int], pair: Sequence[int | None], rank: int, default: int | None
) -> list[int]:
    """A window's setting: one for all axes, one for each, or `name_h` and `name_w`."""
    if any(n is not None for n in pair):
        check(not listed and rank == 2, f"{name}_h and {name}_w are for two axes, and go alone")
    halves = [default if n is None else n for n in pair[:rank]]
    given = listed if listed else halves
    sizes = [n for n in given if n is not None]
    check(len(sizes) == len(given), f"its {name} size is missing")
    if len(listed) == 1 or not (listed or rank == 2):
        sizes = sizes[:1] * rank
    check(len(sizes) == rank, f"it has {len(sizes)} values of {name} for {rank} axes")
    check(min(sizes) >= (name != "pad"), f"its {name} cannot be {min(sizes)}")
    return sizes


@layer("Pooling", section="pooling_param")
def pooling(
    net: Writer,
    x: Tensor,
    *,
    pool: _Method = "MAX",
    kernel_size: Sequence[int] = (),
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Sequence[int] = (),
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Sequence[int] = (),
    pad_h: int | None = None,
    pad_w: int | None = None,
    global_pooling: bool = False,
    round_mode: Literal["CEIL", "FLOOR"] = "CEIL",
    ceil_mode: bool = True,
) -> Tensor | list[Tensor]:
    rank = x.rank - 2
    check(rank > 0, "its bottom needs at least three axes")
    if global_pooling:
        return _whole(x, pool, range(2, x.rank))
    kernel = per_axis("kernel", kernel_size, (kernel_h, kernel_w), rank, None)
    strides = per_axis("stride", stride, (stride_h, stride_w), rank, 1)
    pads = per_axis("pad", pad, (pad_h, pad_w), rank, 0)
    check(all(map(int.__lt__, pads, kernel)), "its pad must be less than its kernel")
    rounds_up = ceil_mode and round_mode == "CEIL"
    # Without padding, Caffe keeps a last window that starts past the end. ONNX drops it.
    may_overshoot = rounds_up and not any(pads) and any(map(int.__gt__, strides, kernel))
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}
    window["ceil_mode"] = int(rounds_up and not may_overshoot)
    extra = [0] * (x.rank + 2) + [n - 1 for n in strides]

    def mean(y: Tensor) -> Tensor:
        padded = y.then("Pad", extra) if may_overshoot else y
        return padded.then("AveragePool", count_include_pad=1, **window)

    if pool == "STOCHASTIC":  # At test time, each value is weighted by its own share.
        return mean(x * x) / (mean(x) + _TINY)
    if pool == "AVE" and not may_overshoot:
        return mean(x)
    if pool == "AVE":
        ones = net.node("Expand", 1.0, net.vector(1, 1, x.sizes(2)))
        return mean(x) / (mean(ones) + _TINY)
    if len(net.layer.tops) == 1:
        return (x.then("Pad", extra, _LOWEST) if may_overshoot else x).then("MaxPool", **window)
    if may_overshoot:
        raise unsupported("a mask from a pool whose stride is larger than its kernel")
    greatest, offsets = net.many(2, "MaxPool", [x], window)
    return [greatest, (offsets % x.count(2)).then("Cast", to=FLOAT)]


def _whole(x: Tensor, method: _Method, axes: Sequence[int]) -> Tensor:
    if method == "STOCHASTIC":
        return (x * x).reduce("Sum", axes) / (x.reduce("Sum", axes) + _TINY)
    return x.reduce("Max" if method == "MAX" else "Mean", axes)


@layer("SPP", section="spp_param")
def spatial_pyramid(
    net: Writer, x: Tensor, *, pyramid_height: int, pool: _Method = "MAX"
) -> Tensor:
    check(1 <= pyramid_height <= _MAX_PYRAMID, f"pyramid_height must be 1 to {_MAX_PYRAMID}")
    check(x.rank == 4, "its bottom must have four axes")
    if pyramid_height == 1:
        return _whole(x, pool, (2, 3))
    levels = []
    for bins in (2**level for level in range(pyramid_height)):
        kernel = (x.sizes(2) + (bins - 1)) / bins
        excess = kernel * bins - x.sizes(2)
        pads = net.vector(0, 0, (excess + 1) / 2, 0, 0, excess / 2)
        padded = x.then("Pad", pads, _LOWEST if pool == "MAX" else 0.0)
        cells = padded.reshape(
            x.sizes(0, 2), bins, kernel.slice(0, 0, 1), bins, kernel.slice(0, 1, 2)
        )
        levels.append(_whole(cells, pool, (3, 5)).then("Flatten"))
    return net.node("Concat", *levels, axis=1)


@layer("ROIPooling", section="roi_pooling_param")
def region_pooling(
    net: Writer,
    x: Tensor,
    regions: Tensor,
    *,
    pooled_h: int,
    pooled_w: int,
    spatial_scale: float = 1.0,
) -> Tensor:
    check(min(pooled_h, pooled_w) > 0, "pooled_h and pooled_w must be positive")
    shape = [pooled_h, pooled_w]
    return x.then(
        "MaxRoiPool", regions.reshape(-1, 5), pooled_shape=shape, spatial_scale=spatial_scale
    )


@layer("Interp", section="interp_param")
def interpolate(
    net: Writer,
    x: Tensor,
    like: Tensor | None = None,
    *,
    height: int = 0,
    width: int = 0,
    zoom_factor: int = 1,
    shrink_factor: int = 1,
    pad_beg: int = 0,
    pad_end: int = 0,
) -> Tensor:
    """DeepLab's and PSPNet's, whose factors count the gaps between pixels."""
    check(
        x.rank == 4 and min(zoom_factor, shrink_factor) > 0, "it takes images and positive factors"
    )
    if pad_beg or pad_end:
        x = x.then("Pad", [0, 0, pad_beg, pad_beg, 0, 0, pad_end, pad_end])
    if height or width:
        sizes = net.vector(height, width)
    else:
        sizes = like.sizes(2) if like else (x.sizes(2) - 1) / shrink_factor * zoom_factor + 1
    how = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return x.then("Resize", None, None, net.vector(x.sizes(0, 2), sizes), **how)
