"""A 1x1 convolution of an enlarged picture runs on the small one, and its result is enlarged.

Necks and decoders enlarge a map, join it to others, and mix the channels. Enlarging treats all
channels alike and mixing treats all pixels alike, so the two commute. Each output is a sum of the
same products as before, so NaN and infinities reach the same places.
"""

from __future__ import annotations

from itertools import accumulate

from firesteel import ops, symbolic
from firesteel.graph import Primitive, Value, emit, layer
from firesteel.graph.primitives import Concat, Gather, Iota, Map, Reduce, Table, View
from firesteel.ops.sizes import formula
from firesteel.passes.convolutions import is_pointwise
from firesteel.passes.matching import applied, redone
from firesteel.symbolic import Dim

# It takes this many channels, and this many times the pixels, to pay for one more kernel.
_LEAST_CHANNELS, _LEAST_GROWTH = 16, 2
# A cubic resize of three axes is about this deep.
_DEPTH = 18


def mix_first(primitive: Primitive, *inputs: Value) -> Value | None:
    if not is_pointwise(primitive, *inputs):
        return None
    x, w = inputs
    parts = x.operands if x.primitive == Concat(1) else (x,)
    sources = [_small_source(part) for part in parts]
    if all(source is None for source in sources):
        return None
    starts = accumulate((part.shape[1] for part in parts), initial=0)
    filters = [ops.narrow(w, 1, at, part.shape[1]) for at, part in zip(starts, parts, strict=False)]
    results = [
        _enlarged_like(part, {source: emit(primitive, source, own)}, w.shape[0])
        for part, source, own in zip(parts, sources, filters, strict=True)
        if source is not None
    ]
    # This one comes last, so that the others are added in its epilogue.
    if rest := [n for n, source in enumerate(sources) if source is None]:
        joined = (ops.concat([each[n] for n in rest], 1) for each in (parts, filters))
        results.append(emit(primitive, *joined))
    assert x.node is not None
    with layer(x.node.source):  # The sum stands for the concatenation.
        return sum(results[1:], results[0])


def _small_source(x: Value) -> Value | None:
    """The much smaller tensor of which `x` is a linear function, the same for each channel."""
    if not isinstance(x.shape[1], int) or x.shape[1] < _LEAST_CHANNELS:
        return None
    level = {x}
    for _ in range(_DEPTH):
        level = {below for value in level for below in _linear_operands(value) or [value]}
    source, *others = level
    is_small = 0 < _LEAST_GROWTH * symbolic.hint(source.size) <= symbolic.hint(x.size)
    return source if is_small and not others else None


def _linear_operands(x: Value) -> tuple[Value, ...]:
    """The pictures that `x` is picked, scaled or summed from, if it treats its channels alike."""
    if isinstance(x.primitive, View | Gather):
        source, *picks = x.operands
        if source.rank != x.rank or source.shape[1] != x.shape[1]:
            return ()
        axes = symbolic.axes(x.shape)
        if isinstance(x.primitive, View):
            index = x.primitive.index
            keeps = index[1] == axes[1] and axes[1] not in symbolic.symbols(index[0], *index[2:])
        else:
            keeps = formula(picks.pop(1), axes) == axes[1] and all(map(_ignores_channel, picks))
        return (source,) if keeps else ()
    if (factors := applied(x, "mul")) and _is_weight(factors[1]):
        return factors[:1]
    # A resize sums its taps. Any other sum, such as a residual, is where the search ends.
    terms = applied(x, "add")
    return terms if terms and _is_tap(terms[1]) else ()


def _is_tap(x: Value) -> bool:
    return any(isinstance(factor.primitive, Gather) for factor in applied(x, "mul"))


def _is_weight(x: Value) -> bool:
    """Whether it follows from sizes alone, as a tap's weight does. A gate from data could be
    infinite, and would then turn a sum of both signs into NaN only before the mixing."""
    level = {x} if _ignores_channel(x) else None
    while level and all(isinstance(y.primitive, Iota | Map | Reduce | Table | View) for y in level):
        level = {below for y in level for below in y.operands if below.data is None}
    return level == set()


def _ignores_channel(x: Value) -> bool:
    channel = symbolic.axes(x.shape)[1]
    return isinstance(x.primitive, View) and channel not in symbolic.symbols(*x.primitive.index)


def _enlarged_like(x: Value, done: dict[Value, Value], channels: Dim) -> Value:
    """What `x` would be with other channels, if its source were as `done` says."""
    if x not in done:
        shape = (x.shape[0], channels, *x.shape[2:])
        axes = symbolic.axes(shape)

        def operand(y: Value) -> Value:
            if y in _linear_operands(x):
                return _enlarged_like(y, done, channels)
            if not _ignores_channel(y):
                return ops.iota(shape, axes[1])
            assert isinstance(y.primitive, View)
            return ops.view(y.operands[0], shape, y.primitive.index)

        view = View(shape, x.primitive.at(axes)) if isinstance(x.primitive, View) else None
        done[x] = redone(x, *map(operand, x.operands), primitive=view)
    return done[x]
