"""Reductions, positions of extremes, and running totals."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.importers.onnx import operands
from firesteel.importers.onnx.registry import operator
from firesteel.symbolic import Dim, select

Reduction = Callable[[Value, Sequence[int], bool], Value]


def _reduction(name: str, function: Reduction, needs_floats: bool = False) -> None:
    def convert(
        x: Value,
        given: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = operands.axis_list(axes if given is None else given, x.rank)
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        wide = ops.cast(x, "f8") if needs_floats and dtypes.is_integer(x.dtype) else ops.widen(x)
        if len(fixed := [axis for axis in chosen if isinstance(axis, int)]) == len(chosen):
            return ops.cast(function(wide, fixed, bool(keepdims)), x.dtype)
        result = function(_apart(wide, chosen), range(x.rank, 2 * x.rank), False)
        return ops.cast(result if keepdims else operands.squeeze(result, chosen), x.dtype)

    operator(name)(convert)


def _apart(x: Value, axes: Sequence[Dim]) -> Value:
    """Each axis twice, kept and then reduced. Whichever does not apply has size 1."""
    pairs = list(zip(operands.listed(axes, x.rank), x.shape, strict=True))
    shape = [select(gone, 1, n) for gone, n in pairs] + [select(gone, n, 1) for gone, n in pairs]
    shape = list(map(ops.opaque, shape))
    at = symbolic.axes(shape)
    return ops.view(x, shape, [at[axis] + at[x.rank + axis] for axis in range(x.rank)])


def _log_sum_exp(x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    top = ops.reduce_max(x, axes, True)
    shift = ops.where(abs(top) < np.inf, top, 0)
    result = ops.log(ops.reduce_sum(ops.exp(x - shift), axes, True)) + shift
    return result if keepdims else ops.squeeze(result, axes)


_reduction("ReduceSum", ops.reduce_sum)
_reduction("ReduceMax", ops.reduce_max)
_reduction("ReduceMin", ops.reduce_min)
_reduction("ReduceMean", ops.mean)
_reduction("ReduceProd", partial(ops.reduce, "mul"))
_reduction("ReduceSumSquare", lambda x, *along: ops.reduce_sum(x * x, *along))
_reduction("ReduceL1", lambda x, *along: ops.reduce_sum(abs(x), *along))
_reduction("ReduceL2", lambda x, *along: ops.sqrt(ops.reduce_sum(x * x, *along)), True)
_reduction("ReduceLogSum", lambda x, *along: ops.log(ops.reduce_sum(x, *along)), True)
_reduction("ReduceLogSumExp", _log_sum_exp, True)


def _arg_extreme(
    function: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    positions = ops.arg_extreme(function, x, axis, bool(select_last_index))
    return positions if keepdims else ops.squeeze(positions, axis)


operator("ArgMax")(partial(_arg_extreme, "max"))
operator("ArgMin")(partial(_arg_extreme, "min"))


def _running(
    function: str, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    (along,) = operands.axis_list(axis, x.rank)
    rows = x
    if not isinstance(along, int):
        before = [select(symbolic.at_least(along, k + 1), n, 1) for k, n in enumerate(x.shape)]
        after = [select(symbolic.at_least(k - 1, along), n, 1) for k, n in enumerate(x.shape)]
        length = operands.pick(range(x.rank), x.shape, along, 1)
        shape = [symbolic.product(before), length, symbolic.product(after)]
        rows, along = ops.reshape(x, list(map(ops.opaque, shape))), 1
    rows = ops.flip(rows, along) if reverse else rows
    if exclusive:
        shift = [int(k == along) for k in range(rows.rank)]
        padded = ops.pad(rows, shift, [0] * rows.rank, int(function == "mul"))
        rows = ops.narrow(padded, along, 0, rows.shape[along])
    totals = ops.scan(function, rows, along)
    totals = ops.flip(totals, along) if reverse else totals
    return totals if totals.shape == x.shape else ops.reshape(totals, x.shape)


operator("CumSum")(partial(_running, "add"))
operator("CumProd")(partial(_running, "mul"))
