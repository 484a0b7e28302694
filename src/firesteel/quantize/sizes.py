"""The layers whose result is rounded into a size, as a predicted duration is.

An error of any size may move such a rounding, and then the whole output has another shape.
"""

from collections.abc import Callable, Iterable

from firesteel import dtypes
from firesteel.graph import Graph, Node, Value
from firesteel.graph.control import Bind


def deciding(graph: Graph) -> set[Node]:
    """Every node before a float whose value becomes a size. A count of comparisons, as after a
    detector's threshold, is no such float: a small error adds or drops only a doubtful row."""
    sizes = (node.inputs[0] for node in graph.walk() if isinstance(node.primitive, Bind))
    whole = _before(sizes, lambda x: dtypes.is_integer(x.dtype))
    floats = (x for node in whole for x in node.inputs if _is_converted(x, node))
    return _before(floats, lambda _: True)


def _is_converted(x: Value, reader: Node) -> bool:
    return dtypes.is_float(x.dtype) and getattr(reader.primitive, "function", None) == "cast"


def _before(values: Iterable[Value], follows: Callable[[Value], bool]) -> set[Node]:
    found, stack = set[Node](), list(values)
    while stack:
        value = stack.pop()
        if value.node is not None and value.node not in found and follows(value):
            found.add(value.node)
            stack += value.node.inputs
            stack += (x for body in value.node.primitive.bodies for x in body.outputs)
    return found
