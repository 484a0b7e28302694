"""A cap on the memory of work in flight."""

from __future__ import annotations

import os
import weakref
from collections.abc import Hashable

from firesteel.errors import OutOfMemoryError
from firesteel.runtime.futures import Condition, Future

# Ctrl-C can cut short the callback that gives a future's bytes back, so waiters also look.
_SECONDS_BETWEEN_LOOKS = 0.1


class Budget:
    """Callers get their bytes in the order that they ask, so a large one is not starved.

    The only state is who has asked for how much, so giving back twice, or without having taken,
    is harmless. Callers can then clean up after an interruption at any point.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.reset()
        _budgets.add(self)

    def reset(self) -> None:
        self._changed = Condition()
        self._asked: dict[Hashable, int] = {}

    def take(self, owner: Hashable, size: int) -> None:
        if size > self.limit:
            raise OutOfMemoryError(
                f"this run alone needs {size} bytes, but memory_limit is {self.limit}"
            )
        with self._changed:
            self._asked[owner] = size
            while not self._fits(owner):
                if not self._changed.wait(_SECONDS_BETWEEN_LOOKS):
                    for other in [x for x in self._asked if isinstance(x, Future) and x.done()]:
                        del self._asked[other]

    def _fits(self, owner: Hashable) -> bool:
        excess = sum(self._asked.values()) - self.limit
        for other in reversed(self._asked):
            if other is owner:
                break
            excess -= self._asked[other]
        return excess <= 0

    def give_back(self, owner: Hashable) -> None:
        with self._changed:
            self._asked.pop(owner, None)
            self._changed.notify_all()


_budgets: weakref.WeakSet[Budget] = weakref.WeakSet()


def _after_fork() -> None:
    for budget in _budgets:  # The work in flight was the parent's.
        budget.reset()


os.register_at_fork(after_in_child=_after_fork)
