"""Where each buffer lives. Temporaries share an arena by liveness, whatever their sizes.

A list of steps falls into segments at each step that binds a symbol, since only then are the next
sizes known. Each segment checks its guards, and then sizes an arena for the buffers born in it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from firesteel import symbolic
from firesteel.schedule.plan import (
    Allocate,
    Branch,
    Buffer,
    Launch,
    Plan,
    ReadSize,
    Repeat,
    Require,
    Step,
    Turn,
    bodies,
    touches,
    walk,
)
from firesteel.symbolic import Dim

ALIGNMENT = 128  # A GPU's cache line, and two of a CPU's.
_LONGEST_CHAIN = 16


@dataclass(eq=False)
class _Slot:
    """A stretch of an arena, which one buffer uses after another."""

    buffers: list[Buffer] = field(default_factory=list)
    typical_bytes: int = 0

    @property
    def bytes(self) -> Dim:
        sizes = dict.fromkeys(buffer.bytes for buffer in self.buffers)
        largest = _largest(sorted(sizes, key=symbolic.hint, reverse=True))
        return symbolic.ceil_div(largest, ALIGNMENT) * ALIGNMENT


def _largest(sizes: Sequence[Dim]) -> Dim:
    """Many sizes make a tree, as a chain of them would nest too deeply."""
    if len(sizes) <= _LONGEST_CHAIN:
        return functools.reduce(symbolic.maximum, sizes)
    return symbolic.maximum(_largest(sizes[: len(sizes) // 2]), _largest(sizes[len(sizes) // 2 :]))


def plan_memory(plan: Plan) -> None:
    """Add the steps that allocate."""
    plan.steps = _scope(plan, plan.steps, set())


def _scope(plan: Plan, steps: Sequence[Step], placed: set[Buffer]) -> list[Step]:
    last_use = {b: step for step in steps for inner in walk([step]) for b in touches(inner)}
    dying: dict[Step, list[Buffer]] = defaultdict(list)
    for buffer, step in last_use.items():
        dying[step].append(buffer)
    turns: dict[Buffer, list[Turn]] = defaultdict(list)
    for launch in (x for x in steps if isinstance(x, Launch) and x in plan.turns):
        for buffer in launch.buffers:
            turns[buffer].append(plan.turns[launch])
    own, result = list[Buffer](), list[Step]()
    for segment in _segments(steps):
        slots: dict[Buffer, _Slot] = {}
        free = _Free()
        work: list[Step] = []
        for step in segment:
            for buffer in dict.fromkeys(touches(step)):
                if buffer in placed or buffer.is_external or buffer.data is not None:
                    continue
                placed.add(buffer)
                own.append(buffer)
                if buffer.block is None:
                    slots[buffer] = free.take(buffer, turns)
                else:
                    end = buffer.offset + buffer.bytes
                    work.append(Allocate(buffer.block, end, buffer.offset, {buffer: buffer.offset}))
            for body in bodies(step):
                body[:] = _scope(plan, body, placed)
            free.add(slots[buffer] for buffer in dying[step] if buffer in slots)
            work.append(step)
        result += [step for step in work if isinstance(step, Require)]
        result += [_arena(plan, list(dict.fromkeys(slots.values())))] if slots else []
        result += [step for step in work if not isinstance(step, Require)]
    placed.difference_update(own)
    return result


def _segments(steps: Sequence[Step]) -> list[list[Step]]:
    segments: list[list[Step]] = [[]]
    for step in steps:
        segments[-1].append(step)
        if isinstance(step, ReadSize | Repeat) or (isinstance(step, Branch) and step.sizes):
            segments.append([])
    return segments


class _Free:
    """The slots that hold no live buffer, by their typical size."""

    def __init__(self) -> None:
        self.by_size: dict[int, dict[_Slot, int]] = defaultdict(dict)  # With when each was freed.
        self.clock = itertools.count()

    def add(self, slots: Iterable[_Slot]) -> None:
        for slot in slots:
            self.by_size[slot.typical_bytes][slot] = next(self.clock)

    def take(self, buffer: Buffer, turns: Mapping[Buffer, list[Turn]]) -> _Slot:
        """The slot nearest in size. Of equals, the latest freed, which is still in cache."""
        size = symbolic.hint(buffer.bytes)

        def is_idle(slot: _Slot) -> bool:
            """On another stream, its last buffer may still be in use."""
            return not any(a.overlaps(b) for a in turns[buffer] for b in turns[slot.buffers[-1]])

        def distance(slot: _Slot) -> tuple[int, int]:
            return abs(slot.typical_bytes - size), -self.by_size[slot.typical_bytes][slot]

        latest = (next(filter(is_idle, reversed(slots)), None) for slots in self.by_size.values())
        slot = min(filter(None, latest), key=distance, default=_Slot())
        self.by_size[slot.typical_bytes].pop(slot, None)
        if not self.by_size[slot.typical_bytes]:
            del self.by_size[slot.typical_bytes]
        slot.buffers.append(buffer)
        slot.typical_bytes = max(slot.typical_bytes, size)
        return slot


def _arena(plan: Plan, slots: Sequence[_Slot]) -> Allocate:
    """Each buffer lies in the middle of its slot. Threads share out a tensor in order, so each half
    of a slot then stays with the same cores, whatever the sizes. A store to a line that a distant
    core holds is slow."""
    offsets: dict[Buffer, Dim] = {}
    end: Dim = 0
    for slot in slots:
        size = slot.bytes
        for buffer in slot.buffers:
            offsets[buffer] = end + (size - buffer.bytes) // (2 * ALIGNMENT) * ALIGNMENT
        end += size
    plan.blocks += 1
    return Allocate(plan.blocks - 1, end, 0, offsets)
