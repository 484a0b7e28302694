"""From what a caller gives for a picture input to the three tensors that native code takes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from firesteel.errors import InputError, ShapeError
from firesteel.format.image_input import ImageInput
from firesteel.format.manifest import PictureSpec, TensorSpec
from firesteel.format.pictures import COLUMNS, FORMATS, MATRICES, RANGES
from firesteel.runtime import buffer, inputs, native
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.device import Device
from firesteel.runtime.pictures import Picture, bytes_of, is_pillows

_CODES = {name: n for names in (FORMATS, MATRICES, RANGES) for n, name in enumerate(names)}
_BY_BYTES = {"r": {1: "gray", 3: "rgb", 4: "rgba"}, "b": {1: "gray", 3: "bgr", 4: "bgra"}}


def pictures_of(value: Any, image: ImageInput) -> list[Picture]:
    """From a picture, an array of one or of several, or a list of any of those."""
    if isinstance(value, Picture):
        return [value]
    is_yuv = FORMATS[image.format].is_yuv
    is_objects = isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim == 1
    if isinstance(value, list) or is_objects or (isinstance(value, tuple) and not is_yuv):
        return [picture for item in value for picture in pictures_of(item, image)]
    colours = {"matrix": image.matrix, "range": image.range}
    if isinstance(value, tuple):
        return [Picture(value, image.format, **colours)]
    array, format = bytes_of(value), image.format
    if is_pillows(value):  # Pillow's images have one order, whatever arrays have.
        format, is_yuv = "rgb", False
    if is_yuv:
        is_batch = array.ndim == 3
    else:
        array = array[..., None] if array.ndim == 2 else array
        named = _BY_BYTES["b" if format[0] == "b" else "r"]
        if format == "gray" and array.ndim == 3 and array.shape[2] not in named:
            array = array[..., None]
        if array.ndim not in (3, 4) or array.shape[-1] not in named:
            raise ShapeError(
                "pictures are [height, width, bytes] or [batch, height, width, bytes], with 1, 3 "
                f"or 4 bytes a pixel, not {list(array.shape)}"
            )
        format, is_batch = named[array.shape[-1]], array.ndim == 4
    return [Picture(x, format, **colours) for x in (array if is_batch else [array])]


def pictures_for(value: Any, spec: PictureSpec) -> list[Picture]:
    try:
        pictures = pictures_of(value, spec.image)
    except (InputError, ShapeError) as error:
        raise type(error)(f"input {spec.name!r}: {error}") from None
    if spec.image.size is None and len({(x.height, x.width) for x in pictures}) > 1:
        raise ShapeError(
            f"input {spec.name!r} keeps each picture's size, so those of one run need the same. "
            "To resize them, give its ImageInput a size"
        )
    return pictures


def as_rows(value: Any, spec: PictureSpec) -> tuple[np.ndarray, Hashable]:
    """For a batcher: a vector of pictures, which it can cut and join with no copy of theirs, and
    a key that is equal for those that can share a run."""
    pictures = pictures_for(value, spec)
    return np.fromiter(pictures, object), None if spec.image.size else _largest(pictures)


def native_inputs(given: Any, specs: Sequence[TensorSpec], device: Device | None) -> list[Any]:
    """Each input, with three in the place of each that takes pictures. Only on a CPU do pictures
    in separate memory stay where they are."""
    tensors = []
    for value, spec in zip(inputs.in_order(given, specs), specs, strict=True):
        tensors += _described(value, spec, device) if isinstance(spec, PictureSpec) else [value]
    return tensors


def native_shapes(given: Any, spec: PictureSpec) -> list[tuple[int, ...]]:
    """The shapes of those three, from pictures, or from a dense batch or its shape."""
    is_sizes = isinstance(given, tuple | list) and given and isinstance(given[0], Integral)
    if is_sizes or len(getattr(given, "shape", ())) == len(spec.shape):
        count, height, width, *_ = shape = inputs.as_shape(given, spec)
        if FORMATS[spec.image.format].is_yuv:
            if height % 3 or width % 2:
                rule = "[batch, height * 3 / 2, width], with an even height and width"
                raise ShapeError(f"input {spec.name!r} has shape {list(shape)}, but needs {rule}")
            height = height // 3 * 2
    else:
        pictures = pictures_for(buffer.extent(given) if isinstance(given, Buffer) else given, spec)
        count, (height, width), shape = (
            len(pictures),
            _largest(pictures),
            dense_shape(pictures, spec),
        )
    return [(math.prod(shape),), (count, COLUMNS), (0, height, width)]


def dense_shape(value: Any, spec: PictureSpec) -> tuple[int, ...]:
    """The shape of the least tensor that would hold these pictures."""
    pictures = pictures_for(value, spec)
    (height, width), layout = _largest(pictures), FORMATS[spec.image.format]
    if layout.is_yuv:
        return len(pictures), (height + 1) // 2 * 3, width + width % 2
    return len(pictures), height, width, layout.steps[0]


def _largest(pictures: Sequence[Picture]) -> tuple[int, int]:
    return max((x.height for x in pictures), default=1), max((x.width for x in pictures), default=1)


def _described(value: Any, spec: PictureSpec, device: Device | None) -> list[Any]:
    if hasattr(value, "__dlpack__"):
        value = buffer.as_tensor(value, f"input {spec.name!r}")
    resident = value if isinstance(value, Buffer) and value.device == device else None
    pictures = pictures_for(value if resident is None else buffer.extent(resident), spec)
    least, most = spec.bounds[0]
    if len(pictures) < least or (most is not None and len(pictures) > most):
        takes = str(least) + ("" if most == least else f" to {most}" if most else " or more")
        raise ShapeError(f"input {spec.name!r} has {len(pictures)} pictures, but takes {takes}")
    planes = {id(x): x for picture in pictures for x in picture.planes}
    memory: Any
    if resident is None and (device is None or device.kind != "cpu"):
        memory, planes = _packed(planes)
    else:
        memory = _spanning(list(planes.values()))
    base = native.address_of(memory)
    if resident is not None:
        base = resident.address
        memory = Buffer.at(base, (resident.nbytes,), resident.dtype, resident.device, resident)
    table = np.zeros((len(pictures), COLUMNS), np.int64)
    for entry, x in zip(table, pictures, strict=True):
        fields = [_CODES[name] for name in (x.format, x.matrix, x.range)]
        fields += [x.left, x.top, x.width, x.height]
        for plane in (planes[id(own)] for own in x.planes):
            fields += [native.address_of(plane) - base, max(plane.strides[0], 0)]
        entry[: len(fields)] = fields
    return [memory, table, np.empty((0, *_largest(pictures)), np.uint8)]


def _spanning(planes: Sequence[np.ndarray]) -> np.ndarray:
    """One tensor from the first byte of any plane to the last. It keeps the planes alive."""
    starts = list(map(native.address_of, planes))
    ends = (
        at + (len(x) - 1) * x.strides[0] + x[0].nbytes for at, x in zip(starts, planes, strict=True)
    )
    first, last = min(starts, default=0), max(ends, default=0)
    # What lies between two planes may not be mapped, so NumPy sees one byte over and over.
    strides = (0,) if len(planes) > 1 else None
    return native.array_at(first, np.dtype(np.uint8), (last - first,), strides, planes)


def _packed(planes: dict[int, np.ndarray]) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """One block to upload, and each plane within it. Regions of one frame share theirs."""
    if len(planes) == 1 and (only := next(iter(planes.values()))).flags.c_contiguous:
        return only.reshape(-1), planes
    memory, start, moved = np.empty(sum(x.size for x in planes.values()), np.uint8), 0, {}
    for key, x in planes.items():
        moved[key] = memory[start : start + x.size].reshape(x.shape)
        moved[key][...] = x
        start += x.size
    return memory, moved
