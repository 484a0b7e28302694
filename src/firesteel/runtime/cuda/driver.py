"""The calls to NVIDIA's driver.

All work is in the primary context that other libraries use too. Unless a thread chooses a stream,
it goes to that thread's own default one, which waits for the legacy default stream and not for
other threads'.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from firesteel import extras
from firesteel.errors import DeviceError, Error, MissingExtraError, OutOfMemoryError, TargetError
from firesteel.format import cuda
from firesteel.format.cuda import OLDEST_DRIVER, TensorMap, Variant
from firesteel.format.memory import round_up

LEGACY_STREAM, THREAD_STREAM = 1, 2
_DEFAULT_SHARED_BYTES = 48 << 10
_NON_BLOCKING, _UNTIMED = 1, 2
_MAP_BYTES = 128  # The size of a tensor map, and its alignment.


@functools.cache
def api() -> Any:
    try:
        driver = extras.require("cuda.bindings.driver", "cuda", "a GPU")
    except MissingExtraError as error:  # As with no driver, another device may do.
        raise DeviceError(str(error)) from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise DeviceError("there is no NVIDIA driver on this machine") from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError("the NVIDIA driver finds no GPU that this process may use")
    checked((status,))
    if (version := checked(driver.cuDriverGetVersion())) < OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}. "
            "Upgrade it to 580 or later"
        )
    return driver


@functools.cache
def _map_encoder() -> Any:
    """cuda-bindings' own puts the map in a Python object, without the alignment that it needs."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


def checked(answer: Sequence[Any]) -> Any:
    """What a call returned after its status."""
    if answer[0]:
        raise _error(answer[0].name.removeprefix("CUDA_ERROR_"))
    return answer[1] if len(answer) == 2 else answer[1:]


def _error(name: str) -> Error:
    if name == "OUT_OF_MEMORY":
        return OutOfMemoryError("the GPU is out of memory")
    if name in ("NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION"):
        return TargetError(f"this driver cannot load the engine's kernels ({name}). Upgrade it")
    if name == "NOT_INITIALIZED":
        return DeviceError("a forked process cannot use its parent's GPU. Start it with 'spawn'")
    return DeviceError(f"the NVIDIA driver reports {name}")


def count() -> int:
    return checked(api().cuDeviceGetCount())


@functools.cache
def gpu(index: int) -> Gpu:
    if index >= count():
        raise DeviceError(f"there is no device 'cuda:{index}': the last is 'cuda:{count() - 1}'")
    return Gpu(index)


