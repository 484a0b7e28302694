"""What a caller passes, as the arrays that the native code needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from firesteel import dtypes
from firesteel.errors import InputError, ShapeError
from firesteel.format.manifest import TensorSpec


def in_order(given: Any, specs: Sequence[TensorSpec]) -> list[Any]:
    """The value for each input, from a mapping by name, a sequence, or one array alone."""
    names = [spec.name for spec in specs]
    takes = f"The engine takes {', '.join(f'{s.name!r} ({s})' for s in specs) or 'no inputs'}"
    if isinstance(given, Mapping):
        faults = [f"there is no input {name!r}" for name in given if name not in names]
        faults += [f"input {name!r} is missing" for name in names if name not in given]
        if faults:
            raise InputError(f"{', and '.join(faults)}. {takes}")
        return [given[name] for name in names]
    values = list(given) if isinstance(given, list | tuple) else [given]
    if len(values) != len(specs):
        raise InputError(f"got {len(values)} inputs by position. {takes}")
    return values


def as_array(value: Any, spec: TensorSpec) -> np.ndarray:
    """A dense array of the input's type. A conversion may round a float, and loses nothing else."""
    if spec.dtype.hasobject and not spec.shape:
        boxed = np.empty((), object)
        is_text = isinstance(value, np.ndarray) and value.dtype.kind in "OU" and not value.shape
        boxed[()] = value.item() if is_text else value
        return boxed
    try:
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} cannot be read as an array: {error}") from error
    if array.dtype != spec.dtype:
        array = _convert(array, spec)
    if array.ndim != len(spec.shape):
        raise ShapeError(
            f"input {spec.name!r} has rank {array.ndim} (shape {list(array.shape)}), "
            f"but needs rank {len(spec.shape)}: {spec}"
        )
    return np.require(array, requirements="CAE")


def _kind(dtype: np.dtype) -> str:
    """NumPy's letter for the kind of a type, for ml_dtypes' types too."""
    return "f" if "float" in dtype.name else "i" if "int" in dtype.name else dtype.kind


def _convert(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    have, need = _kind(array.dtype), _kind(spec.dtype)
    allowed = {"f": "fib", "i": "ib", "b": "i", "O": "UST"}.get(need, "")
    if have not in allowed and array.size:
        raise InputError(
            f"input {spec.name!r} has type {array.dtype.name}, but needs {spec.dtype.name}"
        )
    with np.errstate(all="ignore"):
        converted = (array.astype(str) if have == "S" else array).astype(spec.dtype)
        if need == "f":
            fits = np.isfinite(converted) | ~np.isfinite(array)
        else:
            fits = converted.astype(array.dtype) == array
            fits &= need == "O" or (converted.astype(dtypes.FLOAT32) < 0) == (array < 0)
    if not np.all(fits):
        culprit = array[~np.asarray(fits)].flat[0]
        raise InputError(f"input {spec.name!r} holds {culprit}, which {spec.dtype.name} cannot")
    return converted
