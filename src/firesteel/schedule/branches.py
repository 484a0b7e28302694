"""Which launches may run side by side, on a device that has several streams.

Only the launches between two steps of another kind are compared. The memory planner then keeps
those that may overlap out of each other's slots.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from firesteel.schedule.plan import Buffer, Launch, Require, Step, Turn, bodies

# A fork and a join cost about as much as a small launch, as neither can start early.
_LEAST_NEIGHBOURS = 2


def turns(steps: Sequence[Step], streams: int) -> dict[Launch, Turn]:
    found: dict[Launch, Turn] = {}
    stretch: list[Launch] = []
    for step in [*steps, None]:
        if isinstance(step, Launch):
            stretch.append(step)
        elif not isinstance(step, Require):
            found.update(zip(stretch, _share_out(stretch, streams), strict=True))
            stretch = []
            for body in bodies(step) if step else ():
                found |= turns(body, streams)
    return found


def _memory(buffer: Buffer) -> Hashable:
    """Buffers that have blocks of their own share them by rules that only a run resolves."""
    return buffer if buffer.block is None else "blocks"


def _needs(launches: Sequence[Launch]) -> list[int]:
    """For each, a mask of the earlier ones that it must follow."""
    writers: dict[Hashable, int] = defaultdict(int)
    readers: dict[Hashable, int] = defaultdict(int)
    masks = []
    for n, launch in enumerate(launches):
        written, read = launch.buffers[: launch.written], launch.buffers[launch.written :]
        mask = 0
        for buffer in read:
            mask |= writers[_memory(buffer)]
        for buffer in written:
            mask |= readers[_memory(buffer)]
            # Any other writers of a buffer fill the separate parts of a concatenation.
            if launch.kernel.is_ordered or buffer.block is not None:
                mask |= writers[_memory(buffer)]
        for masks_by_memory, buffers in ((writers, written), (readers, read)):
            for buffer in buffers:
                masks_by_memory[_memory(buffer)] |= 1 << n
        masks.append(mask)
    return masks


def _closed(mask: int, ancestors: Sequence[int]) -> tuple[int, list[int]]:
    """Some launches with all that those follow, and the fewest of them that imply the rest."""
    everything, nearest = 0, []
    while rest := mask & ~everything:
        nearest.append(n := rest.bit_length() - 1)
        everything |= ancestors[n] | 1 << n
    return everything, nearest


def _neighbours(needs: Sequence[int]) -> list[int]:
    """With how many others each launch could overlap."""
    ancestors: list[int] = []
    descendants, parents = [0] * len(needs), []
    for mask in needs:
        everything, nearest = _closed(mask, ancestors)
        ancestors.append(everything)
        parents.append(nearest)
    for n in reversed(range(len(needs))):
        for parent in parents[n]:
            descendants[parent] |= descendants[n] | 1 << n
    pairs = zip(ancestors, descendants, strict=True)
    return [len(needs) - 1 - (before | after).bit_count() for before, after in pairs]


def _share_out(launches: Sequence[Launch], streams: int) -> Iterator[Turn]:
    needs = _needs(launches)
    ancestors: list[int] = []
    last = [-1] * streams  # The latest launch on each stream.
    alone = 0  # The latest launch that overlaps with none, as a mask.
    for n, (mask, neighbours) in enumerate(zip(needs, _neighbours(needs), strict=True)):
        mask |= alone
        if neighbours < _LEAST_NEIGHBOURS:
            mask, alone = (1 << n) - 1, 1 << n
        follows, _ = _closed(mask, ancestors)
        # A stream whose work it follows anyway costs nothing, and else the longest idle is best.
        done = [tail for tail in last if tail >= 0 and follows >> tail & 1]
        stream = last.index(max(done) if done else min(last))
        if last[stream] >= 0:
            mask |= 1 << last[stream]
        follows, nearest = _closed(mask, ancestors)
        ancestors.append(follows)
        last[stream] = n
        yield Turn(launches[0], n, stream, follows, tuple(n - x for x in nearest))
