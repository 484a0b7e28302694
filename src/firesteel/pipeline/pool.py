"""Aligned memory that goes back to a pool when the last array over it is dropped."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from firesteel.runtime import native
from firesteel.runtime.buffer import Buffer

_SMALLEST = 1 << 12
_IDLE_BYTES = 1 << 28
_IDLE_BLOCKS = 256


class _Lease:
    def __init__(self, idle: deque[Buffer], block: Buffer) -> None:
        self.idle, self.block = idle, block

    def __del__(self) -> None:
        if len(self.idle) * self.block.nbytes <= _IDLE_BYTES:
            self.idle.append(self.block)


class Pool:
    """It has no lock, as a block may come back on any thread and in the middle of anything."""

    def __init__(self) -> None:
        self._idle: deque[Buffer] = deque(maxlen=_IDLE_BLOCKS)

    def take(self, shape: Sequence[int]) -> np.ndarray:
        """Bytes with undefined contents. A block serves any request of over half its size."""
        size = max(1 << (math.prod(shape) - 1).bit_length(), _SMALLEST)
        block = self._reuse(size) or Buffer(size, np.uint8, "cpu")
        return native.array_at(block.address, block.dtype, shape, owner=_Lease(self._idle, block))

    def _reuse(self, size: int) -> Buffer | None:
        """The latest of this size to come back, which may still be in the cache."""
        others: list[Buffer] = []
        found, kept = None, 0
        while found is None:
            try:
                block = self._idle.pop()
            except IndexError:
                break
            if block.nbytes == size:
                found = block
            elif (kept := kept + block.nbytes) <= _IDLE_BYTES:
                others.append(block)
        self._idle.extend(reversed(others))
        return found
