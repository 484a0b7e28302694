"""The way from a caller's tensors to addresses that kernels can use, and back."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from firesteel.format.cuda import ALIGNMENT, VECTOR_BYTES
from firesteel.format.memory import round_up
from firesteel.runtime import native
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.cuda.driver import Event, Gpu, Memory

if TYPE_CHECKING:
    from firesteel.runtime.cuda.streams import Channel

# One piece of an input crosses the bus while the next is copied into pinned memory.
_PIECE = 1 << 20


class Staging:
    """Device memory for each tensor that is on the host or unaligned, and a pinned twin of it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._device = self._pinned = Memory(0, 0)
        self._results: list[tuple[Any, int]] = []
        # While it is set, copies take its streams for the bus, and so overlap other runs' kernels.
        self.channel: Channel | None = None

    @functools.cached_property
    def computed(self) -> Event:
        """With a channel: the results that stay on the GPU are whole."""
        return Event(self.gpu)

    @functools.cached_property
    def _copied(self) -> Event:
        return Event(self.gpu)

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
        self._results = [(x, offset) for n, x, offset in staged if n >= len(inputs)]
        for n, _, offset in staged:
            addresses[n] = self._device.address + offset
        self._copy_in([(x, offset) for n, x, offset in staged if n < len(inputs)])
        return addresses

    def _copy_in(self, inputs: Sequence[tuple[Any, int]]) -> None:
        channel = self.channel if any(type(x) is not Buffer for x, _ in inputs) else None
        try:
            for x, offset in inputs:
                if type(x) is Buffer:
                    self.gpu.copy(self._device.address + offset, x.address, x.nbytes)
                    continue
                for start in range(0, x.nbytes, _PIECE):
                    at, size = offset + start, min(x.nbytes - start, _PIECE)
                    ctypes.memmove(self._pinned.address + at, native.address_of(x) + start, size)
                    stream = channel and channel.upload.handle
                    self.gpu.copy(
                        self._device.address + at, self._pinned.address + at, size, stream
                    )
        finally:
            if channel:
                self._copied.record(channel.upload.handle)
                self._copied.hold_back(channel.compute.handle)

    def start_downloads(self) -> None:
        channel, device = self.channel, self._device.address
        for x, offset in self._results:
            if type(x) is Buffer:
                self.gpu.copy(x.address, device + offset, x.nbytes)
        stream = channel and channel.download.handle
        if channel:
            self.computed.record(channel.compute.handle)
            self.computed.hold_back(stream)
        for x, offset in self._results:
            if type(x) is not Buffer:
                self.gpu.copy(self._pinned.address + offset, device + offset, x.nbytes, stream)
        if channel:
            self._copied.record(stream)

    def await_downloads(self) -> None:
        """Those that were started with a channel."""
        self._copied.synchronize()

    def finish(self, is_whole: bool) -> None:
        """After a wait: fill the host's results, if the run made them."""
        results, self._results = self._results, []
        for x, offset in results if is_whole else ():
            if type(x) is not Buffer:
                ctypes.memmove(native.address_of(x), self._pinned.address + offset, x.nbytes)
