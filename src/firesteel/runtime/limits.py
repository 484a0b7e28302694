"""How fast some cores can compute and read memory at best, to judge a profile against."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from firesteel.runtime import cores as system

_TRIES = 8
_ROUNDS = 4_000_000  # About 10 ms.
_BYTES = 512 << 20  # More than the caches hold.


@dataclass(frozen=True)
class Limits:
    operations_per_second: float  # In float32, where a multiply-add is two.
    bytes_per_second: float

    def share(self, operations: float, size: float, seconds: float) -> tuple[str, float]:
        """The limit that some work came nearer to, "compute" or "memory", and how near."""
        least = {
            "compute": operations / self.operations_per_second,
            "memory": size / self.bytes_per_second,
        }
        nearer = max(least, key=least.__getitem__)
        return nearer, least[nearer] / seconds if seconds else 0.0


def measure(multiply_add: Callable[[int], int], cores: Collection[int], threads: int) -> Limits:
    """`multiply_add` is a program's `limit`: it does some rounds, and returns its operations."""
    threads = min(threads, len(cores))
    stretches = np.array_split(np.ones(_BYTES, np.uint8), threads)

    def read(n: int) -> int:
        stretches[n].max()
        return len(stretches[n])

    with ThreadPoolExecutor(threads, initializer=system.confine, initargs=(cores,)) as pool:

        def rate(work: Callable[[int], int]) -> float:
            start = time.perf_counter()
            return sum(pool.map(work, range(threads))) / (time.perf_counter() - start)

        works = (lambda _: multiply_add(_ROUNDS), read)
        return Limits(*(max(rate(work) for _ in range(_TRIES)) for work in works))
