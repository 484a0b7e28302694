"""The kernels of a GPU's program that run on the CPU, on pinned copies of their buffers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from firesteel.errors import OutOfMemoryError
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.cuda import ALIGNMENT, Kernel
from firesteel.format.manifest import Program
from firesteel.format.memory import round_up
from firesteel.runtime import native
from firesteel.runtime.cpu import CpuDevice
from firesteel.runtime.cuda.driver import Gpu, Memory

_AFTER_BUFFERS = 3  # The words for the tasks, the scratch bytes and the cycles.


class CpuCode:
    """They share the pool of the CPU's engines."""

    def __init__(
        self,
        image: Image,
        program: Program,
        threads: int | None,
        entries: Mapping[int, int],
        weights: Mapping[int, int],
    ) -> None:
        """`entries` has each one's address, and `weights` the host's address for each device's."""
        device = CpuDevice()
        self.pool, self.threads = device.pool(image, program), threads or device.usable_threads()
        self.entries, self.weights = entries, weights
        self.launch = native.signature(7)(self.pool.functions["launch"])
        self.release = native.signature(1)(self.pool.functions["release"])

    def free_scratch(self, blocks: Any) -> None:
        """Of a run's blocks the pool owns only the last."""
        state = native.words([0] * Run.WORDS)
        state[Run.BLOCKS] = ctypes.addressof(blocks) + ctypes.sizeof(blocks) - 16
        state[Run.BLOCK_COUNT] = 1
        self.release(ctypes.addressof(state))


class CpuLauncher:
    def __init__(self, code: CpuCode, gpu: Gpu, state: Any) -> None:
        self.code, self.gpu, self.state = code, gpu, state
        self._pinned = Memory(0, 0)

    def launch(
        self,
        site: int,
        number: int,
        kernel: Kernel,
        arguments: int,
        resolve: Callable[[int], int],
        wait: Callable[[], None],
    ) -> None:
        """`wait` raises the failure of any kernel so far."""
        about = kernel.on_cpu
        assert about is not None
        own = len(about.slots)
        words = (ctypes.c_int64 * (own + 2 * kernel.buffers + _AFTER_BUFFERS)).from_address(
            arguments
        )
        addresses = list(map(resolve, words[own:-_AFTER_BUFFERS:2]))
        sizes = words[own + 1 : -_AFTER_BUFFERS : 2]
        wait()  # The pinned copies may still be on their way from the last such kernel.
        places = self._places(addresses, sizes)
        for n in range(about.written * about.fills, kernel.buffers):
            if addresses[n] not in self.code.weights:
                self.gpu.copy(places[n], addresses[n], sizes[n])
        wait()
        for n, slot in enumerate(about.slots):
            if slot >= 0:
                words[n] = places[slot]
        self._run(site, self.code.entries[number], arguments, *words[-_AFTER_BUFFERS:])
        for n in range(about.written):
            self.gpu.copy(addresses[n], places[n], sizes[n])

    def _places(self, addresses: Sequence[int], sizes: Sequence[int]) -> list[int]:
        """Where the CPU finds each buffer. It reads weights from the engine file."""
        weights, offsets, end = self.code.weights, [], 0
        for address, size in zip(addresses, sizes, strict=True):
            offsets.append(end)
            end += 0 if address in weights else round_up(size, ALIGNMENT)
        if end > self._pinned.size:
            end, self._pinned = self._pinned.successor(end), Memory(0, 0)
            self._pinned = self.gpu.pinned(end)
        pairs = zip(addresses, offsets, strict=True)
        return [weights.get(address, self._pinned.address + at) for address, at in pairs]

    def _run(self, *launch: int) -> None:
        state, pool = self.state, self.code.pool
        if pool.workers < self.code.threads - 1:
            pool.grow(self.code.threads - 1)
        queue, state[Run.DEVICE] = state[Run.DEVICE], pool.address
        try:
            status = self.code.launch(ctypes.addressof(state), *launch)
        finally:
            state[Run.DEVICE] = queue
        if status == OutOfMemoryError.code:  # The next request finds any other failure.
            raise OutOfMemoryError("could not get scratch memory for a kernel on the CPU")
