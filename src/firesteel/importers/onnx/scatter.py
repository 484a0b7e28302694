"""Reading and writing at positions that come from data."""

from collections.abc import Sequence

from firesteel import dtypes, ops, symbolic
from firesteel.errors import ModelError
from firesteel.graph import Value
from firesteel.graph.core import VALUE
from firesteel.importers.onnx.refusals import choice, invalid, unsupported
from firesteel.importers.onnx.registry import operator
from firesteel.ops import recurrent


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_along_axis(x, indices, axis)


def _addressed(x: Value, tuples: Value, batch: int = 0) -> list[Value]:
    """An index for each axis of `x`. The last axis of `tuples` picks after the batch axes."""
    width = tuples.shape[-1] if tuples.rank else -1
    if not isinstance(width, int):
        raise unsupported("the length of its index tuples is not known until run time")
    if not (0 <= batch < min(tuples.rank, x.rank) and batch + width <= x.rank):
        raise invalid(f"indices {tuples} with {batch} batch axes do not fit data {x}")
    tuples = ops.conform(tuples, (*x.shape[:batch], *tuples.shape[batch:]), "the index tensor")
    lead = tuples.rank - 1
    shape = (*tuples.shape[:lead], *x.shape[batch + width :])
    picks = [ops.checked_index(tuples[..., n], x.shape[batch + n]) for n in range(width)]
    spread = [ops.view(pick, shape, symbolic.axes(shape)[:lead]) for pick in picks]
    grid = ops.positions(shape)
    return [*grid[:batch], *spread, *grid[lead:]]


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_unchecked(x, *_addressed(x, indices, batch_dims))


def _scatter(x: Value, updates: Value, index: Sequence[Value], reduction: str) -> Value:
    updates = ops.conform(updates, index[0].shape, "the update tensor")
    if choice(reduction, ("none", "add", "mul", "min", "max", "mean"), "reduction") == "none":
        return ops.scatter(x, updates, *index)
    if not dtypes.is_arithmetic(x.dtype) or (x.dtype == dtypes.BOOL and reduction == "mean"):
        raise unsupported(f"the reduction {reduction!r} does not take {x.dtype}")
    if reduction == "mean":
        return _scatter_mean(x, updates, index)
    if x.dtype == dtypes.BOOL:
        reduction = "max" if reduction in ("add", "max") else "min"
    wide = ops.scatter(ops.widen(x), ops.widen(updates), *index, function=reduction)
    return ops.cast(wide, x.dtype)


def _scatter_mean(x: Value, updates: Value, index: Sequence[Value]) -> Value:
    def total(start: Value, more: Value) -> Value:
        return ops.scatter(start, more, *index, function="add")

    is_float = dtypes.is_float(x.dtype)
    wide = dtypes.FLOAT64 if is_float else dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64
    own, others = ops.cast(x, wide), ops.cast(updates, wide)
    counts = total(ops.full(x.shape, 1, wide), ops.constant(1, wide))
    if is_float:
        return ops.cast(total(own, others) / counts, x.dtype)
    # The mean always fits the type, but a sum need not: add quotients and remainders apart.
    shares = ops.gather_unchecked(counts, *index)
    whole = total(own / counts, others / shares)
    rest = total(ops.fmod(own, counts), ops.fmod(others, shares))
    return ops.cast(whole + rest // counts, x.dtype)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, updates, ops.along_axis(x, indices, axis), reduction)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(x, updates, _addressed(x, indices), reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = ops.normalize_axis(axis, cache.rank)
    ops.require(int(axis > 0), "the sequence axis cannot be the batch axis", error=ModelError)
    room, count = cache.shape[axis], update.shape[axis]
    shape = (*cache.shape[:axis], count, *cache.shape[axis + 1 :])
    update = ops.conform(update, shape, "the update")
    ops.require(symbolic.at_least(room, count), count, " steps do not fit in a cache of ", room)
    starts = ops.full(shape[:1], 0, dtypes.INT64) if starts is None else starts
    starts = ops.unsqueeze(ops.conform(starts, shape[:1], "write_indices"), range(1, cache.rank))
    grid = ops.positions(shape)
    if choice(mode, ("linear", "circular"), "mode") == "circular":
        period = symbolic.maximum(room, 1)
        grid[axis] = (starts % period + grid[axis]) % period
    else:
        message = ("cannot write ", count, " steps at ", VALUE, " in a cache of ", room)
        grid[axis] += ops.check(starts, (starts >= 0) & (starts <= room - count), *message)
    return ops.scatter(cache, update, *grid)


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1, opset: int) -> Value:
    count = ops.to_size(ops.cast(depth, dtypes.INT64))
    ops.require(symbolic.at_least(count, 0), "the depth is ", count)
    axis = ops.normalize_axis(axis, indices.rank + 1)
    hot = ops.unsqueeze(ops.cast(indices, dtypes.INT64), axis)
    if opset >= 11:
        hot = ops.where(hot < 0, hot + count, hot)
    classes = ops.unsqueeze(ops.arange(count), range(1, hot.rank - axis))
    values = ops.conform(values, [2], "values")
    return ops.where(ops.equal(hot, classes), values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise invalid(f"its batch and time axes are {batch_axis} and {time_axis}, not 0 and 1")
    lengths = ops.conform(lengths, [x.shape[batch_axis]], "sequence_lens")
    lengths = recurrent.checked_lengths(lengths, x.shape[time_axis])
    lengths = ops.view(lengths, x.shape, [symbolic.axes(x.shape)[batch_axis]])
    grid = ops.positions(x.shape)
    time = grid[time_axis]
    grid[time_axis] = ops.where(time < lengths, lengths - 1 - time, time)
    return ops.gather_unchecked(x, *grid)
