"""The tensors and the layers of a network, as its user holds them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import onnx_ir as ir

from firesteel import ops
from firesteel.calling import nests, recording
from firesteel.calling.mistakes import Located
from firesteel.errors import OptionError, UnsupportedError
from firesteel.graph import Value
from firesteel.importers.onnx import files, schemas
from firesteel.network.calls import call_of
from firesteel.network.model import bodies
from firesteel.symbolic import Dim, Shape

if TYPE_CHECKING:
    from firesteel.network.recorder import Recorder


class Tensor(recording.Handle):
    """An input, a constant or a layer's result. `fs.ops` and Python's operators take it."""

    __array_ufunc__ = None  # NumPy arrays then defer to the reflected operators.

    def __init__(self, recorder: Recorder, value: ir.Value) -> None:
        self.recorder, self.value = recorder, value

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def _typed(self) -> Value:
        if not isinstance(item := self.recorder.model.item(self.value), Value):
            raise UnsupportedError(f"{self.name!r} is a sequence or an optional, not a tensor")
        return item

    @property
    def dtype(self) -> np.dtype:
        return self._typed.dtype

    @property
    def shape(self) -> Shape:
        """Each size is an int, or an expression of the free ones that operators also take."""
        recording.latest.set(weakref.ref(self.recorder))
        return self._typed.shape

    @property
    def rank(self) -> int:
        return self._typed.rank

    @property
    def size(self) -> Dim:
        return Value(self.dtype, self.shape).size

    @property
    def data(self) -> np.ndarray | None:
        """The contents, read-only, if they follow from constants alone."""
        data = getattr(self.recorder.model.item(self.value), "data", None)
        return None if data is None else np.broadcast_to(data, data.shape)

    @property
    def producer(self) -> Layer | None:
        node = self.value.producer()
        return None if node is None else self.recorder.layer(node)

    @property
    def consumers(self) -> list[Layer]:
        """The layers that read it."""
        live = self.recorder.model.live
        readers = (self.recorder.layer(node) for node in self.value.consumers() if node in live)
        return [layer for layer in readers if any(x is self for x in layer.inputs)]

    @property
    def is_output(self) -> bool:
        """Whether the network, or the branch or loop that it is in, gives it out."""
        return self.value.is_graph_output()

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self.recorder.model.item(self.value)}>"

    def __bool__(self) -> NoReturn:
        self._refuse(f"the value of {self.name!r} is known only in a run. Use `ops.if_else`")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse(f"{self.name!r} is a network's tensor, and has no elements until a run")

    def _refuse(self, message: str) -> NoReturn:
        with Located("a tensor"):
            raise OptionError(message)


ops.operators.install(Tensor, ops.LIBRARY)


class Layer:
    """A node of the model that was read, or one call of an operator."""

    def __init__(self, recorder: Recorder, node: ir.Node) -> None:
        self.recorder, self.node = recorder, node

    @property
    def name(self) -> str:
        """An imported node that has no name goes by that of its first output."""
        return next(filter(None, (self.node.name, *(x.name for x in self.node.outputs))), "")

    @name.setter
    def name(self, name: str) -> None:
        with Located("naming a layer"):
            if name != self.node.name:
                old, self.node.name = self.node.name, self.recorder.model.claim(name)
                if call_of(self.node) and self.node.outputs[0].name == old:
                    self.node.outputs[0].name = name
                self.recorder.model.changed()

    @property
    def operator(self) -> str:
        """Its type, such as "Conv"."""
        return self.node.op_type

    @property
    def domain(self) -> str:
        call = call_of(self.node)
        return getattr(call.operator, "domain", "") if call else schemas.domain(self.node.domain)

    @property
    def inputs(self) -> list[Any]:
        """Its tensors, with None for an optional one that is left out."""
        call = call_of(self.node)
        return self._all_inputs()[: call.operands if call else None]

    def _all_inputs(self) -> list[Tensor | None]:
        return [None if x is None else self.recorder.tensor(x) for x in self.node.inputs]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.recorder.tensor(x) for x in self.node.outputs if x.name]

    @property
    def output(self) -> Tensor:
        """The first output."""
        return self.outputs[0]

    @property
    def attributes(self) -> dict[str, Any]:
        """An imported layer's attributes, or the arguments of a call that are not tensors."""
        if (call := call_of(self.node)) is None:
            return dict(self._onnx_attributes())
        return {
            name: argument
            for name, argument in call.by_name(self._all_inputs()).items()
            if argument is not None
            if not any(isinstance(leaf, Tensor) for leaf in nests.flatten(argument)[0])
        }

    def _onnx_attributes(self) -> Iterator[tuple[str, Any]]:
        for name, attribute in self.node.attributes.items():
            if attribute.type == ir.AttributeType.TENSOR:
                yield name, files.array(attribute.value, self.recorder.model.converter.path)
            elif attribute.type != ir.AttributeType.GRAPH:
                yield name, attribute.value

    @property
    def layers(self) -> list[Layer]:
        """Those directly inside its branches or its loop."""
        live = self.recorder.model.live
        return [self.recorder.layer(n) for body in bodies(self.node) for n in body if n in live]

    def __repr__(self) -> str:
        return f"<Layer {self.name!r} ({self.operator})>"
