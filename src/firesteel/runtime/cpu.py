"""The CPU as a device: its cores, and the one pool of workers that all engines share."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from firesteel.format import abi
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.manifest import Program
from firesteel.runtime import native


def usable_cores() -> int:
    """How many threads can really run at once, under this process's affinity and CPU quota."""
    cores = len(os.sched_getaffinity(0))
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((root / file).is_file() for file in files):
            quota, period = " ".join((root / file).read_text() for file in files).split()
            if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return min(cores, abi.MAX_THREADS)


class Pool:
    """An engine file's runtime object, linked, with its workers. It is never unloaded."""

    def __init__(self, code: np.ndarray) -> None:
        self.functions = [name for name in abi.TABLE if name != "call_host"]
        names = [abi.PREFIX + name for name in (*self.functions, "start_workers")]
        self.library = native.Library([code], names)
        self._start_workers = self.library.function(abi.PREFIX + "start_workers", 2)
        memory = mmap.mmap(-1, abi.POOL_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._memory = np.frombuffer(memory, np.uint8)
        native.leak(self)
        self.address, self.workers = native.address_of(self._memory), 0

    def grow(self, workers: int) -> None:
        with _lock:
            self._start_workers(self.address, workers)
            self.workers = max(self.workers, workers)

    def forget_workers(self) -> None:
        self._memory[:] = self.workers = 0


_pools: dict[bytes, Pool] = {}
_lock = threading.RLock()


def _after_fork() -> None:
    """A child has only the thread that forked. Its next run starts workers of its own."""
    global _lock
    _lock = threading.RLock()
    for pool in _pools.values():
        pool.forget_workers()


os.register_at_fork(after_in_child=_after_fork)


class CpuProgram:
    """A program, linked and ready to run on the CPU."""

    def __init__(self, image: Image, program: Program, threads: int) -> None:
        (runtime,) = image.parts(f"{program.target}/runtime")
        with _lock:
            if (key := runtime.tobytes()) not in _pools:
                _pools[key] = Pool(runtime)
        self.pool, self.threads = _pools[key], threads
        names = [abi.PREFIX + "run", abi.PREFIX + "infer", *program.kernels]
        self.library = native.Library(image.parts(f"{program.target}/code"), names)
        self.kernels = native.words([self.library.address(name) for name in program.kernels])
        self.weights = image.section(f"{program.target}/weights")
        self._run = self.library.function(abi.PREFIX + "run", 1)

    def prepare(self, state: Any, table: dict[str, int]) -> None:
        """Fill in what the device decides of a new run's state and function table."""
        table.update({n: self.pool.library.address(abi.PREFIX + n) for n in self.pool.functions})
        state[Run.DEVICE], state[Run.THREADS] = self.pool.address, self.threads
        state[Run.KERNELS] = ctypes.addressof(self.kernels)
        state[Run.WEIGHTS] = native.address_of(self.weights)
        state[Run.DEVICE_FAILURE] = ctypes.addressof(state) + 8 * Run.FAILURE

    def run(self, state_address: int) -> int:
        if self.pool.workers < self.threads - 1:
            self.pool.grow(self.threads - 1)
        return self._run(state_address)
