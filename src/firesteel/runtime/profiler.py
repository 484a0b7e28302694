"""Where the time goes: totals for each kernel and layer, and a timeline that Perfetto opens."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from firesteel.arguments import of_type
from firesteel.errors import OptionError
from firesteel.format import abi, container
from firesteel.format.abi import Run
from firesteel.format.manifest import Launch, Program
from firesteel.runtime import native, tracing

if TYPE_CHECKING:
    from firesteel.runtime.context import Context

_NANOSECOND = 1e-9
_Span = tuple[str, str, int | str, int, int, dict[str, str]]
"""A name, a category, a thread or a stream, a start, an end, and details."""


@dataclass(frozen=True)
class Timing:
    """The launches of one kernel, or of one layer. Times are in seconds."""

    name: str
    detail: str  # A kernel's result, or a layer's operators.
    calls: int
    total: float
    minimum: float
    maximum: float
    operations: float  # In all calls, as the direct method would count them.
    bytes: float  # Read and written in all calls, each counted once in a call.

    @property
    def mean(self) -> float:
        return self.total / self.calls


class _Record:
    """One program's launches: calls and nanoseconds for each site, and the first log entries."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.calls, self.total, self.most = np.zeros((3, len(program.launches)), np.int64)
        self.least = np.full(len(program.launches), np.iinfo(np.int64).max)
        self.work = np.zeros((len(program.launches), 2))
        self.entries: list[np.ndarray] = []

    def add(self, entries: np.ndarray) -> None:
        sites, _, _, start, end = entries[entries[:, 1] == 0].T
        np.add.at(self.calls, sites, 1)
        for combine, column in (
            (np.add, self.total),
            (np.minimum, self.least),
            (np.maximum, self.most),
        ):
            combine.at(column, sites, end - start)


class Profiler:
    """Inside its `with` block, it records every engine's runs, on every thread and stream.

    The totals cover everything. The timeline keeps only the first `max_events` events.
    """

    def __init__(self, max_events: int = 1_000_000) -> None:
        self._room, self.dropped_events = of_type("max_events", max_events, Real, "a number"), 0
        self._lock = threading.Lock()
        self._records: dict[int, _Record] = {}
        self._calls: list[_Span] = []
        self._threads: dict[int, str] = {}

    def __enter__(self) -> Self:
        if tracing.profiler is not None:
            raise OptionError("another profiler is already recording")
        tracing.profiler = self
        return self

    def __exit__(self, *_: object) -> None:
        tracing.profiler = None

    def _admit(self, events: int) -> int:
        taken = int(max(min(events, self._room), 0))
        self._room -= taken
        self.dropped_events += events - taken
        return taken

    def add_call(self, name: str, stream: str | None, start: int, end: int) -> None:
        with self._lock:
            self._threads[threading.get_ident()] = threading.current_thread().name
            if self._admit(1):
                self._calls.append((name, "call", stream or threading.get_ident(), start, end, {}))

    @contextmanager
    def watching(self, context: Context) -> Iterator[None]:
        """Have a context's device log its launches."""
        state, log = context.state, np.empty((abi.LOG_ENTRIES, len(abi.LOG_FIELDS)), np.int64)

        def empty_log() -> None:
            entries, state[Run.LOGGED] = log[: state[Run.LOGGED]], 0
            with self._lock:
                record = self._record(context.program)
                record.add(entries)
                if kept := self._admit(len(entries)):
                    record.entries.append(entries[:kept].copy())

        work = np.zeros((len(context.program.launches), 2), np.int64)
        state[Run.LOG], state[Run.WORK] = native.address_of(log), native.address_of(work)
        context.host.on_check_in = empty_log
        try:
            yield
        finally:
            state[Run.LOG], state[Run.WORK], context.host.on_check_in = 0, 0, None
            empty_log()
            with self._lock:
                self._record(context.program).work += work

    def _record(self, program: Program) -> _Record:
        if id(program) not in self._records:  # A program is far too large to hash at every run.
            self._records[id(program)] = _Record(program)
        return self._records[id(program)]

    def launch_seconds(self, program: Program) -> list[float]:
        """The total for each of `program.launches`."""
        with self._lock:
            return (self._record(program).total * _NANOSECOND).tolist()

    def kernels(self) -> list[Timing]:
        """A row for each compiled kernel, the slowest first. Equal layers share a kernel."""
        return self._grouped(lambda launch: (f"{launch.kind} #{launch.kernel}", launch.result))

    def layers(self) -> list[Timing]:
        """A row for each layer of the model, or each group that was fused, the slowest first."""
        return self._grouped(_layer_names)

    def _grouped(self, describe: Callable[[Launch], tuple[str, str]]) -> list[Timing]:
        rows = []
        with self._lock:
            for record in self._records.values():
                groups: dict[tuple[str, str], list[int]] = {}
                for site in np.flatnonzero(record.calls).tolist():
                    groups.setdefault(describe(record.program.launches[site]), []).append(site)
                for key, sites in groups.items():
                    times = (
                        record.total[sites].sum(),
                        min(record.least[sites]),
                        max(record.most[sites]),
                    )
                    seconds = (int(time) * _NANOSECOND for time in times)
                    calls, work = int(record.calls[sites].sum()), record.work[sites].sum(0).tolist()
                    rows.append(Timing(*key, calls, *seconds, *work))
        return sorted(rows, key=lambda row: -row.total)

    def timeline(self) -> dict[str, Any]:
        """The events in Chrome's trace format, with a track for each thread and each stream."""
        with self._lock:
            spans = self._calls.copy()
            for record in self._records.values():
                spans += _kernel_spans(record)
            threads = dict(self._threads)
        origin = min((span[3] for span in spans), default=0)
        tracks: dict[Hashable, int] = {}
        events = [
            {
                "ph": "X",
                "name": name,
                "cat": category,
                "pid": 1,
                "tid": tracks.setdefault(track, len(tracks) + 1),
                "ts": (start - origin) / 1000,
                "dur": (end - start) / 1000,
                "args": details,
            }
            for name, category, track, start, end, details in sorted(spans, key=lambda s: s[3])
        ]
        for track, number in tracks.items():
            name = threads.get(track, f"worker {number}") if isinstance(track, int) else track
            label = {"ph": "M", "name": "thread_name", "pid": 1, "tid": number}
            events.append({**label, "args": {"name": name}})
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        with container.replacing(path) as file:
            file.write(json.dumps(self.timeline()).encode())


def _layer_names(launch: Launch) -> tuple[str, str]:
    names = " + ".join(name or operator for name, operator in launch.layers)
    return names or f"({launch.kind})", " + ".join(operator for _, operator in launch.layers)


def _kernel_spans(record: _Record) -> Iterable[_Span]:
    labels = [
        (launch.kind, {"layers": _layer_names(launch)[0], "result": launch.result})
        for launch in record.program.launches
    ]
    for entries in record.entries:
        for site, _, thread, start, end in entries.tolist():
            yield labels[site][0], "kernel", thread, start, end, labels[site][1]
