"""Questions that rules ask about values."""

from typing import Any

from firesteel.graph import Value
from firesteel.graph.primitives import Map, View


def applied(value: Value, function: str) -> tuple[Value, ...]:
    """The operands, if `value` is this elementwise function of them, and else nothing."""
    is_match = isinstance(value.primitive, Map) and value.primitive.function == function
    return value.operands if is_match else ()


def unviewed(value: Value) -> Value:
    return value.operands[0] if isinstance(value.primitive, View) else value


def uniform(value: Value) -> Any:
    """The number in every element, if the build knows that there is just one, and else None."""
    data = unviewed(value).data
    return data.flat[0] if data is not None and data.size == 1 else None
