"""Products of unsigned bytes and signed weights, with scales from calibration.

Each output channel's weights have their own scale. An activation that only such convolutions
multiply is stored as bytes alone: its other readers, such as a residual sum, decode those.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from firesteel import ops, symbolic
from firesteel.dtypes import FLOAT32, INT32, UINT8, of
from firesteel.graph import Graph, Node, Primitive, Rule, Value, constant, emit
from firesteel.graph.primitives import Concat, Map, Pad, Reduce, View
from firesteel.graph.products import Conv
from firesteel.graph.rewriting import is_shared, original
from firesteel.passes.matching import applied, uniform, unviewed
from firesteel.quantize import products

_Single = Callable[..., Value | None]  # A rule for a node of one result.
_LARGEST_WEIGHT, _LARGEST_BYTE = 127, 255
# Weights that add up to this, times the largest byte, just fit 16 bits.
_SHORT_SUM = 128
# With more terms, a sum could overflow.
MAX_DEPTH = (2**31 - 1) // (_LARGEST_WEIGHT * _LARGEST_BYTE)


@dataclass(frozen=True, eq=False)
class Encoding:
    """How an activation becomes bytes: `x / smoothing` is clipped to `low..high`, around 0."""

    low: float
    high: float
    smoothing: np.ndarray  # For each channel, or one for all.
    means: np.ndarray  # Of each channel, for bias correction. Without that it is empty.

    @property
    def step(self) -> float:
        return max((self.high - self.low) / _LARGEST_BYTE, 1e-30)

    @property
    def steps(self) -> np.ndarray:
        return (self.step * self.smoothing).astype(np.float32)

    @property
    def zero(self) -> int:
        return round(-self.low / self.step)

    def clipped(self, x: np.ndarray) -> int:
        """How many elements are out of range. The channels are the last axis."""
        places = np.rint(x / self.steps) + self.zero
        return int(np.count_nonzero((places < 0) | (places > _LARGEST_BYTE)))


class Quantizer:
    """The rule that makes integer products of the given nodes."""

    def __init__(self, graph: Graph, encodings: Mapping[Node, Encoding], words: int) -> None:
        self.encodings, self.words = encodings, words
        self.carried = _carried(graph, encodings)
        self.bytes: dict[tuple[Value, Encoding], Value] = {}

    def around(self, others: Sequence[_Single]) -> Rule:
        """Other rules go inside it, since what they make may have to be stored as bytes."""
        return functools.partial(self._rule, others)

    def _rule(
        self, others: Sequence[_Single], primitive: Primitive, *inputs: Value
    ) -> Value | None:
        node = original()
        if (encoding := self.encodings.get(node)) is not None:
            result: Value | None = self._product(primitive, inputs[0], inputs[1], encoding)
        else:
            made = (rule(primitive, *inputs) for rule in others)
            result = next((x for x in made if x is not None), None)
        if node.outputs and (encoding := self.carried.get(node.outputs[0])) is not None:
            real = emit(primitive, *inputs) if result is None else result
            narrow = _encode(real, 1, 1 / encoding.steps, encoding.zero, is_alone=True)
            steps = products.along(constant(encoding.steps), narrow, 1)
            result = ops.cast(_centred(narrow, encoding.zero), FLOAT32) * steps
            self.bytes[result, encoding] = narrow
        return result

    def _product(self, primitive: Primitive, x: Value, w: Value, encoding: Encoding) -> Value:
        axis, axes = products.channel_axis(primitive, x), products.summed_axes(primitive, w)
        if (x, encoding) not in self.bytes:
            inverse, is_alone = 1 / encoding.steps, not is_shared(x)
            self.bytes[x, encoding] = _encode(x, axis, inverse, encoding.zero, is_alone)
        w = w * _at_weights(encoding.steps, primitive, w)
        step = ops.reduce_max(abs(w), axes, True) / _LARGEST_WEIGHT
        if self.words:
            step = ops.maximum(step, _short_sum_step(w, axes, self.words))
        whole = products.rounded(w, step, of("int8"))
        sums = emit(primitive, _centred(self.bytes[x, encoding], encoding.zero), whole)
        result = ops.cast(sums, FLOAT32) * products.along(step, sums, axis)
        if not encoding.means.size:
            return result
        lost = w - ops.cast(whole, FLOAT32) * step
        means = _at_weights(encoding.means / encoding.steps, primitive, w)
        return result + products.along(ops.reduce_sum(lost * means, axes), sums, axis)


def merge_biases(primitive: Primitive, *inputs: Value) -> Value | None:
    """A bias correction joins the layer's own bias."""
    if primitive != Map("add", FLOAT32):
        return None
    for y, bias in (inputs, inputs[::-1]):
        scaled, correction = applied(y, "add") or (y, y)
        sums = [x for cast in applied(scaled, "mul")[:1] for x in applied(cast, "cast")]
        if sums and sums[0].dtype == INT32 and not is_shared(y):
            if _is_fixed(correction) and _is_fixed(bias):
                return scaled + (correction + bias)
    return None


