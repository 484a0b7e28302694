"""What a CUDA program adds to the file and to the ABI.

Its section "kernels" is JSON and then the code of each variant. Its function table is native:
`launch` only appends to a queue, which the runtime sends to the GPU when the plan has to wait.

A launch's arguments are the number of a variant, the addresses of its buffers, and other words.
Its section "order" is the JSON of an `Order`.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

SCRATCH = -1
"""As a parameter: the address of `COUNTERS` int32s that are zero between launches, which the
launch's scratch bytes follow."""
COUNTERS = 1024
QUEUE_WORDS = 1 << 15
MAX_STREAMS = 16
MOST_GRAPHS = 32  # That a run's state keeps.
SIGHTINGS_TO_REPLACE = 16
"""How often a queue must come before its graph takes another's place. To build one costs several
runs' time, and sizes that vary widely would otherwise do so in every run."""
OLDEST_DRIVER = 13000  # CUDA 13.0, which cuda-bindings needs.
VECTOR_BYTES = 16
"""Kernels take every tensor's address to be a multiple of this."""
ALIGNMENT = 256
TABLE_PREFIX = "firesteel_gpu_"


class Queue(IntEnum):
    """The words at `Run.DEVICE`."""

    SERVE = 0  # status serve(run), which carries out the request.
    REQUEST = 1
    OPERANDS = 2  # The three that the table's function was given.
    USED = 5
    ENTRIES = 6


class Request(IntEnum):
    """Each empties the queue first."""

    FLUSH = 0
    ALLOCATE = 1
    COPY = 2
    SYNCHRONIZE = 3
    LAUNCH_ON_CPU = 4  # The operands are the site, the kernel's number and the arguments.


class Entry(IntEnum):
    """One launch in the queue."""

    SITE = 0
    HANDLE = 1  # The kernel's number times 2**32, plus its number of arguments if on the GPU.
    TASKS = 2
    SCRATCH_BYTES = 3
    ARGUMENTS = 4


@dataclass(frozen=True)
class TensorMap:
    """A matrix, for the copy engine of sm_90."""

    arguments: Sequence[int]  # The numbers of its buffer, offset, rows, columns and row stride.
    box: Sequence[int]
    swizzle: int
    element_bytes: int


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel. It takes its maps and then its parameters."""

    name: str
    tile: str
    threads: int
    shared_bytes: int
    maps: Sequence[TensorMap]
    parameters: Sequence[int]  # Each is the number of an argument, or `SCRATCH`.
    # It waits by itself for the launches before it, and so may start before they end.
    starts_early: bool
    cubin: bytes = b""
    ptx: bytes = b""  # Empty if only this architecture could run it.


@dataclass(frozen=True)
class OnCpu:
    """A CPU kernel. After its own arguments come the address and the size of each buffer, and then
    its tasks, its scratch bytes and its cycles."""

    slots: Sequence[int]  # For each of its own: the buffer that it is the address of, or -1.
    written: int  # How many of the buffers, from the first on, it writes.
    fills: bool  # Whether nothing else writes those.


@dataclass(frozen=True)
class Kernel:
    arguments: int
    buffers: int
    variants: Sequence[Variant]
    on_cpu: OnCpu | None = None  # Then it has no arguments in a queue, and no variants.


@dataclass(frozen=True)
class Order:
    """How launches may overlap, with each other and with the host."""

    # For each site: its stream, which has scratch memory of its own, and how many sites back each
    # launch is that it must follow. With None it follows all.
    turns: Sequence[tuple[int, Sequence[int] | None]]
    is_direct: bool  # Whether the plan only queues launches, and waits for nothing before its end.

    def to_part(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @staticmethod
    def of(part: Any) -> Order:
        return Order(**json.loads(bytes(part)))


@dataclass(frozen=True)
class Memory:
    """In a `Trial`, a buffer that holds any values."""

    bytes: int
    is_constant: bool = False


@dataclass(frozen=True)
class Trial:
    """A launch to time."""

    variant: Variant
    tasks: int
    scratch_bytes: int
    arguments: Sequence[int | Memory]


def capability(target: str) -> int:
    """90, for "cuda:sm_90"."""
    return int(target.rpartition("_")[2])


def handles(kernels: Sequence[Kernel]) -> list[int]:
    return [n << 32 | kernel.arguments for n, kernel in enumerate(kernels)]


def to_parts(kernels: Sequence[Kernel]) -> list[bytes]:
    code: list[bytes] = []

    def set_aside(part: bytes) -> int:
        code.append(part)
        return len(code)

    index = json.dumps([dataclasses.asdict(kernel) for kernel in kernels], default=set_aside)
    return [index.encode(), *code]


def from_parts(parts: Sequence[Any]) -> list[Kernel]:
    def variant(entry: dict[str, Any]) -> Variant:
        code: dict[str, Any] = {name: bytes(parts[entry[name]]) for name in ("cubin", "ptx")}
        code["maps"] = [TensorMap(**fields) for fields in entry["maps"]]
        return Variant(**entry | code)

    def kernel(entry: dict[str, Any]) -> Kernel:
        on_cpu = entry["on_cpu"] and OnCpu(**entry["on_cpu"])
        variants = list(map(variant, entry["variants"]))
        return Kernel(entry["arguments"], entry["buffers"], variants, on_cpu)

    return list(map(kernel, json.loads(bytes(parts[0]))))
