"""`Resample` as three generated kernels: to a word for each pixel, and the two passes."""

from __future__ import annotations

from firesteel import ops, symbolic
from firesteel.dtypes import FLOAT32, INT32
from firesteel.format.pictures import Column
from firesteel.graph import Value
from firesteel.graph.resample import LUMA, Resample
from firesteel.ops.pictures import by_format


def lower(resample: Resample, *inputs: Value) -> Value:
    memory, table, matrices, rows, down, _, columns, across, _ = inputs
    words = _words(resample, memory, table, matrices)
    (count, tallest, _), channels = words.shape, len(resample.order)
    picture, channel, row, *_ = ops.positions((count, channels, tallest, *columns.shape[1:]))
    shifts = ops.constant([8 * n for n in resample.order], INT32)[:, None, None, None]
    taps = ops.gather_unchecked(words, picture, row, columns[:, None, None]) >> shifts & 255
    x = ops.reduce_sum(ops.cast(taps, FLOAT32) * across[:, None, None], -1)
    x = _rounded(x) if resample.rounds_between else x
    shape = (count, channels, rows.shape[1], columns.shape[1], rows.shape[2])
    picture, channel, _, column, _ = ops.positions(shape)
    taps = ops.gather_unchecked(x, picture, channel, rows[:, None, :, None], column)
    return _rounded(ops.reduce_sum(taps * down[:, None, :, None], -1))


def _words(resample: Resample, memory: Value, table: Value, matrices: Value) -> Value:
    """Red, green and blue in one int32, as `[picture, row, column]` of the largest picture."""

    def along(start: Column, length: Column, most: symbolic.Dim) -> Value:
        return table[:, start, None] + ops.minimum(ops.arange(most), table[:, length, None] - 1)

    y = along(Column.TOP, Column.HEIGHT, resample.largest[0])
    x = along(Column.LEFT, Column.WIDTH, resample.largest[1])
    facts = by_format(table, lambda f: [(p, byte, f.steps[p]) for p, byte in f.channels])
    samples = []
    for n in range(3):
        plane, byte, step = (facts[:, n, fact, None] for fact in range(3))
        start, pitch = (
            ops.gather_unchecked(table, ops.arange(table.shape[0])[:, None], 2 * plane + int(field))
            for field in (Column.START, Column.PITCH)
        )
        shift = ops.minimum(plane, 1)
        at = (start + byte + (y >> shift) * pitch)[:, :, None] + ((x >> shift) * step)[:, None]
        # A GPU goes on after a failed check, with a table of zeros.
        samples.append(ops.cast(ops.gather_unchecked(memory, ops.maximum(at, 0)), FLOAT32))
    matrices = matrices[..., None, None]
    colours = [
        _rounded(sum((s * matrices[:, c, n] for n, s in enumerate(samples)), matrices[:, c, 3]))
        for c in range(3)
    ]
    if resample.channels == "gray":
        red, green, blue = (c * share for c, share in zip(colours, LUMA, strict=True))
        return ops.cast(_rounded(red + green + blue), INT32)
    red, green, blue = (ops.cast(c, INT32) for c in colours)
    return red | green << 8 | blue << 16


def _rounded(x: Value) -> Value:
    return ops.clip(ops.floor(x + 0.5), 0, 255)
