"""What rules share: questions about values, and ways to remake them."""

from typing import Any

import numpy as np

from firesteel import ops, symbolic
from firesteel.errors import DataError
from firesteel.graph import Primitive, Value, builder, emit, folding
from firesteel.graph.primitives import Check, Map, View


def applied(value: Value, function: str) -> tuple[Value, ...]:
    """The operands, if `value` is this elementwise function of them, and else nothing."""
    is_match = isinstance(value.primitive, Map) and value.primitive.function == function
    return value.operands if is_match else ()


def unviewed(value: Value) -> Value:
    return value.operands[0] if isinstance(value.primitive, View) else value


def untransposed(value: Value) -> tuple[Value, list[int]]:
    """What `value` is a transposition of, if only itself, and each axis's place in that."""
    source, axes = unviewed(value), symbolic.axes(value.shape)
    if isinstance(view := value.primitive, View) and source.rank == value.rank:
        free, order = dict(enumerate(zip(view.index, source.shape, strict=True))), []
        for axis in zip(axes, value.shape, strict=True):
            if (place := next((n for n, other in free.items() if other == axis), None)) is not None:
                order.append(place)
                del free[place]
        if not free:
            return source, order
    return value, list(range(value.rank))


def uniform(value: Value) -> Any:
    """The number in every element, if the build knows that there is just one, and else None."""
    data = unviewed(value).data
    is_fixed = unviewed(value).recipe is None
    return data.flat[0] if data is not None and data.size == 1 and is_fixed else None


def redone(value: Value, *operands: Value, primitive: Primitive | None = None) -> Value:
    """The node of `value` on other operands. It stays in its own layer, whose name profiles show
    and precisions go by."""
    assert value.node is not None
    with builder.layer(value.node.source):
        return emit(primitive or value.node.primitive, *operands)


def assume_below(weights: Value, limit: float) -> Value | None:
    """The weights, if all their magnitudes are below a limit. A refit will check that again."""
    if weights.data is None or folding.is_too_large(weights):
        return None
    if not (np.abs(weights.data) < limit).all():
        return None
    if weights.recipe is None:
        return weights
    outliers = ops.reduce_max(~(abs(weights) < limit), keepdims=True)
    names = ", ".join(repr(weight.name) for weight in builder.weights_of([weights.recipe]))
    failure = builder.failure(
        DataError, f"the engine needs what follows from {names} to be below {limit}"
    )
    one = emit(Check(failure), ops.full(outliers.shape, 1, "int32"), ~outliers)
    return weights * ops.cast(one, weights.dtype)
