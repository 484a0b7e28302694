"""Activations, the softmax family and Dropout."""

from collections.abc import Sequence

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.importers.onnx.operands import per_channel
from firesteel.importers.onnx.refusals import choice
from firesteel.importers.onnx.registry import operator
from firesteel.ops import activations, random
from firesteel.ops.activations import in_float32


@operator("Relu")
def relu(x: Value) -> Value:
    return ops.relu(x)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value, *, opset: int) -> Value:
    if opset < 7 and slope.rank == 1:
        slope = per_channel(slope, x.rank)
    return activations.leaky_relu(x, slope)


@operator("ThresholdedRelu")
@in_float32
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@operator("Selu")
@in_float32
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return activations.elu(x, alpha) * gamma


@operator("Celu")
@in_float32
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.relu(x) + ops.minimum((ops.exp(x / alpha) - 1) * alpha, 0)


@operator("Sigmoid")
def sigmoid(x: Value) -> Value:
    return ops.sigmoid(x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@operator("HardSwish")
@in_float32
def hard_swish(x: Value) -> Value:
    return x * activations.hard_sigmoid(x, 1 / 6, 0.5)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.swish(x, alpha)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, choice(approximate, ("none", "tanh"), "approximate") == "tanh")


@operator("Softplus")
def softplus(x: Value) -> Value:
    return activations.softplus(x)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return activations.softsign(x)


@operator("Mish")
def mish(x: Value) -> Value:
    return activations.mish(x)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = ops.widen(x) if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT64)
    shrunk = ops.where(wide < -lambd, wide + bias, ops.where(wide > lambd, wide - bias, 0))
    return ops.cast(shrunk, x.dtype)


@operator("Affine")
@in_float32
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@operator("ImageScaler")
@in_float32
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Value:
    return x * scale + ops.broadcast_to(per_channel(ops.constant(bias, x.dtype), x.rank), x.shape)


def _softmax_axes(x: Value, axis: int | None, opset: int) -> range:
    """Before opset 13, a row is everything from the axis on."""
    if opset >= 13:
        axis = ops.normalize_axis(-1 if axis is None else axis, x.rank)
        return range(axis, axis + 1)
    return range(ops.normalize_axis(1 if axis is None else axis, x.rank), x.rank)


@operator("Softmax")
def softmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    return ops.softmax(x, _softmax_axes(x, axis, opset))


@operator("LogSoftmax")
def log_softmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    return ops.log_softmax(x, _softmax_axes(x, axis, opset))


@operator("Hardmax")
def hardmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    axes = _softmax_axes(x, axis, opset)
    row = slice(axes.start, axes.stop)
    column = ops.iota(x.shape, symbolic.flatten(symbolic.axes(x.shape)[row], x.shape[row]))
    is_best = ops.equal(x, ops.reduce_max(x, axes, True)) | ops.is_nan(x)
    first = ops.reduce_min(ops.where(is_best, column, x.size), axes, True)
    return ops.cast(ops.equal(column, first), x.dtype)


@operator("Dropout")
def dropout_for_inference(
    x: Value, *, opset: int, ratio: float = 0.5, is_test: int = 0
) -> tuple[Value, Value]:
    return x, ops.full(x.shape, 1, dtypes.BOOL if opset >= 10 else x.dtype)


@operator("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if training is None or ops.known_sizes(training) == [0]:
        return x, ops.full(x.shape, True, dtypes.BOOL)
    wide = ops.widen(x)
    given = ops.constant(0.5, wide.dtype) if ratio is None else ops.cast(ratio, wide.dtype)
    dropped = ops.where(ops.reshape(training, ()), ops.reshape(given, ()), 0)
    keep = random.uniform(x.shape, wide.dtype, seed) >= dropped
    return ops.cast(wide * ops.cast(keep, wide.dtype) / (1 - dropped), x.dtype), keep
