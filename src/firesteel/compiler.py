"""`read` and `build`: the compiler's stages, in order."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import firesteel
from firesteel import graph as graphs
from firesteel import ops, passes, quantize, symbolic
from firesteel.backends.cpu import targets
from firesteel.backends.cpu.backend import CpuBackend
from firesteel.backends.program import Backend, Progress
from firesteel.errors import HostOperatorError, OptionError
from firesteel.format import container
from firesteel.format.manifest import Manifest, Program, TensorSpec
from firesteel.graph import Graph, Network, Value, recipes
from firesteel.graph.control import HostCall
from firesteel.importers.onnx import read
from firesteel.importers.onnx import weights as onnx_weights
from firesteel.passes.batching import batchings
from firesteel.runtime import Engine, refit
from firesteel.schedule import schedule
from firesteel.schedule import text as plans
from firesteel.schedule.plan import Plan

__all__ = ["STAGES", "Options", "build", "read", "stage_text"]

STAGES = ("imported", "optimized", "lowered", "plan")


@dataclass(frozen=True)
class Options:
    """What `build` takes as `options`, which may also be a dict of these."""

    skip_passes: Collection[str] = ()
    enable_passes: Collection[str] = ()  # Of those that are off by default.
    # Whether operators may run in Python, or the types of those that may.
    host_operators: bool | Collection[str] = True
    tf32: bool = False  # On a GPU, float32 products may round their operands to 10 bits.
    large_tensors: bool = False  # On a GPU, index with 64 bits, for 2**31 elements or more.
    # Values of the free sizes at which to time tiles on this machine's GPU.
    tune: Sequence[Mapping[str, int]] = ()

    @staticmethod
    def of(given: Options | Mapping[str, Any] | None) -> Options:
        if isinstance(given, Options):
            return given
        names = [option.name for option in fields(Options)]
        for name in set(given or ()) - set(names):
            raise OptionError(f"there is no option {name!r}. The options are: {', '.join(names)}")
        return Options(**(given or {}))


@dataclass(frozen=True)
class _Request:
    options: Options
    precision: str = "model"
    refittable: bool = False


def build(
    model: Any,
    *,
    target: str | Sequence[str] = "host",
    precision: str = "model",
    refittable: bool = False,
    options: Options | Mapping[str, Any] | None = None,
    progress: Progress = lambda stage, done, total: None,
    **reading: Any,
) -> Engine:
    """Compile a network, or anything that `read` takes, with `read`'s keywords.

    With several targets the engine holds a program for each, and `load` takes the best that its
    machine can run.
    """
    request = _Request(Options.of(options), precision, refittable)
    names = [target] if isinstance(target, str) else target
    backends = dict.fromkeys(_backend(name, request.options) for name in names)
    if not backends:
        raise OptionError("give at least one target")
    progress("reading", 0, 1)
    network = _network(model, reading)
    _refuse_host_operators(network.graph, request.options.host_operators)
    image = _compile(network, backends, request, progress)
    if refittable and network.origin is not None:
        _, frozen = onnx_weights.split(network.origin, refit.weights(image))
        image = replace(image, manifest=replace(image.manifest, frozen=frozen))
    return Engine(image)


def _compile(
    network: Network,
    backends: Collection[Backend],
    request: _Request,
    progress: Progress,
) -> container.Image:
    programs, sections = [], {}
    for backend in backends:
        stages = _stages(network.graph, backend, request)
        for n, (_, result) in enumerate(stages):  # noqa: B007
            progress("optimizing", n + 1, len(STAGES))
        assert isinstance(result, Plan)
        program, parts = backend.compile(result, progress)
        if request.refittable:
            parts |= _recipe_sections(result, program, progress)
        programs.append(program)
        sections.update({f"{program.target}/{name}": part for name, part in parts.items()})
    progress("packing weights", 0, 1)
    (inputs, outputs), proved = specs(network), batchings(network.graph, request.refittable)
    manifest = Manifest(
        firesteel.__version__, inputs, outputs, network.metadata, tuple(programs), proved
    )
    return container.assemble(manifest, sections)


def _recipe_sections(plan: Plan, program: Program, progress: Progress) -> dict[str, Any]:
    """An engine from the model's weights to the stored ones, and the weights that it starts with.

    Each of its outputs is named by the number of the part of the weights section that it fills.
    """
    stored = {str(n): buffer for n, buffer in enumerate(plan.constants) if buffer.recipe}
    graph, weights = recipes.unfold([buffer.recipe for buffer in stored.values() if buffer.recipe])
    with graphs.building(graph):
        graph.outputs = [
            ops.transpose(x, b.order) for x, b in zip(graph.outputs, stored.values(), strict=True)
        ]
    backend = CpuBackend(targets.covered_by(program.processor))
    image = _compile(Network(graph, list(stored)), [backend], _Request(Options()), progress)
    return {"recipe": [image.data], "originals": [weight.data for weight in weights]}


def stage_text(
    model: Any,
    stage: str,
    *,
    target: str = "host",
    precision: str = "model",
    refittable: bool = False,
    options: Options | Mapping[str, Any] | None = None,
    **reading: Any,
) -> str:
    """The readable form of a model after one of `STAGES`."""
    if stage not in STAGES:
        raise OptionError(f"there is no stage {stage!r}. The stages are: {', '.join(STAGES)}")
    request = _Request(Options.of(options), precision, refittable)
    results = _stages(_network(model, reading).graph, _backend(target, request.options), request)
    result = next(result for name, result in results if name == stage)
    return plans.text(result) if isinstance(result, Plan) else graphs.text(result)


def _stages(
    graph: Graph, backend: Backend, request: _Request
) -> Iterator[tuple[str, Graph | Plan]]:
    yield "imported", (graph := _checked(recipes.settle(graph, request.refittable)))
    graph = passes.optimize(graph, request.options.skip_passes, request.options.enable_passes)
    yield "optimized", _checked(graph)
    graph = quantize.apply(backend.regroup(graph), request.precision)
    yield "lowered", (graph := _checked(backend.lower(graph)))
    yield "plan", schedule(graph, backend.lanes)


def _checked(graph: Graph) -> Graph:
    graphs.check(graph)
    return graph


def _backend(target: str, options: Options) -> Backend:
    if not target.startswith("cuda"):
        return CpuBackend(targets.find(target), passes.WINOGRAD not in options.skip_passes)
    from firesteel.backends.cuda.backend import CudaBackend
    from firesteel.backends.cuda.targets import find
    from firesteel.runtime.cuda import timing

    gpu = find(target, timing.capability)
    return CudaBackend.of(gpu, options.tf32, options.large_tensors, options.tune, timing.Stopwatch)


def _network(model: Any, reading: Mapping[str, Any]) -> Network:
    if not isinstance(model, Network):
        return read(model, **reading)
    if any(value is not None for value in reading.values()):
        raise OptionError(f"this network is already read: give {', '.join(reading)} to `read`")
    return model


def _refuse_host_operators(graph: Graph, allowed: bool | Collection[str]) -> None:
    calls = [node for node in graph.walk() if isinstance(node.primitive, HostCall)]
    kinds = () if isinstance(allowed, bool) else allowed
    refused = [str(node.source) for node in calls if node.source.operator not in kinds]
    if refused and allowed is not True:
        listed = ", ".join(dict.fromkeys(refused))
        raise HostOperatorError(
            f"these would run in Python, which host_operators refuses: {listed}"
        )


def specs(network: Network) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    def spec(name: str, value: Value) -> TensorSpec:
        shape = tuple(n if isinstance(n, int) else str(n) for n in value.shape)
        bounds = []
        for n in value.shape:
            low, high = symbolic.bounds(n)
            is_open = any(s.bounds[1] >= symbolic.MAX_SIZE for s in symbolic.symbols(n))
            bounds.append((max(low, 0), None if is_open and high >= 2**24 else high))
        return TensorSpec(name, value.dtype, shape, tuple(bounds))

    inputs = tuple(map(spec, network.input_names, network.graph.inputs))
    return inputs, tuple(map(spec, network.output_names, network.graph.outputs))
