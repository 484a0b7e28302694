"""Primitives that mean a graph of simpler ones, and exist so that a back end can do better."""

from collections.abc import Sequence

import numpy as np

from firesteel.graph import Graph, Primitive, Value, building, evaluate, rewrite
from firesteel.graph.core import Sizes


class Composite(Primitive):
    """It has one output, and its expansion is its definition."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        raise NotImplementedError

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        with building(Graph([Value(x.dtype, x.shape) for x in inputs])) as graph:
            graph.outputs = list(self.expand(*graph.inputs))
        return evaluate(graph, inputs)


def expanded(graph: Graph) -> Graph:
    """The graph, for a back end that has no kernels for composites."""

    def rule(primitive: Primitive, *inputs: Value) -> Value | None:
        return primitive.expand(*inputs)[0] if isinstance(primitive, Composite) else None

    return rewrite(graph, [rule])
