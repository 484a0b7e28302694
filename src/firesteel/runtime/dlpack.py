"""DLPack both ways, for any device and for bfloat16, neither of which NumPy's own covers."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import dtypes
from firesteel.runtime import native
from firesteel.runtime.device import KINDS, Device

_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_BFLOAT, _PINNED_HOST, _READ_ONLY = 4, 3, 1
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: Any) -> tuple[_Tensor, bool]:
    """A capsule's tensor, and whether it is read-only."""
    if _name(capsule) == _VERSIONED:
        managed = _Versioned.from_address(_pointer(capsule, _VERSIONED))
        return managed.tensor, bool(managed.flags & _READ_ONLY)
    return _Tensor.from_address(_pointer(capsule, _PLAIN)), False


@dataclass(frozen=True, repr=False)
class Borrowed:
    device: Device
    # It keeps the memory alive. Off the CPU it only describes it, and must not be read.
    array: np.ndarray


def borrow(source: Any) -> Borrowed:
    """Another library's tensor, with no copy. Raises what that library does, or BufferError."""
    kind, index = source.__dlpack_device__()
    names = {number: f"{name}:{index}" for name, (*_, number) in KINDS.items()}
    names |= dict.fromkeys((KINDS["cpu"][2], _PINNED_HOST), "cpu")
    if kind not in names:
        raise BufferError(f"it is on a device of DLPack type {int(kind)}")
    device = Device(names[kind])
    keywords = device.await_producer(source)
    try:
        capsule = source.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:  # This is how the standard says to find a producer from before version 1.
        capsule = source.__dlpack__(**keywords)
    tensor, is_read_only = _open(capsule)
    if tensor.code not in _FAMILIES or tensor.lanes != 1:
        raise BufferError(f"its elements have DLPack type {tensor.code}, in {tensor.lanes} lanes")
    family = _FAMILIES[tensor.code]
    dtype = dtypes.of(family if family == "bool" else f"{family}{tensor.bits}")
    steps = [n * dtype.itemsize for n in tensor.strides[: tensor.rank]] if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    # The capsule is never marked as used, so it calls the producer's deleter when it is dropped.
    array = native.array_at(address, dtype, tensor.shape[: tensor.rank], steps, capsule)
    array.flags.writeable = not is_read_only
    return Borrowed(device, array)


def lend(array: np.ndarray, device: Device, max_version: tuple[int, int] | None) -> Any:
    """A capsule for the memory on `device` that `array` describes and keeps alive."""
    is_bfloat = array.dtype.name == "bfloat16"
    known: Any = array.view(np.uint16) if is_bfloat else array
    is_versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = known.__dlpack__(max_version=max_version) if is_versioned else known.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_index = KINDS[device.kind][2], device.index
    if is_bfloat:
        tensor.code = _BFLOAT
    return capsule
