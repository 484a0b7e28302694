"""Layers that work on each element, and reductions."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal

from firesteel.importers.caffe.registry import layer
from firesteel.importers.caffe.writer import END, FLOAT, Tensor, Writer, check


@layer("AbsVal")
def absolute(net: Writer, x: Tensor) -> Tensor:
    return x.then("Abs")


@layer("BNLL")
def binomial_log_likelihood(net: Writer, x: Tensor) -> Tensor:
    return x.then("Softplus")


@layer("Sigmoid", section="sigmoid_param")
def sigmoid(net: Writer, x: Tensor) -> Tensor:
    return x.then("Sigmoid")


@layer("TanH", section="tanh_param")
def tanh(net: Writer, x: Tensor) -> Tensor:
    return x.then("Tanh")


@layer("ReLU", section="relu_param")
def relu(net: Writer, x: Tensor, *, negative_slope: float = 0) -> Tensor:
    return x.then("LeakyRelu", alpha=negative_slope) if negative_slope else x.then("Relu")


@layer("ReLU6")
def relu6(net: Writer, x: Tensor) -> Tensor:
    return x.then("Clip", 0.0, 6.0)


@layer("Clip", section="clip_param")
def clip(net: Writer, x: Tensor, *, min: float, max: float) -> Tensor:
    return x.then("Clip", min, max)


@layer("PReLU", section="prelu_param")
def prelu(net: Writer, x: Tensor, *, channel_shared: bool = False) -> Tensor:
    (slope,) = net.weights(slope=[1 if channel_shared else x.known(x.axis(1), 2)])
    return x.then("PRelu", slope.aligned(1, x.rank))


@layer("ELU", section="elu_param")
def elu(net: Writer, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.then("Elu", alpha=alpha)


@layer("Swish", section="swish_param")
def swish(net: Writer, x: Tensor, *, beta: float = 1) -> Tensor:
    return x * x.affine(beta).then("Sigmoid")


@layer("Threshold", section="threshold_param")
def above(net: Writer, x: Tensor, *, threshold: float = 0) -> Tensor:
    return (x > threshold).then("Cast", to=FLOAT)


def _log_of(base: float) -> float:
    check(base == -1 or (base > 0 and base != 1), f"its base cannot be {base}")
    return 1 if base == -1 else math.log(base)


@layer("Exp", section="exp_param")
def exp(net: Writer, x: Tensor, *, base: float = -1, scale: float = 1, shift: float = 0) -> Tensor:
    return x.affine(scale * _log_of(base), shift * _log_of(base)).then("Exp")


@layer("Log", section="log_param")
def log(net: Writer, x: Tensor, *, base: float = -1, scale: float = 1, shift: float = 0) -> Tensor:
    return x.affine(scale, shift).then("Log").affine(1 / _log_of(base))


@layer("Power", section="power_param")
def raised(
    net: Writer, x: Tensor, *, power: float = 1, scale: float = 1, shift: float = 0
) -> Tensor:
    return x.affine(scale, shift) if power == 1 else x.affine(scale, shift) ** power


@layer("Dropout", section="dropout_param")
def dropout(
    net: Writer, x: Tensor, *, dropout_ratio: float = 0.5, scale_train: bool = True
) -> Tensor:
    return x if scale_train else x * (1 - dropout_ratio)


@layer("Eltwise", section="eltwise_param")
def eltwise(
    net: Writer,
    first: Tensor,
    *others: Tensor,
    operation: Literal["PROD", "SUM", "MAX"] = "SUM",
    coeff: Sequence[float] = (),
    stable_prod_grad: bool = True,
) -> Tensor:
    terms = [first, *others]
    check(all(x.rank == first.rank for x in others), "its bottoms differ in rank")
    if coeff:
        check(
            operation == "SUM" and len(coeff) == len(terms), "only SUM takes a coeff, one a bottom"
        )
        terms = list(map(Tensor.affine, terms, coeff))
    operator = {"PROD": "Mul", "SUM": "Add", "MAX": "Max"}[operation]
    return reduce(lambda a, b: a.then(operator, b), terms)


def _covered(x: Tensor, axis: int, count: int) -> list[int | None]:
    """The shape of a weight that covers `count` axes, or all the rest if that is -1."""
    start = x.axis(axis) if count else 0
    check(-1 <= count <= x.rank - start, f"its bottom has no {count} axes from axis {axis}")
    return [x.known(n, n + 1) for n in range(start, x.rank if count < 0 else start + count)]


def _along(x: Tensor, operand: Tensor, axis: int) -> Tensor:
    if not operand.rank:
        return operand
    _covered(x, axis, operand.rank)
    return operand.aligned(x.axis(axis), x.rank)


@layer("Bias", section="bias_param")
def shifted(
    net: Writer, x: Tensor, bias: Tensor | None = None, *, axis: int = 1, num_axes: int = 1
) -> Tensor:
    return x + _along(x, bias or net.weights(bias=_covered(x, axis, num_axes))[0], axis)


@layer("Scale", section="scale_param")
def scaled(
    net: Writer,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 1,
    num_axes: int = 1,
    bias_term: bool = False,
) -> Tensor:
    shape = _covered(x, axis, given.rank if given else num_axes)
    scale, bias = net.weights(scale=None if given else shape, bias=shape if bias_term else None)
    y = x * _along(x, given or scale, axis)
    return y + _along(x, bias, axis) if bias else y


@layer("Axpy")
def axpy(net: Writer, scale: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return scale.aligned(0, x.rank) * x + y


@layer("Softmax", section="softmax_param")
def softmax(net: Writer, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.then("Softmax", axis=axis)


@layer("Reduction", section="reduction_param")
def reduction(
    net: Writer,
    x: Tensor,
    *,
    operation: Literal["SUM", "ASUM", "SUMSQ", "MEAN"] = "SUM",
    axis: int = 0,
    coeff: float = 1,
) -> Tensor:
    kind = {"SUM": "Sum", "ASUM": "L1", "SUMSQ": "SumSquare", "MEAN": "Mean"}[operation]
    return x.reduce(kind, range(x.axis(axis), x.rank), keep=False).affine(coeff)


@layer("ArgMax", section="argmax_param")
def arg_max(
    net: Writer, x: Tensor, *, out_max_val: bool = False, top_k: int = 1, axis: int | None = None
) -> Tensor:
    check(top_k >= 1, "top_k must be at least 1")
    if axis is not None:
        values, places = _greatest(x, x.axis(axis), top_k)
        return values if out_max_val else places
    values, places = _greatest(x.reshape(x.count(0, 1), 1, x.count(1)), 2, top_k)
    return (places.then("Concat", values, axis=1) if out_max_val else places).aligned(0, x.rank)


def _greatest(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """Of equal values, Caffe takes the last first."""
    if count == 1:
        values, places = x.reduce("Max", [axis]), x.then("ArgMax", axis=axis, select_last_index=1)
    else:
        backwards = x.then("Slice", [-1], [-END], [axis], [-1])
        values, places = x.writer.many(2, "TopK", [backwards, [count]], {"axis": axis})
        places = x.sizes(axis, axis + 1) - 1 - places
    return values, places.then("Cast", to=FLOAT)
