"""`read` and `build`: the compiler's stages, in order."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from os import PathLike
from typing import Any

import numpy as np

import firesteel
from firesteel import graph as graphs
from firesteel import importers, ops, passes, quantize, symbolic
from firesteel import network as networks
from firesteel.arguments import of_type
from firesteel.backends import custom
from firesteel.backends.cpu import strip_product, targets
from firesteel.backends.cpu.backend import CpuBackend
from firesteel.backends.cpu.lowering import Choices
from firesteel.backends.program import Backend, Progress
from firesteel.errors import HostOperatorError, OptionError
from firesteel.format import container, spill
from firesteel.format.manifest import Manifest, Program, TensorSpec, arguments
from firesteel.graph import Graph, Network, Value, recipes
from firesteel.graph.control import HostCall
from firesteel.importers.onnx import weights as onnx_weights
from firesteel.ops import composite
from firesteel.passes import images
from firesteel.quantize import prequantized
from firesteel.runtime import Engine, refit
from firesteel.runtime.inputs import as_array
from firesteel.runtime.picture_inputs import native_inputs
from firesteel.schedule import schedule
from firesteel.schedule import text as plans
from firesteel.schedule.plan import Plan

__all__ = ["STAGES", "Options", "build", "read", "stage_text"]

STAGES = ("imported", "optimized", "lowered", "plan")
# A collection can take a tenth of a second, which is much beside the build of a small model.
_WORTH_COLLECTING = 32 << 20


@dataclass(frozen=True)
class Options:
    """What `build` takes as `options`, which may also be a dict of these."""

    skip_passes: Collection[str] = ()
    enable_passes: Collection[str] = ()  # Of those that are off by default.
    # Whether operators may run in Python, or the types of those that may.
    host_operators: bool | Collection[str] = True
    # On a GPU: whether operators that have no GPU kernel may run on the CPU, or which types may.
    cpu_operators: bool | Collection[str] = True
    streams: int = 4  # On a GPU, the most independent launches that run at once.
    tf32: bool = False  # On a GPU, float32 products may round their operands to 10 bits.
    large_tensors: bool = False  # On a GPU, index with 64 bits, for 2**31 elements or more.
    # Values of the free sizes at which to time tiles on this machine's GPU.
    tune: Sequence[Mapping[str, int]] = ()

    def __post_init__(self) -> None:
        passes.check_names(self.skip_passes)
        passes.check_names(self.enable_passes)

    @staticmethod
    def of(given: Options | Mapping[str, Any] | None) -> Options:
        if isinstance(given, Options):
            return given
        of_type("options", given, Mapping | None, "a dict")
        names = [option.name for option in fields(Options)]
        for name in set(given or ()) - set(names):
            raise OptionError(f"there is no option {name!r}. The options are: {', '.join(names)}")
        return Options(**(given or {}))


def _unheard(*_: Any) -> None:
    pass


@dataclass(frozen=True)
class Request:
    """The keywords of `build` that say what to make of a network, for any target."""

    options: Options = Options()
    precision: str = "model"
    layers: Any = None
    calibration: Any = None
    refittable: bool = False
    progress: Progress = _unheard


def read(
    model: Any, *, rewrites: Sequence[Callable[..., Any]] = (), **reading: Any
) -> networks.Network:
    """Read a model, with the keywords of `firesteel.importers.read`: `shapes`, `dtypes`,
    `constants`, `inputs`, `outputs`, `operators`, and those of its format.

    `rewrites` are passes of your own. Each is called with the network, in turn, and edits it.
    """
    return networks.Network.of(importers.read(model, **reading), rewrites)


def build(
    model: Any,
    *,
    target: str | Sequence[str] = "host",
    precision: str = "model",
    layers: Mapping[str, str] | str | PathLike[str] | None = None,
    calibration: Any = None,
    refittable: bool = False,
    options: Options | Mapping[str, Any] | None = None,
    progress: Progress = _unheard,
    report: Callable[[str], object] = _unheard,
    **reading: Any,
) -> Engine:
    """Compile a network, or anything that `read` takes, with `read`'s keywords.

    With several targets the engine holds a program for each, and `load` takes the best that its
    machine can run. `layers` has the exceptions to `precision`, and `report` hears what a reduced
    precision comes to on each target. `images` gives an `ImageInput` to inputs by name.
    """
    for name, function in ("progress", progress), ("report", report):
        of_type(name, function, Callable, "a function")
    request = Request(Options.of(options), precision, layers, calibration, refittable, progress)
    backends = backends_for(target, request.options)
    progress("reading", 0, 1)
    network = network_of(model, reading)
    image = _compile(network, backends, request, report)
    if refittable and network.origin is not None:
        _, frozen = onnx_weights.split(network.origin, refit.weights(image))
        image = replace(image, manifest=replace(image.manifest, frozen=frozen))
    return Engine(image, operators=custom.operators_of(network.graph))


def _compile(
    network: Network,
    backends: Sequence[Backend],
    request: Request,
    report: Callable[[str], object] = _unheard,
) -> container.Image:
    programs, sections, progress = [], dict[str, Any](), request.progress
    progress("optimizing", 1, len(STAGES))
    graph, scheme = prepared(network, backends, request)
    for backend in backends:
        progress("optimizing", 2, len(STAGES))
        plan = _plan(_lowered(graph, scheme, backend, request), backend)
        program, parts = backend.compile(plan, progress)
        if request.refittable:
            parts |= _recipe_sections(plan, program, progress)
        programs.append(program)
        sections.update({f"{program.target}/{name}": part for name, part in parts.items()})
        if scheme.asked:
            census = scheme.census(graph, wishes(backend, request.refittable))
            for line in _effects(census, backend, program.target):
                report(line)
    progress("packing weights", 0, 1)
    (inputs, outputs), proved = specs(network), images.batchings(network, request.refittable)
    manifest = Manifest(
        firesteel.__version__, inputs, outputs, network.metadata, tuple(programs), proved
    )
    manifest = replace(manifest, pictures=images.picture_specs(network))
    return container.assemble(manifest, sections, _most_in_memory(network.graph))


def _most_in_memory(graph: Graph) -> float:
    """The size of the largest engine that a build can hold beside this graph's own weights, and
    still stay within three times those."""
    return 1.5 * _weight_bytes(graph) + spill.MOST_IN_MEMORY


def _weight_bytes(graph: Graph) -> int:
    constants = {x for node in graph.walk() for x in node.inputs if x.node is None}
    return sum(x.data.nbytes for x in constants if x.data is not None)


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
    image = _compile(Network(graph, list(stored)), [backend], Request(progress=progress))
    return {"recipe": [image.data], "originals": [weight.data for weight in weights]}


def stage_text(
    model: Any,
    stage: str,
    *,
    target: str = "host",
    precision: str = "model",
    layers: Any = None,
    calibration: Any = None,
    refittable: bool = False,
    options: Options | Mapping[str, Any] | None = None,
    **reading: Any,
) -> str:
    """The readable form of a model after one of `STAGES`."""
    if stage not in STAGES:
        raise OptionError(f"there is no stage {stage!r}. The stages are: {', '.join(STAGES)}")
    request = Request(Options.of(options), precision, layers, calibration, refittable)
    network, (backend,) = network_of(model, reading), backends_for(target, request.options)
    if stage == "imported":
        return graphs.text(_checked(recipes.settle(network.graph, refittable)))
    graph, scheme = prepared(network, [backend], request)
    if stage == "optimized":
        return graphs.text(graph)
    graph = _lowered(graph, scheme, backend, request)
    return graphs.text(graph) if stage == "lowered" else plans.text(_plan(graph, backend))


def prepared(
    network: Network, backends: Sequence[Backend], request: Request
) -> tuple[Graph, quantize.Scheme]:
    """The stages that all targets share: the optimized graph, and its precisions."""
    graph = network.graph
    if not all(isinstance(backend, CpuBackend) for backend in backends):
        graph = composite.expanded(graph)
    graph = prequantized.integer_products(graph, wishes(backends[0], request.refittable).gains)
    graph = _checked(recipes.settle(graph, request.refittable))
    chosen = request.options.skip_passes, request.options.enable_passes
    graph = passes.optimize(graph, *chosen, is_calibrated=request.calibration is not None)
    asked = request.precision, request.layers, request.calibration
    return quantize.prepare(_checked(graph), network.graph, *asked, Host(network, request.progress))


def _lowered(graph: Graph, scheme: quantize.Scheme, backend: Backend, request: Request) -> Graph:
    graph = scheme.apply(graph, wishes(backend, request.refittable))
    graph = custom.choose_bodies(graph, is_gpu=not isinstance(backend, CpuBackend))
    _refuse_host_operators(graph, request.options.host_operators)
    return _checked(backend.lower(graph))


def _plan(graph: Graph, backend: Backend) -> Plan:
    return schedule(graph, backend.lanes, backend.streams, backend.square)


def wishes(backend: Backend, refittable: bool = False) -> quantize.Target:
    if not isinstance(backend, CpuBackend):
        return quantize.Target(backend.keeps_float, 0, backend.regroup)
    target = quantize.Target(
        backend.keeps_float,
        backend.short_sum_words,
        backend.regroup,
        backend.only_stores,
        strip_product.in_int16,
    )
    if not refittable:
        return target
    # Weights that may change take only the kernels that are exact for any, which are int16's.
    return replace(
        target,
        keeps_float=lambda conv, x, w, _: backend.keeps_float(conv, x, w, "int16"),
        short_sum_words=0,
    )


def _effects(census: Counter[str], backend: Backend, name: str) -> Iterator[str]:
    counts = [f"{n} in {'fp32' if mode == 'model' else mode}" for mode, n in census.most_common()]
    yield f"float32 products on {name}: {', '.join(counts) or 'none'}"
    for mode in dict.fromkeys(mode.removeprefix("all-") for mode in census if mode != "model"):
        yield backend.describe(mode)


@dataclass(frozen=True)
class Host:
    """Runs graphs of a network on this machine's CPU, for calibration and analysis."""

    network: Network
    progress: Progress = _unheard

    def arrays(self, sample: Any) -> list[np.ndarray]:
        inputs, _ = specs(self.network)
        given = native_inputs(sample, arguments(inputs, images.picture_specs(self.network)), None)
        return list(map(as_array, given, inputs))

    def compile(self, graph: Graph) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        network = Network(graph, [str(n) for n in range(len(graph.outputs))])
        request = Request(Options(skip_passes=passes.NAMES), progress=self.progress)
        image = _compile(network, backends_for("host", request.options), request)
        engine = Engine(image, operators=custom.operators_of(graph))
        return lambda inputs: list(engine.run(list(inputs)).values())


