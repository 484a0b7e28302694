"""`scaled_dot_product_attention` in ONNX, spelled so that it becomes one kernel."""

import math
from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op

from firesteel.errors import UnsupportedError


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """For any rank. As in PyTorch, a query whose keys are all masked gives zeros, not NaN."""
    if dropout_p:
        raise UnsupportedError("attention has dropout, which is for training. Call model.eval()")

    def size(x: Any, axis: int) -> Any:
        return op.Gather(op.Shape(x), len(query.shape) + axis)

    def number(x: Any) -> Any:
        return op.Constant(value=ir.tensor(x, wide))

    def shared(x: Any) -> Any:
        """Each head as many times as there are query heads for it."""
        lead, rows = op.Shape(x, end=-2), op.Shape(x, start=-2)
        group = op.Div(op.Shape(query, start=-3, end=-2), op.Shape(x, start=-3, end=-2))
        repeated = op.Expand(op.Unsqueeze(x, [-3]), op.Concat(lead, group, rows, axis=0))
        return op.Reshape(repeated, op.Concat(op.Shape(query, end=-2), rows, axis=0), allowzero=1)

    wide = ir.DataType.DOUBLE if query.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    rank = len(key.shape)
    q, k, v = (op.Cast(x, to=wide) for x in (query, key, value))
    if enable_gqa:
        k, v = shared(k), shared(v)
    if scale is None:
        factor = op.Reciprocal(op.Sqrt(op.Cast(size(query, -1), to=wide)))
    else:
        factor = number(scale) if isinstance(scale, int | float) else op.Cast(scale, to=wide)
    turned = op.Transpose(k, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.Mul(op.MatMul(q, turned), factor)
    if is_causal:
        rows, columns = (op.Range(0, size(x, -2), 1) for x in (query, key))
        visible = op.GreaterOrEqual(op.Unsqueeze(rows, [1]), columns)
        scores = op.Where(visible, scores, number(-math.inf))
    if attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        scores = op.Where(attn_mask, scores, number(-math.inf))
    elif attn_mask is not None:
        scores = op.Add(scores, op.Cast(attn_mask, to=wide))
    weights = op.Softmax(scores, axis=-1)
    if attn_mask is not None:
        weights = op.Where(op.IsNaN(weights), number(0), weights)
    return op.Cast(op.MatMul(weights, v), to=query.dtype)
