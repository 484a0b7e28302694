"""A network as an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from firesteel.errors import LimitError
from firesteel.format import container
from firesteel.network.model import Model, element_type
from firesteel.network.saving.graphs import without_weights

MAX_EMBEDDED = 2**31 - 2**26
"""Protobuf holds 2 GiB, and the nodes need some of that."""


def _tensor(name: str, array: np.ndarray) -> ir.Tensor:
    return ir.Tensor(array, element_type(array.dtype), name=name)


def _embedded(proto: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    for name, array in weights.items():
        ir.serde.serialize_tensor_into(proto.graph.initializer.add(), _tensor(name, array))
    return proto


def _fit(weights: Mapping[str, np.ndarray]) -> bool:
    return sum(array.nbytes for array in weights.values()) <= MAX_EMBEDDED


def to_proto(model: Model, metadata: Mapping[str, str]) -> onnx.ModelProto:
    proto, weights = without_weights(model, metadata)
    if not _fit(weights):
        raise LimitError("the weights do not fit in the 2 GiB of one ONNX message. Use `save`")
    return _embedded(proto, weights)


def write(model: Model, metadata: Mapping[str, str], path: str | os.PathLike[str]) -> None:
    proto, weights = without_weights(model, metadata)
    if _fit(weights):
        _embedded(proto, weights)
    else:
        beside = Path(f"{os.fspath(path)}.data")
        with container.replacing(beside) as file:
            for name, array in weights.items():
                tensor, offset = _tensor(name, array), file.tell()
                length = file.write(tensor.tobytes())
                place = ir.ExternalTensor(
                    beside.name, offset, length, tensor.dtype, shape=tensor.shape, name=name
                )
                ir.serde.serialize_tensor_into(proto.graph.initializer.add(), place)
    with container.replacing(path) as file:
        file.write(proto.SerializeToString())
