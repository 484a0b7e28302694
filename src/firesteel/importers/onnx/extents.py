"""How large and how deep a model is, found before any of it is imported."""

import math
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from firesteel.errors import LimitError

MAX_NESTING = 24
"""How deep subgraphs and calls of functions may nest."""
TOO_DEEP = f"subgraphs and functions nest more than {MAX_NESTING} deep"
MAX_NODES = 1_000_000
"""How many nodes a model may have, with each function's counted once for each call."""
MAX_CASES = 32
"""How many times the rest of a graph may be imported again because a rank is not certain."""
MAX_TRACES = 1024
"""How many times one body may be imported. Each loop around it may double that."""
MAX_RANK = 32
"""How many axes a tensor of a model may have."""
MAX_SPARSE = 1 << 28
"""How many elements the sparse tensors of a model may have together, once they are dense."""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if isinstance(a.value, ir.Graph)]


def check_size(model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    """Refuse functions that multiply each other, in a time that follows the size of the file."""
    known: dict[ir.Graph, int] = {}

    def count(nodes: Iterable[ir.Node], depth: int) -> int:
        total = 0
        for node in nodes:
            function = model.functions.get(node.op_identifier())
            for body in subgraphs(node) + ([] if function is None else [function.graph]):
                # Deeper ones are refused where the import reaches them, with their node's name.
                if body not in known and depth < MAX_NESTING:
                    known[body] = 0  # For a function that calls itself.
                    known[body] = count(body, depth + 1)
                total += known.get(body, 0)
            total += 1
        return total

    check_count(count(nodes, 0))


def check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise LimitError(f"the model expands to more than {MAX_NODES:,} nodes")


def check_declarations(model: onnx.ModelProto) -> None:
    """Refuse what is too deep to be parsed, and tensors that would be too large once they are."""
    called = (a for each in model.functions for node in each.node for a in node.attribute)
    graphs, sparse = [model.graph, *(a.g for a in called if a.type == a.GRAPH)], 0
    for _ in range(MAX_NESTING + 1):
        attributes = [a for graph in graphs for node in graph.node for a in node.attribute]
        thin = [x for graph in graphs for x in graph.sparse_initializer]
        thin += [a.sparse_tensor for a in attributes if a.type == a.SPARSE_TENSOR]
        for tensor in (x for graph in graphs for x in graph.initializer):
            check_rank(len(tensor.dims), tensor.name)
        for value in (x for graph in graphs for x in graph.input):
            check_rank(len(value.type.tensor_type.shape.dim), value.name)
        for tensor in thin:
            check_rank(len(tensor.dims), tensor.values.name)
            sparse += abs(math.prod(tensor.dims))
        if sparse > MAX_SPARSE:
            raise LimitError(f"sparse tensors have {sparse:,} elements, over {MAX_SPARSE:,} in all")
        if not (graphs := [a.g for a in attributes if a.type == a.GRAPH]):
            return
    raise LimitError(TOO_DEEP)


def lacks_data(tensor: onnx.TensorProto) -> bool:
    """onnx_ir would fill such a tensor with zeros, however large it says that it is."""
    kinds = ("float", "double", "int32", "int64", "uint64", "string")
    has_data = tensor.HasField("raw_data") or any(getattr(tensor, f"{k}_data") for k in kinds)
    return all(tensor.dims) and not has_data


def check_rank(rank: int, name: str | None) -> None:
    if rank > MAX_RANK:
        raise LimitError(f"the tensor {name!r} has {rank:,} axes, but the limit is {MAX_RANK}")
