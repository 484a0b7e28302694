"""The engines of the calls made so far."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from firesteel import compiler
from firesteel.arguments import positive
from firesteel.calling import GraphOperator
from firesteel.calling.nests import Structure
from firesteel.eager import products, surroundings, tracing
from firesteel.errors import Error, OptionError
from firesteel.graph import Network, rewrite
from firesteel.runtime import Engine, load
from firesteel.runtime.device import Device
from firesteel.symbolic import Shape


@dataclass(eq=False)
class _Entry:
    engine: Engine
    results: Structure
    shapes: list[Shape]  # A symbol that occurs twice stands for equal sizes.
    checks: list[surroundings.Check]
    last_fit: list[tuple[int, ...]]
    last_use: int

    def is_current(self) -> bool:
        return all(check() for check in self.checks)

    def fits(self, shapes: list[tuple[int, ...]]) -> bool:
        if shapes != self.last_fit:
            sizes: dict[Any, int] = {}
            for own, given in zip(self.shapes, shapes, strict=True):
                for size, n in zip(own, given, strict=True):
                    if n != (size if type(size) is int else sizes.setdefault(size, n)):
                        return False
            self.last_fit = shapes
        return True


class Cache:
    """Keeps the `limit` engines that were used last. A hit takes no lock."""

    def __init__(self, limit: int = 256) -> None:
        self.compilations = 0
        self._limit = limit
        self._entries: dict[Hashable, tuple[_Entry, ...]] = {}
        self._clock = itertools.count()
        self._locks: dict[int, threading.RLock] = {}

    def __len__(self) -> int:
        return sum(map(len, list(self._entries.values())))

    def __repr__(self) -> str:
        return f"<Cache of {len(self)} engines, at most {self.limit}, {self.compilations} compiled>"

    @property
    def limit(self) -> int:
        return self._limit

    @limit.setter
    def limit(self, limit: int) -> None:
        with self._changing():
            self._limit = positive("the cache's limit", limit)
            self._trim()

    def clear(self) -> None:
        with self._changing():
            self._entries = {}

    def _changing(self) -> threading.RLock:
        """A forked child must not wait for its parent's lock."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def find(
        self,
        operator: GraphOperator[..., Any],
        structure: Structure,
        operands: list[Any],
        device: Device | None,
    ) -> tuple[Engine, Structure]:
        """An engine that takes these operands, and how its outputs are arranged."""
        shapes = [x.shape for x in operands]
        key = (operator, structure, device, *[(x.dtype, len(x.shape)) for x in operands])
        if (entry := self._look_up(key, shapes)) is None:
            with self._changing():
                if (entry := self._look_up(key, shapes)) is None:
                    checks = surroundings.checks(operator, structure)
                    traced, engine = _compile(operator, structure, operands, device)
                    # What the function itself changes, such as a log, is none of its inputs.
                    checks = [check for check in checks if check()]
                    own = [x.shape for x in traced.graph.inputs]
                    entry = _Entry(engine, traced.results, own, checks, shapes, next(self._clock))
                    others = filter(_Entry.is_current, self._entries.get(key, ()))
                    self._entries[key] = (*others, entry)
                    self.compilations += 1
                    self._trim()
        return entry.engine, entry.results

    def _look_up(self, key: Hashable, shapes: list[tuple[int, ...]]) -> _Entry | None:
        try:
            entries = self._entries.get(key, ())
        except TypeError as error:
            raise OptionError(f"an argument is neither a tensor nor hashable: {error}") from None
        for entry in entries:
            if entry.fits(shapes) and (not entry.checks or entry.is_current()):
                entry.last_use = next(self._clock)
                return entry
        return None

    def _trim(self) -> None:
        every = [(entry, key) for key, entries in self._entries.items() for entry in entries]
        for entry, key in sorted(every, key=lambda pair: pair[0].last_use)[: -self._limit]:
            self._entries[key] = tuple(other for other in self._entries[key] if other is not entry)
            if not self._entries[key]:
                del self._entries[key]


def _compile(
    operator: GraphOperator[..., Any],
    structure: Structure,
    operands: list[Any],
    device: Device | None,
) -> tuple[tracing.Traced, Engine]:
    """Only the build shows whether a user's kernel needs sizes as numbers. Then the first axes,
    which are what usually varies, are the last to be fixed."""
    for free_axes in (None, 1):
        traced = tracing.most_general(operator, structure, operands, free_axes)
        with suppress(Error), tracing.refusing_comparisons():
            return traced, _engine(traced, device)
    traced = tracing.most_general(operator, structure, operands, 0)
    return traced, _engine(traced, device)


def _engine(traced: tracing.Traced, device: Device | None) -> Engine:
    is_cpu = device is None or device.kind == "cpu"
    graph = rewrite(traced.graph, [products.unpacked]) if is_cpu else traced.graph
    network = Network(graph, [f"result {n}" for n in range(len(graph.outputs))])
    engine = compiler.build(network, target="host" if is_cpu else "cuda")
    return engine if device is None else load(engine, device=device)


CACHE = Cache()
