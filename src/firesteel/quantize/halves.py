"""Products and stored activations in 16 bits, and all other arithmetic in float32.

A value is rounded where a product reads it, and where an activation is likely to be stored. What
counts as an activation is narrow on purpose: a product's result, after sums and maxima with other
activations and modest constants. So masks, squares, exponentials and coordinates never round.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set

import ml_dtypes
import numpy as np

from firesteel import ops
from firesteel.dtypes import FLOAT32, DType
from firesteel.graph import Graph, Node, Primitive, Value, emit, rewrite, terms
from firesteel.graph.primitives import Concat, Map, Pad, View
from firesteel.graph.products import Attention, Conv
from firesteel.graph.rewriting import original
from firesteel.graph.terms import Term
from firesteel.passes.matching import applied, assume_below, uniform, unviewed
from firesteel.quantize.products import has_weights, is_product

_MODEST = 1024


def narrow(
    graph: Graph, half: DType, chosen: Set[Node], wholly: Set[Node], stored: Set[Node]
) -> Graph:
    """Narrow the chosen nodes. Of those that go `wholly`, every result rounds. Of the `stored`
    ones, only the weights do."""
    return rewrite(graph, [_Narrower(graph, half, chosen, wholly, stored)])


def has_filters(node: Node) -> bool:
    """Whether it has weights worth halving. Depthwise ones are few, and their error is large."""
    is_depthwise = isinstance(node.primitive, Conv) and node.inputs[1].shape[1] == 1
    return has_weights(node) and not is_depthwise


def _factors(node: Node) -> tuple[Value, ...]:
    """The operands that a float32 product multiplies."""
    count = 3 if isinstance(node.primitive, Attention) else 2
    return node.inputs[:count] if is_product(node) else ()


def _is_below(x: Value, limit: float) -> bool:
    data = unviewed(x).data
    return data is not None and bool(np.all(np.abs(data) < limit))


def _rounded(graph: Graph, chosen: Set[Node]) -> set[Value]:
    """The values that all their readers get in 16 bits."""
    readers: dict[Value, set[Node]] = defaultdict(set)
    rounded: set[Value] = set()
    exact = set(map(unviewed, graph.outputs))
    for node in graph.walk():
        for x in node.inputs:
            # A view that only rearranges a value is read as that value is.
            is_same = isinstance(x.primitive, View) and x.size == x.operands[0].size
            readers[unviewed(x) if is_same else x].add(node)
        (rounded if node in chosen else exact).update(map(unviewed, _factors(node)))
        exact.update(() if node in chosen else node.outputs)
    activations: set[Value] = set()
    for node in graph.walk():
        primitive, active = node.primitive, [x in activations for x in node.inputs]
        is_linear = isinstance(primitive, Concat | View) or (
            isinstance(primitive, Map)
            and primitive.function in ("add", "sub", "min", "max", *["mul"] * (not all(active)))
        )
        is_tame = is_linear and any(active)
        is_tame = is_tame and all(x in activations or _is_below(x, _MODEST) for x in node.inputs)
        if node in chosen and (_factors(node) or rounded.intersection(node.outputs) or is_tame):
            (result,) = node.outputs[:1]
            activations.add(result)
            users = [user for user in readers[result] if not _rearranges(user)]
            # One with only a bias added is shared by the parts of an activation function.
            is_stored = len(users) > 1 and sum(active) > 1
            is_stored |= isinstance(primitive, Concat)
            if is_stored or not all(isinstance(user.primitive, Map) for user in users):
                rounded.add(result)
    return rounded - exact


def _rearranges(node: Node) -> bool:
    return isinstance(node.primitive, View) and node.outputs[0].size == node.inputs[0].size


class _Narrower:
    def __init__(
        self, graph: Graph, half: DType, chosen: Set[Node], wholly: Set[Node], stored: Set[Node]
    ) -> None:
        self.half, self.chosen, self.wholly, self.stored = half, chosen, wholly, stored
        self.rounded = _rounded(graph, chosen)
        self.largest = float(ml_dtypes.finfo(half).max)

    def __call__(self, primitive: Primitive, *inputs: Value) -> Value | None:
        node = original()
        if node in self.stored:
            weights = assume_below(inputs[1], self.largest)
            return None if weights is None else emit(primitive, inputs[0], self._narrow(weights))
        if node in self.chosen and (count := len(_factors(node))):
            return self._product(primitive, inputs[:count], inputs[count:])
        if node in self.wholly and isinstance(primitive, Map) and primitive.dtype == FLOAT32:
            return ops.widen(self._narrow(emit(primitive, *map(self._in_range, inputs))))
        if isinstance(primitive, Map | Concat) and node.outputs[0] in self.rounded:
            result = emit(primitive, *inputs)
            return result if result.data is not None else ops.widen(self._narrow(result))
        return None

    def _product(
        self, primitive: Primitive, factors: tuple[Value, ...], extras: tuple[Value, ...]
    ) -> Value | None:
        """It stays as it is if a weight would overflow."""
        narrowed = []
        for x in factors:
            fitting = assume_below(x, self.largest) if x.node is None and x.data is not None else x
            if fitting is None:
                return None
            narrowed.append(self._narrow(fitting))
        if isinstance(primitive, Attention):
            (score,) = terms.transform([primitive.score], self._widened)
            primitive = Attention(score, primitive.zeroes_nan)
        return ops.widen(emit(primitive, *narrowed, *extras))

    def _in_range(self, x: Value) -> Value:
        """A finite constant, such as a mask's, stays finite."""
        if x.dtype != FLOAT32 or (number := uniform(x)) is None or not np.isfinite(number):
            return x
        return ops.full(x.shape, np.clip(number, -self.largest, self.largest), FLOAT32)

    def _widened(self, term: Term) -> Term:
        if term.kind == "argument" and term.detail == 0:
            return terms.apply("cast", FLOAT32, terms.argument(0, self.half))
        return term

    def _narrow(self, x: Value) -> Value:
        """The cast goes before any view, so that a product can still read its operand in place."""
        if (cast := applied(x, "cast")) and cast[0].dtype == self.half:
            return cast[0]
        if x.primitive is not None and isinstance(x.primitive, View | Concat | Pad):
            return emit(x.primitive, *map(self._narrow, x.operands))
        return ops.cast(x, self.half)
