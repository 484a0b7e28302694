"""From a file, bytes or a proto to a sorted model, and from its tensors to arrays."""

import itertools
import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from firesteel.errors import FileError, ModelError, OptionError
from firesteel.importers import external_data
from firesteel.importers.formats import contents
from firesteel.importers.onnx import extents, spelling

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


def load(model: Model) -> tuple[ir.Model, Path | None]:
    """The model, with its nodes in an order that can run, and its path if it has one."""
    path = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
    what = repr(str(model)) if path else "the model"
    if isinstance(model, onnx.ModelProto):
        proto = model
    elif isinstance(model, bytes | bytearray | memoryview):
        proto = parse(bytes(model), what)
    elif path:
        proto = parse(path, what)
    else:
        raise OptionError(
            "a model is a path, bytes or a ModelProto, or an object of PyTorch, TensorFlow or "
            f"Keras, not {type(model).__name__}"
        )
    # Protobuf takes an empty file, and one that is cut between two fields, for a valid message.
    if not proto.graph.output or not (proto.opset_import or 0 < proto.ir_version < 3):
        raise ModelError(f"{what} is not a whole ONNX model: it has no outputs or no opset")
    extents.check_declarations(proto)
    proto = spelling.in_utf8(proto)
    try:
        loaded = ir.serde.deserialize_model(_without_maps(_without_sparse_tensors(proto)))
        loaded.graph.sort()
    except (ir.serde.SerdeError, ValueError, TypeError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{what} is not a valid ONNX model: {cause}") from error
    _name_constants_apart(loaded.graph)
    return loaded, path


def _name_constants_apart(main: ir.Graph) -> None:
    """A weight goes by its name, but sibling bodies may each have a `w`. The second is `w#2`."""
    taken: set[str | None] = set()
    for graph in (main, *main.subgraphs()):
        made = (value for node in graph if node.op_type == "Constant" for value in node.outputs)
        for value in (*graph.initializers.values(), *made):
            if value.name in taken:
                names = (f"{value.name}#{n}" for n in itertools.count(2))
                # Without its tensor, as onnx_ir would also rename that, in the caller's own proto.
                tensor, value.const_value = value.const_value, None
                value.name = next(x for x in names if not (x in taken or x in graph.initializers))
                value.const_value = tensor
            taken.add(value.name)


def parse(file: Path | bytes, what: str) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(contents(file, what))
    except DecodeError as error:
        message = "is not an ONNX model, or is truncated, damaged or nested too deeply"
        raise ModelError(f"{what} {message} ({error})") from None


def graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    found = [graph]
    for each in found:
        found += [a.g for node in each.node for a in node.attribute if a.type == a.GRAPH]
    return found


def _sparse_attributes(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    return [a for node in graph.node for a in node.attribute if a.name == "sparse_value"]


def _without_sparse_tensors(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx_ir has no sparse tensors, so it gets a copy in which they are dense."""
    if not any(g.sparse_initializer or _sparse_attributes(g) for g in graphs(proto.graph)):
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for graph in graphs(copy.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        del graph.sparse_initializer[:]
        for attribute in _sparse_attributes(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return copy


def _without_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    """onnx_ir has no type for maps, and the declared type of a result is not needed."""

    def declared(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
        values = (x for g in graphs(model.graph) for x in (*g.output, *g.value_info))
        return [value for value in values if _holds_a_map(value.type)]

    if not declared(proto):
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for value in declared(copy):
        value.ClearField("type")
    return copy


def _holds_a_map(declared: onnx.TypeProto) -> bool:
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, str(kind)).elem_type
    return kind == "map_type"


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = (array(ir.tensor(part), None) for part in (sparse.values, sparse.indices))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = (
        values
    )
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def array(tensor: ir.TensorProtocol, model_path: Path | None) -> np.ndarray:
    """A tensor's contents. External data is mapped, not copied, and strings become `str`."""
    try:
        if isinstance(tensor, ir.ExternalTensor):
            return _external(tensor, model_path)
        if isinstance(tensor, ir.StringTensor):
            strings = [text.decode() for text in tensor.string_data()]
            return np.array(strings, object).reshape(tensor.shape.numpy())
        if isinstance(tensor, ir.serde.TensorProtoTensor) and extents.lacks_data(tensor.raw):
            raise ValueError(f"it has the shape {list(tensor.raw.dims)}, but no data")
        return tensor.numpy()
    except (ValueError, TypeError, AssertionError, OverflowError) as error:
        raise ModelError(f"the tensor {tensor.name!r} is damaged or truncated: {error}") from error


def _external(tensor: ir.ExternalTensor, model_path: Path | None) -> np.ndarray:
    what = f"the tensor {tensor.name!r} is stored in {str(tensor.location)!r}"
    if model_path is None:
        raise FileError(f"{what}, which can only be found if the model is read from its path")
    if (real := external_data.find(model_path, tensor.location)) is None:
        raise ModelError(f"{what}, which is outside the model's folder")
    shape = ir.Shape(tensor.shape.dims)
    checked = ir.ExternalTensor(
        real, tensor.offset, tensor.length, tensor.dtype, shape=shape, name=tensor.name
    )
    try:
        if real.is_fifo():
            raise FileError(f"{what}, which is a pipe and not a file")
        return checked.numpy()
    except OSError as error:
        raise FileError(f"{what}, which cannot be read: {error.strerror}") from None
