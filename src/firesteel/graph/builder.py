"""Adding nodes to a graph. Constant folding and merging of equal nodes happen here, on the way in,
so that every stage gets them and no new symbol is made for a size that already has one."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes, errors, symbolic
from firesteel.format import spill
from firesteel.graph import folding
from firesteel.graph.control import Guard
from firesteel.graph.core import (
    MAX_ELEMENTS,
    MAX_RANK,
    VALUE,
    Failure,
    Folded,
    Graph,
    Node,
    Primitive,
    Recipe,
    Source,
    Value,
    Weight,
)
from firesteel.graph.primitives import Check, Map, Table, View
from firesteel.symbolic import Dim, Symbol

# Constants up to this many bytes are merged by their contents.
_SMALL_CONSTANT = 256


@dataclass
class Builder:
    graph: Graph
    known: ChainMap[Hashable, Any] = field(default_factory=ChainMap)
    serial: Iterator[int] = field(default_factory=itertools.count)
    source: Source = field(default_factory=Source)
    readers: Counter[Value] = field(default_factory=Counter)  # Known only during a rewrite.
    original: Node | None = None  # The node that a rewrite is replacing.
    trips: tuple[Symbol, ...] = ()  # The counters of the loops around this graph.
    keeps_steps: bool = True  # Whether a folded constant is kept, to merge with its equal.


_current: ContextVar[Builder] = ContextVar("builder")


def is_building() -> bool:
    return _current.get(None) is not None


def current() -> Builder:
    if (builder := _current.get(None)) is None:
        raise errors.OptionError("operators need a graph to add to: use them while building one")
    return builder


@contextmanager
def building(graph: Graph, *, body: bool = False, trip: Symbol | None = None) -> Iterator[Graph]:
    """Make `graph` the one that nodes are added to. A body sees the graph around it."""
    if body:
        outer = current()
        trips = outer.trips if trip is None else (*outer.trips, trip)
        builder = replace(outer, graph=graph, known=outer.known.new_child(), trips=trips)
    else:
        builder = Builder(graph)
    token = _current.set(builder)
    try:
        yield graph
    finally:
        _current.reset(token)


@contextmanager
def layer(source: Source) -> Iterator[None]:
    """Credit new nodes to one layer of the user's model."""
    builder = current()
    outer, builder.source = builder.source, source
    try:
        yield
    finally:
        builder.source = outer


def failure(error: type[errors.Error], *parts: str | Dim) -> Failure:
    """A failure that names the current layer."""
    source = str(current().source)
    return Failure(error, (f"{source}: ", *parts) if source else parts)


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        message = f"a tensor would have {rank:,} axes, but the limit is {MAX_RANK}"
        raise failure(errors.LimitError, message).exception()


def _check_shape(value: Value) -> None:
    check_rank(value.rank)
    if math.prod(n for n in value.shape if isinstance(n, int)) > MAX_ELEMENTS:
        message = f"{value} has more than the {MAX_ELEMENTS:,} elements that a tensor may have"
        raise failure(errors.LimitError, message).exception()


def new_symbol(role: str, low: int = 0, high: int = symbolic.MAX_SIZE, hint: int = 64) -> Symbol:
    return symbolic.symbol(f"{role}#{next(current().serial)}", low, high, hint)


def constant(data: Any, dtype: DTypeLike | None = None, name: str = "") -> Value:
    """A tensor with known contents. The array is not copied, and must not change."""
    array = np.asarray(data, None if dtype is None else dtypes.of(dtype))
    value = Value(array.dtype, array.shape, data=array, name=name)
    # Scalars and wide integers are settings, such as exponents and shapes, and not weights.
    if name and array.ndim and ("float" in array.dtype.name or "int" in array.dtype.name):
        is_setting = dtypes.is_integer(array.dtype) and array.itemsize > 1
        value.recipe = None if is_setting else Weight(name, array)
    return value


def emit(primitive: Primitive, *inputs: Value) -> Value:
    (result,) = emit_all(primitive, *inputs)
    return result


