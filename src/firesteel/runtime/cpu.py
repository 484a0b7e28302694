"""A set of cores as a device, with the one pool of workers that its engines share."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from firesteel.errors import DeviceError
from firesteel.format import abi, memory
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.manifest import Program
from firesteel.runtime import cores as system
from firesteel.runtime import limits, native
from firesteel.runtime.context import Context, Module
from firesteel.runtime.device import Device, Usage
from firesteel.runtime.host import Operators

_FUNCTIONS = [name for name in abi.TABLE if name != "call_host"]
_MAPPED_FROM = 1 << 20


class CpuDevice(Device):
    """Plain "cpu" is every core that the process may use, and moves no thread. A device that lists
    its cores keeps its workers on them, and its callers too for as long as they run or bind it."""

    kind = "cpu"

    def __init__(self, name: str = "cpu", *, cores: Sequence[int] | None = None) -> None:
        if cores is not None:
            name += ":" + ",".join(map(str, cores if isinstance(cores, Iterable) else [cores]))
        self.listed = None if name == "cpu" else system.parse(name.removeprefix("cpu:"))
        self.name = f"cpu:{system.text(self.listed)}" if self.listed else name
        # A thread that starts under a bound device inherits its cores, but may choose others.
        allowed = system.available() | _AT_START
        if self.listed and not self.listed <= allowed:
            raise DeviceError(
                f"there is no device {self.name!r}: this process has cores {system.text(allowed)}"
            )

    @property
    def cores(self) -> tuple[int, ...]:
        return tuple(sorted(self.listed or system.available()))

    @classmethod
    def present(cls) -> list[Device]:
        return [cls()]

    @property
    def description(self) -> str:
        model = system.field("cpuinfo", "model name") or platform.machine()
        return f"{model}, cores {system.text(self.cores)}"

    def usage(self) -> Usage:
        total, free = (system.field("meminfo", name) for name in ("MemTotal", "MemAvailable"))
        sizes = (1024 * int(size.removesuffix("kB")) for size in (total, free))
        return Usage(next(sizes), next(sizes), system.load(self.cores))

    def attend(self) -> None:
        system.confine(self.listed)

    def link(self, image: Image, program: Program, threads: int | None) -> Module:
        return _CpuModule(image, program, self, threads or self.usable_threads())

    def usable_threads(self) -> int:
        return int(min(len(self.cores), system.quota(), abi.MAX_THREADS))

    def pool(self, image: Image, program: Program) -> _Pool:
        (runtime,) = image.parts(f"{program.target}/runtime")
        with _lock:
            if (key := (runtime.tobytes(), self)) not in _pools:
                _pools[key] = _Pool(runtime, self)
        return _pools[key]

    def allocate(self, size: int) -> tuple[int, object]:
        if size >= _MAPPED_FROM:
            (block,) = memory.blank([size])
        else:
            block = np.zeros(size + memory.ALIGNMENT, np.uint8)
        return memory.round_up(native.address_of(block), memory.ALIGNMENT), block

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)


_AT_START = system.available()


class _Pool:
    """An engine file's runtime object, linked, with its workers. It is never unloaded."""

    def __init__(self, code: np.ndarray, device: CpuDevice) -> None:
        names = [abi.PREFIX + name for name in (*_FUNCTIONS, "start_workers")]
        self.library, self.device = native.Library([code], names), device
        self.functions = {name: self.library.address(abi.PREFIX + name) for name in _FUNCTIONS}
        self._start_workers = self.library.function(abi.PREFIX + "start_workers", 2)
        (self._memory,) = memory.blank([abi.POOL_BYTES])
        native.leak(self)
        self.address, self.workers = native.address_of(self._memory), 0

    def grow(self, workers: int) -> None:
        with _lock, system.visiting(self.device.cores):  # A new thread inherits its maker's cores.
            self._start_workers(self.address, workers)
            self.workers = max(self.workers, workers)

    def forget_workers(self) -> None:
        self._memory[:] = self.workers = 0


_pools: dict[tuple[bytes, Device], _Pool] = {}
_lock = threading.RLock()


def _after_fork() -> None:
    """A child has only the thread that forked. Its next run starts workers of its own."""
    global _lock
    _lock = threading.RLock()
    for pool in _pools.values():
        pool.forget_workers()


os.register_at_fork(after_in_child=_after_fork)


class _CpuModule(Module):
    def __init__(self, image: Image, program: Program, device: CpuDevice, threads: int) -> None:
        self.pool = device.pool(image, program)
        names = [*(abi.PREFIX + name for name in ("run", "infer", "limit")), *program.kernels]
        library = native.Library(image.parts(f"{program.target}/code"), names)
        kernels = [library.address(name) for name in program.kernels]
        weights = [native.address_of(part) for part in image.parts(f"{program.target}/weights")]
        super().__init__(image, program, device, threads, library, kernels, weights)

    def new_context(self, operators: Operators) -> Context:
        return _CpuContext(self, operators)

    def limits(self) -> limits.Limits:
        multiply_add = self.library.function(abi.PREFIX + "limit", 1)
        return limits.measure(multiply_add, self.pool.device.cores, self.threads)


class _CpuContext(Context):
    def __init__(self, module: _CpuModule, operators: Operators) -> None:
        super().__init__(module, module.pool.functions, operators)
        self.pool, self.workers = module.pool, module.threads - 1
        self.cores = module.pool.device.listed
        self.state[Run.DEVICE] = module.pool.address
        self.state[Run.DEVICE_FAILURE] = self.address + 8 * Run.FAILURE

    def execute(self, inputs: Sequence[Any], results: Sequence[Any]) -> int:
        tensors, address_of = self.tensors, native.address_of
        for start, array in zip(self.input_starts, inputs):  # noqa: B905 (a keyword doubles its cost)
            tensors[start] = address_of(array)
        for start, array in zip(self.output_starts, results):  # noqa: B905
            if array is not None:
                tensors[start] = address_of(array)
        if self.pool.workers < self.workers:
            self.pool.grow(self.workers)
        if self.cores is None or os.sched_getaffinity(0) <= self.cores:
            return self.entry(self.address)
        with system.visiting(self.cores):
            return self.entry(self.address)
