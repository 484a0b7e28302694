"""Tensors as arrays and back, over the same memory."""

from functools import cache
from typing import Any

import numpy as np
import torch

from firesteel import dtypes
from firesteel.runtime import native


@cache
def element_type(dtype: Any) -> dtypes.DType:
    return dtypes.of(str(dtype).removeprefix("torch."))


def to_array(tensor: Any) -> np.ndarray:
    """A row-major array that must only be read. A complex number is a last axis of two.

    `Tensor.numpy` and DLPack would count as writes, and the first forbids any later resize.
    """
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    dtype = element_type(tensor.dtype)
    return native.array_at(tensor.const_data_ptr(), dtype, tensor.shape, None, tensor)


def from_array(array: np.ndarray) -> Any:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))
