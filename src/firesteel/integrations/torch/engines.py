"""The engines of one graph: one for each set of weights that it is called with.

Dynamo passes weights as arguments, and gives one graph to all instances of a class. But an engine
is fast because its weights are folded and packed beforehand. So the first set is compiled in. Once
there is a second, the graph is built again to be refittable, and each new set is a refit.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

import firesteel as fs
from firesteel.importers.pytorch import translation
from firesteel.integrations.torch import watching

if TYPE_CHECKING:
    from firesteel.integrations.torch.boundary import Input

MAX_ENGINES = 256
"""For one graph. A model that is compiled layer by layer needs one for each layer."""
# A buffer that has changed before this many calls in a row is state, and becomes an input.
_RESTLESS = 3

_address = torch.Tensor.const_data_ptr


@dataclass
class _Fitted:
    engine: fs.Engine
    digests: list[watching.Digest]
    markings: int
    streak: int  # Of calls before which only buffers had changed.
    watchers: list[Any] = field(default_factory=list)


@dataclass
class _Split:
    """Which of the graph's inputs are weights, and the engines that follow from that."""

    weights: Sequence[Input]
    passed: Sequence[Input]
    by_addresses: dict[tuple[int, ...], _Fitted] = field(default_factory=dict)
    latest: _Fitted | None = None
    is_refittable: bool = False


class Engines:
    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Sequence[Input],
        weights: Sequence[Input],
        options: Mapping[str, Any],
    ) -> None:
        self._model, self._inputs, self._options = model, inputs, dict(options)
        self._threads = self._options.pop("threads", torch.get_num_threads())
        self._lock = threading.Lock()
        self._split = self._split_at(weights)

    def run(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        split = self._split
        weights = [arguments[x.position] for x in split.weights]
        fitted = split.by_addresses.get(tuple(map(_address, weights)))
        # The marks first: a thread that sets one has counted it before.
        if (
            fitted
            and all(map(watching.is_marked, weights))
            and fitted.markings == watching.markings
        ):
            fitted.streak = 0
        else:
            with self._lock:
                fitted, split = self._fit(arguments), self._split
        inputs = [x.array(arguments[x.position]) for x in split.passed]
        return list(fitted.engine.run(inputs).values())

    def _split_at(self, weights: Sequence[Input]) -> _Split:
        names = {x.name for x in weights}
        return _Split(weights, [x for x in self._inputs if x.name not in names])

    def _fit(self, arguments: Sequence[Any]) -> _Fitted:
        split = self._split
        weights = [arguments[x.position] for x in split.weights]
        markings, digests = watching.markings, watching.digests(weights)
        addresses = tuple(map(_address, weights))
        known = split.by_addresses.get(addresses)
        if known and known.digests == digests:
            known.markings, known.streak = markings, 0
            return known
        before = known or split.latest
        changed = _different(split.weights, before.digests, digests) if before else []
        is_state = not any(isinstance(arguments[x.position], torch.nn.Parameter) for x in changed)
        streak = before.streak + 1 if before and changed and is_state else 0
        if streak >= _RESTLESS:
            return self._fit_without(changed, arguments)
        if split.latest is None:
            engine = self._build(split, arguments, refittable=False)
        elif not (changed := _different(split.weights, split.latest.digests, digests)):
            engine = split.latest.engine
        elif not split.is_refittable:
            engine, split.is_refittable = self._build(split, arguments, refittable=True), True
        else:
            engine = self._placed(split.latest.engine)
            # Scalars, indices and sizes are compiled in.
            fixed = {x.name for x in changed} - engine.weights.keys()
            if fixed:
                return self._fit_without([x for x in changed if x.name in fixed], arguments)
            engine.refit({x.name: x.array(arguments[x.position]) for x in changed})
        split.latest = fitted = _Fitted(engine, digests, markings, streak)
        _remember(split.by_addresses, addresses, fitted, weights)
        return fitted

    def _fit_without(self, weights: Sequence[Input], arguments: Sequence[Any]) -> _Fitted:
        """From now on these are inputs."""
        self._split = self._split_at([x for x in self._split.weights if x not in weights])
        return self._fit(arguments)

    def _build(self, split: _Split, arguments: Sequence[Any], refittable: bool) -> fs.Engine:
        weights = {x.name: ir.Tensor(x.array(arguments[x.position])) for x in split.weights}
        model = translation.with_weights(self._model, weights)
        return self._placed(fs.build(model, refittable=refittable, **self._options))

    def _placed(self, engine: fs.Engine) -> fs.Engine:
        return fs.load(engine, threads=self._threads, operators=self._options["operators"])


def _different(
    weights: Sequence[Input], old: Sequence[watching.Digest], new: Sequence[watching.Digest]
) -> list[Input]:
    return [x for x, before, now in zip(weights, old, new, strict=True) if before != now]


def _remember(
    table: dict[tuple[int, ...], _Fitted],
    addresses: tuple[int, ...],
    fitted: _Fitted,
    weights: Sequence[Any],
) -> None:
    """Keep an engine for as long as all of its weights' storages live."""
    table[addresses] = fitted
    fitted.watchers = [
        weakref.ref(weight.untyped_storage(), lambda _: table.pop(addresses, None))
        for weight in weights
    ]
    if len(table) > MAX_ENGINES:
        table.pop(next(iter(table)), None)
