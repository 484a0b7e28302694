"""From the memory of some pictures to a model's normalized input."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from firesteel import ops, symbolic
from firesteel.dtypes import FLOAT32, INT64
from firesteel.format.image_input import ImageInput
from firesteel.format.pictures import FORMATS, MATRICES, MAX_SIDE, RANGES, Column, PixelFormat
from firesteel.graph import Value, emit
from firesteel.graph.resample import Resample
from firesteel.ops import filters
from firesteel.symbolic import Dim

MAX_BYTES = 2**57
"""The pictures of one run may lie anywhere in the address space."""
_MAX_PITCH = 2**40


def prepared(
    memory: Value, table: Value, largest: tuple[Dim, Dim], image: ImageInput, channels: str
) -> Value:
    """Float32 `[picture, channel, row, column]`. `image` has its scale settled."""
    table = _checked(table, memory.size, largest, image)
    lengths = table[:, Column.HEIGHT], table[:, Column.WIDTH]
    fitted, places = image.fitted(*lengths, ops.where), image.size or largest
    down, across = (
        filters.Side(lengths[n], *fitted[n], places[n], _shrinking(image, largest, n))
        for n in range(2)
    )
    passes = *filters.taps(down, across, image), *filters.taps(across, down, image)
    resample = Resample(channels, image.like == "pillow", largest, image.size is not None)
    x = emit(resample, memory, table, _matrices(table), *passes)

    def per_channel(numbers: ArrayLike) -> Value:
        return ops.constant(np.reshape(numbers, (-1, 1, 1)), FLOAT32)

    if image.fit == "letterbox":
        x = ops.where(across.inside[:, None, None, :], x, per_channel(image.fill))
        x = ops.where(down.inside[:, None, :, None], x, per_channel(image.fill))
    assert image.scale is not None
    gain, bias = np.divide(image.scale, image.std), np.divide(image.mean, image.std)
    return x * per_channel(gain) - per_channel(bias)


def _shrinking(image: ImageInput, largest: tuple[Dim, Dim], axis: int) -> tuple[Dim, Dim]:
    if image.size is None:
        return 1, 1
    tall, wide = image.frame
    ratios = largest[0] * wide, largest[1] * tall
    choose = {"crop": symbolic.minimum, "letterbox": symbolic.maximum}.get(image.fit)
    return choose(*ratios) if choose else ratios[axis], tall * wide


def by_format(table: Value, fact: Callable[[PixelFormat], object]) -> Value:
    """An integer or a list of them about each picture's format, as `[picture, ...]`."""
    facts = ops.constant([fact(layout) for layout in FORMATS.values()], INT64)
    return ops.take_unchecked(facts, ops.clip(table[:, Column.FORMAT], 0, len(FORMATS) - 1), 0)


def _checked(table: Value, size: Dim, largest: tuple[Dim, Dim], image: ImageInput) -> Value:
    """The table, once it is certain to describe pictures that lie within the memory."""
    most = [len(FORMATS) - 1, len(MATRICES) - 1, len(RANGES) - 1, *[MAX_SIDE] * 4]
    fits = (table >= 0) & (table <= ops.constant([*most, *[MAX_BYTES, _MAX_PITCH] * 3]))
    valid = ops.reduce_min(ops.cast(fits, INT64), 1) > 0
    for column, limit in zip((Column.HEIGHT, Column.WIDTH), largest, strict=True):
        valid &= (table[:, column] >= (1 if image.size else limit)) & (table[:, column] <= limit)
        valid &= table[:, column] > 0
    for plane in range(3):
        step = by_format(table, lambda layout, n=plane: (*layout.steps, 0, 0)[n])  # type: ignore[misc]
        row = (table[:, Column.TOP] + table[:, Column.HEIGHT] - 1) >> min(plane, 1)
        last = (table[:, Column.LEFT] + table[:, Column.WIDTH] - 1) >> min(plane, 1)
        start, pitch = (table[:, field + 2 * plane] for field in (Column.START, Column.PITCH))
        valid &= (step < 1) | (start + row * pitch + (last + 1) * step <= size)
    message = (
        "a row of the table has an unknown code, or does not fit the memory or the largest size"
    )
    return ops.check(table, valid[:, None], message)


def _matrices(table: Value) -> Value:
    known = [_to_rgb(*shares, span) for shares in MATRICES.values() for span in RANGES]
    choice = table[:, Column.MATRIX] * len(RANGES) + table[:, Column.RANGE]
    choice = ops.where(by_format(table, lambda layout: layout.is_yuv), choice, len(known))
    return ops.take_unchecked(ops.constant([*known, np.eye(3, 4)], FLOAT32), choice, 0)


def _to_rgb(red: float, blue: float, span: str) -> np.ndarray:
    """The inverse of the standards' definition of Y, U and V, which also takes a 1."""
    luma = np.array([red, 1 - red - blue, blue])
    u, v = (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)
    gains, black = ([219, 224, 224], 16) if span == "limited" else ([255] * 3, 0)
    inverse = np.linalg.inv([luma, u, v]) * 255 / gains
    return np.column_stack([inverse, -inverse @ [black, 128, 128]])
