"""What a build asks of this machine's GPU."""

from __future__ import annotations

import numpy as np

from firesteel.errors import TargetError
from firesteel.format import cuda
from firesteel.format.cuda import ALIGNMENT, COUNTERS, Trial
from firesteel.format.memory import round_up
from firesteel.runtime import native
from firesteel.runtime.cuda import driver
from firesteel.runtime.cuda.device import CudaDevice
from firesteel.runtime.cuda.graphs import Graph
from firesteel.runtime.device import bound

_LAUNCHES, _ROUNDS = 8, 3
# More than any second-level cache holds.
_FLUSH_BYTES = 128 << 20


def _gpu() -> driver.Gpu:
    device = bound()
    return (device if isinstance(device, CudaDevice) else CudaDevice()).gpu


def capability() -> int:
    return _gpu().capability


class Stopwatch:
    """Times a launch as it would run in a model: right behind another, with its activations in
    the cache and its weights not."""

    def __init__(self, target: str) -> None:
        self.gpu, self.built_for = _gpu(), cuda.capability(target)
        self.name = self.gpu.name
        if not driver.can_run(self.gpu.capability, target):
            raise TargetError(
                f"tiles for {target} cannot be timed on this sm_{self.gpu.capability} GPU"
            )
        self._values = self._scratch = driver.Memory(0, 0)

    def _fill(self, size: int) -> None:
        """Zeros would draw less power, and so run faster than real data."""
        noise = np.random.default_rng(0).normal(0, 0.05, 1 << 20).astype(np.float16)
        self._values = driver.Memory(0, 0)
        self._values = values = self.gpu.allocate(round_up(size, noise.nbytes))
        self.gpu.copy(values.address, native.address_of(noise), noise.nbytes)
        for start in range(noise.nbytes, values.size, noise.nbytes):
            self.gpu.copy(values.address + start, values.address, noise.nbytes)
        self.gpu.wait()

    def seconds(self, trial: Trial) -> float:
        gpu, end = self.gpu, 0
        places: list[dict[int, int]] = []
        for _ in range(_LAUNCHES + 1):
            places.append(dict(places[0]) if places else {})
            for n, x in enumerate(trial.arguments[2:], 2):
                if isinstance(x, cuda.Memory) and (x.is_constant or n not in places[-1]):
                    places[-1][n], end = end, end + round_up(x.bytes, ALIGNMENT)
        # The result goes after the scratch bytes, so that the noise stays as it is.
        result = trial.arguments[1]
        assert isinstance(result, cuda.Memory)
        result_offset = round_up(4 * COUNTERS + trial.scratch_bytes, ALIGNMENT)
        needed = max(result_offset + result.bytes, _FLUSH_BYTES)
        with gpu:
            if end > self._values.size:
                self._fill(end)
            if needed > self._scratch.size:
                self._scratch = gpu.allocate(needed)
            function, calls = gpu.load(trial.variant, self.built_for), []
            for offsets in places:
                words = [
                    x if isinstance(x, int) else self._values.address + offsets[n]
                    for n, x in enumerate(trial.arguments[2:], 2)
                ]
                scratch = self._scratch.address
                arguments = [0, scratch + result_offset, *words, scratch]
                calls.append(driver.Call(function, trial.tasks, arguments))
            graph, times = Graph(gpu, calls, [1, len(calls)]), []
            for _ in range(_ROUNDS):
                gpu.clear(self._scratch.address, self._scratch.size)
                graph.launch()
                gpu.wait()
                times.append(graph.times()[-1])
        return min(times) / _LAUNCHES
