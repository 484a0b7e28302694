"""Between sizes and tensors: guards, shapes as data, and sizes that come from data."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from firesteel import dtypes, errors, symbolic
from firesteel.graph import Failure, Value, builder, emit, emit_all, folding
from firesteel.graph.control import Bind, Guard
from firesteel.graph.primitives import Concat, Iota, Map, Table, View, concrete
from firesteel.symbolic import Dim, Shape

MAX_BOUND = 4096
"""How many sizes one tensor may give at run time. Each is a symbol, and a step of the plan."""
# How many nodes back an element is traced. Each elementwise node may triple the work.
_LOOK_BACK = 8


def require(
    condition: Dim, *message: str | Dim, error: type[errors.Error] = errors.ShapeError
) -> None:
    """Fail unless a condition on sizes holds: now if that is certain, else in the run.

    Inside a branch or a loop, the failure always waits for a run that gets there.
    """
    failure = builder.failure(error, *message)
    if condition == 0 and not builder.current().known.maps[1:]:
        raise failure.exception()
    emit_all(Guard(condition, failure))


def assume(condition: Dim) -> None:
    """Record a condition that needs no guard, as inside the branch that it selects."""
    builder.current().known[_fact(condition)] = ()


def _fact(condition: Dim) -> tuple[Guard]:
    return (Guard(condition, Failure(errors.Error, ())),)


def is_required(condition: Dim) -> bool:
    """Whether the condition is certain here, by proof or because a guard has checked it."""
    return condition == 1 or (condition != 0 and _fact(condition) in builder.current().known)


def from_sizes(sizes: Dim | Sequence[Dim], dtype: DTypeLike = dtypes.INT64) -> Value:
    """A scalar that holds one size, or a vector that holds several."""
    entries = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    shape = (len(entries),) if isinstance(sizes, Sequence) else ()
    table = emit(Table(shape, entries, dtypes.INT64))
    return table if dtypes.of(dtype) == table.dtype else emit(Map("cast", dtypes.of(dtype)), table)


def iota(shape: Sequence[Dim], expression: Dim, dtype: DTypeLike = dtypes.INT64) -> Value:
    """The tensor whose elements are `expression`, which is over `symbolic.axes(shape)`."""
    axes = symbolic.axes(shape)
    used = [axis in symbolic.symbols(expression) for axis in axes]
    narrow = tuple(n if is_used else 1 for n, is_used in zip(shape, used, strict=True))
    index = tuple(axis if is_used else 0 for axis, is_used in zip(axes, used, strict=True))
    return emit(View(tuple(shape), index), emit(Iota(narrow, expression, dtypes.of(dtype))))


def arange(count: Dim, dtype: DTypeLike = dtypes.INT64) -> Value:
    return iota([count], symbolic.axes([count])[0], dtype)


def formula(x: Value, position: Shape, depth: int = _LOOK_BACK) -> Dim | None:
    """An element of an int64 tensor as an expression of its position, if it is one."""
    if x.dtype != dtypes.INT64 or x.recipe is not None or x.size == 0:
        return None
    match x.primitive:
        case View() as view:
            return formula(x.operands[0], view.at(position), depth)
        case Iota() as expression:
            return expression.at(position)
        case Table(entries=(entry,)):
            return entry
        case Map("add" | "sub" | "mul" as function) if depth:
            a, b = (formula(each, position, depth - 1) for each in x.operands)
            is_known = a is not None and b is not None
            is_linear = function != "mul" or isinstance(a, int) or isinstance(b, int)
            return getattr(operator, function)(a, b) if is_known and is_linear else None
    return None if x.data is None else _progression(x.data, position)


def _progression(data: np.ndarray, position: Shape) -> Dim | None:
    """An element of a constant that takes equal steps along each axis."""
    if max(-int(data.min()), int(data.max())) > symbolic.MAX_SIZE:
        return None
    total: Dim = int(data.flat[0])
    for axis, at in enumerate(position):
        if (steps := np.diff(data, axis=axis)).size:
            if steps.min() != steps.max():
                return None
            total += int(steps.flat[0]) * at
    return total


def known_sizes(x: Value) -> list[Dim] | None:
    """The elements of an integer or boolean tensor, if the build has an expression for each."""
    entries = folding.entries(x)
    return None if entries is None else list(map(_rounded_down, entries.flat))


def _rounded_down(size: Dim) -> Dim:
    """A quotient that rounds toward zero is a floor, once a guard has checked its dividend.
    PyTorch spells a convolution's size so, and it must come out as the convolution's own."""
    for call in symbolic.calls([size]):
        if folding.is_quotient(call) and is_required(call.arguments[0]):
            return _rounded_down(symbolic.replace_call(size, call, call.arguments[1]))
    return size


def to_sizes(x: Value, low: int = 0, high: int = symbolic.MAX_SIZE, hint: int = 64) -> list[Dim]:
    """The elements of a small integer or boolean tensor, as sizes.

    Those that only a run can know become new symbols, and the run fails if one is outside
    `low` to `high`. Known ones are returned as they are, unchecked.
    """
    if (known := known_sizes(x)) is not None:
        return known
    if not all(isinstance(n, int) for n in x.shape):
        message = "a list of sizes or axes has a length that is not known until run time"
        raise builder.failure(errors.UnsupportedError, message).exception()
    if x.dtype == dtypes.BOOL:
        low, high = 0, 1
    if symbolic.hint(x.size) > MAX_BOUND:
        message = f"a list of sizes or axes has {x.size} elements, but the limit is {MAX_BOUND}"
        raise builder.failure(errors.LimitError, message).exception()
    wide = x if x.dtype == dtypes.INT64 else emit(Map("cast", dtypes.INT64), x)
    scalars = (_element(wide, at, _LOOK_BACK) for at in np.ndindex(concrete(x.shape, {})))
    return [(known_sizes(scalar) or [_bind(scalar, low, high, hint)])[0] for scalar in scalars]


def _element(x: Value, position: tuple[int, ...], depth: int) -> Value:
    """One element, traced to where it comes from. Exporters put a size from data beside known
    ones in one vector: this way those stay known, and the other is one symbol wherever it goes."""
    primitive = x.primitive if depth and x.data is None else None
    if isinstance(primitive, View) and not symbolic.symbols(*primitive.at(position)):
        return _element(x.operands[0], concrete(primitive.at(position), {}), depth - 1)
    if isinstance(primitive, Concat) and isinstance(x.size, int):
        at = list(position)
        for part in x.operands:
            extent = symbolic.hint(part.shape[primitive.axis])
            if at[primitive.axis] < extent:
                return _element(part, tuple(at), depth - 1)
            at[primitive.axis] -= extent
    if isinstance(primitive, Map) and x.rank and folding.fits_table(x):
        return emit(primitive, *(_element(each, position, depth - 1) for each in x.operands))
    return emit(View((), position), x)


def to_size(x: Value, low: int = 0, high: int = symbolic.MAX_SIZE, hint: int = 64) -> Dim:
    """`to_sizes` for a tensor of one element. For a boolean, the result is a condition."""
    require(symbolic.equal(x.size, 1), "expected a single value, not ", x.size)
    return to_sizes(emit(View((), (0,) * x.rank), x), low, high, hint)[0]


def opaque(size: Dim, least: int = 0) -> Dim:
    """One symbol for a size whose expression would only slow every later proof down."""
    if isinstance(size, int | symbolic.Symbol):
        return size
    low, high = (min(max(end, least), symbolic.MAX_SIZE) for end in symbolic.bounds(size))
    return _bind(from_sizes(size), low, high, symbolic.hint(size))


def _bind(scalar: Value, low: int, high: int, hint: int) -> Dim:
    known, key = builder.current().known, (Bind, scalar)
    size = known.get(key)
    if size is None or not low <= size.bounds[0] <= size.bounds[1] <= high:
        known[key] = size = builder.new_symbol("size", low, high, hint)
        message = ("a size that comes from data is ", size, f", but must be from {low} to {high}")
        emit_all(Bind(size, builder.failure(errors.ShapeError, *message)), scalar)
    return size
