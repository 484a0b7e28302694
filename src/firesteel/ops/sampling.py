"""Reading images at coordinates that come from data. Every such coordinate is clamped."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.ops import Window
from firesteel.ops.resize import REACH, clamped_index, filter_weight
from firesteel.symbolic import Dim

Pool: TypeAlias = Callable[[Value, Value], Value]


def sample(
    x: Value,
    images: Value,
    coordinates: Sequence[Value],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    combine: Callable[[Value, Value], Value] = ops.add,
) -> Value:
    """Interpolate `[N, C, *space]` at coordinates in pixels, one tensor for each axis of space.

    `images` holds checked indices along N. It and the coordinates broadcast to `[M, 1, *places]`,
    and the result is `[M, C, *places]`. Outside the image are zeros, its border or its reflection,
    whose mirror runs through the outer pixels if `align_corners`, and else along their far side.
    """
    ops.require(symbolic.at_least(symbolic.product(x.shape[2:]), 1), "the image is empty")
    channels = ops.reshape(ops.arange(x.shape[1]), (x.shape[1], *[1] * (coordinates[0].rank - 2)))

    planes = ops.reshape(x, (*x.shape[:2], symbolic.product(x.shape[2:])))

    def offset(index: list[Value]) -> Value:
        """Within a plane. All channels share it, and so the work of finding it."""
        *outer, last = index
        return last + offset(outer) * x.shape[1 + len(index)] if outer else last

    def blend(index: list[Value], inside: list[Value]) -> Value:
        if len(index) == len(coordinates):
            pixels = ops.gather_unchecked(planes, images, channels, offset(index))
            return ops.where(reduce(Value.__and__, inside), pixels, 0) if inside else pixels
        extent = x.shape[2 + len(index)]
        parts = []
        for at, weight in _taps(coordinates[len(index)], extent, mode, padding, align_corners):
            valid = [(at >= 0) & (at < extent)] if padding == "zeros" else []
            part = blend([*index, clamped_index(at, extent)], inside + valid)
            parts.append(part if weight is None else part * ops.cast(weight, x.dtype))
        return reduce(combine, parts)

    return blend([], [])


def _taps(
    at: Value, extent: Dim, mode: str, padding: str, align_corners: bool
) -> list[tuple[Value, Value | None]]:
    """The whole coordinates that are read along one axis, and their weights."""

    def mirrored(at: Value) -> Value:
        if padding != "reflection":
            return at
        edge = 0 if align_corners else -0.5
        span = ops.from_sizes(symbolic.maximum(extent - int(align_corners), 1), at.dtype)
        away = abs(at - edge)
        rest = away - ops.floor(away / (2 * span)) * (2 * span)
        back = ops.minimum(rest, 2 * span - rest) + edge
        return ops.where((at >= edge) & (at <= span + edge), at, back)

    if mode == "nearest":
        return [(ops.rint(mirrored(at)), None)]
    if padding != "reflection":
        # Nothing changes further out, and an infinite coordinate would have no fraction.
        at = ops.clip(at, -REACH[mode] - 1, extent + REACH[mode])
    base = ops.floor(at)
    steps = range(1 - REACH[mode], 1 + REACH[mode])
    return [(mirrored(base + n), filter_weight(mode, at - base - n)) for n in steps]


def _own_image(x: Value, rank: int) -> Value:
    return ops.reshape(ops.arange(x.shape[0]), (x.shape[0], *[1] * (rank - 1)))


def grid_sample(x: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    """`sample` at `[N, *places, axes]` points from -1 to 1, which list the last axis first."""
    coordinates = []
    for axis, extent in enumerate(x.shape[2:]):
        at = grid[:, None, ..., -1 - axis] + 1
        coordinates.append(at / 2 * (extent - 1) if align_corners else (at * extent - 1) / 2)
    return sample(x, _own_image(x, grid.rank), coordinates, mode, padding, align_corners)


def affine_grid(theta: Value, space: Sequence[Dim], align_corners: bool) -> Value:
    """The points for `grid_sample` that `[N, axes, axes + 1]` matrices map a regular grid to."""
    columns = ops.unsqueeze(theta, range(1, len(space) + 1))
    grid = columns[..., -1]
    for axis, extent in enumerate(space):
        steps = ops.arange(extent, theta.dtype) * 2
        span = symbolic.maximum(extent - 1, 1)
        at = (steps / span if align_corners else (steps + 1) / extent) - 1
        along = ops.reshape(at, (extent, *[1] * (len(space) - axis)))
        grid = grid + columns[..., len(space) - 1 - axis] * along
    return grid


def deformable_conv(
    x: Value,
    w: Value,
    offsets: Value,
    mask: Value | None,
    sliding: Sequence[Window],
    groups: int,
    offset_groups: int,
) -> Value:
    """A convolution in which each tap moves by an offset and is scaled by a mask, both of which
    vary from place to place. Each group of channels has its own."""
    batch, channels, *space = x.shape
    places, taps = ops.views.window_places(space, sliding), [window.size for window in sliding]
    count, copies = math.prod(taps), batch * offset_groups
    offsets = ops.conform(
        offsets, (batch, offset_groups * count * len(space), *places), "the offset tensor"
    )
    offsets = ops.reshape(ops.widen(offsets), (copies, 1, count, len(space), *places))
    shape = (count, *places)
    tap, *place = symbolic.axes(shape)
    moves = zip(sliding, place, symbolic.unflatten(tap, taps), strict=True)
    coordinates = [
        offsets[:, :, :, axis] + ops.iota(shape, window.source(at, step), offsets.dtype)
        for axis, (window, at, step) in enumerate(moves)
    ]
    grouped = ops.reshape(ops.widen(x), (copies, channels // offset_groups, *space))
    columns = sample(grouped, _own_image(grouped, x.rank + 1), coordinates)
    if mask is not None:
        mask = ops.conform(mask, (batch, offset_groups * count, *places), "the mask")
        columns = columns * ops.reshape(ops.widen(mask), (copies, 1, *shape))
    columns = ops.reshape(ops.cast(columns, x.dtype), (batch, channels * count, *places))
    filters = ops.reshape(w, (w.shape[0], w.shape[1] * count, *[1] * len(space)))
    return ops.conv(columns, filters, [Window(1)] * len(space), groups)


def _one_by_one(pool: Pool, images: Value, boxes: Value) -> Value:
    """Pool each region by itself, for when its size decides how many elements it reads."""

    def step(trip: Dim, _: list[Value]) -> tuple[Dim, Sequence[Value], Sequence[Value]]:
        return 1, [], [pool(ops.narrow(images, 0, trip, 1), ops.narrow(boxes, 0, trip, 1))[0]]

    return ops.loop(boxes.shape[0], [], step)[1][0]


def _spread(x: Value, axis: int) -> Value:
    """`[regions, bins, taps]` along an axis, for `[regions, channels, *bins, *taps]`."""
    return ops.unsqueeze(x, (1, 3 - axis, 5 - axis))


def roi_align(
    x: Value,
    images: Value,
    boxes: Value,
    bins: Sequence[int],
    samples: int,
    least_side: float,
    average: bool,
) -> Value:
    """Pool a grid of bilinear samples in each bin of each `(left, top, right, bottom)` box.

    `samples` is the side of that grid, or 0 for about one sample to a pixel. Without `average`,
    the result is the largest weighted pixel of any sample, as Mask R-CNN's first export had it.
    """

    def pool(images: Value, boxes: Value) -> Value:
        coordinates, near, counts = [], [], []
        for axis, extent in enumerate(x.shape[2:]):
            start, end = boxes[:, 1 - axis, None, None], boxes[:, 3 - axis, None, None]
            step = ops.maximum(end - start, least_side) / bins[axis]
            count = samples or ops.to_size(
                ops.maximum(ops.cast(ops.ceil(step), dtypes.INT64), 0), hint=2
            )
            within = (ops.arange(count, x.dtype) + 0.5) * step / count
            at = _spread(start + ops.arange(bins[axis], x.dtype)[:, None] * step + within, axis)
            coordinates.append(ops.clip(at, 0, extent - 1))
            near.append((at >= -1) & (at <= extent))
            counts.append(count)
        image = ops.unsqueeze(images, range(1, 6))
        combine = ops.add if average else ops.maximum
        values = sample(x, image, coordinates, padding="border", combine=combine)
        values, total = ops.where(near[0] & near[1], values, 0), symbolic.product(counts)
        if average:
            return ops.reduce_sum(values, (4, 5)) / symbolic.maximum(total, 1)
        return ops.where(ops.from_sizes(total) > 0, ops.reduce_max(values, (4, 5)), 0)

    images = ops.checked_index(images, x.shape[0])
    return pool(images, boxes) if samples else _one_by_one(pool, images, boxes)


def roi_max_pool(x: Value, images: Value, boxes: Value, bins: Sequence[int]) -> Value:
    """The largest pixel in each bin of each box, whose ends are whole and included, or 0."""
    ops.require(symbolic.at_least(symbolic.product(x.shape[2:]), 1), "the image is empty")

    def pool(images: Value, boxes: Value) -> Value:
        index, filled = [], []
        for axis, extent in enumerate(x.shape[2:]):
            start, end = boxes[:, 1 - axis, None, None], boxes[:, 3 - axis, None, None]
            step = ops.maximum(end - start + 1, 1) / bins[axis]
            place = ops.arange(bins[axis], boxes.dtype)[:, None]
            low = clamped_index(ops.floor(place * step) + start, extent + 1)
            high = clamped_index(ops.ceil((place + 1) * step) + start, extent + 1)
            widest = ops.to_size(ops.maximum(ops.reduce_max(high - low), 1), hint=2)
            # A narrower bin reads its last pixel again, which leaves its maximum as it is.
            reads = ops.maximum(ops.minimum(low + ops.arange(widest), high - 1), 0)
            index.append(_spread(reads, axis))
            filled.append(_spread(low < high, axis)[..., 0, 0])
        channels = ops.unsqueeze(ops.arange(x.shape[1]), range(1, 5))
        values = ops.gather_unchecked(x, ops.unsqueeze(images, range(1, 6)), channels, *index)
        return ops.where(filled[0] & filled[1], ops.reduce_max(values, (4, 5)), 0)

    return _one_by_one(pool, ops.checked_index(images, x.shape[0]), boxes)
