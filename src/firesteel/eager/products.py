"""Products of a few rows with a matrix that is an operand, and so cannot be packed beforehand."""

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.primitives import View
from firesteel.graph.products import MatMul

# Packing a matrix takes as long as reading it this many times, if its columns are contiguous.
# If its rows are, only one reading is quicker.
FEW_ROWS = 4


def unpacked(primitive: Primitive, *inputs: Value) -> Value | None:
    """A rule: where a run has few rows, take each row's products straight from the matrix."""
    if not isinstance(primitive, MatMul):
        return None
    a, b = inputs
    if b.rank != 2 or b.data is not None or b.dtype != dtypes.FLOAT32:
        return None
    is_transposed = (
        isinstance(view := b.primitive, View) and view.index[-1] == symbolic.axes(b.shape)[0]
    )
    (result,) = ops.branch(
        symbolic.at_least(FEW_ROWS if is_transposed else 1, symbolic.product(a.shape[:-1])),
        lambda: [ops.reduce_sum(a[..., None, :] * ops.transpose(b), -1)],
        lambda: [emit(primitive, a, b)],
    )
    return result
