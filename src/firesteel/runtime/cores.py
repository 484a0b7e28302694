"""The cores that this process may use, and what Linux says of them."""

from __future__ import annotations

import itertools
import math
import os
import re
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from firesteel.errors import DeviceError

_LOAD_SECONDS = 0.1
_thread = threading.local()


def available() -> frozenset[int]:
    """The calling thread's cores, as they are when no device confines it."""
    return getattr(_thread, "cores", None) or frozenset(os.sched_getaffinity(0))


def confine(cores: Collection[int] | None) -> None:
    """Keep the calling thread on these cores. None lets it go again."""
    every = available()
    try:
        os.sched_setaffinity(0, cores or every)
    except OSError as error:
        raise DeviceError(f"cannot run on cores {text(cores or every)}: {error.strerror}") from None
    _thread.cores = every if cores else None


@contextmanager
def visiting(cores: Collection[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0) if getattr(_thread, "cores", None) else None
    confine(cores)
    try:
        yield
    finally:
        confine(before)


def wake_gently() -> None:
    """When the calling thread wakes, it is not to take a core from the thread that woke it. It
    would only wait for the GIL there, and on a busy machine that triples what `submit` costs."""
    if os.sched_getscheduler(0) == os.SCHED_OTHER:  # A real-time or an idle program stays so.
        with suppress(OSError):  # Some sandboxes refuse.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def quota() -> float:
    """How many cores' worth of time the process's container may use."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((root / file).is_file() for file in files):
            allowed, period = " ".join((root / file).read_text() for file in files).split()
            if allowed.isdigit():
                return math.ceil(int(allowed) / int(period))
    return math.inf


def parse(listed: str) -> frozenset[int]:
    """The cores of a list such as "0-3,8"."""
    if not re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", listed):
        raise DeviceError(f"{listed!r} is not a list of cores, such as '0-3,8'")
    spans = [[int(end) for end in span.split("-")] for span in listed.split(",")]
    return frozenset(core for span in spans for core in range(min(span), max(span) + 1))


def text(cores: Collection[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(cores)), lambda pair: pair[1] - pair[0])
    spans = [[str(core) for _, core in run] for _, run in runs]
    return ",".join("-".join(dict.fromkeys((span[0], span[-1]))) for span in spans)


def field(file: str, name: str) -> str:
    """The first value of that name in /proc/cpuinfo or /proc/meminfo, or ""."""
    found = re.search(rf"^{name}\s*:\s*(.*)$", Path("/proc", file).read_text(), re.MULTILINE)
    return found[1] if found else ""


def load(cores: Collection[int]) -> float | None:
    """The share of the next moment for which these cores are busy, with any process's work."""

    def ticks() -> tuple[int, int]:
        names = {f"cpu{core}" for core in cores}
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        rows = [list(map(int, line[1:9])) for line in lines if line[0] in names]
        return sum(map(sum, rows)), sum(row[3] + row[4] for row in rows)

    before = ticks()
    time.sleep(_LOAD_SECONDS)
    total, idle = (now - then for now, then in zip(ticks(), before, strict=True))
    return 1 - idle / total if total else None
