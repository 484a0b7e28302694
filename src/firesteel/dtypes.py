"""Element types. They are NumPy's, with ml_dtypes' narrow ones at one byte an element."""

import functools

import numpy as np
from numpy.typing import DTypeLike

DType = np.dtype

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT16: DType = np.dtype("uint16")
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
OBJECT: DType = np.dtype("object")
"""Strings, sequences and optionals. Native code moves them as 64-bit handles."""


def of(like: DTypeLike) -> DType:
    """Return the type for a name such as "bfloat16", or for anything that NumPy takes."""
    if isinstance(like, str) and like not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (it registers its names, and most engines never need it)
    return np.dtype(like)


@functools.cache  # A type's name takes NumPy microseconds to work out.
def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a floating-point type that kernels compute with."""
    return dtype.name in ("float16", "bfloat16", "float32", "float64")


@functools.cache
def is_half(dtype: DType) -> bool:
    """Whether `dtype` is a 16-bit float, whose arithmetic is float32's with a rounded result."""
    return dtype.name in ("float16", "bfloat16")


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_arithmetic(dtype: DType) -> bool:
    """Whether kernels compute with `dtype`. Other types are only moved and reinterpreted."""
    return dtype == BOOL or is_integer(dtype) or is_float(dtype)


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are kept."""
    return FLOAT32 if is_half(dtype) else dtype


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of an arithmetic type."""
    if dtype == BOOL:
        return False, True
    if is_integer(dtype):
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return -np.inf, np.inf
