"""Writes the ONNX nodes of a layer. Each is also imported at once, which gives its shape.

A layer may look at ranks, and at sizes to check its weights. Other sizes must stay in the graph,
through `Tensor.sizes`, so that the nodes are right for whatever shapes they are later read with.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from firesteel import ops, symbolic
from firesteel.errors import ModelError, UnsupportedError
from firesteel.graph import Value, builder
from firesteel.importers.caffe.definition import Layer
from firesteel.importers.caffe.weights import Weights
from firesteel.importers.names import unique
from firesteel.importers.onnx.converter import Converter, Frame

OPSET = 18
FLOAT, INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT64)
END = symbolic.MAX_SIZE
"""Past the end of any axis, for a slice."""


def check(condition: object, complaint: str) -> None:
    if not condition:
        raise builder.failure(ModelError, complaint).exception()


def unsupported(what: str) -> Exception:
    return builder.failure(UnsupportedError, f"{what} is not supported").exception()


def _binary(operator: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, Tensor):
            other = np.asarray(other, self.traced.dtype)
        return self.writer.node(operator, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    writer: Writer
    value: ir.Value

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __pow__, __mod__, __gt__, __and__ = map(_binary, ("Pow", "Mod", "Greater", "And"))

    @property
    def traced(self) -> Value:
        return self.writer.frame.values[self.value]

    @property
    def rank(self) -> int:
        return self.traced.rank

    def axis(self, axis: int) -> int:
        return ops.normalize_axis(axis, self.rank)

    def known(self, start: int, end: int | None = None) -> int | None:
        """The product of these axes' sizes, unless it is free."""
        size = symbolic.product(self.traced.shape[start:end])
        return size if isinstance(size, int) else None

    def then(self, operator: str, *others: Any, **attributes: Any) -> Tensor:
        return self.writer.node(operator, self, *others, **attributes)

    def sizes(self, start: int = 0, end: int | None = None) -> Tensor:
        return self.then("Shape", start=start, end=end)

    def count(self, start: int, end: int | None = None) -> Tensor:
        """The product of these axes' sizes, as a vector of one."""
        total = self.writer.constant([1])
        for axis in range(self.rank)[start:end]:
            total *= self.sizes(axis, axis + 1)
        return total

    def reshape(self, *sizes: Tensor | int) -> Tensor:
        return self.then("Reshape", self.writer.vector(*sizes), allowzero=1)

    def slice(self, axis: int, start: Tensor | int, end: Tensor | int) -> Tensor:
        return self.then("Slice", self.writer.vector(start), self.writer.vector(end), [axis])

    def reduce(self, kind: str, axes: Sequence[int], keep: bool = True) -> Tensor:
        return self.then(f"Reduce{kind}", list(axes), keepdims=keep, noop_with_empty_axes=1)

    def affine(self, scale: float, shift: float = 0) -> Tensor:
        scaled = self if scale == 1 else self * scale
        return scaled + shift if shift else scaled

    def aligned(self, axis: int, rank: int) -> Tensor:
        """Broadcast along the axes that follow it, when it starts at `axis` of that rank."""
        added = list(range(self.rank, rank - axis))
        return self.then("Unsqueeze", added) if added and self.rank else self


@dataclass
class Writer:
    """For one layer. `graph` collects the constants, and `names` has every tensor's."""

    layer: Layer
    graph: ir.Graph
    converter: Converter
    frame: Frame
    store: Weights
    names: set[str]
    nodes: list[ir.Node] = field(default_factory=list)

    def _fresh(self, role: str) -> ir.Value:
        return ir.Value(name=unique(f"{self.layer.name}/{role}", self.names))

    def constant(self, data: Any, role: str = "constant") -> Tensor:
        array = np.asarray(data, np.int64 if isinstance(data, list) and not data else None)
        value = self._fresh(role)
        value.const_value = ir.Tensor(
            array.astype(np.float32) if array.dtype == float else array, name=value.name
        )
        self.graph.register_initializer(value)
        self.frame.values[value] = ops.constant(value.const_value.numpy())
        return Tensor(self, value)

    def blobs(self, *shapes: Sequence[int | None]) -> list[np.ndarray]:
        """This layer's weights, which must have these shapes. None is any size."""
        check(all(n is None or n > 0 for shape in shapes for n in shape), "a weight would be empty")
        return self.store.fitting(self.layer.name, shapes)

    def weight(self, array: np.ndarray, role: str) -> Tensor:
        tensor = self.constant(array, role)
        # Only its shape matters here, and without contents nothing is folded twice.
        self.frame.values[tensor.value] = Value(array.dtype, array.shape)
        return tensor

    def weights(self, **shapes: Sequence[int | None] | None) -> list[Any]:
        """The layer's weights in order, by role. One whose shape is None is absent, and is None."""
        arrays = iter(self.blobs(*(shape for shape in shapes.values() if shape is not None)))
        return [
            None if x is None else self.weight(next(arrays), role) for role, x in shapes.items()
        ]

    def vector(self, *parts: Tensor | int) -> Tensor:
        if not any(isinstance(part, Tensor) for part in parts):
            return self.constant(list(parts))
        return self.node("Concat", *(x if isinstance(x, Tensor) else [x] for x in parts), axis=0)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        return self.many(1, operator, inputs, attributes)[0]

    def many(
        self,
        count: int,
        operator: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        domain: str = "",
    ) -> list[Tensor]:
        """A node with `count` outputs. An input that is no `Tensor` becomes a constant."""
        tensors = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        outputs = [self._fresh(operator) for _ in range(count)]
        given = ir.convenience.convert_attributes(attributes)
        node = ir.Node(
            domain, operator, [x.value if x else None for x in tensors], given, outputs=outputs
        )
        self.nodes.append(node)
        self.converter.convert([node], outputs, self.frame)
        return [Tensor(self, value) for value in outputs]

    def scan(
        self,
        step: Callable[..., Sequence[Tensor]],
        states: Sequence[Tensor],
        series: Sequence[Tensor],
    ) -> list[Tensor]:
        """`step` takes the states and a row of each series. It returns the states, and results."""
        inner, given = replace(self, nodes=[]), []
        for n, x in enumerate((*states, *series)):
            given.append(Tensor(inner, self._fresh("step")))
            given[-1].value.dtype = ir.DataType.FLOAT
            shape = x.traced.shape[n >= len(states) :]
            self.frame.values[given[-1].value] = Value(x.traced.dtype, shape)
        results = [inner.node("Identity", x).value for x in step(*given)]
        body = ir.Graph([x.value for x in given], results, nodes=inner.nodes, name="step")
        attributes = {"body": body, "num_scan_inputs": len(series)}
        return self.many(len(results), "Scan", [*states, *series], attributes)
