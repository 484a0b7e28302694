"""The result of work that a stream or a batcher has yet to finish."""

from __future__ import annotations

import concurrent.futures
import operator
import threading
from collections.abc import Callable, Generator
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

from firesteel.arguments import of_type
from firesteel.errors import OptionError
from firesteel.format.abi import Run

if TYPE_CHECKING:
    from firesteel.runtime.streams import Stream

_T = TypeVar("_T")
_CANCEL = int(Run.CANCEL)  # To look up an enum's member is slow.
_CANCELLED = ("CANCELLED", "CANCELLED_AND_NOTIFIED")
_DONE = ("FINISHED", *_CANCELLED)


class Condition(threading.Condition):
    """`with` goes straight to the lock. Ctrl-C inside Python's own wrappers would leave it held."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


class Future(concurrent.futures.Future[_T]):
    """A standard future that can also be awaited, and cancelled while it runs."""

    _is_running = False
    _is_on_gpu = False  # Its work may have been sent ahead, and so is called even if cancelled.
    _run_state: Any = None
    _stream: Stream | None = None

    def __init__(self) -> None:
        super().__init__()
        self._condition.__class__ = Condition

    def result(self, timeout: float | None = None) -> _T:
        """With no timeout, the caller does the work if it is next, which saves two thread wakes."""
        if timeout is not None:
            of_type("timeout", timeout, Real, "a number of seconds")
        if (stream := self._stream) is not None and not self._is_running:
            if stream.is_running_here() and not self.done():
                raise OptionError("a stream's own callback cannot wait for that stream")
            if timeout is None:
                stream.hasten(self)
        return super().result(timeout)

    # The base class takes its lock for these, which one read does not need.
    def cancelled(self) -> bool:
        return self._state in _CANCELLED

    def done(self) -> bool:
        return self._state in _DONE

    def running(self) -> bool:
        return self._is_running and not self.done()

    def cancel(self) -> bool:
        """Drop the work if it is waiting, or stop it soon. False if it has already finished."""
        if not super().cancel():
            return False
        with self._condition:
            if self._run_state is not None:
                self._run_state[_CANCEL] = 1
        return True

    def __await__(self) -> Generator[Any, None, _T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def watch(self, state: Any) -> None:
        """Let `cancel` reach the run that has this native state, or, with None, no longer."""
        with self._condition:
            if self._run_state is not None:
                self._run_state[_CANCEL] = 0
            if state is not None:
                state[_CANCEL] = self.cancelled()
            self._run_state = state

    def perform(self, work: Callable[[], _T]) -> None:
        """Do the work, unless it is cancelled, and settle with its result or its exception."""
        # To the base class it stays pending until here, which is what lets `cancel` succeed.
        self._is_running = True
        try:
            result: Any = None if self.cancelled() and not self._is_on_gpu else work()
        except BaseException as error:
            self.fail(error)
        else:
            if self.set_running_or_notify_cancel():
                self.set_result(result)

    def fail(self, error: BaseException) -> None:
        """Settle with an error, unless it is cancelled or settled already."""
        if self._state in ("PENDING", "CANCELLED"):
            self.set_running_or_notify_cancel()
        if not self.done():
            self.set_exception(error)


def abandon(future: Future[Any]) -> None:
    """In a forked child, cancel one of the parent's futures without running its callbacks."""
    is_pending = future._state != "FINISHED"
    future._condition = Condition()  # Another thread may have held it at the fork.
    if is_pending:
        Future.__init__(future)
        future._run_state = None
        future.cancel()
        future.set_running_or_notify_cancel()
