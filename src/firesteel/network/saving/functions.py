"""The scalar functions of `Map` as ONNX operators."""

from collections.abc import Sequence

import numpy as np

from firesteel import dtypes
from firesteel.errors import UnsupportedError
from firesteel.graph.functions import FUNCTIONS
from firesteel.network.saving.writer import Writer

_RENAMED = {"less_equal": "LessOrEqual"}
_BITWISE = ("and", "or", "xor", "not")


def working_type(dtype: np.dtype) -> np.dtype:
    """A type that holds this one, and that ONNX's operators and their runtimes widely take."""
    if dtypes.is_float(dtype):
        return dtypes.FLOAT32 if dtype.name == "bfloat16" else dtype
    if dtype == dtypes.UINT32:
        return dtypes.INT64
    return dtypes.INT32 if dtypes.is_arithmetic(dtype) and dtype.itemsize < 4 else dtype


def apply(
    writer: Writer, function: str, operands: Sequence[str], have: np.dtype, need: np.dtype
) -> str:
    """`have` is the type of the last operand, and `need` that of the result."""
    if function == "cast" or (function == "bitcast" and have.kind in "iu" and need.kind in "iu"):
        return writer.cast(operands[0], have, need)
    if function in ("bitcast", "atan2"):
        raise UnsupportedError(f"cannot save {writer.layer!r}: ONNX has no {function} of {have}")
    if function in _BITWISE:
        return writer.add(("" if have == dtypes.BOOL else "Bitwise") + function.title(), *operands)
    if function.startswith("shift"):
        return _shift(writer, function, operands, have)
    work, first = working_type(have), int(function == "where")
    if function == "where" and have == dtypes.UINT64:
        work = dtypes.INT64
    wide = [*operands[:first], *(writer.cast(x, have, work) for x in operands[first:])]
    result = _arithmetic(writer, function, wide, work)
    compares = function in FUNCTIONS and FUNCTIONS[function].compares
    return result if compares else writer.cast(result, work, need)


def _arithmetic(writer: Writer, function: str, operands: Sequence[str], dtype: np.dtype) -> str:
    add, x = writer.add, operands[0]
    match function:
        case "rem" if dtypes.is_integer(dtype):
            # Runtimes take Mod's `fmod` through floats, which cannot hold every int64.
            return add("Sub", x, add("Mul", add("Div", *operands), operands[1]))
        case "rem":
            return add("Mod", *operands, fmod=1)
        case "trunc":
            negative = add("Less", x, writer.constant(0, dtype))
            return add("Where", negative, add("Ceil", x), add("Floor", x))
        case "expm1":
            return add("Sub", add("Exp", x), writer.constant(1, dtype))
        case "log1p":
            return add("Log", add("Add", x, writer.constant(1, dtype)))
    return add(_RENAMED.get(function, function.title()), *operands)


def _shift(writer: Writer, function: str, operands: Sequence[str], dtype: np.dtype) -> str:
    """BitShift takes no signed type, and leaves a count past the width undefined."""
    add, wide, signed = writer.add, dtypes.UINT64, dtypes.INT64
    x, count = (writer.cast(each, dtype, wide) for each in operands)
    sign = ""
    if function == "shift_right" and dtype.kind == "i":
        negative = add("Less", writer.cast(x, wide, signed), writer.constant(0))
        sign = writer.cast(add("Neg", writer.cast(negative, dtypes.BOOL, signed)), signed, wide)
        x = add("BitwiseXor", x, sign)
    low = add("BitwiseAnd", count, writer.constant(63, wide))
    fits = add("Equal", *(writer.cast(each, wide, signed) for each in (low, count)))
    mask = writer.cast(add("Neg", writer.cast(fits, dtypes.BOOL, signed)), signed, wide)
    x = add("BitShift", x, low, direction=function.removeprefix("shift_").upper())
    x = add("BitwiseAnd", x, mask)
    return writer.cast(add("BitwiseXor", x, sign) if sign else x, wide, dtype)
