"""What the build can compute by itself: constants with NumPy, and arithmetic on shapes."""

from collections.abc import Callable, Sequence

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.format import spill
from firesteel.graph import blocks
from firesteel.graph.core import Primitive, Value
from firesteel.graph.primitives import (
    Check,
    Concat,
    Gather,
    Iota,
    Map,
    Reduce,
    Table,
    View,
    concrete,
)
from firesteel.symbolic import Call, Dim

MAX_GROWTH = 1 << 22
"""A constant this many elements larger than 8 times its inputs is left to run time."""
MAX_EXPANSION = 64
"""So is one of more than this many times the model's constants that it comes from, in any number
of steps, unless it has at most `MAX_FROM_NOTHING` elements."""
MAX_FROM_NOTHING = 1 << 25
# Smaller constants count for nothing there, which keeps the accounts short.
_LEAST_COUNTED = 1 << 12
MAX_TABLE = 64
"""Integer tensors up to this size carry an expression for each element."""


def _quotient(a: Dim, b: Dim) -> Dim | None:
    if symbolic.bounds(b)[0] <= 0 and not (symbolic.never_negative(b) and a % b == 0 and b != 0):
        return None
    return symbolic.select(symbolic.at_least(a, 0), a // b, -(-a // b))


def is_quotient(call: Call) -> bool:
    """Whether it is the choice between rounding down and up that a division of sizes makes."""
    sign = call.arguments[0]
    if call.function != "select" or not isinstance(sign, Call) or sign.function != "nonnegative":
        return False
    floors = (x for x in symbolic.calls(call.arguments[2:]) if x.function == "floordiv")
    return any(_quotient(sign.arguments[0], floor.arguments[1]) == call for floor in floors)


_ON_SIZES: dict[str, Callable[..., Dim | None]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _quotient,
    "rem": lambda a, b: None if (q := _quotient(a, b)) is None else a - q * b,
    "neg": lambda a: -a,
    "abs": lambda a: symbolic.maximum(a, -a),
    "min": symbolic.minimum,
    "max": symbolic.maximum,
    "equal": symbolic.equal,
    "less": lambda a, b: symbolic.at_least(b, a + 1),
    "less_equal": lambda a, b: symbolic.at_least(b, a),
    "where": symbolic.select,
    "cast": lambda a: a,
}
_ON_CONDITIONS: dict[str, Callable[..., Dim | None]] = {
    **_ON_SIZES,
    "and": lambda a, b: a * b,
    "or": symbolic.maximum,
    "xor": lambda a, b: 1 - symbolic.equal(a, b),
    "not": lambda a: 1 - a,
    "cast": lambda a: 1 - symbolic.equal(a, 0),
}


def fold(
    primitive: Primitive, inputs: Sequence[Value], outputs: Sequence[Value], is_kept: bool = True
) -> Sequence[np.ndarray] | Table | None:
    """The outputs' contents, or a table that replaces the node, or None if it has to run. Contents
    that are not kept for long stay in memory, unless they are huge."""
    counts = [x.size for x in outputs]
    if not primitive.folds or not all(isinstance(n, int) for x in outputs for n in x.shape):
        return None
    if not any(counts):
        return [np.empty(concrete(x.shape, {}), x.dtype) for x in outputs]
    arrays = [x.data for x in inputs if x.data is not None]
    if len(arrays) == len(inputs) and not primitive.symbols:
        results = _computed(primitive, inputs, arrays, outputs)
        least = spill.LEAST_BYTES if is_kept else spill.MOST_IN_MEMORY // 2
        return results and [spill.kept(x) if _is_new(x, arrays, least) else x for x in results]
    if isinstance(primitive, Table) or len(outputs) != 1 or not fits_table(outputs[0]):
        return None
    result = _on_expressions(primitive, inputs, outputs[0])
    if result is None or any(entry is None for entry in result.flat):
        return None
    table = Table(result.shape, tuple(result.flat), outputs[0].dtype)
    return table if table.symbols else table.evaluate({})


def _computed(
    primitive: Primitive,
    inputs: Sequence[Value],
    arrays: Sequence[np.ndarray],
    outputs: Sequence[Value],
) -> list[np.ndarray] | None:
    count = sum(symbolic.hint(x.size) for x in outputs)
    stored = sum(symbolic.hint((x.operands[0] if x.operands else x).size) for x in inputs)
    # A reduction of a broadcast has a small result, but would still spell out its input.
    work = max([count, *(array.size for array in arrays if not isinstance(primitive, View))])
    if work > MAX_GROWTH:
        allowed = max(MAX_EXPANSION * sum(size for _, size in basis(inputs)), MAX_FROM_NOTHING)
        is_small = work <= min(8 * stored + MAX_GROWTH, allowed)
        if not is_small and not _is_strided(primitive, inputs):
            return None
    with np.errstate(all="ignore"):
        return blocks.evaluate(primitive, arrays, outputs)


def _is_new(result: np.ndarray, operands: Sequence[np.ndarray], least: int) -> bool:
    """Whether it has that many bytes, and takes as much memory of its own as it has elements."""
    if result.nbytes < least or any(np.may_share_memory(result, x) for x in operands):
        return False
    return result.nbytes <= blocks.span(result)


def basis(inputs: Sequence[Value]) -> frozenset[tuple[object, int]]:
    """The `Value.basis` of what is folded from these constants."""
    for x in inputs:
        if x.basis is None and x.data is not None and x.data.size >= _LEAST_COUNTED:
            x.basis = frozenset([(object(), x.data.size)])
    return frozenset().union(*(x.basis for x in inputs if x.basis))


def is_too_large(value: Value) -> bool:
    """Whether a constant is a broadcast that must never be spelled out, as a whole, by a build."""
    if not value.operands or value.data is None or value.data.size <= MAX_FROM_NOTHING:
        return False
    return value.data.size > MAX_EXPANSION * sum(size for _, size in value.basis or ())


def _is_strided(primitive: Primitive, inputs: Sequence[Value]) -> bool:
    """Whether NumPy can hold the result without a copy."""
    if not isinstance(primitive, View):
        return False
    offset = symbolic.flatten(primitive.index, inputs[0].shape)
    return symbolic.affine(offset, symbolic.axes(primitive.shape)) is not None


def stays_node(primitive: Primitive, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    """Whether a folded node is cheaper to compute than to store: a range, or a broadcast."""
    if not isinstance(primitive, View):
        return isinstance(primitive, Iota) and symbolic.hint(outputs[0].size) > 1
    grows = symbolic.hint(outputs[0].size - inputs[0].size) > 0
    return grows or (isinstance(inputs[0].primitive, Iota) and outputs[0].size not in (0, 1))


def fits_table(value: Value) -> bool:
    small = isinstance(value.size, int) and value.size <= MAX_TABLE
    return small and value.dtype in (dtypes.BOOL, dtypes.INT32, dtypes.INT64)


def entries(value: Value) -> np.ndarray | None:
    """An object array of the elements of an integer or boolean tensor, if the build knows them."""
    if value.data is not None and value.dtype.kind in "biu" and not is_too_large(value):
        numbers = value.data.astype(dtypes.INT64) if value.dtype == dtypes.BOOL else value.data
        return numbers.astype(object)
    if isinstance(table := value.primitive, Table):
        return _objects(table.entries, table.shape)
    return None


def _objects(items: Sequence[Dim | None], shape: Sequence[Dim]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _on_expressions(
    primitive: Primitive, inputs: Sequence[Value], result: Value
) -> np.ndarray | None:
    if not all(map(fits_table, inputs)):
        return None
    known = [array for x in inputs if (array := entries(x)) is not None]
    if len(known) < len(inputs):
        return None
    positions = list(np.ndindex(concrete(result.shape, {})))
    match primitive:
        case Map(function, dtype):
            rule = (_ON_CONDITIONS if dtype == dtypes.BOOL else _ON_SIZES).get(function)
            found = [rule(*(x[at] for x in known)) if rule else None for at in positions]
            return _objects([_unless_it_wraps(dim, dtype) for dim in found], result.shape)
        case View() if not primitive.symbols:
            return _objects(
                [known[0].item(concrete(primitive.at(at), {})) for at in positions], result.shape
            )
        case Iota():
            return _objects([primitive.at(at) for at in positions], result.shape)
        case Concat(axis):
            return np.concatenate(known, axis)
        case Gather() if all(index.data is not None for index in inputs[1:]):
            return _objects(
                [known[0][tuple(i[at] for i in known[1:])] for at in positions], result.shape
            )
        case Check() if all(valid == 1 for valid in known[1].flat):
            return known[0]
        case Reduce(function, axes) if inputs[0].size != 0:
            rows = np.moveaxis(known[0], axes, range(len(axes))).reshape(-1, len(positions))
            totals = list(rows[0])
            for row in rows[1:]:
                totals = list(map(_ON_SIZES[function], totals, row))
            return _objects(totals, result.shape)
    return None


def _unless_it_wraps(dim: Dim | None, dtype: np.dtype) -> Dim | None:
    """Expressions never overflow, which is right for sizes but not for numbers near the limit."""
    if dim is None or dtype == dtypes.BOOL:
        return dim
    low, high = dtypes.extremes(dtype)
    return dim if all(low <= scale <= high for scale in symbolic.terms(dim).values()) else None
