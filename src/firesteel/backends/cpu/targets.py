"""The CPU targets and their tiles. A new instruction set is one more row here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from firesteel.backends.cpu import dots
from firesteel.backends.cpu.assembler import Machine
from firesteel.backends.cpu.dots import Dot
from firesteel.dtypes import INT16
from firesteel.errors import TargetError
from firesteel.format import processor
from firesteel.format.manifest import Processor


@dataclass(frozen=True)
class Tile:
    """The sums that the matrix microkernel keeps in registers: rows by vectors."""

    rows: int
    vectors: int


Dots: TypeAlias = tuple[tuple[Dot, tuple[Tile, ...]], ...]


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]  # LLVM's names for what a machine must have.
    vector_bytes: int
    tiles: tuple[Tile, ...]  # Best first. The others serve outputs that it would pad too much.
    dots: Dots  # Its products of narrow types, fastest first, each with its own tiles.
    converts_float16: bool = True
    # What memory brings one core in a cycle. Server cores, which have AVX-512, get the least.
    memory_bytes: int = 6
    # Whether it adds two vectors in a cycle beside its two multiply-adds.
    has_spare_adders: bool = False

    @property
    def machine(self) -> Machine:
        triple = f"{self.architecture}-unknown-linux-gnu"
        features = ",".join(f"+{feature}" for feature in self.features)
        if self.architecture != "x86_64":
            return triple, "generic", features
        # Without that hint, LLVM splits most of a tile's vpdpwssd into two instructions.
        # Intel's cores before Broadwell do not list prefetchw, but take it as a no-op.
        return triple, self.name.partition("+")[0], f"{features},+fast-dpwssd,+prfchw"

    def tiles_for(self, dot: Dot, has_few_rows: bool = False) -> list[Tile]:
        """Best first. With few rows, that is the lowest of those with the most sums."""
        tiles = list(dict(self.dots).get(dot, self.tiles))
        return sorted(tiles, key=lambda t: (-t.rows * t.vectors, t.rows)) if has_few_rows else tiles

    def fastest(self, weights: np.dtype) -> Dot:
        """The best way to multiply by int8 or int16 weights, if their values allow it."""
        return next(dot for dot, _ in self.dots if dot.right in (weights, INT16))

    def plus(self, extension: str, features: tuple[str, ...], dots: Dots) -> Target:
        name = f"{self.name}+{extension}"
        return replace(self, name=name, features=(*self.features, *features), dots=dots)

    def lanes(self, dtype: np.dtype) -> int:
        """Narrow types get as many lanes as float32, which is what they are usually mixed with."""
        return self.vector_bytes // max(dtype.itemsize, 4)


_V2 = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

# A tile needs a register for each sum, one for each vector of weights, and one for the broadcast.
# It needs a spare one too: with 4 by 3 on AVX2, LLVM spills a sum and the speed halves.
# With AVX-512, 12 by 2 reads half as many weights in a cycle as 6 by 4, from a panel half as large.
_WIDE = (Tile(12, 2), Tile(8, 3), Tile(6, 4), Tile(12, 1))
_NARROW = (Tile(6, 2), Tile(3, 3), Tile(8, 1))
_NEON = (Tile(6, 4), Tile(8, 3), Tile(12, 1))
# Where products are not added by the instruction that makes them, they take registers too.
_UNFUSED = (Tile(5, 2), Tile(8, 1))

_WIDE_MULTIPLIES = (
    (dots.PMADDUBSW_TWICE, (Tile(4, 4), Tile(8, 2), Tile(12, 1))),
    (dots.PMADDUBSW, (Tile(5, 4), Tile(10, 2), Tile(12, 1))),
    (dots.PMADDWD, _WIDE),
)
_MULTIPLIES = (
    (dots.PMADDUBSW_TWICE, (Tile(4, 2), Tile(8, 1))),
    (dots.PMADDUBSW, _UNFUSED),
    (dots.PMADDWD, (Tile(6, 2), Tile(8, 1))),
)
_WIDE_VNNI = ((dots.VPDPBUSD, _WIDE), (dots.VPDPWSSD, _WIDE))
_VNNI = ((dots.VPDPBUSD, _NARROW), (dots.VPDPWSSD, _NARROW))

_X86_V4 = Target("x86-64-v4", "x86_64", _V4, 64, _WIDE, _WIDE_MULTIPLIES, memory_bytes=3)
_BF16 = _X86_V4.plus("bf16", ("avx512vnni", "avx512bf16"), (*_WIDE_VNNI, (dots.VDPBF16PS, _WIDE)))
# Only AMD's cores have SSE4a.
_ZEN = _X86_V4.plus("zen", (*_BF16.features[len(_V4) :], "sse4a"), _BF16.dots)
_X86_V3 = Target("x86-64-v3", "x86_64", _V3, 32, _NARROW, _MULTIPLIES)
_AARCH64 = Target("aarch64", "aarch64", ("neon",), 16, _NEON, ((dots.SMLAL, _NEON),))

# Best first. The last of an architecture runs on all its machines.
TARGETS = {
    target.name: target
    for target in (
        replace(_ZEN, has_spare_adders=True),
        _BF16,
        _X86_V4.plus("vnni", ("avx512vnni",), _WIDE_VNNI),
        _X86_V4,
        _X86_V3.plus("vnni", ("avxvnni",), _VNNI),
        _X86_V3,
        Target("x86-64-v2", "x86_64", _V2, 16, _UNFUSED, _MULTIPLIES, converts_float16=False),
        _AARCH64.plus("dotprod", ("dotprod",), ((dots.SDOT, _NEON), *_AARCH64.dots)),
        _AARCH64,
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
