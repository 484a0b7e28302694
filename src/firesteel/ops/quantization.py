"""Linear quantization: `real = (stored - zero) * scale`.

A scale and a zero point broadcast against their tensor. `spread` makes those of one axis, or of
blocks along one, do so.
"""

from collections.abc import Sequence

from firesteel import dtypes, symbolic
from firesteel.dtypes import FLOAT32, INT32, UINT8, DType
from firesteel.errors import ModelError, ShapeError
from firesteel.graph import Value, builder
from firesteel.ops import narrow_types, products, reductions, views
from firesteel.ops.elementwise import cast, clip, equal, maximum, minimum, rint, where
from firesteel.symbolic import Dim


def spread(parameter: Value, shape: Sequence[Dim], axis: int, block: int = 0) -> Value:
    """A scale or zero point as it applies to each element of a tensor of this shape.

    It has one element, or one for each position along `axis`, or one for each `block` of them.
    """
    # The default axis is 1, which a vector lacks, so there it can only mean the whole tensor.
    is_single = parameter.size == 1 or len(shape) == axis == 1
    if is_single and not (block and parameter.rank):
        return views.reshape(parameter, ())
    axis = views.normalize_axis(axis, len(shape))
    if block < 0 or parameter.rank != (len(shape) if block else 1):
        message = f"{parameter} cannot be the scale or zero point of a tensor of rank {len(shape)}"
        raise builder.failure(ShapeError, message, f" with a block size of {block}").exception()
    index = list(symbolic.axes(shape))
    if not block:
        return views.view(views.broadcast_to(parameter, [shape[axis]]), shape, [index[axis]])
    blocks = [*shape[:axis], symbolic.ceil_div(shape[axis], block), *shape[axis + 1 :]]
    index[axis] //= block
    return views.view(views.broadcast_to(parameter, blocks), shape, index)


def round_to(steps: Value, zero: Value | None, dtype: DType, saturate: bool = True) -> Value:
    """The stored form of a number that is already divided by its scale. Ties go to even."""
    steps = cast(steps, FLOAT32)
    offset = None if zero is None else narrow_types.convert(zero, FLOAT32)
    if (limits := narrow_types.integer_range(dtype)) is None:
        return narrow_types.convert(steps if offset is None else steps + offset, dtype, saturate)
    whole = rint(steps) if offset is None else rint(steps) + offset
    # The highest int32 is not a float32, and would round up to a number that wraps.
    highest = min(limits[1], 2**31 - 2**7)
    return narrow_types.convert(cast(clip(whole, limits[0], highest), INT32), dtype)


def quantize(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return round_to(cast(x, FLOAT32) / cast(scale, FLOAT32), zero, dtype)


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    """The real numbers, as float32."""
    steps = narrow_types.convert(x, FLOAT32)
    if zero is not None:
        steps = steps - narrow_types.convert(zero, FLOAT32)
    return steps * narrow_types.convert(scale, FLOAT32)


def quantize_dynamically(x: Value, axes: reductions.Axes = None) -> tuple[Value, Value, Value]:
    """`x` as uint8, with the scale and zero point that cover its own range and 0."""
    x, keep = cast(x, FLOAT32), axes is not None
    low = minimum(reductions.reduce_min(x, axes, keep), 0)
    high = maximum(reductions.reduce_max(x, axes, keep), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero = round_to(-low / scale, None, UINT8)
    return quantize(x, scale, zero, UINT8), scale, zero


def centre(x: Value, zero: Value | None) -> Value:
    """`x - zero` in a type whose products and sums are exact: int32 for integers."""
    if zero is not None and zero.dtype != x.dtype:
        message = f"a zero point of {zero.dtype.name} does not go with {x.dtype.name}"
        raise builder.failure(ModelError, message).exception()
    wide = INT32 if dtypes.is_integer(x.dtype) else FLOAT32
    steps = narrow_types.convert(x, wide)
    if zero is None:
        return steps
    return steps - views.broadcast_to(narrow_types.convert(zero, wide), x.shape)


def of_rows(parameter: Value) -> Value:
    """A parameter of a product's first operand: there, a vector has an element for each row."""
    if parameter.size == 1:
        return views.reshape(parameter, ())
    return views.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter


def of_columns(parameter: Value) -> Value:
    """A parameter of a product's second operand: a vector has an element for each column."""
    return views.reshape(parameter, ()) if parameter.size == 1 else parameter


def matmul(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """The product of two quantized matrices, in units of the product of their scales."""
    return products.matmul(
        centre(a, None if a_zero is None else of_rows(a_zero)),
        centre(b, None if b_zero is None else of_columns(b_zero)),
    )


def unpack(packed: Value, bits: int, run: int = 1) -> Value:
    """The fields of `bits` bits in each byte along the last axis, lowest first, as uint8.

    The first fields of `run` bytes in a row come before their second fields.
    """
    if packed.dtype != UINT8 or packed.rank == 0 or bits not in (1, 2, 4, 8):
        message = f"cannot unpack fields of {bits} bits from {packed}"
        raise builder.failure(ModelError, message).exception()
    *lead, count = packed.shape
    runs = views.reshape(packed, (*lead, count // run, 1, run))
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return views.reshape(views.concat(fields, -2), (*lead, count * len(fields)))
