"""Any number of rows for any engine: split, padded, merged across requests, spread over engines."""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from firesteel.arguments import of_type, positive, seconds
from firesteel.errors import Error, OptionError
from firesteel.runtime import cores, streams, tracing
from firesteel.runtime.engine import Engine, Outputs
from firesteel.runtime.futures import Condition, Future, abandon
from firesteel.runtime.rows import Axes, Layout, Rows

_DEFAULT_BATCH = 32
_DEFAULT_TIMEOUT = 0.001
# An idle thread ends, so a batcher needs no closing, and delays an exit only this long.
_LINGER_SECONDS = 0.05
_THREAD_NAME = "firesteel batcher"


@dataclass(eq=False)
class _Request:
    rows: Rows
    future: Future[Outputs]
    arrival: float = field(default_factory=time.monotonic)
    taken: int = 0  # How many of its rows have gone to a run.
    finished: int = 0
    results: dict[int, list[Any]] = field(default_factory=dict)  # By their first row.
    has_failed: bool = False


@dataclass(frozen=True)
class _Piece:
    request: _Request
    start: int
    stop: int


@dataclass(eq=False)
class _Group:
    requests: collections.deque[_Request] = field(default_factory=collections.deque)
    rows: int = 0


class Batcher:
    """Takes requests from any number of threads, and runs them in batches on one or more engines.

    A batch starts once it has `max_batch` rows, or has kept a free engine for `timeout` seconds.
    With no timeout it waits up to 1 ms, and only for as many requests as there were at the end of
    the last run, so a caller that is alone never waits.

    `input_axes` and `output_axes` give the batch axis of tensors by name, or None for one with no
    rows. Requests are merged, split and padded only if the build proved that the model keeps rows
    apart along those axes, or if `independent` vouches for it. `on_batch` hears how many requests
    were in each run that succeeded, and its seconds.
    """

    def __init__(
        self,
        engines: Engine | Sequence[Engine],
        *,
        max_batch: int | None = None,
        timeout: float | None = None,
        input_axes: Axes | None = None,
        output_axes: Axes | None = None,
        independent: bool | None = None,
        on_batch: Callable[[int, float], object] | None = None,
    ) -> None:
        self.engines = list(engines) if isinstance(engines, Sequence) else [engines]
        if not self.engines or not all(isinstance(engine, Engine) for engine in self.engines):
            raise OptionError("a batcher takes an engine, or a list of them")
        if len({(engine.inputs, engine.outputs) for engine in self.engines}) > 1:
            raise OptionError("a batcher's engines must all have the same inputs and outputs")
        self._adapts = timeout is None
        timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
        self.timeout = seconds("timeout", timeout, 0, threading.TIMEOUT_MAX - 1)
        manifest = self.engines[0].image.manifest
        self._layout = layout = Layout(manifest, input_axes or {}, output_axes or {}, independent)
        self.independent = layout.is_independent
        usual = max(_DEFAULT_BATCH, layout.least)
        wanted = usual if max_batch is None else positive("max_batch", max_batch)
        self.max_batch = int(min(wanted, layout.most))
        self._on_batch = of_type("on_batch", on_batch, Callable | None, "a function")
        self._reset()
        _batchers.add(self)

    def _reset(self) -> None:
        self._changed = Condition()
        self._groups: dict[Hashable, _Group] = {}
        self._unserved = list(self.engines)
        self._futures: dict[concurrent.futures.Future[Outputs], _Request] = {}
        self._running: dict[Future[None], list[_Piece]] = {}
        self._expected = math.inf  # With this many requests in hand, no more are waited for.

    def run(self, inputs: Any) -> Outputs:
        """The outputs for these rows alone. Inputs may have any form that `Engine.run` takes."""
        future = self.submit(inputs)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, nobody wants the rest.

    def submit(self, inputs: Any) -> Future[Outputs]:
        """Like `run`, but any error is the future's. Leave the inputs alone until it is done."""
        future: Future[Outputs] = Future()
        try:
            request = _Request(self._layout.accept(inputs), future)
        except Error as error:
            future.set_exception(error)
            return future
        future.add_done_callback(self._stop_unwanted)
        with self._changed:
            while self._unserved:
                work = (self._unserved[-1], cores.available())
                threading.Thread(None, self._serve, _THREAD_NAME, work, daemon=True).start()
                self._unserved.pop()
            self._futures[future] = request
            group = self._groups.setdefault(request.rows.key, _Group())
            group.requests.append(request)
            group.rows += request.rows.count
            if len(group.requests) == 1 or self._is_full(group):
                self._changed.notify_all()
        return future

    def _serve(self, engine: Engine, own_cores: frozenset[int]) -> None:
        os.sched_setaffinity(0, own_cores)  # Its maker may have been bound to a few of them.
        while pieces := self._next_batch(engine):
            self._run(engine, pieces)
            del pieces

    def _next_batch(self, engine: Engine) -> list[_Piece]:
        """Wait for a batch that is due. With none in sight, give the engine back."""
        # Callers that have just been answered get the timeout to come back. Without that, they
        # would stay out of step with those that waited, and batches would stay small.
        free_since = time.monotonic()
        with self._changed:
            while self._groups or self._changed.wait_for(lambda: self._groups, _LINGER_SECONDS):
                group = min(self._groups.values(), key=self._due)
                if (left := self._due(group, free_since) - time.monotonic()) <= 0:
                    return self._take(group)
                self._changed.wait(left)
            self._unserved.append(engine)
            return []

    def _is_full(self, group: _Group) -> bool:
        has_everyone = len(self._futures) >= self._expected
        return has_everyone or group.rows >= self.max_batch or group.requests[0].rows.key is None

    def _due(self, group: _Group, free_since: float = -math.inf) -> float:
        arrival = group.requests[0].arrival
        return arrival if self._is_full(group) else max(arrival, free_since) + self.timeout

    def _take(self, group: _Group) -> list[_Piece]:
        key = group.requests[0].rows.key
        pieces, room = [], 1 if key is None else self.max_batch
        while group.requests and room:
            request = group.requests[0]
            rows = min(request.rows.count - request.taken, room)
            pieces.append(_Piece(request, request.taken, request.taken + rows))
            request.taken += rows
            group.rows -= rows
            room -= rows
            if request.taken == request.rows.count:
                group.requests.popleft()
        if not group.requests:
            del self._groups[key]
        return pieces

    def _skips(self, piece: _Piece) -> bool:
        if piece.request.future.cancelled():
            self._fail(piece.request, Error())
        return piece.request.has_failed

    def _stop_unwanted(self, future: concurrent.futures.Future[Outputs]) -> None:
        """Stop each run in which every request is cancelled."""
        if future.cancelled():
            self._withdraw(future)
            for batch, pieces in self._running.copy().items():
                if all(piece.request.future.cancelled() for piece in pieces):
                    batch.cancel()

    def _withdraw(self, future: concurrent.futures.Future[Outputs]) -> None:
        """Free a waiting request at once, or they would pile up behind a long run."""
        with self._changed:
            request = self._futures.get(future)
            if request is None or (group := self._groups.get(request.rows.key)) is None:
                return
            if request in group.requests:
                group.requests.remove(request)
                group.rows -= request.rows.count - request.taken
                if not group.requests:
                    del self._groups[request.rows.key]
                self._fail(request, Error())

    def _run(self, engine: Engine, pieces: list[_Piece]) -> None:
        batch: Future[None] = Future()
        self._running[batch] = pieces  # Before the check, so that no cancel falls in between.
        try:
            if not (pieces := [x for x in pieces if not self._skips(x)]):
                return
            self._running[batch] = pieces
            start = time.perf_counter()
            with tracing.span("batch"):
                parts = [(x.request.rows, x.start, x.stop) for x in pieces]
                results = self._layout.run(lambda x: engine._run(x, None, None, batch), parts)
            if self._adapts:
                self._expected = len(self._futures)
            if self._on_batch:
                self._on_batch(len(pieces), time.perf_counter() - start)
        except BaseException as error:
            if len(pieces) == 1:
                self._fail(pieces[0].request, error)
                return
        else:
            for piece, result in zip(pieces, results, strict=True):
                self._deliver(piece, result)
            return
        finally:
            del self._running[batch]
        # Halving finds a bad request in a few runs, and gives all the others their answers.
        self._run(engine, pieces[: len(pieces) // 2])
        self._run(engine, pieces[len(pieces) // 2 :])

    def _deliver(self, piece: _Piece, result: list[Any]) -> None:
        request = piece.request
        with self._changed:
            request.results[piece.start] = result
            request.finished += piece.stop - piece.start
            if request.finished < request.rows.count or request.has_failed:
                return
            del self._futures[request.future]
        in_order = [request.results[start] for start in sorted(request.results)]
        request.future.perform(lambda: self._layout.joined(in_order))

    def _fail(self, request: _Request, error: BaseException) -> None:
        with self._changed:
            if request.has_failed:
                return
            request.has_failed = True
            del self._futures[request.future]
        request.future.fail(error)


_batchers: weakref.WeakSet[Batcher] = weakref.WeakSet()


@atexit.register
def _finish() -> None:
    """As on streams, requests are answered before the interpreter exits, unless Ctrl-C ended it."""
    if streams.was_interrupted():
        for batcher in list(_batchers):
            for future in batcher._futures.copy():
                future.cancel()
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()


def _after_fork() -> None:
    for batcher in _batchers:
        for request in list(batcher._futures.values()):
            abandon(request.future)
        batcher._reset()


os.register_at_fork(after_in_child=_after_fork)
