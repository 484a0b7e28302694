"""Where each buffer lives. Temporaries share an arena by liveness, whatever their sizes.

A list of steps falls into segments at each step that binds a symbol, since only then are the next
sizes known. Each segment checks its guards, and then sizes an arena for the buffers born in it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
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


@dataclass(eq=False)
class _Slot:
    """A stretch of an arena, which one buffer uses after another."""

    buffers: list[Buffer] = field(default_factory=list)
    typical_bytes: int = 0

    @property
    def bytes(self) -> Dim:
        sizes = dict.fromkeys(buffer.bytes for buffer in self.buffers)
        largest = functools.reduce(symbolic.maximum, sorted(sizes, key=symbolic.hint, reverse=True))
        return symbolic.ceil_div(largest, ALIGNMENT) * ALIGNMENT


def plan_memory(plan: Plan) -> None:
    """Add the steps that allocate."""
    plan.steps = _scope(plan, plan.steps, set())


def _scope(plan: Plan, steps: Sequence[Step], outer: set[Buffer]) -> list[Step]:
    last_use = {b: step for step in steps for inner in walk([step]) for b in touches(inner)}
    dying: dict[Step, list[Buffer]] = defaultdict(list)
    for buffer, step in last_use.items():
        dying[step].append(buffer)
    turns: dict[Buffer, list[Turn]] = defaultdict(list)
    for launch in (x for x in steps if isinstance(x, Launch) and x in plan.turns):
        for buffer in launch.buffers:
            turns[buffer].append(plan.turns[launch])
    placed, result = set(outer), list[Step]()
    for segment in _segments(steps):
        slots: dict[Buffer, _Slot] = {}
        free: list[_Slot] = []
        work: list[Step] = []
        for step in segment:
            for buffer in dict.fromkeys(touches(step)):
                if buffer in placed or buffer.is_external or buffer.data is not None:
                    continue
                placed.add(buffer)
                if buffer.block is None:
                    slots[buffer] = _take(free, buffer, turns)
                else:
                    end = buffer.offset + buffer.bytes
                    work.append(Allocate(buffer.block, end, buffer.offset, {buffer: buffer.offset}))
            for body in bodies(step):
                body[:] = _scope(plan, body, placed)
            free += [slots[buffer] for buffer in dying[step] if buffer in slots]
            work.append(step)
        result += [step for step in work if isinstance(step, Require)]
        result += [_arena(plan, list(dict.fromkeys(slots.values())))] if slots else []
        result += [step for step in work if not isinstance(step, Require)]
    return result


def _segments(steps: Sequence[Step]) -> list[list[Step]]:
    segments: list[list[Step]] = [[]]
    for step in steps:
        segments[-1].append(step)
        if isinstance(step, ReadSize | Repeat) or (isinstance(step, Branch) and step.sizes):
            segments.append([])
    return segments


def _take(free: list[_Slot], buffer: Buffer, turns: Mapping[Buffer, list[Turn]]) -> _Slot:
    """The free slot nearest in size. Of equals, the latest freed, which is still in cache."""
    size = symbolic.hint(buffer.bytes)
    # On another stream, a slot's last buffer may still be in use.
    idle = [
        slot
        for slot in free
        if not any(a.overlaps(b) for a in turns[buffer] for b in turns[slot.buffers[-1]])
    ]
    slot = min(reversed(idle), key=lambda slot: abs(slot.typical_bytes - size), default=_Slot())
    if slot in free:
        free.remove(slot)
    slot.buffers.append(buffer)
    slot.typical_bytes = max(slot.typical_bytes, size)
    return slot


def _arena(plan: Plan, slots: Sequence[_Slot]) -> Allocate:
    offsets: dict[Buffer, Dim] = {}
    end: Dim = 0
    for slot in slots:
        offsets.update(dict.fromkeys(slot.buffers, end))
        end += slot.bytes
    plan.blocks += 1
    return Allocate(plan.blocks - 1, end, 0, offsets)
