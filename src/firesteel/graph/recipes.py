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

    def value(part: Recipe | Value) -> Value:
        if not isinstance(part, Value):
            return values[part]
        # A broadcast constant or a range is a node, and must be one of this graph.
        return builder.emit(part.node.primitive, *map(value, part.operands)) if part.node else part

    with builder.building(Graph(inputs)) as graph:
        for part in _in_order(recipes):
            if isinstance(part, Weight):
                values.setdefault(part, builder.constant(part.data))
            else:
                with builder.layer(part.source):
                    values[part] = builder.emit(part.primitive, *map(value, part.inputs))
        graph.outputs = [values[recipe] for recipe in recipes]
    return prune(graph), weights


def _in_order(recipes: Sequence[Recipe]) -> list[Recipe]:
    """Every step, after those that it reads. A chain may be too long for recursion."""
    order: dict[Recipe, None] = {}
    stack = [(recipe, False) for recipe in reversed(recipes)]
    while stack:
        part, is_ready = stack.pop()
        if is_ready or isinstance(part, Weight):
            order[part] = None
        elif part not in order:
            earlier = (x for x in reversed(part.inputs) if not isinstance(x, Value))
            stack += [(part, True), *((x, False) for x in earlier)]
    return list(order)
