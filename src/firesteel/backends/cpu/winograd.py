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
from firesteel.backends import convolutions
from firesteel.backends.cpu import microkernel, pairing, toom_cook
from firesteel.backends.cpu.dots import FMA, Dot
from firesteel.backends.cpu.product import RESIDENT_BYTES, PackedConv, lower_matmul, pack_filters
from firesteel.backends.cpu.targets import Target
from firesteel.backends.cpu.toom_cook import Transform
from firesteel.dtypes import FLOAT32, INT32
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv
from firesteel.symbolic import Dim, Shape

Transforms: TypeAlias = tuple[Transform, ...]

LARGEST_WEIGHT = 2.0**20
BLOCK_PATCHES = 24
"""How many patches share one trip of the filters through the cache."""
_FEW_CHANNELS = 128
# With more, a block of transformed inputs is far larger than the second-level cache.
_MOST_POINTS = 64
# For the cost model: the cycles that a transform takes for one vector at one point.
_TRANSFORM_CYCLES = 4
# And for one vector of filters, which is mostly its store and the extra trips of the sums.
_FILTER_CYCLES = 2
CHUNK = 16
"""How many channels' filters a kernel transforms at a time. They stay in the first-level cache."""
_DEFERRED_ORDER = (0, 1, 3, 5, 4, 2, 6)


@dataclass(frozen=True)
class Method:
    transforms: Transforms
    # Filters are stored plain, a quarter of the size, and transformed for each block of patches.
    defers_filters: bool = False


@dataclass(frozen=True)
class WinogradConv(Primitive):
    """`PackedConv` with other filters. The transformed ones, unless they are deferred, are
    `[group, panel, point, channel, column]`. With floats, the last input is the plain ones:
    `[group, panel, tap, channel, column]`, or if deferred
    `[group, panel, chunk, vector, channel, tap, lane]`."""

    direct: PackedConv
    transforms: Transforms
    defers_filters: bool = False

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.direct.infer(*inputs)

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, filters, tile = inputs[0], inputs[-1], self.direct.tile
        if tile.dot.sums == FLOAT32:
            by_tap = (
                filters.transpose(np.argsort(_DEFERRED_ORDER)) if self.defers_filters else filters
            )
        else:
            by_point = filters.reshape(*filters.shape[:3], -1)
            by_tap = np.rint(np.linalg.pinv(self.for_filters) @ by_point)
        panels = by_tap.reshape(*by_tap.shape[:2], -1, tile.width * tile.dot.group)
        return self.direct.evaluate(sizes, x, panels)

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        return self.direct.products(result, *inputs)

    def rarely_reads(self, operand: int) -> bool:
        return operand == 2

    def inner_axis(self, operand: int | None) -> int | None:
        return self.direct.inner_axis(operand)

    @property
    def for_filters(self) -> np.ndarray:
        return functools.reduce(np.kron, (transform.for_filters for transform in self.transforms))

    @property
    def filters(self) -> list[int]:
        """For each point, the row of `for_filters` that it takes."""
        rows = [transform.filters for transform in self.transforms]
        counts = [max(some) + 1 for some in rows]
        return [int(symbolic.flatten(at, counts)) for at in itertools.product(*rows)]


