"""NVIDIA's driver, as its documentation describes it, over Triton's interpreter.

Each public method is a symbol of libcuda, and takes that function's arguments as words. What the
documentation forbids, or leaves to chance, fails an assertion.
"""

import ctypes
import itertools
import threading
from collections import defaultdict
from ctypes import c_char_p, c_float, c_int32, c_int64, c_uint8, c_uint32
from types import SimpleNamespace

import numpy as np

from tests.cuda.interpreter import Kernel
from tests.cuda.timeline import Allocation, Timeline, on_host

MEMORY_BYTES = 1 << 30
OUT_OF_MEMORY, NO_DEVICE, INVALID_DEVICE, NO_BINARY, NOT_READY = 2, 100, 101, 209, 600
_LEGACY, _PER_THREAD = (0, 1), 2
_PROCESSORS, _MAJOR, _MINOR = 16, 75, 76
_MEMORY_TYPE, _DEVICE_ORDINAL, _RANGE_START, _RANGE_BYTES = 2, 9, 11, 12


class Int(int):
    """As an annotation: the argument has 32 bits."""


class _NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_int64),
        ("shape", c_uint32 * 7),
        ("parameters", c_int64),
        ("extra", c_int64),
    )


def _put(address, value, kind=c_int64):
    kind.from_address(address).value = value


def _array(address, count, kind=c_int64):
    return list((kind * count).from_address(address)) if count else []


