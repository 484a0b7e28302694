"""A cap on the memory of work in flight."""

from __future__ import annotations

import collections
import os
import weakref

from firesteel.errors import OutOfMemoryError
from firesteel.runtime.streams import Condition


class Budget:
    """Callers get their bytes in the order that they ask, so a large one is not starved."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()
        _budgets.add(self)

    def reset(self) -> None:
        self.used, self._changed = 0, Condition()
        self._waiting: collections.deque[object] = collections.deque()

    def take(self, size: int) -> None:
        if size > self.limit:
            raise OutOfMemoryError(
                f"this run alone needs {size} bytes, but memory_limit is {self.limit}"
            )
        ticket = object()
        with self._changed:
            self._waiting.append(ticket)
            try:
                self._changed.wait_for(
                    lambda: self._waiting[0] is ticket and self.used + size <= self.limit
                )
                self.used += size
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()

    def give_back(self, size: int) -> None:
        with self._changed:
            self.used -= size
            self._changed.notify_all()


_budgets: weakref.WeakSet[Budget] = weakref.WeakSet()


def _after_fork() -> None:
    for budget in _budgets:  # The work in flight was the parent's.
        budget.reset()


os.register_at_fork(after_in_child=_after_fork)
