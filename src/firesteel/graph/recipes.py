"""Weights keep their recipe: folding, packing and transforming them is a graph too.

The builder records each node that it folds. A normal build forgets the records before any pass
runs. A refittable one keeps them, which stops passes from looking at a weight's values or merging
equal weights, and in the end turns them back into a graph.
"""

from collections.abc import Sequence
from dataclasses import replace

from firesteel.graph import builder
from firesteel.graph.core import Graph, Recipe, Value, Weight
from firesteel.graph.rewriting import prune, rewrite


def settle(graph: Graph, refittable: bool) -> Graph:
    """A copy in which only the constants that a refit may change have a recipe."""
    reads = [*(value for node in graph.walk() for value in node.inputs), *graph.outputs]
    reads += [x for node in graph.walk() for body in node.primitive.bodies for x in body.outputs]
    fixed = {
        value: replace(value, recipe=None)
        for value in reads
        if value.recipe is not None and value.node is None
        if not refittable or all(weight.is_frozen for weight in builder.weights_of([value.recipe]))
    }
    return rewrite(graph, [], fixed)


def unfold(recipes: Sequence[Recipe]) -> tuple[Graph, list[Weight]]:
    """The graph that computes these, and the weight that each of its inputs stands for."""
    weights = [weight for weight in builder.weights_of(recipes) if not weight.is_frozen]
    inputs = [Value(weight.data.dtype, weight.data.shape, name=weight.name) for weight in weights]
    values: dict[Recipe, Value] = dict(zip(weights, inputs, strict=True))

    def compute(part: Recipe | Value) -> Value:
        if isinstance(part, Value):
            # A broadcast constant or a range is a node, and must be one of this graph.
            return (
                part
                if part.node is None
                else builder.emit(part.node.primitive, *map(compute, part.operands))
            )
        if part not in values:
            if isinstance(part, Weight):
                return builder.constant(part.data)
            operands = [compute(operand) for operand in part.inputs]
            with builder.layer(part.source):
                values[part] = builder.emit(part.primitive, *operands)
        return values[part]

    with builder.building(Graph(inputs)) as graph:
        graph.outputs = [compute(recipe) for recipe in recipes]
    return prune(graph), weights
