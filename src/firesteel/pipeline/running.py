"""A pipeline in motion: its threads, and the loop that takes its results."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from firesteel.arguments import positive
from firesteel.pipeline.queues import Port, Queue, Stopped
from firesteel.pipeline.report import Failure, Report
from firesteel.pipeline.stages import Item, Stage

Progress: TypeAlias = Callable[[int, int | None], object]
"""It hears how many items are done, and the total if that is known."""

# A source may be waiting for a camera or a socket, which nothing here can interrupt.
_SOURCE_SECONDS = 1
_log = logging.getLogger("firesteel.pipeline")


class Run:
    """An iterator of `Item`s, in the source's order. Closing it or dropping it stops the stages."""

    def __init__(self, ends: Sequence[Stage], queue: int, progress: Progress | bool) -> None:
        depth, lock, failures = positive("queue", queue), threading.Lock(), list[Failure]()

        def report(failure: Failure) -> None:
            failures.append(failure)
            _log.warning("%s", failure)

        ports: dict[Stage, Port] = {}
        names = Counter[str]()
        for stage in _in_order(Stage("your loop", tuple(ends), ()), {}):
            names[stage.name] += 1
            name = stage.name + (f" {names[stage.name]}" if names[stage.name] > 1 else "")
            ports[stage] = port = Port(stage, name, lock, report)
            for source in stage.inputs:
                port.inputs.append(Queue(ports[source], port, depth + source.workers - 1))
                ports[source].outputs.append(port.inputs[-1])
        *working, self._own = self._ports = list(ports.values())
        self._own.joins, self._failures = False, failures
        totals = [_total(end) for end in ends]
        self._total = None if None in totals else sum(filter(None, totals))
        self._done, self._start, self._final = 0, time.monotonic(), list[Report]()
        cleanup = contextlib.ExitStack()
        self._progress = progress if callable(progress) else cleanup.enter_context(_bar(progress))
        threads: list[tuple[threading.Thread, Stage]] = []
        cleanup.callback(_stop, self._ports, threads)
        self._close = weakref.finalize(self, cleanup.close)
        for port in working:
            for _ in range(port.stage.workers):
                name = f"firesteel pipeline: {port.name}"
                thread = threading.Thread(target=_work, args=[port], name=name, daemon=True)
                thread.start()
                threads.append((thread, port.stage))

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Run:
        return self

    def __next__(self) -> Item:
        try:
            while (item := self._own.get_any()) is not None:
                self._done += item.count
                self._progress(self._done, self._total)
                if item.is_live:
                    self._own.mark("busy")
                    return item
        except Stopped:
            raise StopIteration from None
        except BaseException:
            self.close()
            raise
        self.close()
        raise self._own.ending.error or StopIteration

    def close(self) -> None:
        """Drop what is queued, and wait for each worker to finish the item that it has."""
        self._final = self._final or [self.report()]
        self._close()

    def report(self) -> Report:
        """Each stage's load and the skipped items, so far or in all."""
        if self._final:
            return self._final[0]
        now = time.monotonic()
        loads = tuple(port.load(now) for port in self._ports)
        return Report(now - self._start, loads[-1].items, loads, tuple(self._failures))


def _in_order(last: Stage, found: dict[Stage, None]) -> dict[Stage, None]:
    """Add each stage after those that it reads."""
    if last not in found:
        for stage in last.inputs:
            _in_order(stage, found)
        found[last] = None
    return found


def _total(end: Stage) -> int | None:
    return None if "split" in dict(end.level) else end.source.total


def _work(port: Port) -> None:
    stage, cell = port.stage, None
    port.mark("busy")
    try:
        if stage.stream is not None:
            with contextlib.closing(stage.stream(port)) as items:
                for item in items:
                    port.put(item)
        while stage.each is not None and (claimed := port.claim()):
            item, cell = claimed
            try:
                item = stage.each(item) if item.is_live else item
            except Exception as error:
                item = port.failed(item, error)
            port.fill(cell, item)
            cell = None
        port.finish()
    except Stopped:
        pass
    except BaseException as error:
        port.finish(error, cell)
    port.mark("done")


def _stop(ports: Sequence[Port], threads: Sequence[tuple[threading.Thread, Stage]]) -> None:
    # The collector may call this on a worker, even one that holds the lock.
    if any(thread is threading.current_thread() for thread, _ in threads):
        threading.Thread(target=_stop, args=[ports, threads], daemon=True).start()
        return
    with ports[0].changed:
        for port in ports:
            port.stop()
    for thread, stage in threads:
        thread.join(None if stage.inputs else _SOURCE_SECONDS)


@contextlib.contextmanager
def _bar(is_wanted: bool) -> Iterator[Progress]:
    if not (is_wanted and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
