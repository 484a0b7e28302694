"""Operators whose indices come from data. Every such index is checked."""

from collections.abc import Sequence

from firesteel import dtypes, symbolic
from firesteel.errors import DataError
from firesteel.graph import Value, emit
from firesteel.graph.core import VALUE
from firesteel.graph.primitives import Concat, Gather, Scatter, View
from firesteel.ops import elementwise, reductions, views
from firesteel.ops.sizes import arange, formula, iota, known_sizes, require, to_size
from firesteel.symbolic import Dim

# An error names the inputs that an index came from, if they are within this many nodes of it.
_ORIGIN_DEPTH = 6


def checked_index(index: Value, extent: Dim) -> Value:
    """`index` as int64 from 0 to `extent - 1`. A negative one counts from the end, and one out of
    range fails the run."""
    index = _from_its_part(index)
    if (regular := _regular_index(index, extent)) is not None:
        return regular
    if (distinct := _without_repeats(index)) is not index:
        axes = zip(symbolic.axes(index.shape), index.shape, distinct.shape, strict=True)
        position = [at if n == kept else 0 for at, n, kept in axes]
        return views.view(checked_index(distinct, extent), index.shape, position)
    origin = _origin(index)
    index = elementwise.cast(index, dtypes.INT64)
    possible = symbolic.maximum(symbolic.at_least(extent, 1), symbolic.equal(index.size, 0))
    require(possible, f"an index{origin} points into an empty axis", error=DataError)
    is_valid = (index >= -extent) & (index < extent)
    index = elementwise.check(index, is_valid, *_out_of_range(VALUE, extent, origin))
    return elementwise.where(index < 0, index + extent, index)


def _out_of_range(index: Dim, extent: Dim, origin: str = "") -> tuple[str | Dim, ...]:
    return "index ", index, f"{origin} is out of range for an axis of size ", extent


def _from_its_part(index: Value) -> Value:
    """A view that reads one part of a concatenation, as a view of that part. An exporter spells an
    assignment to a slice as a scatter, and concatenates a range for each axis as its indices."""
    if isinstance(view := index.primitive, View):
        (whole,), position = index.operands, list(view.index)
        if isinstance(concat := whole.primitive, Concat):
            for part in whole.operands:
                at, n = position[concat.axis], part.shape[concat.axis]
                if symbolic.never_negative(at) and symbolic.never_negative(n - 1 - at):
                    return views.view(part, view.shape, position)
                position[concat.axis] -= n
    return index


def _regular_index(index: Value, extent: Dim) -> Value | None:
    """Indices in equal steps, as an expression. One guard checks them all, and a kernel sees them
    as strides."""
    axes = symbolic.axes(index.shape)
    if (at := formula(index, axes)) is None or (form := symbolic.affine(at, axes)) is None:
        return None
    reaches = (symbolic.maximum(s, 0) * (n - 1) for s, n in zip(form[1], index.shape, strict=True))
    last = form[0] + sum(reaches)
    fits = symbolic.maximum(symbolic.at_least(extent - 1, last), symbolic.equal(index.size, 0))
    may_wrap = max(map(abs, symbolic.bounds(last))) >= 2**63
    if fits == 0 or may_wrap or not symbolic.never_negative(at):
        return None
    require(fits, *_out_of_range(last, extent), error=DataError)
    return iota(index.shape, at)


def _without_repeats(index: Value) -> Value:
    """One of the equal indices along each axis of a broadcast. A kernel then sees that they are
    equal, and moves whole vectors."""
    if isinstance(view := index.primitive, View):
        used = symbolic.symbols(*view.index)
        for axis, (at, n) in enumerate(zip(symbolic.axes(view.shape), view.shape, strict=True)):
            if at not in used and symbolic.bounds(n)[0] > 1:
                index = views.narrow(index, axis, 0, 1)
    return index


def _origin(index: Value) -> str:
    names, level = set(), {index}
    for _ in range(_ORIGIN_DEPTH):
        names |= {x.name for x in level if x.node is None and x.data is None and x.name}
        level = {operand for x in level for operand in x.operands}
    return f" from input {' or '.join(map(repr, sorted(names)))}" if names else ""


def positions(shape: Sequence[Dim]) -> list[Value]:
    """For each axis, the tensor of this shape that holds the position along it."""
    return [iota(shape, axis) for axis in symbolic.axes(shape)]


def gather(x: Value, *indices: Value) -> Value:
    """NumPy's `x[i, j, ...]`, with an int64 index for each axis. They broadcast together.

    Nothing is checked: each must come from `checked_index` or `positions`, or be clamped.
    """
    return emit(Gather(), x, *views.broadcast(*indices))


def scatter(x: Value, updates: Value, *indices: Value, function: str | None = None) -> Value:
    """A copy of `x` after `x[i, j, ...] = updates`, for indices as in `gather`. With add, mul, min
    or max, each update is combined with the element that is there."""
    x, updates = elementwise.tensors(x, updates)
    return emit(Scatter(function), x, *views.broadcast(updates, *indices))


def take(x: Value, index: Value, axis: int = 0) -> Value:
    """Replace one axis of `x` by the axes of `index`."""
    axis = views.normalize_axis(axis, x.rank)
    if index.size == 1 and (known := known_sizes(index)) is not None:
        return views.unsqueeze(
            views.select_index(x, axis, known[0]), range(axis, axis + index.rank)
        )
    return take_unchecked(x, checked_index(index, x.shape[axis]), axis)


def take_unchecked(x: Value, index: Value, axis: int) -> Value:
    """`take`, for an int64 index that is known to be in range."""
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    end, grid = axis + index.rank, positions(shape)
    spread = views.view(index, shape, symbolic.axes(shape)[axis:end])
    return gather(x, *grid[:axis], spread, *grid[end:])


def along_axis(x: Value, index: Value, axis: int) -> list[Value]:
    """The checked indices that pick along one axis of `x` and keep their place along the rest."""
    axis = views.normalize_axis(axis, x.rank)
    message = ("indices of shape ", *views.shape_text(index.shape), " do not fit data of shape ")
    require(int(index.rank == x.rank), *message, *views.shape_text(x.shape))
    for n, (have, need) in enumerate(zip(x.shape, index.shape, strict=True)):
        if n != axis:
            require(symbolic.at_least(have, need), *message, *views.shape_text(x.shape))
    grid = positions(index.shape)
    return [*grid[:axis], checked_index(index, x.shape[axis]), *grid[axis + 1 :]]


def take_along_axis(x: Value, index: Value, axis: int) -> Value:
    return gather(x, *along_axis(x, index, axis))


def flat_nonzero(mask: Value) -> Value:
    """The row-major offsets of the true elements. Their count is a new size."""
    source = mask.operands[0] if isinstance(mask.primitive, View) else mask
    if source.data is not None and source.size == 1 and source.recipe is None and source.data.all():
        return arange(mask.size)  # As PyTorch has spelled a range.
    flat = views.reshape(elementwise.cast(mask, dtypes.BOOL), [mask.size])
    totals = reductions.scan("add", elementwise.cast(flat, dtypes.INT64), 0)
    last = views.narrow(views.pad(totals, [1], [0]), 0, mask.size, 1)
    count = to_size(last, hint=max(symbolic.hint(mask.size) // 4, 1))
    # Each false element writes to one spare slot past the end.
    slots = elementwise.where(flat, totals - 1, count)
    offsets = scatter(views.full([count + 1], 0, dtypes.INT64), arange(mask.size), slots)
    return views.narrow(offsets, 0, 0, count)
