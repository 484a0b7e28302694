"""Matrix products and convolutions."""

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
    Output positions that are equal modulo the stride use the same taps, so this is one ordinary
    convolution with a set of filters for each such phase, and multiplies no inserted zeros.
    """
    _check_ranks(x, w, sliding, groups)
    views.window_places([window.span - window.before - window.after for window in sliding], sliding)
    w = views.conform(w, (*w.shape[:2], *(window.size for window in sliding)), "the weight")
    channels, filters = w.shape[0] // groups, w.shape[1]
    if not isinstance(filters, int):
        message = "the number of filters is not known until run time"
        raise builder.failure(UnsupportedError, message).exception()
    strides = [window.stride for window in sliding]
    taps = [-(-window.span // window.stride) for window in sliding]
    for axis, (window, count) in enumerate(zip(sliding, taps, strict=True), 2):
        w = _dilate(w, axis, window.dilation, count * window.stride)
    w = views.reshape(w, (groups, channels, *w.shape[1:]))
    shape = (groups, *strides, filters, channels, *taps)
    group, *rest = symbolic.axes(shape)
    phases, (out, channel, *tap) = rest[: len(taps)], rest[len(taps) :]
    flipped = [(n - 1 - t) * s + p for n, t, s, p in zip(taps, tap, strides, phases, strict=True)]
    w = views.view(w, shape, (group, channel, out, *flipped))
    w = views.reshape(w, (groups * symbolic.product(strides) * filters, channels, *taps))

    sizes: list[Dim] = []
    plain: list[Window] = []
    for n, window, count in zip(x.shape[2:], sliding, taps, strict=True):
        size = (n - 1) * window.stride + window.span - window.before - window.after
        require(symbolic.at_least(size, 1), "the padding leaves a result of size ", size)
        first, last = window.before // window.stride, (window.before + size - 1) // window.stride
        plain.append(Window(count, before=count - 1 - first, after=last - (n - 1)))
        sizes.append(size)
    y = conv(x, w, plain, groups)
    shape = (x.shape[0], groups * filters, *sizes)
    sample, feature, *places = symbolic.axes(shape)
    shifted = [
        at + window.before % window.stride for at, window in zip(places, sliding, strict=True)
    ]
    phases = [at % stride for at, stride in zip(shifted, strides, strict=True)]
    position = (feature // filters, *phases, feature % filters)
    channel = symbolic.flatten(position, (groups, *strides, filters))
    coarse = [at // stride for at, stride in zip(shifted, strides, strict=True)]
    return views.view(y, shape, (sample, channel, *coarse))


def _dilate(w: Value, axis: int, dilation: int, length: int) -> Value:
    """Put zeros between the taps along one axis, and after them up to `length`."""
    taps = views.move_axis(w, axis, -1)
    gaps = views.pad(taps[..., None], [0] * (w.rank + 1), [0] * w.rank + [dilation - 1])
    spread = views.reshape(gaps, (*taps.shape[:-1], taps.shape[-1] * dilation))
    rest = [0] * (w.rank - 1) + [length - spread.shape[-1]]
    return views.move_axis(views.pad(spread, [0] * w.rank, rest), -1, axis)
