"""A picture: planes of bytes that stay where they are, and the part of them to use."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel.errors import InputError, LimitError, ShapeError
from firesteel.format.image_input import check_choice
from firesteel.format.pictures import FORMATS, MAX_SIDE
from firesteel.runtime import buffer

_SWAPPED = {"rgb": "bgr", "bgr": "rgb"}


class Picture:
    """Bytes in one of the pixel formats, for an `ImageInput`. Padded rows are not copied.

    `data` is `[height, width, bytes]`, or `[height, width]` for gray. For a YUV format it is a
    tuple of the planes, or all of them in one array `[height * 3 / 2, width]`.
    """

    def __init__(
        self, data: Any, format: str = "rgb", *, matrix: str = "bt601", range: str = "limited"
    ) -> None:
        for name, value in (("format", format), ("matrix", matrix), ("range", range)):
            check_choice(name, value)
        if not FORMATS[format].is_yuv:
            given = [array := bytes_of(data)]
            if format in _SWAPPED and array.ndim == 3 and array.strides[2] == -1:
                given, format = [array[..., ::-1]], _SWAPPED[format]
        elif isinstance(data, tuple | list):
            given = list(map(bytes_of, data))
        else:
            given = _split(bytes_of(data), format)
        self.format, self.matrix, self.range = format, matrix, range
        self.planes = _planes(given, format)
        self.left, self.top = 0, 0
        self.height, self.width = self.planes[0].shape[:2]

    def __repr__(self) -> str:
        return f"<Picture {self.format}, {self.width} wide and {self.height} high>"

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def crop(self, box: Sequence[float]) -> Picture:
        """The part `(left, top, right, bottom)`, with no copy. It is rounded to whole pixels and
        clipped to the picture, and keeps at least one."""
        try:
            left, top, right, bottom = (math.floor(float(x) + 0.5) for x in box)
        except (TypeError, ValueError, OverflowError):
            rule = "four finite numbers: left, top, right and bottom"
            raise InputError(f"a box is {rule}, not {box!r}") from None
        if right < left or bottom < top:
            raise InputError(
                f"the box {box!r} ends before it begins: give left, top, right, bottom"
            )
        part = copy.copy(self)
        left, top = min(max(left, 0), self.width - 1), min(max(top, 0), self.height - 1)
        part.left, part.width = self.left + left, max(min(right, self.width) - left, 1)
        part.top, part.height = self.top + top, max(min(bottom, self.height) - top, 1)
        return part

    def array(self) -> np.ndarray:
        """`[height, width, bytes]` of the picture's own memory, in a format other than YUV."""
        if FORMATS[self.format].is_yuv:
            raise InputError(f"{self} has several planes. `fs.pipeline.to_rgb` makes an array")
        return self.planes[0][self.top :, self.left :][: self.height, : self.width]


def is_pillows(value: Any) -> bool:
    return hasattr(value, "getbands")


def bytes_of(value: Any) -> np.ndarray:
    if is_pillows(value) and value.mode not in ("RGB", "RGBA", "RGBX", "L"):
        raise InputError(f'a Pillow image has mode {value.mode}. Call its convert("RGB") first')
    array = np.asarray(buffer.as_tensor(value, "a picture"))
    if array.dtype != np.uint8:
        kind = array.dtype.name if isinstance(value, np.ndarray) else type(value).__name__
        raise InputError(f"a picture is an array of uint8, neither scaled nor encoded, not {kind}")
    return array


def _split(array: np.ndarray, format: str) -> list[np.ndarray]:
    if array.ndim != 2 or len(array) % 3 or array.shape[1] % 2:
        raise ShapeError(
            f"{format} in one array is [height * 3 / 2, width] with an even height and width, not "
            f"{list(array.shape)}. For odd sizes, give Picture a tuple of the planes"
        )
    height, (pitch, step) = len(array) // 3 * 2, array.strides
    luma, chroma = array[:height], array[height:]
    if format != "i420":
        return [luma, chroma]
    if step != 1 or pitch % 2 or pitch < array.shape[1]:
        return _split(np.ascontiguousarray(array), format) if array.size else [luma] * 3
    # The chroma planes have half the pitch, as wherever a decoder pads one block of memory.
    width, half = array.shape[1] // 2, pitch // 2
    both = np.lib.stride_tricks.as_strided(chroma, (height, width), (half, 1))
    return [luma, both[: height // 2], both[height // 2 :]]


def _planes(given: Sequence[np.ndarray], format: str) -> tuple[np.ndarray, ...]:
    """Each as `[rows, samples, bytes]`, with its rows dense."""
    steps = FORMATS[format].steps
    height, width = (*given[0].shape, 0, 0)[:2] if given else (0, 0)
    chroma = (height + 1) // 2, (width + 1) // 2
    shapes = [(*(chroma if n else (height, width)), step) for n, step in enumerate(steps)]
    fits = len(given) == len(steps) and all(
        x.shape in (shape, (shape[0], shape[1] * shape[2]))
        for x, shape in zip(given, shapes, strict=True)
    )
    if not fits or not height or not width:
        have, need = (
            " and ".join(map(str, map(list, s))) for s in ([x.shape for x in given], shapes)
        )
        rule = f"needs {need}" if height and width else "needs a height and a width"
        raise ShapeError(f"a picture in {format} has shape {have}, but {rule}")
    if max(height, width) > MAX_SIDE:
        raise LimitError(f"a picture is {width} by {height}, but the limit is {MAX_SIDE} a side")
    planes = (x.reshape(shape) for x, shape in zip(given, shapes, strict=True))
    return tuple(
        x if x[0].flags.c_contiguous and x.strides[0] >= 0 else np.ascontiguousarray(x)
        for x in planes
    )
