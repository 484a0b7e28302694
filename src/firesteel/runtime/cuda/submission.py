"""A run that is submitted to a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from firesteel.errors import Error
from firesteel.format.abi import Run
from firesteel.runtime import buffer, streams, tracing
from firesteel.runtime import inputs as conversions
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.cuda.context import CudaContext, CudaModule
from firesteel.runtime.cuda.device import CudaDevice
from firesteel.runtime.cuda.driver import LEGACY_STREAM
from firesteel.runtime.cuda.streams import Job
from firesteel.runtime.futures import Future
from firesteel.runtime.placement import Placement
from firesteel.runtime.streams import Stream

# One computes while the other's tensors cross the bus. Each has an arena of its own.
_MOST_IN_FLIGHT = 2
_OWN_TYPES = {np.ndarray, Buffer, type(None)}
_WORKSPACE = int(Run.WORKSPACE)


class Submission(Job):
    def __init__(
        self,
        placed: Callable[[], Placement],
        stream: Stream | None,
        inputs: Any,
        out: Any,
        workspace: Any,
    ) -> None:
        """Other libraries' tensors are borrowed here, as only the caller's thread has the current
        device and stream that go with them."""
        self.placed, self.placement = placed, placed()
        device = self.placement.device
        assert isinstance(device, CudaDevice)
        self.gpu = device.gpu
        super().__init__(stream.channel_on(device) if stream else None)
        self.inputs = conversions.in_order(inputs, self.placement.arguments)
        self.out, self.given_out, self.workspace = out, out, workspace
        written = list(out.values()) if isinstance(out, (dict, Mapping)) else []
        if not {*map(type, (*self.inputs, *written, workspace))} <= _OWN_TYPES:
            with streams.borrowing(stream):
                written = self._borrow()
        self._near = list(filter(self.placement.holds, written))
        self._far = list(itertools.filterfalse(self.placement.holds, written))
        self._context: CudaContext | None = None
        self._tensors: list[Any] = []  # The GPU may read them until it is finished.
        self._results: list[Any] = []

    def _borrow(self) -> list[Any]:
        """Returns the tensors that it writes."""
        pairs = zip(self.inputs, self.placement.arguments, strict=True)
        self.inputs = [_borrowed(x, f"input {spec.name!r}") for x, spec in pairs]
        self.workspace = _borrowed(self.workspace, "the workspace")
        if not isinstance(self.out, Mapping):
            return []
        self.out = {name: _borrowed(x, f"out[{name!r}]") for name, x in self.out.items()}
        return list(self.out.values())

    def enter(self, stream: Stream, future: Future[Any]) -> None:
        super().enter(stream, future)
        for tensor in self._near:
            tensor.writer = self

    def perform(self) -> dict[str, Any]:
        outputs = self.placed().run(self.inputs, self.out, self.workspace, self.future)
        return outputs | dict(self.given_out or {})

    def may_write(self, tensor: Any) -> bool:
        if not (self._far and isinstance(tensor, (np.ndarray, Buffer))):  # A list may hold any.
            return bool(self._far)
        return any(np.may_share_memory(buffer.extent(tensor), buffer.extent(x)) for x in self._far)

    def _must_wait(self, earlier: Sequence[Job]) -> bool:
        placement, rivals = self.placement, 0
        far = [*itertools.filterfalse(placement.holds, self.inputs), *self._far]
        for job in earlier:
            rivals += isinstance(job, Submission) and job.placement is placement
            if rivals == _MOST_IN_FLIGHT or any(map(job.may_write, far)):
                return True
        return False

    def send(self, earlier: Sequence[Job]) -> bool:
        if self.channel is None or tracing.profiler:
            return False
        self.placement = placement = self.placed()
        assert isinstance(placement.module, CudaModule)
        if not placement.module.order.is_direct or (earlier and self._must_wait(earlier)):
            return False
        context: Any = placement.take_context()
        try:
            with self.gpu.on(self.channel.compute.handle):
                tensors = placement.tensors(self.inputs)
                results, copies = placement.prepare(context, tensors, self.out, self.workspace)
                if not copies:
                    context.start(self.channel, tensors, results)
                    self._context, self._tensors, self._results = context, tensors, results
        except Error as error:  # The context is still sound, and is kept.
            self.failure = error
        context.state[_WORKSPACE] = 0
        if self._context is None:
            placement.give_back(context)
        return bool(self._context or self.failure)

    def finish(self) -> dict[str, Any]:
        assert self._context is not None
        try:
            self._context.finish()
        except Error as error:
            self.failure = error
        self.placement.give_back(self._context)
        return {} if self.failure else self.placement.named(self._results, self.given_out)

    def __call__(self) -> Any:
        try:
            return super().__call__()
        finally:
            for tensor in self._near:
                if tensor.writer is self:
                    tensor.writer = None

    def hold_back(self, consumer: int | None) -> None:
        """Have a stream of another library wait for the results."""
        self.await_order()
        if (context := self._context) is not None:
            with self.gpu:
                context.server.staging.computed.hold_back(consumer or LEGACY_STREAM)


def _borrowed(value: Any, what: str) -> Any:
    return buffer.as_tensor(value, what) if hasattr(value, "__dlpack__") else value
