"""The matrices of Winograd's minimal filtering, for one axis, and code that multiplies by them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firesteel import lang
from firesteel.lang import Number

# The finite points at which polynomials are evaluated. Those for 6 inputs are exact in binary, and
# near enough to 1 to give a quarter of the error that the usual 1 and 2 do.
_POINTS = {
    1: (),
    4: (0.0, 1.0, -1.0),
    6: (0.0, 0.625, -0.625, 1.5, -1.5),
    8: (0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -2.0),
}
_WHOLE_POINTS = {1: (), 4: (0.0, 1.0, -1.0), 6: (0.0, 1.0, -1.0, 2.0, -2.0)}


@dataclass(frozen=True)
class Transform:
    """F(outputs, taps): that many outputs of a filter, from one product for each of its inputs."""

    outputs: int
    taps: int
    # Whether its matrices hold integers, and the outputs are `gain` times too large.
    is_whole: bool = False
    stride: int = 1

    @property
    def inputs(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def phases(self) -> list[Transform]:
        """With a stride, it is the sum of these, each on every so many inputs and taps."""
        counts = (len(range(first, self.taps, self.stride)) for first in range(self.stride))
        return [Transform(self.outputs, taps) for taps in counts]

    @property
    def filters(self) -> list[int]:
        """The row of `for_filters` that each product takes. A lone tap serves every output."""
        if self.stride == 1:
            return [0] * self.inputs if self.taps == 1 else list(range(self.inputs))
        rows: list[int] = []
        for phase in self.phases:
            rows += [max(rows, default=-1) + 1 + row for row in phase.filters]
        return rows

    @property
    def witnesses(self) -> list[int]:
        """A few inputs, of which every output sees at least one. There are two if there can be,
        since the only one could itself be the outlier."""
        last, step = (self.outputs - 1) * self.stride, -(-self.taps // self.stride) * self.stride
        seen = {min(n, last) for n in range(self.taps - 1, self.inputs, step)}
        return sorted(seen | {min(min(seen) + 1, self.inputs - 1)} if len(seen) == 1 else seen)

    @property
    def gain(self) -> int:
        return math.lcm(*map(int, self._divisors)) if self.is_whole else 1

    @functools.cached_property
    def for_inputs(self) -> np.ndarray:
        points = self.points
        roots = [[other for other in points if other != point] for point in points] + [points]
        rows = [np.atleast_1d(np.poly(some))[::-1] for some in roots]
        return np.array([np.pad(row, (0, self.inputs - len(row))) for row in rows])

    @property
    def for_filters(self) -> np.ndarray:
        if self.stride > 1:
            picks = (np.eye(self.taps)[first :: self.stride] for first in range(self.stride))
            return np.vstack([p.for_filters @ x for p, x in zip(self.phases, picks, strict=True)])
        if self.taps == 1:
            return np.ones((1, 1))
        matrix = self.powers(self.taps) * self.scales[:, None]
        return np.rint(matrix) if self.is_whole else matrix

    @property
    def scales(self) -> np.ndarray:
        """With no stride, a transformed filter is its polynomial at a point, times one of these."""
        return np.array([*(self.gain / self._divisors), 1.0])

    @functools.cached_property
    def for_outputs(self) -> np.ndarray:
        # The point at infinity takes its gain here, which keeps the transformed filters small.
        return self.powers(self.outputs).T * [*[1] * len(self.points), self.gain]

    @property
    def points(self) -> tuple[float, ...]:
        """All but the last, which is infinity."""
        return (_WHOLE_POINTS if self.is_whole else _POINTS)[self.inputs]

    @property
    def _divisors(self) -> np.ndarray:
        points = self.points
        return np.array([np.prod([a - b for b in points if b != a]) for a in points])

    def powers(self, count: int) -> np.ndarray:
        """Evaluate a polynomial at each point, and at infinity."""
        finite = np.vander(self.points, count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])


def choices(taps: int, stride: int, most_inputs: int, is_whole: bool) -> list[Transform]:
    """Those with no more than this many inputs in a phase."""
    if taps == 1:
        return [Transform(1, 1, is_whole)]
    longest = -(-taps // stride)
    sizes = [n for n in _POINTS if 1 < longest < n <= most_inputs]
    found = [Transform(n - longest + 1, taps, is_whole, stride) for n in sizes]
    has_points = (all(p.taps == 1 or p.inputs in _POINTS for p in x.phases) for x in found)
    return [] if is_whole and stride > 1 else list(itertools.compress(found, has_points))


def two_axes(transforms: Sequence[Transform]) -> list[Transform]:
    """The outer and the inner of the transforms, which change no more than two axes."""
    return [Transform(1, 1), Transform(1, 1), *(t for t in transforms if t.inputs > 1)][-2:]


def _combine(weights: Sequence[float], values: Sequence[Number]) -> Number:
    kind = float if values[0].dtype.kind == "f" else int
    pairs = [(kind(w), x) for w, x in zip(weights, values, strict=True) if w]
    (weight, total), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, x in rest:
        total = (
            total + x if weight == 1 else total - x if weight == -1 else lang.fma(x, weight, total)
        )
    return total


def forward(transform: Transform, values: Sequence[Number]) -> list[Number]:
    """Transform inputs."""
    if (stride := transform.stride) > 1:
        return [
            x for n, part in enumerate(transform.phases) for x in forward(part, values[n::stride])
        ]
    return list(values) if transform.taps == 1 else _in_pairs(transform.for_inputs, values)


def at_points(transform: Transform, taps: Sequence[Number]) -> list[Number]:
    """Transform filters, all but for their `scales`."""
    if transform.taps == 1:
        return list(taps)
    return _in_pairs(transform.powers(transform.taps), taps, is_fused=False)


def _in_pairs(matrix: np.ndarray, values: Sequence[Number], is_fused: bool = True) -> list[Number]:
    """The rows for two opposite points share their even and odd halves."""
    first, *paired, last = matrix
    results = [_combine(first, values)]
    for plus, minus in zip(paired[::2], paired[1::2], strict=True):
        even = _combine((plus + minus) / 2, values)
        odd = (plus - minus) / 2
        scale = odd[np.flatnonzero(odd)[-1]] if is_fused else 1
        rest = _combine(odd / scale, values)
        results += [_combine((1, sign * scale), (even, rest)) for sign in (1, -1)]
    return [*results, _combine(last, values)]


def backward(transform: Transform, values: Sequence[Number]) -> list[Number]:
    """Transform products into outputs. Even ones need a pair's sum, and odd ones its difference."""
    if transform.stride > 1:
        rest = iter(values)
        parts = [backward(x, list(itertools.islice(rest, x.inputs))) for x in transform.phases]
        return [functools.reduce(Number.__add__, same) for same in zip(*parts, strict=True)]
    if transform.taps == 1:
        return list(values)
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combine((row[0], *row[1:-1:2], row[-1]), (values[0], *halves[n % 2], values[-1]))
        for n, row in enumerate(transform.for_outputs)
    ]
