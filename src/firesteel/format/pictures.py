"""Pixel formats, and the table that tells an engine's native code where its pictures are."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

MAX_SIDE = 65_535
"""The most pixels along one side of a picture, which is also JPEG's limit."""
PICTURE_ENDINGS = tuple(".jpg .jpeg .jpe .jfif .png .bmp .gif .pgm .ppm .tif .tiff .webp".split())  # noqa: SIM905


@dataclass(frozen=True)
class PixelFormat:
    steps: tuple[int, ...]  # For each plane, the bytes from one sample to the next.
    # The plane and the byte of red, green and blue, or of Y, U and V.
    channels: tuple[tuple[int, int], ...]

    @property
    def is_yuv(self) -> bool:
        """Then each sample of the later planes serves a square of four pixels."""
        return len(self.steps) > 1


# Engines store a format's position here, so new ones go last.
FORMATS = {
    "rgb": PixelFormat((3,), ((0, 0), (0, 1), (0, 2))),
    "bgr": PixelFormat((3,), ((0, 2), (0, 1), (0, 0))),
    "rgba": PixelFormat((4,), ((0, 0), (0, 1), (0, 2))),
    "bgra": PixelFormat((4,), ((0, 2), (0, 1), (0, 0))),
    "gray": PixelFormat((1,), ((0, 0), (0, 0), (0, 0))),
    "nv12": PixelFormat((1, 2), ((0, 0), (1, 0), (1, 1))),
    "nv21": PixelFormat((1, 2), ((0, 0), (1, 1), (1, 0))),
    "i420": PixelFormat((1, 1, 1), ((0, 0), (1, 0), (2, 0))),
}
MATRICES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
"""The shares of red and of blue in Y."""
RANGES = ("limited", "full")


class Column(IntEnum):
    """A row of int64 for each picture. Plane `n` has its start and pitch `2 * n` columns on."""

    FORMAT = 0
    MATRIX = 1
    RANGE = 2
    LEFT = 3  # The part to use, in pixels.
    TOP = 4
    WIDTH = 5
    HEIGHT = 6
    START = 7  # In bytes, from the start of the input's memory.
    PITCH = 8


COLUMNS = Column.START + 2 * 3


def native_names(name: str) -> tuple[str, str, str]:
    """The native inputs that stand for a picture input: its memory, its table, and a tensor of no
    elements whose shape is `[0, height, width]` of the tallest and the widest picture."""
    return name, f"{name}.table", f"{name}.largest"
