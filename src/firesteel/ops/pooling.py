"""Pools over `[N, C, *space]`. Each is a reduction of sliding windows."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from firesteel import dtypes, symbolic
from firesteel.graph import Value
from firesteel.graph.products import Window
from firesteel.ops import views
from firesteel.ops.elementwise import cast, equal, is_nan, where, widen
from firesteel.ops.reductions import reduce
from firesteel.ops.sizes import iota
from firesteel.symbolic import Dim


def overhanging(window: Window) -> Window:
    """The window whose number of places is rounded up, short of starting in the padding."""
    return replace(
        window, after=symbolic.minimum(window.after + window.stride - 1, window.span - 1)
    )


def pool(function: str, x: Value, sliding: Sequence[Window], fill: float = 0) -> Value:
    """Reduce each window. `fill` is the padding, and must leave the reduction unchanged."""
    lead = x.rank - len(sliding)
    if not _gains_by_separating(x.shape[lead:], sliding):
        windows = views.windows(x, sliding, fill)
        return reduce(function, windows, range(x.rank, windows.rank))
    for axis, window in enumerate(sliding, lead):
        x = pool(function, views.move_axis(x, axis, -1), [window], fill)
        x = views.move_axis(x, -1, axis)
    return x


def _gains_by_separating(space: Sequence[Dim], sliding: Sequence[Window]) -> bool:
    """Whether a pass along each axis in turn halves the reads, which pays for the extra stores."""
    extents = [symbolic.hint(n) for n in space]
    places = [symbolic.hint(n) for n in views.window_places(space, sliding)]
    taps = [symbolic.hint(window.size) for window in sliding]
    apart = sum(prod(places[: n + 1] + extents[n + 1 :]) * size for n, size in enumerate(taps))
    return 0 < 2 * apart <= prod(places) * prod(taps)


def max_pool(x: Value, sliding: Sequence[Window]) -> Value:
    return pool("max", x, sliding, dtypes.extremes(x.dtype)[0])


def max_pool_offsets(x: Value, sliding: Sequence[Window]) -> Value:
    """The row-major offset in `x` of the first greatest element of each window."""
    nowhere = dtypes.extremes(dtypes.INT64)[1]
    offsets = iota(x.shape, symbolic.flatten(symbolic.axes(x.shape), x.shape))
    windows = views.windows(x, sliding)
    taps = range(x.rank, windows.rank)
    is_best = equal(windows, views.unsqueeze(max_pool(x, sliding), taps)) | is_nan(windows)
    return reduce("min", where(is_best, views.windows(offsets, sliding, nowhere), nowhere), taps)


def average_pool(
    x: Value, sliding: Sequence[Window], counted: Sequence[Window] | None = None
) -> Value:
    """The mean of each window. Padding does not count, except for that of `counted`."""
    totals = pool("add", widen(x), sliding)
    space = totals.shape[2:]
    places = symbolic.axes(space)
    count: Value | int = 1
    for axis, (window, n, at) in enumerate(zip(sliding, x.shape[2:], places, strict=True)):
        before, after = (counted[axis].before, counted[axis].after) if counted else (0, 0)
        if (before, after) == (window.before, window.after):
            count = count * window.size
        else:
            taps = _taps_between(window, at, -before, n + after)
            count = count * iota(space, taps, totals.dtype)
    return cast(totals / count, x.dtype)


def _taps_between(window: Window, place: Dim, start: Dim, stop: Dim) -> Dim:
    origin = window.source(place, 0)
    first = symbolic.maximum(symbolic.ceil_div(start - origin, window.dilation), 0)
    end = symbolic.minimum(symbolic.ceil_div(stop - origin, window.dilation), window.size)
    return symbolic.maximum(end - first, 0)
