"""Tensors in .npy, .npz and ONNX .pb files. Nothing is ever pickled or unpickled."""

import io
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from firesteel.errors import FileError, InputError
from firesteel.format import container

_DAMAGE = (
    *(ValueError, TypeError, KeyError, EOFError, RuntimeError, OverflowError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
_ZIP_MAGIC = b"PK"


def read(path: Path) -> dict[str, np.ndarray]:
    """A file's tensors by name. One that has no name is under the empty one."""
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            start = file.peek(len(npy.MAGIC_PREFIX))
            # Both readers seek, which a pipe cannot.
            if start.startswith(npy.MAGIC_PREFIX):
                return {"": _read_array(io.BytesIO(file.read()))}
            if start.startswith(_ZIP_MAGIC):
                return _read_archive(io.BytesIO(file.read()))
            if path.suffix.lower() == ".pb":
                return _read_proto(file.read())
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror or error}") from error
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{name} holds pickled objects, which are never loaded. Save numbers, or text "
                "as `array.astype(str)`"
            ) from error
        raise InputError(f"{name} is damaged, or is not a file of tensors: {error}") from error
    raise InputError(f"{name} is not a .npy, .npz or ONNX .pb file. Write one with `numpy.save`")


def nameless(arrays: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """The only array of a file, if it has no name but what `numpy.savez` gives by default."""
    return next(iter(arrays.values())) if list(arrays) in ([""], ["arr_0"]) else None


def _read_array(file: IO[bytes]) -> np.ndarray:
    return npy.read_array(file, allow_pickle=False)


def _read_archive(file: IO[bytes]) -> dict[str, np.ndarray]:
    # `numpy.load` would give the array "a" for the name "a.npy".
    with zipfile.ZipFile(file) as archive:
        members = archive.namelist()
        return {name.removesuffix(".npy"): _read_array(archive.open(name)) for name in members}


def _read_proto(data: bytes) -> dict[str, np.ndarray]:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

    try:
        tensor = onnx.TensorProto.FromString(data)
    except DecodeError as error:
        raise ValueError(error) from error
    if tensor.data_location == tensor.EXTERNAL:
        raise ValueError("its values are in another file")
    array = onnx.numpy_helper.to_array(tensor)
    return {tensor.name: array.astype(str) if array.dtype.hasobject else array}


def flattened(name: str, item: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays in an output, in types that NumPy alone can read back.

    Those of a sequence or a map are named `name/0` or `name/key`, and an empty optional has none.
    """
    if isinstance(item, Mapping | list | tuple):
        for key, part in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from flattened(f"{name}/{key}", part)
    elif item is not None:
        array = np.asarray(item)
        if array.dtype.hasobject:
            array = array.astype(str)
        elif array.dtype.type.__module__ == "ml_dtypes":  # The wider type holds each value exactly.
            array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
        yield name, array


def check_ending(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".npy", ""):
        raise FileError(f"cannot write {str(path)!r}: outputs go in a .npz or a .npy file")


def write(path: Path, outputs: Mapping[str, Any]) -> None:
    """Replace `path` at once: with the one output if it ends in .npy, or else with an archive."""
    arrays = [pair for name, item in outputs.items() for pair in flattened(name, item)]
    names = [name for name, _ in arrays]
    content = io.BytesIO()  # The writers seek, which a pipe or a device cannot.
    if path.suffix.lower() == ".npy":
        if len(arrays) != 1:
            raise FileError(f"a .npy file holds one array, and there are {len(arrays)}. Use .npz")
        npy.write_array(content, arrays[0][1], allow_pickle=False)
    elif len(set(names)) < len(names) or any("\0" in name for name in names):
        raise FileError(f"a .npz file cannot hold the names {names}")
    else:
        # `numpy.savez` takes names as keywords, and so refuses an output named "file".
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)
    with container.replacing(path) as file:
        file.write(content.getbuffer())
