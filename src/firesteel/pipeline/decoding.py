"""Picture files to upright pictures of bytes."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import struct
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from firesteel import extras
from firesteel.arguments import positive
from firesteel.errors import DataError, Error, FileError, InputError, LimitError, OptionError
from firesteel.format.image_input import ImageInput
from firesteel.format.manifest import PictureSpec
from firesteel.format.pictures import MAX_SIDE
from firesteel.pipeline import jpeg_header
from firesteel.pipeline.pool import Pool
from firesteel.runtime.pictures import Picture

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 1 << 30
# Pillow knows more, and for some of those it starts other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_ORIENTATION = 0x0112
WHITE = 255, 255, 255


class Turn(NamedTuple):
    """What sets a picture upright: whether to swap the axes, and then the step along each."""

    swaps: bool
    down: int
    across: int

    def view(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.swapaxes(0, 1) if self.swaps else pixels)[:: self.down, :: self.across]


UPRIGHT = Turn(False, 1, 1)
_EXIF_TURNS = {
    2: Turn(False, 1, -1),
    3: Turn(False, -1, -1),
    4: Turn(False, -1, 1),
    5: Turn(True, 1, 1),
    6: Turn(True, 1, -1),
    7: Turn(True, -1, -1),
    8: Turn(True, -1, 1),
}


def library(name: str) -> ModuleType:
    return extras.require(name, "media", "reading and writing pictures and video")


@contextlib.contextmanager
def opened(path: Any) -> Iterator[io.BufferedReader]:
    """A regular file. Its errors leave the name to the caller."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file, not a {type(path).__name__}")
    if b"\0" in os.fsencode(path):
        raise FileError("its name has a null character")
    try:
        # Opening a pipe would wait for its writer.
        with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise FileError("it is not a regular file")
            yield file
    except OSError as error:
        raise FileError(f"it cannot be read: {error.strerror}") from error