def choose(
    conv: Conv, shape: Shape, filters: int, target: Target, plain: Dot = FMA, dot: Dot | None = FMA
) -> tuple[float, Method | None]:
    """The fewest cycles that each group of a convolution can take, for an input like this, and the
    method for that, or None if the direct one is the cheapest. The direct one multiplies with
    `plain`, and the others with `dot`, if there is one."""
    is_regular = all(1 in (w.stride, w.dilation) for w in conv.windows)
    sizes = [window.size for window in conv.windows if window.size > 1]
    applies = dot is not None and len(sizes) <= 2 and is_regular
    other = dot or plain
    tile = microkernel.choose(target, filters // conv.groups, dot=other)
    paired = pairing.relative_time_of_conv(conv, shape, filters, target) if plain == FMA else 1
    channels, is_whole = int(shape[1]) // conv.groups, other.sums != FLOAT32
    filters = -(-filters // conv.groups // tile.width) * tile.width
    direct = Method(tuple(Transform(1, window.size) for window in conv.windows))
    # The direct kernel skips padding, which is much of what a dilated window reads of a small map.
    dilated = (pair for pair in zip(conv.windows, shape[2:], strict=True) if pair[0].dilation > 1)
    inside = 1 if is_whole else math.prod(itertools.starmap(convolutions.share_inside, dilated))

    def patches_of(method: Method) -> int:
        return symbolic.hint(symbolic.product(patch_counts(conv, shape, method.transforms)))

    def cycles(method: Method) -> float:
        transforms, patches = method.transforms, patches_of(method)
        points = math.prod(transform.inputs for transform in transforms)
        own = plain if method is direct else other
        products = patches * channels * filters / (2 * tile.lanes * own.speed)
        products *= inside * paired if method is direct else 1
        stored = math.prod(len(set(transform.filters)) for transform in transforms) / points
        if method.defers_filters:
            stored = math.prod(sizes) / points
            products += channels * filters / tile.lanes * _FILTER_CYCLES
        traffic = stored * channels * filters * own.right.itemsize / target.memory_bytes
        vectors = -(-channels // input_lanes(channels, tile.lanes)) + filters / tile.lanes
        changing = 0 if method is direct else patches * vectors * _TRANSFORM_CYCLES
        return points * (math.hypot(products, traffic) + changing)

    # Errors multiply from axis to axis and grow with the channels, and the longest has the most.
    longest = 8 if len(sizes) == 1 and sizes[0] > 3 and channels <= _FEW_CHANNELS else 6
    longest = 6 if is_whole else longest
    every = itertools.product(
        *(toom_cook.choices(w.size, w.stride, longest, is_whole) for w in conv.windows)
    )
    options = [Method(x) for x in every if 1 < math.prod(t.inputs for t in x) <= _MOST_POINTS]
    is_dense = all(window.stride == 1 for window in conv.windows if window.size > 1)
    streams = channels * filters * math.prod(sizes) * FLOAT32.itemsize > RESIDENT_BYTES
    if dot == FMA and is_dense and streams and channels % CHUNK == 0:
        options += [Method(x.transforms, True) for x in options if patches_of(x) <= BLOCK_PATCHES]
    fills_vectors = channels % 4 == 0 or (channels > tile.lanes and not is_whole)
    best = min([direct, *(options if applies and fills_vectors else ())], key=cycles)
    return cycles(best), None if best is direct else best


def input_lanes(channels: int, lanes: int) -> int:
    """How many channels the input's transform takes at a time."""
    return lanes if channels > lanes else math.gcd(channels, lanes)


def is_exact(method: Method, largest: float, w: np.ndarray) -> bool:
    """Whether whole transforms of these weights, and of inputs up to `largest`, fit in int16, and
    the sums keep all their bits when the transforms' gain shifts them left."""
    transforms = method.transforms
    inputs, filters = (
        math.prod(abs(getattr(t, matrix)).sum(1).max() for t in transforms)
        for matrix in ("for_inputs", "for_filters")
    )
    gain, sizes = math.prod(t.gain for t in transforms), abs(w.astype(INT32)).reshape(len(w), -1)
    fits = max(inputs * largest, filters * sizes.max()) < 2**15
    return fits and largest * sizes.sum(1).max() * (gain & -gain) < 2**31


def lower(
    conv: Conv,
    x: Value,
    w: Value,
    method: Method,
    target: Target,
    dot: Dot = FMA,
    fill: int = 0,
) -> Value:
    """Float weights are below `LARGEST_WEIGHT`. One of -0.0 stands for a tap that is not there."""
    tile, channels = microkernel.choose(target, w.shape[0] // conv.groups, dot=dot), w.shape[1]
    tile = tile if method.defers_filters else tile.for_pitch(channels)
    primitive = WinogradConv(PackedConv(conv, w.shape[0], tile, fill), **vars(method))
    packed, matrix = pack_filters(w, conv.groups, tile), primitive.for_filters
    apart = ops.reshape(packed, (conv.groups, -1, matrix.shape[1], channels, tile.width))
    if method.defers_filters:
        split = ops.reshape(apart, (*apart.shape[:3], -1, CHUNK, tile.vectors, tile.lanes))
        chunks = ops.transpose(split, _DEFERRED_ORDER)
        return emit(primitive, x, chunks)
    by_tap = ops.reshape(ops.cast(packed, FLOAT32), (-1, matrix.shape[1], channels * tile.width))
    left = ops.broadcast_to(ops.constant(matrix, FLOAT32), (by_tap.shape[0], *matrix.shape))
    transformed = left @ by_tap
    if transformed.data is None:  # It is too large to fold.
        transformed = lower_matmul(left, by_tap, target, FMA)
    transformed = ops.cast(ops.cast(transformed, dot.sums), dot.right)
    shape = (conv.groups, -1, len(matrix), channels, tile.width)
    plain = [ops.cast(apart, dot.right)] if dot.sums == FLOAT32 else []
    return emit(primitive, x, ops.reshape(transformed, shape), *plain)


def patch_counts(conv: Conv, shape: Sequence[Dim], transforms: Sequence[Transform]) -> list[Dim]:
    """With a dilation, a patch takes every so many places, and that many patches interleave."""
    steps = zip(conv.places(tuple(shape)), conv.windows, transforms, strict=True)
    return [
        shape[0],
        *(symbolic.ceil_div(n, t.outputs * w.dilation) * w.dilation for n, w, t in steps),
    ]
