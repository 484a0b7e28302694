"""The kernel of a `PairedProduct`. A task is one block of rows by a few panels.

Whether an output is paired depends on its own row and panel alone. So its bits are the same with
any other rows beside it, and on any number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firesteel import lang, symbolic
from firesteel.backends.cpu import microkernel, paired_rows
from firesteel.backends.cpu.elements import Scope, buffer
from firesteel.backends.cpu.epilogue import Read
from firesteel.backends.cpu.microkernel import Prefetcher
from firesteel.backends.cpu.pairing import STEPS, PairedProduct
from firesteel.backends.cpu.product import RESIDENT_BYTES
from firesteel.backends.cpu.product_problem import problem
from firesteel.backends.cpu.targets import Target
from firesteel.backends.program import THREADS
from firesteel.dtypes import FLOAT32
from firesteel.lang import Number, Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# Plain products are rare, so they have code for few heights.
_PLAIN_HEIGHTS = (4, 8)
# A block stays in the first-level cache if the weights stay in the second, and else in the second.
_SMALL_BLOCK_BYTES, _LARGE_BLOCK_BYTES = 24 * 1024, 400 * 1024
# A large block's rows share one trip of the weights from memory. Its limit is within these.
_BLOCK_ROWS = 72, 200
# Threads take rows of their own, which they then need not all copy, down to this many.
_LEAST_ROWS = 48
_TASK_CYCLES = 20_000


def generate(spec: Kernel, target: Target) -> Dim:
    generator = _Generator(spec, target)
    generator.tasks()
    p = generator.p
    return (p.rows + 4) * p.columns * (generator.block.depth + 8) // (STEPS * p.tile.lanes)


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        assert isinstance(spec.primitive, PairedProduct)
        self.p = p = problem(spec, spec.primitive.direct)
        self.scope, self.tile = Scope(target), p.tile
        by_step, needed, self.is_paired = (x for x in spec.operands[2:] if isinstance(x, Strided))
        _, self.row, self.panel, _ = p.loops
        self.is_resident = int(p.depth * p.columns) * p.taps * FLOAT32.itemsize <= RESIDENT_BYTES
        row_bytes, (low, high) = paired_rows.pitch(p) * FLOAT32.itemsize, _BLOCK_ROWS
        if self.is_resident:
            self.most = max(_SMALL_BLOCK_BYTES // (row_bytes * p.tile.rows), 1) * p.tile.rows
        else:
            self.most = min(max(_LARGE_BLOCK_BYTES // row_bytes, low), high)
        self.panel_size = int(p.right.shape[-2]) * p.tile.width
        self.block = paired_rows.Block(p, self.most, by_step, needed)
        self.sums = lang.local(FLOAT32, p.tile.rows * p.tile.width)

    def _blocks(self, stretches: Dim) -> Dim:
        """How many blocks of nearly equal size the rows fall in."""
        rows = self.p.rows
        blocks = symbolic.ceil_div(rows, self.most)
        if not self.is_resident:
            even = symbolic.ceil_div(blocks, THREADS) * THREADS
            blocks = symbolic.maximum(blocks, symbolic.minimum(even, rows // _LEAST_ROWS))
        for_all = symbolic.ceil_div(THREADS, stretches)
        tiles = symbolic.ceil_div(rows, self.tile.rows)
        return symbolic.maximum(blocks, symbolic.minimum(for_all, tiles))

    @kernel
    def tasks(self) -> None:
        rows, tile = self.p.rows, self.tile
        panels = -(-int(self.p.columns) // tile.width)
        few = max(_TASK_CYCLES * STEPS // (self.most * self.block.depth * tile.vectors), 1)
        wide = tile.panels_for_one_row
        together = few + -few % wide * symbolic.equal(rows, 1)
        stretches = symbolic.ceil_div(panels, together)
        blocks, unit = self._blocks(stretches), tile.rows if self.is_resident else 1
        task, units = symbolic.index("task", blocks * stretches), symbolic.ceil_div(rows, unit)
        block, stretch = symbolic.unflatten(task, (blocks, stretches))
        for number in parallel(blocks * stretches):
            here = self.scope.at({task: number})
            first, end = (
                lang.number(here.size(symbolic.minimum((block + n) * units // blocks * unit, rows)))
                for n in (0, 1)
            )
            self.block.fill(here, first, end - first, here.size(block))
            start = lang.number(here.size(stretch * together))
            last = lang.minimum(start + together, panels)
            while start < last:
                if self._suits_one_row(here, start, last):
                    self._one_row(here, start)
                    start += wide
                else:
                    self._panel(here, start, end - first)
                    start += 1

    def _weights(self, scope: Scope, panel: Any) -> Pointer:
        offset = scope.at({self.panel: panel}).size(self.p.panel_offset)
        return buffer(self.p.right.slot, FLOAT32) + offset

    def _suits_one_row(self, scope: Scope, first: Number, last: Number) -> Any:
        """Whether there is only one row, and it is paired with enough panels from `first` on."""
        if symbolic.equal(self.p.rows, 1) == 0:
            return False
        count, flags = self.tile.panels_for_one_row, scope.pointer(self.is_paired, (0,))
        paired = sum(flags[lang.minimum(first + n, last - 1)] for n in range(count))
        is_alone = (lang.number(self.p.rows) == 1) & (self.block.paired[0] == 1)
        return is_alone & (first + count <= last) & (paired == count)

    @kernel
    def _one_row(self, scope: Scope, first: Number) -> None:
        """It meets several panels at once, with each sum in the same order as in any other tile."""
        count, tile = self.tile.panels_for_one_row, self.tile
        wide = replace(tile, rows=1, vectors=count * tile.vectors)
        panels = [self._weights(scope, first + n) for n in unroll(count)]

        def accumulate(sums: Registers) -> None:
            self._add_pairs(sums, [self.block.row(0)], panels, None)

        microkernel.multiply(wide, [1], 1, accumulate, self.sums, wide.width)
        for n in range(count):
            row = self._row(scope, 0, self.sums + n * tile.width, first + n, True)
            self.p.epilogue.finish([row], (first + n) * tile.width, tile.width)

    @kernel
    def _panel(self, scope: Scope, panel: Any, rows: Number) -> None:
        p, tile, block = self.p, self.tile, self.block
        paired = lang.select(scope.pointer(self.is_paired, (0,))[panel] > 0, block.paired[0], 0)
        size, column, weights = self.panel_size, panel * tile.width, self._weights(scope, panel)
        words = (rows + (tile.rows - 1)) // tile.rows * block.depth
        ahead = None if self.is_resident else Prefetcher(tile, p.right, size, words, STEPS)
        if ahead is not None:
            ahead.start(weights + size)
        heights = [n for n in tile.heights(self.row) if n <= symbolic.bounds(p.rows)[1] + 1]
        plain_heights = [min(n, tile.rows) for n in _PLAIN_HEIGHTS]
        top = lang.number(0)
        while top < rows:
            plain = lang.minimum(rows - top, plain_heights[-1])
            count = lang.select(top < paired, tile.next_height(paired - top), plain)
            for i in unroll(heights[-1]):
                source = block.sources[lang.minimum(top + i, rows - 1)]
                p.epilogue.prefetch(scope.at({self.row: source}), self.row, column, tile.width)
            place = block.row(top), block.pitch, count

            def in_pairs(sums: Registers) -> None:
                left = microkernel.strided_rows(heights, sums, *place)
                self._add_pairs(sums, left, [weights], ahead)

            def plainly(sums: Registers) -> None:
                left = microkernel.strided_rows(plain_heights, sums, *place)
                right = [weights + tile.width], tile.width
                microkernel.add_products(scope.target, tile, sums, left, *right, block.depth, ahead)

            if top < paired:
                microkernel.multiply(tile, heights, count, in_pairs, self.sums, tile.width)
            else:
                microkernel.multiply(tile, plain_heights, count, plainly, self.sums, tile.width)
            together = p.epilogue.rows_at_once(tile.width)
            for i in range(0, count, together):
                some = [lang.minimum(i + n, count - 1) if n else i for n in unroll(together)]
                finished = [
                    self._row(scope, top + n, self.sums + n * tile.width, panel, top < paired)
                    for n in some
                ]
                p.epilogue.finish(finished, column, tile.width)
            top += count

    @kernel
    def _add_pairs(
        self,
        sums: Registers,
        rows: Sequence[Pointer],
        panels: Sequence[Pointer],
        ahead: Prefetcher | None,
    ) -> None:
        lanes, width, vectors = self.tile.lanes, self.tile.width, sums.shape[1]
        moving = [lang.Variable(panel) for panel in panels]

        def step(n: int) -> list[Number]:
            starts = unroll(n * width, (n + 1) * width, lanes)
            return [panel.get().load(start, lanes) for panel in moving for start in starts]

        for j, start in enumerate(step(0)):
            for i in unroll(len(rows)):
                sums[i, j] = start
        for k in range(0, self.block.depth, STEPS):
            if ahead is not None:
                ahead.advance()
            w0, w1 = step(1), step(2)
            for i, row in enumerate(rows):
                a0, a1 = (lang.splat(row[k + n], lanes) for n in (0, 1))
                for j in unroll(vectors):
                    sums[i, j] = lang.fma(a0 + w1[j], a1 + w0[j], sums[i, j])
            w2 = step(3)
            for i, row in enumerate(rows):
                a2 = lang.splat(row[k + 2], lanes)
                for j in unroll(vectors):
                    sums[i, j] = lang.fma(a2, w2[j], sums[i, j])
            for panel in moving:
                panel.set(panel.get() + STEPS * width)

    def _row(
        self, scope: Scope, n: Any, sums: Pointer, panel: Any, is_paired: Any
    ) -> tuple[Scope, Read]:
        """For the epilogue: one of the block's rows, whose sums with a panel are at `sums`."""
        by_column = self._weights(scope, panel) + (self.panel_size - self.tile.width)
        extra, scale = lang.select(is_paired, self.block.extras[n], 0.0), self.block.scales[n]

        def read(offset: Any, lanes: int) -> Number:
            return (sums.load(offset, lanes) - extra) * by_column.load(offset, lanes) * scale

        return scope.at({self.row: self.block.sources[n]}), read
