"""Random numbers from a counter: each element is a hash of a key and of its own position.

Nothing is carried from one element to the next, so the numbers fuse and vectorize like any other
elementwise value, and do not depend on the number of threads.
"""

import math
import struct
from collections.abc import Sequence

from numpy.typing import DTypeLike

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value, builder
from firesteel.graph.core import SEED
from firesteel.symbolic import Dim

# The increment and the finalizer of SplitMix64 (Steele, Lea and Flood, 2014).
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _mix(key: Value, counter: Value) -> Value:
    x = key + (counter + 1) * _INCREMENT
    for shift, multiplier in _ROUNDS:
        x = (x ^ (x >> shift)) * multiplier
    return x ^ (x >> 31)


def _word(number: Dim) -> Value:
    return ops.from_sizes(number, dtypes.UINT64)


def bits(shape: Sequence[Dim], seed: float | None = None) -> Value:
    """Random uint64s, which differ between calls and between the trips of a loop.

    With a seed they are the same in every run, and without one they are new in each.
    """
    graph = builder.current()
    key = _word(SEED if seed is None else struct.unpack("<q", struct.pack("<d", seed))[0])
    counters: list[Dim] = [next(graph.serial), *graph.trips]
    for counter in counters:
        key = _mix(key, _word(counter))
    offset = symbolic.flatten(symbolic.axes(shape), shape)
    return _mix(key, ops.cast(ops.iota(shape, offset), dtypes.UINT64))


def uniform(
    shape: Sequence[Dim], dtype: DTypeLike = dtypes.FLOAT32, seed: float | None = None
) -> Value:
    """Floats from 0 up to but not including 1."""
    dtype = dtypes.of(dtype)
    width = _SIGNIFICAND_BITS[dtype.name]
    # Few targets convert 64-bit integers a vector at a time.
    whole = ops.cast(bits(shape, seed) >> (64 - width), "int32" if width < 32 else "int64")
    return ops.cast(ops.cast(whole, dtypes.accumulator(dtype)) * 2.0**-width, dtype)


def normal(
    shape: Sequence[Dim], dtype: DTypeLike = dtypes.FLOAT32, seed: float | None = None
) -> Value:
    """Floats with mean 0 and variance 1, by the Box-Muller transform."""
    wide = dtypes.accumulator(dtypes.of(dtype))
    radius = ops.sqrt(-2 * ops.log(1 - uniform(shape, wide, seed)))
    return ops.cast(radius * ops.cos(2 * math.pi * uniform(shape, wide, seed)), dtype)


def categorical(logits: Value, count: Dim, seed: float | None = None) -> Value:
    """`count` draws from each row of `[rows, classes]` unnormalized log-probabilities."""
    rows, classes = logits.shape
    ops.require(symbolic.at_least(classes, 1), "there are no classes to draw from")
    wide = ops.cast(logits, dtypes.FLOAT64)
    totals = ops.scan("add", ops.exp(wide - ops.reduce_max(wide, 1, True)), 1)
    draws = uniform((rows, count), dtypes.FLOAT64, seed) * ops.narrow(totals, 1, classes - 1, 1)
    return ops.reduce_sum(ops.cast(totals[:, None, :] <= draws[:, :, None], dtypes.INT64), 2)
