"""From a prototxt and its weights to an ONNX model, one layer at a time."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from firesteel import dtypes, graph
from firesteel.errors import Error, FileError, OptionError
from firesteel.format.operators import listed
from firesteel.graph import Network, Source, Value
from firesteel.importers import formats, onnx
from firesteel.importers.caffe import text
from firesteel.importers.caffe.definition import Definition, Layer, define, spelling
from firesteel.importers.caffe.registry import LAYERS
from firesteel.importers.caffe.weights import File, Weights, beside, describe
from firesteel.importers.caffe.writer import OPSET, Tensor, Writer, check, unsupported
from firesteel.importers.names import unique
from firesteel.importers.onnx.converter import Converter, Frame
from firesteel.importers.onnx.reader import Size, input_shapes, pick
from firesteel.importers.unknown import unknown_operators
from firesteel.symbolic import Shape

_IR_VERSION = 8
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# What only training reads, or what only chooses between equivalent kernels.
_IDLE_IN_SECTIONS = ("weight_filler", "bias_filler", "filler", "scale_filler", "engine")
_COMMON = (
    *("name", "type", "bottom", "top", "phase", "include", "exclude", "param", "loss_weight"),
    *("propagate_down", "blobs_lr", "weight_decay", "blob_share_mode", "engine"),
    *("loss_param", "transform_param"),
)


def read(model: File, *, weights: File | None = None, **reading: Any) -> Network:
    """`model` is a prototxt, or a caffemodel that has its prototxt beside it."""
    reading["operators"] = listed(reading.get("operators"))
    prototxt, store = _files(model, weights)
    what = describe(prototxt, "the model")
    definition = define(text.parse(formats.contents(prototxt, what), what))
    translated = _translate(definition, store, reading)
    return onnx.read(ir.to_proto(translated), **reading)


def _files(model: File, weights: File | None) -> tuple[File, Weights]:
    if not isinstance(weights, str | os.PathLike | bytes | None):
        raise OptionError(f"`weights` is a path or bytes, not {type(weights).__name__}")
    if not isinstance(model, str | os.PathLike):
        return model, Weights([] if weights is None else [weights])
    path = Path(model)
    if formats.recognize(path) is not formats.Format.CAFFE_WEIGHTS:
        return model, Weights(beside(path, ".caffemodel") if weights is None else [weights])
    found = beside(path, ".prototxt")
    if len(found) != 1 or weights is not None:
        raise FileError(
            f"{str(model)!r} holds only weights. Give its .prototxt as the model, and this file "
            "as `weights=` or --weights"
        )
    return found[0], Weights([model])


def _translate(definition: Definition, store: Weights, reading: Mapping[str, Any]) -> ir.Model:
    """Only the layers that a cut leaves are translated, so that the others may be unknown."""
    blobs = {top: top for layer in definition.layers for top in layer.tops}
    blobs = {name: name for name in definition.inputs} | blobs
    shapes = reading.get("shapes", {})
    cuts = pick(reading.get("inputs", ()), blobs, "inputs")
    ends = pick(reading.get("outputs", definition.outputs), blobs, "outputs")
    # Without its shape, a cut needs the layers before it, from which the ONNX importer finds that.
    declared = dict.fromkeys(name for name in cuts if name in shapes) | definition.inputs
    kept = [*ends, *cuts, *(name for name in reading.get("constants", ()) if name in blobs)]
    layers, live = definition.between(declared, kept)
    operators = {operator.name: operator for operator in reading["operators"]}
    if unknown := [x for x in layers if spelling(x.type) not in LAYERS and x.type not in operators]:
        raise unknown_operators([(x.type, x.name) for x in unknown], "layer")

    opsets = {"": OPSET} | {x.domain: 1 for x in operators.values() if x.domain}
    main = ir.Graph([], [], nodes=[], name="caffe", opset_imports=opsets)
    model = ir.Model(main, ir_version=_IR_VERSION)
    converter, frame = Converter(model, None, reading["operators"]), Frame(opsets)
    values, names, node_names = dict[str, ir.Value](), set(blobs), set[str]()
    with graph.building(graph.Graph()):
        needed = {name: shape for name, shape in declared.items() if name in live}
        for name, shape in _input_shapes(needed, shapes).items():
            sizes = ir.Shape([n if isinstance(n, int) else str(n) for n in shape])
            values[name] = ir.Value(name=name, shape=sizes, type=ir.TensorType(ir.DataType.FLOAT))
            frame.values[values[name]] = Value(dtypes.FLOAT32, shape)
            main.inputs.append(values[name])
        for layer in layers:
            source = Source(layer.name, layer.type)
            writer = Writer(layer, main, converter, replace(frame, caller=source), store, names)
            bottoms = [Tensor(writer, values[name]) for name in layer.bottoms]
            try:
                with graph.layer(source):
                    _name_tops(writer, _tops(writer, bottoms, operators.get(layer.type)), values)
            except Error:
                store.refuse_misfits()  # The cause, of which this may be only an effect.
                raise
            _name_nodes(writer.nodes, layer, node_names)
            main.extend(writer.nodes)
    store.refuse_misfits()
    main.outputs.extend(values[name] for name in ends)
    return model


def _input_shapes(
    declared: Mapping[str, Sequence[int] | None], shapes: Mapping[str, Sequence[Size]]
) -> dict[str, Shape]:
    """Caffe's users reshape their inputs at will, so a prototxt's batch means nothing."""
    sizes: dict[str, list[int | str | None] | None] = {}
    for name, shape in declared.items():
        own: list[int | str | None] = [n if n > 0 else None for n in shape or ()]
        if len(declared) == 1 and len(own) > 1:
            own[0] = "batch"
        sizes[name] = None if shape is None else own
    return input_shapes(sizes, shapes)


def _tops(writer: Writer, bottoms: Sequence[Tensor], operator: Any) -> Sequence[Tensor]:
    block = writer.layer.block
    if operator is not None:
        return _custom(writer, bottoms, operator)
    function, section = LAYERS[spelling(writer.layer.type)]
    block.refuse_others([*_COMMON, *(entry.section for entry in LAYERS.values())])
    if block.get("phase", str) == "TRAIN" and section in ("dropout_param", "batch_norm_param"):
        raise unsupported("a layer that stays in its TRAIN phase")
    keywords = block.section(section).keywords(function, _IDLE_IN_SECTIONS)
    try:
        inspect.signature(function).bind(writer, *bottoms, **keywords)
    except TypeError:
        check(False, f"it cannot take {len(bottoms)} bottoms")
    tops = function(writer, *bottoms, **keywords)
    return [tops] if isinstance(tops, Tensor) else tops


def _custom(writer: Writer, bottoms: Sequence[Tensor], operator: Any) -> list[Tensor]:
    """An operator takes the bottoms and then the blobs, and the fields of the layer's section."""
    layer, attributes = writer.layer, {}
    for name in layer.block.fields.keys() - _COMMON:
        for key, given in layer.block.section(name).fields.items():
            if given and not any(isinstance(x, text.Message) for x in given):
                attributes[key] = given[0] if len(given) == 1 else given
    arrays = writer.store.blobs(layer.name) if writer.store.candidates else []
    inputs = [*bottoms, *(writer.weight(array, str(n)) for n, array in enumerate(arrays))]
    return writer.many(len(layer.tops), operator.name, inputs, attributes, operator.domain)


def _name_tops(writer: Writer, tops: Sequence[Tensor], values: dict[str, ir.Value]) -> None:
    names = writer.layer.tops
    check(len(tops) == len(names), f"it has {len(names)} tops, but gives {len(tops)}")
    for name, top in zip(names, tops, strict=True):
        if name in values:  # The graph is cut here.
            continue
        is_fresh = top.value.producer() in writer.nodes and values.get(top.value.name or "") is None
        values[name] = top.value if is_fresh else top.then("Identity").value
        values[name].name = name


def _name_nodes(nodes: Sequence[ir.Node], layer: Layer, taken: set[str]) -> None:
    """The layer's own name goes to the node that a profile or a choice of precision is about."""
    chief = next((node for node in nodes if node.op_type in _PRODUCTS), nodes[-1])
    for node in nodes:
        node.name = unique(layer.name if node is chief else f"{layer.name}/{node.op_type}", taken)
