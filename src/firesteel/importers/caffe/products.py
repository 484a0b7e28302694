"""Convolutions, inner products and recurrent layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel.importers.caffe.definition import spelling
from firesteel.importers.caffe.pooling import per_axis
from firesteel.importers.caffe.registry import layer
from firesteel.importers.caffe.writer import INT64, Tensor, Writer, check

_DEPTHWISE = ("ConvolutionDepthwise", "DepthwiseConvolution")
_MAX_UNFOLDED = 1 << 26


@layer("Convolution", "Deconvolution", "Im2col", *_DEPTHWISE, section="convolution_param")
def convolution(
    net: Writer,
    x: Tensor,
    *others: Tensor,
    num_output: int = 0,
    bias_term: bool = True,
    group: int = 1,
    kernel_size: Sequence[int] = (),
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Sequence[int] = (),
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Sequence[int] = (),
    pad_h: int | None = None,
    pad_w: int | None = None,
    dilation: Sequence[int] = (),
    axis: int = 1,
    force_nd_im2col: bool = False,
) -> list[Tensor]:
    """Each bottom has its own top, and they share the weights."""
    axis, kind = x.axis(axis), spelling(net.layer.type)
    rank, channels = x.rank - axis - 1, x.known(axis, axis + 1)
    check(rank > 0, "its bottom has no axis to slide along")
    kernel = per_axis("kernel", kernel_size, (kernel_h, kernel_w), rank, None)
    window: dict[str, Any] = {
        "strides": per_axis("stride", stride, (stride_h, stride_w), rank, 1),
        "pads": per_axis("pad", pad, (pad_h, pad_w), rank, 0) * 2,
        "dilations": per_axis("dilation", dilation, (None, None), rank, 1),
    }
    if kind == "im2col":
        group, weight, bias = channels or 0, _unfolding(net, channels, kernel), None
    else:
        check(num_output > 0, "it needs a positive num_output")
        if kind == "convolutiondepthwise":  # This fork's prototxts may leave `group` out.
            group = channels or num_output
        is_divisible = group > 0 and num_output % group == (channels or 0) % group == 0
        check(is_divisible, f"{channels} channels and {num_output} outputs make no {group} groups")
        if kind == "deconvolution":
            shape = [channels, num_output // group, *kernel]
        else:
            shape = [num_output, channels and channels // group, *kernel]
        weight, bias = net.weights(weight=shape, bias=[num_output] if bias_term else None)
    operator = "ConvTranspose" if kind == "deconvolution" else "Conv"

    def convolve(bottom: Tensor) -> Tensor:
        batch = bottom if axis == 1 else bottom.reshape(bottom.count(0, axis), bottom.sizes(axis))
        y = batch.then(operator, weight, bias, group=group, **window)
        return y if axis == 1 else y.reshape(bottom.sizes(0, axis), y.sizes(1))

    return list(map(convolve, (x, *others)))


def _unfolding(net: Writer, channels: int | None, kernel: Sequence[int]) -> Tensor:
    """Filters that each copy one tap of one channel."""
    taps = math.prod(kernel)
    check(channels and channels * taps**2 <= _MAX_UNFOLDED, "it needs a small, fixed patch")
    filters = np.eye(taps, dtype=np.float32).reshape(taps, 1, *kernel)
    return net.weight(np.concatenate([filters] * (channels or 0)), "taps")


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x.then("MatMul", weight.then("Transpose"))
    return y + bias if bias else y


@layer("InnerProduct", section="inner_product_param")
def inner_product(
    net: Writer,
    x: Tensor,
    *,
    num_output: int,
    bias_term: bool = True,
    axis: int = 1,
    transpose: bool = False,
) -> Tensor:
    axis = x.axis(axis)
    shape = [x.known(axis), num_output] if transpose else [num_output, x.known(axis)]
    weight, bias = net.weights(weight=shape, bias=[num_output] if bias_term else None)
    y = x.then("Flatten", axis=axis).then("Gemm", weight, bias, transB=int(not transpose))
    return y if axis == 1 else y.reshape(x.sizes(0, axis), num_output)


@layer("Embed", section="embed_param")
def embed(
    net: Writer, x: Tensor, *, num_output: int, input_dim: int, bias_term: bool = True
) -> Tensor:
    table, bias = net.weights(
        weight=[input_dim, num_output], bias=[num_output] if bias_term else None
    )
    rows = table.then("Gather", x.then("Cast", to=INT64))
    return rows + bias if bias else rows


@layer("LSTM", "RNN", section="recurrent_param")
def recurrent(
    net: Writer,
    x: Tensor,
    continues: Tensor,
    *others: Tensor,
    num_output: int,
    expose_hidden: bool = False,
    debug_info: bool = False,
) -> list[Tensor]:
    """`x` is `[time, batch, ...]`, and `continues` is 0 where a sequence starts.

    Then may come an input that is the same at every step, and the first states. Without those,
    every run starts from zeros.
    """
    is_lstm = spelling(net.layer.type) == "lstm"
    states, width = (2, 4 * num_output) if is_lstm else (1, num_output)
    statics = len(others) - states * expose_hidden
    check(statics in (0, 1), f"it cannot take {2 + len(others)} bottoms")
    check(x.rank >= 2 and continues.rank == 2, "its first two bottoms must be [time, batch, ...]")
    weight, bias, static, feedback, last, last_bias = net.weights(
        weight=[width, x.known(2)],
        bias=[width],
        static_weight=[width, others[0].known(1)] if statics else None,
        recurrent_weight=[width, num_output],
        output_weight=None if is_lstm else [width, width],
        output_bias=None if is_lstm else [width],
    )
    driven = _linear(x.reshape(x.sizes(0, 2), x.count(2)), weight, bias)
    if statics:
        driven += _linear(others[0].then("Flatten"), static)
    feedback, shape = feedback.then("Transpose"), net.vector(x.sizes(1, 2), num_output)
    first = [state.reshape(shape) for state in others[statics:]]
    first = first or [net.node("Expand", 0.0, shape)] * states

    def plain_step(hidden: Tensor, drive: Tensor, keep: Tensor) -> list[Tensor]:
        return [((hidden * keep).then("MatMul", feedback) + drive).then("Tanh")] * 2

    def lstm_step(hidden: Tensor, cell: Tensor, drive: Tensor, keep: Tensor) -> list[Tensor]:
        sums = (hidden * keep).then("MatMul", feedback) + drive
        *gates, update = (sums.slice(1, n, n + num_output) for n in range(0, width, num_output))
        admit, retain, reveal = (gate.then("Sigmoid") for gate in gates)
        cell = keep * retain * cell + admit * update.then("Tanh")
        hidden = reveal * cell.then("Tanh")
        return [hidden, cell, hidden]

    series = [driven, continues.aligned(0, 3)]
    *final, y = net.scan(lstm_step if is_lstm else plain_step, first, series)
    y = y if is_lstm else _linear(y, last, last_bias).then("Tanh")
    return [y, *(state.then("Unsqueeze", [0]) for state in final if expose_hidden)]
