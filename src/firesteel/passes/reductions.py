"""Long reductions in two steps, which gives every thread a share and keeps sums accurate."""

from firesteel import ops, symbolic
from firesteel.graph import Primitive, Value, emit, functions
from firesteel.graph.primitives import Reduce

# A row up to this long stays in cache, and is better kept whole so that it can fuse.
_LONG_ROW = 8192
_BLOCK = 2048
_FEW_ROWS, _MANY_ROWS = 4, 512


def split(primitive: Primitive, *inputs: Value) -> Value | None:
    if not isinstance(primitive, Reduce):
        return None
    (x,), function, (first, *rest) = inputs, primitive.function, primitive.axes
    length = symbolic.product(x.shape[axis] for axis in primitive.axes)
    others = [n for axis, n in enumerate(x.shape) if axis not in primitive.axes]
    longest = _LONG_ROW if symbolic.hint(symbolic.product(others)) > _MANY_ROWS else _BLOCK
    # The second step takes the leading axes up to a long one: a free batch alone is often 1.
    axes = primitive.axes
    lead = next((n for n, axis in enumerate(axes[:-1], 1) if symbolic.hint(x.shape[axis]) > 1), 0)
    if lead and symbolic.hint(length) > longest:
        return emit(Reduce(function, axes[:lead]), emit(Reduce(function, axes[lead:]), x))
    is_alone = (
        all(isinstance(n, int) for n in others)
        and symbolic.hint(symbolic.product(others)) <= _FEW_ROWS
    )
    if rest or not is_alone or symbolic.bounds(length)[1] <= 8 * _LONG_ROW:
        return None
    blocks = symbolic.ceil_div(length, _BLOCK)
    after = [blocks * _BLOCK - length if axis == first else 0 for axis in range(x.rank)]
    padded = ops.pad(x, [0] * x.rank, after, functions.identity(function, x.dtype))
    cut = ops.reshape(padded, (*x.shape[:first], blocks, _BLOCK, *x.shape[first + 1 :]))
    return emit(primitive, emit(Reduce(function, (first + 1,)), cut))
