"""The nodes of a saved network. Imported ones are copied, and hand-made ones are written out."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
from onnx import helper, numpy_helper

from firesteel.errors import ModelError, UnsupportedError
from firesteel.graph import Graph, Value, builder, building, prune
from firesteel.importers import external_data
from firesteel.importers.onnx import files, schemas
from firesteel.network import calls, lowering
from firesteel.network.model import OPSET, Model
from firesteel.network.saving import layers, primitives
from firesteel.network.saving.writer import Writer, value_info

# Smaller constants may be shapes or axes, which ONNX's own tools need to see.
_LEAST_WEIGHT = 256
_IR_VERSION = 8  # That of opset 18.


class _Saver:
    """At first a hand-made layer is one node of our own domain, to be swapped for its expansion."""

    def __init__(self, model: Model) -> None:
        if not model.main.outputs:
            raise ModelError("the network has no outputs. Give it one with `output`")
        self.model, self.lowered = model, model.lower()
        self.writer = Writer(model.taken)
        self.upgrades = model.opset < OPSET and any(map(self._is_composed, model.layers))
        self.expansions: dict[str, list[onnx.NodeProto]] = {}
        self.renamed: dict[ir.Value, str] = {}
        for name, value in zip(model.output_names, model.main.outputs, strict=True):
            if value.producer() and (value.name == name or value.name not in model.output_names):
                self.renamed.setdefault(value, name)

    def name(self, value: ir.Value | None) -> str:
        if value is None or not value.name:
            return ""
        if value not in self.renamed:
            is_taken = value.name in self.model.output_names and value not in self.model.inputs
            self.renamed[value] = self.writer.new_name("tensor") if is_taken else value.name
        return self.renamed[value]

    def item(self, value: ir.Value) -> Any:
        return (
            self.lowered.values[value] if value in self.lowered.values else self.model.item(value)
        )

    def array(self, tensor: Any) -> np.ndarray:
        return files.array(tensor, self.model.converter.path)

    def function(self, function: ir.Function) -> onnx.FunctionProto:
        """With its tensors inside, as their files are not beside the new model."""
        proto = ir.serde.serialize_function(function)
        for tensor in external_data.tensors(proto):
            array = self.array(ir.serde.deserialize_tensor(tensor))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return proto

    def main(self) -> onnx.GraphProto:
        model, writer = self.model, self.writer
        proto = helper.make_graph([], model.main.name or "network", [], [])
        self._nodes(model.main, proto)
        free: dict[Any, str] = {
            n: str(n) for x in model.inputs.values() for n in x.shape if not isinstance(n, int)
        }

        def info(name: str, declared: ir.Value, x: Value) -> onnx.ValueInfoProto:
            if isinstance(self.item(declared), Value):
                return value_info(name, x.dtype, [free.get(n, n) for n in x.shape])
            if declared.type is None:
                raise UnsupportedError(
                    f"cannot save {name!r}, which is not a tensor and has no type"
                )
            return helper.make_value_info(name, ir.serde.serialize_value(declared).type)

        proto.input.extend(info(x.name, declared, x) for declared, x in model.inputs.items())
        ends = zip(model.output_names, model.main.outputs, self.lowered.graph.outputs, strict=True)
        for name, declared, x in ends:
            if self.name(declared) != name:
                proto.node.append(helper.make_node("Identity", [self.name(declared)], [name]))
            proto.output.append(info(name, declared, x))
        read = {x for node in model.layers for x in node.inputs} | set(model.main.outputs)
        for value in filter(read.__contains__, model.main.initializers.values()):
            data = getattr(self.lowered.values.get(value), "data", None)
            writer.constants[self.name(value)] = (
                self.array(value.const_value) if data is None else data
            )
        return proto

    def _declare(self, values: Any) -> None:
        for value in values:
            if isinstance(x := self.lowered.values.get(value), Value):
                self.writer.declare(self.name(value), x)

    def _nodes(self, graph: ir.Graph, proto: onnx.GraphProto) -> None:
        self._declare(graph.inputs)
        for node in filter(self.model.live.__contains__, graph):
            inputs, outputs = (list(map(self.name, side)) for side in (node.inputs, node.outputs))
            domain, overload = schemas.domain(node.domain) or None, node.overload or None
            new = helper.make_node(node.op_type, inputs, outputs, node.name, None, domain, overload)
            if self._is_composed(node) or (self.upgrades and self._is_withdrawn(node)):
                self._expand(node)
                new.domain = calls.DOMAIN
                made = zip(new.output, map(self.item, node.outputs), strict=True)
                proto.value_info.extend(value_info(name, x.dtype, x.shape) for name, x in made)
            else:
                new.attribute.extend(map(self._attribute, node.attributes.values()))
            proto.node.append(new)
            self._declare(node.outputs)

    def _is_composed(self, node: ir.Node) -> bool:
        """Whether it is hand-made, or bound to an operator whose body any runtime can run."""
        bound = self.model.converter.own_operator(node)
        return bool(calls.call_of(node) or (bound and bound.ops))

    def _is_withdrawn(self, node: ir.Node) -> bool:
        """Whether ONNX once had this operator, and cannot convert it to the new opset."""
        if (node.op_type, node.domain, self.model.opset) == ("Resize", "", 10):
            return True  # Converted, it picks other pixels when it shrinks.
        is_own = node.op_identifier() in self.model.converter.model.functions
        return not (schemas.domain(node.domain) or is_own or schemas.find(node.op_type, OPSET, ""))

    def _attribute(self, attribute: ir.Attr) -> onnx.AttributeProto:
        if isinstance(attribute.value, ir.Graph):
            return helper.make_attribute(attribute.name, self._body(attribute.value))
        if isinstance(attribute.value, ir.ExternalTensor):
            return helper.make_attribute(
                attribute.name, numpy_helper.from_array(self.array(attribute.value))
            )
        return ir.serde.serialize_attribute(attribute)

    def _body(self, graph: ir.Graph) -> onnx.GraphProto:
        def info(value: ir.Value) -> onnx.ValueInfoProto:
            """An edit may have changed the sizes that the file declared."""
            found = ir.serde.serialize_value(value, name=self.name(value))
            if isinstance(x := self.lowered.values.get(value), Value):
                typed = value_info(found.name, x.dtype, [1 if n == 1 else None for n in x.shape])
                if not value.type or value.shape is None or len(value.shape) != x.rank:
                    typed.type.tensor_type.ClearField("shape")
                return typed
            return found

        proto = helper.make_graph(
            [], graph.name or "body", [*map(info, graph.inputs)], [*map(info, graph.outputs)]
        )
        for value in graph.initializers.values():
            proto.initializer.append(
                numpy_helper.from_array(self.array(value.const_value), self.name(value))
            )
        with self.writer.body():
            self._nodes(graph, proto)
        return proto

    def _expand(self, node: ir.Node) -> None:
        writer = self.writer
        writer.layer, writer.nodes = node.name or self.name(node.outputs[0]), []
        inputs = [x for x in node.inputs if x is not None]
        operands = [layers.operand(writer, self.name(x), self.item(x)) for x in inputs]
        known: Any = writer.known.maps[0]
        earlier = len(known)
        with building(Graph()) as graph:
            builder.current().serial = self.lowered.serial
            if call := calls.call_of(node):
                results = layers.write(writer, call, operands)
            else:
                values = dict(zip(inputs, operands, strict=True))
                lowering.infer(self.model.converter, node, values)
                graph.outputs = [values[x] for x in node.outputs]
                results = primitives.write(writer, prune(graph))
        # Later layers may take a size from a tensor by its present name.
        added = itertools.islice(reversed(known), len(known) - earlier)
        shared = [known[key] for key in added if not isinstance(key, Value)]
        last = writer.nodes[-1] if writer.nodes else None
        if last and list(last.output) == results and results[0] not in shared:
            last.output[:] = map(self.name, node.outputs)
        else:
            for result, value in zip(results, node.outputs, strict=True):
                writer.add("Identity", result)
                writer.nodes[-1].output[0] = self.name(value)
        writer.nodes[-1].name = writer.layer
        self.expansions[self.name(node.outputs[0])] = writer.nodes


def _upgraded(proto: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """The model in the opset of hand-made layers. The weights go through as inputs."""
    inputs = len(proto.graph.input)
    proto.graph.input.extend(value_info(name, x.dtype, x.shape) for name, x in weights.items())
    outputs = [onnx.ValueInfoProto.FromString(x.SerializeToString()) for x in proto.graph.output]
    try:
        proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
        proto = onnx.version_converter.convert_version(proto, OPSET)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnsupportedError(
            f"the new layers need opset {OPSET}, to which ONNX cannot convert the others. Add them "
            f"with `Network.node`, which keeps the model's opset ({error})"
        ) from error
    del proto.graph.input[inputs:], proto.graph.output[:]
    proto.graph.output.extend(outputs)
    return proto


def without_weights(
    model: Model, metadata: Mapping[str, str]
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The whole model but for its large constants, and those."""
    saver, source = _Saver(model), model.converter.model
    graph = saver.main()
    made = [node for nodes in saver.expansions.values() for node in nodes]
    holder = helper.make_graph([*graph.node, *made], "", [], [])
    read = {x for each in files.graphs(holder) for n in each.node for x in n.input}
    weights = {}
    for name, array in saver.writer.constants.items():
        if name in read and (array.size < _LEAST_WEIGHT or array.dtype.hasobject):
            graph.initializer.append(numpy_helper.from_array(array, name))
        elif name in read:
            weights[name] = array
    opsets = dict.fromkeys(["", *saver.writer.domains], 1) | schemas.opsets(source.opset_imports)
    proto = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(*pair) for pair in (opsets | {calls.DOMAIN: 1}).items()],
        functions=map(saver.function, source.functions.values()),
        ir_version=max(source.ir_version, _IR_VERSION),
    )
    if saver.upgrades:
        proto = _upgraded(proto, weights)
    for each in files.graphs(proto.graph)[::-1]:
        nodes = [
            x
            for n in each.node
            for x in (saver.expansions[n.output[0]] if n.domain == calls.DOMAIN else [n])
        ]
        each.CopyFrom(
            helper.make_graph(nodes, each.name, each.input, each.output, each.initializer)
        )
    kept = [each for each in proto.opset_import if each.domain != calls.DOMAIN]
    del proto.opset_import[:]
    proto.opset_import.extend(kept)
    proto.producer_name = "firesteel"
    helper.set_model_props(proto, dict(metadata))
    return proto, weights
