"""Constant factors, merged and turned from divisions into products where one rounding is harmless.

That is where a value goes on only into sums or into approximated functions, whose own rounding is
already up to the implementation. Before a floor, a comparison or an output, a division stays.
"""

import math

from firesteel import dtypes
from firesteel.graph import Graph, Node, Primitive, Rule, Value, rewriting
from firesteel.graph.primitives import Concat, Map, Pad, Reduce, View
from firesteel.graph.products import Conv, MatMul
from firesteel.passes.matching import applied, uniform

_APPROXIMATED = ("exp", "erf", "tanh")
_CONTINUOUS = ("add", "sub", "mul", "div", "min", "max", "neg", "abs")
# Factors within this of 1 cannot, once merged, overflow where the original did not by much.
_MODEST = 2.0**16


def merge_factors(graph: Graph) -> Rule:
    exact = set(graph.outputs)
    for node in reversed(graph.nodes):
        if _needs_exact_inputs(node, exact):
            exact.update(node.reads)
    harmless = {node for node in graph.nodes if exact.isdisjoint(node.outputs)}

    def rule(primitive: Primitive, *inputs: Value) -> Value | None:
        if not isinstance(primitive, Map) or primitive.dtype != dtypes.FLOAT32:
            return None
        x, factor = _scaled(primitive.function, inputs)
        if x is None or rewriting.original() not in harmless:
            return None
        inner, earlier = _scaled("mul", applied(x, "mul"))
        return x * factor if inner is None or rewriting.is_shared(x) else inner * (factor * earlier)

    return rule


def _needs_exact_inputs(node: Node, exact: set[Value]) -> bool:
    match node.primitive:
        case MatMul() | Conv() | Reduce("add"):
            return False
        case Map(function) if function not in _CONTINUOUS:
            return function not in _APPROXIMATED
        case Map() | View() | Pad() | Concat() | Reduce():
            return node.outputs[0] in exact
    return True


def _scaled(function: str, operands: tuple[Value, ...]) -> tuple[Value | None, float]:
    for side in {"mul": (1, 0), "div": (1,)}.get(function, ()) if operands else ():
        number = uniform(operands[side])
        if number is not None and 1 / _MODEST <= abs(number) <= _MODEST:
            return operands[1 - side], math.pow(number, 1 if function == "mul" else -1)
    return None, 1.0
