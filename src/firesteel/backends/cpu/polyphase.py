"""A convolution with a large window and few channels, as one with a small window and many.

Cut the input and the output into square cells, and move the pixels of each cell into the channels.
A 9 by 9 window over cells of 4 by 4 pixels is 3 by 3, which suits Winograd, and 3 filters become
48, which fill the vectors. Under a dilated window, a cell's pixels are as far apart as its taps,
and that many cells interleave.
"""

from __future__ import annotations

from dataclasses import dataclass

from firesteel import ops, symbolic
from firesteel.graph import Value
from firesteel.graph.products import Conv, Window
from firesteel.symbolic import Shape


@dataclass(frozen=True)
class Cells:
    """A cell has `side` outputs along each axis with taps, and the inputs that they step over."""

    original: Conv
    side: int

    @property
    def outputs(self) -> list[int]:
        return [self.side if window.size > 1 else 1 for window in self.original.windows]

    @property
    def inputs(self) -> list[int]:
        return [n * w.stride for n, w in zip(self.outputs, self.original.windows, strict=True)]

    @property
    def gaps(self) -> list[int]:
        """Between the pixels of a cell. Where it is more than 1, the stride must be 1."""
        return [window.dilation if window.size > 1 else 1 for window in self.original.windows]

    @property
    def conv(self) -> Conv:
        sides = zip(self.original.windows, self.inputs, strict=True)
        sizes = [-(-(w.size + n - w.stride) // n) for w, n in sides]
        return Conv(tuple(Window(n, 1, gap) for n, gap in zip(sizes, self.gaps, strict=True)))

    def input_shape(self, shape: Shape) -> Shape:
        steps = zip(self.original.places(shape), self.outputs, self.conv.windows, strict=True)
        cells = [
            (symbolic.ceil_div(places, n * w.dilation) + w.size - 1) * w.dilation
            for places, n, w in steps
        ]
        return (shape[0], shape[1] * symbolic.product(self.inputs), *cells)

    def gather_input(self, x: Value) -> Value:
        shape = self.input_shape(x.shape)
        before = [window.before for window in self.original.windows]
        sizes = zip(shape[2:], self.inputs, x.shape[2:], before, strict=True)
        after = [
            symbolic.maximum(cells * n - extent - first, 0) for cells, n, extent, first in sizes
        ]
        sample, channel, *cell = symbolic.axes(shape)
        *phase, own = symbolic.unflatten(channel, (*self.inputs, x.shape[1]))
        parts = zip(cell, self.inputs, phase, self.gaps, strict=True)
        pixel = [(at // gap * n + p) * gap + at % gap for at, n, p, gap in parts]
        return ops.view(ops.pad(x, (0, 0, *before), (0, 0, *after)), shape, (sample, own, *pixel))

    def spread_filters(self, w: Value) -> Value:
        """A shifted copy of each filter for each pixel of a cell. The gaps are -0.0, which the
        Winograd kernel does not multiply, so a NaN reaches only the outputs that it should."""
        windows, taps = self.original.windows, [window.size for window in self.conv.windows]
        counts = (
            symbolic.product(self.outputs) * w.shape[0],
            symbolic.product(self.inputs) * w.shape[1],
        )
        filter, channel, *tap = symbolic.axes((*counts, *taps))
        *shift, own_filter = symbolic.unflatten(filter, (*self.outputs, w.shape[0]))
        *phase, own_channel = symbolic.unflatten(channel, (*self.inputs, w.shape[1]))
        room = [n * count for n, count in zip(self.inputs, taps, strict=True)]
        parts = zip(room, tap, self.inputs, phase, shift, windows, strict=True)
        source = [first + t * n + p - s * window.stride for first, t, n, p, s, window in parts]
        padded = ops.pad(w, (0, 0, *room), (0, 0, *room), -0.0)
        return ops.view(padded, (*counts, *taps), (own_filter, own_channel, *source))

    def scatter_output(self, y: Value, shape: Shape) -> Value:
        sample, filter, *pixel = symbolic.axes(shape)
        parts = list(zip(pixel, self.outputs, self.gaps, strict=True))
        cell = [at // (gap * n) * gap + at % gap for at, n, gap in parts]
        phase = [at // gap % n for at, n, gap in parts]
        channel = symbolic.flatten((*phase, filter), (*self.outputs, shape[1]))
        return ops.view(y, shape, (sample, channel, *cell))


@dataclass(frozen=True)
class Runs:
    """The taps along the last axis, as channels. Where the channels come last they already are one
    run of memory, so only padding takes a copy. That leaves a volume two axes to transform."""

    original: Conv

    outputs = (1,)

    @property
    def conv(self) -> Conv:
        return Conv((*self.original.windows[:-1], Window(1)))

    def input_shape(self, shape: Shape) -> Shape:
        last = self.original.windows[-1]
        return (shape[0], last.size * shape[1], *shape[2:-1], last.count(shape[-1]))

    def gather_input(self, x: Value) -> Value:
        last, shape, others = (
            self.original.windows[-1],
            self.input_shape(x.shape),
            [0] * (x.rank - 1),
        )
        sample, channel, *pixel, place = symbolic.axes(shape)
        tap, own = symbolic.unflatten(channel, (last.size, x.shape[1]))
        padded = ops.pad(x, [*others, last.before], [*others, last.after])
        return ops.view(padded, shape, (sample, own, *pixel, last.source(place, tap) + last.before))

    def spread_filters(self, w: Value) -> Value:
        shape = (w.shape[0], w.shape[-1] * w.shape[1], *w.shape[2:-1], 1)
        return ops.reshape(ops.move_axis(w, -1, 1), shape)

    def scatter_output(self, y: Value, shape: Shape) -> Value:
        return y
