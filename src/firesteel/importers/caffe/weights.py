"""A model's two files, and the blobs in its `.caffemodel`."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from firesteel.errors import FileError, ModelError, OptionError
from firesteel.importers.formats import contents

File: TypeAlias = str | os.PathLike[str] | bytes

# All of a caffemodel that matters: the prototxt has the rest. Each field is read as a repeated one,
# and packed numbers as bytes, which NumPy then takes as they are.
_SCHEMA = {
    "Net": {"old_layers": (2, "OldLayer"), "layers": (100, "Layer")},
    "Layer": {"name": (1, "BYTES"), "blobs": (7, "Blob")},
    "OldLayer": {"inner": (1, "OldestLayer"), "name": (4, "BYTES"), "blobs": (6, "Blob")},
    "OldestLayer": {"name": (1, "BYTES"), "blobs": (50, "Blob")},
    "Blob": {
        "num": (1, "INT32"),
        "channels": (2, "INT32"),
        "height": (3, "INT32"),
        "width": (4, "INT32"),
        "floats": (5, "BYTES"),
        "shape": (7, "Shape"),
        "doubles": (8, "BYTES"),
    },
    "Shape": {"sizes": (1, "INT64")},
}
_MISFITS_SHOWN = 8
_MOST_ZEROS = 1 << 24  # To look on for more misfits is not worth much memory.


@cache
def net_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffemodel")
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind}"}
            described.field.add(name=key, number=number, label="LABEL_REPEATED", **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))


def beside(path: Path, suffix: str) -> list[Path]:
    """The files with this suffix that may go with `path`: its namesake alone, if it has one."""

    def stem(file: Path) -> str:
        return re.sub(r"[-_.]?deploy[-_.]?", "", file.stem.lower())

    found = sorted(x for x in path.parent.glob("*") if x.suffix.lower() == suffix)
    namesakes = [x for x in found if x.stem == path.stem]
    namesakes = namesakes or [x for x in found if stem(x) == stem(path)]
    # Of several prototxts the others are for training, but any caffemodel may be the one meant.
    deployed = [x for x in found if "deploy" in x.stem.lower() and suffix == ".prototxt"]
    return namesakes or deployed or found


def describe(file: File, role: str) -> str:
    return repr(str(file)) if isinstance(file, str | os.PathLike) else role


@dataclass
class Weights:
    """Hands out each layer's blobs. It keeps what does not fit, to report all of that at once."""

    candidates: Sequence[File]
    misfits: list[str] = field(default_factory=list)

    @property
    def what(self) -> str:
        return describe(self.candidates[0], "the caffemodel")

    @cached_property
    def _layers(self) -> dict[str, Any]:
        way_out = "Name one with `weights=`, or with --weights"
        if not self.candidates:
            raise FileError(f"there is no .caffemodel beside the prototxt. {way_out}")
        if len(self.candidates) > 1:
            listed = ", ".join(describe(file, "") for file in self.candidates[:_MISFITS_SHOWN])
            raise OptionError(f"several files may hold the weights: {listed}. {way_out}")
        try:
            net = net_class().FromString(contents(self.candidates[0], self.what))
        except message.DecodeError:
            raise ModelError(
                f"{self.what} is not a binary caffemodel, or is truncated or damaged"
            ) from None
        layers = [*(x.inner[0] if x.inner else x for x in net.old_layers), *net.layers]
        return {x.name[-1].decode(errors="replace"): x.blobs for x in layers if x.name and x.blobs}

    def blobs(self, layer: str) -> list[np.ndarray]:
        return [self._array(blob, layer) for blob in self._layers.get(layer, ())]

    def fitting(self, layer: str, shapes: Sequence[Sequence[int | None]]) -> list[np.ndarray]:
        """The layer's blobs in these shapes, where None is any size. Misfits come as zeros."""
        blobs = self.blobs(layer)
        if len(blobs) == len(shapes):
            fitted = [_fitted(blob, shape) for blob, shape in zip(blobs, shapes, strict=True)]
            if all(blob is not None for blob in fitted):
                return [blob for blob in fitted if blob is not None]
        needed = " and ".join(str(list(shape)).replace("None", "?") for shape in shapes)
        found = " and ".join(str(list(blob.shape)) for blob in blobs[:_MISFITS_SHOWN])
        self.misfits.append(f"layer {layer!r} needs {needed}, but the file has {found or 'none'}")
        sizes = [[1 if n is None else n for n in shape] for shape in shapes]
        if max(map(math.prod, sizes)) >= _MOST_ZEROS:
            self.refuse_misfits()
        return [np.broadcast_to(np.float32(0), shape) for shape in sizes]

    def refuse_misfits(self) -> None:
        if self.misfits:
            rest = len(self.misfits) - _MISFITS_SHOWN
            lines = self.misfits[:_MISFITS_SHOWN] + [f"and {rest} more layers"] * (rest > 0)
            heading = f"the weights in {self.what} do not fit the prototxt and its input shapes:"
            raise ModelError("\n  ".join([heading, *lines]))

    def _array(self, blob: Any, layer: str) -> np.ndarray:
        old = (blob.num, blob.channels, blob.height, blob.width)
        if any(old):
            shape = [sizes[-1] if sizes else 0 for sizes in old]
        else:
            shape = [n for part in blob.shape for n in part.sizes]
        dtype = np.dtype("<f8" if blob.doubles else "<f4")
        data = b"".join(blob.doubles or blob.floats)
        if (
            len(shape) > 32
            or min(shape, default=1) < 1
            or len(data) != math.prod(shape) * dtype.itemsize
        ):
            raise ModelError(
                f"{self.what} is damaged: layer {layer!r} has {len(data) // dtype.itemsize} "
                f"numbers for a blob of shape {shape[:32]}"
            )
        return np.frombuffer(data, dtype).astype(np.float32, copy=False).reshape(shape)


def _fitted(blob: np.ndarray, shape: Sequence[int | None]) -> np.ndarray | None:
    """Older files give every blob four axes, by putting ones in front."""
    padded = (1,) * len(shape) + blob.shape
    own = padded[len(padded) - len(shape) :]
    fits = all(n in (None, m) for n, m in zip(shape, own, strict=True))
    return blob.reshape(own) if fits and math.prod(own) == blob.size else None