def _checked(graph: Graph) -> Graph:
    graphs.check(graph)
    return graph


def backends_for(target: str | Sequence[str], options: Options) -> list[Backend]:
    names = [target] if isinstance(target, str) or not isinstance(target, Iterable) else target
    if not names:
        raise OptionError("give at least one target")
    return list(dict.fromkeys(_backend(name, options) for name in names))


def _backend(target: str, options: Options) -> Backend:
    if not of_type("a target", target, str, "a name, such as 'host'").startswith("cuda"):
        uses = (name not in options.skip_passes for name in passes.OF_LOWERING)
        return CpuBackend(targets.find(target), Choices(*uses))
    from firesteel.backends.cuda.backend import CudaBackend
    from firesteel.backends.cuda.targets import find
    from firesteel.runtime.cuda import timing

    gpu = find(target, timing.capability)
    tiles = options.tf32, options.large_tensors, options.tune, timing.Stopwatch
    return CudaBackend.of(gpu, *tiles, options.streams, options.cpu_operators)


def network_of(model: Any, reading: Mapping[str, Any]) -> Network:
    """`reading` has the keywords of `read`, and perhaps `images`."""
    reading = dict(reading)
    if pictures := reading.pop("images", None):
        network = network_of(model, reading)
        shapes = images.pinned_shapes(network, pictures, reading.get("shapes") or {})
        if shapes and not isinstance(model, Network):
            network = network_of(model, reading | {"shapes": shapes})
        return images.attach(network, pictures)
    if not isinstance(model, Network):
        network = read(model, **reading)
        # Its layers hold a second copy of the weights, in cycles that only the collector frees.
        network = Network(network.graph, network.output_names, network.metadata, network.origin)
        if _weight_bytes(network.graph) > _WORTH_COLLECTING:
            gc.collect()
        return network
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
