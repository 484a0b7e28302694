"""A plan to a CUDA program: a few variants of each distinct kernel, and the plan for the host."""

from __future__ import annotations

import platform
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from firesteel import errors, symbolic
from firesteel.backends import plan_code
from firesteel.backends.cpu import assembler, emitter
from firesteel.backends.cpu import targets as processors
from firesteel.backends.cuda import forms, lowering, regrouping, table, toolchain, tuning, variants
from firesteel.backends.cuda.forms import Use
from firesteel.backends.cuda.indices import LIMIT
from firesteel.backends.cuda.source import Source
from firesteel.backends.cuda.targets import Settings, Target
from firesteel.backends.cuda.tiles import Sizes, Tile
from firesteel.backends.program import KernelCode, Progress
from firesteel.format import cuda
from firesteel.format.manifest import Processor, Program
from firesteel.graph import Failure, Graph, rewrite
from firesteel.schedule.plan import Kernel, Launch, Plan, Require, Step, bodies
from firesteel.symbolic import Dim


@dataclass(frozen=True)
class _Choice:
    sources: Mapping[Tile | None, Source]
    number: Dim  # Of the variant to launch.

    def pick(self, values: Sequence[Dim]) -> Dim:
        result = values[0]
        for n, value in enumerate(values[1:], 1):
            result = symbolic.select(symbolic.equal(self.number, n), value, result)
        return result


@dataclass(frozen=True)
class CudaBackend:
    settings: Settings
    tune: tuple[tuple[tuple[str, int], ...], ...]
    stopwatch: Callable[[str], tuning.Stopwatch]  # Opens a GPU that runs the named target.

    @staticmethod
    def of(
        target: Target,
        tf32: bool,
        large_tensors: bool,
        tune: Sequence[Mapping[str, int]],
        stopwatch: Callable[[str], tuning.Stopwatch],
    ) -> CudaBackend:
        if not isinstance(tune, list | tuple) or not all(
            isinstance(point, Mapping) and all(isinstance(n, Integral) for n in point.values())
            for point in tune
        ):
            raise errors.OptionError(f"tune must be a list such as [{{'batch': 1}}], not {tune!r}")
        points = tuple(tuple((str(name), int(n)) for name, n in point.items()) for point in tune)
        return CudaBackend(Settings(target, bool(tf32), bool(large_tensors)), points, stopwatch)

    @property
    def lanes(self) -> int:
        return 8

    def regroup(self, graph: Graph) -> Graph:
        return regrouping.regroup(graph)

    def lower(self, graph: Graph) -> Graph:
        return rewrite(graph, lowering.rules(self.settings))

    def compile(self, plan: Plan, progress: Progress) -> tuple[Program, dict[str, Any]]:
        launches: dict[Kernel, list[Launch]] = defaultdict(list)
        for launch in plan.launches:
            launches[launch.kernel].append(launch)
        uses = {spec: Use.of(group, self.settings) for spec, group in launches.items()}
        target, timed = self.settings.target, {}
        if points := tuning.points(plan, self.tune):
            timed = tuning.winners(uses, points, self.stopwatch(target.name), progress)
        choices: dict[Kernel, _Choice] = {}
        for spec, use in uses.items():
            progress("generating kernels", len(choices), len(uses))
            choices[spec] = _choose(use, timed.get(spec, {}))
        jobs = [forms.job(x) for choice in choices.values() for x in choice.sources.values()]
        binaries = iter(
            toolchain.compile_all(jobs, lambda done: progress("compiling", done, len(jobs)))
        )
        codes: dict[Kernel, KernelCode] = {}
        kernels = []
        for spec, choice in choices.items():
            sources = list(choice.sources.values())
            numbers = uses[spec].arguments(sources)
            needs = (
                choice.pick([x.tasks for x in sources]),
                choice.pick([x.scratch_bytes for x in sources]),
            )
            codes[spec] = KernelCode(f"{spec.name}{len(codes)}", (choice.number, *numbers), *needs)
            compiled = [
                forms.variant(x, t, next(binaries), numbers) for t, x in choice.sources.items()
            ]
            if (most := max(x.shared_bytes for x in compiled)) > target.shared_bytes:
                layers = ", ".join(map(str, uses[spec].first.layers))
                raise errors.LimitError(
                    f"{layers}: {target.name} lacks {most} bytes of shared memory"
                )
            kernels.append(cuda.Kernel(1 + len(numbers), len(uses[spec].first.buffers), compiled))
        linked = plan_code.generate(
            replace(plan, steps=_guarded(plan.steps, choices, set())), codes
        )
        host = [t for t in processors.TARGETS.values() if t.architecture == platform.machine()][-1]
        native = emitter.emit([*linked.functions, *table.functions()], host.architecture)
        sections = {
            "code": [assembler.assemble(native, host.machine)],
            "kernels": cuda.to_parts(kernels),
        }
        return linked.program(
            target.name, "cuda", Processor(host.architecture, host.features), sections
        )


def _choose(use: Use, timed: Mapping[Sizes, Tile]) -> _Choice:
    choice = _variants(use.first.kernel, use.settings, timed)
    if any(isinstance(limit, int) and limit > LIMIT for limit in _limits(use.first, choice)):
        return _variants(use.first.kernel, replace(use.settings, large_tensors=True), timed)
    return choice


def _variants(spec: Kernel, settings: Settings, timed: Mapping[Sizes, Tile]) -> _Choice:
    if (family := variants.family(spec, settings)) is None:
        return _Choice({None: variants.generate(spec, settings, None)}, 0)
    sources: dict[Tile | None, Source] = {}

    def number_of(tile: Tile, is_wanted: Dim, otherwise: Callable[[], Dim]) -> Dim:
        source = sources.get(tile) or variants.generate(spec, settings, tile)
        if (applies := is_wanted * source.requires) == 0:
            return otherwise()
        sources[tile] = source
        number = list(sources).index(tile)
        return number if applies == 1 else symbolic.select(applies, number, otherwise())

    def among(stretches: Sequence[tuple[int, Tile]]) -> Dim:
        (most, tile), *larger = stretches
        if larger:
            return number_of(tile, symbolic.at_least(most, family.work), lambda: among(larger))
        return number_of(tile, 1, lambda: among([(most, replace(tile, splits=1))]))

    number = among(variants.choose(family, timed))
    return _Choice(sources, number)


def _limits(launch: Launch, choice: _Choice) -> list[Dim]:
    """What must fit in 32 bits."""
    narrow = [x for x in choice.sources.values() if not x.settings.large_tensors]
    sizes = [symbolic.product(buffer.shape) for buffer in launch.buffers] if narrow else []
    return [*sizes, *(limit for source in narrow for limit in source.limits)]


def _guarded(
    steps: Sequence[Step], choices: Mapping[Kernel, _Choice], checked: set[Dim]
) -> list[Step]:
    """The steps, with a check before each launch that its indices fit."""
    result: list[Step] = []
    for step in steps:
        for body in bodies(step):
            body[:] = _guarded(body, choices, set(checked))
        if isinstance(step, Launch):
            limits = dict.fromkeys(_limits(step, choices[step.kernel]))
            for limit in [x for x in limits if x not in checked and symbolic.bounds(x)[1] > LIMIT]:
                where = f"{step.layers[0]}: " if step.layers else ""
                advice = ", which is too many for 32 bits. Build with the option large_tensors"
                failure = Failure(errors.LimitError, (f"{where}an index runs to ", limit, advice))
                result.append(Require(symbolic.at_least(LIMIT, limit), failure))
            checked.update(limits)
        result.append(step)
    return result
