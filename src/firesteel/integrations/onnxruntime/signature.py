"""What a session tells of its model. The cache keeps it, so that a hit need not parse the model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import firesteel as fs
from firesteel import dtypes
from firesteel.format.manifest import TensorSpec
from firesteel.runtime.inputs import is_boxed

# In the order of their numbers in ONNX's TensorProto, from 1.
_ELEMENT_TYPES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
)
_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def element_type(like: Any) -> np.dtype:
    """From a NumPy type, or from its number in ONNX."""
    is_number = isinstance(like, int) and 1 <= like <= len(_ELEMENT_TYPES)
    try:
        return dtypes.of(_ELEMENT_TYPES[like - 1] if is_number else like)
    except TypeError:
        raise fs.OptionError(f"{like!r} is not an element type") from None


def element_number(dtype: np.dtype) -> int:
    return _ELEMENT_TYPES.index(dtype.name) + 1


def tensor_type(dtype: np.dtype) -> str:
    return f"tensor({_ONNX_NAMES.get(dtype.name, dtype.name.replace('_', ''))})"


@dataclass
class NodeArg:
    name: str
    type: str  # Such as "tensor(float)".
    shape: list[int | str | None]

    @staticmethod
    def of(spec: TensorSpec) -> NodeArg:
        return NodeArg(spec.name, tensor_type(spec.dtype), list(spec.shape))

    def settled(self, spec: TensorSpec) -> NodeArg:
        """With what the build worked out, where the model leaves it unsaid."""
        if is_boxed(spec) and self.type:
            return self
        said = self.shape if len(self.shape) == len(spec.shape) else [None] * len(spec.shape)
        pairs = zip(spec.shape, said, strict=True)
        shape = [built if isinstance(built, int) else own for built, own in pairs]
        return NodeArg(self.name, self.type or tensor_type(spec.dtype), shape)


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0


@dataclass
class Signature:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata
    overridable: list[NodeArg] = field(default_factory=list)  # Weights that are inputs as well.
    rankless: list[str] = field(default_factory=list)  # The inputs that may have any rank.
    weight_files: list[str] = field(default_factory=list)  # From the model's folder.

    @staticmethod
    def of(engine: fs.Engine) -> Signature:
        inputs, outputs = (list(map(NodeArg.of, side)) for side in (engine.inputs, engine.outputs))
        return Signature(inputs, outputs, ModelMetadata(dict(engine.metadata)))

    @staticmethod
    def from_json(data: dict[str, Any]) -> Signature:
        sides = {key: [NodeArg(**x) for x in data[key]] for key in _SIDES}
        return Signature(**{**data, **sides, "metadata": ModelMetadata(**data["metadata"])})


_SIDES = ("inputs", "outputs", "overridable")
