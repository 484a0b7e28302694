"""Watch a model run on samples, and choose how each activation becomes bytes."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from firesteel import ops
from firesteel.errors import DataError, OptionError
from firesteel.graph import Graph, Node, Value, building, prune
from firesteel.graph.products import Conv
from firesteel.quantize import cache, products
from firesteel.quantize.int8 import Encoding
from firesteel.quantize.methods import METHODS, Method, Observed
from firesteel.quantize.samples import Host, Run, Samples

_BINS = 2048
_LEAST_WEIGHT = 1e-6
# The range of an activation that was zero in every sample, and so may not be zero for ever.
_UNSEEN = (-1.0, 1.0)


@dataclass(frozen=True)
class Calibrator:
    """What `build` takes as `calibration`, when the data alone is not enough to say."""

    data: Any = None  # An iterable of inputs, or a folder with a file for each sample.
    method: str | Method = "percentile"
    cache: str | os.PathLike[str] | None = None  # Read if it is there, and written if it is not.
    # How much of the difference between channels moves from activations into weights, from 0 to 1.
    smoothing: float = 0.5
    bias_correction: bool = True

    def __post_init__(self) -> None:
        if not callable(self.method) and self.method not in list(METHODS):
            known = ", ".join(METHODS)
            raise OptionError(
                f"there is no calibration method {self.method!r}. Use one of: {known}"
            )
        if not isinstance(self.smoothing, Real) or not 0 <= self.smoothing <= 1:
            raise OptionError(f"smoothing must be from 0 to 1, not {self.smoothing!r}")
        if not isinstance(self.cache, str | os.PathLike | None):
            raise OptionError(f"cache must be a path, not {self.cache!r}")

    @staticmethod
    def of(given: Any) -> Calibrator:
        if isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".json":
            return Calibrator(cache=given)
        return given if isinstance(given, Calibrator) else Calibrator(given)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "method": self.method if isinstance(self.method, str) else "custom",
            "smoothing": float(self.smoothing),
            "bias_correction": bool(self.bias_correction),
        }


def sites(graph: Graph) -> list[list[Node]]:
    """The products that read each activation, outside branches and loops."""
    found: dict[tuple[Value, int], list[Node]] = {}
    for node in filter(products.has_weights, graph.nodes):
        x = node.inputs[0]
        found.setdefault((x, products.channel_axis(node.primitive, x)), []).append(node)
    return list(found.values())


def activations(graph: Graph, readers: Sequence[Node], first: Sequence[Value] = ()) -> Graph:
    """The graph that gives some values, and then each reader's activation with channels last."""
    with building(Graph(graph.inputs, list(graph.nodes), list(first))) as watched:
        for node in readers:
            x = node.inputs[0]
            watched.outputs.append(ops.move_axis(x, products.channel_axis(node.primitive, x), -1))
    return prune(watched)


def calibrate(
    graph: Graph, model: cache.Fingerprint, calibrator: Calibrator, host: Host
) -> dict[str, Encoding]:
    """The encoding of each product's activation, by its name."""
    groups, path = sites(graph), calibrator.cache
    if path is not None and (calibrator.data is None or os.access(path, os.F_OK)):
        channels = {n.source.name: _channels(n) for nodes in groups for n in nodes}
        settings, is_same, encodings = cache.read(path, model, channels)
        if calibrator.data is None and not is_same:
            warnings.warn(
                f"{os.fspath(path)!r} is from another release, which imports this model otherwise. "
                "It is used, but if the model has changed too, delete it and calibrate again",
                stacklevel=1,
            )
        is_current = settings == calibrator.settings and isinstance(calibrator.method, str)
        if calibrator.data is None or (is_same and is_current):
            return encodings
    if calibrator.data is None:
        raise OptionError(
            "int8 needs calibration: give some tens of typical inputs, or a cache file. "
            "int16 needs none"
        )
    with Samples(calibrator.data, graph, host) as samples:
        found = _measure(graph, groups, calibrator, samples) if groups else []
    encodings = {n.source.name: x for nodes, x in zip(groups, found, strict=True) for n in nodes}
    if path is not None:
        cache.write(path, model, calibrator.settings, encodings)
    return encodings


def _channels(node: Node) -> int:
    groups: int = getattr(node.primitive, "groups", 1)
    w = node.inputs[1]
    return groups * int(w.shape[products.summed_axes(node.primitive, w)[0]])


def _measure(
    graph: Graph, groups: Sequence[Sequence[Node]], calibrator: Calibrator, samples: Samples
) -> list[Encoding]:
    """The first pass finds the smoothing and the bounds, which the second needs for its bins."""
    run = samples.host.compile(activations(graph, [nodes[0] for nodes in groups]))
    watchers = [_Watcher(nodes) for nodes in groups]
    _each(samples, run, [w.bound for w in watchers], "calibrating, 1 of 2")
    for watcher in watchers:
        watcher.smooth(calibrator.smoothing)
    if not any(any(watcher.span) for watcher in watchers):
        raise DataError("every sample is all zeros where it reaches a layer, which gives no range")
    _each(samples, run, [w.count for w in watchers], "calibrating, 2 of 2")
    return [watcher.encoding(calibrator) for watcher in watchers]


