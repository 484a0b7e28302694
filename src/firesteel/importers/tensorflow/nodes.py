"""Questions about a `GraphDef`, answered without importing it into TensorFlow where that can be.

A tensor is `node:port`, and a node reads it as that, or as `node` if the port is 0. `^node` only
says that the other node runs first.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from firesteel.errors import ModelError

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")


def node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    return reference if ":" in reference else f"{reference}:0"


def data_inputs(node: Any) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def by_name(graph: Any) -> dict[str, Any]:
    return {node.name: node for node in graph.node}


def every_node(graph: Any) -> Iterator[Any]:
    """Those in the bodies of functions too."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def definition(kind: str) -> Any:
    """The `OpDef` of a type that this process's TensorFlow has, or else None."""
    return op_def_registry.get(kind)


def argument_types(node: Any, operation: Any, arguments: Sequence[Any]) -> list[list[int]]:
    """The types of the tensors of each input or output argument of the node's `OpDef`."""
    values = {each.name: each.default_value for each in operation.attr} | dict(node.attr)
    found = []
    for argument in arguments:
        if argument.type_list_attr:
            found.append(list(values[argument.type_list_attr].list.type))
        else:
            count = values[argument.number_attr].i if argument.number_attr else 1
            found.append([argument.type or values[argument.type_attr].type] * count)
    return found


def output_types(node: Any) -> list[int] | None:
    if (operation := definition(node.op)) is None:
        return None
    return [t for types in argument_types(node, operation, operation.output_arg) for t in types]


def ancestors(nodes: Mapping[str, Any], references: Iterable[str]) -> set[str]:
    """The names of these nodes, and of all that they depend on."""
    found, stack = set[str](), list(map(node_name, references))
    while stack:
        if (name := stack.pop()) not in found:
            if name not in nodes:
                raise ModelError(f"the graph is not whole: it refers to {name!r}, but lacks it")
            found.add(name)
            stack += map(node_name, nodes[name].input)
    return found


def part(graph: Any, references: Iterable[str]) -> Any:
    """A copy with only what these tensors need, and with no node tied to a device."""
    kept = ancestors(by_name(graph), references)
    nodes = (node for node in graph.node if node.name in kept)
    copy = tf.compat.v1.GraphDef(node=nodes, versions=graph.versions)
    functions, queue = {x.signature.name: x for x in graph.library.function}, list(copy.node)
    for node in queue:
        called = (x.name for value in node.attr.values() for x in (value.func, *value.list.func))
        for name in filter(functions.__contains__, (node.op, *called)):
            copy.library.function.append(functions.pop(name))
            queue += copy.library.function[-1].node_def
    for node in copy.node:
        node.device = ""
        node.attr.pop("_class", None)
    return copy


def imported(graph: Any) -> Any:
    with tf.Graph().as_default() as live:
        tf.import_graph_def(graph, name="")
    return live


def inferred(graph: Any, references: Sequence[str]) -> list[Any]:
    """The `TensorSpec` that TensorFlow finds for each of these tensors."""
    live = imported(part(graph, references))
    tensors = (live.get_tensor_by_name(tensor_name(reference)) for reference in references)
    return [tf.TensorSpec(tensor.shape, tensor.dtype.base_dtype) for tensor in tensors]
