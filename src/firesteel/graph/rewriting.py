"""Passes rebuild a graph node by node, so each also folds constants and merges equal nodes."""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeAlias

from firesteel import symbolic
from firesteel.graph import builder
from firesteel.graph.core import Graph, Node, Primitive, Value
from firesteel.symbolic import Symbol

Rule: TypeAlias = Callable[..., Value | Sequence[Value] | None]
"""`rule(primitive, *inputs)` builds a replacement for a node's outputs, or returns None.
The inputs are values of the new graph, so the rule sees what was rewritten above it."""


def rewrite(
    graph: Graph, rules: Sequence[Rule], constants: Mapping[Value, Value] | None = None
) -> Graph:
    """A copy of `graph` in which the first rule that fits has replaced each node, and the given
    constants have been replaced too."""
    with builder.building(Graph()) as result:
        _copy(graph, result, rules, ChainMap(dict(constants or {})))
    return prune(result)


def original() -> Node:
    """For a rule that looked over the old graph first: the node that it is asked about."""
    node = builder.current().original
    assert node is not None
    return node


def readers(value: Value) -> int:
    """For a rule: how many nodes and outputs read this value."""
    return builder.current().readers[value]


def is_shared(value: Value) -> bool:
    """For a rule: whether several nodes read this value, so that absorbing it repeats its work."""
    return readers(value) > 1


def _copy(old: Graph, new: Graph, rules: Sequence[Rule], values: ChainMap[Value, Value]) -> None:
    new.inputs = list(old.inputs)
    counts = Counter([*(value for node in old.nodes for value in set(node.reads)), *old.outputs])
    for node in old.nodes:
        primitive: Any = node.primitive
        inputs = [values.get(value, value) for value in node.inputs]
        with builder.layer(node.source):
            for name in [f.name for f in fields(primitive)] if primitive.bodies else ():
                if isinstance(body := getattr(primitive, name), Graph):
                    with builder.building(Graph(), body=True) as copy:
                        _copy(body, copy, rules, values.new_child())
                    primitive = replace(primitive, **{name: copy})
            builder.current().original = node
            results = _replace(primitive, inputs, rules)
        for before, after in zip(node.outputs, results, strict=True):
            assert before.type == after.type, f"a rule turned {before} into {after}"
            values[before] = after
            builder.current().readers[after] += counts[before] - (after in inputs)
    new.outputs = [values.get(value, value) for value in old.outputs]


def _replace(primitive: Primitive, inputs: list[Value], rules: Sequence[Rule]) -> Sequence[Value]:
    for rule in rules:
        if (result := rule(primitive, *inputs)) is not None:
            return [result] if isinstance(result, Value) else result
    return builder.emit_all(primitive, *inputs)


def prune(graph: Graph) -> Graph:
    """Remove, in place, the nodes that nothing needs."""
    _prune(graph, set())
    return graph


def _prune(graph: Graph, live: set[Value | Symbol]) -> None:
    def need(values: Sequence[Value]) -> None:
        live.update(values, symbolic.symbols(*(n for value in values for n in value.shape)))

    need(graph.outputs)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        primitive = node.primitive
        if primitive.has_effect or not live.isdisjoint((*node.outputs, *primitive.defines)):
            kept.append(node)
            need(node.inputs + node.outputs)
            live.update(primitive.symbols)
            for body in primitive.bodies:
                _prune(body, live)
    graph.nodes = kept[::-1]
