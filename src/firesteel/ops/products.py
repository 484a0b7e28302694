"""Matrix products and convolutions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from firesteel import symbolic
from firesteel.errors import ShapeError, UnsupportedError
from firesteel.graph import Value, builder, emit
from firesteel.graph.products import Conv, MatMul, Window
from firesteel.ops import views
from firesteel.ops.elementwise import tensors
from firesteel.ops.sizes import require
from firesteel.symbolic import Dim


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `a @ b`. Sums of 16-bit floats are kept in float32."""
    a, b = tensors(a, b)
    if min(a.rank, b.rank) == 0:
        raise builder.failure(ShapeError, "a matrix product does not take scalars").exception()
    if a.rank == 1:
        return views.squeeze(matmul(views.unsqueeze(a, 0), b), -2 if b.rank > 1 else -1)
    if b.rank == 1:
        return views.squeeze(matmul(a, views.unsqueeze(b, 1)), -1)
    shapes = (*views.shape_text(a.shape), " by ", *views.shape_text(b.shape))
    require(symbolic.equal(a.shape[-1], b.shape[-2]), "cannot multiply ", *shapes)
    depth = views.common_size([a.shape[-1], b.shape[-2]])
    batch = views.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = views.broadcast_to(a, (*batch, a.shape[-2], depth))
    if all(n == 1 for n in b.shape[:-2]):
        b, batch = views.squeeze(b, range(b.rank - 2)), ()
    return emit(MatMul(), a, views.broadcast_to(b, (*batch, depth, b.shape[-1])))


def conv(x: Value, w: Value, sliding: Sequence[Window], groups: int = 1) -> Value:
    """Convolve `[N, C, *space]` with `[O, C / groups, *taps]`."""
    x, w = tensors(x, w)
    _check_ranks(x, w, sliding, groups)
    w = views.conform(w, (*w.shape[:2], *(window.size for window in sliding)), "the weight")
    require(symbolic.equal(w.shape[0] % groups, 0), w.shape[0], f" filters are not {groups} groups")
    x = views.conform(x, (x.shape[0], w.shape[1] * groups, *x.shape[2:]), "the input")
    views.window_places(x.shape[2:], sliding)
    # A negative amount of padding crops.
    before = [symbolic.minimum(window.before, 0) for window in sliding]
    after = [symbolic.minimum(window.after, 0) for window in sliding]
    x = views.pad(x, [0, 0, *before], [0, 0, *after])
    sliding = [
        replace(
            window,
            before=symbolic.maximum(window.before, 0),
            after=symbolic.maximum(window.after, 0),
        )
        for window in sliding
    ]
    return emit(Conv(tuple(sliding), groups), x, w)


def _check_ranks(x: Value, w: Value, sliding: Sequence[Window], groups: int) -> None:
    if not (x.rank == w.rank == len(sliding) + 2 and groups > 0):
        message = f"cannot convolve {x} with {w} along {len(sliding)} axes in {groups} groups"
        raise builder.failure(ShapeError, message).exception()


def conv_transpose(x: Value, w: Value, sliding: Sequence[Window], groups: int = 1) -> Value:
    """The transposed convolution of `[N, C, *space]` with `[C, O / groups, *taps]`.

    Each window's padding is removed from the result, and negative padding adds zeros to it.
    Output positions that are equal modulo the stride use the same taps, so each such phase is an
    ordinary convolution. No zeros are inserted: they would cost products, and turn an infinity
    into NaN in outputs that it never reaches.
    """
    _check_ranks(x, w, sliding, groups)
    views.window_places([window.span - window.before - window.after for window in sliding], sliding)
    w = views.conform(w, (*w.shape[:2], *(window.size for window in sliding)), "the weight")
    require(
        symbolic.equal(w.shape[0] % groups, 0), w.shape[0], f" channels are not {groups} groups"
    )
    if not isinstance(filters := w.shape[1], int):
        message = "the number of filters is not known until run time"
        raise builder.failure(UnsupportedError, message).exception()
    w = views.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    sizes: list[Dim] = []
    for n, window in zip(x.shape[2:], sliding, strict=True):
        sizes.append((n - 1) * window.stride + window.span - window.before - window.after)
        require(symbolic.at_least(sizes[-1], 1), "the padding leaves a result of size ", sizes[-1])

    shape = (x.shape[0], groups * filters, *sizes)
    sample, feature, *places = symbolic.axes(shape)
    strides = [window.stride for window in sliding]
    shifted = [at + each.before % each.stride for at, each in zip(places, sliding, strict=True)]
    phases = [at % stride for at, stride in zip(shifted, strides, strict=True)]
    coarse = [at // stride for at, stride in zip(shifted, strides, strict=True)]
    if all(window.dilation == 1 and window.size % window.stride == 0 for window in sliding):
        # Every phase reads the same inputs, so they are the filters of one convolution.
        y = _convolve_phases(x, w, sliding, sizes, [range(stride) for stride in strides])
        position = (feature // filters, *phases, feature % filters)
        channel = symbolic.flatten(position, (groups, *strides, filters))
    else:
        singles = itertools.product(*([range(p, p + 1) for p in range(n)] for n in strides))
        y = views.concat([_convolve_phases(x, w, sliding, sizes, each) for each in singles], 1)
        channel = symbolic.flatten((*phases, feature), (*strides, groups * filters))
    return views.view(y, shape, (sample, channel, *coarse))


def _convolve_phases(
    x: Value, w: Value, sliding: Sequence[Window], sizes: Sequence[Dim], phases: Sequence[range]
) -> Value:
    """The outputs of phases whose taps are neighbours, as `[N, groups * phases * filters, ...]`.
    The weight is `[groups, channels, filters, *taps]`."""
    groups, channels, filters = w.shape[:3]
    counts = [len(each) for each in phases]
    taps = [
        [t for t in range(window.size) if t * window.dilation % window.stride == each.start]
        for window, each in zip(sliding, phases, strict=True)
    ]
    firsts = [window.before // window.stride for window in sliding]
    lasts = [(each.before + n - 1) // each.stride for each, n in zip(sliding, sizes, strict=True)]
    places = [last - first + 1 for first, last in zip(firsts, lasts, strict=True)]
    total = symbolic.product([groups, *counts, filters])
    if not all(taps):
        return views.full((x.shape[0], total, *places), 0, x.dtype)

    shape = (groups, *counts, filters, channels, *map(len, taps))
    group, *rest = symbolic.axes(shape)
    phase, (out, channel, *tap) = rest[: len(taps)], rest[len(taps) :]
    index, plain, skipped = [group, channel, out], [], []
    for axis, (window, own) in enumerate(zip(sliding, taps, strict=True)):
        common = math.gcd(window.stride, window.dilation)
        index.append(own[-1] - tap[axis] * (window.stride // common) + phase[axis])
        before = own[-1] * window.dilation // window.stride - firsts[axis]
        after = lasts[axis] - own[0] * window.dilation // window.stride - (x.shape[2 + axis] - 1)
        added = (symbolic.maximum(amount, 0) for amount in (before, after))
        plain.append(Window(len(own), 1, window.dilation // common, *added))
        skipped.append(symbolic.maximum(-before, 0))
    w = views.reshape(views.view(w, shape, index), (total, channels, *map(len, taps)))
    y = conv(x, w, plain, symbolic.hint(groups))
    for axis, (start, count) in enumerate(zip(skipped, places, strict=True), 2):
        y = views.narrow(y, axis, start, count)
    return y
