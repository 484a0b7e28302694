"""Run a graph with NumPy. This is the oracle for passes and kernels, never how an engine runs."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from firesteel import symbolic
from firesteel.errors import CompilerError
from firesteel.graph.core import SEED, Graph, Sizes, Value
from firesteel.graph.primitives import concrete
from firesteel.symbolic import Shape, Symbol


def evaluate(graph: Graph, inputs: Sequence[np.ndarray], seed: int = 0) -> list[np.ndarray]:
    """The graph's outputs, for inputs in the graph's order."""
    arrays = [np.asarray(x, value.dtype) for x, value in zip(inputs, graph.inputs, strict=True)]
    shapes = [value.shape for value in graph.inputs]
    sizes: Sizes = {SEED: seed}
    bind_shapes(shapes, arrays, symbolic.symbols(*(n for shape in shapes for n in shape)), sizes)
    with np.errstate(all="ignore"):
        return [x.copy() for x in run_nodes(graph, arrays, sizes)]


def bind_shapes(
    shapes: Sequence[Shape], arrays: Sequence[np.ndarray], new: Collection[Symbol], sizes: Sizes
) -> None:
    for shape, array in zip(shapes, arrays, strict=True):
        sizes.update({dim: n for dim, n in zip(shape, array.shape, strict=True) if dim in new})


def run_nodes(graph: Graph, inputs: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
    """Run a graph or a body. Live values are kept in `sizes` too, where bodies find them."""

    def array(value: Value) -> np.ndarray:
        return value.data if value.data is not None else sizes[value]

    sizes.update(zip(graph.inputs, inputs, strict=True))
    uses = Counter([*(value for node in graph.nodes for value in node.reads), *graph.outputs])
    for node in graph.nodes:
        results = node.primitive.evaluate(sizes, *map(array, node.inputs))
        for value, result in zip(node.outputs, results, strict=True):
            if (result.dtype, result.shape) != (value.dtype, concrete(value.shape, sizes)):
                raise CompilerError(
                    f"{type(node.primitive).__name__} of {node.source} gave {result.dtype}"
                    f"{list(result.shape)}, but its type rule says {value}"
                )
            sizes[value] = result
        for value in node.reads:
            uses[value] -= 1
            if not uses[value]:
                sizes.pop(value, None)
    return [array(value) for value in graph.outputs]
