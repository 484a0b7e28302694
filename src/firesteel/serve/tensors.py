"""A tensor as the protocol carries it: as JSON values, or as bytes."""

from __future__ import annotations

import functools
import itertools
import math
import reprlib
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from firesteel import dtypes
from firesteel.errors import InputError, ShapeError, UnsupportedError
from firesteel.format.manifest import TensorSpec
from firesteel.runtime.inputs import as_array, check_rank

# By name, since to make the type bfloat16 imports ml_dtypes, which triples the time to start.
DATATYPES = {
    "bool": "BOOL",
    **{f"{sign}int{n}": f"{sign.upper()}INT{n}" for sign in ("", "u") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"FP{n}" for n in (16, 32, 64)},
    "bfloat16": "BF16",
    "object": "BYTES",
}
# An empty tensor costs its sender nothing, whatever its other sizes, but each row costs us work.
MOST_IN_EMPTY = 1 << 20
_LENGTH = struct.Struct("<I")


@functools.cache
def datatype(dtype: np.dtype) -> str:
    return DATATYPES[dtype.name]


def described(spec: TensorSpec) -> dict[str, Any]:
    if spec.dtype.name not in DATATYPES:
        raise UnsupportedError(
            f"{spec.name!r} is {spec.dtype.name}, for which the protocol has no type. "
            "Convert it inside the model"
        )
    shape = [size if isinstance(size, int) else -1 for size in spec.shape]
    return {"name": spec.name, "datatype": datatype(spec.dtype), "shape": shape}


def check_shape(shape: Sequence[Any], spec: TensorSpec) -> None:
    what = f"input {spec.name!r}"
    if len(shape) > 64 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ShapeError(f"the shape of {what} must be a list of sizes, not {reprlib.repr(shape)}")
    check_rank(shape, spec)
    for axis, (size, (low, high)) in enumerate(zip(shape, spec.bounds, strict=True)):
        if size < low or (high is not None and size > high):
            rule = low if low == high else f"at least {low}" if size < low else f"at most {high}"
            raise ShapeError(f"{what} has {size} along axis {axis}, but needs {rule}: {spec}")
    if 0 in shape and math.prod(filter(None, shape)) > MOST_IN_EMPTY:
        raise ShapeError(f"{what} is empty, so its other sizes may multiply to {MOST_IN_EMPTY}")


def from_json(data: Any, shape: Sequence[int], spec: TensorSpec) -> np.ndarray:
    """`data` is flat, or nested like the shape."""
    what, values = f"input {spec.name!r}", data if isinstance(data, list) else [data]
    if values and isinstance(values[0], list):
        values = [values]
        for size in shape:
            if not all(isinstance(row, list) and len(row) == size for row in values):
                raise ShapeError(f"the data of {what} is not nested like its shape, {shape}")
            values = list(itertools.chain.from_iterable(values))
    if len(values) != math.prod(shape):
        raise ShapeError(f"{what} has {len(values)} values, which do not fill its shape, {shape}")
    # NumPy alone would read "1" as a number, and cut 1.5 down to an integer.
    allowed, wide = _json_form(spec.dtype)
    if not set(map(type, values)) <= allowed:
        culprit = reprlib.repr(next(x for x in values if type(x) not in allowed))
        raise InputError(f"{what} holds {culprit}, which is not {datatype(spec.dtype)}")
    try:
        return as_array(np.array(values, wide).reshape(shape), spec)
    except OverflowError:
        raise InputError(f"{what} holds a number that {spec.dtype.name} cannot") from None


def _json_form(dtype: np.dtype) -> tuple[set[type], np.dtype]:
    """The Python types of a tensor's values, and an element type that holds them unchanged."""
    if dtypes.is_float(dtype):
        return {float, int}, dtypes.FLOAT64
    if dtype == dtypes.BOOL:
        return {bool, int}, dtypes.UINT8
    return {str if dtype.hasobject else int}, dtype


def from_bytes(data: memoryview, shape: Sequence[int], spec: TensorSpec) -> np.ndarray:
    count = math.prod(shape)
    if spec.dtype.hasobject:
        return np.array(_strings(data, count, spec), object).reshape(shape)
    if len(data) != (size := count * spec.dtype.itemsize):
        raise ShapeError(
            f"input {spec.name!r} has {len(data)} bytes, but its shape, {shape}, needs {size}"
        )
    # Kernels count on a bool being 0 or 1, and the conversion checks that.
    stored = dtypes.UINT8 if spec.dtype == dtypes.BOOL else spec.dtype
    return as_array(np.frombuffer(data, stored).reshape(shape), spec)


def _strings(data: memoryview, count: int, spec: TensorSpec) -> list[str]:
    strings, end = list[str](), 0
    while len(strings) < count and (start := end + _LENGTH.size) <= len(data):
        if (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
            break
        try:
            strings.append(str(data[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise InputError(f"string {len(strings)} of input {spec.name!r} is not UTF-8") from None
    if len(strings) != count or end != len(data):
        raise ShapeError(
            f"the bytes of input {spec.name!r} are not {count} strings, each after a 4-byte length"
        )
    return strings


def to_json(array: np.ndarray) -> Any:
    """What orjson writes as the flat list of a tensor's values."""
    flat = array.ravel()
    if flat.dtype.hasobject:
        return flat.tolist()
    if dtypes.is_half(flat.dtype):
        flat = flat.astype(np.float32)
    if flat.dtype.kind != "f" or np.isfinite(flat).all():
        return flat
    # JSON has no such numbers, and orjson writes null. These are the words that Triton uses.
    special = flat[~np.isfinite(flat)]
    words = np.select([special > 0, special < 0], [b"Infinity", b"-Infinity"], b"NaN").tolist()
    text = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    return orjson.Fragment(text.replace(b"null", b"%b") % tuple(words))


def to_bytes(array: np.ndarray) -> bytes | memoryview:
    if not array.dtype.hasobject:
        return array.ravel().view(np.uint8).data
    return b"".join(_LENGTH.pack(len(x)) + x for x in map(str.encode, array.flat))
