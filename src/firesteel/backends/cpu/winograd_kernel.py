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

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic, toom_cook
from firesteel.backends.cpu.elements import Scope
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.targets import Target
from firesteel.backends.cpu.toom_cook import Transform
from firesteel.backends.cpu.winograd import WinogradConv, input_lanes, patch_counts
from firesteel.backends.cpu.winograd_products import DeferredProducts, Products
from firesteel.backends.program import THREADS
from firesteel.dtypes import FLOAT32, INT16, INT32, INT64
from firesteel.lang import Number, Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# A patch is computed directly if an input is 2**8 times the largest that some output sees, or if
# a transform could overflow. Both are compared on the bits of magnitudes.
_SPREAD_BITS = 8 << 23
_HUGE_BITS = (127 + 90) << 23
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
    outer, inner = toom_cook.two_axes(transforms)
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
        self.x, *filters = (x for x in spec.operands if isinstance(x, Strided))
        self.filters_in, self.plain = filters[0], filters[-1]
        self.scope, self.transforms = Scope(target), primitive.transforms
        self.points = len(primitive.filters)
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
        kind = DeferredProducts if primitive.defers_filters else Products
        self.block = kind(primitive, self.filters_in, self.channels, self.patches, target)
        self.is_unsafe = lang.scratch(INT64, self.block.rows)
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
        blocks = symbolic.ceil_div(tiles, self.block.tiles * for_all) * for_all
        extents = (symbolic.minimum(blocks, tiles), *panels)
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
                    self._transform_inputs(here.at({self.patch: first + n}), count, n)
            filters = self._panel(here, self.filters_in, panel)
            self.block.multiply(
                filters, count, lambda n: self._prefetch(here.at({self.patch: first + n}), panel)
            )
            for n in range(count):
                self._finish(here.at({self.patch: first + n}), n, panel)

    def _panel(self, scope: Scope, filters: Strided, panel: Dim) -> Pointer:
        return scope.pointer(filters, (self.group, panel, *[0] * (len(filters.shape) - 2)))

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
    def _transform_inputs(self, scope: Scope, count: Number, row: Any) -> None:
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

            def read(n: int) -> Number:
                x = lang.pointer(self.pixels[n], FLOAT32).load(channel, lanes)
                which = witnesses.index(n) if n in witnesses else len(witnesses) + n % 2
                largest[which] = lang.maximum(largest[which], lang.bitcast(x, INT32) & 0x7FFFFFFF)
                return x

            def write(n: int, x: Number) -> None:
                self.block.input(count, row, channel, n).store(0, x)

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
    def _outputs(self, scope: Scope, row: Any, panel: Dim) -> None:
        if self.is_unsafe[row]:
            self._directly(scope, self._panel(scope, self.plain, panel))
        else:
            self._transform_products(row, lambda x: x)

    @kernel
    def _transform_products(self, row: Any, scaled: Callable[[Number], Number]) -> None:
        width, lanes = self.tile.width, self.tile.lanes
        for column in range(0, width, lanes):
            _separably(
                toom_cook.backward,
                self.transforms,
                lambda n: self.block.product(row, column, n),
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
                        bits = filters.load(self.block.plain(t, c, column), tile.lanes)
                        narrow = arithmetic.from_memory(bits, tile.dot.right, scope.target)
                        weights = lang.cast(narrow, FLOAT32)
                        is_absent = lang.bitcast(weights, INT32) == -(2**31)
                        total = lang.fma(lang.select(is_absent, 0.0, row[c]), weights, total)
                self.outputs.store(n * tile.width + column, total)


class _WholeGenerator(_Generator):
    """Transformed inputs and filters are int16. Sums may wrap, since only the outputs must fit."""

    @kernel
    def _transform_inputs(self, scope: Scope, count: Number, row: Any) -> None:
        self._locate_pixels(scope)
        lanes = math.gcd(2 * self.tile.lanes, self.channels)
        for channel in range(0, self.channels, lanes):
            _separably(
                toom_cook.forward,
                self.transforms,
                lambda n: lang.cast(
                    lang.pointer(self.pixels[n], self.x.dtype).load(channel, lanes), INT16
                ),
                lambda n, x: self.block.input(count, row, channel, n).store(0, x),
            )

    def _outputs(self, scope: Scope, row: Any, panel: Dim) -> None:
        # The gain's odd part has an inverse modulo 2**32, and its even part is a shift.
        gain = math.prod(transform.gain for transform in self.transforms)
        shift = (gain & -gain).bit_length() - 1
        inverse = pow(gain >> shift, -1, 2**32)
        self._transform_products(row, lambda x: x * inverse >> shift)
