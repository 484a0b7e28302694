"""The loops of an elementwise kernel: parallel, vectorized, and with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel import symbolic
from firesteel.errors import KernelError, ShapeError
from firesteel.lang import values
from firesteel.lang.control import parallel
from firesteel.lang.memory import Pointer
from firesteel.lang.parser import kernel
from firesteel.lang.tensors import Tensor, check, lanes
from firesteel.lang.values import Number
from firesteel.symbolic import Dim

_TASK_ELEMENTS = 4096
_MOST_REGISTERS = 16  # That one step of the loop may fill with one operand.


@dataclass(frozen=True)
class _Axis:
    extent: Dim
    moves: tuple[Dim, ...]  # For each input: 1, or 0 where it is broadcast.


@kernel
def elementwise(function: Callable[..., Any], out: Tensor, *inputs: Tensor) -> None:
    """Fill `out` with `function` of the inputs' elements, which it gets as vectors or scalars.

    This is the kernel's parallel loop.
    """
    *outer, axis, short, rows = _loops(out, inputs)
    width, step = (
        symbolic.hint(short.extent),
        max(_TASK_ELEMENTS // (rows * short.extent), 1) * rows,
    )
    chunks = symbolic.ceil_div(axis.extent, step)
    cycles = symbolic.minimum(axis.extent, step) * width
    for task in parallel(symbolic.product(each.extent for each in outer) * chunks, cycles):
        line, first = task // values.maximum(chunks, 1), task % values.maximum(chunks, 1) * step
        starts = [x + _offset(n, line, outer, axis, short) for n, x in enumerate(inputs)]
        target = out + line * (axis.extent * width)
        last = values.minimum(first + step, axis.extent)
        whole = first + (last - first) // rows * rows
        # The tail goes row by row. Lanes that a mask had filled with zeros could divide by them.
        for begin, end, count in ((first, whole, rows), (whole, last, 1)):
            for row in range(begin, end, count):
                read = [_read(x, n, row, count, axis, short) for n, x in enumerate(starts)]
                target.store(row * width, values.splat(function(*read), count * width, out.dtype))


def _loops(out: Tensor, inputs: Sequence[Tensor]) -> list[Any]:
    """The outer axes, the one that vectors run along, a short one that each vector holds whole,
    and how many of the latter's rows make a vector."""
    if any(x.rank > out.rank for x in inputs):
        raise KernelError(f"an input has more axes than the result, whose shape is {out.shape}")
    axes: list[_Axis] = []
    for at, extent in enumerate(out.shape, -out.rank):
        sizes = [x.shape[at] if x.rank >= -at else 1 for x in inputs]
        for n in sizes:
            fits = symbolic.maximum(symbolic.equal(n, extent), symbolic.equal(n, 1))
            check(fits, "a size of ", n, " cannot be broadcast to ", extent, error=ShapeError)
        moves = tuple(1 if n == extent else 1 - symbolic.equal(n, 1) for n in sizes)
        if axes and axes[-1].moves == moves:
            axes[-1] = _Axis(axes[-1].extent * extent, moves)
        elif extent != 1:
            axes.append(_Axis(extent, moves))
    one, vector = _Axis(1, (1,) * len(inputs)), lanes(out.dtype)
    last = axes[-1] if len(axes) > 1 else one
    if isinstance(last.extent, int) and last.extent > 1 and set(last.moves) <= {0, 1}:
        rows = vector // math.gcd(vector, last.extent)
        if rows * last.extent <= _MOST_REGISTERS * vector:
            return [*axes, rows]
    return [*(axes or [one]), one, 2 * vector]


def _offset(n: int, line: Number, outer: Sequence[_Axis], *inner: _Axis) -> Any:
    """Where input `n` starts, for one position along all the outer axes."""
    stride = symbolic.product(symbolic.select(each.moves[n], each.extent, 1) for each in inner)
    offset: Any = 0
    for each in reversed(outer):
        extent = values.maximum(each.extent, 1)
        line, index = line // extent, line % extent
        offset += index * (stride * each.moves[n])
        stride *= symbolic.select(each.moves[n], each.extent, 1)
    return offset


@kernel
def _read(start: Pointer, n: int, row: Any, rows: int, axis: _Axis, short: _Axis) -> Number:
    """Input `n`, for some whole rows of the short axis."""
    width = symbolic.hint(short.extent)
    held = width if short.moves[n] else 1
    if axis.moves[n]:
        loaded = start.load(row * held, rows * held)
        result = _spread(loaded, [i * held + j % held for i in range(rows) for j in range(width)])
    else:
        result = _spread(start.load(0, held), [j % held for j in range(rows * width)])
    return result


def _spread(x: Number, picks: Sequence[int]) -> Number:
    if x.lanes in (1, len(picks)):
        return values.splat(x, len(picks))
    return values.shuffle(x, x, picks)
