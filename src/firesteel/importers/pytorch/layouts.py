"""Strides and shared memory, which PyTorch's graphs have and ONNX's do not."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int, optimization_hint

from firesteel.errors import UnsupportedError

aten = torch.ops.aten
_ON_A_SLICE = "the model calls as_strided on a slice. Call .clone() on the slice first"


def memory_order(tensor: Any) -> list[int] | None:
    """A traced tensor's axes from the outermost in memory, or None if it has gaps or repeats."""
    sizes, strides = (list(map(optimization_hint, x)) for x in (tensor.shape, tensor.stride()))
    long = iter(sorted((a for a, n in enumerate(sizes) if n > 1), key=lambda a: -strides[a]))
    order = [next(long) if n > 1 else axis for axis, n in enumerate(sizes)]
    step = 1
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != step:
            return None
        step *= sizes[axis]
    return order


def dense_order(tensor: Any) -> list[int]:
    """The same, for a tensor that must fill its memory from the start."""
    order = memory_order(tensor)
    if order is None or tensor.storage_offset() != 0:
        raise UnsupportedError(_ON_A_SLICE)
    return order


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def base_of(node: Any) -> Any:
    """The node that made the memory of which `node` is a view."""
    while is_view(node):
        node = node.args[0]
    return node


def is_view(node: Any) -> bool:
    is_item = node.op == "call_function" and getattr(node.target, "__name__", "") == "getitem"
    return is_view(node.args[0]) if is_item else getattr(node.target, "is_view", False)


def permuted(node: Any, order: list[int]) -> Any:
    """A new node right after `node`, with its axes in this order."""
    with node.graph.inserting_after(node):
        result = node.graph.call_function(aten.permute.default, (node, order))
    result.meta["val"] = node.meta["val"].permute(order)
    return result


def resolve_strides(graph: Any) -> None:
    """Give each `as_strided` its memory in row-major order, as its ONNX function assumes."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        base = base_of(node)
        offset = (node.args[3:] or [None])[0]
        if offset is None:
            offset = node.meta["val"].storage_offset()
            if not is_concrete_int(offset):
                raise UnsupportedError(_ON_A_SLICE)
            offset = int(offset)
        node.args = (permuted(base, dense_order(base.meta["val"])), *node.args[1:3], offset)
