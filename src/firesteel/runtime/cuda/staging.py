"""The way from a caller's tensors to addresses that kernels can use, and back."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from firesteel.format.cuda import ALIGNMENT, VECTOR_BYTES
from firesteel.format.memory import round_up
from firesteel.runtime import native, streams
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.cuda.driver import Event, Gpu, Memory

if TYPE_CHECKING:
    from firesteel.runtime.cuda.streams import Channel

# One piece of an input crosses the bus while the next is copied into pinned memory.
_PIECE = 1 << 20
# One core copies at a fraction of the bus's speed, so a large tensor is shared among several. A
# share has to take longer than a thread does to wake.
_LEAST_SHARE, _MOST_SHARES = 2 << 20, 8
# A smaller array is copied sooner than the driver could say whether it needs to be.
_LEAST_PINNED = 64 << 10

_Staged = list[tuple[Any, int]]  # Tensors, and their offsets in the device memory.


class Staging:
    """Device memory for each tensor that is on the host or unaligned. The start of it has a pinned
    twin, for the arrays that the GPU cannot reach. Those cross the bus together."""

    def __init__(self, gpu: Gpu, threads: int) -> None:
        self.gpu, self._threads = gpu, min(threads, _MOST_SHARES)
        self._device = self._pinned = Memory(0, 0)
        self._far_results: _Staged = []
        self._reachable_results: _Staged = []
        self._last: Event | None = None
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
        far: list[int] = []
        reachable: list[int] = []
        for n, x in enumerate(tensors := (*inputs, *results)):
            addresses.append(0)
            if not isinstance(x, Buffer):
                if x is not None:
                    (reachable if self._is_pinned(x) else far).append(n)
            elif x.address % VECTOR_BYTES or not x.nbytes:
                reachable.append(n)
            else:
                addresses[n] = x.address
        if far or reachable:
            offsets = [0]
            for n in far + reachable:
                offsets.append(offsets[-1] + round_up(tensors[n].nbytes or 1, ALIGNMENT))
            self._reserve(offsets[-1], offsets[len(far)])
            given: tuple[_Staged, _Staged] = [], []
            wanted = self._far_results, self._reachable_results
            for k, n in enumerate(far + reachable):
                addresses[n] = self._device.address + offsets[k]
                side = given if n < len(inputs) else wanted
                side[k >= len(far)].append((tensors[n], offsets[k]))
            self._copy_in(*given)
        return addresses

    def _is_pinned(self, x: Any) -> bool:
        return x.nbytes >= _LEAST_PINNED and self.gpu.is_pinned(native.address_of(x), x.nbytes)

    def _reserve(self, size: int, twinned: int) -> None:
        if size > self._device.size:
            size, self._device = self._device.successor(size), Memory(0, 0)
            self._device = self.gpu.allocate(size)
        if twinned > self._pinned.size:
            twinned, self._pinned = self._pinned.successor(twinned), Memory(0, 0)
            self._pinned = self.gpu.pinned(twinned)

    def _copy_in(self, far: _Staged, reachable: _Staged) -> None:
        device, pinned, copy = self._device.address, self._pinned.address, self.gpu.copy
        channel = self.channel if far or _has_arrays(reachable) else None
        stream, sent, filled = channel and channel.upload.handle, 0, 0
        try:
            for x, offset in reachable:
                if isinstance(x, Buffer):
                    copy(device + offset, x.address, x.nbytes)
                else:
                    copy(device + offset, native.address_of(x), x.nbytes, stream)
            for x, offset in far:
                for done in self._move(pinned + offset, native.address_of(x), x):
                    if (filled := offset + done) - sent >= _PIECE:
                        copy(device + sent, pinned + sent, filled - sent, stream)
                        sent = filled
            copy(device + sent, pinned + sent, filled - sent, stream)
        finally:
            if channel:
                self._copied.record(stream)
                self._copied.hold_back(channel.compute.handle)

    def _move(self, destination: int, source: int, array: Any) -> Iterator[int]:
        """Copy to or from an array's twin. It yields how many bytes are there so far."""
        size, others = array.nbytes, []
        share = size
        if size >= 2 * _LEAST_SHARE:
            share = round_up(-(-size // min(self._threads, size // _LEAST_SHARE)), ALIGNMENT)
            for start in range(share, size, share):
                end = min(start + share, size)
                part = destination + start, source + start, end - start, array, self._pinned
                others.append((streams.start(functools.partial(_move_part, *part)), end))
        for start in range(0, own := min(share, size), _PIECE):
            end = min(start + _PIECE, own)
            ctypes.memmove(destination + start, source + start, end - start)
            yield end
        for future, end in others:
            future.result()
            yield end

    def start_downloads(self) -> None:
        channel, device, copy = self.channel, self._device.address, self.gpu.copy
        far, reachable, stream = self._far_results, self._reachable_results, None
        for x, offset in reachable:
            if isinstance(x, Buffer):
                copy(x.address, device + offset, x.nbytes)
        if channel:
            self._last = self.computed
            self.computed.record(channel.compute.handle)
            if far or _has_arrays(reachable):
                self.computed.hold_back(stream := channel.download.handle)
        for x, offset in reachable:
            if not isinstance(x, Buffer):
                copy(native.address_of(x), device + offset, x.nbytes, stream)
        if far:
            (_, start), (x, offset) = far[0], far[-1]
            copy(self._pinned.address + start, device + start, offset + x.nbytes - start, stream)
        if stream is not None:
            self._last = self._copied
            self._copied.record(stream)

    def await_downloads(self) -> None:
        """Those that were started with a channel."""
        assert self._last is not None
        self._last.synchronize()

    def deliver(self) -> None:
        """After a wait: fill the host's results."""
        far = self._far_results
        self.forget_results()
        for x, offset in far:
            for _ in self._move(native.address_of(x), self._pinned.address + offset, x):
                pass

    def forget_results(self) -> None:
        self._far_results, self._reachable_results = [], []


def _has_arrays(staged: _Staged) -> bool:
    return bool(staged) and any(not isinstance(x, Buffer) for x, _ in staged)


def _move_part(destination: int, source: int, size: int, *_owners: object) -> None:
    """It holds the memory, in case the thread that asked for it has given up."""
    ctypes.memmove(destination, source, size)
