"""An engine: one compiled model."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from firesteel.arguments import of_type, positive
from firesteel.errors import Error
from firesteel.format import abi, container
from firesteel.format.container import Image
from firesteel.format.manifest import Program, TensorSpec
from firesteel.runtime import custom, refit, streams, tracing
from firesteel.runtime import device as devices
from firesteel.runtime.budget import Budget
from firesteel.runtime.device import Device
from firesteel.runtime.futures import Future
from firesteel.runtime.placement import PicturePlacement, Placement, choose
from firesteel.runtime.streams import Stream

if TYPE_CHECKING:
    from firesteel.runtime.limits import Limits

Outputs = dict[str, Any]


def load(
    source: container.Source | Engine,
    *,
    device: Device | str | None = None,
    threads: int | None = None,
    operators: Any = None,
    memory_limit: int | None = None,
    copy: bool = False,
) -> Engine:
    """Open an engine file or its bytes, or place another engine anew. An engine is a program: load
    only those that you trust.

    `threads` caps the threads of one run, and `memory_limit` the bytes of all runs in flight.
    `operators` lists the `Operator`s whose NumPy or C functions it calls. A file is mapped, and
    must not be written into while the engine lives, unless `copy` is set.
    """
    with tracing.span("load"):
        image = source.image if isinstance(source, Engine) else container.read(source, copy=copy)
        operators = (source.operators if isinstance(source, Engine) else {}) | custom.by_name(
            operators
        )
        engine = Engine(
            image, device=device, threads=threads, operators=operators, memory_limit=memory_limit
        )
        engine._placed()
    return engine


class Engine:
    """A compiled model. Any number of threads may use it at once."""

    def __init__(
        self,
        image: Image,
        *,
        device: Device | str | None = None,
        threads: int | None = None,
        operators: Any = None,
        memory_limit: int | None = None,
    ) -> None:
        self.inputs: tuple[TensorSpec, ...] = image.manifest.arguments
        self.outputs: tuple[TensorSpec, ...] = image.manifest.outputs
        self.metadata: dict[str, str] = dict(image.manifest.metadata)
        self.image = image
        self._has_gpu_code = any(program.device != "cpu" for program in image.manifest.programs)
        self._device, self._insists = devices.chosen(device), device is not None
        self._threads = None if threads is None else positive("threads", threads, abi.MAX_THREADS)
        self.operators = custom.by_name(operators)
        self._budget = (
            None if memory_limit is None else Budget(positive("memory_limit", memory_limit))
        )
        # An engine for another machine can be built and saved, so placing waits for the first use.
        self._placement: Placement | None = None
        self._locks: dict[int, threading.Lock] = {}

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{s.name!r}: {s}" for s in side) for side in (self.inputs, self.outputs)
        )
        return f"<Engine ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        options = {
            "device": self._device if self._insists else None,
            "threads": self._threads,
            "operators": self.operators,
            "memory_limit": self._budget.limit if self._budget else None,
        }
        return _unpickle, (b"".join(self.image.chunks()), options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the engine file. Whatever happens, `path` holds the old file or all of the new."""
        with container.replacing(path) as file:
            file.writelines(self.image.chunks())

    def _changing(self) -> threading.Lock:
        """The lock for placing and refitting. A forked child must not wait for its parent's."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _place(self, image: Image) -> Placement:
        chosen = choose(image, self._device, self._insists)
        kind = PicturePlacement if image.manifest.pictures else Placement
        return kind(image, *chosen, self._threads, self.operators)

    def _placed(self) -> Placement:
        if self._placement is None:
            with self._changing():
                self._placement = self._placement or self._place(self.image)
        return self._placement

    @property
    def device(self) -> Device:
        return self._placed().device

    @property
    def threads(self) -> int:
        return self._placed().module.threads

    @property
    def program(self) -> Program:
        """The best of the file's programs that this machine can run."""
        return self._placed().module.program

    def run(
        self, inputs: Any, out: Mapping[str, Any] | None = None, *, workspace: Any = None
    ) -> Outputs:
        """The outputs by name, in the model's order.

        `inputs` is a mapping by name, a list or tuple by position, or the one input itself. Each
        may be an array, a list, a `Buffer` or anything with DLPack. `out` gives tensors to write
        outputs into, and `workspace` at least `workspace_size` bytes to work in.
        """
        return self._run(inputs, out, workspace, None)

    def _run(self, inputs: Any, out: Any, workspace: Any, future: Future[Any] | None) -> Outputs:
        """Cancelling `future` stops it."""
        placement = self._placement or self._placed()
        if self._budget is None and tracing.profiler is None:
            return placement.run(inputs, out, workspace, future)
        with tracing.span("run"):
            if (budget := self._budget) is None:
                return placement.run(inputs, out, workspace, future)
            owner = object()
            try:  # Not `finally`, since Ctrl-C could land on the call in it.
                budget.take(owner, placement.footprint(inputs))
                outputs = placement.run(inputs, out, workspace, future)
                budget.give_back(owner)
            except BaseException:
                budget.give_back(owner)
                raise
            return outputs

    def submit(
        self,
        inputs: Any,
        out: Mapping[str, Any] | None = None,
        *,
        stream: Stream | None = None,
        workspace: Any = None,
    ) -> Future[Outputs]:
        """`run`, in its turn on a stream, or with no stream as soon as it can.

        Inputs are read when the run starts, so earlier work on the stream may fill them, and the
        caller must leave them alone until it ends. Any error is the future's.
        """
        if tracing.profiler is None:
            return self._submit(inputs, out, stream, workspace)
        with tracing.span("submit"):
            return self._submit(inputs, out, stream, workspace)

    def _submit(
        self, inputs: Any, out: Any, stream: Stream | None, workspace: Any
    ) -> Future[Outputs]:
        future: Future[Outputs] = Future()
        queue, inputs, out = streams.stream_or_own(stream), _snapshot(inputs), _snapshot(out)

        def work() -> Outputs:
            placement = self._placement or self._placed()
            return placement.run(inputs, out, workspace, future)

        if (budget := self._budget) is None and not self._has_gpu_code:
            return queue.enqueue(future, "run", work)
        try:
            if budget is not None:
                # It is the first callback, so that one of the caller's can submit more at once.
                future.add_done_callback(budget.give_back)
                budget.take(future, self._placed().footprint(inputs))
            if self.device.kind == "cpu":
                return queue.enqueue(future, "run", work)
            from firesteel.runtime.cuda.submission import Submission

            job = Submission(self._placed, stream, inputs, out, workspace)
            return queue.enqueue_job(future, "run", job)
        except Error as error:
            future.set_exception(error)
            return future
        except BaseException:
            future.cancel()
            raise

    def infer_shapes(self, shapes: Any) -> dict[str, tuple[int, ...] | None]:
        """Each output's shape, or None where data decides it, from the inputs or their shapes."""
        found, _ = self._placed().measure(shapes)
        return {spec.name: shape for spec, shape in zip(self.outputs, found, strict=True)}

    def workspace_size(self, shapes: Any) -> int:
        """The bytes of working memory that follow from the inputs or their shapes."""
        return self._placed().measure(shapes)[1]

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """A refittable engine's weights, read-only, by their ONNX names. Otherwise it is empty."""
        return refit.weights(self.image)

    def missing_weights(self, update: Iterable[str]) -> list[str]:
        """The weights that an update leaves out, and that would keep their values."""
        given = set(of_type("the update", update, Iterable, "weights by name, or their names"))
        return [name for name in self.weights if name not in given]

    def refit(self, weights: Any) -> None:
        """Take new values for some weights by name, or for all from an ONNX model of this graph.

        Each run sees all the old weights or all the new. If this raises, nothing has changed.
        """
        device = self.device
        with tracing.span("refit"), self._changing():
            image = refit.refitted(self.image, weights, device, self._threads)
            self._placement, self.image = self._place(image), image

    def measure_limits(self) -> Limits | None:
        """How fast its threads can compute and read memory at best. It is None on a GPU."""
        return self._placed().module.limits()

    def time_launches(self, inputs: Any, runs: int = 1) -> list[float]:
        """The mean seconds that a run spends in each of `program.launches`."""
        from firesteel.runtime.profiler import Profiler

        with Profiler(max_events=0) as profiler:
            for _ in range(positive("runs", runs)):
                self.run(inputs)
        return [seconds / runs for seconds in profiler.launch_seconds(self.program)]


def _snapshot(given: Any) -> Any:
    """The caller may refill its dict or list as soon as `submit` returns."""
    return given.copy() if isinstance(given, (dict, list)) else given


def _unpickle(data: bytes, options: dict[str, Any]) -> Engine:
    return Engine(container.read(data), **options)
