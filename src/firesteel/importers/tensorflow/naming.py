"""One order and one set of names for a converted model.

tf2onnx walks sets, so its order, and the numbers in the names that it makes up, change from one
conversion to the next. A calibration cache, a file of layer precisions and a refit all need them to
stay.
"""

import re
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from firesteel.importers.names import unique

# tf2onnx's own numbers, and those that TensorFlow gives the functions of branches and loops.
_NUMBERED = re.compile(r"__\d+|((?<=_cond|_body|_true)|(?<=_false)|_frozen)_\d+")


def settled(proto: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.from_proto(proto)
    graph = model.graph
    _order(graph)
    kept = {*graph.inputs, *graph.outputs}
    layers, tensors = set[str](), {value.name or "" for value in kept}
    for node in ir.traversal.RecursiveGraphIterator(graph):
        stem, is_made_up = _NUMBERED.subn("", node.name or node.op_type)
        is_helper = is_made_up and stem != node.op_type  # The layer itself keeps the plain name.
        node.name = unique(f"{stem}/{node.op_type}" if is_helper else stem, layers)
        names = {x: f"{node.name}:{n}" for n, x in enumerate(node.outputs) if x.name}
        for body in _bodies(node):
            names |= {x: f"{node.name}/carried_{n}" for n, x in enumerate(body.inputs)}
        for n, x in enumerate(node.inputs):
            if x is not None and x.producer() is None:
                is_own = x.name and not _NUMBERED.search(x.name)
                names.setdefault(x, str(x.name) if is_own else f"{node.name}/input_{n}")
        for value, name in names.items():
            if value not in kept:
                value.name = unique(name, tensors)
                kept.add(value)
    return ir.to_proto(model)


def _bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if isinstance(a.value, ir.Graph)]


def _sources(node: ir.Node) -> Iterator[ir.Node]:
    """The nodes of its own graph that it, or a body of it, reads from."""
    inner = (each for body in _bodies(node) for each in ir.traversal.RecursiveGraphIterator(body))
    for value in (x for reader in (node, *inner) for x in reader.inputs):
        if value is not None and (source := value.producer()) and source.graph is node.graph:
            yield source


def _order(graph: ir.Graph) -> None:
    """Depth first from the outputs, which leaves out the nodes that they do not need."""
    for body in (body for node in graph for body in _bodies(node)):
        _order(body)
    ends = (node for x in graph.outputs if (node := x.producer()) and node.graph is graph)
    stack: list[tuple[ir.Node | None, Iterator[ir.Node]]] = [(None, ends)]
    seen, ordered = set[ir.Node](), []
    while stack:
        if (source := next((x for x in stack[-1][1] if x not in seen), None)) is not None:
            seen.add(source)
            stack.append((source, _sources(source)))
        elif (finished := stack.pop()[0]) is not None:
            ordered.append(finished)
    graph.remove([node for node in graph if node not in seen], safe=True)
    graph.extend(ordered)
