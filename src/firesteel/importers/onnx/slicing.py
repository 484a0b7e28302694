"""Operators that take part of a tensor, or put something around it."""

from collections.abc import Sequence

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.errors import UnsupportedError
from firesteel.graph import Value
from firesteel.importers.onnx.operands import axis_list, clamped, literal, pick
from firesteel.importers.onnx.refusals import choice, invalid
from firesteel.importers.onnx.registry import operator
from firesteel.ops import padding
from firesteel.ops.views import common_size
from firesteel.symbolic import MAX_SIZE, Dim

Integers = Value | Sequence[int]


def _along(axis: int, chosen: Sequence[Dim], amounts: Sequence[Dim], default: Dim) -> Dim:
    amount = pick(chosen, amounts, axis, default)
    return ops.opaque(amount, -MAX_SIZE) if symbolic.symbols(*chosen) else amount


@operator("Slice")
def slice_by_attributes(
    x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Value:
    return slice_(x, starts, ends, axes)


@operator("Slice", since=10)
@operator("DynamicSlice")
def slice_(
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    # A list may itself be a slice, `indices[i : i + 1]`, whose length only the others make certain.
    lists = [each for each in (starts, ends, axes, steps) if each is not None]
    count = common_size([n.size if isinstance(n, Value) else len(n) for n in lists])
    if not isinstance(count, int):
        message = ("its lists have a length from data, which is ", count, " but must be 1")
        ops.require(symbolic.equal(count, 1), *message, error=UnsupportedError)
        count = 1

    def counted(numbers: Integers) -> Integers:
        if isinstance(numbers, Value) and not isinstance(numbers.size, int):
            return ops.reshape(numbers, [count])
        return numbers

    firsts, stops = clamped(counted(starts)), clamped(counted(ends))
    strides = clamped([1] * len(firsts) if steps is None else counted(steps))
    chosen = axis_list(range(len(firsts)) if axes is None else counted(axes), x.rank)
    if not len(firsts) == len(stops) == len(strides) == len(chosen):
        raise invalid("starts, ends, axes and steps differ in length")
    for axis, n in enumerate(x.shape):
        start, stop = _along(axis, chosen, firsts, 0), _along(axis, chosen, stops, MAX_SIZE)
        step = _along(axis, chosen, strides, 1)
        # Going backward from before the first element takes that element, unlike in Python.
        start = symbolic.select(symbolic.at_least(step, 0), start, symbolic.maximum(start, -n))
        x = ops.slice_axis(x, axis, start, stop, step)
    return x


@operator("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    left, top, right, bottom = border
    if scale:
        bottom, right = x.shape[2] - top - scale[0], x.shape[3] - left - scale[1]  # type: ignore[assignment]
    for amount in (left, top, right, bottom):
        ops.require(symbolic.at_least(amount, 0), "the cropped part is not inside the image")
    return ops.pad(x, (0, 0, -top, -left), (0, 0, -bottom, -right))


@operator("Split")
def split(
    x: Value,
    sizes: Value | None = None,
    *,
    outputs: Sequence[bool],
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
) -> list[Value]:
    n, count = x.shape[ops.normalize_axis(axis, x.rank)], len(outputs)
    parts: Sequence[Dim] = split if sizes is None else ops.to_sizes(sizes)
    if not parts:
        each = symbolic.ceil_div(n, count) if num_outputs else n // count
        parts = [each] * (count - 1) + [n - each * (count - 1) if num_outputs else each]
    if len(parts) != count or num_outputs not in (None, count):
        raise invalid(f"it has {count} outputs for {num_outputs or len(parts)} parts")
    return ops.split(x, axis, parts)


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)


@operator("Pad")
def pad_by_attributes(
    x: Value,
    *,
    pads: Sequence[int] = (),
    paddings: Sequence[int] = (),
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    return pad(x, ops.from_sizes(pads or paddings), ops.constant(value, x.dtype), mode=mode)


@operator("Pad", since=11)
def pad(
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    chosen = axis_list(range(x.rank) if axes is None else axes, x.rank)
    amounts = ops.to_sizes(ops.reshape(pads, [2 * len(chosen)]), low=-MAX_SIZE, hint=1)
    before, after = (
        [_along(axis, chosen, side, 0) for axis in range(x.rank)]
        for side in (amounts[: len(chosen)], amounts[len(chosen) :])
    )
    if choice(mode, ("constant", *padding.MODES), "mode") != "constant":
        return padding.extend(x, before, after, mode)
    return ops.pad(x, before, after, _zero(x) if fill is None or fill.size == 0 else fill)


def _zero(x: Value) -> Value:
    return literal(np.array("" if x.dtype == dtypes.OBJECT else 0, x.dtype))


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    (offset,) = clamped([0] if k is None else k)
    *_, row, column = symbolic.axes(x.shape)
    distance = column - row - offset
    inside = symbolic.at_least(distance if upper else -distance, 0)
    return ops.where(ops.iota(x.shape, inside, dtypes.BOOL), x, _zero(x))
