"""Tensors that stay on a device, and bindings of them to a session's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import firesteel as fs
from firesteel.integrations.onnxruntime import signature
from firesteel.runtime import buffer


def _device(kind: str, index: int) -> fs.Device:
    return fs.Device("cpu" if kind == "cpu" else f"{kind}:{index}")


class OrtValue:
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor  # An array or a `Buffer`, or else a sequence that a run gave.

    @classmethod
    def ortvalue_from_numpy(
        cls, array: np.ndarray, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """On the CPU it shares the array's memory."""
        if device_type == "cpu":
            return cls(np.require(array, requirements="C"))
        return cls(fs.Buffer.from_array(array, _device(device_type, device_id)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        dtype = signature.element_type(element_type)
        return cls(fs.Buffer(shape, dtype, _device(device_type, device_id)))

    def numpy(self) -> np.ndarray:
        return np.asarray(self.tensor)

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        fs.Buffer.from_dlpack(self.tensor).copy_from(unwrapped(data)).result()

    def data_ptr(self) -> int:
        return buffer.extent(self.tensor).ctypes.data

    def device_name(self) -> str:
        return self.tensor.device.kind if isinstance(self.tensor, fs.Buffer) else "cpu"

    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    def data_type(self) -> str:
        return signature.tensor_type(self.tensor.dtype)

    def element_type(self) -> int:
        return signature.element_number(self.tensor.dtype)

    def has_value(self) -> bool:
        return self.tensor is not None

    def is_tensor(self) -> bool:
        return isinstance(self.tensor, np.ndarray | fs.Buffer)


def unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, OrtValue) else value


class IOBinding:
    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}  # None is for one that each run makes anew.
        self.results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue.tensor

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.inputs[name] = _at(buffer_ptr, shape, element_type, _device(device_type, device_id))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue.tensor

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no `buffer_ptr`, the output comes back in the host's memory."""
        device = _device(device_type, device_id)
        is_given = buffer_ptr is not None
        self.outputs[name] = _at(buffer_ptr, shape, element_type, device) if is_given else None

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(self.results.get(name, bound)) for name, bound in self.outputs.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(x.tensor) if x.is_tensor() else x.tensor for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results.clear()

    def synchronize_inputs(self) -> None:
        """Nothing of ours is in flight: a run is over on its device when it returns."""

    synchronize_outputs = synchronize_inputs


def _at(address: Any, shape: Sequence[int] | None, kind: Any, device: fs.Device) -> fs.Buffer:
    if shape is None or kind is None or not (address or 0 in shape):
        raise fs.OptionError("to bind memory, give its element_type, its shape and its buffer_ptr")
    if (dtype := signature.element_type(kind)).hasobject:
        raise fs.OptionError("strings cannot be bound by their address")
    return fs.Buffer.at(address, tuple(shape), dtype, device)
