"""Compute only the row that is read. A classifier uses one token of its encoder's last layer.

Going backwards, each value learns along which axes all its readers want the same one position. Its
node then runs on that position alone, and is broadcast back so that its type stays the same.
"""

from __future__ import annotations

from typing import TypeAlias

from firesteel import ops, symbolic
from firesteel.graph import Graph, Node, Primitive, Rule, Value, emit, emit_all, rewriting
from firesteel.graph.control import Guard
from firesteel.graph.primitives import Map, Reduce, View
from firesteel.graph.products import MatMul

Wanted: TypeAlias = dict[int, int]
"""For some axes, the only position that is read."""


def only_those_read(graph: Graph) -> Rule:
    guards = {
        n.primitive.condition: n.primitive for n in graph.nodes if isinstance(n.primitive, Guard)
    }
    wanted: dict[Value, Wanted] = {value: {} for value in graph.outputs}
    for node in reversed(graph.nodes):
        own = wanted.get(node.outputs[0], {}) if node.outputs else {}
        for n, value in enumerate(node.reads):
            now = _of_operand(node, n, own)
            now = {axis: at for axis, at in now.items() if _exists(value, axis, at) in (1, *guards)}
            wanted[value] = dict(now.items() & wanted.get(value, now).items())

    def rule(primitive: Primitive, *inputs: Value) -> Value | None:
        node = rewriting.original()
        if not isinstance(primitive, Map | Reduce | MatMul):
            return None
        (result,) = node.outputs
        own = {axis: at for axis, at in wanted.get(result, {}).items() if result.shape[axis] != 1}
        if not own:
            return None
        for axis, at in own.items():
            if (guard := guards.get(_exists(result, axis, at))) is not None:
                emit_all(guard)  # It is needed sooner now.
        operands = list(inputs)
        for n in range(len(operands)):
            for axis, at in _of_operand(node, n, own).items():
                operands[n] = ops.narrow(operands[n], axis, at, 1)
        return ops.broadcast_to(emit(primitive, *operands), result.shape)

    return rule


def _exists(value: Value, axis: int, position: int) -> symbolic.Dim:
    return symbolic.at_least(value.shape[axis] - 1, position)


def _of_operand(node: Node, n: int, wanted: Wanted) -> Wanted:
    primitive = node.primitive
    if isinstance(primitive, View):
        axes = symbolic.axes(primitive.shape)
        index = primitive.at(tuple(wanted.get(axis, i) for axis, i in enumerate(axes)))
        return {axis: at for axis, at in enumerate(index) if isinstance(at, int) and at >= 0}
    if isinstance(primitive, Reduce):
        kept = [axis for axis in range(node.inputs[0].rank) if axis not in primitive.axes]
        return {kept[axis]: at for axis, at in wanted.items()}
    if isinstance(primitive, MatMul):
        missing = node.outputs[0].rank - node.inputs[n].rank
        summed = node.inputs[n].rank - 1 - n
        moved = {axis - missing: at for axis, at in wanted.items()}
        return {axis: at for axis, at in moved.items() if axis >= 0 and axis != summed}
    return wanted if isinstance(primitive, Map) else {}
