"""A model's signature, as its ONNX file declares it."""

from __future__ import annotations

import onnx

from firesteel.errors import UnsupportedError
from firesteel.importers import external_data, formats
from firesteel.importers.onnx import files, spelling
from firesteel.integrations.onnxruntime.signature import ModelMetadata, NodeArg, Signature

_FIRST_WITH_OVERRIDES = 4  # Before this IR version, every weight had to be listed as an input.


def signature(data: bytes, what: str) -> Signature:
    if (found := formats.recognize(data)) is not formats.Format.ONNX:
        raise UnsupportedError(
            f"{what} is {found.value}. Give the session fs.build's engine for it"
        )
    model = spelling.in_utf8(files.parse(data, what))
    graph = model.graph
    weights = {x.name for x in graph.initializer} | {
        x.values.name for x in graph.sparse_initializer
    }
    inputs = [x for x in graph.input if x.name not in weights]
    can_override = model.ir_version >= _FIRST_WITH_OVERRIDES
    metadata = ModelMetadata(
        {entry.key: entry.value for entry in model.metadata_props},
        producer_name=model.producer_name,
        graph_name=graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=graph.doc_string,
        version=model.model_version,
    )
    return Signature(
        list(map(_argument, inputs)),
        list(map(_argument, graph.output)),
        metadata,
        overridable=[_argument(x) for x in graph.input if can_override and x.name in weights],
        rankless=[x.name for x in inputs if _is_rankless(x.type)],
        weight_files=sorted(external_data.locations(model)),
    )


def _is_rankless(declared: onnx.TypeProto) -> bool:
    return declared.HasField("tensor_type") and not declared.tensor_type.HasField("shape")


def _argument(value: onnx.ValueInfoProto) -> NodeArg:
    is_optional = value.type.HasField("optional_type")
    held = value.type.optional_type.elem_type if is_optional else value.type
    shape = [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or None
        for size in held.tensor_type.shape.dim
    ]
    return NodeArg(value.name, _type(value.type), shape)


def _type(declared: onnx.TypeProto) -> str:
    def element(number: int) -> str:
        is_known = number in onnx.TensorProto.DataType.values()
        return onnx.TensorProto.DataType.Name(number).lower() if is_known else "undefined"

    match declared.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(declared.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type(declared.optional_type.elem_type)})"
        case "map_type":
            return (
                f"map({element(declared.map_type.key_type)},{_type(declared.map_type.value_type)})"
            )
    return ""
