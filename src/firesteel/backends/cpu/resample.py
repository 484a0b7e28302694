"""The kernel that converts and resizes pictures. A task is a band of one result's rows.

The horizontal pass has a source row in each lane, so its taps are whole vectors and nothing is
gathered. Only such a strip of rows, and the band's share of the narrowed picture, is ever floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from firesteel import lang, symbolic
from firesteel.backends.cpu import arithmetic
from firesteel.backends.cpu.elements import Scope, buffer
from firesteel.backends.cpu.epilogue import Epilogue
from firesteel.backends.cpu.targets import Target
from firesteel.backends.cpu.transposing import transposed
from firesteel.dtypes import FLOAT32, INT32
from firesteel.format.pictures import FORMATS, Column, PixelFormat
from firesteel.graph.resample import LUMA, Resample
from firesteel.lang import Number, Pointer, Registers, kernel, parallel, unroll
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# Neighbouring bands both narrow the rows between them, and a taller one leaves the cache.
_BAND = 32
# Vectors of each channel in the vertical pass: with three channels, enough to hide the latency.
_VECTORS = 2


def generate(spec: Kernel, target: Target) -> Dim:
    generator = _Generator(spec, target)
    generator.tasks()
    count, _, height, width = generator.shape
    return count * (symbolic.product(generator.resample.largest) + 4 * height * width)


class _Taps:
    """One picture's taps along one axis."""

    def __init__(self, scope: Scope, operands: Sequence[Strided], picture: Dim) -> None:
        self.positions, self.weights = (scope.pointer(x, (picture, 0, 0)) for x in operands[:2])
        self.count = scope.pointer(operands[2], (picture,))[0]
        self.stride = lang.number(operands[0].shape[2])

    def first(self, place: Any) -> Number:
        return self.positions[self.stride * place]

    def last(self, place: Any) -> Number:
        return self.positions[self.stride * place + self.count - 1]


