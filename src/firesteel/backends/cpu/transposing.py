"""The loop kernel for a result whose contiguous axis is not that of what it reads.

It computes square tiles with vectors along the one axis, and turns each in registers to store it
along the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic
from firesteel.backends.cpu.elements import Scope, sweep
from firesteel.lang import Number, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, extent
from firesteel.symbolic import Dim

# A task writes this many rows of this length. Longer runs of memory are fetched better.
_DOWN, _ACROSS = 64, 256
# How far along a row it asks for the lines that it will write.
_AHEAD = 64


def transposed(rows: Sequence[Number]) -> list[Number]:
    """Swap the off-diagonal blocks of a square of vectors, at every scale."""
    rows, lanes = list(rows), len(rows)
    for bit in (1 << n for n in reversed(range(lanes.bit_length() - 1))):
        low = [lanes + n - bit if n & bit else n for n in range(lanes)]
        for first in (n for n in range(lanes) if not n & bit):
            pair = rows[first], rows[first + bit]
            rows[first] = lang.shuffle(*pair, low)
            rows[first + bit] = lang.shuffle(*pair, [n + bit for n in low])
    return rows


@kernel
def tasks(spec: Kernel, scope: Scope, reading: Dim, lanes: int) -> None:
    writing, others = spec.rows[-1], [loop for loop in spec.rows[:-1] if loop is not reading]
    counts = symbolic.ceil_div(extent(reading), _DOWN), symbolic.ceil_div(extent(writing), _ACROSS)
    # Threads divide the longer side, as the kernels before and after divide pixels, not channels.
    order = -1 if symbolic.hint(extent(writing)) > symbolic.hint(extent(reading)) else 1
    extents = [*map(extent, others), *counts[::order]]
    task = symbolic.index("task", symbolic.product(extents))
    places = symbolic.unflatten(task, extents)
    down, across = places[-2:][::order]
    tile = lang.local(arithmetic.in_register(spec.value.dtype), lanes * lanes)

    for number in parallel(symbolic.product(extents)):
        here = scope.at({task: number})
        top, left = (lang.number(here.size(at)) for at in (down * _DOWN, across * _ACROSS))
        bottom, right = (
            lang.minimum(top + _DOWN, extent(reading)),
            lang.minimum(left + _ACROSS, extent(writing)),
        )
        here = here.at(dict(zip(others, map(here.size, places[:-2]), strict=True)))

        def strip(inner: Scope, first: Any) -> None:
            rest = left + (right - left) // lanes * lanes
            for column in range(left, rest, lanes):
                for n in range(lanes):
                    value = inner.at({writing: column + n}).value(spec.value)
                    tile.store(n * lanes, lang.splat(value, lanes))
                square = [tile.load(n * lanes, lanes) for n in unroll(lanes)]
                for n, vector in enumerate(transposed(square)):
                    if inner.mask is None or first + n < bottom:
                        row = here.at({reading: first + n})
                        row.along(writing, column + _AHEAD, lanes).prefetch(spec.place, True)
                        row.along(writing, column, lanes).store(spec.place, vector)
            for column in range(rest, right):
                single = inner.at({writing: column})
                single.store(spec.place, single.value(spec.value))

        sweep(here, reading, top, bottom, [lanes], strip, pads_tail=True)
