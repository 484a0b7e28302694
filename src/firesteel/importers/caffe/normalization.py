"""Layers that normalize."""

from typing import Literal

import numpy as np

from firesteel.importers.caffe.registry import layer
from firesteel.importers.caffe.writer import Tensor, Writer, check


@layer("BatchNorm", section="batch_norm_param")
def batch_norm(
    net: Writer,
    x: Tensor,
    *,
    use_global_stats: bool = True,
    eps: float = 1e-5,
    moving_average_fraction: float = 0.999,
    scale_bias: bool = False,
) -> Tensor:
    channels = [x.known(x.axis(1), 2)]
    blobs = net.blobs(channels, channels, [1], *[channels] * (2 * scale_bias))
    # The file has running sums, and the weight that they have gathered.
    mean, variance, (total,), *learned = blobs
    mean, variance = (sums * (1 / total if total else total) for sums in (mean, variance))
    scale, bias = learned or (np.ones_like(mean), np.zeros_like(mean))
    scale, bias = net.weight(scale, "scale"), net.weight(bias, "bias")
    if use_global_stats:
        statistics = net.weight(mean, "mean"), net.weight(variance, "variance")
        return x.then("BatchNormalization", scale, bias, *statistics, epsilon=eps)
    axes = [0, *range(2, x.rank)]
    centred = x - x.reduce("Mean", axes)
    spread = ((centred * centred).reduce("Mean", axes) + eps).then("Sqrt")
    return centred / spread * scale.aligned(1, x.rank) + bias.aligned(1, x.rank)


@layer("LRN", section="lrn_param")
def local_response_norm(
    net: Writer,
    x: Tensor,
    *,
    local_size: int = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    k: float = 1.0,
    norm_region: Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"] = "ACROSS_CHANNELS",
) -> Tensor:
    check(local_size > 0 and local_size % 2, "local_size must be odd")
    check(x.rank == 4, "its bottom must have four axes")
    if norm_region == "ACROSS_CHANNELS":
        return x.then("LRN", size=local_size, alpha=alpha, beta=beta, bias=k)
    window = {"kernel_shape": [local_size] * 2, "pads": [local_size // 2] * 4}
    energy = (x * x).then("AveragePool", count_include_pad=1, **window)
    return x * energy.affine(alpha, 1) ** -beta  # Caffe leaves k out here.


@layer("MVN", section="mvn_param")
def mean_variance_norm(
    net: Writer,
    x: Tensor,
    *,
    normalize_variance: bool = True,
    across_channels: bool = False,
    eps: float = 1e-9,
) -> Tensor:
    axes = range(1 if across_channels else 2, x.rank)
    centred = x - x.reduce("Mean", axes)
    if not normalize_variance:
        return centred
    return centred / ((centred * centred).reduce("Mean", axes).then("Sqrt") + eps)


@layer("Normalize", section="norm_param")
def normalize(
    net: Writer,
    x: Tensor,
    *,
    across_spatial: bool = True,
    channel_shared: bool = True,
    eps: float = 1e-10,
) -> Tensor:
    (scale,) = net.weights(scale=[1 if channel_shared else x.known(x.axis(1), 2)])
    energy = (x * x).reduce("Sum", range(1, x.rank) if across_spatial else [1])
    return x / (energy + eps).then("Sqrt") * scale.aligned(1, x.rank)
