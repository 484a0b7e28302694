"""A convolution with a large window and few channels, as one with a small window and many.

Cut the input and the output into square cells, and move the pixels of each cell into the channels.
A 9 by 9 window over cells of 4 by 4 pixels is 3 by 3, which suits Winograd, and 3 filters become
48, which fill the vectors. Under a dilated window, a cell's pixels are as far apart as its taps,
and that many cells interleave.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from firesteel import ops, symbolic
from firesteel.graph import Value
from firesteel.graph.products import Conv, Window
from firesteel.symbolic import Shape


@dataclass(frozen=True)
class Cells:
    """A cell has `side` outputs along each axis with taps, and the inputs that they step over."""

    original: Conv
    side: int
    keeps_last_axis: bool = False

    @property
    def windows(self) -> tuple[Window, ...]:
        """What the cells take over."""
        *others, last = self.original.windows
        return (*others, Window(1) if self.keeps_last_axis else last)

    @property
    def outputs(self) -> list[int]:
        return [self.side if window.size > 1 else 1 for window in self.windows]

    @property
    def inputs(self) -> list[int]:
        return [n * w.stride for n, w in zip(self.outputs, self.windows, strict=True)]

    @property
    def gaps(self) -> list[int]:
        """Between the pixels of a cell. Where it is more than 1, the stride must be 1."""
        return [window.dilation if window.size > 1 else 1 for window in self.windows]

    @property
    def _over_cells(self) -> list[Window]:
        sides = zip(self.windows, self.inputs, self.gaps, strict=True)
        return [Window(-(-(w.size + n - w.stride) // n), 1, gap) for w, n, gap in sides]

    @property
    def conv(self) -> Conv:
        *others, last = self._over_cells
        return Conv((*others, self.original.windows[-1] if self.keeps_last_axis else last))

    def input_shape(self, shape: Shape) -> Shape:
        steps = zip(Conv(self.windows).places(shape), self.outputs, self._over_cells, strict=True)
        cells = [
            (symbolic.ceil_div(places, n * w.dilation) + w.size - 1) * w.dilation
            for places, n, w in steps
        ]
        return (shape[0], shape[1] * symbolic.product(self.inputs), *cells)

    def gather_input(self, x: Value) -> Value:
        shape = self.input_shape(x.shape)
        before = [window.before for window in self.windows]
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
        windows, taps = self.windows, [window.size for window in self.conv.windows]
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


@dataclass(frozen=True)
class RunsOfCells:
    """Cells along the other axes, and runs along the last. A first layer's few channels then fill
    several vectors, and the transforms of one axis are short."""

    original: Conv
    side: int

    @property
    def _cells(self) -> Cells:
        return Cells(self.original, self.side, keeps_last_axis=True)

    @property
    def _runs(self) -> Runs:
        return Runs(self._cells.conv)

    @property
    def outputs(self) -> list[int]:
        return self._cells.outputs

    @property
    def conv(self) -> Conv:
        return self._runs.conv

    def input_shape(self, shape: Shape) -> Shape:
        return self._runs.input_shape(self._cells.input_shape(shape))

    def gather_input(self, x: Value) -> Value:
        return self._runs.gather_input(self._cells.gather_input(x))

    def spread_filters(self, w: Value) -> Value:
        return self._runs.spread_filters(self._cells.spread_filters(w))

    def scatter_output(self, y: Value, shape: Shape) -> Value:
        return self._cells.scatter_output(y, shape)


Form: TypeAlias = Cells | Runs | RunsOfCells
