"""What the converter needs from anything that an ONNX name holds and that is not a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import onnx_ir as ir

from firesteel.graph import Value


class Form(Protocol):
    """How containers cross a branch or a loop, as tensors. Forms are compared with `==`."""

    def join(self, item: Any) -> Form:
        """A form that also fits `item`, which is a container or a tensor. A loop's body is traced
        again until this changes nothing."""

    def pack(self, item: Any) -> list[Value]:
        """The tensors for an item that fits. Their number, types and ranks are the form's own."""

    def unpack(self, parts: Sequence[Value]) -> Any:
        """The item that these tensors stand for."""


class Container(Protocol):
    """A sequence or an optional."""

    def form(self) -> Form:
        """A form that fits it."""

    def output(self) -> Value:
        """The one value that the engine returns for it."""


INPUTS: dict[type, Callable[[Value, ir.Value], Container]] = {}
"""For `ir.SequenceType` and `ir.OptionalType`: what makes a container from an input of the graph,
which is a scalar object, and from the model's declaration of that input."""
