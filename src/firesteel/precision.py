"""`compare_layers` and `tune`: where a reduced precision loses accuracy, and the remedy."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from firesteel import compiler
from firesteel.backends.program import Progress
from firesteel.errors import OptionError
from firesteel.format import container
from firesteel.graph import Graph
from firesteel.quantize import Calibrator, Scheme, Target, analysis, products, tuning
from firesteel.quantize import layers as layer_rules
from firesteel.quantize.analysis import LayerReport
from firesteel.quantize.samples import Samples


@dataclass(frozen=True)
class Tuning:
    """An error is an output's largest difference over its largest float32 value, at its worst."""

    layers: dict[str, str]  # What `build` takes as `layers`: those given, and those raised.
    raised: list[str]
    error_before: float
    error: float

    def save(self, path: str | os.PathLike[str]) -> None:
        with container.replacing(path) as file:
            file.write(f"{json.dumps(self.layers, indent=2)}\n".encode())


def compare_layers(model: Any, data: Any, **building: Any) -> list[LayerReport]:
    """Each product's error and statistics on some samples, for a build with `build`'s keywords."""
    with _study(model, data, **building) as study:
        return analysis.layer_reports(*study)


def tune(model: Any, data: Any, *, budget: float, **building: Any) -> Tuning:
    """Few layers to raise to float32, such that a build with `build`'s keywords has an error
    within the budget on every sample."""
    if not isinstance(budget, Real) or not 0 < budget < math.inf:
        raise OptionError(f"the error budget must be a finite number above 0, not {budget!r}")
    with _study(model, data, **building) as study:
        raised, before, after = tuning.tune(*study, budget)
    added = tuning.rules(*study[:3], raised)
    given = layer_rules.rules(building.get("layers"))
    kept = {key: precision for key, precision in given.items() if key not in added}
    return Tuning(kept | added, raised, before, after)


@contextmanager
def _study(
    model: Any,
    data: Any,
    *,
    target: Any = "host",
    precision: str = "model",
    layers: Any = None,
    calibration: Any = None,
    refittable: bool = False,
    options: compiler.Options | Mapping[str, Any] | None = None,
    progress: Progress = compiler.Request.progress,
    **reading: Any,
) -> Iterator[tuple[Graph, Scheme, Target, Samples]]:
    """The target's arithmetic, which this machine's CPU then carries out."""
    settings = compiler.Options.of(options)
    backend, *others = compiler.backends_for(target, settings)
    if others:
        raise OptionError("layers are compared and tuned for one target. Give only one")
    network = compiler.network_of(model, reading)
    with Samples(data, network.graph, compiler.Host(network, progress)) as samples:
        # One generator may be both the samples and the calibration data.
        if calibration is data and not isinstance(data, str | os.PathLike):
            calibration = Calibrator(samples.results(list, "reading samples"))
        request = compiler.Request(settings, precision, layers, calibration, refittable, progress)
        graph, scheme = compiler.prepared(network, [backend], request)
        wishes = replace(compiler.wishes(backend, refittable), regroup=Target.regroup)
        yield graph if scheme.asked else products.named(graph), scheme, wishes, samples
