"""A program on a GPU, and the side of its function table that needs the driver."""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from firesteel import dtypes, errors
from firesteel.format import abi, cuda
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.cuda import ALIGNMENT, QUEUE_WORDS, VECTOR_BYTES, Queue, Request
from firesteel.format.manifest import Program
from firesteel.format.memory import round_up
from firesteel.runtime import native
from firesteel.runtime.context import Context, Module
from firesteel.runtime.cpu import CpuDevice
from firesteel.runtime.cuda.cpu_kernels import CpuCode, CpuLauncher
from firesteel.runtime.cuda.driver import Gpu, Memory
from firesteel.runtime.cuda.launches import Kernels, Launcher, token
from firesteel.runtime.cuda.staging import Staging
from firesteel.runtime.device import Device
from firesteel.runtime.host import Host, Operators

if TYPE_CHECKING:
    from firesteel.runtime.cuda.streams import Channel

_FUNCTIONS = {name: cuda.TABLE_PREFIX + name for name in abi.TABLE if name != "call_host"}
_FAILURE_WORDS = 1 + abi.MAX_DETAILS
# To look up an enum's member is slow.
_USED, _REQUEST = int(Queue.USED), int(Queue.REQUEST)
_LOG, _CANCEL, _WORKSPACE = int(Run.LOG), int(Run.CANCEL), int(Run.WORKSPACE)


class CudaModule(Module):
    def __init__(
        self, image: Image, program: Program, device: Device, gpu: Gpu, threads: int | None
    ) -> None:
        own = f"{program.target}/"
        described = cuda.from_parts(image.parts(own + "kernels"))
        on_cpu = {n: program.kernels[n] for n, kernel in enumerate(described) if kernel.on_cpu}
        names = [abi.PREFIX + "run", abi.PREFIX + "infer", *_FUNCTIONS.values(), *on_cpu.values()]
        library = native.Library(image.parts(own + "code"), names)
        self.code = Kernels(gpu, described, cuda.capability(program.target))
        self.order = cuda.Order.of(*image.parts(own + "order"))
        parts = image.parts(own + "weights")
        sizes = [round_up(len(part), ALIGNMENT) for part in parts]
        with gpu:
            self._weights = gpu.allocate(sum(sizes))
            addresses, at = [], self._weights.address
            for part, size in zip(parts, sizes, strict=True):
                gpu.copy(at, native.address_of(part), len(part))
                addresses.append(at)
                at += size
            gpu.wait()
        self.cpu_code, self.copying_threads = None, threads or CpuDevice().usable_threads()
        if on_cpu:
            entries = {n: library.address(name) for n, name in on_cpu.items()}
            originals = {
                at: native.address_of(x) for at, x in zip(addresses, parts, strict=True) if x.size
            }
            self.cpu_code = CpuCode(image, program, threads, entries, originals)
        threads = self.cpu_code.threads if self.cpu_code else 1
        super().__init__(image, program, device, threads, library, self.code.handles, addresses)

    def new_context(self, operators: Operators) -> Context:
        with self.code.gpu:
            return CudaContext(self, operators)


class CudaContext(Context):
    def __init__(self, module: CudaModule, operators: Operators) -> None:
        functions = {name: module.library.address(symbol) for name, symbol in _FUNCTIONS.items()}
        super().__init__(module, functions, operators)
        self.gpu = module.code.gpu
        self.server = _Server(module, self.state, self.blocks, self.host)
        self._serve = native.Callback(self.server.serve, errors.DeviceError.code)
        self.server.queue[Queue.SERVE] = self._serve.address
        self._starts = self.input_starts + self.output_starts
        self._may_repeat = module.order.is_direct and not module.program.uses_seed
        self._last_case: object = None  # All that the queues in `server.sent` depend on.
        if module.cpu_code:
            weakref.finalize(self, module.cpu_code.free_scratch, self.blocks).atexit = False

    def execute(self, inputs: Sequence[Any], results: Sequence[Any]) -> int:
        server, state = self.server, self.state
        if state[_WORKSPACE] % VECTOR_BYTES:
            raise errors.InputError(
                f"a workspace on a GPU must start at a multiple of {VECTOR_BYTES}"
            )
        is_whole = False
        with self.gpu:
            try:
                server.launcher.addresses = server.staging.upload(inputs, results)
                status = self._send(server.launcher.addresses, len(inputs))
                is_whole = status == 0
            finally:
                if not is_whole:
                    server.abandon()
            if is_whole and not server.staging.channel:
                server.staging.deliver()
        raised = None if is_whole else self._serve.take_error()
        if raised is not None:
            state[Run.FAILURE] = state[Run.CANCEL] = 0
            raise self._callback.take_error() or raised  # Ctrl-C in a CPU kernel cancels the run.
        return status

    def _send(self, addresses: Sequence[int], inputs: int) -> int:
        """Run the plan, unless it would only queue what it did the last time."""
        server, in_place = self.server, []
        for output, given in self.program.updates:
            if addresses[inputs + output] == addresses[given]:
                in_place.append((output, given))
        case = self.shapes, in_place, self.state[_WORKSPACE], self.state[_LOG]
        if case == self._last_case:
            server.repeat()
            return 0
        self._last_case, server.sent = None, [] if self._may_repeat else None
        for n, start in enumerate(self._starts):
            # A Python operator reads the descriptors, and needs real addresses in them.
            self.tensors[start] = addresses[n] if server.calls_host else token(n)
        for output, given in in_place:  # The plan compares their addresses.
            self.tensors[self.output_starts[output]] = self.tensors[self._starts[given]]
        status = self.entry(self.address)
        if status == 0 and server.calls_host:
            server.staging.start_downloads()
            self.gpu.wait()
        if status == 0 and server.sent is not None:
            self._last_case = case
        return status

    def start(self, channel: Channel, inputs: Sequence[Any], results: list[Any]) -> None:
        """`run`, for a direct plan. It returns once that is queued, and `finish` waits for it."""
        self.server.staging.channel = channel
        try:
            self.run(inputs, results)
        finally:
            self.server.staging.channel = None

    def finish(self) -> None:
        try:
            with self.gpu:
                self.server.staging.await_downloads()
            self.server.check()
            self.server.staging.deliver()
        finally:
            self.server.staging.forget_results()


