"""Sequences of tensors.

A sequence whose length the build knows is just its tensors, and one that splits a tensor is views
of it, as is one that a loop only appends to. These compile to native code. Any other is a Python
list, which host operators work on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import onnx_ir as ir

from firesteel import dtypes, ops, symbolic
from firesteel.dtypes import INT64, DType
from firesteel.errors import DataError
from firesteel.graph import Value
from firesteel.importers.onnx import containers, host
from firesteel.importers.onnx.containers import Form
from firesteel.importers.onnx.converter import Body
from firesteel.importers.onnx.refusals import invalid, unsupported
from firesteel.importers.onnx.registry import element_type, operator
from firesteel.symbolic import Dim

MAX_LISTED = 256
"""A tensor is split into at most this many values of their own: each is a node to compile."""


@dataclass(frozen=True)
class Element:
    """What the build knows about every tensor that a container may hold."""

    dtype: DType
    # None for an unknown rank, and for each size that is not fixed.
    shape: tuple[int | None, ...] | None = None
    # No tensor has been put in yet, so any type and shape will do.
    vacant: bool = False

    @staticmethod
    def of(x: Value) -> Element:
        return Element(x.dtype, tuple(n if isinstance(n, int) else None for n in x.shape))

    @staticmethod
    def declared(dtype: ir.DataType | None, shape: ir.Shape | None) -> Element:
        if shape is None:
            return Element(element_type(dtype or 0))
        sizes = (n if isinstance(n, int) and n >= 0 else None for n in shape.dims)
        return Element(element_type(dtype or 0), tuple(sizes))

    def join(self, other: Element) -> Element:
        if self.vacant or other.vacant:
            return self if other.vacant else other
        if self.dtype != other.dtype:
            raise invalid(
                f"one container cannot hold both {self.dtype.name} and {other.dtype.name}"
            )
        if self.shape is None or other.shape is None or len(self.shape) != len(other.shape):
            return Element(self.dtype)
        pairs = zip(self.shape, other.shape, strict=True)
        return Element(self.dtype, tuple(a if a == b else None for a, b in pairs))

    def sizes(self) -> list[int | None]:
        if self.shape is None:
            message = "the tensors in a sequence or optional have no single rank that is known"
            raise unsupported(message)
        return list(self.shape)

    def fetch(self, name: str, inputs: Sequence[Value], **attributes: Any) -> Value:
        """Call a host operator that gives one such tensor."""
        attributes["dtype"] = self.dtype.name
        shape = host.measure(name, inputs, self.sizes(), **attributes)
        return host.call(name, inputs, (self.dtype, shape), **attributes)


class TensorSequence:
    """What each kind of sequence can do. The defaults go through the Python list."""

    @property
    def element(self) -> Element:
        raise NotImplementedError

    def output(self) -> Value:
        raise NotImplementedError

    def form(self) -> Form:
        return _HeldForm(self.element)

    def length(self) -> Dim:
        return ops.to_size(host.call("SequenceLength", [self.output()], (INT64, ())))

    def at(self, position: Dim) -> Value:
        return self.element.fetch("SequenceAt", [self.output(), ops.from_sizes(position)])


@dataclass(frozen=True)
class Held(TensorSequence):
    """A Python list."""

    handle: Value
    holds: Element

    @property
    def element(self) -> Element:
        return self.holds

    def output(self) -> Value:
        return self.handle


@dataclass(frozen=True)
class Listed(TensorSequence):
    """Tensors whose number the build knows."""

    dtype: DType
    items: tuple[Value, ...]

    @property
    def element(self) -> Element:
        return reduce(Element.join, map(Element.of, self.items), Element(self.dtype, vacant=True))

    def output(self) -> Value:
        return host.call("SequenceConstruct", self.items, host.HANDLE)

    def form(self) -> Form:
        return _ListedForm(self.element, tuple(x.rank for x in self.items))

    def length(self) -> Dim:
        return len(self.items)

    def at(self, position: Dim) -> Value:
        place = _place(position, len(self.items), len(self.items) - 1)
        if isinstance(place, int):
            return self.items[place]
        if len({x.shape for x in self.items}) == 1:
            return ops.stack(self.items)[place]
        return super().at(place)


@dataclass(frozen=True)
class Chunks(TensorSequence):
    """A tensor cut along one axis into pieces of one size, but for a shorter last one."""

    whole: Value
    axis: int
    size: Dim
    keepdims: bool

    @property
    def element(self) -> Element:
        sizes = Element.of(self.whole).sizes()
        sizes[self.axis : self.axis + 1] = [1 if self.size == 1 else None] * self.keepdims
        return Element(self.whole.dtype, tuple(sizes))

    def output(self) -> Value:
        (index,) = symbolic.axes([self.length()])
        sizes = ops.iota([self.length()], self._size_of(index))
        inputs = [self.whole, sizes]
        return host.call(
            "SplitToSequence", inputs, host.HANDLE, axis=self.axis, keepdims=self.keepdims
        )

    def length(self) -> Dim:
        return symbolic.ceil_div(self.whole.shape[self.axis], self.size)

    def at(self, position: Dim) -> Value:
        place = _place(position, self.length(), self.length() - 1)
        piece = ops.narrow(self.whole, self.axis, place * self.size, self._size_of(place))
        return piece if self.keepdims else ops.squeeze(piece, self.axis)

    def _size_of(self, place: Dim) -> Dim:
        rest = self.whole.shape[self.axis] - place * self.size
        return 1 if self.size == 1 else symbolic.clamp(rest, 0, self.size)


@dataclass(frozen=True)
class _HeldForm:
    element: Element

    def join(self, item: Any) -> Form:
        if isinstance(item, TensorSequence):
            return _HeldForm(self.element.join(item.element))
        if isinstance(item, Value):
            raise invalid("a value is a sequence on one path and a tensor on another")
        return item.form().holding(self.element)  # It is an optional.

    def pack(self, item: Any) -> list[Value]:
        return [item.output()]

    def unpack(self, parts: Sequence[Value]) -> Any:
        return Held(parts[0], self.element)


@dataclass(frozen=True)
class _ListedForm:
    element: Element
    ranks: tuple[int, ...]

    def join(self, item: Any) -> Form:
        if isinstance(item, Listed) and tuple(x.rank for x in item.items) == self.ranks:
            return _ListedForm(self.element.join(item.element), self.ranks)
        return _HeldForm(self.element).join(item)

    def pack(self, item: Any) -> list[Value]:
        return list(item.items)

    def unpack(self, parts: Sequence[Value]) -> Any:
        return Listed(self.element.dtype, tuple(parts))


def _input(handle: Value, declared: ir.Value) -> Held:
    return Held(handle, Element.declared(declared.dtype, declared.shape))


containers.INPUTS[ir.SequenceType] = _input


def _sequence(item: Any) -> TensorSequence:
    if not isinstance(item, TensorSequence):
        raise invalid("its input must be a sequence")
    return item


def _position(position: Value) -> Dim:
    return ops.to_size(position, low=-symbolic.MAX_SIZE)


def _place(position: Dim, count: Dim, last: Dim) -> Dim:
    """A position that may count from the end, as one from 0 to `last`."""
    inside = symbolic.at_least(position, -count) * symbolic.at_least(last, position)
    message = ("position ", position, " is out of range for a sequence of ", count)
    ops.require(inside, *message, error=DataError)
    return symbolic.select(symbolic.at_least(position, 0), position, position + count)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Listed:
    return Listed(element_type(dtype), ())


@operator("SequenceConstruct")
def sequence_construct(*tensors: Value) -> Listed:
    return Listed(reduce(Element.join, map(Element.of, tensors)).dtype, tensors)


@operator("SequenceLength")
def sequence_length(sequence: Any) -> Value:
    return ops.from_sizes(_sequence(sequence).length())


@operator("SequenceAt")
def sequence_at(sequence: Any, position: Value) -> Value:
    return _sequence(sequence).at(_position(position))


@operator("SequenceInsert")
def sequence_insert(sequence: Any, x: Value, position: Value | None = None) -> TensorSequence:
    element = _sequence(sequence).element.join(Element.of(x))
    where = None if position is None else _position(position)
    if isinstance(sequence, Listed) and isinstance(where, int | None):
        items, count = list(sequence.items), len(sequence.items)
        items.insert(count if where is None else symbolic.hint(_place(where, count, count)), x)
        return Listed(x.dtype, tuple(items))
    inputs = [sequence.output(), x, *([] if where is None else [ops.from_sizes(where)])]
    return Held(host.call("SequenceInsert", inputs, host.HANDLE), element)


@operator("SequenceErase")
def sequence_erase(sequence: Any, position: Value | None = None) -> TensorSequence:
    where = -1 if position is None else _position(position)
    if isinstance(sequence, Listed) and isinstance(where, int):
        items = list(sequence.items)
        del items[symbolic.hint(_place(where, len(items), len(items) - 1))]
        return Listed(sequence.dtype, tuple(items))
    inputs = [_sequence(sequence).output(), ops.from_sizes(where)]
    return Held(host.call("SequenceErase", inputs, host.HANDLE), sequence.element)


@operator("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = ops.normalize_axis(axis, x.rank)
    if split is not None and split.rank > 0:
        if isinstance(split.size, int):
            return Listed(x.dtype, tuple(ops.split(x, axis, ops.to_sizes(split))))
        inputs = [x, ops.cast(split, INT64)]
        handle = host.call("SplitToSequence", inputs, host.HANDLE, axis=axis, keepdims=True)
        return Held(handle, Chunks(x, axis, split.size, True).element)
    size = 1 if split is None else ops.to_size(split, low=1)
    ops.require(symbolic.at_least(size, 1), "cannot split into pieces of size ", size)
    chunks = Chunks(x, axis, size, split is not None or bool(keepdims))
    if isinstance(count := chunks.length(), int) and count <= MAX_LISTED:
        return Listed(x.dtype, tuple(map(chunks.at, range(count))))
    return chunks


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Any, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Listed):
        ops.require(int(bool(sequence.items)), "cannot concatenate an empty sequence")
        return (ops.stack if new_axis else ops.concat)(sequence.items, axis)
    sizes = _sequence(sequence).element.sizes()
    axis = ops.normalize_axis(axis, len(sizes) + bool(new_axis))
    if isinstance(sequence, Chunks) and not sequence.keepdims:
        ops.require(symbolic.at_least(sequence.length(), 1), "cannot concatenate an empty sequence")
        stack = ops.move_axis(sequence.whole, sequence.axis, axis)
        joined = symbolic.product(stack.shape[axis : axis + 2])
        shape = (*stack.shape[:axis], joined, *stack.shape[axis + 2 :])
        return stack if new_axis else ops.reshape(stack, shape)
    sizes[axis : axis + (not new_axis)] = [None]
    whole = Element(sequence.element.dtype, tuple(sizes))
    return whole.fetch("ConcatFromSequence", [sequence.output()], axis=axis, stack=bool(new_axis))


@operator("SequenceMap")
def sequence_map(first: Any, *others: Any, body: Body) -> list[TensorSequence]:
    count, items = _sequence(first).length(), (first, *others)
    for other in others:
        if not isinstance(other, Value):
            length = _sequence(other).length()
            message = ("cannot map over sequences of ", count, " and ", length)
            ops.require(symbolic.equal(count, length), *message)

    def results_at(position: Dim) -> list[Value]:
        return body(*(item if isinstance(item, Value) else item.at(position) for item in items))

    empty = [Listed(dtypes.FLOAT32, ())] * len(body.graph.outputs)
    if isinstance(count, int):
        columns = zip(*map(results_at, range(count)), strict=True)
        return [*(sequence_construct(*column) for column in columns)] or [*empty]
    elements: list[Element] = []

    def step(trip: Dim, handles: list[Value]) -> tuple[Dim, list[Value], list[Value]]:
        results = results_at(trip)
        elements[:] = map(Element.of, results)
        pairs = zip(handles, results, strict=True)
        return 1, [host.call("SequenceInsert", pair, host.HANDLE) for pair in pairs], []

    handles, _ = ops.loop(count, [sequence.output() for sequence in empty], step)
    return [*map(Held, handles, elements)]
