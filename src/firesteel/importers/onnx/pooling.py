"""Pools, and MaxUnpool."""

from collections.abc import Sequence

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.importers.onnx.linear import sliding_windows
from firesteel.importers.onnx.registry import operator
from firesteel.ops import Window, pooling
from firesteel.ops.activations import in_float32


def _rounded(sliding: list[Window], ceil_mode: int, auto_pad: str) -> list[Window]:
    rounds_up = ceil_mode and not auto_pad.startswith("SAME")
    return list(map(pooling.overhanging, sliding)) if rounds_up else sliding


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    outputs: Sequence[bool],
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> list[Value]:
    sliding = sliding_windows(
        x, kernel_shape, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides
    )
    sliding = _rounded(sliding, ceil_mode, auto_pad)
    if not any(outputs[1:]):
        return [pooling.max_pool(x, sliding)]
    offsets = pooling.max_pool_offsets(x, sliding)
    return [pooling.max_pool(x, sliding), _column_major(offsets, x) if storage_order else offsets]


def _column_major(offsets: Value, x: Value) -> Value:
    """Reverse the order of the spatial axes within each channel."""
    within = ops.constant(0, dtypes.INT64)
    for n in reversed(x.shape[2:]):
        within, offsets = within * n + ops.fmod(offsets, n), offsets / n
    return offsets * symbolic.product(x.shape[2:]) + within


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    sliding = sliding_windows(
        x, kernel_shape, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides
    )
    counted = sliding if count_include_pad else None
    return pooling.average_pool(x, _rounded(sliding, ceil_mode, auto_pad), counted)


def _raised(x: Value, p: float) -> Value:
    return abs(x) if p == 1 else x * x if p == 2 else abs(x) ** p


def _root(x: Value, p: float) -> Value:
    return x if p == 1 else ops.sqrt(x) if p == 2 else x ** (1 / p)


def lp_norm(x: Value, axes: Sequence[int], p: float) -> Value:
    return _root(ops.reduce_sum(_raised(x, p), axes, True), p)


@operator("LpPool")
@in_float32
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: float = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    sliding = sliding_windows(
        x, kernel_shape, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides
    )
    return _root(pooling.pool("add", _raised(x, p), _rounded(sliding, ceil_mode, auto_pad)), p)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank), True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce_max(x, range(2, x.rank), True)


@operator("GlobalLpPool")
@in_float32
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return lp_norm(x, range(2, x.rank), p)


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    offsets: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    sliding = zip(
        sliding_windows(x, kernel_shape, pads=pads, strides=strides), x.shape[2:], strict=True
    )
    shape = [*x.shape[:2], *((n - 1) * w.stride + w.span - w.before - w.after for w, n in sliding)]
    if output_shape is not None:
        shape = ops.to_sizes(ops.conform(output_shape, [x.rank], "output_shape"))
    for n in shape:
        ops.require(symbolic.at_least(n, 0), "an axis cannot have size ", n)
    size = symbolic.product(shape)
    places = ops.checked_index(ops.conform(offsets, x.shape, "the indices"), size)
    return ops.reshape(ops.scatter(ops.full([size], 0, x.dtype), x, places), shape)
