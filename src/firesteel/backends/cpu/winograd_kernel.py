"""The kernel of a Winograd convolution.

The output is cut into patches. A task transforms the inputs of a block of patches, multiplies them
by one panel of transformed filters, once for each point of the transform, and transforms the
products back, all within the cache.

The transforms spread the rounding error of a patch's largest input over all its outputs. So a
patch that holds an infinity, a NaN or one huge value is noticed, and computed directly instead.
Integers need none of that, as their transforms are exact.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic, microkernel, toom_cook
from firesteel.backends.cpu.elements import Scope
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.product import RESIDENT_BYTES
from firesteel.backends.cpu.targets import Target
from firesteel.backends.cpu.toom_cook import Transform
from firesteel.backends.cpu.winograd import WinogradConv, input_lanes, patch_counts
from firesteel.backends.program import THREADS
from firesteel.dtypes import FLOAT32, INT16, INT32, INT64
from firesteel.lang import Number, Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# This many patches share one trip of the transformed filters through the cache.
_BLOCK_PATCHES = 24
# If the filters stay in the second-level cache anyway, this many keep the products in the first.
_FEW_PATCHES = 8
_PREFETCH_SHARES = 2
# A patch is computed directly if an input is 2**8 times the largest that some output sees, or if
# a transform could overflow. Both are compared on the bits of magnitudes.
_SPREAD_BITS = 8 << 23
_HUGE_BITS = (127 + 100) << 23
_ONE_BITS = 127 << 23


def generate(spec: Kernel, target: Target) -> Dim:
    is_whole = spec.operands[0].dtype != FLOAT32
    generator = (_WholeGenerator if is_whole else _Generator)(spec, target)
    generator.tasks()
    work = generator.patches * generator.points * generator.x.shape[1] * generator.filters
    return work // generator.tile.lanes


def _separably(
    function: Callable[[Transform, Sequence[Number]], list[Number]],
    transforms: Sequence[Transform],
    read: Callable[[int], Number],
    write: Callable[[int, Number], None],
) -> None:
    """Transform a patch along each axis. Reading late and writing early keeps few values live."""
    outer, inner = [Transform(1, 1), *(t for t in transforms if t.inputs > 1)][-2:]
    columns = [
        function(outer, [read(row * inner.inputs + column) for row in range(outer.inputs)])
        for column in range(inner.inputs)
    ]
    for row, values in enumerate(zip(*columns, strict=True)):
        results = function(inner, values)
        for column, result in enumerate(results):
            write(row * len(results) + column, result)


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        primitive = spec.primitive
        assert isinstance(primitive, WinogradConv)
        self.x, self.filters_in, *self.direct = (x for x in spec.operands if isinstance(x, Strided))
        self.scope, self.transforms = Scope(target), primitive.transforms
        # Points that share their filters are multiplied one after the other.
        self.filter_rows, self.points = sorted(primitive.filters), len(primitive.filters)
        self.slots = np.argsort(np.argsort(primitive.filters, stable=True)).tolist()
        self.tile, self.windows = primitive.direct.tile, primitive.direct.conv.windows
        self.groups = primitive.direct.conv.groups
        self.group = symbolic.index("group", self.groups)
        self.channels = int(self.x.shape[1]) // self.groups
        self.filters = int(primitive.direct.filters) // self.groups
        self.places = primitive.direct.conv.places(self.x.shape)
        counts = patch_counts(primitive.direct.conv, self.x.shape, self.transforms)
        self.patches = symbolic.product(counts)
        self.patch = symbolic.index("patch", self.patches)
        self.patch_sample, *within = symbolic.unflatten(self.patch, counts)
        self.corner = [
            at // w.dilation * w.dilation * t.outputs + at % w.dilation
            for at, w, t in zip(within, self.windows, self.transforms, strict=True)
        ]
        self.position = symbolic.axes((self.x.shape[0], self.filters, *self.places), "at")
        sample, column, *places = self.position
        position = (sample, self.group * self.filters + column, *places)
        self.epilogue = Epilogue(spec, position, column, self.tile.lanes)

        dot, self.fill = self.tile.dot, primitive.direct.fill
        size = dot.right.itemsize * len(set(self.filter_rows)) * self.channels * self.filters
        is_resident = size <= RESIDENT_BYTES
        self.block_tiles = max(
            (_FEW_PATCHES if is_resident else _BLOCK_PATCHES) // self.tile.rows, 1
        )
        rows = self.block_tiles * self.tile.rows + 1  # A partial tile may store one row too many.
        # The extra line keeps the points of one patch from falling in the same cache set.
        self.input_stride = rows * self.channels + lang.CACHE_LINE // dot.left.itemsize
        self.product_stride = rows * self.tile.width + lang.CACHE_LINE // 4
        self.inputs = lang.scratch(dot.left, self.points * self.input_stride)
        self.products = lang.scratch(dot.sums, self.points * self.product_stride)
        self.is_unsafe = lang.scratch(INT64, rows)
        self.zeros = lang.scratch(self.x.dtype, self.channels)
        self.pixels = lang.local(INT64, self.points)
        self.outputs = lang.local(
            dot.sums, math.prod(t.outputs for t in self.transforms) * self.tile.width
        )

    @kernel
    def tasks(self) -> None:
        tile, holds = self.tile, lang.memo()
        tiles = symbolic.ceil_div(self.patches, tile.rows)
        # Smaller blocks read the filters more often, so they are only for threads that would idle.
        panels = self.filters_in.shape[:2]
        for_all = symbolic.maximum(THREADS // symbolic.product(panels), 1)
        blocks = symbolic.ceil_div(tiles, self.block_tiles * for_all) * for_all
        extents = (symbolic.minimum(blocks, tiles), *panels)
        offsets = lang.local(INT64, self.points)
        offsets.store(0, lang.number([n * self.channels * tile.width for n in self.filter_rows]))
        task = symbolic.index("task", symbolic.product(extents))
        block, group, panel = symbolic.unflatten(task, extents)
        for number in parallel(symbolic.product(extents)):
            here = self.scope.at({task: number})
            here = here.at({self.group: here.size(group)})
            first = lang.number(here.size(block * tiles // extents[0] * tile.rows))
            end = lang.number(here.size((block + 1) * tiles // extents[0] * tile.rows))
            count = lang.minimum(end, self.patches) - first
            which = here.size(block * self.groups + group + 1)
            if holds[0] != which:
                holds[0] = which
                for channel in range(self.channels):
                    self.zeros[channel] = self.fill
                for n in range(count):
                    self._transform_inputs(here.at({self.patch: first + n}), n)
            filters = here.pointer(self.filters_in, (self.group, panel, 0, 0, 0))
            for point in range(self.points):
                self._multiply(filters + offsets[point], point, count)
                for n in range(point * count // self.points, (point + 1) * count // self.points):
                    self._prefetch(here.at({self.patch: first + n}), panel)
            for n in range(count):
                self._finish(here.at({self.patch: first + n}), n, panel)

    def _locate_pixels(self, scope: Scope) -> list[Any]:
        """Fill `pixels` with the address of each input, and return whether each is not padding."""
        x = self.x
        starts = [
            scope.size(w.source(at, 0)) for w, at in zip(self.windows, self.corner, strict=True)
        ]
        along = [
            [
                (at := lang.number(start + n * w.dilation), (at >= 0) & (at < extent))
                for n in range(t.inputs)
            ]
            for start, w, t, extent in zip(
                starts, self.windows, self.transforms, x.shape[2:], strict=True
            )
        ]
        sample, inside = (
            scope.pointer(x, (self.patch_sample, self.group * self.channels, *[0] * len(along))),
            [],
        )
        for n, parts in enumerate(itertools.product(*along)):
            offset = sum(at * stride for (at, _), stride in zip(parts, x.strides[2:], strict=True))
            inside.append(functools.reduce(Number.__and__, (fits for _, fits in parts)))
            self.pixels[n] = lang.select(inside[-1], sample + offset, self.zeros).address
        return inside

    @kernel
    def _transform_inputs(self, scope: Scope, row: Any) -> None:
        inside = self._locate_pixels(scope)
        lanes = input_lanes(self.channels, self.tile.lanes)
        # These inputs bound the largest that each output sees from below.
        seen = [t.witnesses for t in self.transforms]
        sizes = [t.inputs for t in self.transforms]
        witnesses = [int(symbolic.flatten(at, sizes)) for at in itertools.product(*seen)]
        largest = Registers((len(witnesses) + 2,), lang.splat(0, lanes, INT32))

        for first in range(0, self.channels, lanes):
            # A last vector overlaps the one before it.
            channel = lang.minimum(first, self.channels - lanes) if self.channels % lanes else first
            result = self.inputs + (row * self.channels + channel)

            def read(n: int) -> Number:
                x = lang.pointer(self.pixels[n], FLOAT32).load(channel, lanes)
                which = witnesses.index(n) if n in witnesses else len(witnesses) + n % 2
                largest[which] = lang.maximum(largest[which], lang.bitcast(x, INT32) & 0x7FFFFFFF)
                return x

            def write(n: int, x: Number) -> None:
                result.store(self.slots[n] * self.input_stride, x)

            _separably(toom_cook.forward, self.transforms, read, write)
        tops = [lang.across(lang.maximum, largest[n]) for n in unroll(largest.shape[0])]
        top = least = functools.reduce(lang.maximum, tops)
        for n, own in zip(witnesses, tops, strict=False):
            # Among zeros, the error only has to be small beside a bias of ordinary size.
            least = lang.minimum(
                least, lang.select(inside[n], lang.select(own == 0, _ONE_BITS, own), top)
            )
        self.is_unsafe[row] = lang.cast((top - least > _SPREAD_BITS) | (top > _HUGE_BITS), INT64)

    @kernel
    def _multiply(self, weights: Pointer, point: Any, count: Number) -> None:
        tile, size = self.tile, self.channels * self.tile.width
        heights = tile.heights(self.patches)
        share, top = 0, lang.number(0)
        while top < count:
            height = tile.next_height(count - top)
            left = self.inputs + (point * self.input_stride + top * self.channels)
            ahead = weights + (2 * size + share * (size // _PREFETCH_SHARES))
            share = (share + 1) % _PREFETCH_SHARES

            def accumulate(sums: Registers) -> None:
                rows = microkernel.strided_rows(heights, sums, left, self.channels, height)
                microkernel.add_products(
                    self.scope.target,
                    tile,
                    sums,
                    rows,
                    [weights],
                    tile.width * tile.dot.group,
                    self.channels,
                    ahead,
                    _PREFETCH_SHARES,
                )

            result = self.products + (point * self.product_stride + top * tile.width)
            microkernel.multiply(tile, heights, height, accumulate, result, tile.width)
            top += height

    @kernel
    def _outputs(self, scope: Scope, row: Any, panel: Dim) -> None:
        if self.is_unsafe[row]:
            self._directly(scope, scope.pointer(self.direct[0], (self.group, panel, 0, 0)))
        else:
            self._transform_products(row, lambda x: x)

    @kernel
    def _transform_products(self, row: Any, scaled: Callable[[Number], Number]) -> None:
        width, lanes = self.tile.width, self.tile.lanes
        for column in range(0, width, lanes):
            products = self.products + (row * width + column)
            _separably(
                toom_cook.backward,
                self.transforms,
                lambda n: products.load(self.slots[n] * self.product_stride, lanes),
                lambda n, x: self.outputs.store(n * width + column, scaled(x)),
            )

    def _prefetch(self, scope: Scope, panel: Dim) -> None:
        """Fetch the places of one patch's outputs, while the products go on."""
        column, width = scope.size(panel * self.tile.width), self.tile.width
        self._each_output(
            scope, lambda at, _: self.epilogue.prefetch(at, self.position[-1], column, width)
        )

    def _finish(self, scope: Scope, row: Any, panel: Dim) -> None:
        column, width = scope.size(panel * self.tile.width), self.tile.width
        self._outputs(scope, row, panel)
        self._each_output(
            scope,
            lambda at, n: self.epilogue.finish(
                [(at, (self.outputs + n * width).load)], column, width
            ),
        )

    def _each_output(self, scope: Scope, visit: Callable[[Scope, Any], None]) -> None:
        """Visit those of a patch's outputs that exist, each with its number in the patch."""
        corner = [scope.size(at) for at in self.corner]

        @kernel
        def along(axis: int, outer: Scope, number: Any) -> None:
            if axis == len(self.transforms):
                visit(outer, number)
                return
            step, count = self.windows[axis].dilation, self.transforms[axis].outputs
            left = (lang.number(self.places[axis] - corner[axis]) + (step - 1)) // step
            for n in range(lang.minimum(left, count)):
                inner = outer.at({self.position[2 + axis]: corner[axis] + n * step})
                along(axis + 1, inner, number * count + n)

        along(0, scope.at({self.position[0]: scope.size(self.patch_sample)}), 0)

    @kernel
    def _directly(self, scope: Scope, filters: Pointer) -> None:
        self._locate_pixels(scope)
        tile = self.tile
        outputs, taps, inputs = (
            [getattr(t, name) for t in self.transforms] for name in ("outputs", "taps", "inputs")
        )
        output, tap = (
            symbolic.index("output", math.prod(outputs)),
            symbolic.index("tap", math.prod(taps)),
        )
        places = symbolic.unflatten(output, outputs), symbolic.unflatten(tap, taps)
        under = [at * w.stride + t for w, at, t in zip(self.windows, *places, strict=True)]
        pixel = symbolic.flatten(under, inputs)
        for n in range(math.prod(outputs)):
            for column in range(0, tile.width, tile.lanes):
                total = lang.splat(0.0, tile.lanes)
                for t in range(math.prod(taps)):
                    row = lang.pointer(
                        self.pixels[scope.at({output: n, tap: t}).size(pixel)], FLOAT32
                    )
                    for c in range(self.channels):
                        bits = filters.load(
                            (t * self.channels + c) * tile.width + column, tile.lanes
                        )
                        narrow = arithmetic.from_memory(bits, tile.dot.right, scope.target)
                        weights = lang.cast(narrow, FLOAT32)
                        is_absent = lang.bitcast(weights, INT32) == -(2**31)
                        total = lang.fma(lang.select(is_absent, 0.0, row[c]), weights, total)
                self.outputs.store(n * tile.width + column, total)


class _WholeGenerator(_Generator):
    """Transformed inputs and filters are int16. Sums may wrap, since only the outputs must fit."""

    @kernel
    def _transform_inputs(self, scope: Scope, row: Any) -> None:
        self._locate_pixels(scope)
        lanes = math.gcd(2 * self.tile.lanes, self.channels)
        for channel in range(0, self.channels, lanes):
            result = self.inputs + (row * self.channels + channel)
            _separably(
                toom_cook.forward,
                self.transforms,
                lambda n: lang.cast(
                    lang.pointer(self.pixels[n], self.x.dtype).load(channel, lanes), INT16
                ),
                lambda n, x: result.store(self.slots[n] * self.input_stride, x),
            )

    def _outputs(self, scope: Scope, row: Any, panel: Dim) -> None:
        # The gain's odd part has an inverse modulo 2**32, and its even part is a shift.
        gain = math.prod(transform.gain for transform in self.transforms)
        shift = (gain & -gain).bit_length() - 1
        inverse = pow(gain >> shift, -1, 2**32)
        self._transform_products(row, lambda x: x * inverse >> shift)
