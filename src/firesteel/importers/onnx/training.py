"""Losses, and single steps of optimizers."""

from collections.abc import Callable, Sequence
from functools import partial

from firesteel import dtypes, ops
from firesteel.errors import ModelError
from firesteel.graph import Value
from firesteel.graph.core import VALUE
from firesteel.importers.onnx.refusals import choice
from firesteel.importers.onnx.registry import operator

optimizer = partial(operator, domain="ai.onnx.preview.training")


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    batch, classes, *space = x.shape
    labels = ops.cast(ops.conform(labels, (batch, *space), "the label tensor"), dtypes.INT64)
    counts = ops.full(labels.shape, True, dtypes.BOOL)
    if ignore_index is not None:
        counts = ~ops.equal(labels, ignore_index)
        labels = ops.where(counts, labels, 0)
    labels = ops.checked_index(ops.check(labels, labels >= 0, "a label is ", VALUE), classes)
    grid = ops.positions(labels.shape)
    picked = ops.widen(ops.gather_unchecked(x, grid[0], labels, *grid[1:]))
    scale = ops.constant(1, picked.dtype)
    if weights is not None:
        scale = ops.widen(
            ops.gather_unchecked(ops.conform(weights, [classes], "the weights"), labels)
        )
    loss = ops.where(counts, -picked * scale, 0)
    if choice(reduction, ("none", "sum", "mean"), "reduction") != "none":
        loss = ops.reduce_sum(loss)
    if reduction == "mean":
        loss = loss / ops.reduce_sum(ops.where(counts, scale, 0))
    return ops.cast(loss, x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Value]:
    logs = ops.log_softmax(ops.widen(scores), 1)
    loss = negative_log_likelihood(
        logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return [ops.cast(loss, scores.dtype), ops.cast(logs, scores.dtype)]


def _update_each(
    update: Callable[..., Sequence[Value]], inputs: Sequence[Value], kinds: int, decay: float
) -> list[Value]:
    """After the rate and the step count come all the parameters, then all their gradients, then
    all of each kind of state. The results are laid out alike, without the gradients."""
    rate, step, *tensors = inputs
    count, extra = divmod(len(tensors), kinds)
    ops.require(int(extra == 0), f"each parameter needs {kinds} inputs", error=ModelError)
    results = []
    for n in range(count):
        x, gradient, *states = tensors[n::count]
        scalars = (ops.cast(scalar, x.dtype) for scalar in (rate, step))
        results.append(update(*scalars, x, decay * x + gradient, *states))
    return [value for kind in zip(*results, strict=True) for value in kind]


@optimizer("Adagrad")
def adagrad(
    *inputs: Value, decay_factor: float = 0.0, epsilon: float = 1e-6, norm_coefficient: float = 0.0
) -> list[Value]:
    def update(rate: Value, step: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares = squares + gradient * gradient
        rate = rate / (1 + step * decay_factor)
        return [x - rate * gradient / (ops.sqrt(squares) + epsilon), squares]

    return _update_each(update, inputs, 3, norm_coefficient)


@optimizer("Momentum")
def momentum(
    *inputs: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    looks_ahead = choice(mode, ("standard", "nesterov"), "mode") == "nesterov"

    def update(rate: Value, step: Value, x: Value, gradient: Value, speed: Value) -> list[Value]:
        speed = alpha * speed + ops.where(step > 0, beta * gradient, gradient)
        return [x - rate * (gradient + alpha * speed if looks_ahead else speed), speed]

    return _update_each(update, inputs, 3, norm_coefficient)


@optimizer("Adam")
def adam(
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def update(
        rate: Value, step: Value, x: Value, gradient: Value, speed: Value, squares: Value
    ) -> list[Value]:
        speed = alpha * speed + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        unbiased = rate * ops.sqrt(1 - ops.power(beta, step)) / (1 - ops.power(alpha, step))
        x = x - ops.where(step > 0, unbiased, rate) * speed / (ops.sqrt(squares) + epsilon)
        return [(1 - norm_coefficient_post) * x, speed, squares]

    return _update_each(update, inputs, 4, norm_coefficient)