class _Generator:
    def __init__(self, spec: Kernel, target: Target) -> None:
        assert isinstance(spec.primitive, Resample)
        self.resample, self.scope = spec.primitive, Scope(target)
        self.lanes = lanes = target.lanes(FLOAT32)
        self.operands = [x for x in spec.operands if isinstance(x, Strided)]
        (count, height, taps), width = self.operands[3].shape, self.operands[6].shape[1]
        self.channels = len(self.resample.order)
        self.shape = count, self.channels, height, width
        self.position = symbolic.axes(self.shape, "at")
        self.epilogue = Epilogue(spec, self.position, self.position[3], lanes)
        place = self.epilogue.place
        form = symbolic.affine(place.indices[0], [self.position[1], self.position[3]])
        is_last = form is not None and form[1] == (1, self.channels)
        self.is_interleaved = is_last and self.channels > 1 and not place.operands
        source = _round_up(self.resample.largest[1] + 1, lanes)
        # An odd number of vectors, so that the rows of a strip do not share their cache sets.
        self.word_pitch = _round_up(source, 2 * lanes) + lanes
        self.pitch = _round_up(width, _VECTORS * lanes)
        self.words = lang.scratch(INT32, lanes * self.word_pitch)
        self.strip = lang.scratch(FLOAT32, source * self.channels * lanes)
        slots = symbolic.minimum(_BAND * taps, self.resample.largest[0]) + lanes
        self.narrowed = lang.scratch(FLOAT32, slots * self.channels * self.pitch)
        self.tile = lang.local(FLOAT32, self.channels * lanes * max(lanes, _VECTORS))

    @kernel
    def tasks(self) -> None:
        count, _, height, _ = self.shape
        picture, extents = self.position[0], (count, symbolic.ceil_div(height, _BAND))
        task = symbolic.index("task", symbolic.product(extents))
        which, band = symbolic.unflatten(task, extents)
        work = self._resize if self.resample.resizes else self._convert
        for number in parallel(symbolic.product(extents)):
            here = self.scope.at({task: number})
            here = here.at({picture: here.size(which)})
            top = lang.number(here.size(band * _BAND))
            entry = here.pointer(self.operands[1], (picture, 0))
            work(here, entry, top, lang.minimum(top + _BAND, height))

    @kernel
    def _convert(self, here: Scope, entry: Pointer, top: Number, bottom: Number) -> None:
        width, odd = self.shape[3], entry[Column.LEFT] & 1
        for row in range(top, bottom):
            left = entry[Column.LEFT] - odd
            self._read(here, entry, entry[Column.TOP] + row, left, odd + width, self.words)
            for x in range(0, width, self.lanes):
                colours = self._colours(self.words.load(odd + x, self.lanes))
                self._finish(here, row, x, [[colour] for colour in colours])

    @kernel
    def _resize(self, here: Scope, entry: Pointer, top: Number, bottom: Number) -> None:
        down, across = (_Taps(here, self.operands[n : n + 3], self.position[0]) for n in (3, 6))
        first, last = down.first(top), down.last(bottom - 1)
        # A filter that skips rows has a slot for each tap, and any other one for each row.
        skips = (bottom - top) * down.count < last + 1 - first
        slots = lang.select(skips, (bottom - top) * down.count, last + 1 - first)
        left = (entry[Column.LEFT] + across.first(0)) & -2
        length = entry[Column.LEFT] + across.last(self.shape[3] - 1) + 1 - left
        for start in range(0, slots, self.lanes):
            for lane in range(lang.minimum(slots - start, self.lanes)):
                slot = lang.number(start + lane)
                row = first + slot
                if skips:
                    tap = (top + slot // down.count) * down.stride + slot % down.count
                    row = down.positions[tap]
                words = self.words + lane * self.word_pitch
                self._read(here, entry, entry[Column.TOP] + row, left, length, words)
            self._turn(length)
            self._narrow(across, entry[Column.LEFT] - left, start)
        for row in range(top, bottom):
            self._shorten(here, down, row, skips, (row - top) * down.count, first)

    @kernel
    def _read(
        self, here: Scope, entry: Pointer, row: Any, left: Number, length: Number, words: Pointer
    ) -> None:
        """Part of a row, as a word of red, green and blue for each pixel. `left` is even, as a pair
        of pixels shares its chroma."""
        memory = here.pointer(self.operands[0], (0,))
        matrix = here.pointer(self.operands[2], (self.position[0], 0, 0))
        whole = length // self.lanes * self.lanes
        for code, layout in enumerate(FORMATS.values()):
            if entry[Column.FORMAT] == code:
                weights = [matrix[n] for n in unroll(12)]
                planes = [
                    memory
                    + entry[Column.START + 2 * n]
                    + (row >> bool(n)) * entry[Column.PITCH + 2 * n]
                    + (left >> bool(n)) * step
                    for n, step in enumerate(layout.steps)
                ]
                for x in range(0, whole, self.lanes):
                    words.store(x, _words(layout, planes, weights, x, self.lanes))
                for x in range(whole, length):
                    words[x] = _words(layout, planes, weights, x, 1)

    @kernel
    def _turn(self, length: Number) -> None:
        """From rows of words to columns of floats. Spare lanes hold any bytes, and are not used."""
        lanes = self.lanes
        for x in range(0, length, lanes):
            rows = [self.words.load(x + n * self.word_pitch, lanes) for n in unroll(lanes)]
            for n, words in enumerate(transposed(rows)):
                for c, colour in enumerate(self._colours(words)):
                    self.strip.store(((x + n) * self.channels + c) * lanes, colour)

    def _colours(self, words: Number) -> list[Number]:
        colours = [lang.cast(words >> 8 * c & 255, FLOAT32) for c in range(3)]
        if self.channels > 1:
            return [colours[c] for c in self.resample.order]
        red, green, blue = (colour * share for colour, share in zip(colours, LUMA, strict=True))
        return [_rounded(red + green + blue)]

    @kernel
    def _narrow(self, across: _Taps, shift: Number, slot: Any) -> None:
        """The horizontal pass, from the strip to as many slots."""
        lanes, channels = self.lanes, self.channels
        strip = self.strip + shift * (channels * lanes)
        for x in range(0, self.pitch, lanes):
            for n in range(0, lanes, 2):
                sums = Registers((2, channels), lang.splat(0.0, lanes))
                rows = [lang.minimum(x + n + k, self.shape[3] - 1) * across.stride for k in (0, 1)]
                for tap in range(across.count):
                    for k, row in enumerate(rows):
                        column = strip + across.positions[row + tap] * (channels * lanes)
                        weight = across.weights[row + tap]
                        for c in unroll(channels):
                            sums[k, c] = lang.fma(column.load(c * lanes, lanes), weight, sums[k, c])
                for k in unroll(2):
                    for c in unroll(channels):
                        total = _rounded(sums[k, c]) if self.resample.rounds_between else sums[k, c]
                        self.tile.store((c * lanes + n + k) * lanes, total)
            for channel in range(channels):
                square = [
                    self.tile.load((channel * lanes + n) * lanes, lanes) for n in unroll(lanes)
                ]
                for n, line in enumerate(transposed(square)):
                    self.narrowed.store(((slot + n) * channels + channel) * self.pitch + x, line)

    @kernel
    def _shorten(
        self, here: Scope, down: _Taps, row: Any, skips: Number, slot: Any, first: Number
    ) -> None:
        """The vertical pass, for one row of the result."""
        lanes, channels, width = self.lanes, self.channels, _VECTORS * self.lanes
        for x in range(0, self.shape[3], width):
            sums = Registers((channels, _VECTORS), lang.splat(0.0, lanes))
            for tap in range(down.count):
                at = row * down.stride + tap
                source = lang.select(skips, slot + tap, down.positions[at] - first)
                line, weight = (
                    self.narrowed + source * (channels * self.pitch) + x,
                    down.weights[at],
                )
                for c in unroll(channels):
                    for n in unroll(_VECTORS):
                        part = line.load(c * self.pitch + n * lanes, lanes)
                        sums[c, n] = lang.fma(part, weight, sums[c, n])
            results = [[_rounded(sums[c, n]) for n in unroll(_VECTORS)] for c in unroll(channels)]
            self._finish(here, row, x, results)

    @kernel
    def _finish(self, here: Scope, row: Any, x: Any, results: list[list[Number]]) -> None:
        """Hand some vectors of each channel to the epilogue."""
        width = len(results[0]) * self.lanes
        scopes = [
            here.at({self.position[1]: c, self.position[2]: row}) for c in unroll(self.channels)
        ]
        if self.is_interleaved and lang.number(self.shape[3] - x) >= width:
            for n, colours in enumerate(zip(*results, strict=True)):
                self._store_pixels(scopes, x + n * self.lanes, colours)
        else:
            for c, vectors in enumerate(results):
                self.tile.store(c * width, lang.join(vectors))
            rows = [(scope, (self.tile + c * width).load) for c, scope in enumerate(scopes)]
            self.epilogue.finish(rows, x, width)

    def _store_pixels(self, scopes: Sequence[Scope], x: Any, colours: Sequence[Number]) -> None:
        """With channels last, each channel by itself would be stored an element at a time."""
        epilogue, place, lanes, vectors = self.epilogue, self.epilogue.place, self.lanes, []
        scopes = [scope.along(self.position[3], x, lanes) for scope in scopes]
        for scope, colour in zip(scopes, colours, strict=True):
            scope.values.update(dict.fromkeys(epilogue.results, colour))
            bits = arithmetic.to_memory(scope.value(epilogue.value), place.dtype, scope.target)
            vectors.append(lang.splat(bits, lanes))
        planar = lang.join(vectors)
        picks = [c * lanes + n for n in range(lanes) for c in range(self.channels)]
        pixels = lang.shuffle(planar, planar, picks)
        buffer(place.detail, place.dtype).store(scopes[0].size(place.indices[0]), pixels)


def _round_up(size: Dim, unit: int) -> Dim:
    return symbolic.ceil_div(size, unit) * unit


def _rounded(x: Number) -> Number:
    return lang.minimum(lang.maximum(lang.unary("floor", x + 0.5), 0.0), 255.0)


def _words(
    layout: PixelFormat, planes: Sequence[Pointer], matrix: Sequence[Number], x: Any, lanes: int
) -> Number:
    """Some pixels from `x` on, with red in the low byte. Several begin at an even one."""

    def pick(plane: int, offsets: Sequence[int]) -> Number:
        step, shift = layout.steps[plane], bool(plane)
        raw = planes[plane].load((x >> shift) * step, max(lanes >> shift, 1) * step)
        picks = [(n >> shift) * step + offset for n in range(lanes) for offset in offsets]
        if raw.lanes == 1 or len(picks) == 1:
            return lang.splat(raw[picks[0]], len(picks))
        return lang.shuffle(raw, raw, picks)

    if not layout.is_yuv:
        offsets = [byte for _, byte in layout.channels]
        return lang.reinterpret(pick(0, [*offsets, offsets[-1]]), INT32)
    y, u, v = (lang.cast(pick(plane, [byte]), FLOAT32) for plane, byte in layout.channels)
    words: Any = 0
    for c, terms in enumerate(([(v, 2)], [(u, 1), (v, 2)], [(u, 1)])):
        total = lang.fma(y, matrix[4 * c], matrix[4 * c + 3] + 0.5)
        for chroma, n in terms:
            total = lang.fma(chroma, matrix[4 * c + n], total)
        words = lang.minimum(lang.maximum(lang.cast(total, INT32), 0), 255) << 8 * c | words
    return words
