"""The way from a caller's tensors to addresses that kernels can use, and back."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from firesteel.format.memory import round_up
from firesteel.runtime import native
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.cuda.driver import Gpu, Memory

ALIGNMENT = 256
VECTOR_BYTES = 16
"""Kernels take every tensor's address to be a multiple of this."""
# One piece of an input crosses the bus while the next is copied into pinned memory.
_PIECE = 1 << 20


class Staging:
    """Device memory for each tensor that is on the host or unaligned, and a pinned twin of it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._device = self._pinned = Memory(0, 0)
        self._results: list[tuple[Any, int]] = []

    def upload(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[int]:
        """The address of each input and then of each result, or 0 for a result that is None."""
        addresses: list[int] = []
        staged: list[tuple[int, Any, int]] = []
        end = 0
        for n, x in enumerate((*inputs, *results)):
            if x is None or (type(x) is Buffer and x.nbytes and not x.address % VECTOR_BYTES):
                addresses.append(0 if x is None else x.address)
            else:
                addresses.append(0)
                staged.append((n, x, end))
                end += round_up(x.nbytes or 1, ALIGNMENT)
        if end > self._pinned.size:
            self._device = self._pinned = Memory(0, 0)
            self._device = self.gpu.allocate(end)
            self._pinned = self.gpu.pinned(end)
        self._results = []
        for n, x, offset in staged:
            addresses[n] = self._device.address + offset
            if n >= len(inputs):
                self._results.append((x, offset))
            elif type(x) is Buffer:
                self.gpu.copy(addresses[n], x.address, x.nbytes)
            else:
                for start in range(0, x.nbytes, _PIECE):
                    pinned, size = (
                        self._pinned.address + offset + start,
                        min(x.nbytes - start, _PIECE),
                    )
                    ctypes.memmove(pinned, native.address_of(x) + start, size)
                    self.gpu.copy(addresses[n] + start, pinned, size)
        return addresses

    def start_downloads(self) -> None:
        for x, offset in self._results:
            destination = x.address if type(x) is Buffer else self._pinned.address + offset
            self.gpu.copy(destination, self._device.address + offset, x.nbytes)

    def finish(self, is_whole: bool) -> None:
        """After a wait: fill the host's results, if the run made them."""
        results, self._results = self._results, []
        for x, offset in results if is_whole else ():
            if type(x) is not Buffer:
                ctypes.memmove(native.address_of(x), self._pinned.address + offset, x.nbytes)