class Memory:
    """It is freed when dropped."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size


@dataclass(eq=False)
class Function:
    variant: Variant
    handle: Any


@dataclass(frozen=True)
class Call:
    function: Function
    tasks: int
    arguments: Sequence[int]  # The launch's, and then the address for `SCRATCH`.


@dataclass(eq=False)
class Stream:
    handle: Any
    owner: object = None  # Another library's, which destroys it when dropped.


class _Current(threading.local):
    def __init__(self, stream: Any) -> None:
        self.stream = stream


class Gpu:
    """A method that does work must be called inside `with gpu`."""

    def __init__(self, index: int) -> None:
        self.api = api()
        self._device = checked(self.api.cuDeviceGet(index))
        self.name = checked(self.api.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self.current = _Current(self.api.CUstream(THREAD_STREAM))

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(self.api.cuDeviceGetAttribute(attribute, self._device))

    @functools.cached_property
    def _context(self) -> Any:
        return checked(self.api.cuDevicePrimaryCtxRetain(self._device))

    def __enter__(self) -> Gpu:
        checked(self.api.cuCtxPushCurrent(self._context))
        return self

    def __exit__(self, *_: object) -> None:
        self.api.cuCtxPopCurrent()

    @contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """Send the calling thread's work to a stream."""
        before, self.current.stream = self.current.stream, stream
        try:
            yield
        finally:
            self.current.stream = before

    def frees(self, owner: Any, destroy: Callable[[Any], Any], handle: Any) -> Any:
        def free() -> None:
            # Nothing can be done about a failure here, as in a forked child.
            if not self.api.cuCtxPushCurrent(self._context)[0]:
                destroy(handle)
                self.api.cuCtxPopCurrent()

        weakref.finalize(owner, free).atexit = False
        return owner

    def memory(self) -> tuple[int, int]:
        """The free bytes, and the total."""
        return checked(self.api.cuMemGetInfo())

    def allocate(self, size: int) -> Memory:
        """To free it waits for all work on the GPU, so another library may use it to the last."""
        status, address = self.api.cuMemAlloc(min(max(size, 1), 2**62))
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"could not get {size} bytes on the GPU: {self.memory()[0]} are free"
            )
        return self.frees(
            Memory(int(checked((status, address))), size), self.api.cuMemFree, address
        )

    def pinned(self, size: int) -> Memory:
        """Host memory that the GPU can reach, at the same address."""
        address = checked(self.api.cuMemHostAlloc(max(size, 1), self.api.CU_MEMHOSTALLOC_DEVICEMAP))
        return self.frees(Memory(int(address), size), self.api.cuMemFreeHost, address)

    def copy(self, destination: int, source: int, size: int, stream: Any = None) -> None:
        if size:
            stream = self.current.stream if stream is None else stream
            checked(self.api.cuMemcpyAsync(destination, source, size, stream))

    def clear(self, address: int, size: int) -> None:
        checked(self.api.cuMemsetD8Async(address, 0, size, self.current.stream))

    def wait(self) -> None:
        checked(self.api.cuStreamSynchronize(self.current.stream))

    def load(self, variant: Variant, built_for: int) -> Function:
        api = self.api
        code = variant.cubin if built_for // 10 == self.capability // 10 else variant.ptx
        module = checked(api.cuModuleLoadData(code))
        handle = checked(api.cuModuleGetFunction(module, variant.name.encode()))
        if variant.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(api.cuFuncSetAttribute(handle, limit, variant.shared_bytes))
        return self.frees(Function(variant, handle), api.cuModuleUnload, module)

    def parameters(self, call: Call) -> tuple[Any, list[Any]]:
        """The address of each parameter, and what holds them. A 32-bit one is a word's low half."""
        variant, arguments = call.function.variant, call.arguments
        held: list[Any] = []
        addresses: list[int] = []

        def add(*values: int) -> None:
            held.append(words := (ctypes.c_int64 * len(values))(*values))
            first = ctypes.addressof(words)
            addresses.extend(range(first, first + 8 * len(values), 8))

        for described in variant.maps:
            held.append(room := (ctypes.c_char * (2 * _MAP_BYTES))())
            addresses.append(round_up(ctypes.addressof(room), _MAP_BYTES))
            self._encode(described, arguments, addresses[-1])
            add(*(arguments[n] for n in described.arguments[2:]), 1)
        # Triton adds two pointers to scratch memory of its own, which these kernels do not use.
        add(*(arguments[n] for n in variant.parameters), 0, 0)
        return (ctypes.c_int64 * len(addresses))(*addresses), held

    def _encode(self, described: TensorMap, arguments: Sequence[int], result: int) -> None:
        api, size = self.api, described.element_bytes
        address, offset, rows, columns, stride = (arguments[n] for n in described.arguments)
        status = _map_encoder()(
            ctypes.c_void_p(result),
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}").value,
            2,
            ctypes.c_void_p(address + size * offset),
            (ctypes.c_uint64 * 2)(columns, rows),
            (ctypes.c_uint64 * 1)(size * stride),
            (ctypes.c_uint32 * 2)(*reversed(described.box)),
            (ctypes.c_uint32 * 2)(1, 1),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            described.swizzle,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
        )
        checked((api.CUresult(status),))

    def launch(self, call: Call) -> None:
        addresses, _held = self.parameters(call)
        variant = call.function.variant
        shape = call.tasks, 1, 1, variant.threads, 1, 1, variant.shared_bytes
        parameters = ctypes.addressof(addresses)
        checked(
            self.api.cuLaunchKernel(
                call.function.handle, *shape, self.current.stream, parameters, 0
            )
        )

    def stream(self, is_blocking: bool) -> Stream:
        """Work on a blocking stream follows the legacy default stream's, and the reverse."""
        handle = checked(self.api.cuStreamCreate(0 if is_blocking else _NON_BLOCKING))
        return self.frees(Stream(handle), self.api.cuStreamDestroy, handle)

    def owns(self, stream: Any) -> bool:
        return int(checked(self.api.cuStreamGetCtx(stream))) == int(self._context)

    def is_capturing(self, stream: Any) -> bool:
        return bool(checked(self.api.cuStreamIsCapturing(stream)))


class Event:
    """Its methods must be called inside `with gpu`."""

    def __init__(self, gpu: Gpu, is_timed: bool = False) -> None:
        self._api = gpu.api
        self.handle = checked(gpu.api.cuEventCreate(0 if is_timed else _UNTIMED))
        gpu.frees(self, gpu.api.cuEventDestroy, self.handle)

    def record(self, stream: Any) -> None:
        checked(self._api.cuEventRecord(self.handle, stream))

    def hold_back(self, stream: Any) -> None:
        """Have a stream's later work follow the work that was last recorded."""
        checked(self._api.cuStreamWaitEvent(stream, self.handle, 0))

    def synchronize(self) -> None:
        checked(self._api.cuEventSynchronize(self.handle))

    def seconds_since(self, start: Event) -> float:
        return checked(self._api.cuEventElapsedTime(start.handle, self.handle)) / 1e3


def can_run(capability: int, target: str) -> bool:
    """Code for sm_90 runs on it alone. Older code also holds PTX, for any later GPU."""
    built_for = cuda.capability(target)
    return capability == built_for or capability > built_for < 90
