"""From layers to primitives, with the importer that reads ONNX files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir

from firesteel.errors import ModelError, UnsupportedError
from firesteel.graph import Graph, Value, builder, building, layer, prune
from firesteel.importers.onnx import cases, containers, schemas
from firesteel.importers.onnx.converter import BAD_OPERANDS, Converter, Frame, Step
from firesteel.network.calls import LineSource, call_of


@dataclass
class _Converter(Converter):
    """It also knows hand-made layers, and keeps what each tensor became."""

    values: dict[ir.Value, Any] = field(default_factory=dict)

    def _node(self, node: ir.Node, frame: Frame) -> list[Step]:
        if frame.is_main:
            self.values = frame.values
        if (call := call_of(node)) is None:
            return super()._node(node, frame)
        with layer(LineSource(node.name or "", node.op_type, call.line)):
            inputs = [self._item(value, frame) for value in node.inputs]
            try:
                results, _ = call.emit(inputs)
            except BAD_OPERANDS as error:
                message = f"it cannot take the inputs {inputs} ({error})"
                raise builder.failure(ModelError, message).exception() from error
            return self._store(node, frame, results)

    def frame(self, values: dict[ir.Value, Any]) -> Frame:
        return Frame(schemas.opsets(self.model.opset_imports), values, is_main=True)


def _fresh(converter: Converter) -> _Converter:
    return _Converter(
        **{**vars(converter), "given": set(), "pending": [], "cases": 0, "converted": 0}
    )


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    values: dict[ir.Value, Any]
    serial: Iterator[int]  # Numbers for symbols that the graph does not use.


def entering(value: Value, declared: ir.Value) -> Any:
    """What layers see of an input, which may be a sequence or an optional."""
    kind = containers.INPUTS.get(type(declared.type))
    return value if kind is None else kind(value, declared)


def lower(converter: Converter, inputs: Mapping[ir.Value, Value]) -> Lowered:
    """The whole of the converter's model, whose nodes must be sorted."""
    own = _fresh(converter)
    # The inputs are set last, or the importer would ask for narrower bounds on their sizes.
    with building(Graph()) as graph:
        given = {declared: entering(value, declared) for declared, value in inputs.items()}
        results = own.convert_model(given, list(own.model.graph.outputs))
        graph.outputs = [x if isinstance(x, Value) else x.output() for x in results]
        serial = builder.current().serial
    graph.inputs = list(inputs.values())
    return Lowered(prune(graph), given | own.values, serial)


def infer(converter: Converter, node: ir.Node, values: dict[ir.Value, Any]) -> None:
    """Add one node's results to `values`. Its primitives go to the graph being built."""
    own = _fresh(converter)
    frame = own.frame(values)
    try:
        results = own._finish(
            [partial(own._node, node, frame)], lambda: [values[x] for x in node.outputs]
        )
    except cases.RanksDiffer as difference:
        raise UnsupportedError(f"a rank depends on a run-time condition: {difference}") from None
    values.update(zip(node.outputs, results, strict=True))


def constant(converter: Converter, value: ir.Value, values: dict[ir.Value, Any]) -> Any:
    own = _fresh(converter)
    return own._item(value, own.frame(values))
