"""The hooks through which the runtime tells the active profiler what it is doing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from firesteel.runtime.profiler import Profiler

_T = TypeVar("_T")

profiler: Profiler | None = None


def _after_fork() -> None:
    """The profiler is the parent's, and one of its other threads may have held its lock."""
    global profiler
    profiler = None


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def span(name: str, stream: str | None = None) -> Iterator[None]:
    """Put a call on the timeline of its thread, or of a stream."""
    listener, start = profiler, time.monotonic_ns()
    try:
        yield
    finally:
        if listener is not None:
            listener.add_call(name, stream, start, time.monotonic_ns())


def on_stream(stream: str, name: str, work: Callable[[], _T]) -> Callable[[], _T]:
    def traced() -> _T:
        with span(name, stream):
            return work()

    return traced
