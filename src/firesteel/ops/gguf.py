"""The block formats of GGUF files. A block is a few scales and the codes of up to 256 numbers.

Each decoder takes `[blocks, bytes]` and gives `[blocks, numbers]` in float32.
"""

from collections.abc import Callable, Sequence

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.dtypes import FLOAT16, FLOAT32, INT8, INT64, DType
from firesteel.errors import UnsupportedError
from firesteel.graph import Value, builder, constant
from firesteel.ops import narrow_types, views
from firesteel.ops.elementwise import bitcast, cast, equal, where
from firesteel.ops.indexing import take_unchecked
from firesteel.ops.quantization import unpack
from firesteel.ops.sizes import require

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The values of float4_e2m1, doubled, and with no negative zero.
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _number(block: Value, start: int, dtype: DType = FLOAT16) -> Value:
    """The little-endian float at a byte offset."""
    word = dtypes.of(f"uint{8 * dtype.itemsize}")
    bits = cast(block[:, start, None], word)
    for n in range(1, dtype.itemsize):
        bits = bits | (cast(block[:, start + n, None], word) << 8 * n)
    return cast(bitcast(bits, dtype), FLOAT32)


def _real(codes: Value) -> Value:
    return cast(codes, FLOAT32)


def _signed(codes: Value) -> Value:
    return _real(bitcast(codes, INT8))


def _look_up(table: Sequence[int], codes: Value) -> Value:
    return take_unchecked(constant(np.array(table, FLOAT32)), cast(codes, INT64), 0)


def _each(scales: Value, count: int) -> Value:
    """Every scale, once for each of the `count` numbers in its group."""
    shape = (scales.shape[0], scales.shape[1] * count)
    block, position = symbolic.axes(shape)
    return views.view(scales, shape, (block, position // count))


def _nibbles(block: Value, start: int) -> Value:
    return unpack(block[:, start:], 4, 16)


def _five_bits(block: Value, start: int) -> Value:
    return _real(_nibbles(block, start + 4) | (unpack(block[:, start : start + 4], 1) << 4))


def _q2_k(block: Value) -> Value:
    scales, minima = _real(block[:, :16] & 15), _real(block[:, :16] >> 4)
    codes = _real(unpack(block[:, 16:80], 2, 32))
    return _each(_number(block, 80) * scales, 16) * codes - _each(_number(block, 82) * minima, 16)


def _q3_k(block: Value) -> Value:
    scales = _real(unpack(block[:, 96:104], 4, 8) | (unpack(block[:, 104:108], 2, 4) << 4)) - 32
    codes = _real(unpack(block[:, 32:96], 2, 32) | (unpack(block[:, :32], 1, 32) << 2)) - 4
    return _each(_number(block, 108) * scales, 16) * codes


def _with_six_bit_scales(block: Value, codes: Value) -> Value:
    def field(whole: Value, low: Value) -> Value:
        return _real(views.concat([whole & 63, low | ((whole >> 6) << 4)], 1))

    scales = _number(block, 0) * field(block[:, 4:8], block[:, 12:16] & 15)
    minima = _number(block, 2) * field(block[:, 8:12], block[:, 12:16] >> 4)
    return _each(scales, 32) * _real(codes) - _each(minima, 32)


def _q5_k(block: Value) -> Value:
    codes = unpack(block[:, 48:], 4, 32) | (unpack(block[:, 16:48], 1, 32) << 4)
    return _with_six_bit_scales(block, codes)


def _q6_k(block: Value) -> Value:
    codes = _real(unpack(block[:, :128], 4, 64) | (unpack(block[:, 128:192], 2, 32) << 4)) - 32
    return _each(_number(block, 208) * _signed(block[:, 192:208]), 16) * codes


def _iq4_xs(block: Value) -> Value:
    scales = _real(unpack(block[:, 4:8], 4) | (unpack(block[:, 2:4], 2) << 4)) - 32
    return _each(_number(block, 0) * scales, 32) * _look_up(_NONLINEAR, _nibbles(block, 8))


def _tq1_0(block: Value) -> Value:
    # A byte is a fraction in base 3: multiplying it by 3 brings the next digit to the top.
    runs = ((block[:, :32], 5), (block[:, 32:48], 5), (block[:, 48:52], 4))
    fractions = views.concat([run * 3**n for run, digits in runs for n in range(digits)], 1)
    return _number(block, 52) * (_real((cast(fractions, dtypes.INT32) * 3) >> 8) - 1)


def _mxfp4(block: Value) -> Value:
    exponent = cast(block[:, :1], dtypes.INT32)
    # Half of 2 ** (exponent - 127), which is subnormal for the lowest two.
    scale = bitcast(where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23), FLOAT32)
    return scale * _look_up(_FLOAT4, _nibbles(block, 1))


def _nvfp4(block: Value) -> Value:
    scales = narrow_types.decode(bitcast(block[:, :4] & 127, "float8_e4m3fn"))
    # The code of NaN counts as 0, and with the unused top bit set it is an ordinary number.
    scales = where(equal(block[:, :4], 127), 0, where(equal(block[:, :4], 255), 480, scales))
    return _each(scales / 2, 16) * _look_up(_FLOAT4, unpack(block[:, 4:], 4, 8))


# For each format: the numbers in a block, its bytes, and its decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[Value], Value]]] = {
    "q1_0": (128, 18, lambda b: _number(b, 0) * (_real(unpack(b[:, 2:], 1)) * 2 - 1)),
    "q2_0": (64, 18, lambda b: _number(b, 0) * (_real(unpack(b[:, 2:], 2)) - 1)),
    "q4_0": (32, 18, lambda b: _number(b, 0) * (_real(_nibbles(b, 2)) - 8)),
    "q4_1": (32, 20, lambda b: _number(b, 0) * _real(_nibbles(b, 4)) + _number(b, 2)),
    "q5_0": (32, 22, lambda b: _number(b, 0) * (_five_bits(b, 2) - 16)),
    "q5_1": (32, 24, lambda b: _number(b, 0) * _five_bits(b, 4) + _number(b, 2)),
    "q8_0": (32, 34, lambda b: _number(b, 0) * _signed(b[:, 2:])),
    "q8_1": (32, 36, lambda b: _number(b, 0) * _signed(b[:, 4:])),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, unpack(b[:, 16:], 4, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _number(b, 0, FLOAT32) * _signed(b[:, 4:260])),
    "iq4_nl": (32, 18, lambda b: _number(b, 0) * _look_up(_NONLINEAR, _nibbles(b, 2))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _number(b, 64) * (_real(unpack(b[:, :64], 2, 32)) - 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


def decode(packed: Value, name: str, shape: Sequence[int]) -> Value:
    """The float32 tensor of this shape that `packed` holds as blocks of the format `name`."""
    if name not in _FORMATS:
        message = f"the GGUF format {name!r} is not one of {', '.join(_FORMATS)}"
        raise builder.failure(UnsupportedError, message).exception()
    numbers, size, decoder = _FORMATS[name]
    fits = len(shape) > 0 and min(shape) >= 0 and shape[-1] % numbers == 0
    require(int(fits), f"rows of the shape {list(shape)} are not whole blocks of {numbers}")
    blocks = symbolic.product(shape) // numbers
    packed = views.conform(packed, [blocks * size], "the packed tensor")
    return views.reshape(decoder(views.reshape(packed, (blocks, size))), shape)
