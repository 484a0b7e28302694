"""Which values are stored, and in which layouts their readers want them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from firesteel import symbolic
from firesteel.graph import Value, folding
from firesteel.graph.control import HostCall, If, Loop
from firesteel.graph.primitives import View
from firesteel.schedule.plan import Buffer, Strided


@dataclass(frozen=True)
class InPlace:
    """An operand of a hand-scheduled kernel, before the kernel has numbered its buffers."""

    buffer: Buffer
    strided: Strided


def is_constant(value: Value) -> bool:
    """Whether its buffers, if it needs any, are among the engine's weights."""
    return value.data is not None and not folding.is_too_large(value)


def arrives_row_major(value: Value) -> bool:
    """Whether its layout is settled: it is an input, or the plan itself hands it over."""
    is_input = value.node is None and value.data is None
    return is_input or isinstance(value.primitive, HostCall | If | Loop)


def row_major(value: Value, **where: Any) -> Buffer:
    return Buffer(value.dtype, value.shape, value.rank - 1, **where)


class Storage:
    """The buffers of each value. Its kernel writes the first, and the rest are copies of that."""

    def __init__(self) -> None:
        self.buffers: dict[Value, list[Buffer]] = defaultdict(list)

    def give(self, value: Value, **where: Any) -> Buffer:
        """The memory of a value that `arrives_row_major`, which no kernel of its own writes."""
        self.buffers[value].append(row_major(value, **where))
        return self.buffers[value][0]

    def any(self, value: Value) -> Buffer:
        """A buffer in whatever layout suits the value's own kernel."""
        if is_constant(value):
            return self.dense(value)
        return self.buffers[value][0] if self.buffers[value] else self._add(value, None)

    def dense(self, value: Value) -> Buffer:
        """A row-major buffer."""
        dense = (buffer for buffer in self.buffers[value] if buffer.inner == value.rank - 1)
        return next(dense, None) or self._add(value, value.rank - 1)

    def written_dense(self, value: Value) -> Buffer:
        """A row-major buffer, as the one that the value's kernel writes."""
        buffer = self.dense(value)
        self.buffers[value].sort(key=lambda other: other is not buffer)
        return buffer

    def contiguous(self, value: Value) -> Buffer:
        """A buffer that starts with the elements of `value` in row-major order. For a reshape or a
        transposition that is its source's, if the source has or can take the right layout."""
        if isinstance(value.primitive, View) and not self.buffers[value]:
            source, index = value.operands[0], value.primitive.index
            existing = self.buffers[source]
            fresh = [Buffer(source.dtype, source.shape, a) for a in range(source.rank)[::-1]]
            for buffer in existing or fresh:
                if buffer.locate(index) == row_major(value).locate(symbolic.axes(value.shape)):
                    return buffer if existing else self._add(source, buffer.inner)
        return self.dense(value)

    def in_place(self, value: Value, inner: int | None) -> InPlace:
        """`value` as an offset and strides, with stride 1 along `inner`. A view is read straight
        from its source, if the source has or can take a layout that allows it."""
        axes = symbolic.axes(value.shape)
        choices = [(value, axes)]
        if isinstance(value.primitive, View) and not self.buffers[value]:
            choices.insert(0, (value.operands[0], value.primitive.index))
        for source, index in choices:
            existing = self.buffers[source]
            is_free = source is value or is_constant(source) or not existing
            fresh = (range(source.rank)[::-1] or [-1]) if is_free else []
            for buffer in [*existing, *(Buffer(source.dtype, source.shape, a) for a in fresh)]:
                form = symbolic.affine(buffer.locate(index), axes)
                if form and (inner is None or value.shape[inner] in (0, 1) or form[1][inner] == 1):
                    kept = buffer if buffer in existing else self._add(source, buffer.inner)
                    return InPlace(kept, Strided(0, value.dtype, value.shape, *form))
        raise AssertionError("a value's own buffer can take any layout")

    def _add(self, value: Value, inner: int | None) -> Buffer:
        contents = (value.data, value.recipe) if is_constant(value) else (None, None)
        buffer = Buffer(value.dtype, value.shape, inner, *contents)
        buffers = self.buffers[value]
        # Readers that take any layout read the first, and an output is rarely in the best one.
        buffers.insert(len(buffers) if arrives_row_major(value) else 0, buffer)
        return buffer
