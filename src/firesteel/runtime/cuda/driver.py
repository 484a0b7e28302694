"""The calls to NVIDIA's driver.

All work goes to the calling thread's own default stream, in the primary context that other
libraries use too. That stream waits for the legacy default stream, and not for other threads'.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel.errors import DeviceError, Error, OutOfMemoryError, TargetError
from firesteel.format import cuda
from firesteel.format.cuda import TensorMap, Variant

LEGACY_STREAM, _THREAD_STREAM = 1, 2
_DEFAULT_SHARED_BYTES = 48 << 10


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError("a GPU needs cuda-bindings: pip install 'firesteel[cuda]'") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise DeviceError("there is no NVIDIA driver on this machine") from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError("the NVIDIA driver finds no GPU that this process may use")
    _checked((status,))
    return driver


def _checked(answer: Sequence[Any]) -> Any:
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
    return _checked(api().cuDeviceGetCount())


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


class Gpu:
    """A method that does work must be called inside `with gpu`."""

    def __init__(self, index: int) -> None:
        self.api = api()
        self._device = _checked(self.api.cuDeviceGet(index))
        self.name = _checked(self.api.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self._stream = self.api.CUstream(_THREAD_STREAM)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _checked(self.api.cuDeviceGetAttribute(attribute, self._device))

    @functools.cached_property
    def _context(self) -> Any:
        return _checked(self.api.cuDevicePrimaryCtxRetain(self._device))

    def __enter__(self) -> Gpu:
        _checked(self.api.cuCtxPushCurrent(self._context))
        return self

    def __exit__(self, *_: object) -> None:
        self.api.cuCtxPopCurrent()

    def _frees(self, owner: Any, destroy: Callable[[Any], Any], handle: Any) -> Any:
        def free() -> None:
            # Nothing can be done about a failure here, as in a forked child.
            if not self.api.cuCtxPushCurrent(self._context)[0]:
                destroy(handle)
                self.api.cuCtxPopCurrent()

        weakref.finalize(owner, free).atexit = False
        return owner

    def memory(self) -> tuple[int, int]:
        """The free bytes, and the total."""
        return _checked(self.api.cuMemGetInfo())

    def allocate(self, size: int) -> Memory:
        """To free it waits for all work on the GPU, so another library may use it to the last."""
        status, address = self.api.cuMemAlloc(min(max(size, 1), 2**62))
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"could not get {size} bytes on the GPU: {self.memory()[0]} are free"
            )
        return self._frees(
            Memory(int(_checked((status, address))), size), self.api.cuMemFree, address
        )

    def pinned(self, size: int) -> Memory:
        """Host memory that the GPU can reach, at the same address."""
        address = _checked(
            self.api.cuMemHostAlloc(max(size, 1), self.api.CU_MEMHOSTALLOC_DEVICEMAP)
        )
        return self._frees(Memory(int(address), size), self.api.cuMemFreeHost, address)

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            _checked(self.api.cuMemcpyAsync(destination, source, size, self._stream))

    def clear(self, address: int, size: int) -> None:
        _checked(self.api.cuMemsetD8Async(address, 0, size, self._stream))

    def wait(self) -> None:
        _checked(self.api.cuStreamSynchronize(self._stream))

    def load(self, variant: Variant, built_for: int) -> Function:
        api = self.api
        code = variant.cubin if built_for // 10 == self.capability // 10 else variant.ptx
        module = _checked(api.cuModuleLoadData(code))
        handle = _checked(api.cuModuleGetFunction(module, variant.name.encode()))
        if variant.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(api.cuFuncSetAttribute(handle, limit, variant.shared_bytes))
        return self._frees(Function(variant, handle), api.cuModuleUnload, module)

    def _parameters(self, call: Call) -> tuple[Any, list[Any]]:
        """The address of each parameter, and what holds them. A 32-bit one is a word's low half."""
        variant, arguments = call.function.variant, call.arguments
        held: list[Any] = []
        addresses: list[int] = []

        def add(*values: int) -> None:
            held.append(words := (ctypes.c_int64 * len(values))(*values))
            first = ctypes.addressof(words)
            addresses.extend(range(first, first + 8 * len(values), 8))

        for described in variant.maps:
            held.append(encoded := self._encode(described, arguments))
            addresses.append(encoded.getPtr())
            add(*(arguments[n] for n in described.arguments[2:]), 1)
        # Triton adds two pointers to scratch memory of its own, which these kernels do not use.
        add(*(arguments[n] for n in variant.parameters), 0, 0)
        return (ctypes.c_int64 * len(addresses))(*addresses), held

    def _encode(self, described: TensorMap, arguments: Sequence[int]) -> Any:
        api = self.api
        address, offset, rows, columns, stride = (arguments[n] for n in described.arguments)
        return _checked(
            api.cuTensorMapEncodeTiled(
                api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                address + 2 * offset,
                [api.cuuint64_t(columns), api.cuuint64_t(rows)],
                [api.cuuint64_t(2 * stride)],
                [api.cuuint32_t(n) for n in reversed(described.box)],
                [api.cuuint32_t(1), api.cuuint32_t(1)],
                api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                api.CUtensorMapSwizzle(described.swizzle),
                api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )

    def launch(self, call: Call) -> None:
        addresses, _held = self._parameters(call)
        variant = call.function.variant
        shape = call.tasks, 1, 1, variant.threads, 1, 1, variant.shared_bytes
        parameters = ctypes.addressof(addresses)
        _checked(self.api.cuLaunchKernel(call.function.handle, *shape, self._stream, parameters, 0))

    def graph(self, calls: Sequence[Call], marks: Sequence[int] = ()) -> Graph:
        return Graph(self, calls, marks)


class Graph:
    """Launches that the driver replays as one. Before each of the calls that `marks` numbers, and
    at the end if it has their count, the GPU notes the time."""

    def __init__(self, gpu: Gpu, calls: Sequence[Call], marks: Sequence[int]) -> None:
        self._gpu, self._api = gpu, (api := gpu.api)
        graph = _checked(api.cuGraphCreate(0))
        gpu._frees(self, api.cuGraphDestroy, graph)
        self._functions = [call.function for call in calls]
        self._nodes: list[Any] = []
        self._events: list[Any] = []
        early = api.CUgraphEdgeData()
        early.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        early.type = api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
        last: list[Any] = []
        marked = set(marks)
        for n, call in enumerate([*calls, None]):
            if n in marked:
                self._events.append(event := _checked(api.cuEventCreate(0)))
                gpu._frees(self, api.cuEventDestroy, event)
                last = [_checked(api.cuGraphAddEventRecordNode(graph, last, len(last), event))]
            if call is not None:
                is_early = n > 0 and n not in marked and call.function.variant.starts_early
                settings, _held = self._settings(call)
                after = [] if is_early else last
                node = _checked(api.cuGraphAddKernelNode(graph, after, len(after), settings))
                if is_early:
                    _checked(api.cuGraphAddDependencies(graph, last, [node], [early], 1))
                self._nodes.append(node)
                last = [node]
        self._ready = _checked(api.cuGraphInstantiate(graph, 0))
        gpu._frees(self, api.cuGraphExecDestroy, self._ready)

    def _settings(self, call: Call) -> tuple[Any, Any]:
        addresses, held = self._gpu._parameters(call)
        settings, variant = self._api.CUDA_KERNEL_NODE_PARAMS(), call.function.variant
        settings.func, settings.sharedMemBytes = call.function.handle, variant.shared_bytes
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = call.tasks, 1, 1
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = variant.threads, 1, 1
        settings.kernelParams = ctypes.addressof(addresses)
        return settings, (addresses, held)

    def change(self, n: int, call: Call) -> None:
        """Give one launch other arguments."""
        settings, _held = self._settings(call)
        _checked(self._api.cuGraphExecKernelNodeSetParams(self._ready, self._nodes[n], settings))

    def launch(self) -> None:
        _checked(self._api.cuGraphLaunch(self._ready, self._gpu._stream))

    def times(self) -> list[float]:
        """After a wait: the seconds from the first mark to each."""
        elapsed = functools.partial(self._api.cuEventElapsedTime, self._events[0])
        return [_checked(elapsed(event)) / 1e3 for event in self._events]


def can_run(capability: int, target: str) -> bool:
    """Code for sm_90 runs on it alone. Older code also holds PTX, for any later GPU."""
    built_for = cuda.capability(target)
    return capability == built_for or capability > built_for < 90
