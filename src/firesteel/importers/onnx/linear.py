"""Matrix products and convolutions."""

from collections.abc import Sequence
from dataclasses import replace

from firesteel import dtypes, ops, symbolic
from firesteel.errors import ShapeError
from firesteel.graph import Value, builder
from firesteel.importers.onnx.operands import per_channel
from firesteel.importers.onnx.refusals import choice, invalid, unsupported
from firesteel.importers.onnx.registry import operator
from firesteel.ops import Window
from firesteel.symbolic import Dim

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return a @ b


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    if b.rank != 2:
        raise builder.failure(ShapeError, f"B must be a matrix, not {b}").exception()
    a = ops.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    product = a @ (ops.transpose(b) if transB else b)
    has_fractions = dtypes.is_integer(a.dtype) and (alpha % 1 or beta % 1)
    dtype = dtypes.FLOAT64 if has_fractions else dtypes.accumulator(a.dtype)

    def scaled(x: Value, factor: float) -> Value:
        return ops.cast(x, dtype) if factor == 1 else ops.cast(x, dtype) * factor

    if c is None or beta == 0:
        return product if alpha == 1 else ops.cast(scaled(product, alpha), a.dtype)
    if alpha == beta == 1:
        return product + ops.broadcast_to(c, product.shape)
    total = scaled(product, alpha) + ops.broadcast_to(scaled(c, beta), product.shape)
    return ops.cast(total, a.dtype)


def sliding_windows(
    x: Value,
    kernel_shape: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[Window]:
    """The windows that the attributes of a convolution or a pool describe."""
    rank = x.rank - 2
    if rank < 1 or len(kernel_shape) != rank:
        message = f"a kernel of shape {list(kernel_shape)} cannot slide over {x}"
        raise builder.failure(ShapeError, message).exception()
    sizes = [n for n in kernel_shape if isinstance(n, int)]
    if len(sizes) < rank:
        raise unsupported("the size of its kernel is not known until run time. Give it in `shapes`")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and choice(auto_pad or "NOTSET", _AUTO_PADS, "auto_pad") == "NOTSET" else ()
    pads = pads or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise invalid(f"its strides, dilations and pads do not fit {rank} axes")
    if min(*sizes, *strides, *dilations) < 1:
        raise invalid("its kernel sizes, strides and dilations must be positive")
    windows = list(map(Window, sizes, strides, dilations, pads[:rank], pads[rank:]))
    if not choice(auto_pad or "NOTSET", _AUTO_PADS, "auto_pad").startswith("SAME"):
        return windows
    totals = (w.span - 1 - (n - 1) % w.stride for w, n in zip(windows, x.shape[2:], strict=True))
    return [_padded(w, total, auto_pad) for w, total in zip(windows, totals, strict=True)]


def _padded(window: Window, total: Dim, auto_pad: str) -> Window:
    total = symbolic.maximum(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def with_bias(y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    return y + per_channel(ops.conform(bias, [y.shape[1]], "the bias"), y.rank)


@operator("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    taps = kernel_shape or w.shape[2:]
    sliding = sliding_windows(
        x, taps, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides
    )
    return with_bias(ops.conv(x, w, sliding, group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    taps = kernel_shape or w.shape[2:]
    sliding = sliding_windows(
        x, taps, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides
    )
    extras = output_padding or [0] * len(sliding)
    for axis, (window, n, extra) in enumerate(zip(sliding, x.shape[2:], extras, strict=True)):
        whole = (n - 1) * window.stride + window.span
        size = whole + extra - window.before - window.after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - len(sliding)] if output_shape else n * window.stride
            window = _padded(window, whole + extra - size, auto_pad)
        sliding[axis] = replace(window, after=whole - window.before - size)
    return with_bias(ops.conv_transpose(x, w, sliding, group), bias)
