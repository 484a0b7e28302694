"""The kernel of matrix products and direct convolutions. It reads its rows in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic, microkernel
from firesteel.backends.cpu.dots import FMA
from firesteel.backends.cpu.elements import Scope, buffer
from firesteel.backends.cpu.microkernel import Prefetcher, Shape
from firesteel.backends.cpu.product import RESIDENT_BYTES, PackedConv, PackedMatMul
from firesteel.backends.cpu.product_problem import Problem, RowTable, problem
from firesteel.backends.cpu.targets import Target
from firesteel.backends.program import THREADS
from firesteel.dtypes import FLOAT32
from firesteel.lang import Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel
from firesteel.symbolic import Dim

# Where the weights do not stay in the cache, this many rows share one trip of them from memory.
_STREAMING_ROWS = 144
# Some cores widen 16-bit weights on their multipliers. For this many rows, a panel is widened once.
_ROWS_TO_WIDEN = 60
_TASK_CYCLES = 20_000
# With fewer tiles to a panel, memory cannot bring the next one in time.
_LEAST_TILES = 4
# With fewer, one that is left over keeps the other threads waiting for long.
_TASKS_PER_THREAD = 4


def generate(spec: Kernel, target: Target) -> Dim:
    assert isinstance(spec.primitive, PackedMatMul | PackedConv)
    p = problem(spec, spec.primitive)
    panel_size = max(symbolic.hint(p.depth) * p.taps, 1) * p.tile.width
    per_cycle = int(2 * p.tile.lanes * p.tile.dot.speed)
    panels = max(symbolic.hint(symbolic.ceil_div(p.columns, p.tile.width)), 1)
    tile_cycles = panel_size * p.tile.rows // per_cycle + 50
    is_resident = panel_size * p.right.dtype.itemsize * panels <= RESIDENT_BYTES
    if is_resident:
        tiles = min(max(_TASK_CYCLES // (tile_cycles * panels), 2), 16)
    else:
        tiles = _STREAMING_ROWS // p.tile.rows
    task_panels = max(_TASK_CYCLES // (tile_cycles * tiles), 1)
    if _is_often_one_row(p):
        task_panels += -task_panels % p.tile.panels_for_one_row
    slices = max(tile_cycles * tiles // (2 * _TASK_CYCLES), 1)
    _tasks(p, Scope(target), _Blocking(tiles, task_panels, slices, is_resident))
    return p.batches * (p.rows + 4) * p.columns * (p.depth * p.taps + 8) // per_cycle


def _is_often_one_row(p: Problem) -> bool:
    """As with a free batch."""
    return symbolic.hint(p.rows) == 1


def _may_widen(p: Problem) -> bool:
    dot = p.tile.dot
    return dot.left == FLOAT32 != dot.right and symbolic.hint(p.rows) >= _ROWS_TO_WIDEN


@dataclass(frozen=True)
class _Blocking:
    """Rows fall in blocks of nearly equal size, and each block meets every panel in turn. A task
    is one block by a few panels or, where tasks are long or few, one slice of that block."""

    tiles: int
    panels: int
    slices: int
    is_resident: bool


@kernel
def _tasks(p: Problem, scope: Scope, blocking: _Blocking) -> None:
    tile = p.tile
    batch, row, panel, _ = p.loops
    tiles, panels = symbolic.ceil_div(p.rows, tile.rows), symbolic.ceil_div(p.columns, tile.width)
    blocks = symbolic.ceil_div(tiles, blocking.tiles)
    stretches = symbolic.ceil_div(panels, blocking.panels)
    height, unsliced = tiles // symbolic.maximum(blocks, 1), p.batches * blocks * stretches
    for_all = symbolic.ceil_div(_TASKS_PER_THREAD * THREADS, symbolic.maximum(unsliced, 1))
    slices = symbolic.maximum(symbolic.minimum(height // _LEAST_TILES, blocking.slices), for_all)
    slices = symbolic.maximum(symbolic.minimum(slices, height), 1)
    extents = (p.batches, blocks, stretches, slices)
    task = symbolic.index("task", symbolic.product(extents))
    which_batch, block, stretch, piece = symbolic.unflatten(task, extents)
    table = RowTable(p, row, (blocking.tiles + 1) * tile.rows)
    sums = lang.local(tile.dot.sums, tile.rows * tile.width)
    panel_size = p.depth * p.taps * tile.width
    widened = lang.scratch(FLOAT32, panel_size if _may_widen(p) else 0)

    for number in parallel(symbolic.product(extents)):
        here = scope.at({task: number})
        here = here.at({batch: here.size(which_batch)})
        low, high = (lang.number(here.size((block + n) * tiles // blocks)) for n in (0, 1))
        first = low * tile.rows
        table.fill(here, first, high * tile.rows, here.size(which_batch * blocks + block))
        begin, end = (
            (low + (high - low) * here.size(piece + n) // slices) * tile.rows for n in (0, 1)
        )
        start = lang.number(here.size(stretch * blocking.panels))
        last = lang.minimum(start + blocking.panels, panels)
        if _is_often_one_row(p):
            while (lang.number(p.rows) == 1) & (start + tile.panels_for_one_row <= last):
                _one_row(p, here.at({row: 0}), table, panel, start)
                start += tile.panels_for_one_row
        words = (end - begin) // tile.rows * (p.depth * p.taps // tile.dot.group)
        ahead = None if blocking.is_resident else Prefetcher(tile, p.right, panel_size, words)
        widens = _may_widen(p) and end - begin >= _ROWS_TO_WIDEN
        for which_panel in range(start, last):
            offset = here.at({panel: which_panel}).size(p.panel_offset)
            weights = buffer(p.right.slot, p.right.dtype) + offset
            top, stop, column = begin, lang.minimum(end, p.rows), which_panel * tile.width
            if ahead is not None:
                ahead.start(weights + p.right.strides[-3])
            if widens:
                _widen(scope.target, tile, weights, widened, panel_size)
            while top < stop:
                count = tile.next_height(stop - top)
                for i in unroll(tile.rows):
                    p.epilogue.prefetch(here.at({row: top + i}), row, column, tile.width)

                def accumulate(registers: Registers) -> None:
                    left = table.rows(registers, top - first, count)
                    operands = registers, table, top - first, left
                    if widens:
                        plain = replace(p, tile=replace(tile, dot=FMA))
                        _over_taps(scope.target, plain, *operands, [widened], ahead)
                    else:
                        _over_taps(scope.target, p, *operands, [weights], ahead)

                microkernel.multiply(
                    tile, tile.heights(p.rows), count, accumulate, sums, tile.width
                )
                together = p.epilogue.rows_at_once(tile.width)
                for i in range(0, count, together):
                    some = [lang.minimum(i + n, count - 1) if n else i for n in unroll(together)]
                    rows = [(here.at({row: top + n}), (sums + n * tile.width).load) for n in some]
                    p.epilogue.finish(rows, column, tile.width)
                top += count


@kernel
def _widen(target: Target, tile: Shape, panel: Pointer, result: Pointer, size: Dim) -> None:
    for n in range(0, size, tile.width):
        half = arithmetic.from_memory(panel.load(n, tile.width), tile.dot.right, target)
        result.store(n, lang.cast(half, FLOAT32))


@kernel
def _one_row(p: Problem, scope: Scope, table: RowTable, panel: Dim, first: Any) -> None:
    """The only row by several panels, with each sum in the same order as in any other tile."""
    count, width = p.tile.panels_for_one_row, p.tile.width
    wide = replace(p.tile, rows=1, vectors=count * p.tile.vectors)
    sums = lang.local(wide.dot.sums, wide.width)
    start = buffer(p.right.slot, p.right.dtype) + scope.at({panel: first}).size(p.panel_offset)
    weights = [start + n * p.right.strides[-3] for n in unroll(count)]

    def accumulate(registers: Registers) -> None:
        _over_taps(scope.target, p, registers, table, 0, [table.address(0)], weights, None)

    microkernel.multiply(wide, [1], 1, accumulate, sums, wide.width)
    for n in range(count):
        p.epilogue.finish([(scope, (sums + n * width).load)], (first + n) * width, width)


@kernel
def _over_taps(
    target: Target,
    p: Problem,
    sums: Registers,
    table: RowTable,
    top: Any,
    left: Sequence[Pointer],
    weights: Sequence[Pointer],
    ahead: Prefetcher | None,
) -> None:
    stride = p.right.strides[-2]
    for number in range(p.taps):
        rows = table.under(number, top, left)
        has_products: Any = True
        if p.is_padded and p.skips_padding:
            has_products = sum(table.is_inside(number, top + i) for i in unroll(len(rows))) > 0
        panels = [first + number * (p.depth // p.tile.dot.group * stride) for first in weights]
        if has_products:
            microkernel.add_products(target, p.tile, sums, rows, panels, stride, p.depth, ahead)
