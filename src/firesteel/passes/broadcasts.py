"""A broadcast that only a tiny picture needs moves from a 1x1 convolution's result to its input.

A neck adds two maps whose sides follow from the same free sizes by different roundings, so one of
them may be 1. A convolution that is read through such a broadcast has to be stored. One that reads
through it takes the sum as its epilogue. Both treat all pixels alike, so the two commute.
"""

from __future__ import annotations

from collections import Counter

from firesteel import symbolic
from firesteel.graph import Primitive, Value, rewriting
from firesteel.graph.primitives import Map, View
from firesteel.ops.views import broadcast_stride
from firesteel.passes.convolutions import is_pointwise
from firesteel.passes.matching import redone
from firesteel.symbolic import Dim

# A bias, a gate and an activation are fewer nodes than this.
_MOST_NODES = 24


def broadcast_first(primitive: Primitive, *inputs: Value) -> Value | None:
    if not isinstance(primitive, View) or len(primitive.shape) != inputs[0].rank:
        return None
    (y,), shape = inputs, primitive.shape
    axes = zip(y.shape, shape, primitive.index, symbolic.axes(shape), strict=True)
    if y.shape[:2] != shape[:2] or not all(_rarely_repeats(*axis) for axis in axes):
        return None
    private = _computed_only_for(y)
    if all(isinstance(value.primitive, Map) for value in private):
        return None
    done: dict[Value, Value] = {}

    def spread(x: Value, reader: Value) -> Value:
        if x in done:
            return done[x]
        own = (*x.shape[:2], *shape[2:])
        return redone(reader, x, primitive=View(own, primitive.at(symbolic.axes(own))))

    for value in reversed(private):
        count = len(value.operands) if isinstance(value.primitive, Map) else 1
        pictures, filters = value.operands[:count], value.operands[count:]
        done[value] = redone(value, *(spread(x, value) for x in pictures), *filters)
    return done[y]


def _rarely_repeats(have: Dim, need: Dim, index: Dim, axis: Dim) -> bool:
    """Sizes of different inputs do not count: one may be 1 in every run, and the convolution would
    then repeat its work for each pixel of the other."""
    if have == need:
        return index == axis
    is_alike = symbolic.symbols(have) == symbolic.symbols(need)
    is_usually_equal = is_alike and symbolic.hint(have) == symbolic.hint(need)
    return is_usually_equal and index == axis * broadcast_stride(have)


def _computed_only_for(y: Value) -> list[Value]:
    """The maps and 1x1 convolutions that nothing but the broadcast of `y` needs, readers first."""
    private: list[Value] = []
    reads, waiting = Counter([y]), [y]
    while waiting and len(private) < _MOST_NODES:
        value = waiting.pop()
        if reads[value] != rewriting.readers(value) or value in private or value.data is not None:
            continue
        if isinstance(value.primitive, Map):
            operands = list(dict.fromkeys(value.operands))
            reads.update(operands)
            waiting += operands
        elif not is_pointwise(value.primitive, *value.operands):
            continue
        private.append(value)
    return private
