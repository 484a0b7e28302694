"""Convolutions with fewer multiplications: when Winograd's method pays, and its filters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from firesteel import ops, symbolic
from firesteel.backends.cpu import microkernel, toom_cook
from firesteel.backends.cpu.product import PackedConv, lower_matmul, pack_filters
from firesteel.backends.cpu.targets import Target
from firesteel.backends.cpu.toom_cook import Transform
from firesteel.dtypes import FLOAT32
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv
from firesteel.symbolic import Dim, Shape

Transforms: TypeAlias = tuple[Transform, ...]

LARGEST_WEIGHT = 2.0**20
_FEW_CHANNELS = 128
# For the cost model: the cycles that a transform takes for one vector at one point.
_TRANSFORM_CYCLES = 4


@dataclass(frozen=True)
class WinogradConv(Primitive):
    """`PackedConv` with a third input: the transformed filters, by group, panel and point."""

    direct: PackedConv
    transforms: tuple[Transform, ...]

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.direct.infer(*inputs)

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return self.direct.evaluate(sizes, *inputs)

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        return self.direct.products(result, *inputs)

    def rarely_reads(self, operand: int) -> bool:
        return operand == 1

    def inner_axis(self, operand: int | None) -> int | None:
        return self.direct.inner_axis(operand)

    @property
    def points(self) -> int:
        return math.prod(transform.inputs for transform in self.transforms)


def choose(
    conv: Conv, shape: Shape, filters: int, target: Target
) -> tuple[float, Transforms | None]:
    """The fewest cycles that each group of a float32 convolution can take, for an input like this,
    and the transforms for that, or None if the direct one is the cheapest."""
    tile, channels = (
        microkernel.choose(target, filters // conv.groups),
        int(shape[1]) // conv.groups,
    )
    filters = -(-filters // conv.groups // tile.width) * tile.width
    direct = tuple(Transform(1, window.size) for window in conv.windows)

    def cycles(transforms: Transforms) -> float:
        patches = symbolic.hint(symbolic.product(patch_counts(conv, shape, transforms)))
        points = math.prod(transform.inputs for transform in transforms)
        products = patches * channels * filters / (2 * tile.lanes)
        traffic = channels * filters * 4 / target.memory_bytes
        vectors = channels / math.gcd(channels, tile.lanes) + filters / tile.lanes
        changing = 0 if transforms is direct else patches * vectors * _TRANSFORM_CYCLES
        return points * (math.hypot(products, traffic) + changing)

    # Errors multiply from axis to axis and grow with the channels, and the longest has the most.
    sizes = [window.size for window in conv.windows if window.size > 1]
    longest = 8 if len(sizes) == 1 and sizes[0] > 3 and channels <= _FEW_CHANNELS else 6
    options = itertools.product(*(toom_cook.choices(w.size, longest) for w in conv.windows))
    applies = len(conv.windows) <= 2 and all(window.stride == 1 for window in conv.windows)
    best = min([direct, *(options if applies and channels % 4 == 0 else ())], key=cycles)
    return cycles(best), None if best is direct else best


def lower(conv: Conv, x: Value, w: Value, transforms: Transforms, target: Target) -> Value:
    """The weights are below `LARGEST_WEIGHT`. One of -0.0 stands for a tap that is not there."""
    tile, channels = microkernel.choose(target, w.shape[0] // conv.groups), w.shape[1]
    primitive = WinogradConv(PackedConv(conv, w.shape[0], tile), transforms)
    packed = pack_filters(w, conv.groups, tile)
    matrix = functools.reduce(np.kron, (transform.for_filters for transform in transforms))
    by_tap = ops.reshape(packed, (-1, matrix.shape[1], channels * tile.width))
    left = ops.broadcast_to(ops.constant(matrix, FLOAT32), (by_tap.shape[0], *matrix.shape))
    transformed = left @ by_tap
    if transformed.data is None:  # It is too large to fold.
        transformed = lower_matmul(left, by_tap, target, tile.dot)
    return emit(
        primitive,
        x,
        packed,
        ops.reshape(transformed, (conv.groups, -1, primitive.points, channels, tile.width)),
    )


def patch_counts(conv: Conv, shape: Sequence[Dim], transforms: Sequence[Transform]) -> list[Dim]:
    """With a dilation, a patch takes every so many places, and that many patches interleave."""
    steps = zip(conv.places(tuple(shape)), conv.windows, transforms, strict=True)
    return [
        shape[0],
        *(symbolic.ceil_div(n, t.outputs * w.dilation) * w.dilation for n, w, t in steps),
    ]
