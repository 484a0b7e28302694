"""Weights of 2, 4 or 8 bits, with a scale for each block of neighbouring inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from firesteel import dtypes
from firesteel.errors import DataError, OptionError, ShapeError

BITS = (2, 4, 8)
# So many weights at a time stay in cache through all the steps.
_CHUNK = 1 << 16


@dataclass(frozen=True)
class QuantizedWeights:
    """An `[outputs, inputs]` matrix whose elements are `(code - zero) * scale`.

    `codes` is uint8 `[outputs, blocks * block * bits / 8]`, with the earlier code in a byte's low
    bits, as ONNX Runtime's MatMulNBits has them. `scales` is `[outputs, blocks]`, and so is `zeros`
    if there is one. Without it every zero is `2 ** (bits - 1)`. The last block may be partly used.
    """

    codes: Any
    scales: Any
    inputs: int
    bits: int = 8
    block: int = 32
    zeros: Any = None

    def __post_init__(self) -> None:
        _check_format(self.bits, self.block)

    @property
    def blocks(self) -> int:
        return -(-self.inputs // self.block)


def _check_format(bits: int, block: int) -> None:
    if bits not in BITS:
        raise OptionError(f"quantized weights have 2, 4 or 8 bits, not {bits!r}")
    if not isinstance(block, int) or block < 1 or block * bits % 8:
        raise OptionError(f"a block must be a whole number of bytes, not {block!r} × {bits} bits")


def quantize_weights(
    weight: ArrayLike, bits: int = 8, block: int = 32, scale_dtype: DTypeLike = "float16"
) -> QuantizedWeights:
    """Round an `[outputs, inputs]` matrix to the nearest codes.

    There is one code more below the zero than above it. So each block's largest magnitude gets the
    lowest code, and the scale takes the sign that this needs.
    """
    _check_format(bits, block)
    matrix, dtype = np.asarray(weight), dtypes.of(scale_dtype)
    if matrix.ndim != 2 or not dtypes.is_float(matrix.dtype):
        have = f"{matrix.dtype.name}{list(matrix.shape)}"
        raise ShapeError(f"weights to quantize must be a matrix of floats, not {have}")
    if not dtypes.is_float(dtype):
        raise OptionError(f"scales must be floats, not {dtype.name}")
    outputs, inputs = matrix.shape
    if inputs % block:
        matrix = np.pad(matrix, [(0, 0), (0, -inputs % block)])
    blocks, fields = matrix.reshape(-1, block), 8 // bits
    codes = np.zeros((len(blocks), block // fields), np.uint8)
    scales = np.empty(len(blocks), dtype)
    step = max(_CHUNK // block, 1)
    for first in range(0, len(blocks), step):
        some = slice(first, first + step)
        whole, scales[some] = _rounded(blocks[some].astype(np.float32), bits, dtype)
        for field in range(fields):
            codes[some] |= whole[:, field::fields] << field * bits
    width = matrix.shape[1]
    codes, scales = codes.reshape(outputs, width // fields), scales.reshape(outputs, width // block)
    # A network need not copy these, so two layers that share them store them once.
    codes.flags.writeable = scales.flags.writeable = False
    return QuantizedWeights(codes, scales, inputs, bits, block)


def _rounded(blocks: np.ndarray, bits: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    zero = 1 << bits - 1
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    with np.errstate(over="ignore"):
        scales = (extremes / -zero).astype(dtype)
    steps = scales.astype(np.float32)
    if not np.isfinite(steps).all():
        raise DataError(f"a weight is not finite, or is too large for a scale of {dtype.name}")
    blocks /= np.where(steps == 0, 1, steps)
    blocks += zero
    return np.rint(blocks, out=blocks).clip(0, 2 * zero - 1).astype(np.uint8), scales[:, 0]
