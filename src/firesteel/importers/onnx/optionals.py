"""Optionals. One that the build knows to be full is simply its content."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from firesteel import dtypes, ops
from firesteel.errors import DataError
from firesteel.graph import Value, builder
from firesteel.importers.onnx import containers, host
from firesteel.importers.onnx.refusals import invalid
from firesteel.importers.onnx.registry import operator
from firesteel.importers.onnx.sequences import Element, Held, TensorSequence


@dataclass(frozen=True)
class _Content:
    """What an optional holds when it is full. This is also its `containers.Form`."""

    element: Element
    is_sequence: bool

    def holding(self, element: Element) -> _Content:
        return replace(self, element=self.element.join(element))

    def join(self, item: Any) -> _Content:
        if isinstance(item, Maybe):
            other = item.content
        elif isinstance(item, TensorSequence):
            other = _Content(item.element, True)
        else:
            other = _Content(Element.of(item), False)
        if other.is_sequence != self.is_sequence:
            raise invalid("an optional holds a sequence on one path and a tensor on another")
        return self.holding(other.element)

    def pack(self, item: Any) -> list[Value]:
        if isinstance(item, Value):
            return [host.call("Optional", [item], host.HANDLE)]
        return [item.output()]

    def unpack(self, parts: Sequence[Value]) -> Maybe:
        return Maybe(parts[0], self)


@dataclass(frozen=True)
class Maybe:
    """An optional that may be empty. With no handle, it certainly is."""

    handle: Value | None
    content: _Content

    def form(self) -> _Content:
        return self.content

    def output(self) -> Value:
        return host.call("Optional", [], host.HANDLE) if self.handle is None else self.handle


def _input(handle: Value, declared: Any) -> Maybe:
    element = Element.declared(declared.dtype, declared.shape)
    return Maybe(handle, _Content(element, isinstance(declared.type.elem_type, ir.SequenceType)))


containers.INPUTS[ir.OptionalType] = _input


@operator("Optional")
def optional(content: Any = None, *, type: Any = None) -> Any:
    if content is not None:
        return content
    if type is None:
        raise invalid("it needs an input or a type")
    element = replace(Element.declared(type.type.dtype, type.shape), vacant=True)
    return Maybe(None, _Content(element, isinstance(type.type, ir.SequenceType)))


@operator("OptionalHasElement")
def optional_has_element(item: Any = None) -> Value:
    if isinstance(item, Maybe) and item.handle is not None:
        return host.call("OptionalHasElement", [item.handle], (dtypes.BOOL, ()))
    return ops.constant(not isinstance(item, Maybe | None))


@operator("OptionalGetElement")
def optional_get_element(item: Any) -> Any:
    if not isinstance(item, Maybe):
        return item
    if item.handle is None:
        raise builder.failure(DataError, "the optional is empty").exception()
    if item.content.is_sequence:
        handle = host.call("OptionalGetElement", [item.handle], host.HANDLE)
        return Held(handle, item.content.element)
    return item.content.element.fetch("OptionalGetElement", [item.handle])
