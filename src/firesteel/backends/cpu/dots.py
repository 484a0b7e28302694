"""The ways in which the microkernel multiplies and adds. Each target lists those that it has."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from firesteel import dtypes, lang
from firesteel.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from firesteel.lang import Number, instructions

Pairs: TypeAlias = Sequence[tuple[Number, Number]]
Add: TypeAlias = Callable[[Collection[str], Number, Pairs], Number]
"""`add(features, sums, pairs)` adds the products of each pair of vectors to the sums."""


def _fma(_: Collection[str], sums: Number, pairs: Pairs) -> Number:
    ((a, b),) = pairs
    return lang.fma(lang.cast(a, sums.dtype), lang.cast(b, sums.dtype), sums)


@dataclass(frozen=True)
class Dot:
    name: str
    left: DType
    right: DType
    sums: DType
    group: int = 1  # How many neighbours along the depth go into one lane: a word of them.
    add: Add = _fma
    speed: float = 1  # In products, against float32 multiply-adds.
    # If not 0, this many words are summed in 16 bits, which is exact only for some weights.
    short_words: int = 0
    unroll: int = 4  # Words in one trip of the loop. Where it is 1, more made LLVM spill sums.

    def __repr__(self) -> str:
        return f"{self.name}[{self.words} x {self.group} {self.right.name}]"

    @property
    def words(self) -> int:
        """How many pairs `add` takes."""
        return self.short_words or 1


def plain(dtype: DType) -> Dot:
    return Dot("fma", dtype, dtype, dtype)


def widening(half: DType) -> Dot:
    """Float32 arithmetic, on panels that are stored in 16 bits."""
    return Dot("fma", FLOAT32, half, FLOAT32)


def _single(instruction: Callable[..., Number]) -> Add:
    return lambda features, sums, pairs: instruction(features, sums, *pairs[0])


def _pmaddwd(features: Collection[str], sums: Number, pairs: Pairs) -> Number:
    return sums + instructions.pmaddwd(features, *pairs[0])


def _pmaddubsw(features: Collection[str], sums: Number, pairs: Pairs) -> Number:
    short = functools.reduce(operator.add, (instructions.pmaddubsw(features, *x) for x in pairs))
    return _pmaddwd(features, sums, [(short, lang.splat(1, short.lanes, INT16))])


_BFLOAT16 = dtypes.of("bfloat16")

FMA = plain(FLOAT32)
PMADDWD = Dot("pmaddwd", INT16, INT16, INT32, 2, _pmaddwd, 1.5, unroll=1)
PMADDUBSW = Dot("pmaddubsw", UINT8, INT8, INT32, 4, _pmaddubsw, 1.9, short_words=1, unroll=1)
# Widening half as often leaves more of the multipliers' time for products.
PMADDUBSW_TWICE = Dot("pmaddubsw", UINT8, INT8, INT32, 4, _pmaddubsw, 2.3, short_words=2)
VPDPWSSD = Dot("vpdpwssd", INT16, INT16, INT32, 2, _single(instructions.vpdpwssd), 2)
VPDPBUSD = Dot("vpdpbusd", UINT8, INT8, INT32, 4, _single(instructions.vpdpbusd), 4)
VDPBF16PS = Dot("vdpbf16ps", _BFLOAT16, _BFLOAT16, FLOAT32, 2, _single(instructions.vdpbf16ps), 2)
SMLAL = Dot("smlal", INT16, INT16, INT32, unroll=1)
SDOT = Dot("sdot", INT8, INT8, INT32, 4, _single(instructions.sdot), 4, unroll=1)
