"""Einsum and Det."""

from collections.abc import Sequence

from firesteel import ops
from firesteel.graph import Value
from firesteel.importers.onnx.registry import operator
from firesteel.ops.einsum import einsum
from firesteel.symbolic import Dim


@operator("Einsum")
def einsum_(*operands: Value, equation: str) -> Value:
    return einsum(equation, *operands)


@operator("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting."""
    size = ops.views.common_size(x.shape[-2:])
    matrices = ops.widen(ops.conform(x, (*x.shape[:-2], size, size), "the matrix"))
    *lead, rows, columns = ops.positions(matrices.shape)

    def eliminate(k: Dim, carried: list[Value]) -> tuple[Dim, Sequence[Value], Sequence[Value]]:
        a, product = carried
        candidates = ops.where(ops.arange(size)[:, None] >= k, abs(ops.narrow(a, -1, k, 1)), -1)
        best = ops.arg_extreme("max", candidates, -2)
        swapped = ops.where(ops.equal(rows, k), best, ops.where(ops.equal(rows, best), k, rows))
        a = ops.gather_unchecked(a, *lead, swapped, columns)
        row, column = ops.narrow(a, -2, k, 1), ops.narrow(a, -1, k, 1)
        pivot = ops.narrow(row, -1, k, 1)
        rest = a - column / ops.where(ops.equal(pivot, 0), 1, pivot) * row
        return 1, [rest, product * ops.where(ops.equal(best, k), pivot, -pivot)], []

    product = ops.full((*x.shape[:-2], 1, 1), 1, matrices.dtype)
    if size != 0:
        (_, product), _ = ops.loop(size, [matrices, product], eliminate)
    return ops.cast(product[..., 0, 0], x.dtype)
