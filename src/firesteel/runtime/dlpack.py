"""DLPack both ways, for any device and for bfloat16, neither of which NumPy's own covers."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from firesteel import dtypes
from firesteel.runtime import native
from firesteel.runtime.device import KINDS, Device

_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_BFLOAT, _PINNED_HOST, _READ_ONLY = 4, 3, 1
_PLAIN, _VERSIONED, _EXCHANGE = b"dltensor", b"dltensor_versioned", b"dlpack_exchange_api"

# DLTensor: data, device type and index, rank, type code, bits and lanes, shape, strides, offset.
_TENSOR, _DEVICE_AT, _CODE_AT = struct.Struct("QiiiBBHQQQ"), 8, 20
# What comes before it in a DLManagedTensorVersioned: two versions, a context, a deleter, flags.
_HEAD = struct.Struct("IIQQQ")
# DLPackExchangeAPI: two versions, an older table, and five functions.
_TABLE = struct.Struct("II6Q")
# All of the address space, as ctypes' own fields take several times as long to read.
_MEMORY = memoryview((ctypes.c_char * (2**63 - 1)).from_address(0))

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
_work_stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)
_deleter = functools.cache(ctypes.PYFUNCTYPE(None, ctypes.c_void_p))


class View(NamedTuple):
    """Elements in a device's memory, which last as long as `owner` does."""

    device: Device
    address: int
    dtype: np.dtype
    shape: tuple[int, ...]
    owner: object
    strides: list[int] | None = None  # In bytes, unless it is dense.
    is_writable: bool = True

    def array(self) -> np.ndarray:
        """Off the CPU it only describes the memory, and must not be read."""
        array = native.array_at(self.address, self.dtype, self.shape, self.strides, self.owner)
        if not self.is_writable:
            array.flags.writeable = False
        return array


class _Managed(ctypes.c_uint64 * 1):  # type: ignore[misc]
    """The address of a versioned tensor that came without a capsule."""

    deleter: Any = None

    def __del__(self) -> None:
        if self.deleter:
            self.deleter(self[0])


def borrow(source: Any) -> View:
    """Another library's tensor, with no copy. Raises what that library does, or BufferError."""
    # Only `__dlpack__` refuses what DLPack cannot express: a gradient, or a lazy conjugate.
    kind: type = type(source)
    if (functions := _exchange(kind)) and not getattr(source, "requires_grad", False):
        view = _exchanged(source, *functions)
        if view.dtype.kind != "c":
            return view
    keywords = _device(*source.__dlpack_device__()).await_producer(source)
    try:
        capsule = source.__dlpack__(max_version=(1, 0), **keywords)
    except TypeError:  # This is how the standard says to find a producer from before version 1.
        capsule = source.__dlpack__(**keywords)
    # The capsule is never marked as used, so it calls the producer's deleter when it is dropped.
    return _view(*_open(capsule), capsule)


@functools.lru_cache
def _exchange(kind: type) -> tuple[Any, Any] | None:
    """A producer's C functions, which save most of the time of `__dlpack__`. A subclass inherits
    them even if it has no memory of its own, so only the type that defines them counts."""
    if (capsule := vars(kind).get("__dlpack_c_exchange_api__")) is None:
        return None
    major, *_, export, _, _, stream = _TABLE.unpack_from(_MEMORY, _pointer(capsule, _EXCHANGE))
    return (_export(export), _work_stream(stream)) if major == 1 else None


def _exchanged(source: Any, export: Any, work_stream: Any) -> View:
    export(source, managed := _Managed())
    *_, deleter, flags = _HEAD.unpack_from(_MEMORY, managed[0])
    managed.deleter = deleter and _deleter(deleter)
    view = _view(managed[0] + _HEAD.size, flags, managed)
    if (device := view.device).kind != "cpu":
        work_stream(KINDS[device.kind][2], device.index, stream := native.words([0]))
        device.follow(stream[0])
    return view


def _open(capsule: Any) -> tuple[int, int]:
    """The address of a capsule's tensor, and its flags."""
    if _name(capsule) == _VERSIONED:
        start = _pointer(capsule, _VERSIONED)
        return start + _HEAD.size, _HEAD.unpack_from(_MEMORY, start)[-1]
    return _pointer(capsule, _PLAIN), 0


def _view(tensor: int, flags: int, owner: object) -> View:
    data, kind, index, rank, code, bits, lanes, shape, steps, offset = _TENSOR.unpack_from(
        _MEMORY, tensor
    )
    dtype, layout, strides = _dtype(code, bits, lanes), f"{rank}q", None
    shape = struct.unpack_from(layout, _MEMORY, shape)
    if steps and not _is_dense(shape, steps := struct.unpack_from(layout, _MEMORY, steps)):
        strides = [step * dtype.itemsize for step in steps]
    is_writable = not flags & _READ_ONLY
    return View(_device(kind, index), data + offset, dtype, shape, owner, strides, is_writable)


@functools.lru_cache
def _is_dense(shape: tuple[int, ...], steps: tuple[int, ...]) -> bool:
    axes = (axis for axis, size in enumerate(shape) if size > 1)
    return 0 in shape or all(steps[axis] == math.prod(shape[axis + 1 :]) for axis in axes)


@functools.cache
def _device(kind: int, index: int) -> Device:
    names = {number: f"{name}:{index}" for name, (*_, number) in KINDS.items()}
    names |= dict.fromkeys((KINDS["cpu"][2], _PINNED_HOST), "cpu")
    if kind not in names:
        raise BufferError(f"it is on a device of DLPack type {int(kind)}")
    return Device(names[kind])


@functools.cache
def _dtype(code: int, bits: int, lanes: int) -> np.dtype:
    if code not in _FAMILIES or lanes != 1 or bits % 8:
        raise BufferError(f"its elements have DLPack type {code}, of {bits} bits in {lanes} lanes")
    family = _FAMILIES[code]
    return dtypes.of(family if family == "bool" else f"{family}{bits}")


def lend(array: np.ndarray, device: Device, max_version: tuple[int, int] | None) -> Any:
    """A capsule for the memory on `device` that `array` describes and keeps alive."""
    is_bfloat = array.dtype.name == "bfloat16"
    known: Any = array.view(np.uint16) if is_bfloat else array
    is_versioned = max_version and np.lib.NumpyVersion(np.__version__) >= "2.1.0"
    capsule = known.__dlpack__(max_version=max_version) if is_versioned else known.__dlpack__()
    tensor, _ = _open(capsule)
    struct.pack_into("ii", _MEMORY, tensor + _DEVICE_AT, KINDS[device.kind][2], device.index)
    if is_bfloat:
        struct.pack_into("B", _MEMORY, tensor + _CODE_AT, _BFLOAT)
    return capsule
