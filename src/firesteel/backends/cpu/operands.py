"""The narrowest exact form of a product's operands, and the fastest way to multiply it.

An integer product arrives on int32 operands, usually `cast(narrow) - zero_point`. Every form here
gives the same sums as that, for any input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from firesteel import dtypes, ops
from firesteel.backends.cpu import dots
from firesteel.backends.cpu.dots import Dot
from firesteel.backends.cpu.targets import Target
from firesteel.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from firesteel.graph import Value, emit
from firesteel.graph.primitives import Concat, Pad, View
from firesteel.passes.matching import applied, assume_below, uniform, unviewed
from firesteel.symbolic import Shape

# Times an input of up to 255, weights of one sign that add up to this still fit in 16 bits.
_SHORT_SUM = 128
# Float32 holds every integer up to this.
_EXACT_FLOATS = 2**24


@dataclass(frozen=True)
class Operands:
    """They stand for `left - zero` and `right`. The zero point is an int32 scalar."""

    dot: Dot
    left: Value
    right: Value
    zero: Value | None = None
    largest: float = math.inf  # No element of `left` has a larger magnitude.

    @property
    def fill(self) -> int | None:
        """The stored form of a real 0, if the build knows it."""
        number = 0 if self.zero is None else uniform(self.zero)
        return None if number is None else int(number)

    def centred(self, sums: Value, axes: tuple[int, ...], shape: Shape) -> Value:
        """Take the zero point's share out of the sums of the stored operands. Those run over these
        axes of `right`, and their totals line up with the sums when they have this shape."""
        if self.zero is None or self.fill == 0:
            return sums
        totals = ops.reduce_sum(ops.cast(self.right, INT32), axes, keepdims=True)
        return sums - self.zero * ops.reshape(totals, shape)


def choose(left: Value, right: Value, depth: int, target: Target, is_padded: bool) -> Operands:
    """For the microkernel. The sums run along axis `depth` of `right`."""
    if dtypes.is_half(right.dtype):
        native = next((dot for dot, _ in target.dots if dot.left == left.dtype), None)
        if native is not None:
            return Operands(native, left, right)
        if right.data is not None:
            return Operands(dots.widening(right.dtype), ops.widen(left), right)
    wide = widened(left, right)
    for dot, _ in target.dots if wide.dot.sums == INT32 else ():
        if dot.right == INT8 and _are_bytes(wide.right, depth, dot):
            stored, zero = _as_bytes(wide.left, dot.left)
            if stored is not None:
                found = Operands(dot, stored, _narrowed(wide.right, INT8), zero)
                if found.fill is not None or not is_padded:
                    return found
        if dot.right == INT16 and (a := _as_int16(wide.left)) is not None:
            if (b := _as_int16(wide.right)) is not None:
                return Operands(dot, a, b)
    return wide


def widened(left: Value, right: Value) -> Operands:
    """In the type of their sums. Integer sums wrap to the same result in a wider type."""
    dtype = left.dtype
    wide = dtypes.accumulator(dtype) if dtype.itemsize >= 4 or dtypes.is_float(dtype) else INT32
    return Operands(dots.plain(wide), ops.cast(left, wide), ops.cast(right, wide))


def for_depthwise(x: Value, w: Value) -> Operands:
    """For float32 sums of an input that stays narrow. Integers qualify if those are exact."""
    wide = widened(x, w)
    if wide.dot.sums != INT32:
        return Operands(wide.dot, x, wide.right)
    if wide.right.data is None or (form := _in_place(wide)) is None:
        return wide
    terms = max(math.prod(wide.right.data.shape[1:]), 1)
    small = assume_below(ops.cast(wide.right, FLOAT32), _EXACT_FLOATS // (form.largest * terms))
    return wide if small is None else replace(form, dot=dots.FMA, right=small)


def for_winograd(x: Value, w: Value, target: Target) -> Operands | None:
    """For integer transforms: a narrow input, and int16 weights that never change."""
    wide = widened(x, w)
    if wide.dot.sums != INT32 or w.recipe is not None or not _fits(wide.right, INT16):
        return None
    form, dot = _in_place(wide), target.fastest(INT16)
    return None if form is None else replace(form, dot=dot, right=_narrowed(wide.right, INT16))


def _in_place(wide: Operands) -> Operands | None:
    """With the left one as it is stored, if that has a known zero point, and else as int16."""
    stored, zero = _as_bytes(wide.left, None)
    if stored is not None and uniform(zero) is not None:
        return replace(wide, left=stored, zero=zero, largest=_largest(stored))
    stored = _as_int16(wide.left)
    return (
        None
        if stored is None
        else replace(wide, left=stored, largest=min(_largest(wide.left), 2**15))
    )


def _largest(x: Value) -> float:
    return max(1, *map(abs, _bounds(x)))


def _bounds(x: Value) -> tuple[float, float]:
    """The lowest and the highest value that `x` can have, whatever the input and after a refit."""
    if (data := unviewed(x).data) is not None and unviewed(x).recipe is None:
        return int(data.min(initial=0)), int(data.max(initial=0))
    if isinstance(x.primitive, View | Pad | Concat):
        lows, highs = zip(*map(_bounds, x.operands), strict=True)
        return min(lows), max(highs)
    if (source := _widened_from(x)) is not None:
        return _bounds(source)
    if x.dtype == INT32 and (parts := applied(x, "sub")):
        (low, high), (least, most) = map(_bounds, parts)
        return low - most, high - least
    return dtypes.extremes(x.dtype)


def _widened_from(x: Value) -> Value | None:
    sources = applied(x, "cast")
    is_kept = sources and sources[0].dtype.kind in "iu" and np.can_cast(sources[0].dtype, x.dtype)
    return sources[0] if is_kept else None


def _fits(x: Value, dtype: DType) -> bool:
    (low, high), (least, most) = _bounds(x), dtypes.extremes(dtype)
    return least <= low and high <= most


def _narrowed(x: Value, dtype: DType) -> Value:
    """`cast(x)`, made as early as it can be, so that no wide tensor is stored on the way."""
    if x.primitive is not None and (
        isinstance(x.primitive, View | Pad | Concat) and unviewed(x).dtype != dtype
    ):
        return emit(x.primitive, *(_narrowed(part, dtype) for part in x.operands))
    if x.dtype == INT32 and (parts := applied(x, "sub")):
        return _narrowed(parts[0], dtype) - _narrowed(parts[1], dtype)
    source = _widened_from(x)
    return ops.cast(x, dtype) if source is None else _narrowed(source, dtype)


def _as_int16(x: Value) -> Value | None:
    if _fits(x, INT16):
        return _narrowed(x, INT16)
    # As a float, since the magnitude of the lowest int32 is negative.
    checked = None if x.data is None else assume_below(ops.cast(x, FLOAT32), 2**15)
    return None if checked is None else ops.cast(ops.cast(checked, INT32), INT16)


def _are_bytes(w: Value, depth: int, dot: Dot) -> bool:
    """Whether these are int8 weights that never change, and cannot overflow a short sum."""
    if w.data is None or not _fits(w, INT8):
        return False
    if not dot.short_words:
        return True
    rows = np.moveaxis(w.data.astype(INT16), depth, -1)
    rows = np.pad(rows, [*[(0, 0)] * (w.rank - 1), (0, -rows.shape[-1] % dot.group)])
    if rows.shape[-1] % (dot.group * dot.short_words):
        return False
    # Each half of a word has its own sum. Inputs are unsigned, so opposite signs never add up.
    halves = rows.reshape(-1, dot.short_words, 2, 2)
    for signed in (np.maximum(halves, 0), np.maximum(-halves, 0)):
        totals = sum(signed[:, word, :, n] for word in range(dot.short_words) for n in range(2))
        if np.max(totals, initial=0) > _SHORT_SUM:
            return False
    return True


def _as_bytes(x: Value, dtype: DType | None) -> tuple[Value | None, Value]:
    """`x` as 8-bit integers, of this type if one is given, and the one zero point of them all."""
    if isinstance(x.primitive, View):
        stored, zero = _as_bytes(x.operands[0], dtype)
        return None if stored is None else emit(x.primitive, stored), zero
    zero = ops.constant(0, INT32)
    if (parts := applied(x, "sub")) and unviewed(parts[1]).size == 1:
        x, zero = parts[0], ops.reshape(unviewed(parts[1]), ())
    stored = _widened_from(x)
    if stored is None or stored.dtype not in (UINT8, INT8) or not _fits(zero, stored.dtype):
        return None, zero
    if dtype is None or stored.dtype == dtype:
        return stored, zero
    flipped = ops.bitcast(ops.bitcast(stored, UINT8) ^ 0x80, dtype)
    return flipped, zero + (128 if dtype == UINT8 else -128)
