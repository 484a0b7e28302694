"""What a CUDA program adds to the file and to the ABI.

Its section "kernels" is JSON and then the code of each variant. Its function table is native:
`launch` only appends to a queue, which the runtime sends to the GPU when the plan has to wait.

A launch's arguments are the number of a variant, the addresses of its buffers, and other words.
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


class Entry(IntEnum):
    """One launch in the queue."""

    SITE = 0
    HANDLE = 1  # The kernel's number times 2**32, plus its number of arguments.
    TASKS = 2
    SCRATCH_BYTES = 3
    ARGUMENTS = 4


@dataclass(frozen=True)
class TensorMap:
    """A matrix of 16-bit elements, for the copy engine of sm_90."""

    arguments: Sequence[int]  # The numbers of its buffer, offset, rows, columns and row stride.
    box: Sequence[int]
    swizzle: int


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
class Kernel:
    arguments: int
    buffers: int
    variants: Sequence[Variant]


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

    return [
        Kernel(**entry | {"variants": list(map(variant, entry["variants"]))})
        for entry in json.loads(bytes(parts[0]))
    ]
