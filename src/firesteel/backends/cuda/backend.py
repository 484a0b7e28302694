"""A plan to a CUDA program: a few variants of each distinct kernel, and the plan for the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from firesteel import errors, symbolic
from firesteel.backends import plan_code
from firesteel.backends.cpu import assembler, emitter
from firesteel.backends.cpu.backend import runtime_object
from firesteel.backends.cuda import (
    cpu_kernels,
    forms,
    lowering,
    regrouping,
    table,
    toolchain,
    tuning,
    variants,
)
from firesteel.backends.cuda.forms import Use
from firesteel.backends.cuda.indices import LIMIT
from firesteel.backends.cuda.source import Source
from firesteel.backends.cuda.targets import Settings, Target
from firesteel.backends.cuda.tiles import Sizes, Tile
from firesteel.backends.program import KernelCode, Progress
from firesteel.format import cuda
from firesteel.format.manifest import Processor, Program
from firesteel.graph import Failure, Graph, rewrite
from firesteel.graph.products import Conv
from firesteel.schedule.plan import (
    CallHost,
    Kernel,
    Launch,
    Plan,
    ReadSize,
    Repeat,
    Require,
    Step,
    bodies,
    walk,
)
from firesteel.symbolic import Dim, Shape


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
    streams: int = 1  # The most launches that run at once.
    cpu_operators: bool | frozenset[str] = True  # As the option of this name.

    @staticmethod
    def of(
        target: Target,
        tf32: bool,
        large_tensors: bool,
        tune: Sequence[Mapping[str, int]],
        stopwatch: Callable[[str], tuning.Stopwatch],
        streams: int = 1,
        cpu_operators: bool | Collection[str] = True,
    ) -> CudaBackend:
        if type(streams) is not int or not 1 <= streams <= cuda.MAX_STREAMS:
            raise errors.OptionError(
                f"streams must be from 1 to {cuda.MAX_STREAMS}, not {streams!r}"
            )
        if not isinstance(cpu_operators, bool | list | tuple | set | frozenset):
            raise errors.OptionError(
                f"cpu_operators must be True, False or a list of types, not {cpu_operators!r}"
            )
        if not isinstance(tune, list | tuple) or not all(
            isinstance(point, Mapping) and all(isinstance(n, Integral) for n in point.values())
            for point in tune
        ):
            raise errors.OptionError(f"tune must be a list such as [{{'batch': 1}}], not {tune!r}")
        points = tuple(tuple((str(name), int(n)) for name, n in point.items()) for point in tune)
        allowed = cpu_operators if isinstance(cpu_operators, bool) else frozenset(cpu_operators)
        settings = Settings(target, bool(tf32), bool(large_tensors))
        return CudaBackend(settings, points, stopwatch, streams, allowed)

    @property
    def lanes(self) -> int:
        return 8

    @property
    def square(self) -> int:
        return 0

    def regroup(self, graph: Graph) -> Graph:
        return regrouping.regroup(graph)

    def keeps_float(self, conv: Conv, x: Shape, w: Shape, precision: str) -> bool:
        return lowering.is_depthwise(conv, w)

    def describe(self, precision: str) -> str:
        """What a precision does on a GPU, in one line."""
        if precision == "int16":
            return "int16 products are exact, but miss the tensor cores. fp16 is faster on a GPU"
        sums = "exact int32" if precision == "int8" else "float32"
        return f"{precision} products have {sums} sums, on tensor cores"

    def lower(self, graph: Graph) -> Graph:
        return rewrite(graph, lowering.rules(graph, self.settings))

    def compile(self, plan: Plan, progress: Progress) -> tuple[Program, dict[str, Any]]:
        launches: dict[Kernel, list[Launch]] = defaultdict(list)
        for launch in plan.launches:
            launches[launch.kernel].append(launch)
        on_cpu = {spec: launches.pop(spec) for spec in [*launches] if not variants.has_kernel(spec)}
        cpu_kernels.refuse(on_cpu, self.cpu_operators)
        uses = {spec: Use.of(group, self.settings) for spec, group in launches.items()}
        target, timed = self.settings.target, {}
        if points := tuning.points(plan, self.tune):
            timed = tuning.winners(uses, points, self.stopwatch(target.name), progress)
        choices: dict[Kernel, _Choice] = {}
        for spec, use in uses.items():
            progress("generating kernels", len(choices), len(uses))
            choices[spec] = _choose(use, timed.get(spec, {}))
        codes, kernels = _compiled(uses, choices, progress)
        host, functions = cpu_kernels.processor(bool(on_cpu)), []
        for spec, group in on_cpu.items():
            function, codes[spec], kernel = cpu_kernels.trace(
                f"kernel{len(codes)}", group, plan, host
            )
            functions.append(function)
            kernels.append(kernel)
        guarded, own = replace(plan, steps=_guarded(plan.steps, choices, set())), list[Any]()
        linked = plan_code.generate(guarded, codes, own.append)
        modules = [[*own, *table.functions()], *([x] for x in functions)]
        sources = [emitter.emit(module, host.architecture) for module in modules]
        sections = {
            "code": assembler.assemble_all(sources, host.machine),
            "kernels": cuda.to_parts(kernels),
            "order": [_order(plan, bool(on_cpu)).to_part()],
            **({"runtime": [runtime_object(host.architecture)]} if on_cpu else {}),
        }
        processor = Processor(host.architecture, host.features)
        program, sections = linked.program(target.name, "cuda", processor, sections)
        sites = tuple(replace(x, is_on_cpu=x.kernel >= len(uses)) for x in program.launches)
        return replace(program, launches=sites), sections


def _compiled(
    uses: Mapping[Kernel, Use], choices: Mapping[Kernel, _Choice], progress: Progress
) -> tuple[dict[Kernel, KernelCode], list[cuda.Kernel]]:
    jobs = [forms.job(x) for choice in choices.values() for x in choice.sources.values()]
    binaries = iter(
        toolchain.compile_all(jobs, lambda done: progress("compiling", done, len(jobs)))
    )
    codes: dict[Kernel, KernelCode] = {}
    kernels = []
    for spec, choice in choices.items():
        sources, use = list(choice.sources.values()), uses[spec]
        numbers, target = use.arguments(sources), use.settings.target
        needs = (
            choice.pick([x.tasks for x in sources]),
            choice.pick([x.scratch_bytes for x in sources]),
        )
        codes[spec] = KernelCode(f"{spec.name}{len(codes)}", (choice.number, *numbers), *needs)
        compiled = [forms.variant(x, t, next(binaries), numbers) for t, x in choice.sources.items()]
        if (most := max(x.shared_bytes for x in compiled)) > target.shared_bytes:
            layers = ", ".join(map(str, use.first.layers))
            raise errors.LimitError(f"{layers}: {target.name} lacks {most} bytes of shared memory")
        kernels.append(cuda.Kernel(1 + len(numbers), len(use.first.buffers), compiled))
    return codes, kernels


def _order(plan: Plan, has_cpu_kernels: bool) -> cuda.Order:
    turns = [plan.turns.get(launch) for launch in plan.launches]
    waits = any(isinstance(step, ReadSize | Repeat | CallHost) for step in walk(plan.steps))
    is_plain = all(x.is_external and not x.dtype.hasobject for x in (*plan.inputs, *plan.outputs))
    return cuda.Order(
        [(turn.stream, turn.follows) if turn and turn.number else (0, None) for turn in turns],
        is_direct=is_plain and not (waits or has_cpu_kernels),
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
        if isinstance(step, Launch) and step.kernel in choices:
            limits = dict.fromkeys(_limits(step, choices[step.kernel]))
            for limit in [x for x in limits if x not in checked and symbolic.bounds(x)[1] > LIMIT]:
                where = f"{step.layers[0]}: " if step.layers else ""
                advice = ", which is too many for 32 bits. Build with the option large_tensors"
                failure = Failure(errors.LimitError, (f"{where}an index runs to ", limit, advice))
                result.append(Require(symbolic.at_least(LIMIT, limit), failure))
            checked.update(limits)
        result.append(step)
    return result
