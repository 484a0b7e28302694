"""Padding with a tensor's own elements, and tiling. Each is one view."""

from collections.abc import Callable, Sequence

from firesteel import symbolic
from firesteel.graph import Value
from firesteel.ops import views
from firesteel.ops.sizes import require
from firesteel.symbolic import Dim, maximum


def _reflect(at: Dim, n: Dim, reach: Dim) -> Dim:
    if symbolic.never_negative(n - 1 - reach):
        return symbolic.minimum(maximum(at, -at), 2 * (n - 1) - at)
    period = maximum(2 * (n - 1), 1)
    return symbolic.minimum(at % period, period - at % period)


MODES: dict[str, Callable[[Dim, Dim, Dim], Dim]] = {
    "edge": lambda at, n, reach: symbolic.clamp(at, 0, n - 1),
    "reflect": _reflect,
    "wrap": lambda at, n, reach: at % n,
}
"""From a position up to `reach` outside an axis of size `n`, to the position that it copies."""


def extend(x: Value, before: Sequence[Dim], after: Sequence[Dim], mode: str) -> Value:
    """Pad in one of the `MODES`. A negative amount removes elements first."""
    x = views.pad(x, *([symbolic.minimum(n, 0) for n in side] for side in (before, after)))
    amounts = [(maximum(a, 0), maximum(b, 0)) for a, b in zip(before, after, strict=True)]
    shape = [low + n + high for n, (low, high) in zip(x.shape, amounts, strict=True)]
    index = list(symbolic.axes(shape))
    for axis, (n, (low, high)) in enumerate(zip(x.shape, amounts, strict=True)):
        if low + high != 0:
            possible = maximum(symbolic.at_least(n, 1), symbolic.equal(low + high, 0))
            require(possible, f"axis {axis} is empty, so it cannot be padded in {mode} mode")
            index[axis] = MODES[mode](index[axis] - low, n, maximum(low, high))
    return views.view(x, shape, index)


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    for count in repeats:
        require(symbolic.at_least(count, 0), "cannot repeat an axis ", count, " times")
    shape = [n * count for n, count in zip(x.shape, repeats, strict=True)]
    index = [at % n if n != 0 else 0 for at, n in zip(symbolic.axes(shape), x.shape, strict=True)]
    return views.view(x, shape, index)