class _Server:
    """Carries out the table's requests. It does not refer to its context, so that dropping an
    engine frees its device memory at once."""

    def __init__(self, module: CudaModule, state: Any, blocks: Any, host: Host) -> None:
        self.gpu, self.state, self.blocks, self.host = module.code.gpu, state, blocks, host
        self.failures, self.calls_host = module.program.failures, bool(module.program.host_calls)
        self.launcher = Launcher(module.code, module.order)
        self.staging = Staging(self.gpu, module.copying_threads)
        # The queues of this run so far, or None once they would not do for another.
        self.sent: list[bytes] | None = None
        self._on_cpu = module.cpu_code and CpuLauncher(module.cpu_code, self.gpu, state)
        self.queue = (ctypes.c_int64 * QUEUE_WORDS)()
        self._entries = ctypes.addressof(self.queue) + 8 * Queue.ENTRIES
        self._blocks: dict[int, Memory] = {}
        # Kernels report straight into the host's memory, so a run that goes well copies nothing.
        self._pinned = self.gpu.pinned(8 * (_FAILURE_WORDS + 1))
        self._failure = (ctypes.c_int64 * _FAILURE_WORDS).from_address(self._pinned.address)
        self._failure[0] = 0
        state[Run.DEVICE], state[Run.DEVICE_FAILURE] = (
            ctypes.addressof(self.queue),
            self._pinned.address,
        )

    def serve(self) -> None:
        request, *operands = self.queue[_REQUEST:_USED]
        self._flush()
        if request == Request.ALLOCATE:
            self._allocate(*operands)
        elif request == Request.COPY:
            destination, source, size = operands
            landing = self._pinned.address + 8 * _FAILURE_WORDS if size <= 8 else destination
            self.gpu.copy(landing, self.launcher.resolve(source), size)
            self._wait()
            ctypes.memmove(destination, landing, size)
        elif request == Request.SYNCHRONIZE:
            self._synchronize()
        elif request == Request.LAUNCH_ON_CPU and self._on_cpu:
            site, number, arguments = operands
            kernel = self.launcher.kernels.kernels[number]
            self._on_cpu.launch(site, number, kernel, arguments, self.launcher.resolve, self._wait)

    def repeat(self) -> None:
        self._check_cancel()
        for queue in self.sent or ():
            self.launcher.send(queue)
        self._synchronize()

    def _synchronize(self) -> None:
        if not self.calls_host:  # Then this is the end of the run.
            self.staging.start_downloads()
        if not self.staging.channel:
            self._wait()

    def abandon(self) -> None:
        """Leave nothing behind of a run that failed. The caller may free its tensors next."""
        self.queue[_USED] = 0
        try:
            self.gpu.wait()
        finally:
            self.staging.forget_results()
            self._failure[0] = 0

    def _check_cancel(self) -> None:
        if self.state[_CANCEL]:
            raise errors.CancelledError("the run was cancelled")

    def _flush(self) -> None:
        self._check_cancel()
        if used := self.queue[_USED]:
            queue, self.queue[_USED] = ctypes.string_at(self._entries, 8 * used), 0
            if self.state[_LOG]:
                self.sent = None
                self._log(self.launcher.time(queue))
            else:
                self.launcher.send(queue)
                if self.sent is not None:
                    self.sent.append(queue)

    def _wait(self) -> None:
        self.gpu.wait()
        self.check()

    def check(self) -> None:
        """After a wait: raise the first failure of any kernel."""
        if number := self._failure[0]:
            self._failure[0] = 0
            raise self.failures[number - 1].exception(self._failure[1:])

    def _allocate(self, block: int, size: int, keep: int) -> None:
        self.sent = None  # They may point into the block.
        if not self.staging.channel:  # A direct plan has yet to use the block.
            self._wait()
        old = self._blocks.get(block) if keep else None
        if old is None:
            self.blocks[2 * block : 2 * block + 2] = 0, 0
            size = self._blocks.pop(block, Memory(0, 0)).successor(size)
        # A block that keeps its contents grows with every trip of a loop.
        new = self.gpu.allocate(max(size, 2 * old.size) if old else size)
        if old:
            self.gpu.copy(new.address, old.address, min(keep, old.size))
            self.gpu.wait()
        self._blocks[block] = new
        self.blocks[2 * block : 2 * block + 2] = new.address, new.size

    def _log(self, times: Sequence[tuple[int, float, float]]) -> None:
        origin = time.monotonic_ns() - int(1e9 * times[-1][2])
        shape = abi.LOG_ENTRIES, len(abi.LOG_FIELDS)
        log = native.array_at(self.state[_LOG], dtypes.INT64, shape)
        for site, *ends in times:
            if self.state[Run.LOGGED] == abi.LOG_ENTRIES and self.host.on_check_in:
                self.host.on_check_in()
            span = (origin + int(1e9 * seconds) for seconds in ends)
            log[self.state[Run.LOGGED]] = site, 0, threading.get_ident(), *span
            self.state[Run.LOGGED] += 1
