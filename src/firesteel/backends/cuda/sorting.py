"""A merge sort of up to three passes, each of which merges many runs at once.

An element's place is the number of those that come before it, which a binary search finds in each
run. In the first pass every element is a run.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firesteel import ops, symbolic
from firesteel.backends.cuda.elements import Scope, element, epilogue
from firesteel.backends.cuda.loop_kernel import power_of_two
from firesteel.backends.cuda.source import Code, Source
from firesteel.graph import Value, emit
from firesteel.graph.core import Sizes
from firesteel.graph.serial import Sort
from firesteel.schedule.plan import Kernel, Strided, extent
from firesteel.symbolic import Dim

# The runs that the passes after the first find. Each is a multiple of a block's lanes.
RUNS = (512, 32768)
_LANES = 32
# A pass takes three launches, so it must leave more runs than this to merge.
_FEW_RUNS = 4


@dataclass(frozen=True)
class Merge(Sort):
    """`Sort` within each `group` of elements, or else the whole row, whose runs are sorted."""

    run: int
    group: int | None

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (x,) = inputs
        if self.group is None:
            return super().evaluate(sizes, x)
        sort, starts = Sort(self.group, self.descending), range(0, x.shape[-1] or 1, self.group)
        parts = [n + sort.evaluate(sizes, x[..., n : n + self.group])[0] for n in starts]
        return [np.concatenate(parts, -1)]


def lower(sort: Sort, x: Value) -> Value:
    length = x.shape[-1]
    runs = [1, *(run for run in RUNS if symbolic.bounds(length)[1] > _FEW_RUNS * run)]
    order = None
    for run, group in itertools.pairwise([*runs, None]):
        assert run is not None
        moves = emit(Merge(length if group else sort.count, sort.descending, run, group), x)
        at = *ops.positions(moves.shape)[:-1], moves
        order = moves if order is None else ops.gather_unchecked(order, *at)
        x = ops.gather_unchecked(x, *at)
    assert order is not None
    return order


def generate(spec: Kernel, source: Source) -> None:
    """A block has some elements of one group down its rows, and some runs along its columns."""
    (x,), merge = spec.operands, spec.primitive
    assert isinstance(merge, Merge) and isinstance(x, Strided)
    scope, length, run = Scope(source), x.shape[-1], merge.run
    lanes = max(power_of_two(length, _LANES), 2)
    *row, block = scope.task([*map(extent, spec.rows[:-1]), symbolic.ceil_div(length, lanes)])
    source.wait()
    start: Dim = block // (merge.group // lanes) * merge.group if merge.group else 0
    size = symbolic.minimum(length - start, merge.group) if merge.group else length
    runs = symbolic.ceil_div(merge.group or length, run)
    others = max(power_of_two(runs, 256 if run == 1 else 16), 2)
    source.limits[length + others * run] = None

    def key(where: Code) -> tuple[Code, Code]:
        """The keys at some positions, and whether each is there."""
        is_there = source.let(f"{where} < {scope.index(length)}", where)
        inner = scope.where(is_there)
        inner.bind(at := symbolic.index("at", length), where)
        return source.let(f"device.sort_key({inner.value(element(x, (*row, at)))})"), is_there

    own = source.let(
        f"{scope.index(block * lanes)} + tl.arange(0, {lanes})[:, None]", Code("", True)
    )
    mine, is_mine = key(own)
    source.write(f"before = tl.zeros([{lanes}, {others}], tl.int32)")
    first, end = scope.index(start), scope.index(start + size)
    with source.block(f"for step in range({first}, {end}, {others * run})"):
        starts = other = source.let(f"step + tl.arange(0, {others})[None, :] * {run}", own)
        for stride in [*(run >> n for n in range(1, run.bit_length())), 1]:
            theirs, is_there = key(probe := source.let(f"{other} + {stride - 1}", other))
            wins = f"({theirs} {'>' if merge.descending else '<'} {mine})"
            ties = f"({theirs} == {mine}) & ({probe} < {own})"
            other = source.let(
                f"{other} + tl.where(({wins} | {ties}) & {is_there}, {stride}, 0)", own
            )
        source.write(f"before += ({other} - {starts}).to(tl.int32)")
    rank = source.let(f"{first} + tl.sum(before, 1, keep_dims=True)", own)
    scope = scope.where(source.let(f"{is_mine} & ({rank} < {scope.index(merge.count)})", rank))
    scope.bind(place := symbolic.index("place", merge.count), rank)
    scope.finish(*epilogue(spec, (*row, place)), source.let(f"{own}.to(tl.int64)", rank))
