"""Instructions that only some processors have. Each has a meaning in plain operations, which runs
wherever the instruction is missing, so the kernels of any target can be tested on any machine."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes
from firesteel.dtypes import FLOAT32, INT16, INT32, UINT16, DType
from firesteel.lang.control import call
from firesteel.lang.ir import Type
from firesteel.lang.values import (
    Number,
    bitcast,
    cast,
    join,
    maximum,
    minimum,
    part,
    reinterpret,
    select,
    unary,
)


@dataclass(frozen=True)
class _Special:
    """Its operands and its result are vectors of as many bytes."""

    meaning: Callable[..., Number]
    returns: DType
    # Widest first: the bytes of a vector, the feature that it needs, and LLVM's intrinsic.
    forms: tuple[tuple[int, str, str], ...]

    def __call__(self, features: Collection[str], *operands: Number) -> Number:
        total = operands[0].lanes * operands[0].dtype.itemsize
        for size, feature, name in self.forms:
            if feature in features and total % size == 0:
                result = Type(self.returns, size // self.returns.itemsize)
                pieces = [_split(x, total // size) for x in operands]
                return join([call(f"llvm.{name}", result, *x) for x in zip(*pieces, strict=True)])
        return self.meaning(*operands)


def _special(
    returns: DType, *forms: tuple[int, str, str]
) -> Callable[[Callable[..., Number]], _Special]:
    return lambda meaning: _Special(meaning, returns, forms)


def _split(x: Number, count: int) -> list[Number]:
    return [part(x, first, x.lanes // count) for first in range(0, x.lanes, x.lanes // count)]


def _fields(x: Number, size: int) -> list[Number]:
    """Take the lanes in runs of `size` bytes: the first of each run, then the second, as int32."""
    runs, bits = reinterpret(x, f"{x.dtype.kind}{size}"), 8 * x.dtype.itemsize
    return [cast(runs << n >> (8 * size - bits), INT32) for n in range(0, 8 * size, bits)[::-1]]


def _dot(sums: Any, a: Number, b: Number, size: int = 4) -> Number:
    for x, y in zip(_fields(a, size), _fields(b, size), strict=True):
        sums = x * y + sums
    return sums


@_special(
    INT32,
    (64, "avx512bw", "x86.avx512.pmaddw.d.512"),
    (32, "avx2", "x86.avx2.pmadd.wd"),
    (16, "ssse3", "x86.sse2.pmadd.wd"),
)
def pmaddwd(a: Number, b: Number) -> Number:
    """int16 by int16, with each pair of products added into an int32."""
    return _dot(0, a, b)


@_special(
    INT16,
    (64, "avx512bw", "x86.avx512.pmaddubs.w.512"),
    (32, "avx2", "x86.avx2.pmadd.ub.sw"),
    (16, "ssse3", "x86.ssse3.pmadd.ub.sw.128"),
)
def pmaddubsw(a: Number, b: Number) -> Number:
    """uint8 by int8, with each pair of products added into an int16, which saturates."""
    return cast(minimum(maximum(_dot(0, a, b, 2), -(2**15)), 2**15 - 1), INT16)


# These add a word's products to its int32 sum: of int16s, of uint8s by int8s, and of int8s.
vpdpwssd = _special(
    INT32, (64, "avx512vnni", "x86.avx512.vpdpwssd.512"), (32, "avxvnni", "x86.avx512.vpdpwssd.256")
)(_dot)
vpdpbusd = _special(
    INT32, (64, "avx512vnni", "x86.avx512.vpdpbusd.512"), (32, "avxvnni", "x86.avx512.vpdpbusd.256")
)(_dot)
sdot = _special(INT32, (16, "dotprod", "aarch64.neon.sdot.v4i32.v16i8"))(_dot)


@_special(FLOAT32, (64, "avx512bf16", "x86.avx512bf16.dpbf16ps.512"))
def vdpbf16ps(sums: Number, a: Number, b: Number) -> Number:
    """Add a pair of bfloat16 products to each sum. The processor also flushes subnormals to 0."""
    x, y = ([bitcast(n << 16, FLOAT32) for n in _fields(bitcast(z, UINT16), 4)] for z in (a, b))
    return sums + x[1] * y[1] + x[0] * y[0]


def to_integer(x: Number, dtype: DType) -> Number:
    """Round toward zero. A NaN, or a number that does not fit, gives the lowest value."""
    low, high = dtypes.extremes(dtype)
    fits = ((x >= float(low)) | (x > float(low - 1))) & (x < float(high + 1))
    return select(fits, cast(x, dtype), low)


@_special(INT32, (32, "avx", "x86.avx.cvtt.ps2dq.256"), (16, "ssse3", "x86.sse2.cvttps2dq"))
def cvttps2dq(x: Number) -> Number:
    return to_integer(x, INT32)


@_special(INT32, (32, "avx", "x86.avx.cvt.ps2dq.256"), (16, "ssse3", "x86.sse2.cvtps2dq"))
def cvtps2dq(x: Number) -> Number:
    return to_integer(unary("round", x), INT32)
