"""The CPU targets and their tiles. A new instruction set is one more row here."""

from dataclasses import dataclass

import numpy as np

from firesteel.backends.cpu.assembler import Machine
from firesteel.errors import TargetError
from firesteel.format import processor
from firesteel.format.manifest import Processor


@dataclass(frozen=True)
class Tile:
    """The sums that the matrix microkernel keeps in registers: rows by vectors."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]  # LLVM's names for what a machine must have.
    vector_bytes: int
    tiles: tuple[Tile, ...]  # Best first. The others serve outputs that it would pad too much.
    converts_float16: bool = True
    # What memory brings one core in a cycle. Server cores, which have AVX-512, get the least.
    memory_bytes: int = 6

    @property
    def machine(self) -> Machine:
        cpu = self.name if self.architecture == "x86_64" else "generic"
        return f"{self.architecture}-unknown-linux-gnu", cpu, ""

    def lanes(self, dtype: np.dtype) -> int:
        """Narrow types get as many lanes as float32, which is what they are usually mixed with."""
        return self.vector_bytes // max(dtype.itemsize, 4)


_V2 = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# A tile needs a register for each sum, one for each vector of weights, and one for the broadcast.
# It needs a spare one too: with 4 by 3 on AVX2, LLVM spills a sum and the speed halves.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "x86-64-v4",
            "x86_64",
            _V4,
            64,
            (Tile(6, 4), Tile(8, 3), Tile(12, 2), Tile(12, 1)),
            memory_bytes=3,
        ),
        Target("x86-64-v3", "x86_64", _V3, 32, (Tile(6, 2), Tile(3, 3), Tile(8, 1))),
        # The portable row. With no fused multiply-add, each product takes a register too.
        Target("x86-64-v2", "x86_64", _V2, 16, (Tile(5, 2), Tile(8, 1)), converts_float16=False),
        Target("aarch64", "aarch64", ("neon",), 16, (Tile(6, 4), Tile(8, 3), Tile(12, 1))),
    )
}


def covered_by(needs: Processor) -> Target:
    """The best target that runs wherever those needs are met."""
    fitting = (t for t in TARGETS.values() if t.architecture == needs.architecture)
    return next(t for t in fitting if set(t.features) <= set(needs.features))


def find(name: str) -> Target:
    """The target of this name. "host" is the best one that this machine can run."""
    if name in TARGETS:
        return TARGETS[name]
    if name != "host":
        raise TargetError(f"there is no target {name!r}. Use one of: host, {', '.join(TARGETS)}")
    for target in TARGETS.values():
        if not processor.lacks(target.architecture, target.features):
            return target
    raise TargetError(f"no target runs on this machine. The targets are: {', '.join(TARGETS)}")
