"""Streams and events, for any device.

A stream is a queue, not a thread. A few shared threads take turns at the streams that have work.
One that is used with a GPU also has CUDA streams, which `cuda/streams.py` keeps fed.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import itertools
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from firesteel.errors import LimitError, OptionError
from firesteel.runtime import cores, tracing
from firesteel.runtime.device import Device, chosen
from firesteel.runtime.futures import Future, abandon

if TYPE_CHECKING:
    from firesteel.runtime.cuda.streams import Channel, Job, Mark

_T = TypeVar("_T")
# Beyond one for each core, for work that waits on a GPU or in a Python operator.
_SPARE_THREADS = 4


class Stream:
    """Work on one stream runs in order, and streams run side by side."""

    _numbers = itertools.count(1)

    def __init__(self, name: str | None = None, *, device: Device | str | None = None) -> None:
        """It gets a CUDA stream on `device`, or else on the first GPU that it is used with."""
        self.name = f"stream {next(self._numbers)}" if name is None else name
        # The first job stays until it is over, so a stream with jobs is the dispatcher's.
        self._jobs: collections.deque[_Job] = collections.deque()
        self._thread = 0
        self._channel: Channel | None = None
        if device is not None:
            self.channel_on(chosen(device))

    @classmethod
    def wrap(
        cls, stream: Any, name: str | None = None, *, device: Device | str | None = None
    ) -> Stream:
        """Share a CUDA stream of PyTorch or CuPy, or a `CUstream` given as an integer. Each call
        that adds work returns only once the CUDA stream's later work is sure to follow it."""
        from firesteel.runtime.cuda.streams import wrapped

        made = cls(name)
        made._channel = wrapped(stream, device)
        return made

    def __cuda_stream__(self) -> tuple[int, int]:
        """Its `CUstream`, by NVIDIA's protocol. From here on it is shared, as by `wrap`."""
        if self._channel is None:
            raise OptionError(f'{self} has no CUDA stream yet. Make it with device="cuda"')
        if not self._channel.is_shared:
            self._channel.is_shared = True
            self.record()
        return 0, int(self._channel.compute.handle)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"

    def channel_on(self, device: Any) -> Channel | None:
        """Its CUDA streams, unless it has some on another device."""
        if self._channel is None and device.kind == "cuda":
            from firesteel.runtime.cuda.streams import Channel

            made = Channel(device)
            with _dispatcher.lock:
                self._channel = self._channel or made
        return self._channel if self._channel and self._channel.device == device else None

    def borrowing(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the owner of a tensor that is borrowed makes this stream wait for its work."""
        channel = self._channel
        return channel.gpu.on(channel.compute.handle) if channel else contextlib.nullcontext()

    def is_running_here(self) -> bool:
        return self._thread == threading.get_ident()

    def hasten(self, future: Future[Any]) -> None:
        """Do a future's work on the calling thread, if it is next."""
        _dispatcher.advance(self, future)

    def upcoming(self, count: int) -> list[tuple[Future[Any], Callable[[], Any]]]:
        with _dispatcher.lock:
            return [(future, work) for future, _, work, _ in itertools.islice(self._jobs, count)]

    def enqueue(
        self,
        future: Future[_T],
        name: str,
        work: Callable[[], _T],
        after: Future[Any] | None = None,
    ) -> Future[_T]:
        """Have `future` perform some work in its turn, and not before `after` is done."""
        if self._channel is not None:
            return self.enqueue_job(future, name, self._channel.job(work), after)
        future._stream = self
        _dispatcher.add(self, (future, name, work, after))
        return future

    def enqueue_job(
        self, future: Future[_T], name: str, job: Job, after: Future[Any] | None = None
    ) -> Future[_T]:
        """`enqueue`, for work that may go to a GPU before its turn."""
        if channel := self._channel:
            channel.refuse_capture()
        future._stream, future._is_on_gpu = self, True
        job.enter(self, future)
        _dispatcher.add(self, (future, name, job, after))
        if channel:
            channel.advance(self)
            if channel.is_shared:
                job.await_order()
        return future

    def record(self) -> Event:
        """An event that happens once the work now on this stream is over."""
        return Event().record(self)

    def wait(self, event: Event) -> None:
        """Hold back this stream's later work until `event` happens. The caller goes on."""
        recorded, mark = _checked(event, Event)._recorded(), event._mark
        if self._channel is None:
            self.enqueue(Future(), "", lambda: None, recorded)
        else:
            self.enqueue_job(Future(), "", self._channel.wait(mark), recorded)

    def done(self) -> bool:
        """Whether all its work is over. A run that was cancelled may still be stopping."""
        jobs = self._jobs.copy()
        return not jobs or (jobs[-1][0].done() and not jobs[-1][0].cancelled())

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work now on this stream. Its errors stay in its futures."""
        self.record().synchronize(timeout)


class Event:
    """A point in a stream's work. It orders streams, and tells when that point was reached."""

    def __init__(self) -> None:
        self._future: Future[float] | None = None
        self._mark: Mark | None = None  # Its CUDA event.

    def record(self, stream: Stream) -> Event:
        """Mark the end of the work now on `stream`. Earlier waits keep to the earlier mark."""
        if (channel := _checked(stream, Stream)._channel) is None:
            self._future, self._mark = stream.enqueue(Future(), "", time.perf_counter), None
        else:
            mark = channel.mark()
            self._future, self._mark = stream.enqueue_job(Future(), "", mark), mark
        return self

    def _recorded(self) -> Future[float]:
        if self._future is None:
            raise OptionError("this event has not been recorded on a stream")
        return self._future

    def done(self) -> bool:
        return self._recorded().done()

    def synchronize(self, timeout: float | None = None) -> None:
        self._recorded().result(timeout)

    def seconds_since(self, start: Event) -> float:
        """The time from another event to this one. It waits for both. If they are on one GPU,
        it is that GPU's own measure."""
        seconds = self._recorded().result() - _checked(start, Event)._recorded().result()
        if self._mark and start._mark and self._mark.gpu is start._mark.gpu:
            return self._mark.seconds_since(start._mark)
        return seconds

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        # Shielded, or a task that gave up would release the streams that wait for this event.
        yield from asyncio.shield(asyncio.wrap_future(self._recorded())).__await__()


def _checked(given: Any, kind: type[_T]) -> _T:
    if not isinstance(given, kind):
        raise OptionError(f"expected fs.{kind.__name__}, not {given!r}")
    return given


def borrowing(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if stream is None else _checked(stream, Stream).borrowing()


def stream_or_own(stream: Stream | None) -> Stream:
    return Stream("no stream") if stream is None else _checked(stream, Stream)


def perform(stream: Stream | None, name: str, work: Callable[[], _T]) -> Future[_T]:
    """Do some work in its turn on a stream, or with no stream at once."""
    future: Future[_T] = Future()
    if stream is not None:
        return _checked(stream, Stream).enqueue(future, name, work)
    with tracing.span(name):
        future.set_result(work())
    return future


def start(work: Callable[[], _T]) -> Future[_T]:
    """Have another thread do some work, unless the caller asks for its result first."""
    return Stream("no stream").enqueue(Future(), "", work)


_Job = tuple[Future[Any], str, Callable[[], Any], Future[Any] | None]


class _Dispatcher:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.has_idled, self.is_exiting = threading.Condition(self.lock), False
        self.ready: queue.SimpleQueue[Stream] = queue.SimpleQueue()
        self.active: set[Stream] = set()
        self.threads = 0
        self.limit = len(cores.available()) + _SPARE_THREADS

    def add(self, stream: Stream, job: _Job) -> None:
        with self.lock:
            if self.threads < self.limit and self.threads < len(self.active) + (not stream._jobs):
                self._add_thread()
            if not stream._jobs:
                self.ready.put(stream)
                self.active.add(stream)
            stream._jobs.append(job)  # Last, so that Ctrl-C never leaves a job with no turn.

    def _add_thread(self) -> None:
        own = (cores.available(),)
        try:
            threading.Thread(None, self._serve, "firesteel streams", own, daemon=True).start()
            self.threads += 1
        except RuntimeError as error:  # As at exit, when queued work still has to be finished.
            if not self.threads:
                raise LimitError(f"the system refused to start a thread: {error}") from None

    def _serve(self, own_cores: frozenset[int]) -> None:
        os.sched_setaffinity(0, own_cores)  # Its maker may have been bound to a few of them.
        cores.wake_gently()
        while True:
            try:
                self.advance(self.ready.get())
            except BaseException as error:  # A callback's `sys.exit`, say, must not end it.
                threading.excepthook(threading.ExceptHookArgs((type(error), error, None, None)))

    def advance(self, stream: Stream, only: Future[Any] | None = None) -> None:
        """Do a stream's next job, unless another thread has got to it first."""
        job = None
        try:
            with self.lock:
                if not stream._jobs or stream._thread or only not in (None, stream._jobs[0][0]):
                    return
                future, name, work, after = stream._jobs[0]
                if after is None or after.done():
                    job, stream._thread = future, threading.get_ident()
            if job is not None:
                is_traced = tracing.profiler is not None and name
                job.perform(tracing.on_stream(stream.name, name, work) if is_traced else work)
                self._move_on(stream)
            elif after is not None:
                after.add_done_callback(lambda _: self.ready.put(stream))
        except BaseException as error:  # From a callback, or from Ctrl-C at any point above.
            if job is not None and stream._thread == threading.get_ident():
                job.fail(error)
                self._move_on(stream)
            raise

    def _move_on(self, stream: Stream) -> None:
        """If Ctrl-C stops this, to call it again is right: the last two lines make no call."""
        with self.lock:
            if len(stream._jobs) > 1:
                self.ready.put(stream)
            else:
                self.active.discard(stream)
                if self.is_exiting:
                    self.has_idled.notify_all()
            del stream._jobs[0]
            stream._thread = 0


_dispatcher = _Dispatcher()


def was_interrupted() -> bool:
    """At exit, whether Ctrl-C is what ended the program."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)


@atexit.register
def _finish() -> None:
    """Queued work is finished before the interpreter exits, unless Ctrl-C is what ended it."""
    if was_interrupted():
        for stream in _dispatcher.active.copy():
            for future, name, *_ in reversed(stream._jobs.copy()):
                if name:
                    future.cancel()
    with _dispatcher.lock:
        _dispatcher.is_exiting = True
        _dispatcher.has_idled.wait_for(lambda: not any(x._jobs for x in _dispatcher.active))


def _after_fork() -> None:
    global _dispatcher
    for stream in _dispatcher.active:
        for future, *_ in stream._jobs:
            abandon(future)
        stream._jobs.clear()
        stream._thread = 0
    _dispatcher = _Dispatcher()


os.register_at_fork(after_in_child=_after_fork)
