"""Constants, shapes, and the operators that only rearrange elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.graph.primitives import Map
from firesteel.importers.onnx import operands
from firesteel.importers.onnx.cases import decide, insist_on_size
from firesteel.importers.onnx.operands import axis_list
from firesteel.importers.onnx.refusals import choice, invalid
from firesteel.importers.onnx.registry import element_type, operator
from firesteel.ops import padding
from firesteel.symbolic import Dim, at_least, equal, select

# The last of the consecutive integers that float32 holds.
_FLOAT32_EXACT = 2**24


@operator("Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Value:
    kinds = [
        ((value,), None),
        ((value_float, value_floats), dtypes.FLOAT32),
        ((value_int, value_ints), dtypes.INT64),
        ((value_string, value_strings), dtypes.OBJECT),
    ]
    given = [
        np.asarray(data, dtype) for group, dtype in kinds for data in group if data is not None
    ]
    if len(given) != 1:
        raise invalid(f"it needs one value, not {len(given)}")
    return operands.literal(given[0])


@operator("Identity")
def identity(x: Any) -> list[Any]:
    return [x]


def _sizes(x: Value) -> list[Dim]:
    sizes = ops.to_sizes(x)
    for n in sizes:
        fits = symbolic.bounds(n)[0] <= symbolic.MAX_SIZE
        ops.require(at_least(n, 0) if fits else 0, "an axis cannot have size ", n)
    return sizes


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return ops.full(_sizes(shape), fill, fill.dtype)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    row, column = symbolic.axes(x.shape)
    eye = ops.iota(x.shape, equal(row + k, column), dtypes.BOOL)
    return ops.cast(eye, x.dtype if dtype is None else element_type(dtype))


@operator("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    start, limit, delta = (ops.widen(ops.reshape(x, ())) for x in (start, limit, delta))
    first, stop, step = map(_whole_number, (start, limit, delta))
    if first is not None and stop is not None and isinstance(step, int) and step != 0:
        count = symbolic.maximum(
            symbolic.ceil_div((stop - first) * (step // abs(step)), abs(step)), 0
        )
        return ops.cast(ops.iota([count], first + symbolic.axes([count])[0] * step), dtype)
    if dtypes.is_integer(dtype):
        start, limit, delta = (ops.cast(x, dtypes.INT64) for x in (start, limit, delta))
        steps = -((start - limit) // delta)
    else:
        steps = ops.ceil(ops.cast(limit - start, dtypes.FLOAT64) / ops.cast(delta, dtypes.FLOAT64))
    (count,) = _sizes(ops.cast(ops.maximum(steps, 0), dtypes.INT64))
    return ops.cast(start + ops.arange(count, start.dtype) * delta, dtype)


def _whole_number(x: Value) -> Dim | None:
    """A scalar as a size, if it is one. Exporters count positions in floats too."""
    if x.data is not None:
        is_whole = dtypes.is_integer(x.dtype) or (x.data % 1 == 0 and abs(x.data) <= _FLOAT32_EXACT)
        return int(x.data) if is_whole else None
    is_cast = isinstance(x.primitive, Map) and x.primitive.function == "cast"
    if is_cast and dtypes.is_float(x.dtype) and (known := ops.known_sizes(x.operands[0])):
        fits = at_least(_FLOAT32_EXACT, known[0]) * at_least(known[0], -_FLOAT32_EXACT)
        ops.require(fits, "a range of floats cannot count exactly to ", known[0])
        return known[0]
    return known[0] if (known := ops.known_sizes(x)) else None


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.from_sizes(x.shape[start:end])


@operator("Size")
def size_of(x: Value) -> Value:
    return ops.from_sizes(x.size)


@operator("Reshape")
def reshape_by_attribute(x: Value, *, shape: Sequence[int]) -> Value:
    return reshape(x, ops.from_sizes(shape))


@operator("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = ops.to_sizes(shape, low=-1)
    open_axes = [equal(n, -1) if _may_mean_the_rest(n) else 0 for n in sizes]
    for n, is_open in zip(sizes, open_axes, strict=True):
        if is_open == 0:
            insist_on_size(n)
    sizes = sizes if allowzero else _with_zeros_copied(x, sizes)
    if not all(isinstance(is_open, int) for is_open in open_axes):
        ops.require(at_least(1, sum(open_axes)), "only one size of a new shape may be -1")
        rest = symbolic.product(symbolic.maximum(n, -n) for n in sizes)
        sizes = [
            select(is_open, x.size // rest, n) for is_open, n in zip(open_axes, sizes, strict=True)
        ]
        sizes = [
            n if is_open == 0 else ops.opaque(n)
            for is_open, n in zip(open_axes, sizes, strict=True)
        ]
    return ops.reshape(x, sizes)


def _may_mean_the_rest(n: Dim) -> bool:
    """Whether `n` may be -1 on purpose. A size such as `length - 1` is so only by accident."""
    if isinstance(n, int) or symbolic.never_negative(n):
        return n == -1
    is_chosen = any(
        call.function in ("select", "zero", "nonnegative") for call in symbolic.calls([n])
    )
    return is_chosen or any(size.bounds[0] < 0 for size in symbolic.symbols(n))


def _with_zeros_copied(x: Value, sizes: list[Dim]) -> list[Dim]:
    """A 0 stands for the input's size along that axis.

    A size that comes from the input's own shape is 0 only by accident, and a choice on it would
    hide every later equality. It is taken as it is, under a guard for the runs in which the
    specification's reading would give another valid shape.
    """
    literal, result = list(sizes), list(sizes)
    accidents: list[Dim] = []
    for axis, (n, own) in enumerate(zip(sizes, x.shape, strict=False)):
        if n != own and not ops.is_required(at_least(n, 1)):
            literal[axis] = select(equal(n, 0), own, n)
            if symbolic.symbols(n) & symbolic.symbols(*x.shape) and not _may_mean_the_rest(n):
                accidents += [equal(n, 0) * at_least(own, 1)] if own % n != 0 else []
            else:
                result[axis] = literal[axis]
    if 0 in sizes[x.rank :]:
        raise invalid(f"a new size of 0 copies an axis that {x} does not have")
    if accidents:
        is_valid = 1 if -1 in sizes else equal(symbolic.product(literal), x.size)
        message = "a new size is 0 here, which Reshape reads as 'copy the size'. Set allowzero"
        ops.require(equal(symbolic.minimum(sum(accidents), is_valid), 0), message)
    return result


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else ops.normalize_axis(axis, x.rank)
    return ops.reshape(x, [symbolic.product(x.shape[:axis]), symbolic.product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: Value, given: Value | None = None, *, axes: Sequence[int] = ()) -> Value:
    if chosen := axis_list(axes if given is None else given, x.rank):
        return operands.squeeze(x, chosen)
    return ops.squeeze(x, [axis for axis, n in enumerate(x.shape) if decide(equal(n, 1))])


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Value, *, axes: Sequence[int]) -> Value:
    return ops.unsqueeze(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return operands.unsqueeze(x, axis_list(axes, x.rank + symbolic.hint(axes.size)))


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, _sizes(shape)))


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    return padding.tile(x, _sizes(ops.conform(repeats, [x.rank], "repeats")))


@operator("Concat")
def concat(*parts: Value, axis: int = 1) -> Value:
    # Exporters start a cache from an empty tensor whose other sizes mean nothing.
    return ops.concat([x for x in parts if x.shape[axis] != 0] or parts, axis)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, channels, height, width = x.shape
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if choice(mode, ("DCR", "CRD"), "mode") == "DCR":
        x = ops.transpose(ops.reshape(x, (n, *block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(ops.reshape(x, (n, depth, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (n, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = ops.reshape(x, (n, channels, rows, blocksize, columns, blocksize))
    depth_first = choice(mode, ("DCR", "CRD"), "mode") == "DCR"
    x = ops.transpose(x, (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (n, channels * blocksize**2, rows, columns))
