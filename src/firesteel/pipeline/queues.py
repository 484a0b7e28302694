"""The bounded queues between stages. One lock guards all those of a run."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from firesteel.pipeline.report import Failure, StageLoad
from firesteel.pipeline.stages import Item, Stage, joined


class Stopped(BaseException):
    """It unwinds a worker whose run is closed, past any handler of a user's errors."""


@dataclass(frozen=True)
class End:
    """The last thing in a queue. It stays there, so that each worker sees it."""

    error: BaseException | None = None


@dataclass(slots=True)
class Cell:
    """A worker takes its place in line as it takes its item, so results keep their order."""

    content: Item | End | None = None


@dataclass(eq=False)
class Queue:
    writer: Port
    reader: Port
    capacity: int
    cells: deque[Cell] = field(default_factory=deque)

    @property
    def head(self) -> Item | End | None:
        return self.cells[0].content if self.cells else None

    @property
    def has_room(self) -> bool:
        if len(self.cells) < self.capacity:
            return True
        # While a join waits for a branch that is filling a batch, the others must let items by.
        # That branch's own queues are then the bound.
        return self.reader.joins and any(not other.cells for other in self.reader.inputs)


class Port:
    """A stage's ends of its queues during one run, and its account of the time."""

    def __init__(
        self, stage: Stage, name: str, lock: threading.Lock, report: Callable[[Failure], None]
    ) -> None:
        self.stage, self.name, self.report, self.joins = stage, name, report, len(stage.inputs) > 1
        self.inputs: list[Queue] = []
        self.outputs: list[Queue] = []
        self.changed = threading.Condition(lock)
        self.is_stopped = False
        self.ending = End()  # What it will pass on.
        self._items, self._start = 0, time.monotonic()
        # For each worker: what it is doing, and since when.
        self._doing: dict[int, tuple[str, float]] = {}
        self._seconds = {"busy": 0.0, "starved": 0.0, "blocked": 0.0, "done": 0.0}

    def _now(self, state: str) -> None:
        worker, now = threading.get_ident(), time.monotonic()
        before, since = self._doing.get(worker, ("done", now))
        self._seconds[before] += now - since
        self._doing[worker] = state, now

    def mark(self, state: str) -> None:
        with self.changed:
            self._now(state)

    def load(self, now: float) -> StageLoad:
        with self.changed:
            seconds = dict(self._seconds)
            for state, since in self._doing.values():
                seconds[state] += max(now - since, 0)
        whole = max(now - self._start, 1e-9) * self.stage.workers
        shares = (min(seconds[state] / whole, 1) for state in ("busy", "starved", "blocked"))
        return StageLoad(self.name, self.stage.workers, self._items, seconds["busy"], *shares)

    def _wait(self, obstacle: Callable[[], str | None], deadline: float = math.inf) -> bool:
        while not self.is_stopped and (state := obstacle()):
            if (left := deadline - time.monotonic()) <= 0:
                if not all(queue.cells for queue in self.outputs):
                    break
                left = math.inf
            self._now(state)
            self.changed.wait(min(left, threading.TIMEOUT_MAX))
            self._now("busy")
        if self.is_stopped:
            raise Stopped
        return obstacle() is None

    def _starved(self) -> str | None:
        heads = [queue.head for queue in self.inputs]
        has_failed = any(isinstance(head, End) and head.error is not None for head in heads)
        return "starved" if None in heads and not has_failed else None

    def _blocked(self) -> str | None:
        return None if all(queue.has_room for queue in self.outputs) else "blocked"

    def _take(self, queues: list[Queue]) -> Item | None:
        if ends := [head for queue in queues if isinstance(head := queue.head, End)]:
            self.ending = max(ends, key=lambda end: end.error is not None)
            return None
        items = [
            head for queue in queues if isinstance(head := queue.cells.popleft().content, Item)
        ]
        for queue in queues:
            queue.writer.changed.notify_all()
        return joined(items) if len(items) > 1 else items[0]

    def _reserve(self) -> Cell:
        cell = Cell()
        for queue in self.outputs:
            queue.cells.append(cell)
        return cell

    def _fill(self, cell: Cell, content: Item | End) -> None:
        cell.content = content
        self._items += isinstance(content, Item) and content.is_live
        for queue in self.outputs:
            queue.reader.changed.notify_all()

    def get(self, deadline: float = math.inf) -> Item | None:
        """The next item, or None at the end. It is None past the deadline too, but only once a
        reader has nothing left to take: until then, no item would gain from the haste."""
        with self.changed:
            return self._take(self.inputs) if self._wait(self._starved, deadline) else None

    def __iter__(self) -> Iterator[Item]:
        return iter(self.get, None)

    def get_any(self) -> Item | None:
        """The next item of any input, or None once all have ended or one has failed."""
        with self.changed:
            while self.inputs and self.ending.error is None:
                self._wait(lambda: None if any(q.head for q in self.inputs) else "starved")
                queue = next(queue for queue in self.inputs if queue.head)
                self.inputs.remove(queue)
                if (item := self._take([queue])) is not None:
                    self.inputs.append(queue)  # Last, so that each has its turn.
                    self._items += item.is_live
                    return item
            return None

    def put(self, item: Item) -> None:
        with self.changed:
            self._wait(self._blocked)
            self._fill(self._reserve(), item)

    def claim(self) -> tuple[Item, Cell] | None:
        """The next item, and the place for its result."""
        with self.changed:
            self._wait(lambda: self._starved() or self._blocked())
            return None if (item := self._take(self.inputs)) is None else (item, self._reserve())

    def fill(self, cell: Cell, item: Item) -> None:
        with self.changed:
            self._fill(cell, item)

    def failed(self, item: Item, error: Exception) -> Item:
        """What goes on in the place of an item that raised, if the stage skips such errors."""
        if not isinstance(error, self.stage.skips):
            if isinstance(error, StopIteration):  # The loop would take it for the end.
                error, cause = RuntimeError("a function raised StopIteration"), error
                error.__cause__ = cause
            error.add_note(f"The pipeline's stage {self.name!r} was working on {item.name!r}.")
            raise error
        self.report(Failure(item.name, self.name, str(error) or type(error).__name__))
        return item.dropped()

    def finish(self, error: BaseException | None = None, cell: Cell | None = None) -> None:
        """End the outputs, at `cell` or after all else. An error thus arrives in its turn."""
        with self.changed:
            self._fill(cell or self._reserve(), self.ending if error is None else End(error))
            self.stop()

    def stop(self) -> None:
        """With the lock held: read no more, and hold up no writer that others still read."""
        self.is_stopped = True
        self.changed.notify_all()
        for queue in self.inputs:
            if queue in queue.writer.outputs:
                queue.writer.outputs.remove(queue)
            queue.cells.clear()
            queue.writer.changed.notify_all()
            if not (queue.writer.outputs or queue.writer.is_stopped):
                queue.writer.stop()