def read(path: Any, pool: Pool) -> np.ndarray:
    with opened(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
            raise LimitError(f"it has {size:,} bytes, but the limit is {MAX_FILE_BYTES:,}")
        data = pool.take([size])
        return data[: file.readinto(data.data)]


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels or max(height, width) > MAX_SIDE:
        raise LimitError(
            f"it is {width} by {height} pixels, but the limits are {MAX_SIDE:,} a side and "
            f"{max_pixels:,} in all (max_pixels)"
        )


def decode(source: Any, **settings: Any) -> Picture:
    """One picture in RGB, from a path or a file's bytes, with the keywords of `Flow.decode`."""
    decoder = Decoder(**settings)
    try:
        return decoder(source)
    except Error as error:
        name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the picture"
        raise type(error)(f"cannot decode {name}: {error}") from error


class Decoder:
    def __init__(
        self, shrink_for: Any = None, max_pixels: int = MAX_PIXELS, background: Any = WHITE
    ) -> None:
        self.jpeg, self.pillow = library("simplejpeg"), library("PIL.Image")
        self.wanted, self.pool = _image_input(shrink_for), Pool()
        self.max_pixels = positive("max_pixels", max_pixels)
        self.background = None if background is None else _colour(background)

    def __call__(self, source: Any) -> Picture:
        if isinstance(source, np.ndarray) and not source.flags.c_contiguous:
            raise InputError(
                f"expected a file's bytes, not an array {list(source.shape)} with gaps"
            )
        is_data = isinstance(source, bytes | bytearray | memoryview | np.ndarray)
        data = np.frombuffer(source, np.uint8) if is_data else read(source, self.pool)
        try:
            rgb = self._jpeg(data) if data[:2].tobytes() == b"\xff\xd8" else None
            return Picture(self._other(data) if rgb is None else rgb)
        except self.pillow.UnidentifiedImageError:
            kinds = f"a damaged file, or none of {', '.join(_FORMATS)}"
            raise DataError(f"it is {kinds if data.size else 'empty'}") from None
        except self.pillow.DecompressionBombError as error:
            raise LimitError(f"{error} Pillow's own limit is MAX_IMAGE_PIXELS") from None
        except Error:
            raise
        except Exception as error:  # Pillow's readers raise whatever a damaged field leads to.
            raise DataError(f"it is damaged: {error or type(error).__name__}") from error

    def _jpeg(self, data: np.ndarray) -> np.ndarray | None:
        """None for a file that Pillow must read, or say what is wrong with."""
        height, width, components, tags = jpeg_header.read(data.data)
        check_size(height, width, self.max_pixels)
        if not height * width or components == 4:  # Four are CMYK.
            return None
        tagged = self.pillow.Image()
        tagged.info = tags
        turn = _turn(tagged)
        factor = self._shrinking(*((width, height) if turn.swaps else (height, width)))
        height, width = -(-height // factor), -(-width // factor)
        least = {"min_height": height, "min_width": width} if factor > 1 else {}
        try:
            memory = self.pool.take([height * width * 3])
            rgb = self.jpeg.decode_jpeg(data, "RGB", buffer=memory, **least)
        except ValueError as error:
            # Pillow would hide bad codes. It notices a cut, and passes the padding of some cameras.
            if "Corrupt" in str(error) and "extraneous" not in str(error):
                raise
            return None
        return rgb if turn == UPRIGHT else self._upright(rgb, turn)

    def _shrinking(self, height: int, width: int) -> int:
        """The JPEG decoder's largest fast reduction that leaves no resize to enlarge."""
        if self.wanted is None:
            return 1
        (tall, _), (wide, _) = self.wanted.fitted(height, width)
        return next((n for n in (8, 4, 2) if height >= n * tall and width >= n * wide), 1)

    def _other(self, data: np.ndarray) -> np.ndarray:
        with self.pillow.open(io.BytesIO(data.data), formats=_FORMATS) as image:
            check_size(image.height, image.width, self.max_pixels)
            image.load()  # This turns a TIFF upright, and finds EXIF at the end of a PNG.
            turn, flat = _turn(image), image
            if image.mode == "F":
                raise DataError("its samples are floats, which have no agreed range")
            if image.mode.startswith("I"):  # Pillow would clip these 16 bits, and not scale them.
                samples = np.asarray(image)
                flat = self.pillow.fromarray((samples / 257 + 0.5).clip(0, 255).astype(np.uint8))
                if (clear := image.info.get("transparency")) is not None:
                    flat.putalpha(self.pillow.fromarray((samples != clear) * np.uint8(255)))
            if flat.has_transparency_data:
                flat = flat.convert("RGBA")
                if self.background is not None:
                    under = self.pillow.new("RGBA", image.size, self.background)
                    flat = self.pillow.alpha_composite(under, flat)
            return self._upright(
                np.asarray(flat if flat.mode == "RGB" else flat.convert("RGB")), turn
            )

    def _upright(self, rgb: np.ndarray, turn: Turn) -> np.ndarray:
        pixels = turn.view(rgb.view("V3")[..., 0])  # NumPy then moves pixels, not single bytes.
        upright = self.pool.take([*pixels.shape, 3])
        upright.view("V3")[..., 0] = pixels
        return upright


def _turn(image: Any) -> Turn:
    try:
        return _EXIF_TURNS.get(image.getexif().get(_ORIENTATION), UPRIGHT)
    except (SyntaxError, ValueError, struct.error):  # Viewers pass over a damaged EXIF block.
        return UPRIGHT


def _colour(given: Any) -> tuple[int, ...]:
    parts = tuple(given) if isinstance(given, tuple | list) else (given,) * 3
    if len(parts) != 3 or not all(isinstance(n, int) and 0 <= n <= 255 for n in parts):
        raise OptionError(f"background is None, one byte or three, not {given!r}")
    return parts


def _image_input(given: Any) -> ImageInput | None:
    if given is None or isinstance(given, ImageInput):
        return given
    images = [x.image for x in getattr(given, "inputs", ()) if isinstance(x, PictureSpec)]
    if len(images) != 1:
        raise OptionError("shrink_for takes an ImageInput, or an engine that has just one")
    return images[0]
