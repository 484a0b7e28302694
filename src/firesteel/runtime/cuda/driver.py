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
from typing import Any, NamedTuple

from firesteel import extras
from firesteel.errors import DeviceError, Error, MissingExtraError, OutOfMemoryError, TargetError
from firesteel.format import cuda
from firesteel.format.cuda import OLDEST_DRIVER, Variant

LEGACY_STREAM, THREAD_STREAM = 1, 2
_DEFAULT_SHARED_BYTES = 48 << 10
_NON_BLOCKING, _UNTIMED = 1, 2
_MEMORY_TYPE, _RANGE_START, _RANGE_BYTES, _HOST_MEMORY = 2, 11, 12, 1
_INT, _WORD = ctypes.c_int, ctypes.c_void_p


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
    if status:
        raise error_for(status, driver)
    if (version := checked(driver.cuDriverGetVersion())) < OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}. "
            "Upgrade it to 580 or later"
        )
    return driver


@functools.cache
def plain(name: str, *parameters: Any) -> Any:
    """A call that never waits, made without cuda-bindings. It keeps the GIL, as to hand that to
    another thread and get it back takes many times as long as the call."""
    return ctypes.PYFUNCTYPE(ctypes.c_int, *parameters)((name, ctypes.CDLL("libcuda.so.1")))


def checked(answer: Sequence[Any]) -> Any:
    """What a call returned after its status."""
    if answer[0]:
        raise error_for(answer[0])
    return answer[1] if len(answer) == 2 else answer[1:]


def error_for(status: int, driver: Any = None) -> Error:
    name = (driver or api()).CUresult(status).name.removeprefix("CUDA_ERROR_")
    if name == "OUT_OF_MEMORY":
        return OutOfMemoryError("the GPU is out of memory")
    if name in ("NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION"):
        return TargetError(f"this driver cannot load the engine's kernels ({name}). Upgrade it")
    if name == "NOT_INITIALIZED":
        return DeviceError("a forked process cannot use its parent's GPU. Start it with 'spawn'")
    if name.startswith("STREAM_CAPTURE"):
        return DeviceError(f"a CUDA graph is being captured ({name}). Use the engine outside that")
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

    def successor(self, size: int) -> int:
        """The size to replace it with. With none to spare, sizes that creep up would allocate in
        every run, which waits for the whole GPU."""
        return size + size // 8 if self.size else size


@dataclass(eq=False)
class Function:
    variant: Variant
    handle: Any


class Call(NamedTuple):
    function: Function
    tasks: int
    arguments: Sequence[int]  # The launch's, and then the address for `SCRATCH`.


@dataclass(eq=False)
class Stream:
    handle: Any
    owner: object = None  # Another library's, which destroys it when dropped.


class _Current(threading.local):
    event: Event | None = None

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
        self._push, self._pop = (plain(f"cuCtx{x}Current_v2", _WORD) for x in ("Push", "Pop"))

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(self.api.cuDeviceGetAttribute(attribute, self._device))

    @functools.cached_property
    def _context(self) -> int:
        return int(checked(self.api.cuDevicePrimaryCtxRetain(self._device)))

    def __enter__(self) -> Gpu:
        if status := self._push(self._context):
            raise error_for(status)
        return self

    def __exit__(self, *_: object) -> None:
        self._pop(None)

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
            if not self._push(self._context):
                destroy(handle)
                self._pop(None)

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
        status, address = self.api.cuMemHostAlloc(max(size, 1), self.api.CU_MEMHOSTALLOC_DEVICEMAP)
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"could not get {size} bytes of pinned memory on the host")
        address = int(checked((status, address)))
        return self.frees(Memory(address, size), self.api.cuMemFreeHost, address)

    def is_pinned(self, address: int, size: int) -> bool:
        """Whether all of some host memory is pinned, by any library."""
        found = (ctypes.c_int64 * 3)()
        places = (_WORD * 3)(*range(ctypes.addressof(found), ctypes.addressof(found) + 24, 8))
        asked = (_INT * 3)(_MEMORY_TYPE, _RANGE_START, _RANGE_BYTES)
        ask = plain("cuPointerGetAttributes", _INT, _WORD, _WORD, _WORD)
        status = ask(3, asked, places, address)
        kind, start, length = found
        return not status and kind == _HOST_MEMORY and start <= address <= start + length - size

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

    def launch(self, call: Call, parameters: int) -> None:
        variant = call.function.variant
        shape = call.tasks, 1, 1, variant.threads, 1, 1, variant.shared_bytes
        checked(
            self.api.cuLaunchKernel(
                call.function.handle, *shape, self.current.stream, parameters, 0
            )
        )

    def order(self, first: Any, second: Any) -> None:
        """Have the later work of the second stream follow all that is on the first."""
        event = self.current.event = self.current.event or Event(self)
        event.record(first)
        event.hold_back(second)

    def stream(self, is_blocking: bool) -> Stream:
        """Work on a blocking stream follows the legacy default stream's, and the reverse."""
        handle = checked(self.api.cuStreamCreate(0 if is_blocking else _NON_BLOCKING))
        return self.frees(Stream(handle), self.api.cuStreamDestroy, handle)

    def owns(self, stream: Any) -> bool:
        return int(checked(self.api.cuStreamGetCtx(stream))) == self._context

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
