"""Find few layers to keep in float32, such that the outputs meet an error budget.

One engine holds both forms of every layer, so trying a choice costs runs and no build. It cannot
see the rounding of what is stored between layers, so a real build has the last word.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from firesteel import dtypes
from firesteel.errors import OptionError
from firesteel.graph import Graph
from firesteel.quantize import analysis, products
from firesteel.quantize.layers import MODEL, spelled
from firesteel.quantize.samples import Run, Samples
from firesteel.quantize.scheme import Scheme, Target

# Ranking takes a run for each layer and sample, and needs fewer samples than a verdict does.
_RANKING_SAMPLES = 8


def tune(
    graph: Graph, scheme: Scheme, target: Target, samples: Samples, budget: float
) -> tuple[list[str], float, float]:
    """The names of the layers to raise, and the errors without that and with it."""
    host, layers = samples.host, analysis.layers_of(graph)
    truths = list(samples.results(host.compile(graph), "tuning"))

    def errors(run: Run, count: int | None = None) -> list[tuple[float, float]]:
        pairs = zip(truths[:count], samples.results(run, "tuning"), strict=False)
        with np.errstate(all="ignore"):
            return [_error(x, y) for ys, xs in pairs for x, y in zip(xs, ys, strict=True)]

    def built(raised: Collection[int]) -> float:
        exceptions = {**scheme.exceptions, **{layers[n].source: MODEL for n in raised}}
        run = host.compile(replace(scheme, exceptions=exceptions).apply(graph, target))
        return max(worst for worst, _ in errors(run))

    if (before := built(())) <= budget:
        return [], before, before
    both, _, fixed = analysis.switched(graph, scheme, target)
    mixed = host.compile(fixed.apply(both, target))

    def switching(is_on: Callable[[int], bool]) -> Run:
        switches = np.array([is_on(n) for n in range(len(layers))], bool)
        return lambda inputs: mixed([*inputs, switches])

    @functools.cache
    def estimate(raised: frozenset[int]) -> float:
        return max(worst for worst, _ in errors(switching(lambda n: n not in raised)))

    def harm(layer: int) -> float:
        return sum(mean for _, mean in errors(switching(layer.__eq__), _RANKING_SAMPLES))

    reduced = [n for n, node in enumerate(layers) if scheme.of(node, target) != MODEL]
    order = sorted(reduced, key=harm, reverse=True)
    raised, more = _fewest(order, lambda some: estimate(frozenset(some)) <= budget), 1
    while (after := built(raised) if raised else before) > budget:
        if not (rest := [n for n in order if n not in raised]):
            raise OptionError(
                f"no choice of layers meets an error budget of {budget:g}: with all of them in "
                f"fp32 the error is {after:.2e}"
            )
        raised, more = raised + rest[:more], more * 2
    return [layers[n].source.name for n in sorted(raised)], before, after


def rules(graph: Graph, scheme: Scheme, target: Target, raised: Sequence[str]) -> dict[str, str]:
    """What a build needs in `layers` to raise just these."""
    nodes = filter(products.is_product, graph.walk())
    given = {x: MODEL if x.source.name in raised else scheme.of(x, target) for x in nodes}
    return spelled(given, raised)


def _fewest(order: Sequence[int], suffices: Callable[[Sequence[int]], bool]) -> list[int]:
    """The shortest start of `order` that suffices, less each layer that it can do without."""
    count = bisect.bisect_left(range(len(order)), True, key=lambda n: suffices(order[:n]))
    raised = list(order[:count])
    for layer in reversed(order[:count]):
        if suffices(fewer := [n for n in raised if n != layer]):
            raised = fewer
    return raised


def _error(actual: np.ndarray, exact: np.ndarray) -> tuple[float, float]:
    """The relative error at its worst, and its mean square. For labels and indices, both are the
    share that differ."""
    if not dtypes.is_float(exact.dtype):
        is_alike = np.shape(actual) == np.shape(exact)
        share = np.count_nonzero(actual != exact) / max(exact.size, 1) if is_alike else math.inf
        return share, share
    actual, exact = actual.astype(float), exact.astype(float)
    gaps = analysis.gaps(actual, exact) / (abs(exact[np.isfinite(exact)]).max(initial=0) or 1)
    return float(gaps.max(initial=0)), float(np.square(gaps).sum() / max(gaps.size, 1))
