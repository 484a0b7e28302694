"""The readable form of a graph."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from firesteel.graph.core import Failure, Graph, Node, Value
from firesteel.printing import printable

_SHOWN_ELEMENTS = 6


def text(graph: Graph) -> str:
    """One line for each node: its results, primitive, inputs, attributes and source layer."""
    return "\n".join(map(printable, _graph("graph", graph, {})))


def _name(value: Value, names: dict[Value, str]) -> str:
    if value.data is not None and value.node is None:
        if value.data.size <= _SHOWN_ELEMENTS:
            return " ".join(np.array2string(value.data, separator=", ").split())
        return f"constant {value}"
    return names.setdefault(value, f"%{value.name!r}" if value.name else f"%{len(names)}")


def _graph(title: str, graph: Graph, names: dict[Value, str]) -> Iterator[str]:
    yield f"{title}({', '.join(f'{_name(x, names)}: {x}' for x in graph.inputs)}):"
    for node in graph.nodes:
        yield from (f"  {line}" for line in _node(node, names))
    yield f"  return {', '.join(_name(x, names) for x in graph.outputs)}"


def _node(node: Node, names: dict[Value, str]) -> Iterator[str]:
    primitive: Any = node.primitive
    arguments = [_name(x, names) for x in node.inputs]
    attributes = {item.name: getattr(primitive, item.name) for item in fields(primitive)}
    title = type(primitive).__name__.lower()
    if title == "map":
        title = attributes.pop("function")
    for key, attribute in attributes.items():
        if key not in ("shape", "dtype") and not isinstance(attribute, Graph | Failure):
            arguments.append(f"{key}={attribute}")
    results = ", ".join(f"{_name(x, names)}: {x}" for x in node.outputs)
    comment = f"  # {node.source}" if str(node.source) else ""
    yield f"{results}{' = ' if results else ''}{title}({', '.join(arguments)}){comment}"
    for key, body in attributes.items():
        if isinstance(body, Graph):
            yield from (f"  {line}" for line in _graph(key, body, names))
