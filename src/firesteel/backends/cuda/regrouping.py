"""Fewer and larger launches: products that share their left operand become one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Graph, Node, Primitive, Value, emit, rewrite, terms
from firesteel.graph.primitives import Map, View
from firesteel.graph.products import Attention, MatMul
from firesteel.graph.rewriting import original
from firesteel.graph.terms import Term
from firesteel.passes.matching import applied, uniform, unviewed


def regroup(graph: Graph) -> Graph:
    graph = rewrite(graph, [_uniform_constants, _scale_scores])
    return rewrite(graph, [_Merger(graph)])


def _uniform_constants(primitive: Primitive, *inputs: Value) -> Value | None:
    """Exporters write a row of trues into masks, which hides that every query has the same one."""
    if not isinstance(primitive, View):
        return None
    (x,) = inputs
    if x.node or x.recipe or x.data is None or x.data.size < 2 or x.dtype.hasobject:
        return None
    bits = x.data.view(f"u{x.dtype.itemsize}")
    if bits.min() != bits.max():
        return None
    return ops.full(primitive.shape, x.data.flat[0], x.dtype)


def _scale_scores(primitive: Primitive, *inputs: Value) -> Value | None:
    """A factor on the queries or the keys costs nothing on the scores, where it is in float32."""
    if not isinstance(primitive, Attention):
        return None
    (q, a), (k, b) = map(_unscaled, inputs[:2])
    if a == b == 1:
        return None

    def scaled(term: Term) -> Term:
        if term.kind != "argument" or term.detail != 0:
            return term
        wide = terms.apply("cast", dtypes.FLOAT32, term)
        product = terms.apply("mul", wide.dtype, wide, terms.constant(a * b, wide.dtype))
        return terms.apply("cast", term.dtype, product)

    (score,) = terms.transform([primitive.score], scaled)
    return emit(replace(primitive, score=score), q, k, *inputs[2:])


def _unscaled(x: Value) -> tuple[Value, float]:
    operands = applied(unviewed(x), "mul")
    for kept, other in (operands, operands[::-1]) if operands else ():
        if (factor := uniform(other)) is not None and 2.0**-8 < abs(factor) < 2.0**8:
            return emit(x.primitive, kept) if isinstance(x.primitive, View) else kept, float(factor)
    return x, 1


@dataclass(frozen=True)
class _Share:
    """A node's place among the nodes that do the same to the other products."""

    twins: tuple[Node, ...]
    start: int


class _Merger:
    """Queries, keys and values: the products merge, and so does the elementwise work after them.
    Each reader then takes its own columns, which is free only if no such work is left."""

    def __init__(self, graph: Graph) -> None:
        self.shares: dict[Node, _Share] = {}
        self.merged: dict[tuple[Node, ...], Value] = {}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.walk():
            for value in node.inputs:
                self.readers[value].append(node)
        for twins in _siblings(graph):
            chain = [twins]
            while following := self._following(chain[-1]):
                chain.append(following)
            if all(self._is_read_in_place(node.outputs[0]) for node in chain[-1]):
                for level in chain:
                    start = 0
                    for node in level:
                        self.shares[node] = _Share(level, start)
                        start += symbolic.hint(node.outputs[0].shape[-1])

    def _following(self, twins: Sequence[Node]) -> tuple[Node, ...]:
        """The one reader of each, if all apply one function with a constant for each column."""
        readers = [self.readers[node.outputs[0]] for node in twins]
        if any(len(nodes) != 1 or not isinstance(nodes[0].primitive, Map) for nodes in readers):
            return ()
        forms = set()
        for twin, (node,) in zip(twins, readers, strict=True):
            is_own = [x is twin.outputs[0] for x in node.inputs]
            if not all(
                own or _is_per_column(x) for own, x in zip(is_own, node.inputs, strict=True)
            ):
                return ()
            forms.add((node.primitive, *is_own))
        return tuple(node for (node,) in readers) if len(forms) == 1 else ()

    def _is_read_in_place(self, value: Value) -> bool:
        return bool(self.readers[value]) and all(
            self._is_read_in_place(node.outputs[0])
            if isinstance(node.primitive, View)
            else isinstance(node.primitive, Attention | MatMul)
            for node in self.readers[value]
        )

    def __call__(self, primitive: Primitive, *inputs: Value) -> Value | None:
        if (share := self.shares.get(node := original())) is None:
            return None
        if share.twins not in self.merged:
            columns = zip(
                inputs, zip(*(twin.inputs for twin in share.twins), strict=True), strict=True
            )
            if isinstance(primitive, MatMul):
                operands = [inputs[0], ops.concat([twin.inputs[1] for twin in share.twins], 1)]
            else:
                operands = ops.broadcast(*(self._joined(olds) for _, olds in columns))
            self.merged[share.twins] = emit(primitive, *operands)
        return ops.narrow(self.merged[share.twins], -1, share.start, node.outputs[0].shape[-1])

    def _joined(self, olds: Sequence[Value]) -> Value:
        if olds[0].node in self.shares:
            return self.merged[self.shares[olds[0].node].twins]
        return ops.concat([_first_row(x) for x in olds], 0)


def _siblings(graph: Graph) -> Iterator[tuple[Node, ...]]:
    groups: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.primitive, MatMul):
            left, weights = node.inputs
            if weights.rank == 2 and weights.data is not None and weights.node is None:
                groups[left].append(node)
        for body in node.primitive.bodies:
            yield from _siblings(body)
    yield from (tuple(nodes) for nodes in groups.values() if len(nodes) > 1)


def _is_per_column(x: Value) -> bool:
    if not isinstance(x.primitive, View) or x.operands[0].data is None or x.operands[0].node:
        return False
    return symbolic.symbols(*x.primitive.index) <= symbolic.symbols(symbolic.axes(x.shape)[-1])


def _first_row(x: Value) -> Value:
    assert isinstance(x.primitive, View)
    position = (*[0] * (x.rank - 1), *symbolic.axes(x.shape[-1:]))
    return ops.view(x.operands[0], x.shape[-1:], x.primitive.at(position))
