"""Resizing and colour conversion outside a model, by engines that do nothing else."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.errors import InputError, OptionError
from firesteel.format.image_input import ImageInput
from firesteel.format.pictures import FORMATS
from firesteel.pipeline.pool import Pool
from firesteel.runtime import Engine, load
from firesteel.runtime.picture_inputs import pictures_of
from firesteel.runtime.pictures import Picture

_PLAIN = ImageInput(layout="nhwc")
# The others shape a model's input, which is not a picture of bytes.
_SETTINGS = tuple(
    x.name for x in fields(ImageInput) if x.name not in ("size", "layout", "scale", "mean", "std")
)


@functools.lru_cache(maxsize=32)
def _engine(image: ImageInput) -> Engine:
    from firesteel import compiler
    from firesteel.graph import Graph, Network, Value

    sides = image.size or (symbolic.symbol("height", hint=720), symbolic.symbol("width", hint=1280))
    x = Value(dtypes.UINT8, (1, *sides, 3), name="picture")
    network = Network(Graph([x], [], [x]), ["bytes"])
    return load(compiler.build(network, images={"picture": image}), device="cpu", threads=1)


def one_picture(value: Any, image: ImageInput = _PLAIN) -> Picture:
    if len(pictures := pictures_of(value, image)) != 1:
        raise InputError(f"expected one picture, not {len(pictures)}")
    return pictures[0]


def resizer(size: Any, **settings: Any) -> Callable[[Any], Picture]:
    for name in sorted(settings.keys() - _SETTINGS):
        raise OptionError(f"`resize` has no {name!r}. It takes: {', '.join(_SETTINGS)}")
    image, pool = ImageInput(size=size, layout="nhwc", **settings), Pool()
    engine = _engine(image)

    def resize(value: Any) -> Picture:
        picture = one_picture(value, image)
        result = pool.take([1, *(image.size or (picture.height, picture.width)), 3])
        engine.run(picture, out={"bytes": result})
        return Picture(result[0], image.channels)

    return resize


def to_rgb(picture: Any) -> np.ndarray:
    """A new array `[height, width, 3]`, such as to draw on. The first YUV one takes a build."""
    picture = one_picture(picture)
    if (layout := FORMATS[picture.format]).is_yuv:
        return _engine(_PLAIN).run(picture)["bytes"][0]
    if picture.format == "rgb":
        return picture.array().copy()
    return np.stack([picture.array()[..., byte] for _, byte in layout.channels], -1)


def dense_rgb(value: Any) -> np.ndarray:
    """The same, but not to change: it may be the picture's own memory."""
    picture = one_picture(value)
    return np.ascontiguousarray(picture.array()) if picture.format == "rgb" else to_rgb(picture)
