"""The normalizations. Statistics are computed in float32 or wider, whatever `stash_type` says."""

from collections.abc import Sequence

from firesteel import ops, symbolic
from firesteel.graph import Value
from firesteel.graph.primitives import View
from firesteel.importers.onnx.operands import per_channel
from firesteel.importers.onnx.pooling import lp_norm
from firesteel.importers.onnx.refusals import invalid
from firesteel.importers.onnx.registry import element_type, operator
from firesteel.ops import Window, normalization, pooling
from firesteel.ops.activations import in_float32
from firesteel.symbolic import Dim, Shape, loops


def _scale_channels(x: Value, scale: Value, bias: Value) -> Value:
    scale, bias = (normalization.like(per_channel(each, x.rank), x) for each in (scale, bias))
    return x * scale + bias


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    opset: int,
    outputs: Sequence[bool],
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
) -> list[Value]:
    wide = ops.widen(x)
    scale, bias, centre, spread = (ops.cast(v, wide.dtype) for v in (scale, bias, mean, variance))
    if not (training_mode if opset >= 14 else any(outputs[1:]) and not is_test):
        factor = scale / ops.sqrt(spread + epsilon)
        return [ops.cast(_scale_channels(wide, factor, bias - centre * factor), x.dtype)]
    axes = [0, *range(2, x.rank)] if spatial else [0]
    batch_mean = ops.mean(wide, axes)
    centred = wide - ops.mean(wide, axes, True)
    batch_variance = ops.mean(centred * centred, axes)
    return [
        ops.cast(
            _scale_channels(centred, scale / ops.sqrt(batch_variance + epsilon), bias), x.dtype
        ),
        ops.cast(centre * momentum + batch_mean * (1 - momentum), mean.dtype),
        ops.cast(spread * momentum + batch_variance * (1 - momentum), variance.dtype),
        ops.cast(batch_mean, mean.dtype),
        ops.cast(batch_variance, variance.dtype),
    ]


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    wide, axes = ops.widen(x), normalization.axes_from(axis, x)
    y = normalization.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)
    mean = ops.mean(wide, axes, True)
    inverse = 1 / ops.sqrt(ops.mean((wide - mean) * (wide - mean), axes, True) + epsilon)
    return [y, *(ops.cast(v, element_type(stash_type)) for v in (mean, inverse))]


@operator("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = normalization.rms_norm(ops.widen(x), scale, axis=axis, epsilon=epsilon)
    return ops.cast(y, scale.dtype)


@operator("InstanceNormalization")
@in_float32
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    if (shape := _before_grouping(x)) is None:
        return _scale_channels(ops.standardize(x, range(2, x.rank), epsilon), scale, bias)
    y = normalization.standardize_groups(ops.reshape(x, shape), x.shape[1], epsilon)
    return ops.reshape(_scale_groups(y, x.shape[1], scale, bias), x.shape)


def _before_grouping(x: Value) -> Shape | None:
    """PyTorch spells a group norm as an instance norm of `[N, groups, all the rest]`. For such a
    view, the shape that it had with its channels apart."""
    if x.rank != 3 or not isinstance(view := x.primitive, View):
        return None
    _, group, rest = symbolic.axes(x.shape)
    digits = loops.digits(rest, view.index)
    by_group = {n for n, dim in enumerate(view.index) if group in symbolic.symbols(dim)}
    if len(digits) < 2 or not by_group <= digits[0][1]:
        return None
    channels, *space = (extent for extent, _ in digits)
    return x.shape[0], x.shape[1] * channels, *space


def _scale_groups(x: Value, groups: Dim, scale: Value, bias: Value) -> Value:
    shape = (groups, x.shape[1] // groups)
    spread = (ops.broadcast_to(per_channel(each, 3), shape) for each in (scale, bias))
    return _scale_channels(x, *(ops.reshape(each, x.shape[1:2]) for each in spread))


@operator("GroupNormalization")
@in_float32
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    opset: int,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if num_groups < 1:
        raise invalid(f"it cannot have {num_groups} groups")
    y = normalization.standardize_groups(x, num_groups, epsilon)
    if opset < 21:  # One scale and one bias for each group, not for each channel.
        return _scale_groups(y, num_groups, scale, bias)
    return _scale_channels(y, scale, bias)


@operator("LRN")
@in_float32
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    window = Window(size, before=(size - 1) // 2, after=size // 2)
    energy = ops.move_axis(pooling.pool("add", ops.move_axis(x * x, 1, -1), [window]), -1, 1)
    base = bias + alpha / size * energy
    if beta == 0.75:  # As nearly every model has it, and far cheaper than a power.
        return x / (ops.sqrt(base) * ops.sqrt(ops.sqrt(base)))
    return x / base**beta


@operator("LpNormalization")
@in_float32
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = lp_norm(x, [axis], p)
    return ops.where(ops.equal(norm, 0), 0, x / norm)


@operator("MeanVarianceNormalization")
def mean_variance_norm_by_flags(
    x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    return mean_variance_norm(x, axes=axes) if normalize_variance else x - ops.mean(x, axes, True)


@operator("MeanVarianceNormalization", since=9)
@in_float32
def mean_variance_norm(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    centred = x - ops.mean(x, axes or None, True)
    return centred / (ops.sqrt(ops.mean(centred * centred, axes or None, True)) + epsilon)
