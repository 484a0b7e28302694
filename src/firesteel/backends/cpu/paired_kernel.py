"""The kernel of a `PairedProduct`. A task is one block of rows by a few panels.

Whether an output is paired depends on its own row and panel alone. So its bits are the same with
any other rows beside it, and on any number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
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
        self.block = paired_rows.Block(p, self.most, by_step, needed)
        self.sums = lang.local(FLOAT32, p.tile.rows * p.tile.width)

    def _blocks(self, stretches: int) -> Dim:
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
        cycles = min(symbolic.hint(rows), self.most) * self.block.depth * tile.vectors // STEPS
        together = max(_TASK_CYCLES // max(cycles, 1), 1)
        stretches = -(-panels // together)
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
            for panel in range(start, lang.minimum(start + together, panels)):
                self._panel(here, panel, end - first)

    @kernel
    def _panel(self, scope: Scope, panel: Any, rows: Number) -> None:
        p, tile, block = self.p, self.tile, self.block
        paired = lang.select(scope.pointer(self.is_paired, (0,))[panel] > 0, block.paired[0], 0)
        size, column = p.right.strides[-3], panel * tile.width
        weights = buffer(p.right.slot, FLOAT32) + scope.at({self.panel: panel}).size(p.panel_offset)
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
                self._add_pairs(sums, left, weights, ahead)

            def plainly(sums: Registers) -> None:
                left = microkernel.strided_rows(plain_heights, sums, *place)
                right = [weights + tile.width], tile.width
                microkernel.add_products(scope.target, tile, sums, left, *right, block.depth, ahead)

            if top < paired:
                microkernel.multiply(tile, heights, count, in_pairs, self.sums, tile.width)
            else:
                microkernel.multiply(tile, plain_heights, count, plainly, self.sums, tile.width)
            self._finish(scope, top, count, top < paired, column, weights + (size - tile.width))
            top += count

    @kernel
    def _add_pairs(
        self, sums: Registers, rows: Sequence[Pointer], panel: Pointer, ahead: Prefetcher | None
    ) -> None:
        lanes, width, vectors = self.tile.lanes, self.tile.width, self.tile.vectors

        def step(n: int) -> list[Number]:
            return [panel.load(n * width + j * lanes, lanes) for j in unroll(vectors)]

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
            panel += STEPS * width

    @kernel
    def _finish(
        self, scope: Scope, top: Any, count: Any, is_paired: Any, column: Any, by_column: Pointer
    ) -> None:
        width, block = self.tile.width, self.block

        def row(n: Any) -> tuple[Scope, Read]:
            sums, scale = self.sums + n * width, block.scales[top + n]
            extra = lang.select(is_paired, block.extras[top + n], 0.0)

            def read(offset: Any, lanes: int) -> Number:
                return (sums.load(offset, lanes) - extra) * by_column.load(offset, lanes) * scale

            return scope.at({self.row: block.sources[top + n]}), read

        together = self.p.epilogue.rows_at_once(width)
        for i in range(0, count, together):
            some = [lang.minimum(i + n, count - 1) if n else i for n in unroll(together)]
            self.p.epilogue.finish([row(n) for n in some], column, width)