def emit_all(primitive: Primitive, *inputs: Value) -> Sequence[Value]:
    """Add a node, unless its results are constant or already there, and return them."""
    builder = current()
    if isinstance(primitive, View):
        primitive, inputs = _compose(primitive, inputs[0])
        if primitive == View(inputs[0].shape, symbolic.axes(inputs[0].shape)):
            return inputs
    if isinstance(primitive, Guard) and primitive.condition == 1:
        return ()
    if isinstance(primitive, Map) and (narrow := _before_broadcast(primitive, inputs)) is not None:
        return (narrow,)
    if isinstance(primitive, Check) and _as_guards(primitive, *inputs):
        return inputs[:1]
    key = (primitive, *map(_identity, inputs))
    if (known := builder.known.get(key)) is not None:
        return known
    outputs = tuple(Value(*result) for result in primitive.infer(*inputs))
    for value in outputs:
        _check_shape(value)
    folded = folding.fold(primitive, inputs, outputs, is_kept=builder.keeps_steps)
    if isinstance(folded, Primitive):
        primitive, inputs = folded, ()
    elif folded is not None:
        for value, data in zip(outputs, folded, strict=True):
            value.data, value.recipe = data, _recipe(primitive, inputs, value)
            value.basis = folding.basis(inputs)
        if not folding.stays_node(primitive, inputs, outputs):
            if builder.keeps_steps:
                builder.known[key] = outputs
            return outputs
    node = Node(primitive, inputs, builder.source, outputs)
    for value in outputs:
        value.node = node
    builder.graph.nodes.append(node)
    builder.known[key] = outputs
    return outputs


def fold_whole(function: Callable[..., Sequence[Value]], *arguments: Any) -> Sequence[Value]:
    """A function of constants that takes many large steps. Each is dropped after its last use, and
    only the results are kept."""
    builder, key = current(), (function, *arguments)
    if key not in builder.known:
        outer, builder.keeps_steps = builder.keeps_steps, False
        try:
            builder.known[key] = function(*arguments)
        finally:
            builder.keeps_steps = outer
        for value in builder.known[key]:
            value.data = None if value.data is None else spill.kept(value.data)
    return builder.known[key]


def _recipe(primitive: Primitive, inputs: Sequence[Value], result: Value) -> Folded | None:
    if not any(x.recipe for x in inputs) or result.size == 0:
        return None
    recipe = Folded(primitive, tuple(x.recipe or x for x in inputs), current().source)
    if isinstance(primitive, View) and not result.shape:
        # Importers pick a tensor of settings apart like this, and then look at the numbers.
        for weight in weights_of([recipe]):
            weight.is_frozen = True
        return None
    return recipe


def weights_of(recipes: Sequence[Recipe]) -> list[Weight]:
    seen: dict[Recipe, None] = dict.fromkeys(recipes)
    stack = list(recipes)
    while stack:
        for part in getattr(stack.pop(), "inputs", ()):
            if not isinstance(part, Value) and part not in seen:
                seen[part] = None
                stack.append(part)
    return [part for part in seen if isinstance(part, Weight)]


def _identity(value: Value) -> Hashable:
    is_plain = value.node is None and value.recipe is None
    if is_plain and value.data is not None and value.data.nbytes <= _SMALL_CONSTANT:
        return value.dtype, value.shape, value.data.tobytes()
    return value.primitive if isinstance(value.primitive, Table) else value


def _compose(view: View, x: Value) -> tuple[View, tuple[Value, ...]]:
    if isinstance(inner := x.primitive, View):
        view, x = View(view.shape, inner.at(view.index)), x.operands[0]
    index = tuple(0 if n == 1 else i for i, n in zip(view.index, x.shape, strict=True))
    return View(view.shape, index), (x,)


def _as_guards(check: Check, x: Value, valid: Value) -> bool:
    """A check on sizes is for the plan, and so they stay sizes: a divisor, for one."""
    if not isinstance(valid.primitive, Table) or (entries := folding.entries(x)) is None:
        return False
    for entry, condition in zip(entries.flat, valid.primitive.entries, strict=True):
        parts = tuple(entry if part is VALUE else part for part in check.failure.parts)
        emit_all(Guard(condition, replace(check.failure, parts=parts)))
    return True


def _before_broadcast(function: Map, inputs: Sequence[Value]) -> Value | None:
    """Where every operand is broadcast along an axis, compute first and broadcast after."""
    views = [x.primitive for x in inputs if isinstance(x.primitive, View)]
    if len(views) < len(inputs):
        return None
    shape = inputs[0].shape
    used = symbolic.symbols(*(i for view in views for i in view.index))
    # A slice of length zero may sit out of range, which only an empty axis makes harmless.
    if any(not symbolic.symbols(i) <= set(symbolic.axes(shape)) for v in views for i in v.index):
        return None
    index = tuple(axis if axis in used else 0 for axis in symbolic.axes(shape))
    if index == symbolic.axes(shape) or 0 in shape:
        return None
    narrow = tuple(n if i != 0 else 1 for n, i in zip(shape, index, strict=True))
    operands = [emit(View(narrow, symbolic.axes(narrow)), x) for x in inputs]
    return emit(View(shape, index), emit(function, *operands))
