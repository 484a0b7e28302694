"""The middle of a Winograd kernel: at each point, a block of transformed inputs times one panel of
transformed filters."""

from __future__ import annotations

import functools
from collections.abc import Callable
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
        self.tiles = max((BLOCK_PATCHES if size > RESIDENT_BYTES else _FEW_PATCHES) // tile.rows, 1)
        self.rows = self.tiles * tile.rows + 1  # A partial tile may store one row too many.
        # The extra line keeps the points of one patch from falling in the same cache set.
        self.input_stride = self.rows * channels + lang.CACHE_LINE // dot.left.itemsize
        self.product_stride = self.rows * tile.width + lang.CACHE_LINE // dot.sums.itemsize
        self.inputs = lang.scratch(dot.left, self.points * self.input_stride)
        self.products = lang.scratch(dot.sums, self.points * self.product_stride)

    def input(self, count: Number, row: Any, channel: Any, point: int) -> Pointer:
        """Where a vector of transformed inputs goes."""
        return self.inputs + (row * self.channels + channel) + self.slots[point] * self.input_stride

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
    """With plain filters. A chunk of channels is transformed at one point of the outer axis, and
    used up, before the next. Inputs lie in the order in which that reads them."""

    def input(self, count: Number, row: Any, channel: Any, point: int) -> Pointer:
        first = (channel // CHUNK * self.points * count + row) * CHUNK + channel % CHUNK
        return self.inputs + first + point * CHUNK * count

    def product(self, row: Any, column: Any, point: int) -> Number:
        scales = functools.reduce(np.kron, (transform.scales for transform in self.transforms))
        return super().product(row, column, point) * float(scales[point])

    @kernel
    def multiply(self, filters: Pointer, count: Number, meanwhile: Callable[[Any], None]) -> None:
        (outer, inner), tile = toom_cook.two_axes(self.transforms), self.tile
        size, chunks = CHUNK * outer.taps * inner.taps * tile.width, self.channels // CHUNK
        ready = lang.scratch(FLOAT32, CHUNK * inner.inputs * tile.width)
        words = CHUNK * (self.points * self._tiles_in(count) + outer.inputs * tile.dot.unroll)
        ahead = Prefetcher(tile, self.filters, size, words)
        for point in range(self.points):
            for n in range(0, (count + 1) * tile.width, tile.lanes):
                self.products.store(point * self.product_stride + n, lang.splat(0.0, tile.lanes))
        for chunk in range(chunks):
            ahead.start(filters + (chunk + 2) * size)
            for line in range(outer.inputs):
                self._transform(filters + chunk * size, line, ready, ahead)

                def along_line(*place: Any) -> None:
                    for n in range(inner.inputs):
                        point = line * inner.inputs + n
                        left = self.inputs + (chunk * self.points + point) * count * CHUNK
                        right = ready + n * tile.width, inner.inputs * tile.width
                        self._multiply_tile(point, left, *right, ahead, *place)

                self._each_tile(count, along_line)
            _share(chunk, chunks, count, meanwhile)

    @kernel
    def _transform(self, filters: Pointer, line: Any, ready: Pointer, ahead: Prefetcher) -> None:
        """A chunk of filters at this point of the outer axis, and at each of the inner one."""
        (outer, inner), width = toom_cook.two_axes(self.transforms), self.tile.width
        lanes, stride = self.tile.lanes, inner.taps * width
        # At infinity, a polynomial counts as its last coefficient.
        points = lang.local(FLOAT32, outer.inputs)
        points.store(0, lang.number([*outer.points, 0.0], FLOAT32))
        at = lang.splat(points[line], lanes)
        lowest = lang.select(line == outer.inputs - 1, (outer.taps - 1) * stride, 0)
        for channel in range(CHUNK):
            ahead.advance()
            own = filters + channel * (outer.taps * stride)
            rows = [own + lowest, *(own + n * stride for n in unroll(1, outer.taps))]
            for column in unroll(0, width, lanes):
                taps = [
                    lang.math.polynomial(at, [row.load(n * width + column, lanes) for row in rows])
                    for n in unroll(inner.taps)
                ]
                for n, x in enumerate(toom_cook.at_points(inner, taps)):
                    ready.store((channel * inner.inputs + n) * width + column, x)


@kernel
def _share(step: Any, steps: int, count: Number, visit: Callable[[Any], None]) -> None:
    for row in range(step * count // steps, (step + 1) * count // steps):
        visit(row)
