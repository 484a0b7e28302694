"""Operators that only move elements. Most are one `View`, and cost nothing once fused."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from numpy.typing import DTypeLike

from firesteel import symbolic
from firesteel.errors import ModelError, ShapeError
from firesteel.graph import Value, builder, constant, emit
from firesteel.graph.primitives import Concat, Pad, View
from firesteel.graph.products import Window
from firesteel.ops.sizes import is_required, opaque, require
from firesteel.symbolic import Call, Dim, Shape, at_least, equal

# Each unrelated size adds two levels. From here on, the run works the size out and binds it.
_DEEPEST_BROADCAST = 48
_ANY_SIZE = symbolic.symbol("any size")


def view(x: Value, shape: Sequence[Dim], index: Sequence[Dim]) -> Value:
    """`x` read at `index`, which is over `symbolic.axes(shape)` and must be in range."""
    return emit(View(_plain(shape), _plain(index)), x)


def _plain(dims: Sequence[Dim]) -> Shape:
    return tuple(dim if isinstance(dim, symbolic.Expr) else int(dim) for dim in dims)


def shape_text(shape: Sequence[Dim]) -> list[str | Dim]:
    """A shape as parts of an error message."""
    return ["[", *[part for n in shape for part in (", ", n)][1:], "]"]


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise builder.failure(ShapeError, f"there is no axis {axis} at rank {rank}").exception()
    return int(axis) % rank


def normalize_axes(axes: int | Sequence[int], rank: int) -> list[int]:
    found = [normalize_axis(a, rank) for a in (axes if isinstance(axes, Sequence) else [axes])]
    if len(set(found)) < len(found):
        raise builder.failure(ShapeError, f"the axes {axes} repeat").exception()
    return found


def conform(x: Value, shape: Sequence[Dim], what: str = "a tensor") -> Value:
    """`x` with its sizes spelled as in `shape`. They must be equal, if only at run time."""
    message = (f"{what} has shape ", *shape_text(x.shape), ", but needs ", *shape_text(shape))
    if x.rank != len(shape):
        raise builder.failure(ShapeError, *message).exception()
    for have, need in zip(x.shape, shape, strict=True):
        require(equal(have, need), *message)
    return view(x, shape, symbolic.axes(shape))


def common_size(sizes: Sequence[Dim]) -> Dim:
    """The simplest spelling of sizes that have to be equal."""
    return min(sizes, key=lambda n: n.order if isinstance(n, symbolic.Expr) else (-1, 0))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """The same elements in row-major order. One size may be -1."""
    builder.check_rank(len(shape))
    message = ("cannot reshape ", *shape_text(x.shape), " to ", *shape_text(shape))
    rest = symbolic.product(n for n in shape if n != -1)
    if list(shape).count(-1) > 1 or (-1 in shape and rest == 0):
        raise builder.failure(ShapeError, *message).exception()
    shape = _plain([x.size // rest if n == -1 else n for n in shape])
    for n in shape:
        require(at_least(n, 0), *message)
    require(equal(x.size, symbolic.product(shape)), *message)
    index: list[Dim] = []
    for old, new in _equal_runs(x.shape, shape):
        offset = symbolic.flatten(symbolic.axes(shape)[new], shape[new])
        index += symbolic.unflatten(offset, x.shape[old])
    return view(x, shape, index)


def _equal_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes into runs of axes with provably equal products. No index crosses a cut,
    which spares the simplifier from proving that."""
    ends = {symbolic.product(new[:n]): n for n in range(len(new))}
    cuts = [(0, 0)]
    for n in range(1, len(old)):
        if (lead := symbolic.product(old[:n])) != 0 and ends.get(lead, 0) > cuts[-1][1]:
            cuts.append((n, ends[lead]))
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(cuts)]


