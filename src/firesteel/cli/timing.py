"""Calling something over and over for a time. Each function gives every call's seconds."""

import queue
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

# Caches, the pool's threads and the clock's frequency get this share of a duration to settle.
WARM_UP = 0.1


def in_turn(run: Callable[[], object], seconds: float) -> Sequence[float]:
    """One call after another, and at least one."""
    latencies = array("d")
    last = start = time.perf_counter()
    while not latencies or last - start < seconds:
        run()
        now = time.perf_counter()
        latencies.append(now - last)
        last = now
    return latencies


def in_flight(submit: Callable[[int], Future[Any]], count: int, seconds: float) -> Sequence[float]:
    """`count` calls at all times: `submit` is given the number of each as its last one ends."""
    latencies, start = array("d"), time.perf_counter()
    ended: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
    pending: dict[int, Future[Any]] = {}

    def begin(n: int) -> None:
        submitted = time.perf_counter()
        pending[n] = submit(n)
        pending[n].add_done_callback(lambda _: ended.put((n, time.perf_counter() - submitted)))

    try:
        for n in range(count):
            begin(n)
        while pending:
            n, latency = ended.get()
            pending.pop(n).result()
            latencies.append(latency)
            if time.perf_counter() - start < seconds:
                begin(n)
    finally:  # After Ctrl-C, the interpreter would wait for them.
        for future in pending.values():
            future.cancel()
    return latencies
