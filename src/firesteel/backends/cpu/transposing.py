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

# A task's square, whose reads and writes both stay in the first-level cache.
_SIDE = 64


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
    extents = [
        *map(extent, others),
        *(symbolic.ceil_div(extent(x), _SIDE) for x in (reading, writing)),
    ]
    task = symbolic.index("task", symbolic.product(extents))
    *places, down, across = symbolic.unflatten(task, extents)
    tile = lang.local(arithmetic.in_register(spec.value.dtype), lanes * lanes)

    for number in parallel(symbolic.product(extents)):
        here = scope.at({task: number})
        top, left = (lang.number(here.size(at * _SIDE)) for at in (down, across))
        bottom, right = (
            lang.minimum(top + _SIDE, extent(reading)),
            lang.minimum(left + _SIDE, extent(writing)),
        )
        here = here.at(dict(zip(others, map(here.size, places), strict=True)))

        def strip(inner: Scope, first: Any) -> None:
            rest = left
            if inner.lanes == lanes and inner.mask is None:
                rest = left + (right - left) // lanes * lanes
                for column in range(left, rest, lanes):
                    for n in range(lanes):
                        tile.store(
                            n * lanes,
                            lang.splat(inner.at({writing: column + n}).value(spec.value), lanes),
                        )
                    for n, row in enumerate(
                        transposed([tile.load(n * lanes, lanes) for n in unroll(lanes)])
                    ):
                        here.at({reading: first + n}).along(writing, column, lanes).store(
                            spec.place, row
                        )
            for column in range(rest, right):
                single = inner.at({writing: column})
                single.store(spec.place, single.value(spec.value))

        sweep(here, reading, top, bottom, [lanes], strip)
