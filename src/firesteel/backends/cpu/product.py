"""Matrix products and direct convolutions: one kernel, as a product is a convolution with one tap.

A row of the left operand is one output pixel. For each tap it is the input pixel's channels, read
in place, or a row of zeros where the tap falls in the padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firesteel import lang, ops, symbolic
from firesteel.backends import convolutions
from firesteel.backends.cpu import arithmetic, microkernel
from firesteel.backends.cpu.dots import FMA, Dot
from firesteel.backends.cpu.elements import Scope, buffer
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.microkernel import Prefetcher, Shape
from firesteel.backends.cpu.targets import Target
from firesteel.backends.program import THREADS
from firesteel.dtypes import FLOAT32, INT64
from firesteel.graph import Primitive, Value, emit
from firesteel.graph.core import Sizes, Type
from firesteel.graph.products import Conv, MatMul, Window
from firesteel.lang import Pointer, Registers, kernel, parallel, unroll
from firesteel.passes.matching import assume_below
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

MAX_PADDED_TAPS = 63
"""Which taps of a row fall in the padding is one word of bits."""
# Weights up to this size stay in the second-level cache while rows stream past them.
RESIDENT_BYTES = 192 * 1024
# Otherwise this many rows share one trip of the weights from memory.
_STREAMING_ROWS = 144
# Some cores widen 16-bit weights on their multipliers. For this many rows, a panel is widened once.
_ROWS_TO_WIDEN = 60
_TASK_CYCLES = 20_000
# With fewer tiles to a panel, memory cannot bring the next one in time.
_LEAST_TILES = 4
# Where this share of the taps is clear of the padding, few tiles have one that they could skip.
_MOSTLY_INSIDE = 0.8
# With fewer, one that is left over keeps the other threads waiting for long.
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class PackedMatMul(Primitive):
    """`MatMul` whose second input has been through `microkernel.pack`."""

    columns: Dim
    tile: Shape

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(self.tile.dot.sums, (*inputs[0].shape[:-1], self.columns))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        a, panels = (x.astype(self.tile.dot.sums) for x in inputs)
        columns = symbolic.evaluate(self.columns, sizes)
        return MatMul().evaluate(sizes, a, microkernel.unpack(panels, columns, self.tile.dot.group))

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return MatMul().products(result, *inputs)

    def needs_dense(self, operand: int) -> bool:
        return operand == 1


@dataclass(frozen=True)
class PackedConv(Primitive):
    """`Conv` whose weights have been through `pack_filters`."""

    conv: Conv
    filters: Dim
    tile: Shape
    fill: int = 0  # What the input is padded with.
    skips_padding: bool = False  # Its products are all zero, and whole tiles often meet it.

    takes_epilogue = True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x = inputs[0]
        return [(self.tile.dot.sums, (x.shape[0], self.filters, *self.conv.places(x.shape)))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        filters, groups = symbolic.evaluate(self.filters, sizes), self.conv.groups
        x, panels = (x.astype(self.tile.dot.sums) for x in inputs[:2])
        matrices = microkernel.unpack(panels, filters // groups, self.tile.dot.group)
        taps = [window.size for window in self.conv.windows]
        w = matrices.swapaxes(1, 2).reshape(filters, *taps, x.shape[1] // groups)
        return [convolutions.evaluate_filled(self.conv, sizes, x, np.moveaxis(w, -1, 1), self.fill)]

    def products(self, result: symbolic.Shape, *inputs: symbolic.Shape) -> Dim:
        return self.conv.products(result, *inputs)

    def inner_axis(self, operand: int | None) -> int | None:
        return 1 if operand in (0, None) else -1


def pack_filters(w: Value, groups: int, tile: Shape) -> Value:
    """`[O, C, *taps]` as the panels of a `[taps * C, O / groups]` matrix for each group."""
    rows = ops.reshape(
        ops.move_axis(w, 1, -1), (groups, w.shape[0] // groups, symbolic.product(w.shape[1:]))
    )
    return microkernel.pack(ops.transpose(rows, (0, 2, 1)), tile.width, tile.dot.group)


def lower_matmul(a: Value, b: Value, target: Target, dot: Dot) -> Value:
    a, b = _in_whole_words(a, -1, dot), _in_whole_words(b, -2, dot)
    tile = microkernel.choose(target, b.shape[-1], dot).for_pitch(a.shape[-1])
    return emit(PackedMatMul(b.shape[-1], tile), a, microkernel.pack(b, tile.width, dot.group))


def lower_conv(conv: Conv, x: Value, w: Value, target: Target, dot: Dot, fill: int = 0) -> Value:
    if w.shape[1] % dot.group != 0:
        grouped = ops.reshape(x, (x.shape[0], conv.groups, w.shape[1], *x.shape[2:]))
        grouped, w = _in_whole_words(grouped, 2, dot), _in_whole_words(w, 1, dot)
        x = ops.reshape(grouped, (x.shape[0], conv.groups * w.shape[1], *x.shape[2:]))
    tile = microkernel.choose(target, w.shape[0] // conv.groups, dot)
    tile = tile.for_pitch(x.shape[1] * math.prod(window.stride for window in conv.windows[-1:]))
    inside = math.prod(map(convolutions.share_inside, conv.windows, x.shape[2:]))
    gains = inside < _MOSTLY_INSIDE and fill == 0 and w.dtype == FLOAT32
    finite = assume_below(w, math.inf) if gains else None  # Zero times infinity is NaN.
    panels = pack_filters(w if finite is None else finite, conv.groups, tile)
    return emit(PackedConv(conv, w.shape[0], tile, fill, finite is not None), x, panels)


def _in_whole_words(x: Value, axis: int, dot: Dot) -> Value:
    after: list[Dim] = [0] * x.rank
    after[axis] = symbolic.ceil_div(x.shape[axis], dot.group) * dot.group - x.shape[axis]
    return ops.pad(x, [0] * x.rank, after)


@dataclass(frozen=True)
class _Problem:
    """`batches` independent products. The expressions are over `batch`, `row` and `panel`."""

    tile: Shape
    left: Strided
    right: Strided
    batches: Dim
    rows: Dim
    columns: Dim
    depth: Dim  # For each tap.
    row_offset: Dim
    panel_offset: Dim
    epilogue: Epilogue
    # For each axis with taps: its window, the stride of the input, the input's extent, and the
    # position of the row's first tap.
    sliding: tuple[tuple[Window, Dim, Dim, Dim], ...] = ()
    fill: int = 0
    skips_padding: bool = False

    @property
    def taps(self) -> int:
        return math.prod(window.size for window, *_ in self.sliding)

    @property
    def is_often_one_row(self) -> bool:
        """As with a free batch."""
        return symbolic.hint(self.rows) == 1

    @property
    def may_widen(self) -> bool:
        dot = self.tile.dot
        return dot.left == FLOAT32 != dot.right and symbolic.hint(self.rows) >= _ROWS_TO_WIDEN

    @property
    def is_padded(self) -> bool:
        return any(w.before != 0 or w.after != 0 for w, *_ in self.sliding)


def _loops(batches: Dim, rows: Dim, columns: Dim, tile: Shape) -> tuple[Dim, ...]:
    extents = (batches, rows, symbolic.ceil_div(columns, tile.width), columns)
    return tuple(map(symbolic.index, ("batch", "row", "panel", "column"), extents))


def generate_matmul(spec: Kernel, target: Target) -> Dim:
    a, b = _operands(spec)
    primitive = spec.primitive
    assert isinstance(primitive, PackedMatMul)
    outer, inner = b.shape[:-3], a.shape[len(b.shape) - 3 : -1]
    sizes = (symbolic.product(outer), symbolic.product(inner), primitive.columns)
    batch, row, panel, column = _loops(*sizes, primitive.tile)
    matrix = symbolic.unflatten(batch, outer)
    position = (*matrix, *symbolic.unflatten(row, inner))
    epilogue = Epilogue(spec, (*position, column), column, primitive.tile.lanes)
    offsets = a.locate((*position, 0)), b.locate((*matrix, panel, 0, 0))
    return _generate(
        _Problem(primitive.tile, a, b, *sizes, a.shape[-1], *offsets, epilogue), target
    )


def generate_conv(spec: Kernel, target: Target) -> Dim:
    x, w = _operands(spec)
    primitive = spec.primitive
    assert isinstance(primitive, PackedConv)
    conv = primitive.conv
    pixels = (x.shape[0], *conv.places(x.shape))
    depth, filters = x.shape[1] // conv.groups, primitive.filters // conv.groups
    sizes = (conv.groups, symbolic.product(pixels), filters)
    group, row, panel, column = _loops(*sizes, primitive.tile)
    sample, *places = symbolic.unflatten(row, pixels)
    corner = [window.source(at, 0) for window, at in zip(conv.windows, places, strict=True)]
    sliding = list(zip(conv.windows, x.strides[2:], x.shape[2:], corner, strict=True))
    # Taps that follow each other in memory are one longer tap.
    while sliding:
        window, stride, *_ = sliding[-1]
        is_unpadded = window.before == 0 and window.after == 0
        if not is_unpadded or (window.size > 1 and stride * window.dilation != depth):
            break
        depth *= sliding.pop()[0].size
    epilogue = Epilogue(
        spec, (sample, group * filters + column, *places), column, primitive.tile.lanes
    )
    row_offset = x.locate((sample, group * (x.shape[1] // conv.groups), *corner))
    offsets = row_offset, w.locate((group, panel, 0, 0))
    problem = _Problem(primitive.tile, x, w, *sizes, depth, *offsets, epilogue, tuple(sliding))
    return _generate(
        replace(problem, fill=primitive.fill, skips_padding=primitive.skips_padding), target
    )


def _operands(spec: Kernel) -> list[Strided]:
    return [x for x in spec.operands if isinstance(x, Strided)]


def _generate(p: _Problem, target: Target) -> Dim:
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
    if p.is_often_one_row:
        task_panels += -task_panels % p.tile.panels_for_one_row
    slices = max(tile_cycles * tiles // (2 * _TASK_CYCLES), 1)
    _tasks(p, Scope(target), _Blocking(tiles, task_panels, slices, is_resident))
    return p.batches * (p.rows + 4) * p.columns * (p.depth * p.taps + 8) // per_cycle


@dataclass(frozen=True)
class _Blocking:
    """Rows fall in blocks of nearly equal size, and each block meets every panel in turn. A task
    is one block by a few panels or, where tasks are long or few, one slice of that block."""

    tiles: int
    panels: int
    slices: int
    is_resident: bool


@kernel
def _tasks(p: _Problem, scope: Scope, blocking: _Blocking) -> None:
    tile = p.tile
    batch, row, panel, _ = _loops(p.batches, p.rows, p.columns, tile)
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
    table = _RowTable(p, row, (blocking.tiles + 1) * tile.rows)
    sums = lang.local(tile.dot.sums, tile.rows * tile.width)
    panel_size = p.depth * p.taps * tile.width
    widened = lang.scratch(FLOAT32, panel_size if p.may_widen else 0)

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
        if p.is_often_one_row:
            while (lang.number(p.rows) == 1) & (start + tile.panels_for_one_row <= last):
                _one_row(p, here.at({row: 0}), table, panel, start)
                start += tile.panels_for_one_row
        words = (end - begin) // tile.rows * (p.depth * p.taps // tile.dot.group)
        ahead = None if blocking.is_resident else Prefetcher(tile, p.right, panel_size, words)
        widens = p.may_widen and end - begin >= _ROWS_TO_WIDEN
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
def _one_row(p: _Problem, scope: Scope, table: _RowTable, panel: Dim, first: Any) -> None:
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


class _RowTable:
    """For each row of a block: the address under its first tap, and a bit for each tap that is
    inside the input. It is filled once for all the panels that a thread takes of that block."""

    def __init__(self, p: _Problem, row: Dim, rows: int) -> None:
        self.p, self.row = p, row
        self.holds = lang.memo()
        self.addresses, self.inside = lang.scratch(INT64, rows), lang.scratch(INT64, rows)
        self.zeros = lang.scratch(arithmetic.in_memory(p.left.dtype), p.depth if p.is_padded else 0)

    @kernel
    def fill(self, scope: Scope, first: Any, end: Any, block: Any) -> None:
        p = self.p
        if self.holds[0] != block + 1:
            self.holds[0] = block + 1
            for k in range(p.depth if p.is_padded else 0):
                self.zeros[k] = p.fill
            for n in range(first, end + p.tile.rows):
                # The rows that fill up a partial tile repeat the last row, and are not stored.
                at = scope.at({self.row: lang.minimum(n, p.rows - 1)})
                self.addresses[n - first] = (
                    buffer(p.left.slot, p.left.dtype) + at.size(p.row_offset)
                ).address
                if p.is_padded:
                    self.inside[n - first] = self._taps_inside(at)

    def address(self, n: Any) -> Pointer:
        return lang.pointer(self.addresses[n], self.zeros.dtype)

    def rows(self, sums: Registers, top: Any, count: Any) -> list[Pointer]:
        """A tile's. Where they are a constant distance apart, they need only one register."""
        form = symbolic.affine(self.p.row_offset, [self.row])
        if form is None or not isinstance(pitch := form[1][0], int) or self.p.is_padded:
            return [self.address(top + i) for i in range(sums.shape[0])]
        heights = self.p.tile.heights(self.p.rows)
        return microkernel.strided_rows(heights, sums, self.address(top), pitch, count)

    def _taps_inside(self, scope: Scope) -> Any:
        bits: Any = 1
        later = self.p.taps
        for window, _, extent, corner in self.p.sliding:
            later //= window.size
            along: Any = 0
            for tap in range(window.size):
                at = corner + tap * window.dilation
                fits = symbolic.at_least(at, 0) * symbolic.at_least(extent - 1, at)
                along += scope.size(fits) * (1 << tap * later)
            bits *= along  # No two products share a bit, so this is their outer product.
        return bits


@kernel
def _over_taps(
    target: Target,
    p: _Problem,
    sums: Registers,
    table: _RowTable,
    top: Any,
    left: Sequence[Pointer],
    weights: Sequence[Pointer],
    ahead: Prefetcher | None,
) -> None:
    stride = p.right.strides[-2]
    tap = symbolic.index("tap", p.taps)
    position = symbolic.unflatten(tap, [window.size for window, *_ in p.sliding])
    shift = sum(
        at * w.dilation * step for at, (w, step, *_) in zip(position, p.sliding, strict=True)
    )
    for number in range(p.taps):
        moved = lang.size(shift, {tap: number})
        rows = [row + moved for row in left]
        has_products: Any = True
        if p.is_padded:
            inside = [table.inside[top + i] >> number & 1 for i in unroll(len(rows))]
            has_products = sum(inside) > 0 if p.skips_padding else True
            rows = [
                lang.select(is_inside, row, table.zeros)
                for is_inside, row in zip(inside, rows, strict=True)
            ]
        panels = [first + number * (p.depth // p.tile.dot.group * stride) for first in weights]
        if has_products:
            microkernel.add_products(target, p.tile, sums, rows, panels, stride, p.depth, ahead)