class Driver:
    def __init__(self):
        self.capabilities, self.version, self.timeline = (), 13000, Timeline()
        self._things, self._numbers = {}, itertools.count(4096, 16)
        self._contexts, self._defaults = defaultdict(list), {}

    @property
    def _device(self):
        stack = self._contexts[threading.get_ident()]
        assert stack, "no context is current"
        return stack[-1]

    def _make(self, result, kind, **fields):
        _put(result, handle := next(self._numbers))
        self._things[handle] = SimpleNamespace(kind=kind, device=self._device, **fields)

    def _get(self, handle, kind, is_local=True):
        thing = self._things[handle]
        assert thing.kind == kind, f"a {thing.kind} is used as a {kind}"
        assert not is_local or thing.device == self._device, f"the {kind} is another GPU's"
        return thing

    def _destroy(self, handle, kind):
        self._get(handle, kind)
        del self._things[handle]

    def _stream(self, handle):
        if handle > _PER_THREAD:
            return self._get(handle, "stream")
        key = self._device, None if handle in _LEGACY else threading.get_ident()
        fresh = SimpleNamespace(kind="stream", device=self._device, is_blocking=True, last=None)
        return self._defaults.setdefault(key, fresh)

    def _before(self, handle):
        """What new work on a stream follows. The legacy stream orders itself with blocking ones."""
        stream, legacy = self._stream(handle), self._stream(0)
        assert not getattr(stream, "is_capturing", False), "this is illegal during a capture"
        if stream is not legacy:
            return [stream.last, *[legacy.last] * stream.is_blocking]
        streams = [
            x for x in (*self._defaults.values(), *self._things.values()) if x.kind == "stream"
        ]
        return [x.last for x in streams if x.is_blocking and x.device == self._device]

    def _queue(self, handle, name, action=lambda _: None, also=()):
        work = self.timeline.add(name, self._device, action, [*self._before(handle), *also])
        self._stream(handle).last = work
        return work

    def _outside_captures(self):
        assert not any(getattr(x, "is_capturing", False) for x in self._things.values())

    # Devices and contexts.

    def cuInit(self, flags: Int):
        return 0 if self.capabilities else NO_DEVICE

    def cuDriverGetVersion(self, result):
        _put(result, self.version, c_int32)

    def cuGetErrorName(self, status: Int, result):
        c_char_p.from_address(result).value = b"CUDA_ERROR_UNKNOWN"

    def cuDeviceGetCount(self, result):
        _put(result, len(self.capabilities), c_int32)

    def cuDeviceGet(self, result, index: Int):
        _put(result, index, c_int32)
        return 0 if index < len(self.capabilities) else INVALID_DEVICE

    def cuDeviceGetName(self, result, room: Int, device: Int):
        ctypes.memmove(result, name := b"Triton's interpreter\0", min(len(name), room))

    def cuDeviceGetAttribute(self, result, attribute: Int, device: Int):
        major, minor = divmod(self.capabilities[device], 10)
        _put(result, {_PROCESSORS: 1, _MAJOR: major, _MINOR: minor}[attribute], c_int32)

    def cuDevicePrimaryCtxRetain(self, result, device: Int):
        _put(result, 16 + device)

    def cuCtxPushCurrent_v2(self, context):
        self._contexts[threading.get_ident()].append(context - 16)

    def cuCtxPopCurrent_v2(self, result):
        device = self._contexts[threading.get_ident()].pop()
        if result:
            _put(result, 16 + device)

    # Memory.

    def live(self, device):
        """What has not been freed. None stands for the host."""
        found = self.timeline.allocations.values()
        return [x for x in found if x.device == device and not x.freed_at]

    def cuMemGetInfo_v2(self, free, total):
        _put(free, MEMORY_BYTES - sum(x.size for x in self.live(self._device)))
        _put(total, MEMORY_BYTES)

    def _allocate(self, result, size, device):
        self._outside_captures()
        assert size != 0
        if not 0 < size <= MEMORY_BYTES - sum(x.size for x in self.live(device)):
            return OUT_OF_MEMORY
        made = Allocation(size, device)
        self.timeline.allocations[made.address] = made
        return _put(result, made.address)

    def _free(self, address, device):
        """The real call waits for the GPU. Here that would hide missing waits."""
        freed = self.timeline.allocations[address]
        assert freed.device == device and not freed.freed_at
        freed.freed_at = next(self.timeline.clock)
        self.timeline.finish()

    def cuMemAlloc_v2(self, result, size):
        return self._allocate(result, size, self._device)

    def cuMemHostAlloc(self, result, size, flags: Int):
        assert self._device is not None and flags & 2
        return self._allocate(result, size, None)

    def cuMemFree_v2(self, address):
        self._free(address, self._device)

    def cuMemFreeHost(self, address):
        self._free(address, None)

    def cuPointerGetAttributes(self, count: Int, attributes, results, address):
        owner = self.timeline.owner(address)
        kind = 0 if owner is None else 1 if owner.device is None else 2
        values = {_MEMORY_TYPE: kind, _DEVICE_ORDINAL: owner.device if kind == 2 else -2}
        for attribute, result in zip(
            _array(attributes, count, c_int32), _array(results, count), strict=True
        ):
            if attribute in values:
                _put(result, values[attribute], c_int32)
            elif owner:
                _put(result, {_RANGE_START: owner.address, _RANGE_BYTES: owner.size}[attribute])

    def cuMemcpyAsync(self, destination, source, size, stream):
        to_host, from_host = (on_host(x) == x for x in (destination, source))
        given = ctypes.string_at(source, size) if from_host else None

        def copy(work):
            for kind, address in (("read", source), ("write", destination)):
                if on_host(address) != address or self.timeline.owner(address):
                    work.touch(kind, np.uint64([address]), size, is_copy=True)
            assert given in (None, ctypes.string_at(on_host(source), size)), (
                "the host changed memory that a copy had yet to read"
            )
            ctypes.memmove(on_host(destination), on_host(source), size)

        self._queue(stream, "upload" if from_host else "download" if to_host else "copy", copy)

    def cuMemsetD8Async(self, address, value, size, stream):
        def fill(work):
            work.touch("write", np.uint64([address]), size)
            ctypes.memset(on_host(address), value & 0xFF, size)

        self._queue(stream, "fill", fill)

    # Streams and events.

    def cuStreamCreate(self, result, flags: Int):
        self._make(result, "stream", is_blocking=not flags & 1, last=None)

    def cuStreamDestroy_v2(self, stream):
        self._destroy(stream, "stream")

    def cuStreamGetCtx(self, stream, result):
        is_own = stream > _PER_THREAD
        _put(result, 16 + (self._get(stream, "stream", False).device if is_own else self._device))

    def cuStreamSynchronize(self, stream):
        """The documentation does not promise that this waits for the legacy stream as well."""
        self._before(stream)
        self.timeline.finish(self._stream(stream).last)

    def cuStreamWaitEvent(self, stream, event, flags: Int):
        mark = self._get(event, "event", is_local=False).mark
        assert mark is not None, "a wait for an event that was never recorded does nothing"
        self._queue(stream, "wait", also=[mark])

    def cuStreamBeginCapture_v2(self, stream, mode: Int):
        self._get(stream, "stream").is_capturing = True

    def cuStreamEndCapture(self, stream, result):
        self._get(stream, "stream").is_capturing = False
        self.cuGraphCreate(result, 0)

    def cuStreamIsCapturing(self, stream, result):
        _put(result, getattr(self._stream(stream), "is_capturing", False), c_int32)

    def cuEventCreate(self, result, flags: Int):
        self._make(result, "event", is_timed=not flags & 2, mark=None)

    def cuEventDestroy_v2(self, event):
        self._destroy(event, "event")

    def cuEventRecord(self, event, stream):
        self._get(event, "event").mark = self._queue(stream, "event")

    def cuEventSynchronize(self, event):
        self.timeline.finish(self._get(event, "event").mark)

    def cuEventQuery(self, event):
        """The work is over by the second time of asking."""
        was_over = self._get(event, "event").mark.ended_at
        self.cuEventSynchronize(event)
        return 0 if was_over else NOT_READY

    def cuEventElapsedTime_v2(self, result, *events):
        start, end = (self._get(x, "event") for x in events[:2])
        assert start.is_timed and end.is_timed and start.mark.time and end.mark.time
        _put(result, 1e3 * (end.mark.time - start.mark.time), c_float)

    # Kernels.

    def cuModuleLoadData(self, result, code):
        self._outside_captures()
        kernel, have = Kernel(ctypes.string_at(code)), self.capabilities[self._device]
        if have < kernel.capability or have > kernel.capability == 90:
            return NO_BINARY
        return self._make(result, "module", kernel=kernel)

    def cuModuleUnload(self, module):
        self._destroy(module, "module")

    def cuModuleGetFunction(self, result, module, name):
        assert self._get(module, "module").kernel.name == ctypes.string_at(name).decode()
        self._make(result, "function", module=module, most_shared=48 << 10)

    def cuFuncSetAttribute(self, function, attribute: Int, value: Int):
        assert attribute == 8
        self._get(function, "function").most_shared = value

    def cuTensorMapEncodeTiled(
        self,
        result,
        kind: Int,
        rank: Int,
        address,
        sizes,
        strides,
        box,
        steps,
        interleave: Int,
        swizzle: Int,
        promotion: Int,
        fill: Int,
    ):
        size, (stride,) = {0: 1, 1: 2, 2: 4}[kind], _array(strides, 1)
        (columns, rows), (width, height) = _array(sizes, 2), _array(box, 2, c_uint32)
        assert (rank, interleave, swizzle, promotion, fill) == (2, 0, 0, 2, 0)
        assert _array(steps, 2, c_uint32) == [1, 1]
        assert result % 128 == address % 16 == stride % 16 == width * size % 16 == 0
        assert min(rows, columns) > 0 and stride >= columns * size and max(width, height) <= 256
        (c_int64 * 5).from_address(result)[:] = address, size, rows, columns, stride // size

    def _launch(self, handle, shape, parameters):
        """A name and an action. The parameters are read now."""
        function = self._get(handle, "function")
        kernel = self._get(function.module, "module").kernel
        assert list(shape[1:]) == [1, 1, kernel.threads, 1, 1, kernel.shared_bytes]
        assert 0 < shape[0] < 2**31 and kernel.shared_bytes <= function.most_shared
        values, tasks = kernel.read(parameters), shape[0]
        return kernel.name, lambda work: kernel.run(values, tasks, work)

    def cuLaunchKernel(self, function, *rest):
        *shape, stream, parameters, extra = rest[:10]
        assert not extra
        self._queue(stream, *self._launch(function, [n & 0xFFFFFFFF for n in shape], parameters))

    # Graphs.

    def cuGraphCreate(self, result, flags: Int):
        self._make(result, "graph", nodes={})

    def cuGraphDestroy(self, graph):
        self._destroy(graph, "graph")

    def _node(self, result, graph, after, count, **fields):
        nodes, after = self._get(graph, "graph").nodes, _array(after, count)
        assert len(set(after) & nodes.keys()) == count, "an edge is repeated, or leaves the graph"
        _put(result, handle := next(self._numbers))
        nodes[handle] = SimpleNamespace(after=after, early=[], **fields)

    def _node_launch(self, settings):
        given = _NodeParameters.from_address(settings)
        assert not given.extra
        return self._launch(given.function, given.shape, given.parameters)

    def cuGraphAddKernelNode_v2(self, result, graph, after, count, settings):
        self._node(result, graph, after, count, launch=self._node_launch(settings), event=None)

    def cuGraphAddEventRecordNode(self, result, graph, after, count, event):
        nothing = "event", lambda _: None
        self._node(result, graph, after, count, launch=nothing, event=self._get(event, "event"))

    def cuGraphAddDependencies_v2(self, graph, sources, targets, edges, count):
        nodes = self._get(graph, "graph").nodes
        assert count == 1 and _array(edges, 8, c_uint8) == [1, 0, 1, 0, 0, 0, 0, 0]
        (source,), (target,) = _array(sources, 1), _array(targets, 1)
        assert nodes[source].event is nodes[target].event is None and source < target
        assert source not in nodes[target].after and self.capabilities[self._device] >= 90
        nodes[target].early.append(source)

    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        nodes = self._get(graph, "graph").nodes
        copies = {handle: SimpleNamespace(**vars(node)) for handle, node in nodes.items()}
        self._make(result, "executable", nodes=copies, graph=graph, last=None)

    def cuGraphExecDestroy(self, executable):
        self._destroy(executable, "executable")

    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, settings):
        ready = self._get(executable, "executable")
        assert node in self._get(ready.graph, "graph").nodes
        ready.nodes[node].launch = self._node_launch(settings)

    def cuGraphLaunch(self, executable, stream):
        ready, made = self._get(executable, "executable"), {}
        start = self._queue(stream, "graph", also=[ready.last])
        for handle, node in ready.nodes.items():
            name, action = node.launch
            after, early = ([made[n] for n in side] for side in (node.after, node.early))
            made[handle] = self.timeline.add(name, self._device, action, [start, *after], early)
            if node.event:
                node.event.mark = made[handle]
        ready.last = self._queue(stream, "graph", also=made.values())
