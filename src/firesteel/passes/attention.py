"""Find attention: a product, any elementwise work, a softmax, and another product.

Nothing about the scale or the mask is assumed. Whatever the model does to its scores becomes a
term, and the tensors that it uses become extra inputs.
"""

from __future__ import annotations

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Primitive, Value, emit, terms
from firesteel.graph.primitives import Map, Reduce, View
from firesteel.graph.products import Attention, MatMul
from firesteel.graph.rewriting import is_shared
from firesteel.graph.terms import Term
from firesteel.passes.matching import applied, uniform
from firesteel.symbolic import Shape

# The most nodes between the first product and the softmax.
_SCORE_DEPTH = 12


def fuse(primitive: Primitive, *inputs: Value) -> Value | None:
    if not isinstance(primitive, MatMul):
        return None
    weights, v = inputs
    is_supported = dtypes.accumulator(v.dtype) == dtypes.FLOAT32 and v.rank == weights.rank
    if not is_supported or is_shared(weights) or weights.shape[-2] == 1:
        return None
    shape = weights.shape
    position, zeroes_nan = symbolic.axes(shape), False
    while (scores := _softmax_input(weights)) is None:
        if (inner := _through_view(weights, position)) is not None:
            weights, position = weights.operands[0], inner
        elif (cast := applied(weights, "cast")) and dtypes.is_float(cast[0].dtype):
            weights = cast[0]
        elif (unguarded := _without_nan_guard(weights)) is not None:
            weights, zeroes_nan = unguarded, True
        else:
            return None
    path = _path(scores, position, _SCORE_DEPTH)
    if (
        not path
        or path[-1][0].dtype != v.dtype
        or dtypes.accumulator(scores.dtype) != dtypes.FLOAT32
    ):
        return None
    product, (*batch, _, _) = path[-1]
    q, k = product.operands
    extras: list[Value] = []
    score = _score(scores, position, dict(path), shape, extras)
    return emit(
        Attention(score, zeroes_nan),
        _matrices(q, shape, batch),
        _matrices(k, shape, batch),
        v,
        *extras,
    )


def _softmax_input(weights: Value) -> Value | None:
    for exponentials, total in [applied(weights, "div")] if applied(weights, "div") else ():
        for shifted in applied(exponentials, "exp"):
            if (parts := applied(shifted, "sub")) and _is_over_row(total, "add", exponentials):
                return parts[0] if _is_over_row(parts[1], "max", parts[0]) else None
    return None


def _is_over_row(value: Value, function: str, x: Value) -> bool:
    if (
        not isinstance(value.primitive, View)
        or value.primitive.index != symbolic.axes(x.shape)[:-1]
    ):
        return False
    (reduced,) = value.operands
    return reduced.primitive == Reduce(function, (x.rank - 1,)) and reduced.operands[0] is x


def _without_nan_guard(weights: Value) -> Value | None:
    """`p`, from `where(is_nan(p), 0, p)`."""
    if parts := applied(weights, "where"):
        condition, zero, p = parts
        for is_number in applied(condition, "not"):
            if applied(is_number, "equal") == (p, p) and uniform(zero) == 0:
                return p
    return None


def _through_view(value: Value, position: Shape) -> Shape | None:
    """The position in the source, if `value` is a view that leaves each matrix whole."""
    if not isinstance(value.primitive, View) or value.operands[0].shape[-2:] != value.shape[-2:]:
        return None
    inner = value.primitive.at(position)
    is_whole = not symbolic.symbols(*inner[:-2]) & symbolic.symbols(*position[-2:])
    return inner if inner[-2:] == position[-2:] and is_whole else None


def _path(value: Value, position: Shape, depth: int) -> list[tuple[Value, Shape]]:
    """The values from `value` back to a product of two activations, each with its position."""
    if isinstance(value.primitive, MatMul):
        q, k = value.operands
        return [(value, position)] if q.rank == k.rank and k.data is None else []
    inner = position if isinstance(value.primitive, Map) else _through_view(value, position)
    for operand in value.operands if inner is not None and depth else ():
        if inner is not None and (rest := _path(operand, inner, depth - 1)):
            return [(value, position), *rest]
    return []


def _score(
    value: Value, position: Shape, path: dict[Value, Shape], shape: Shape, extras: list[Value]
) -> Term:
    if (number := uniform(value)) is not None:
        return terms.constant(number, value.dtype)
    if path.get(value) != position:
        extras.append(ops.view(value, shape, position))
        return terms.argument(len(extras), value.dtype)
    if isinstance(value.primitive, View):
        return _score(value.operands[0], value.primitive.at(position), path, shape, extras)
    if isinstance(value.primitive, Map):
        operands = [_score(x, position, path, shape, extras) for x in value.operands]
        return terms.apply(value.primitive.function, value.dtype, *operands)
    return terms.argument(0, value.dtype)


def _matrices(x: Value, scores: Shape, batch: list[symbolic.Dim]) -> Value:
    """The matrices of `x`, arranged as those of the scores are."""
    shape = (*scores[:-2], *x.shape[-2:])
    return ops.view(x, shape, (*batch, *symbolic.axes(shape)[-2:]))
