"""Choose tiles by timing them on this machine's GPU. Times are kept for later builds."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from firesteel import symbolic
from firesteel.backends.cuda import forms, toolchain, variants
from firesteel.backends.cuda.forms import Use
from firesteel.backends.cuda.source import Source
from firesteel.backends.cuda.tiles import Sizes, Tile
from firesteel.backends.program import Progress, Slot
from firesteel.errors import FileError, OptionError
from firesteel.format import container
from firesteel.format.cuda import Memory, Trial
from firesteel.schedule.plan import Kernel, Plan
from firesteel.symbolic import Expr

# At each size, this many of the tiles with the best estimates are timed.
FINALISTS = 8


class Stopwatch(Protocol):
    name: str  # Of the GPU.

    def seconds(self, trial: Trial) -> float: ...


@dataclass
class _Entrant:
    use: Use
    tile: Tile
    source: Source
    point: dict[Any, int]
    sizes: Sizes

    def number(self, key: Any) -> int:
        return int(symbolic.evaluate(key, dict(self.point)))

    def key(self, gpu: str) -> str:
        words = [
            self.number(x) for x in self.use.arguments([self.source]) if isinstance(x, Expr | int)
        ]
        launch = self.source.warps, self.source.stages, self.number(self.source.tasks)
        text = repr((gpu, self.source.text, self.source.signature, launch, words))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def trial(self, binary: toolchain.Binary) -> Trial:
        def argument(key: Hashable) -> int | Memory:
            if not isinstance(key, Slot):
                return self.number(key)
            buffer = self.use.first.buffers[key.number]
            return Memory(self.number(buffer.bytes), buffer.data is not None)

        numbers = self.use.arguments([self.source])
        variant = forms.variant(self.source, self.tile, binary, numbers)
        needs = map(self.number, (self.source.tasks, self.source.scratch_bytes))
        return Trial(variant, next(needs), next(needs), [0, *map(argument, numbers)])


def points(plan: Plan, given: Sequence[Sequence[tuple[str, int]]]) -> list[dict[Any, int]]:
    """The sizes to time at, by symbol."""
    free = {s.name: s for s in symbolic.symbols(*(n for x in plan.inputs for n in x.shape))}
    for point in map(dict, given):
        if point.keys() != free.keys():
            raise OptionError(
                f"tune gives the sizes {sorted(point)}, but the model has {sorted(free)}"
            )
        for name, size in point.items():
            if not max(free[name].bounds[0], 1) <= size <= free[name].bounds[1]:
                raise OptionError(f"tune gives {name!r} the size {size}, which is out of its range")
    return [{free[name]: size for name, size in point} for point in given]


def winners(
    uses: Mapping[Kernel, Use],
    at: Sequence[dict[Any, int]],
    stopwatch: Stopwatch,
    progress: Progress,
) -> dict[Kernel, dict[Sizes, Tile]]:
    entrants = [x for use in uses.values() for point in at for x in _entrants(use, point)]
    times = _kept_times()
    untimed = {key: x for x in entrants if (key := x.key(stopwatch.name)) not in times}
    jobs = [forms.job(x.source) for x in untimed.values()]
    binaries = toolchain.compile_all(
        jobs, lambda done: progress("compiling tiles", done, len(jobs))
    )
    for n, ((key, entrant), binary) in enumerate(zip(untimed.items(), binaries, strict=True)):
        progress("timing tiles", n, len(jobs))
        fits = binary.shared_bytes <= entrant.use.settings.target.shared_bytes
        times[key] = stopwatch.seconds(entrant.trial(binary)) if fits else float("inf")
    if untimed:
        _keep(_kept_times() | times)
    found: dict[Kernel, dict[Sizes, Tile]] = {}
    for x in sorted(entrants, key=lambda x: times[x.key(stopwatch.name)]):
        found.setdefault(x.use.first.kernel, {}).setdefault(x.sizes, x.tile)
    return found


def _entrants(use: Use, point: dict[Any, int]) -> list[_Entrant]:
    spec, settings = use.first.kernel, use.settings
    family = variants.family(spec, settings)
    # A trial's buffers hold arbitrary values, which must not become addresses.
    reads_indices = any(
        t.kind == "checked" or (t.kind == "load" and t.operands) for t in spec.terms
    )
    if family is None or reads_indices or len(family.tiles) == 1:
        return []
    used = symbolic.symbols(*family.sizes, *(x.bytes for x in use.first.buffers))
    used |= {s for term in spec.terms for s in term.symbols if not isinstance(s, symbolic.Index)}
    if not used <= point.keys() or min(vars(sizes := family.at(point)).values()) <= 0:
        return []
    finalists = sorted(family.tiles, key=lambda tile: family.estimate(tile, sizes))[:FINALISTS]
    found = [
        _Entrant(use, t, variants.generate(spec, settings, t), point, sizes) for t in finalists
    ]
    return [x for x in found if x.number(x.source.requires)]


def _file() -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(folder, "firesteel", "tile-times.json")


def _kept_times() -> dict[str, float]:
    """A file that is missing or damaged costs only the time to measure again."""
    try:
        return {key: float(seconds) for key, seconds in json.loads(_file().read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _keep(times: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError, FileError):
        _file().parent.mkdir(parents=True, exist_ok=True)
        with container.replacing(_file()) as file:
            file.write(json.dumps(times).encode())
