"""The middle of a Winograd kernel: at each point, a block of transformed inputs times one panel of
transformed filters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from firesteel import lang
from firesteel.backends.cpu import microkernel, toom_cook
from firesteel.backends.cpu.microkernel import Prefetcher
from firesteel.backends.cpu.product import RESIDENT_BYTES
from firesteel.backends.cpu.targets import Target
from firesteel.backends.cpu.winograd import BLOCK_PATCHES, CHUNK, WinogradConv
from firesteel.dtypes import FLOAT32, INT64
from firesteel.lang import Number, Pointer, Registers, kernel, unroll
from firesteel.schedule.plan import Strided
from firesteel.symbolic import Dim

# If the filters stay in the second-level cache anyway, this many keep the products in the first.
_FEW_PATCHES = 8
# With fewer to use each vector of filters, a block waits for memory.
_LEAST_TILES = 3
# Of 32 registers, what the transform of a filter leaves.
_SUMS_OF_LINE = 24


class Products:
    """A block's memory, and its products with filters that the build has transformed. A `row` is
    one of the block's `count` patches."""

    def __init__(
        self, primitive: WinogradConv, filters: Strided, channels: int, patches: Dim, target: Target
    ) -> None:
        self.tile, self.channels, self.target = primitive.direct.tile, channels, target
        self.filters = filters
        tile, dot = self.tile, self.tile.dot
        self.depth = CHUNK if primitive.defers_filters else channels  # Of one tile's sums.
        self.transforms, self.heights = primitive.transforms, tile.heights(patches)
        # Points that share their filters are multiplied one after the other.
        self.filter_rows, self.points = sorted(primitive.filters), len(primitive.filters)
        self.slots = np.argsort(np.argsort(primitive.filters, stable=True)).tolist()
        columns = int(primitive.direct.filters) // primitive.direct.conv.groups
        size = dot.right.itemsize * len(set(self.filter_rows)) * channels * columns
        streaming = max(BLOCK_PATCHES // tile.rows, _LEAST_TILES)
        self.tiles = streaming if size > RESIDENT_BYTES else max(_FEW_PATCHES // tile.rows, 1)
        self.rows = self.tiles * tile.rows + 1  # A partial tile may store one row too many.
        # The extra line keeps the points of one patch from falling in the same cache set.
        self.input_stride = self.rows * channels + lang.CACHE_LINE // dot.left.itemsize
        self.product_stride = self.rows * tile.width + lang.CACHE_LINE // dot.sums.itemsize
        self.inputs = lang.scratch(dot.left, self.points * self.input_stride)
        self.products = lang.scratch(dot.sums, self.points * self.product_stride)

    def input(self, count: Number, row: Any, channel: Any, point: int) -> Pointer:
        """Where a vector of transformed inputs goes."""
        return self.inputs + (row * self.channels + channel) + self.slots[point] * self.input_stride

    def plain(self, tap: Any, channel: Any, column: Any) -> Any:
        """Where a vector of plain filters is in its panel."""
        return (tap * self.channels + channel) * self.tile.width + column

    def product(self, row: Any, column: Any, point: int) -> Number:
        vector = self.products + (row * self.tile.width + column)
        return vector.load(self.slots[point] * self.product_stride, self.tile.lanes)

    @kernel
    def multiply(self, filters: Pointer, count: Number, meanwhile: Callable[[Any], None]) -> None:
        """`meanwhile` is called for each row, at even intervals."""
        tile, size = self.tile, self.channels * self.tile.width
        offsets = lang.local(INT64, self.points)
        offsets.store(0, lang.number([n * size for n in self.filter_rows]))
        words = self._tiles_in(count) * (self.channels // tile.dot.group)
        ahead = Prefetcher(tile, self.filters, size, words)
        for point in range(self.points):
            left, right = self.inputs + point * self.input_stride, filters + offsets[point]
            ahead.start(right + 2 * size)
            operands = left, right, tile.width * tile.dot.group, ahead
            self._each_tile(count, functools.partial(self._multiply_tile, point, *operands))
            _share(point, self.points, count, meanwhile)

    def _tiles_in(self, count: Number) -> Number:
        return (count + (self.tile.rows - 1)) // self.tile.rows

    @kernel
    def _each_tile(self, count: Number, visit: Callable[[Number, Number, int], None]) -> None:
        """It gets a tile's first row, how many rows that has, and how many its code has."""
        top = lang.number(0)
        while top < count:
            rows = self.tile.next_height(count - top)
            microkernel.at_height(self.heights, rows, functools.partial(visit, top, rows))
            top += rows

    def _multiply_tile(
        self,
        point: Any,
        left: Pointer,
        right: Pointer,
        stride: int,
        ahead: Prefetcher,
        top: Number,
        count: Number,
        height: int,
    ) -> None:
        tile, depth = self.tile, self.depth

        def accumulate(sums: Registers) -> None:
            rows = microkernel.strided_rows(self.heights, sums, left + top * depth, depth, count)
            microkernel.add_products(self.target, tile, sums, rows, [right], stride, depth, ahead)

        result = self.products + (point * self.product_stride + top * tile.width)
        adds = depth < self.channels
        microkernel.multiply(tile, [height], count, accumulate, result, tile.width, adds)


class DeferredProducts(Products):
    """With plain filters. A chunk of channels is transformed along a line of points, and used up,
    before the next. Inputs lie in the order in which that reads them."""

    def __init__(
        self, primitive: WinogradConv, filters: Strided, channels: int, patches: Dim, target: Target
    ) -> None:
        super().__init__(primitive, filters, channels, patches, target)
        self.outer, self.inner = toom_cook.two_axes(self.transforms)
        self.channel_stride = self.outer.taps * self.inner.taps * self.tile.lanes
        self.chunk_size = CHUNK * self.channel_stride * self.tile.vectors
        # At infinity, a polynomial counts as its last coefficient.
        self.lines = lang.local(FLOAT32, self.outer.inputs)
        self.lines.store(0, lang.number([*self.outer.points, 0.0], FLOAT32))
        has_room = self.tile.rows * self.tile.vectors >= _SUMS_OF_LINE
        self.few_heights = [
            n for n in self.heights if has_room and n * self.inner.inputs <= _SUMS_OF_LINE
        ]
        self.few = max(self.few_heights, default=0)

    def input(self, count: Any, row: Any, channel: Any, point: Any) -> Pointer:
        rows = lang.maximum(count, self.few)
        first = (channel // CHUNK * self.points * rows + row) * CHUNK + channel % CHUNK
        return self.inputs + first + point * CHUNK * rows

    def plain(self, tap: Any, channel: Any, column: Any) -> Any:
        lanes = self.tile.lanes
        in_chunk = (column // lanes * CHUNK + channel % CHUNK) * self.channel_stride + tap * lanes
        return channel // CHUNK * self.chunk_size + in_chunk

    def product(self, row: Any, column: Any, point: int) -> Number:
        scales = functools.reduce(np.kron, (transform.scales for transform in self.transforms))
        return super().product(row, column, point) * float(scales[point])

    @kernel
    def multiply(self, filters: Pointer, count: Number, meanwhile: Callable[[Any], None]) -> None:
        tile, chunks = self.tile, self.channels // CHUNK
        for point in range(self.points):
            for n in range(0, (count + 1) * tile.width, tile.lanes):
                self.products.store(point * self.product_stride + n, lang.splat(0.0, tile.lanes))
        if self.few > 0 and count <= self.few:
            for step in range(tile.vectors * chunks):
                part = filters, step % chunks * CHUNK, step // chunks * tile.lanes
                in_registers = functools.partial(self._in_registers, *part)
                microkernel.at_height(self.few_heights, count, in_registers)
                _share(step, tile.vectors * chunks, count, meanwhile)
        else:
            for chunk in range(chunks):
                self._in_cache(filters, chunk * CHUNK, count)
                _share(chunk, chunks, count, meanwhile)

    def _coefficients(self, filters: Pointer, line: Any) -> list[Pointer]:
        """The filters as a polynomial along the outer axis, which is constant at 0 and infinity."""
        stride, taps = self.inner.taps * self.tile.lanes, self.outer.taps
        lowest = lang.select(line == self.outer.inputs - 1, (taps - 1) * stride, 0)
        return [filters + lowest, *(filters + n * stride for n in range(1, taps))]

    def _transform(self, coefficients: Sequence[Pointer], offset: Any, at: Number) -> list[Number]:
        """A vector of filters, at each point of a line."""
        lanes = self.tile.lanes
        taps = [
            lang.math.polynomial(at, [(x + offset).load(n * lanes, lanes) for x in coefficients])
            for n in range(self.inner.taps)
        ]
        return toom_cook.at_points(self.inner, taps)

    @kernel
    def _in_cache(self, filters: Pointer, first: Any, count: Number) -> None:
        """The chunk that starts at this channel."""
        tile, lines, points = self.tile, self.outer.inputs, self.inner.inputs
        ready, own = (
            lang.scratch(FLOAT32, CHUNK * points * tile.width),
            filters + self.plain(0, first, 0),
        )
        words = CHUNK * (self.points * self._tiles_in(count) + lines * tile.dot.unroll)
        ahead = Prefetcher(tile, self.filters, self.chunk_size, words)
        ahead.start(own + 2 * self.chunk_size)
        for line in range(lines):
            given, at = self._coefficients(own, line), lang.splat(self.lines[line], tile.lanes)
            for channel in range(CHUNK):
                ahead.advance()
                for column in unroll(0, tile.width, tile.lanes):
                    offset = channel * self.channel_stride + self.plain(0, 0, column)
                    for n, x in enumerate(self._transform(given, offset, at)):
                        ready.store((channel * points + n) * tile.width + column, x)

            def along_line(*place: Any) -> None:
                for n in range(points):
                    left = self.input(count, 0, first, line * points + n)
                    right = ready + n * tile.width, points * tile.width
                    self._multiply_tile(line * points + n, left, *right, ahead, *place)

            self._each_tile(count, along_line)

    @kernel
    def _in_registers(self, filters: Pointer, first: Any, column: Any, height: int) -> None:
        """One vector of a chunk, for so few rows that each has a register at every point of a line.
        A filter is used as it is made, since to store it would take longer than its products."""
        tile, lines, points = self.tile, self.outer.inputs, self.inner.inputs
        own, size = filters + self.plain(0, first, column), CHUNK * self.channel_stride
        trip = -(-2 * size // (CHUNK * lines * tile.width))
        ahead = Prefetcher(tile, self.filters, size, CHUNK * lines * trip, trip)
        ahead.start(own + 2 * self.chunk_size)
        sums = Registers((points, height), lang.splat(0.0, tile.lanes))

        def add(given: Sequence[Pointer], at: Number, left: Pointer) -> None:
            for channel in range(CHUNK):
                ahead.advance()
                for n, x in enumerate(self._transform(given, channel * self.channel_stride, at)):
                    for i in unroll(height):
                        a = lang.splat((left + channel)[(n * self.few + i) * CHUNK], tile.lanes)
                        sums[n, i] = lang.fma(a, x, sums[n, i])

        for line in range(lines):
            given, at = self._coefficients(own, line), self.lines[line]
            left = self.input(lang.number(self.few), 0, first, line * points)
            result = self.products + (line * points * self.product_stride + column)
            for n, i in np.ndindex(sums.shape):
                sums[n, i] = result.load(n * self.product_stride + i * tile.width, tile.lanes)
            if at == 0.0:
                add(given[:1], lang.splat(at, tile.lanes), left)
            else:
                add(given, lang.splat(at, tile.lanes), left)
            for n, i in np.ndindex(sums.shape):
                result.store(n * self.product_stride + i * tile.width, sums[n, i])


@kernel
def _share(step: Any, steps: int, count: Number, visit: Callable[[Any], None]) -> None:
    for row in range(step * count // steps, (step + 1) * count // steps):
        visit(row)
