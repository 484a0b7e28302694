"""The taps of one pass of a resize, as Pillow and OpenCV choose them for pictures of bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from firesteel import ops, symbolic
from firesteel.dtypes import FLOAT32, FLOAT64, INT64
from firesteel.format.image_input import ImageInput
from firesteel.graph import Value
from firesteel.ops.resize import filter_weight
from firesteel.symbolic import Dim

# How many pixels each filter spans where nothing shrinks.
_SPANS = {
    "pillow": {"nearest": 1, "area": 1, "bilinear": 2, "bicubic": 4, "lanczos": 6},
    "opencv": {"nearest": 1, "area": 1, "bilinear": 2, "bicubic": 4, "lanczos": 8},
}
_SHARPNESS = {"pillow": -0.5, "opencv": -0.75}


@dataclass(frozen=True)
class Side:
    """One axis of each picture. The tensors are int64 `[picture]`."""

    length: Value
    resized: Value
    start: Value  # Where in the resized picture the result begins. It may be outside.
    places: Dim
    shrinking: tuple[Dim, Dim]  # A fraction that `length / resized` passes only by rounding.

    @property
    def positions(self) -> Value:
        """`[picture, place]` in the resized picture."""
        return self.start[:, None] + ops.arange(self.places)

    @property
    def inside(self) -> Value:
        return (self.positions >= 0) & (self.positions < self.resized[:, None])


def taps(side: Side, other: Side, image: ImageInput) -> tuple[Value, Value, Value]:
    """Positions, weights and counts, as `Resample` takes them."""
    name = image.filter if image.size else "nearest"
    span, is_pillow = _SPANS[image.like][name], image.like == "pillow"
    widens = name != "nearest" and (is_pillow or name == "area")
    most: Dim = span
    if widens:  # One more span leaves room for a resized length that was rounded down.
        top, bottom = side.shrinking
        most = symbolic.maximum(symbolic.ceil_div((span + 1) * top, bottom), span) + 2
    length, resized = (ops.cast(x, FLOAT64)[:, None, None] for x in (side.length, side.resized))
    at = ops.cast(ops.clip(side.positions, 0, side.resized[:, None] - 1), FLOAT64)[..., None]
    # Each library's own rounding decides where a centre falls exactly between two pixels.
    scale = length / resized if is_pillow else 1 / (resized / length)
    steps = ops.arange(most, FLOAT64)
    if name == "nearest":
        first = ops.floor(_centres(at, scale, image) if is_pillow else at * scale)
        weights, count = ops.full(first.shape, 1, FLOAT32), 0 * scale + 1
    elif is_pillow:
        centre, stretch = (at + 0.5) * scale, ops.maximum(scale, 1)
        first = ops.maximum(ops.floor(centre - span / 2 * stretch + 0.5), 0)
        weights = _weight(image, (first + steps - centre + 0.5) * (1 / stretch))
        weights = ops.where(first + steps < length, weights, 0)
        count = ops.minimum(ops.floor(span * stretch) + 1, length)
    elif name == "area":
        first, count = ops.floor(at * scale), ops.floor(scale) + 2
        covered = ops.minimum((at + 1) * scale, first + steps + 1)
        covered = ops.maximum(covered - ops.maximum(at * scale, first + steps), 0)
        # Where either axis grows, OpenCV shares each result between two pixels along both.
        share = ops.maximum(at + 1 - (first + 1) * (resized / length), 0)
        share = share - ops.floor(share)
        pair = ops.where(steps < 1, 1 - share, ops.where(steps < 2, share, 0))
        grows = (side.resized > side.length) | (other.resized > other.length)
        weights = ops.cast(ops.where(grows[:, None, None], pair, covered), FLOAT32)
    else:
        centre = (at + 0.5) * scale - 0.5
        first, count = ops.floor(centre) - (span // 2 - 1), 0 * scale + span
        weights = _weight(image, first + steps - centre)
    positions = ops.cast(ops.clip(first + steps, 0, length - 1), INT64)
    counts = ops.minimum(ops.cast(count[:, 0, 0], INT64), most)
    return positions, weights / ops.reduce_sum(weights, -1, True), counts


def _centres(at: Value, scale: Value, image: ImageInput) -> Value:
    """Pillow's nearest filter adds its step up. What a crop skips has no bound to sum over."""
    if image.fit == "crop" or image.size is None:
        return (at + 0.5) * scale
    steps = ops.where(ops.arange(at.shape[1])[:, None] < 1, 0.5 * scale, scale)
    picture, _, tap = ops.positions(at.shape)
    return ops.gather_unchecked(ops.scan("add", steps, 1), picture, ops.cast(at, INT64), tap)


def _weight(image: ImageInput, distance: Value) -> Value:
    if image.filter == "area":
        return ops.cast((distance > -0.5) & (distance <= 0.5), FLOAT32)
    distance = ops.cast(distance, FLOAT32)
    if image.filter != "lanczos":
        mode = image.filter.removeprefix("bi")
        return filter_weight(mode, distance, _SHARPNESS[image.like])
    lobes = _SPANS[image.like]["lanczos"] // 2
    angle = ops.maximum(abs(distance), 1e-6) * math.pi
    window = ops.sin(angle) * ops.sin(angle / lobes) * lobes / (angle * angle)
    return ops.where(abs(distance) < lobes, window, 0)