def _each(samples: Samples, run: Run, watchers: Sequence[Any], stage: str) -> None:
    def show(inputs: Sequence[np.ndarray]) -> None:
        for watch, x in zip(watchers, run(inputs), strict=True):
            if x.size:
                watch(x.reshape(-1, x.shape[-1]))

    with np.errstate(all="ignore"):
        for _ in samples.results(show, stage):
            pass


class _Watcher:
    """The statistics of one activation. Their size does not depend on the samples' sizes."""

    def __init__(self, readers: Sequence[Node]) -> None:
        self.readers, channels = readers, _channels(readers[0])
        self.least, self.greatest, self.sums = np.zeros((3, channels))
        self.rows, self.smoothing = 0, np.ones(1)
        self.lows, self.highs = list[float](), list[float]()
        self.counts = np.zeros(_BINS, np.int64)

    def bound(self, x: np.ndarray) -> None:
        self.least = np.minimum(self.least, x.min(0))
        self.greatest = np.maximum(self.greatest, x.max(0))
        self.sums, self.rows = self.sums + x.sum(0, np.float64), self.rows + len(x)
        if not np.isfinite(self.sums).all():
            raise DataError(f"NaN or infinity reaches {self.readers[0].source}")

    def smooth(self, strength: float) -> None:
        """Channels shrink toward the median, and further where their weights are small. None
        grows, since one that the samples happened to leave quiet must keep its room."""
        if not self.rows:
            raise DataError(f"every sample leaves the input of {self.readers[0].source} empty")
        largest = np.maximum(-self.least, self.greatest)
        if strength and largest.any():
            excess = np.maximum(_over_median(largest), 1)
            weights = _over_median(np.max([_largest_weights(n) for n in self.readers], 0))
            factors = excess**strength / np.maximum(weights, _LEAST_WEIGHT) ** (1 - strength)
            self.smoothing = cache.short(factors.clip(1, excess.clip(max=cache.MOST_SMOOTHING)))

    @property
    def span(self) -> tuple[float, float]:
        return (self.least / self.smoothing).min(), (self.greatest / self.smoothing).max()

    def count(self, x: np.ndarray) -> None:
        (low, high), smooth = self.span, x / self.smoothing.astype(np.float32)
        self.lows.append(float(smooth.min()))
        self.highs.append(float(smooth.max()))
        if high > low:
            places = smooth / np.float32(high - low) * _BINS - np.float32(
                low / (high - low) * _BINS
            )
            bins = places.astype(np.intp).clip(0, _BINS - 1).ravel()
            self.counts += np.bincount(bins, minlength=_BINS)
            if zeros := np.count_nonzero(x == 0):
                self.counts[bins[np.argmax(x == 0)]] -= zeros

    def encoding(self, calibrator: Calibrator) -> Encoding:
        low, high = self.span
        if not self.counts.any():
            low, high = _UNSEEN
        else:
            method = calibrator.method
            name, edges = self.readers[0].source.name, np.linspace(low, high, _BINS + 1)
            seen = Observed(name, np.array(self.lows), np.array(self.highs), self.counts, edges)
            low, high = _checked(
                (METHODS[method] if isinstance(method, str) else method)(seen), name
            )
        means = cache.short(self.sums / self.rows) if calibrator.bias_correction else np.empty(0)
        return Encoding(min(low, 0.0), max(high, 0.0), self.smoothing, means)


def _over_median(x: np.ndarray) -> np.ndarray:
    return x / np.median(x[x > 0]) if (x > 0).any() else np.ones_like(x)


def _largest_weights(node: Node) -> np.ndarray:
    """For each channel of the activation, beside the largest weight of the same output."""
    w = np.abs(np.nan_to_num(np.asarray(node.inputs[1].data)))
    w = w.reshape(*w.shape[:2], -1).max(2) if isinstance(node.primitive, Conv) else w.T
    w = w / np.maximum(w.max(1, keepdims=True), np.finfo(np.float32).tiny)
    return w.reshape(getattr(node.primitive, "groups", 1), -1, w.shape[1]).max(1).ravel()


def _checked(answer: Any, name: str) -> tuple[float, float]:
    ends = list(answer) if isinstance(answer, tuple | list | np.ndarray) else []
    are_numbers = len(ends) == 2 and all(isinstance(x, Real) and math.isfinite(x) for x in ends)
    if not are_numbers or ends[0] > ends[1] or not any(ends):
        raise OptionError(
            f"a calibration method must give finite (low, high), not both 0, but for {name!r} it "
            f"gave {answer!r}"
        )
    return float(ends[0]), float(ends[1])
