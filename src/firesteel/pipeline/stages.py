"""Items and stages, and the stages that regroup items.

No stage leaves a hole: an item that fails or is filtered out goes on, with no value. So the
branches of a pipeline always have the same items at the same positions, and a join only pairs them.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from firesteel.errors import DataError

if TYPE_CHECKING:
    from firesteel.pipeline.queues import Port

Items: TypeAlias = Generator["Item", None, None]


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """A value and where it came from: "photos/a.jpg", or "clip.mp4#7" for a part of something."""

    name: str
    value: Any = None
    short_name: str = field(default="", repr=False)  # Without the source's folder.
    is_live: bool = field(default=True, repr=False)
    members: tuple[Item, ...] = field(default=(), repr=False)  # Those in a batch.
    whole: Item | None = field(default=None, repr=False)  # Set on what follows its last part.

    def holding(self, value: Any) -> Item:
        return Item(self.name, value, self.short_name, self.is_live, self.members, self.whole)

    def dropped(self) -> Item:
        return replace(self, value=None, is_live=False)

    @property
    def count(self) -> int:
        """How much progress it stands for."""
        return sum(x.count for x in self.members) if self.members else int(self.whole is None)


@dataclass(frozen=True, eq=False)
class Stage:
    """It has either `each`, which any worker applies to a live item, or one worker's `stream`."""

    name: str
    inputs: tuple[Stage, ...]
    # The source, and each batch and split that its items are still inside: a kind and a token.
    level: tuple[tuple[str, object], ...]
    each: Callable[[Item], Item] | None = None
    stream: Callable[[Port], Items] | None = None
    workers: int = 1
    skips: tuple[type[Exception], ...] = ()  # The errors that cost one item, and not the run.
    total: int | None = None  # For a source, if it is known.
    paths: Sequence[Path] = ()  # For a source, the files that it lists.

    @property
    def source(self) -> Stage:
        return self.inputs[0].source if self.inputs else self


def batches(port: Port, size: int, timeout: float | None) -> Items:
    # A join holds whatever another branch made of the items that wait here, dead ones too.
    most_dead = 2 * size + 8
    for first in port:
        members, live = [first], int(first.is_live)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while 0 < live < size and len(members) - live < most_dead:
            if (item := port.get(deadline)) is None:
                break
            members.append(item)
            live += item.is_live
        name = first.name + (f" and {live - 1} more" if live > 1 else "")
        values, names = [x.value for x in members if x.is_live], [x.holding(None) for x in members]
        yield Item(name, values, first.short_name, live > 0, tuple(names))


def members_of(port: Port) -> Items:
    for batch in port:
        if not batch.is_live:
            yield from (x.dropped() for x in batch.members)
            continue
        count = sum(x.is_live for x in batch.members)
        if not isinstance(batch.value, Sized) or isinstance(batch.value, dict):
            found = f"a {type(batch.value).__name__}"
        else:
            found = str(len(batch.value))
        if found != str(count):
            raise DataError(
                f"the batch of {batch.name} needs {count} values in a list, not {found}"
            )
        values = iter(batch.value)
        yield from (x.holding(next(values)) if x.is_live else x for x in batch.members)


def parts_of(port: Port, split: Callable[[Any], Iterable[Any]]) -> Items:
    for item in port:
        whole = item.holding(None)
        try:
            for n, value in enumerate(split(item.value) if item.is_live else ()):
                yield Item(f"{item.name}#{n}", value, f"{item.short_name}#{n}")
        except Exception as error:
            whole = port.failed(item, error)
        yield Item(item.name, is_live=False, whole=whole)


def wholes(port: Port) -> Items:
    values: list[Any] = []
    for item in port:
        if item.whole is not None:
            yield item.whole.holding(values if item.whole.is_live else None)
            values = []
        elif item.is_live:
            values.append(item.value)


def joined(items: list[Item]) -> Item:
    dead = [x for x in items if not x.is_live]
    if not dead:
        return items[0].holding(tuple(x.value for x in items))
    wholes = [x.whole for x in dead if x.whole is not None and not x.whole.is_live]
    return replace(dead[0], whole=wholes[0]) if wholes else dead[0]
