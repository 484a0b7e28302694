"""The calibration methods. Each chooses the range that an activation's 256 levels cover.

A new one is a function with `@method`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

_LEVELS = 256
# No method that searches cuts a range to less than this share of it.
_SHARES = np.linspace(1 / 8, 1, 113)


@dataclass(frozen=True)
class Observed:
    """What calibration saw of one activation, after smoothing."""

    layer: str  # The first that reads it.
    lows: np.ndarray  # Each sample's least value.
    highs: np.ndarray  # Each sample's greatest.
    # A histogram of the values but for exact zeros, which any range stores without error.
    counts: np.ndarray
    edges: np.ndarray

    @property
    def centres(self) -> np.ndarray:
        return (self.edges[:-1] + self.edges[1:]) / 2


Method: TypeAlias = Callable[[Observed], tuple[float, float]]
METHODS: dict[str, Method] = {}


def method(function: Method) -> Method:
    METHODS[function.__name__.replace("_", "-")] = function
    return function


@method
def min_max(seen: Observed) -> tuple[float, float]:
    return seen.lows.min(), seen.highs.max()


@method
def moving_average(seen: Observed, decay: float = 0.95) -> tuple[float, float]:
    """Of each sample's least and greatest value. Later samples count for more."""
    weights = decay ** np.arange(len(seen.lows))[::-1]
    return np.average(seen.lows, weights=weights), np.average(seen.highs, weights=weights)


@method
def percentile(seen: Observed, share: float = 99.999) -> tuple[float, float]:
    """Leave out the rarest values at each end."""
    totals = np.cumsum(seen.counts)
    tail = totals[-1] * (1 - share / 100)
    first, last = np.searchsorted(totals, tail, "right"), np.searchsorted(totals, totals[-1] - tail)
    return seen.edges[first], seen.edges[last + 1]


@method
def entropy(seen: Observed) -> tuple[float, float]:
    """The range whose levels diverge least (Kullback-Leibler) from the clipped histogram."""

    def divergence(low: float, high: float) -> float:
        inside = np.flatnonzero((low <= seen.centres) & (seen.centres <= high))
        if len(inside) < _LEVELS or not seen.counts[inside].any():
            return np.inf
        counts = seen.counts[inside].astype(float)
        clipped = counts.copy()
        clipped[0] += seen.counts[: inside[0]].sum()
        clipped[-1] += seen.counts[inside[-1] + 1 :].sum()
        level, used = np.arange(len(inside)) * _LEVELS // len(inside), clipped > 0
        spread = np.bincount(level, counts) / np.maximum(np.bincount(level, used), 1)
        p, q = clipped[used], np.maximum(spread[level][used], 1e-4)
        return float(np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))))

    return _best(seen, divergence)


@method
def least_squares(seen: Observed) -> tuple[float, float]:
    """The range with the least squared error, of rounding and clipping together."""

    def error(low: float, high: float) -> float:
        past = seen.centres - np.clip(seen.centres, low, high)
        return float(seen.counts @ (past**2 + ((high - low) / (_LEVELS - 1)) ** 2 / 12))

    return _best(seen, error)


def _best(seen: Observed, loss: Callable[[float, float], float]) -> tuple[float, float]:
    """Search one end, and then the other."""
    high = min(seen.edges[-1] * _SHARES[::-1], key=lambda high: loss(seen.edges[0], high))
    return min(np.unique(seen.edges[0] * _SHARES), key=lambda low: loss(low, high)), high