def transpose(x: Value, order: Sequence[int] | None = None) -> Value:
    """Axis `n` of the result is axis `order[n]` of `x`. By default the axes are reversed."""
    order = normalize_axes(range(x.rank)[::-1] if order is None else order, x.rank)
    if len(order) != x.rank:
        raise builder.failure(ShapeError, f"{order} is not an order of {x.rank} axes").exception()
    shape = [x.shape[axis] for axis in order]
    axes = symbolic.axes(shape)
    return view(x, shape, [axes[order.index(axis)] for axis in range(x.rank)])


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def unsqueeze(x: Value, axes: int | Sequence[int]) -> Value:
    """Add axes of size 1, at these positions of the result."""
    rank = x.rank + (len(axes) if isinstance(axes, Sequence) else 1)
    builder.check_rank(rank)
    new, sizes = normalize_axes(axes, rank), iter(x.shape)
    shape = [1 if axis in new else next(sizes) for axis in range(rank)]
    return view(x, shape, [i for axis, i in enumerate(symbolic.axes(shape)) if axis not in new])


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    """Remove axes, which must have size 1."""
    gone = normalize_axes(axes, x.rank)
    for axis in gone:
        require(equal(x.shape[axis], 1), f"cannot remove axis {axis}, of size ", x.shape[axis])
    shape = [n for axis, n in enumerate(x.shape) if axis not in gone]
    kept = iter(symbolic.axes(shape))
    return view(x, shape, [0 if axis in gone else next(kept) for axis in range(x.rank)])


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The shape that these broadcast to. `broadcast_to` then checks that each of them does."""
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, n in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_size(result[axis], n)
    return tuple(result)


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    for wide, narrow in ((a, b), (b, a)):
        if _covers(wide, narrow):
            return wide
        # A slice clamps its length at zero, which the size of a tensor is never below.
        if isinstance(wide, Call) and wide.function == "max" and wide.arguments == (narrow, 0):
            require(equal(wide, narrow), "an axis cannot have size ", narrow)
            return wide
        # The first `wide` rows of a table, as position embeddings are taken.
        if isinstance(narrow, Call) and narrow.function == "min" and wide in narrow.arguments:
            rows = narrow.arguments[1 - narrow.arguments.index(wide)]
            if symbolic.bounds(rows)[0] > 1:
                message = ("a size of ", wide, " is combined with a table that has ", rows)
                require(equal(wide, narrow), *message, " rows. Pass at most ", rows)
                return wide
    never_one = [n for n in (a, b) if equal(n, 1) == 0]
    if never_one or is_required(equal(a, b)):
        return common_size(never_one or [a, b])
    size = symbolic.select(equal(a, 1), b, a)
    return opaque(size) if symbolic.depth(size) > _DEEPEST_BROADCAST else size


def _covers(wide: Dim, narrow: Dim) -> bool:
    """Whether `wide` is `narrow`, or already the result of a broadcast with it."""
    if narrow in (1, wide):
        return True
    if not isinstance(wide, Call) or wide.function != "select":
        return False
    condition, b, a = wide.arguments
    return condition == equal(a, 1) and (_covers(a, narrow) or _covers(b, narrow))


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    """Repeat `x` along new leading axes, and along those of size 1."""
    if x.shape == tuple(shape):
        return x
    builder.check_rank(len(shape))
    message = ("cannot broadcast ", *shape_text(x.shape), " to ", *shape_text(shape))
    if x.rank > len(shape):
        raise builder.failure(ShapeError, *message).exception()
    index: list[Dim] = []
    extra = len(shape) - x.rank
    for have, need, axis in zip(x.shape, shape[extra:], symbolic.axes(shape)[extra:], strict=True):
        if is_required(equal(have, need)):
            index.append(axis)
        else:
            require(symbolic.maximum(equal(have, need), equal(have, 1)), *message)
            index.append(axis * broadcast_stride(have))
    return view(x, shape, index)


def broadcast_stride(size: Dim) -> Dim:
    """0 for a size of 1, and 1 for a larger one. It is one atom, because a chain of broadcasts
    multiplies these, and a product of differences would double its terms with each."""
    return 1 if equal(size, 1) == 0 else at_least(size, 2)


def broadcast(*values: Value) -> list[Value]:
    shape = broadcast_shapes(*(x.shape for x in values))
    return [broadcast_to(x, shape) for x in values]


def full(shape: Sequence[Dim], fill: Any, dtype: DTypeLike) -> Value:
    return broadcast_to(constant(fill, dtype), shape)


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Value:
    """`count` elements along one axis, from `start`. The caller keeps them in range."""
    axis = normalize_axis(axis, x.rank)
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    index = list(symbolic.axes(shape))
    index[axis] = start + index[axis] * step
    return view(x, shape, index)


def slice_axis(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: Dim = 1) -> Value:
    """Python's `start:stop:step` along one axis: negative ends wrap, and ends are clamped."""
    size = x.shape[normalize_axis(axis, x.rank)]
    # Only a guard keeps a convolution's size from being negative, and proofs do not see guards.
    n = size if symbolic.never_negative(size) else _ANY_SIZE
    require(1 - equal(step, 0), "a slice has a step of 0")
    backward = 1 - at_least(step, 0)

    def end(given: Dim | None, default: Dim) -> Dim:
        if given is None:
            return default
        if isinstance(given, int) and abs(given) >= symbolic.MAX_SIZE:
            return (n if given > 0 else 0) - backward
        wrapped = symbolic.maximum(given + n, -backward)
        return symbolic.select(at_least(given, 0), symbolic.minimum(given, n - backward), wrapped)

    first = end(start, symbolic.select(backward, n - 1, 0))
    last = end(stop, symbolic.select(backward, -1, n))
    distance = symbolic.maximum(symbolic.select(backward, first - last, last - first), 0)
    count = symbolic.ceil_div(distance, symbolic.select(backward, -step, step))
    first, count = (symbolic.substitute(dim, {_ANY_SIZE: size}) for dim in (first, count))
    return narrow(x, axis, first, count, step)