def _carried(graph: Graph, encodings: Mapping[Node, Encoding]) -> dict[Value, Encoding]:
    """The activations that are stored as bytes alone. Rows of a transformer never are: their
    outliers would not survive."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in filter(products.is_product, graph.walk()):
        readers[node.inputs[0]].append(node)
    return {
        x: encodings[nodes[0]]
        for x, nodes in readers.items()
        if _are_alike(nodes, encodings) and x not in graph.outputs and x.node is not None
    }


def _are_alike(nodes: Collection[Node], encodings: Mapping[Node, Encoding]) -> bool:
    found = {encodings.get(node) if isinstance(node.primitive, Conv) else None for node in nodes}
    return len(found) == 1 and None not in found


def _centred(narrow: Value, zero: int) -> Value:
    return ops.cast(narrow, INT32) - zero if zero else ops.cast(narrow, INT32)


def _at_weights(by_channel: np.ndarray, primitive: Primitive, w: Value) -> Value:
    """At each weight, the number of the activation's channel that it multiplies."""
    axes = symbolic.axes(w.shape)
    index = axes[0]
    if isinstance(primitive, Conv):
        index = axes[0] // (w.shape[0] // primitive.groups) * w.shape[1] + axes[1]
    return ops.view(constant(by_channel, FLOAT32), w.shape, [index if len(by_channel) > 1 else 0])


def _short_sum_step(w: Value, axes: Sequence[int], words: int) -> Value:
    """The least step at which no 16-bit sum can saturate. Such a sum takes two neighbouring
    channels from each of some words, and the activations are never negative."""
    shape, axis = w.shape, axes[0]
    w = ops.pad(w, [0] * w.rank, [-shape[n] % 4 if n == axis else 0 for n in range(w.rank)])
    words = words if w.shape[axis] % (4 * words) == 0 else 1
    split = (w.shape[axis] // (4 * words), words, 2, 2)
    groups = ops.reshape(w, (*shape[:axis], *split, *shape[axis + 1 :]))
    up, down = (ops.reduce_sum(ops.relu(x), (axis + 1, axis + 3)) for x in (groups, -groups))
    largest = ops.reduce_max(ops.maximum(up, down), axis + 1)
    # Rounding adds up to a half to each weight.
    return ops.reduce_max(largest, axes, True) / (_SHORT_SUM - words)


def _encode(x: Value, axis: int, factors: np.ndarray, zero: int, is_alone: bool) -> Value:
    """`x` as bytes. If nothing else needs it, the rounding moves before a maximum or a join, so
    that it lands in the epilogue of the product that came before."""
    primitive, operands = x.primitive, x.operands

    def earlier(operand: Value, at: int = axis, own: np.ndarray = factors) -> Value:
        return _encode(operand, at, own, zero, not is_shared(operand))

    match primitive if is_alone else None:
        case Reduce("max", axes) as reduction if isinstance(operands[0].primitive, View):
            kept = [n for n in range(operands[0].rank) if n not in axes]
            return emit(reduction, earlier(operands[0], kept[axis]))
        case View(shape, index) as view if _keeps(view, operands[0], axis):
            return emit(view, earlier(operands[0], index.index(symbolic.axes(shape)[axis])))
        case Pad(before, after) as pad if before[axis] == after[axis] == 0:
            if (fill := {0: zero, -np.inf: 0}.get(uniform(operands[1]))) is not None:
                return emit(pad, earlier(operands[0]), constant(fill, UINT8))
        case Concat(joined) as concat:
            parts = [factors] * len(operands)
            if joined == axis and len(factors) > 1:
                parts = np.split(factors, np.cumsum([y.shape[axis] for y in operands[:-1]]))
            return emit(concat, *map(earlier, operands, [axis] * len(parts), parts))
    if is_alone and zero == 0 and (inner := applied(x, "max")) and uniform(inner[1]) == 0:
        x, is_alone = inner[0], not is_shared(inner[0])  # The clip does the same.
    factor = products.along(constant(factors, FLOAT32), x, axis)
    steps = _times(x, factor) if is_alone else x * factor
    steps = steps + float(zero) if zero else steps
    return products.stored(ops.rint(ops.clip(steps, 0, _LARGEST_BYTE)), UINT8)


def _keeps(view: View, x: Value, axis: int) -> bool:
    """Whether the view drops nothing, and leaves the channels as they are."""
    channel = symbolic.axes(view.shape)[axis]
    is_whole = symbolic.hint(symbolic.product(view.shape)) >= symbolic.hint(x.size)
    if not is_whole or view.shape[axis] == 1 or channel not in view.index:
        return False
    return x.shape[view.index.index(channel)] == view.shape[axis]


def _is_fixed(x: Value) -> bool:
    return unviewed(x).data is not None


def _times(x: Value, factor: Value) -> Value:
    """`x * factor`, with the factor folded into the scales and biases that `x` is a sum of."""
    return x * factor if (folded := _folded(x, factor)) is None else folded


def _folded(x: Value, factor: Value) -> Value | None:
    if _is_fixed(x):
        return x * factor
    if (factors := applied(x, "mul")) and _is_fixed(factors[1]):
        return factors[0] * (factors[1] * factor)
    if terms := applied(x, "add"):
        parts = [None if is_shared(y) and not _is_decoded(y) else _folded(y, factor) for y in terms]
        if any(part is not None and not _is_fixed(part) for part in parts):
            a, b = (
                y * factor if part is None else part for y, part in zip(terms, parts, strict=True)
            )
            return a + b
    return None


def _is_decoded(x: Value) -> bool:
    """Whether it is a constant or scaled bytes, which cost no more to scale again."""
    whole = [y for cast in applied(x, "mul")[:1] for y in applied(cast, "cast")]
    centred = [y for each in whole for y in applied(each, "sub")[:1] or [each]]
    return _is_fixed(x) or any(y.dtype == UINT8 for each in centred for y in applied(each, "cast"))
