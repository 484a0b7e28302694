"""`ImageInput`: how a picture becomes a model's input. An engine file keeps it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from firesteel.arguments import positive
from firesteel.errors import OptionError, ShapeError
from firesteel.format.pictures import FORMATS, MATRICES, MAX_SIDE, RANGES

_CHOICES: dict[str, Collection[str | None]] = {
    "format": FORMATS,
    "matrix": MATRICES,
    "range": RANGES,
    "fit": ("stretch", "crop", "letterbox"),
    "align": ("center", "corner"),
    "filter": ("nearest", "bilinear", "bicubic", "lanczos", "area"),
    "like": ("pillow", "opencv"),
    "channels": ("rgb", "bgr"),
    "layout": ("nchw", "nhwc", "chw", "hwc", "nhw", "hw", None),
}


def check_choice(name: str, value: Any) -> None:
    if not isinstance(value, str | None) or value not in _CHOICES[name]:
        choices = ", ".join(filter(None, _CHOICES[name]))
        raise OptionError(f"{name} cannot be {value!r}. It is one of: {choices}")


@dataclass(frozen=True)
class ImageInput:
    """The picture is fitted to the model's size, and the model gets `(byte * scale - mean) / std`.

    `format`, `matrix` and `range` say how to read a plain array. A `Picture` has its own.
    """

    format: str = "rgb"
    _: KW_ONLY
    matrix: str = "bt601"
    range: str = "limited"
    # Height and width. Without it they are the model's, or else the picture's own.
    size: Any = None
    fit: str = "stretch"
    shorter: int | None = None  # For "crop": resize the shorter side to this first.
    align: str = "center"
    fill: Any = 114  # For "letterbox": the bytes of the border.
    filter: str = "bilinear"
    like: str = "pillow"
    channels: str = "rgb"  # The model's order, which `fill`, `mean` and `std` follow.
    layout: str | None = None
    scale: float | None = None  # By default 1 / 255, or 1 if the model takes integers.
    mean: Any = 0
    std: Any = 1

    def __post_init__(self) -> None:
        for name in _CHOICES:
            check_choice(name, getattr(self, name))
        settled: dict[str, Any] = {
            name: _numbers(name, getattr(self, name)) for name in ("fill", "mean", "std")
        }
        if self.scale is not None:
            (settled["scale"],) = _numbers("scale", self.scale, (1,))
        if self.size is not None:
            sides = tuple(_side("size", n) for n in _numbers("size", self.size, (1, 2)))
            settled["size"] = (sides * 2)[:2]
        if self.shorter is not None:
            settled["shorter"] = _side("shorter", *_numbers("shorter", self.shorter, (1,)))
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        if 0 in self.std:
            raise OptionError("std cannot be 0")
        if not all(0 <= n <= 255 for n in self.fill):
            raise OptionError(f"fill is in bytes, from 0 to 255, so it cannot be {self.fill}")
        if self.scale is None and max(map(abs, self.mean + self.std)) > 1:
            raise OptionError(
                "mean and std apply after scale, which is 1 / 255 by default, but these are above "
                "1. If they are in bytes, give scale=1"
            )
        if self.shorter is not None and self.fit != "crop":
            raise OptionError('shorter goes with fit="crop"')
        if self.shorter is not None and self.size and self.shorter < max(self.size):
            raise OptionError(f"a crop of {self.size} does not fit a side of {self.shorter}")

    @property
    def frame(self) -> tuple[int, int]:
        """The height and width that the resized picture covers, or fits inside."""
        return self.size if self.shorter is None else (self.shorter, self.shorter)

    def fitted(
        self, height: Any, width: Any, where: Callable[..., Any] = np.where
    ) -> list[tuple[Any, Any]]:
        """Down and across: a picture's resized length, and where in that the model's input starts.

        The sizes are integers, or with a graph's `where` its tensors.
        """
        if self.size is None or self.fit == "stretch":
            lengths = (height, width) if self.size is None else self.size
            return [(0 * height + n, 0 * height) for n in lengths]
        (tall, wide), is_crop = self.frame, self.fit == "crop"
        # Torchvision rounds a length down, and detectors round theirs to the nearest.
        down = (2 * height * wide + width * (not is_crop)) // (2 * width)
        across = (2 * width * tall + height * (not is_crop)) // (2 * height)
        by_height = width * tall >= height * wide if is_crop else width * tall <= height * wide
        sides = []
        lengths = where(by_height, tall, down), where(by_height, across, wide)
        for length, wanted in zip(lengths, self.size, strict=True):
            length = where(length < 1, 1, length)
            spare = length - wanted
            # Torchvision rounds half of what it crops to the even number.
            start = (spare + spare // 2 % 2) // 2 if is_crop else -(-spare // 2)
            sides.append((length, start * (self.align == "center")))
        return sides

    def picture_boxes(self, boxes: Any, height: int, width: int) -> np.ndarray:
        """Boxes `[..., (left, top, right, bottom)]` in the model's pixels, moved to those of a
        picture of this size and clipped to it."""
        boxes = np.asarray(boxes)
        boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
        if boxes.shape[-1:] != (4,):
            raise ShapeError(f"boxes are [..., 4], with no score or label, not {list(boxes.shape)}")
        height, width = positive("height", height), positive("width", width)
        (tall, top), (wide, left) = self.fitted(height, width)
        moved = np.add(boxes, [left, top] * 2) * ([width / wide, height / tall] * 2)
        return np.clip(moved, 0, [width, height] * 2)


def _numbers(name: str, given: Any, counts: Sequence[int] = (1, 3)) -> tuple[float, ...]:
    try:
        numbers = tuple(np.asarray(given, np.float64).ravel().tolist())
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        count = "one finite number" + "".join(f" or {n}" for n in counts[1:])
        raise OptionError(f"{name} takes {count}, not {given!r}")
    return numbers


def _side(name: str, number: float) -> int:
    if not (number.is_integer() and 1 <= number <= MAX_SIDE):
        raise OptionError(f"{name} is in whole pixels from 1 to {MAX_SIDE}, not {number:g}")
    return int(number)
