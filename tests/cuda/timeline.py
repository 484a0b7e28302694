"""The memory and the work of simulated GPUs.

Work runs only when the host waits for it, so a missing wait reads stale bytes. Two pieces of work
that nothing orders may not touch the same byte, unless both only read it.
"""

import contextlib
import functools
import itertools
import time

import numpy as np

from firesteel.runtime import native

# Set in the address of device memory, which the host then cannot read.
_DEVICE_BIT = 1 << 60


class Allocation:
    """It starts full of NaNs. `device` is None for pinned memory."""

    def __init__(self, size, device):
        self.size, self.device, self.freed_at = size, device, None
        self.data = np.full(size + 256, 0xFF, np.uint8)
        start = -(-native.address_of(self.data) // 256) * 256
        self.address = start if device is None else start | _DEVICE_BIT


def on_host(address):
    return address & (_DEVICE_BIT - 1)


class Bytes:
    """A set of addresses."""

    def __init__(self):
        self.pieces = []

    @functools.cached_property
    def stretches(self):
        starts = np.concatenate([first for first, _ in self.pieces])
        ends = np.concatenate([first + size for first, size in self.pieces])
        order = np.argsort(starts)
        return starts[order], np.maximum.accumulate(ends[order])

    def meets(self, other):
        if not (self.pieces and other.pieces):
            return False
        (starts, ends), (their_starts, their_ends) = self.stretches, other.stretches
        before = np.searchsorted(starts, their_ends) - 1
        return bool(((before >= 0) & (ends[before] > their_starts)).any())


class Footprint:
    def __init__(self):
        self.read, self.write = Bytes(), Bytes()

    def clashes(self, other):
        pairs = (self.write, other.write), (self.write, other.read), (self.read, other.write)
        return any(mine.meets(theirs) for mine, theirs in pairs)


class Work:
    """It follows `after`. A kernel that starts early follows `early` too, once it has waited."""

    def __init__(self, timeline, name, device, action, after, early):
        self.timeline, self.name, self.device, self.action = timeline, name, device, action
        self.queued_at, self.ended_at, self.time = next(timeline.clock), None, None
        waiting = [x for x in (*after, *early) if x is not None and x.ended_at is None]
        self.early = set(early)
        self.follows = set(waiting).union(*(x.follows for x in waiting))
        self.before_wait, self.after_wait = Footprint(), Footprint()
        self.footprint = self.after_wait

    on_host = staticmethod(on_host)

    @contextlib.contextmanager
    def block(self):
        self.footprint = self.before_wait if self.early else self.after_wait
        yield
        assert self.footprint is self.after_wait, f"{self.name} starts early and never waits"

    def wait(self):
        self.footprint = self.after_wait

    def touch(self, kind, addresses, size, is_copy=False):
        if addresses.size:
            owner = self.timeline.owner(int(addresses.min()))
            assert owner and addresses.max() + size <= owner.address + owner.size, (
                f"{self.name} goes out of bounds"
            )
            assert (owner.freed_at or np.inf) > self.queued_at, f"{self.name} uses freed memory"
            assert is_copy or owner.device in (None, self.device), f"{self.name} uses another GPU"
            if kind != "atomic":
                getattr(self.footprint, kind).pieces.append((addresses.ravel(), size))

    def check(self, other):
        """Against work that has run before it."""
        mine = [self.before_wait, self.after_wait]
        if other.ended_at < self.queued_at or other in self.follows:
            mine = mine[: other in self.early and other.ended_at > self.queued_at]
        theirs = other.before_wait, other.after_wait
        assert not any(a.clashes(b) for a in mine for b in theirs), (
            f"{self.name} races with {other.name}"
        )


class Timeline:
    def __init__(self):
        self.clock, self.allocations = itertools.count(1), {}
        self.pending, self._recent = [], []
        # The names of each two pieces of work that were free to run at the same time.
        self.overlaps = set()

    def owner(self, address):
        found = (x for x in self.allocations.values() if 0 <= address - x.address < x.size)
        return next(found, None)

    def add(self, name, device, action, after, early=()):
        self.pending.append(work := Work(self, name, device, action, after, early))
        return work

    def finish(self, *wanted):
        """The host waits."""
        needed = {x for work in wanted if work for x in (work, *work.follows)}
        for work in [x for x in self.pending if x in needed]:
            self.pending.remove(work)
            try:
                work.action(work)
                for other in self._recent:
                    work.check(other)
                    if other.ended_at > work.queued_at and other not in work.follows:
                        self.overlaps.add(frozenset((work.name, other.name)))
            finally:
                work.ended_at, work.time = next(self.clock), time.perf_counter()
                work.follows, work.early, work.action = set(), set(), None
            self._recent.append(work)
        oldest = self.pending[0].queued_at if self.pending else np.inf
        for work in self._recent:
            if work.ended_at < oldest:
                work.before_wait = work.after_wait = work.footprint = None
        self._recent = [x for x in self._recent if x.ended_at > oldest]
        self.allocations = {
            address: x
            for address, x in self.allocations.items()
            if (x.freed_at or oldest) >= oldest
        }
