"""The primitive that reads pictures where they lie, converts their colours and resizes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firesteel.dtypes import FLOAT32
from firesteel.format.pictures import FORMATS, MATRICES, Column
from firesteel.graph.core import Primitive, Sizes, Type, Value
from firesteel.symbolic import Dim, Shape

_RED, _BLUE = MATRICES["bt601"]
LUMA = (_RED, 1 - _RED - _BLUE, _BLUE)
"""The shares of red, green and blue in gray."""


@dataclass(frozen=True)
class Resample(Primitive):
    """Whole numbers from 0 to 255, as float32 `[picture, channel, row, column]`.

    The inputs are the memory, a table of `format.pictures.Column` that is known to lie within it,
    and for each picture the matrix `[3, 4]` from its three samples and a 1 to red, green and blue.
    Then come three for the vertical pass and three for the horizontal one, which runs first:
    - `[picture, place, tap]` positions within the picture, which grow along both axes;
    - the weight of each;
    - for each picture, how many taps there are before all its weights are zero.
    """

    channels: str  # "rgb", "bgr" or "gray"
    rounds_between: bool  # The first pass gives bytes too.
    largest: tuple[Dim, Dim]  # No picture is taller or wider.
    resizes: bool  # If not, each place has one tap, which is that place.

    folds = False
    takes_epilogue = True

    @property
    def order(self) -> tuple[int, ...]:
        """Which of red, green and blue each channel is. Gray takes the place of red."""
        return {"rgb": (0, 1, 2), "bgr": (2, 1, 0), "gray": (0,)}[self.channels]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        down, across = inputs[3], inputs[6]
        return [(FLOAT32, (down.shape[0], len(self.order), down.shape[1], across.shape[1]))]

    def needs_dense(self, operand: int) -> bool:
        return True

    def rarely_reads(self, operand: int) -> bool:
        return operand == 0  # It spans the gaps between pictures, so its size says nothing.

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        count, channels, height, width = result
        return count * channels * width * (self.largest[0] * inputs[6][2] + height * inputs[3][2])

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        memory, table, matrices, rows, down, _, columns, across, _ = inputs
        result = np.empty((len(table), len(self.order), rows.shape[1], columns.shape[1]), FLOAT32)
        for n, entry in enumerate(table):
            x = _rounded(np.tensordot(matrices[n], _samples(memory, entry), 1))
            x = _rounded(np.tensordot([LUMA], x, 1)) if self.channels == "gray" else x
            x = (x[list(self.order)][:, :, columns[n]] * across[n]).sum(-1)
            x = _rounded(x) if self.rounds_between else x
            result[n] = _rounded((x[:, rows[n]] * down[n][..., None]).sum(-2))
        return [result]


def _samples(memory: np.ndarray, entry: np.ndarray) -> np.ndarray:
    layout = list(FORMATS.values())[entry[Column.FORMAT]]
    y, x = np.indices((entry[Column.HEIGHT], entry[Column.WIDTH]))
    samples = np.ones((4, *y.shape))
    for n, (plane, byte) in enumerate(layout.channels):
        start, pitch = entry[Column.START + 2 * plane :][:2]
        row, column = y + entry[Column.TOP] >> bool(plane), x + entry[Column.LEFT] >> bool(plane)
        samples[n] = memory[start + row * pitch + column * layout.steps[plane] + byte]
    return samples


def _rounded(x: np.ndarray) -> np.ndarray:
    return np.clip(np.floor(x + 0.5), 0, 255)
