"""Each layer's error against float32, and the statistics of its result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from firesteel import dtypes, ops
from firesteel.graph import Graph, Node, Source, Value, building, layer, prune
from firesteel.graph.primitives import Map
from firesteel.quantize import calibration, products
from firesteel.quantize.layers import FP32, MODEL
from firesteel.quantize.samples import Samples
from firesteel.quantize.scheme import Scheme, Target

_EXACT = Source("", "the float32 reference")


@dataclass(frozen=True)
class LayerReport:
    """The errors are root mean squares, over that of the float32 result."""

    name: str
    operator: str
    precision: str
    own_error: float  # What the layer loses when its input is exact.
    total_error: float  # With all that the layers before it lost.
    low: float
    high: float
    mean: float
    nans: int
    infinities: int
    clipped: float | None  # The share of an int8 layer's input that is out of its range.


def layers_of(graph: Graph) -> list[Node]:
    return list(filter(products.is_product, graph.nodes))


def switched(graph: Graph, scheme: Scheme, target: Target) -> tuple[Graph, list[Value], Scheme]:
    """A graph that computes each product twice, in float32 and as the scheme says, and those second
    results. One more input says, for each product, whether the layers after it get the second."""
    layers = layers_of(graph)
    name = "".join(x.name for x in graph.inputs) + " switches"
    switches = Value(dtypes.BOOL, (len(layers),), name=name)
    result, seconds = Graph([*graph.inputs, switches], [], list(graph.outputs)), list[Value]()
    for node in graph.nodes:
        if node not in layers:
            result.nodes.append(node)
            continue
        # Nodes made by hand, since a builder would merge the two.
        exact, second = (_twin(node, source) for source in (_EXACT, node.source))
        result.nodes += [exact, second]
        with building(result), layer(_EXACT):
            switch = ops.broadcast_to(switches[len(seconds)], node.outputs[0].shape)
        choice = (switch, *second.outputs, *exact.outputs)
        result.nodes.append(Node(Map("where", dtypes.FLOAT32), choice, _EXACT, node.outputs))
        seconds += second.outputs
    exceptions = {node.source: scheme.of(node, target) for node in layers}
    return result, seconds, replace(scheme, precision=MODEL, exceptions=exceptions)


def _twin(node: Node, source: Source) -> Node:
    twin = Node(node.primitive, node.inputs, source)
    twin.outputs = (Value(*node.outputs[0].type, node=twin),)
    return twin


def _giving(graph: Graph, outputs: Sequence[Value]) -> Graph:
    return prune(Graph(graph.inputs, list(graph.nodes), list(outputs)))


def layer_reports(
    graph: Graph, scheme: Scheme, target: Target, samples: Samples
) -> list[LayerReport]:
    """One for each product outside branches and loops, in running order."""
    if not (layers := layers_of(graph)):
        return []
    results, compile_ = [node.outputs[0] for node in layers], samples.host.compile
    given = [scheme.of(node, target) for node in layers]
    narrow = [node for node, mode in zip(layers, given, strict=True) if mode == "int8"]
    both, seconds, fixed = switched(graph, scheme, target)
    watched = calibration.activations(graph, narrow, results)
    exact = compile_(watched)
    alone = compile_(fixed.apply(_giving(both, seconds), target))
    whole = compile_(scheme.apply(_giving(graph, results), target))
    tallies = {node: _Tally() for node in layers}

    def measure(inputs: Sequence[np.ndarray]) -> None:
        truths, off = exact(inputs), np.zeros(len(layers), bool)
        found = zip(tallies.values(), truths, alone([*inputs, off]), whole(inputs), strict=False)
        for tally, *arrays in found:
            tally.add(*arrays)
        for node, x in zip(narrow, truths[len(layers) :], strict=True):
            tallies[node].clipped += scheme.encodings[node.source.name].clipped(x)
            tallies[node].read += x.size

    with np.errstate(all="ignore"):
        for _ in samples.results(measure, "comparing layers"):
            pass
    return [tallies[node].report(node, mode) for node, mode in zip(layers, given, strict=True)]


@dataclass
class _Tally:
    signal: float = 0
    own: float = 0
    total: float = 0
    low: float = math.inf
    high: float = -math.inf
    sum: float = 0
    finite: int = 0
    nans: int = 0
    infinities: int = 0
    clipped: int = 0
    read: int = 0

    def add(self, exact: np.ndarray, alone: np.ndarray, actual: np.ndarray) -> None:
        self.signal += _squares(exact[np.isfinite(exact)])
        self.own += squared_error(alone, exact)
        self.total += squared_error(actual, exact)
        finite, nans = actual[np.isfinite(actual)], int(np.isnan(actual).sum())
        self.low, self.high = (
            float(finite.min(initial=self.low)),
            float(finite.max(initial=self.high)),
        )
        self.sum, self.finite = self.sum + float(finite.sum(dtype=float)), self.finite + finite.size
        self.nans += nans
        self.infinities += actual.size - finite.size - nans

    def report(self, node: Node, precision: str) -> LayerReport:
        own, total = (math.sqrt(x / (self.signal or 1)) for x in (self.own, self.total))
        mean = self.sum / self.finite if self.finite else math.nan
        return LayerReport(
            node.source.name,
            node.source.operator,
            FP32 if precision == MODEL else precision,
            own,
            total,
            self.low,
            self.high,
            mean,
            self.nans,
            self.infinities,
            self.clipped / self.read if self.read else None,
        )


def _squares(x: np.ndarray) -> float:
    return float(np.square(x, dtype=float).sum())


def gaps(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Each element's error. It is infinite where only one of the two is a NaN or an infinity."""
    if actual.shape != exact.shape:  # A size may follow from the values.
        return np.array([math.inf])
    is_same = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
    errors = np.where(is_same, 0, abs(actual - exact))
    return np.where(np.isnan(errors), math.inf, errors)


def squared_error(actual: np.ndarray, exact: np.ndarray) -> float:
    return _squares(gaps(actual, exact))
