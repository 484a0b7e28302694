"""A run that is submitted to a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from firesteel.errors import Error
from firesteel.runtime import buffer, streams, tracing
from firesteel.runtime import inputs as conversions
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.cuda.context import CudaContext, CudaModule
from firesteel.runtime.cuda.device import CudaDevice
from firesteel.runtime.cuda.driver import LEGACY_STREAM
from firesteel.runtime.cuda.streams import Job
from firesteel.runtime.placement import Placement
from firesteel.runtime.streams import Future, Stream

# One computes while the other's tensors cross the bus. Each has an arena of its own.
_MOST_IN_FLIGHT = 2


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
        self.device, self.gpu = device, device.gpu
        super().__init__(stream.channel_on(device) if stream else None)
        with streams.borrowing(stream):
            specs = self.placement.arguments
            pairs = zip(conversions.in_order(inputs, specs), specs, strict=True)
            self.inputs = [_borrowed(x, f"input {spec.name!r}") for x, spec in pairs]
            self.out = self.given_out = out
            if isinstance(out, Mapping):
                self.out = {name: _borrowed(x, f"out[{name!r}]") for name, x in out.items()}
            self.workspace = _borrowed(workspace, "the workspace")
        self.written = list(self.out.values()) if isinstance(out, Mapping) else []
        self._context: CudaContext | None = None
        self._outputs: dict[str, Any] = {}
        self._held = contextlib.ExitStack()

    def _is_near(self, tensor: Any) -> bool:
        return isinstance(tensor, Buffer) and tensor.device == self.device

    def enter(self, stream: Stream, future: Future[Any]) -> None:
        super().enter(stream, future)
        for tensor in filter(self._is_near, self.written):
            tensor.writer = self

    def perform(self) -> dict[str, Any]:
        outputs = self.placed().run(self.inputs, self.out, self.workspace, self.future)
        return outputs | dict(self.given_out or {})

    def may_write(self, tensor: Any) -> bool:
        far = [x for x in self.written if not self._is_near(x)]
        if not isinstance(tensor, np.ndarray | Buffer):  # A list may hold any array.
            return bool(far)
        return any(np.may_share_memory(buffer.extent(tensor), buffer.extent(x)) for x in far)

    def send(self, earlier: Sequence[Job]) -> bool:
        if self.channel is None:
            return False
        self.placement = placement = self.placed()
        assert isinstance(placement.module, CudaModule)
        rivals = [x for x in earlier if isinstance(x, Submission) and x.placement is placement]
        if (
            not placement.module.order.is_direct
            or len(rivals) >= _MOST_IN_FLIGHT
            or tracing.profiler
        ):
            return False
        read = [x for x in self.inputs if not self._is_near(x)]
        if any(job.may_write(x) for job in earlier for x in read):
            return False
        with contextlib.ExitStack() as held:
            context: Any = held.enter_context(placement.context())
            try:
                with self.gpu.on(self.channel.compute.handle):
                    tensors, out = placement.tensors(self.inputs), self.out
                    if out is not None and not placement.writes_in_place(context, tensors, out):
                        return False
                    with context.queueing(self.channel):
                        outputs = placement.run_with_options(context, tensors, out, self.workspace)
                self._context, self._outputs, self._held = context, outputs, held.pop_all()
            except Error as error:  # The context is still sound, and is kept.
                self.failure = error
        return True

    def finish(self) -> dict[str, Any]:
        assert self._context is not None
        with self._held:
            try:
                self._context.finish()
            except Error as error:
                self.failure = error
        return self._outputs | dict(self.given_out or {})

    def __call__(self) -> Any:
        try:
            return super().__call__()
        finally:
            for tensor in filter(self._is_near, self.written):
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
