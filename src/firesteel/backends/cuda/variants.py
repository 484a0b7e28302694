"""One engine serves all sizes, so a kernel has a few variants, and its launch picks one.

Tiles are ranked at a ladder of sizes, by their estimates or by timing. Each winner then serves the
amounts of work that are nearest to where it won.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel import symbolic
from firesteel.backends.cuda import attention, custom, loop_kernel, product, serial, sorting, tiles
from firesteel.backends.cuda.source import Source
from firesteel.backends.cuda.targets import Settings
from firesteel.backends.cuda.tiles import Sizes, Tile
from firesteel.backends.custom import TritonBody
from firesteel.graph.serial import Scan, Suppress
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

_UNTILED: dict[type, Callable[[Kernel, Source], None]] = {
    type(None): loop_kernel.generate,
    Scan: serial.generate_scan,
    sorting.Merge: sorting.generate,
    Suppress: serial.generate_suppress,
    TritonBody: custom.generate,
}
# Every free size takes each of these values in turn.
_LADDER = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024)
_MOST_VARIANTS = 5
# Another variant must save this share of the time, on average over the ladder.
_LEAST_GAIN = 0.01

Point = Mapping[Any, int]
"""The value of each free size."""


@dataclass(frozen=True)
class Family:
    """The tiles that a kernel could have."""

    tiles: Sequence[Tile]
    sizes: tuple[Dim, Dim, Dim, Dim]
    estimate: Callable[[Tile, Sizes], float]

    @property
    def work(self) -> Dim:
        return symbolic.product(self.sizes)

    def at(self, point: Point) -> Sizes:
        return Sizes(*(int(symbolic.evaluate(n, dict(point))) for n in self.sizes))

    def ladder(self) -> list[Sizes]:
        free = symbolic.symbols(*self.sizes)
        points = ({s: min(max(n, s.bounds[0]), s.bounds[1]) for s in free} for n in _LADDER)
        found = dict.fromkeys(map(self.at, points))
        return [sizes for sizes in found if min(vars(sizes).values()) > 0] or [Sizes(1, 64, 64, 64)]


def has_kernel(spec: Kernel) -> bool:
    tiled = product.TiledMatMul, product.TiledConv, attention.FlashAttention
    return type(spec.primitive) in (*_UNTILED, *tiled)


def family(spec: Kernel, settings: Settings) -> Family | None:
    if type(spec.primitive) in _UNTILED:
        return None
    q, *rest = (x for x in spec.operands if isinstance(x, Strided))
    target = settings.target
    if isinstance(spec.primitive, attention.FlashAttention):
        sizes = symbolic.product(q.shape[:-2]), q.shape[-2], rest[0].shape[-1], q.shape[-1]
        return Family(
            tiles.for_attention(q.dtype),
            sizes,
            lambda tile, at: tiles.attention_cycles(tile, at, target),
        )
    p, has_cores = product.problem(spec), tiles.uses_tensor_cores(q.dtype, settings)
    can_map = not (settings.unaligned or settings.large_tensors) and any(map(p.matrix, (0, 1)))
    columns, depth = (symbolic.bounds(n)[1] for n in (p.columns, p.depth))
    found = tiles.fitting(tiles.for_product(q.dtype, settings), q.dtype, columns, depth, can_map)
    return Family(
        [tiles.with_room(tile, q.dtype, spec.place.dtype, target) for tile in found],
        (p.batches, p.rows, p.columns, p.depth),
        lambda tile, at: tiles.product_cycles(tile, at, q.dtype, has_cores, target),
    )


def generate(spec: Kernel, settings: Settings, tile: Tile | None) -> Source:
    source = Source(spec.name, settings)
    if tile is None:
        _UNTILED[type(spec.primitive)](spec, source)
    elif isinstance(spec.primitive, attention.FlashAttention):
        attention.generate(spec, source, tile)
    else:
        product.generate(spec, source, tile)
    return source


def choose(family: Family, timed: Mapping[Sizes, Tile]) -> list[tuple[int, Tile]]:
    """Stretches of work, in rising order: the most that each takes, and its tile. The last takes
    all the rest."""
    ladder = family.ladder()
    costs = {tile: [family.estimate(tile, sizes) for sizes in ladder] for tile in family.tiles}
    best = [min(column) for column in zip(*costs.values(), strict=True)]

    def loss(kept: Sequence[Tile]) -> float:
        each = zip(*(costs[tile] for tile in kept), strict=True)
        return sum(math.log(min(c) / least) for c, least in zip(each, best, strict=True)) / len(
            best
        )

    kept = list(dict.fromkeys(timed.values())) or [min(costs, key=lambda tile: loss([tile]))]
    while len(kept) < _MOST_VARIANTS:
        another = min(costs, key=lambda tile: loss([*kept, tile]))
        if loss(kept) - loss([*kept, another]) < _LEAST_GAIN:
            break
        kept.append(another)
    winners = {_work(sizes): min(kept, key=lambda t: costs[t][n]) for n, sizes in enumerate(ladder)}
    winners |= {_work(sizes): tile for sizes, tile in timed.items()}
    works = sorted(winners)
    stretches = [
        (math.isqrt(work * following), winners[work])
        for work, following in itertools.pairwise(works)
        if winners[work] != winners[following]
    ]
    return [*stretches, (works[-1], winners[works[-1]])]


def _work(sizes: Sizes) -> int:
    return math.prod(vars(sizes).values())
