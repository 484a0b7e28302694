"""Evaluate a primitive on large constants a block at a time.

The NumPy meanings favour exactness, with several float64 copies of their operands. On a whole
weight those would take many times its memory.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from firesteel.graph.core import Primitive, Value
from firesteel.graph.primitives import Map, Reduce, concrete
from firesteel.graph.products import MatMul

BLOCK_ELEMENTS = 1 << 18


def evaluate(
    primitive: Primitive, arrays: Sequence[np.ndarray], outputs: Sequence[Value]
) -> list[np.ndarray]:
    largest = max((array.size for array in arrays), default=0)
    if largest <= BLOCK_ELEMENTS or not (axes := _free_axes(primitive, arrays)):
        return [np.asarray(result) for result in primitive.evaluate({}, *arrays)]
    first, (output,) = max(arrays, key=span), outputs
    order: Literal["K", "C"] = "K" if isinstance(primitive, Map) and all(first.strides) else "C"
    # Along the axis of the longest stride, a block is one stretch of memory.
    axis = max(axes, key=lambda n: (first.shape[n] >= 8, abs(first.strides[n]), first.shape[n]))
    result = np.empty_like(first, output.dtype, order, shape=concrete(output.shape, {}))
    step = max(first.shape[axis] * BLOCK_ELEMENTS // largest, 1)
    for start in range(0, first.shape[axis], step):
        parts = (_block(array, axis, start, step) for array in arrays)
        _block(result, axes.index(axis), start, step)[...] = primitive.evaluate({}, *parts)[0]
    return [result]


def _free_axes(primitive: Primitive, arrays: Sequence[np.ndarray]) -> list[int]:
    """The operands' axes that are the first of the result, and along which it is independent."""
    match primitive:
        case Map(function) if function != "bitcast":  # That one makes no copy at all.
            return list(range(arrays[0].ndim))
        case Reduce(_, axes):
            return [n for n in range(arrays[0].ndim) if n not in axes]
        case MatMul():
            return list(range(arrays[1].ndim - 2))
    return []


def span(array: np.ndarray) -> int:
    """How much memory it covers, which for a broadcast is little."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return high - low


def _block(array: np.ndarray, axis: int, start: int, count: int) -> np.ndarray:
    return array[(slice(None),) * axis + (slice(start, start + count),)]
