"""A product of two dequantized tensors, as the exact product of their integers and then a scale.

The weights' DequantizeLinear is already folded, but their recipe still says what it was.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from firesteel import ops, symbolic
from firesteel.dtypes import FLOAT32, INT32
from firesteel.graph import Graph, Primitive, Value, builder, constant, emit, rewrite
from firesteel.graph.core import Folded, Weight
from firesteel.graph.primitives import Map, View
from firesteel.graph.products import Conv, MatMul
from firesteel.passes.matching import unviewed
from firesteel.quantize import products

# With more terms, a sum of bytes less their zero points could overflow.
_MAX_DEPTH = (2**31 - 1) // 255**2


def integer_products(graph: Graph, gains: Callable[[Primitive, Value, Value], bool]) -> Graph:
    if not any(_is_bytes(x) for node in graph.walk() for x in node.inputs):
        return graph
    return rewrite(graph, [functools.partial(_product, gains)])


def _product(
    gains: Callable[[Primitive, Value, Value], bool], primitive: Primitive, *inputs: Value
) -> Value | None:
    if not isinstance(primitive, MatMul | Conv) or inputs[0].dtype != FLOAT32:
        return None
    x, w = inputs
    is_stored = w.node is None and w.size != 0 and (w.rank == 2 or isinstance(primitive, Conv))
    if not is_stored or products.depth(primitive, w) > _MAX_DEPTH or not gains(primitive, x, w):
        return None
    if (left := _split(x)) is None or (right := _split(w)) is None:
        return None
    (x_steps, x_scale), (w_steps, w_scale) = left, right
    filters = 0 if isinstance(primitive, Conv) else 1
    x_scale, w_scale = _vector(x_scale, None), _vector(w_scale, filters)
    if x_scale is None or w_scale is None:
        return None
    sums = emit(primitive, x_steps, w_steps)
    scale = products.along(x_scale * w_scale, sums, products.channel_axis(primitive, sums))
    return ops.cast(sums, FLOAT32) * scale


def _is_bytes(x: Value) -> bool:
    return x.dtype.name in ("uint8", "int8")


def _made_by(x: Any) -> tuple[Primitive | None, tuple[Any, ...]]:
    """The last step of an activation or of a folded constant, and what that read."""
    x = x.recipe if isinstance(x, Value) and x.recipe else x
    if isinstance(x, Value):
        return x.primitive, x.operands
    return (x.primitive, x.inputs) if isinstance(x, Folded) else (None, ())


def _value(x: Any) -> Value:
    """A part of a recipe as a constant again. An activation stays as it is."""
    if isinstance(x, Weight):
        return Value(x.data.dtype, x.data.shape, data=x.data, name=x.name, recipe=x)
    if isinstance(x, Folded):
        with builder.layer(x.source):
            return emit(x.primitive, *map(_value, x.inputs))
    if isinstance(x.primitive, View) and unviewed(x).data is not None:
        return emit(x.primitive, _value(unviewed(x)))
    return x


def _split(x: Any) -> tuple[Value, Any] | None:
    """The int32 steps and the scale, if `x` is dequantized bytes or a view of them."""
    primitive, operands = _made_by(x)
    if isinstance(primitive, View):
        if (inner := _split(operands[0])) is None:
            return None
        steps, scale = inner
        return _viewed(primitive, steps), emit(primitive, scale)
    if primitive != Map("mul", FLOAT32):
        return None
    step, parts = _made_by(operands[0])
    narrow = [_bytes(part) for part in (parts if step == Map("sub", FLOAT32) else operands[:1])]
    if narrow[0] is None or narrow[-1] is None:
        return None
    stored, zero = narrow[0], narrow[-1]
    if len(narrow) == 1:
        return ops.cast(stored, INT32), _value(operands[1])
    if unviewed(zero).data is None:
        return None
    return ops.cast(stored, INT32) - ops.cast(zero, INT32), _value(operands[1])


def _viewed(view: View, steps: Value) -> Value:
    """The view goes on the bytes, so that a back end still sees them as the operand."""
    if isinstance(steps.primitive, Map) and steps.dtype == INT32:
        return emit(steps.primitive, *(_viewed(view, x) for x in steps.operands))
    return emit(view, steps)


def _bytes(x: Any) -> Value | None:
    """What `x` is a cast of, if that is bytes. A single zero point is folded without a recipe."""
    primitive, operands = _made_by(x)
    if primitive == Map("cast", FLOAT32):
        return found if _is_bytes(found := _value(operands[0])) else None
    if isinstance(primitive, View) and (inner := _bytes(operands[0])) is not None:
        return emit(primitive, inner)
    data = x.data if isinstance(x, Value) and x.recipe is None and x.size == 1 else None
    if data is not None and data.item() in range(-128, 256):
        return constant(data, "int8" if data.item() < 0 else "uint8")
    return None


def _vector(scale: Value, axis: int | None) -> Any:
    """The scale at each position of an axis, if it is a constant that changes along no other."""
    axes = symbolic.axes(scale.shape)
    index = scale.primitive.index if isinstance(scale.primitive, View) else axes
    allowed = symbolic.symbols(*([] if axis is None else [axes[axis]]))
    if unviewed(scale).data is None or not symbolic.symbols(*index) <= allowed:
        return None
    count = 1 if axis is None else scale.shape[axis]
    position = [symbolic.axes([count])[0] if n == axis else 0 for n in range(scale.rank)]
    return ops.view(scale, [count], position)