def select_index(x: Value, axis: int, position: Dim) -> Value:
    """One position along an axis, which the result lacks. A negative one counts from the end."""
    n = x.shape[normalize_axis(axis, x.rank)]
    inside = at_least(position, -n) * at_least(n - 1, position)
    require(inside, "index ", position, f" is out of range for axis {axis}, of size ", n)
    start = symbolic.select(at_least(position, 0), position, position + n)
    return squeeze(narrow(x, axis, start, 1), axis)


def subscript(x: Value, key: Any) -> Value:
    """`x[key]`, for sizes, slices, None and an ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    axis = 0
    for n, item in enumerate(items):
        if item is ...:
            axis = x.rank - sum(later is not None for later in items[n + 1 :])
        elif item is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif isinstance(item, slice):
            step = 1 if item.step is None else item.step
            x, axis = slice_axis(x, axis, item.start, item.stop, step), axis + 1
        else:
            x = select_index(x, axis, item)
    return x


def flip(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, None, None, -1)


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    n = x.shape[normalize_axis(axis, x.rank)]
    fits = symbolic.product([equal(sum(sizes), n), *(at_least(size, 0) for size in sizes)])
    require(fits, "cannot split a size of ", n, " into ", *shape_text(sizes))
    starts = accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def concat(values: Sequence[Value], axis: int) -> Value:
    if len({(x.dtype, x.rank) for x in values}) != 1:
        message = f"cannot concatenate {list(values)}: they need one type and one rank"
        raise builder.failure(ModelError, message).exception()
    axis = normalize_axis(axis, values[0].rank)
    shape = [common_size(sizes) for sizes in zip(*(x.shape for x in values), strict=True)]
    parts = [
        conform(x, [*shape[:axis], x.shape[axis], *shape[axis + 1 :]], f"part {n}")
        for n, x in enumerate(values)
    ]
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else emit(Concat(axis), *parts)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(x, axis) for x in values], axis)


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: Any = 0) -> Value:
    """Add `fill`, a number or a scalar tensor, around `x`. A negative amount removes elements."""
    shape = [low + n + high for n, low, high in zip(x.shape, before, after, strict=True)]
    for n, size in zip(x.shape, shape, strict=True):
        require(at_least(size, 0), "cannot remove ", n - size, " elements from ", n)
    added = [_plain([symbolic.maximum(n, 0) for n in side]) for side in (before, after)]
    if any(n != 0 for side in added for n in side):
        scalar = reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype)
        x = emit(Pad(*added), x, scalar)
    starts = (symbolic.maximum(-low, 0) for low in before)
    return view(x, shape, [n + at for n, at in zip(starts, symbolic.axes(shape), strict=True)])


def windows(x: Value, sliding: Sequence[Window], fill: Any = 0) -> Value:
    """Sliding windows over the last axes: `[..., *space]` gives `[..., *places, *taps]`."""
    lead = x.rank - len(sliding)
    places = window_places(x.shape[lead:], sliding)
    shape = [*x.shape[:lead], *places, *(w.size for w in sliding)]
    axes = symbolic.axes(shape)
    x = pad(
        x, [0] * lead + [w.before for w in sliding], [0] * lead + [w.after for w in sliding], fill
    )
    steps = zip(sliding, axes[lead:], axes[x.rank :], strict=False)
    return view(x, shape, [*axes[:lead], *(w.source(at, tap) + w.before for w, at, tap in steps)])


def window_places(space: Sequence[Dim], sliding: Sequence[Window]) -> list[Dim]:
    """How many places each window takes. A window must fit in its padded axis."""
    for n, w in zip(space, sliding, strict=True):
        if min(w.size, w.stride, w.dilation) < 1:
            message = "a window's size, stride and dilation must be positive"
            raise builder.failure(ModelError, message).exception()
        padded = n + w.before + w.after
        require(
            at_least(padded, w.span), f"a window of {w.span} does not fit in a size of ", padded
        )
    return [w.count(n) for n, w in zip(space, sliding, strict=True)]
