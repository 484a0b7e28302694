"""The products that a precision applies to, and what both integer modes do with their weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from firesteel import ops, symbolic
from firesteel.dtypes import FLOAT32, INT32, DType
from firesteel.graph import Graph, Node, Primitive, Source, Value, rewrite
from firesteel.graph.primitives import View
from firesteel.graph.products import Attention, Conv, MatMul
from firesteel.passes.matching import unviewed

_REPEAT = "#"


def is_product(node: Node) -> bool:
    is_match = isinstance(node.primitive, MatMul | Conv | Attention)
    return is_match and node.inputs[0].dtype == FLOAT32


def has_weights(node: Node) -> bool:
    """Whether it multiplies an activation by stored weights, which is what integers can do."""
    if not is_product(node) or isinstance(node.primitive, Attention):
        return False
    x, w = node.inputs
    is_shared = isinstance(node.primitive, Conv) or w.rank == 2
    return is_shared and x.data is None and w.data is not None and w.node is None and w.size != 0


def has_left_weights(node: Node) -> bool:
    """Whether it multiplies one stored matrix by an activation. Only int16 can do that."""
    if not is_product(node) or not isinstance(node.primitive, MatMul):
        return False
    w, x = node.inputs
    batch = symbolic.axes(w.shape)[:-2]
    index = w.primitive.index if isinstance(w.primitive, View) else batch
    is_shared = symbolic.symbols(*index).isdisjoint(symbolic.symbols(*batch))
    is_stored = unviewed(w).data is not None and unviewed(w).node is None
    is_whole = all(isinstance(n, int) and n > 0 for n in w.shape[-2:])
    return is_shared and is_stored and is_whole and x.data is None


def named(graph: Graph) -> Graph:
    """A copy in which each product has a name of its own: a layer's second is `name#2`."""
    graph, seen = rewrite(graph, []), Counter[str]()
    for node in filter(is_product, graph.walk()):
        name = base = node.source.name or node.source.operator or type(node.primitive).__name__
        while seen[name]:
            seen[base] += 1
            name = f"{base}{_REPEAT}{seen[base]}"
        seen[name] += 1
        node.source = Source(name, node.source.operator)
    return graph


def layer_name(source: Source) -> str:
    """The name without what `named` added to it."""
    base, mark, count = source.name.rpartition(_REPEAT)
    return base if mark and count.isdecimal() else source.name


def channel_axis(primitive: Primitive | None, x: Value) -> int:
    """Of a product's activation, and of its result."""
    return 1 if isinstance(primitive, Conv) else x.rank - 1


def summed_axes(primitive: Primitive, w: Value) -> Sequence[int]:
    """Of a product's weights. The first runs along the activation's channels."""
    return range(1, w.rank) if isinstance(primitive, Conv) else (0,)


def depth(primitive: Primitive, w: Value) -> int:
    """How many terms each sum has."""
    return symbolic.hint(symbolic.product(w.shape[axis] for axis in summed_axes(primitive, w)))


def along(vector: Value, x: Value, axis: int) -> Value:
    """One number, or one for each position along an axis, at each element of `x`."""
    index = 0 if vector.size == 1 else symbolic.axes(x.shape)[axis]
    return ops.view(ops.reshape(vector, (vector.size,)), x.shape, [index])


def stored(whole: Value, dtype: DType) -> Value:
    """Floats that are whole and in range, as a narrow integer type."""
    return ops.cast(ops.cast(whole, INT32), dtype)


def rounded(w: Value, step: Value, dtype: DType) -> Value:
    """The weights in units of `step`, as an operand. A step of zero goes with weights of zero, and
    one that is not finite makes NaN of its sums whatever they are."""
    steps = ops.where(step > 0, ops.rint(w / step), 0)
    return ops.cast(stored(ops.where(ops.is_nan(steps), 0, steps), dtype), INT32)
