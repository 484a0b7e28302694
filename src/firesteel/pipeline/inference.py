"""The stage that runs an engine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from firesteel.runtime import Engine, load
from firesteel.runtime.engine import Outputs
from firesteel.runtime.rows import Layout, Part, Rows

Run = Callable[[Any], Any]


def runner(engine: Engine, threads: int) -> Run:
    """`engine.run` on this many threads. It follows a refit of the engine."""
    if threads == engine.threads:
        return engine.run
    capped = load(engine, device=engine.device, threads=threads)

    def run(inputs: Any) -> Outputs:
        nonlocal capped
        if (current := capped).image is not engine.image:
            capped = current = load(engine, device=engine.device, threads=threads)
        return current.run(inputs)

    return run


def batched(engine: Engine, run: Run, independent: bool | None) -> Run:
    """A function from a list of inputs to a list of their outputs, in as few runs as can be."""
    layout = Layout(engine.image.manifest, {}, {}, independent)

    def each(values: Sequence[Any]) -> list[Outputs]:
        requests = list(map(layout.accept, values))
        results: dict[int, list[list[Any]]] = {id(rows): [] for rows in requests}
        for parts in _runs(requests, layout.most):
            for (rows, _, _), outputs in zip(parts, layout.run(run, parts), strict=True):
                results[id(rows)].append(outputs)
        return [layout.joined(results[id(rows)]) for rows in requests]

    return each


def _runs(requests: Sequence[Rows], most: float) -> Iterator[list[Part]]:
    groups: dict[Hashable, list[Rows]] = {}
    for rows in requests:
        groups.setdefault(id(rows) if rows.key is None else rows.key, []).append(rows)
    for group in groups.values():
        parts, room = list[Part](), most
        for rows in group:
            start = 0
            while True:
                stop = int(min(rows.count, start + room))
                parts.append((rows, start, stop))
                start, room = stop, room - (stop - start)
                if room == 0:
                    yield parts
                    parts, room = [], most
                if stop == rows.count:
                    break
        if parts:
            yield parts
