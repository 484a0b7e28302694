"""The CUDA streams behind a `Stream`.

Its jobs still end one by one, each in its turn. But a job is sent to the GPU as soon as all before
it have been, so that the GPU never waits for the host.
"""

from __future__ import annotations

import operator
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from firesteel.errors import OptionError
from firesteel.runtime.cuda import driver
from firesteel.runtime.cuda.device import CudaDevice
from firesteel.runtime.device import Device, bound, chosen

if TYPE_CHECKING:
    from firesteel.runtime.futures import Future
    from firesteel.runtime.streams import Stream

_MOST_AHEAD = 64


class Job:
    """Work that the GPU cannot queue. It waits for its turn, and later jobs wait for its end."""

    stream: Stream
    future: Future[Any]

    def __init__(self, channel: Channel | None, work: Callable[[], Any] = lambda: None) -> None:
        self.channel, self.work = channel, work
        self.is_sent = self.has_turn = self.is_over = False
        self.failure: BaseException | None = None
        self._waiting: list[threading.Event] = []

    def enter(self, stream: Stream, future: Future[Any]) -> None:
        """It is about to join the stream's queue."""
        self.stream, self.future = stream, future

    def await_order(self) -> None:
        """Wait until it is on the CUDA stream, or over. An earlier job must not wait for that."""
        if not (self.is_sent or self.stream.is_running_here()):
            self._waiting.append(ordered := threading.Event())
            self.future.add_done_callback(lambda _: ordered.set())
            if not self.is_sent:  # The sender may have just missed it.
                ordered.wait()

    def try_to_send(self, earlier: Sequence[Job]) -> bool:
        """A failure is kept for its own future, whichever thread meets it."""
        if not (self.is_sent or self.has_turn or self.future.cancelled()):
            try:
                self.is_sent = self.send(earlier)
            except BaseException as error:
                self.failure, self.is_sent = error, True
                if not isinstance(error, Exception):
                    raise
            finally:
                for ordered in self._waiting if self.is_sent else ():
                    ordered.set()
        return self.is_sent

    def send(self, earlier: Sequence[Job]) -> bool:
        """Queue it on the GPU behind some unfinished jobs, if that is safe."""
        return False

    def may_write(self, tensor: Any) -> bool:
        """Whether this, sent already, could still change a tensor that is not on this GPU."""
        return False

    def finish(self) -> Any:
        """Wait for what was sent."""
        return self.work()

    def perform(self) -> Any:
        """Do it all, as it was never sent."""
        return self.work()

    def __call__(self) -> Any:
        try:
            if (channel := self.channel) is not None:
                channel.advance(self.stream, self)
            if self.is_sent:
                result = None if self.failure else self.finish()
                if self.failure:
                    raise self.failure
                return result
            if self.future.cancelled():
                return None
            if channel is None:
                return self.perform()
            with channel.gpu.on(channel.compute.handle):
                if channel.is_shared:
                    with channel.gpu:
                        channel.gpu.wait()
                return self.perform()
        finally:
            self.is_over, self.failure = True, None


class Mark(Job):
    """The recording of an `Event`."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel, time.perf_counter)
        self.gpu, self.compute = channel.gpu, channel.compute
        with self.gpu:
            self.event = driver.Event(self.gpu, is_timed=True)

    def send(self, earlier: Sequence[Job]) -> bool:
        with self.gpu:
            self.event.record(self.compute.handle)
        return True

    def finish(self) -> float:
        with self.gpu:
            self.event.synchronize()
        return self.work()

    def seconds_since(self, start: Mark) -> float:
        with self.gpu:
            return self.event.seconds_since(start.event)


class Wait(Job):
    def __init__(self, channel: Channel, mark: Mark | None) -> None:
        super().__init__(channel)
        self.gpu, self.compute, self.mark = channel.gpu, channel.compute, mark

    def send(self, earlier: Sequence[Job]) -> bool:
        if self.mark is None or not self.mark.is_sent:
            return False
        with self.gpu:
            self.mark.event.hold_back(self.compute.handle)
        return True

    def may_write(self, tensor: Any) -> bool:
        return self.mark is not None and not self.mark.is_over


class Channel:
    """One stream for kernels, and one for each direction of the bus."""

    def __init__(self, device: CudaDevice, foreign: driver.Stream | None = None) -> None:
        self.device, self.gpu = device, (gpu := device.gpu)
        # Whether another library queues work on `compute` too.
        self.is_shared = foreign is not None
        with gpu:
            self.compute = foreign or gpu.stream(is_blocking=True)
            self.upload, self.download = (gpu.stream(is_blocking=False) for _ in range(2))
        self._lock = threading.RLock()

    def refuse_capture(self) -> None:
        if self.is_shared:
            with self.gpu:
                if self.gpu.is_capturing(self.compute.handle):
                    raise OptionError(
                        "this CUDA stream is being captured into a graph. An engine makes graphs "
                        "of its own: submit to it outside the capture"
                    )

    def job(self, work: Callable[[], Any]) -> Job:
        return Job(self, work)

    def mark(self) -> Mark:
        return Mark(self)

    def wait(self, mark: Mark | None) -> Wait:
        return Wait(self, mark)

    def advance(self, stream: Stream, first: Job | None = None) -> None:
        """Send as many of the stream's jobs as can be. `first` has its turn now."""
        with self._lock:
            earlier: list[Job] = []
            for future, job in stream.upcoming(_MOST_AHEAD):
                is_settled = future.done() and not future.cancelled()
                if job.is_over if isinstance(job, Job) else is_settled:
                    continue
                if not (isinstance(job, Job) and job.try_to_send(earlier)):
                    break
                earlier.append(job)
            if first is not None:
                first.has_turn = True


def wrapped(foreign: Any, device: Device | str | None) -> Channel:
    """For a stream of PyTorch, CuPy or cuda.core, or a `CUstream` as an integer."""
    try:
        if hasattr(foreign, "__cuda_stream__"):
            _, handle = foreign.__cuda_stream__()
        else:
            handle = getattr(foreign, "cuda_stream", getattr(foreign, "ptr", foreign))
        handle = operator.index(handle)
    except (TypeError, ValueError):
        raise OptionError(f"{foreign!r} is not a CUDA stream") from None
    if handle == driver.THREAD_STREAM or not 0 <= handle < 2**64:
        raise OptionError(f"the CUDA stream {handle} is not one that several threads can use")
    index = getattr(foreign, "device_index", getattr(foreign, "device_id", -1))
    if device is None and index >= 0:
        device = f"cuda:{index}"
    elif device is None and not isinstance(bound(), CudaDevice):
        device = "cuda"
    if not isinstance(place := chosen(device), CudaDevice):
        raise OptionError(f"a CUDA stream cannot be on {device!r}")
    stream = driver.Stream(place.gpu.api.CUstream(handle or driver.LEGACY_STREAM), foreign)
    with place.gpu:
        if not place.gpu.owns(stream.handle):
            raise OptionError(
                f"the stream is not in the primary context of {place.name}. Name its device"
            )
    return Channel(place, stream)
