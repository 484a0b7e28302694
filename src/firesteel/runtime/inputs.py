"""What a caller passes, as the arrays that the native code needs."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from firesteel import dtypes
from firesteel.errors import InputError, OutOfMemoryError, ShapeError
from firesteel.format.manifest import PictureSpec, TensorSpec


def in_order(given: Any, specs: Sequence[TensorSpec]) -> list[Any]:
    """The value for each input, from a mapping by name, a sequence, or one array alone."""
    if isinstance(given, Mapping):
        if len(given) == len(specs) and all(spec.name in given for spec in specs):
            return [given[spec.name] for spec in specs]
        names = [spec.name for spec in specs]
        # In TensorFlow, `x` and `x:0` are one tensor.
        short = {str(name).removesuffix(":0"): value for name, value in given.items()}
        wanted = [name.removesuffix(":0") for name in names]
        if len(given) == len(short) and sorted(short) == sorted(wanted):
            return [short[name] for name in wanted]
        faults = [f"there is no input {name!r}" for name in given if name not in names]
        faults += [f"input {name!r} is missing" for name in names if name not in given]
    else:
        values = list(given) if isinstance(given, list | tuple) else [given]
        if len(values) == len(specs):
            return values
        if isinstance(given, list) and [type(spec) for spec in specs] == [PictureSpec]:
            return [values]  # A batch of pictures.
        faults = [f"got {len(values)} inputs by position"]
    takes = ", ".join(f"{spec.name!r} ({spec})" for spec in specs) or "no inputs"
    raise InputError(f"{', and '.join(faults)}. The engine takes {takes}")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn another library's refusal to give up a tensor into ours."""
    try:
        yield
    except (ValueError, TypeError, BufferError, RuntimeError, AttributeError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error


def is_boxed(spec: TensorSpec) -> bool:
    """Whether it is a string, a sequence or an optional, which native code sees as a scalar."""
    return spec.dtype.hasobject and not spec.shape


def _boxed(value: Any) -> np.ndarray:
    box = np.empty((), object)
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "OU" and not value.shape
    box[()] = value.item() if is_text else value
    return box


def check_rank(shape: Sequence[int], spec: TensorSpec, role: str = "input") -> None:
    if len(shape) != len(spec.shape):
        raise ShapeError(
            f"{role} {spec.name!r} has rank {len(shape)} (shape {list(shape)}), "
            f"but needs rank {len(spec.shape)}: {spec}"
        )


def as_shape(item: Any, spec: TensorSpec) -> tuple[int, ...]:
    """From a shape for an input, or from what has one."""
    if is_boxed(spec):
        return ()
    try:
        shape = tuple(map(operator.index, getattr(item, "shape", item)))
    except TypeError:
        raise ShapeError(f"{reprlib.repr(item)} is not a shape for input {spec.name!r}") from None
    check_rank(shape, spec)
    if not all(0 <= size < 2**63 for size in shape):
        raise ShapeError(f"input {spec.name!r} cannot have shape {list(shape)}")
    return shape


def as_array(value: Any, spec: TensorSpec, role: str = "input") -> np.ndarray:
    """A dense array of the spec's type. A conversion may round a float, and loses nothing else."""
    if is_boxed(spec):
        return _boxed(value)
    with reading(f"{role} {spec.name!r}"):
        array = np.asarray(value)
    if array.dtype != spec.dtype:
        array = _convert(array, spec, f"{role} {spec.name!r}")
    check_rank(array.shape, spec, role)
    try:
        return np.require(array, requirements=["C", "A"])
    except MemoryError as error:
        raise OutOfMemoryError(f"{role} {spec.name!r} is too large to copy: {error}") from None


def _kind(dtype: np.dtype) -> str:
    """NumPy's letter for the kind of a type, for ml_dtypes' types too."""
    return "f" if "float" in dtype.name else "i" if "int" in dtype.name else dtype.kind


def _convert(array: np.ndarray, spec: TensorSpec, what: str) -> np.ndarray:
    have, need = _kind(array.dtype), _kind(spec.dtype)
    allowed = {"f": "fib", "i": "ib", "b": "bi", "c": "cfib", "O": "UST"}.get(need, "")
    if have not in allowed and array.size:
        raise InputError(f"{what} has type {array.dtype.name}, but needs {spec.dtype.name}")
    try:
        if need == "O" or not array.size:
            return (np.char.decode(array, "utf-8") if have == "S" else array).astype(spec.dtype)
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
            if need in "fc":
                fits = np.isfinite(converted) | ~np.isfinite(array)
            else:
                fits = converted.astype(array.dtype) == array
                fits &= (converted.astype(dtypes.FLOAT32) < 0) == (array < 0)
    except MemoryError as error:
        raise OutOfMemoryError(f"{what} is too large to convert: {error}") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be converted to {spec.dtype.name}: {error}") from error
    if not np.all(fits):
        culprit = array[~np.asarray(fits)].flat[0]
        raise InputError(f"{what} holds {culprit}, which {spec.dtype.name} cannot")
    return converted
