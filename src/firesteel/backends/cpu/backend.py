"""A plan to a CPU program: trace each distinct kernel, and compile them with the plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from firesteel import dtypes, lang
from firesteel.backends import plan_code
from firesteel.backends.cpu import (
    assembler,
    attention,
    block_product,
    custom,
    depthwise,
    dots,
    emitter,
    limit,
    loop_kernel,
    lowering,
    paged_attention,
    paired_kernel,
    pairing,
    pool,
    product,
    product_kernel,
    resample,
    serial,
    sorting,
    strip_product,
    suppression,
    thin_conv,
    winograd,
    winograd_kernel,
)
from firesteel.backends.cpu.targets import TARGETS, Target
from firesteel.backends.custom import KernelBody, LibraryBody
from firesteel.backends.program import KernelCode, Progress
from firesteel.dtypes import FLOAT32
from firesteel.format.manifest import Processor, Program
from firesteel.graph import Graph, rewrite
from firesteel.graph.products import Conv
from firesteel.graph.resample import Resample
from firesteel.graph.serial import Scan, Sort, Suppress
from firesteel.ops.selection import RankedBoxes
from firesteel.schedule.plan import Kernel, Plan
from firesteel.schedule.sharing import share_kernels
from firesteel.symbolic import Dim, Shape

# Each traces a kernel's body, and returns an estimate of its cycles.
_GENERATORS: dict[type, Callable[[Kernel, Target], Dim]] = {
    type(None): loop_kernel.generate,
    product.PackedMatMul: product_kernel.generate,
    strip_product.StripMatMul: strip_product.generate,
    product.PackedConv: product_kernel.generate,
    pairing.PairedProduct: paired_kernel.generate,
    thin_conv.ThinConv: thin_conv.generate,
    depthwise.DepthwiseConv: depthwise.generate,
    winograd.WinogradConv: winograd_kernel.generate,
    attention.PackedAttention: attention.generate,
    Resample: resample.generate,
    KernelBody: custom.generate_kernel,
    LibraryBody: custom.generate_library_call,
    block_product.PackedBlockMatMul: block_product.generate,
    paged_attention.CachedAttention: paged_attention.generate,
    Scan: serial.generate_scan,
    serial.ScanAcross: serial.generate_scan_across,
    Sort: sorting.generate,
    Suppress: suppression.generate_suppress,
    RankedBoxes: suppression.generate_ranked,
}
# Small kernels share a module, as each module has a fixed cost in time and in loaded pages.
_MODULE_INSTRUCTIONS = 1500


@dataclass(frozen=True)
class CpuBackend:
    target: Target
    choices: lowering.Choices = field(default_factory=lowering.Choices)

    streams = 1  # Each launch has all the threads.

    @property
    def lanes(self) -> int:
        return self.target.lanes(FLOAT32)

    @property
    def square(self) -> int:
        return self.lanes

    @property
    def short_sum_words(self) -> int:
        """How many words of int8 products the fastest kernel sums in 16 bits, or 0 if it is exact
        for any weights."""
        return max(dot.short_words for dot, _ in self.target.dots)

    @property
    def only_stores(self) -> frozenset[str]:
        has_bf16 = dots.VDPBF16PS in dict(self.target.dots)
        return frozenset(["fp16"] if has_bf16 else ["fp16", "bf16"])

    def keeps_float(self, conv: Conv, x: Shape, w: Shape, precision: str = "int8") -> bool:
        """Whether a convolution of these shapes is as fast in float32 as in int8, or in int16."""
        if conv.groups > 1 and w[1] == 1:
            return True
        weights = dtypes.of(precision)
        return self.choices.uses_winograd and not lowering.gains_from_integers(
            conv, self.choices.typical(x), w, self.target, weights
        )

    def describe(self, precision: str) -> str:
        """What a precision does on this target, in one line."""
        if precision in ("int8", "int16"):
            dot = self.target.fastest(dtypes.of(precision))
            return f"{precision} products have exact int32 sums, by {dot.name} at best"
        if precision == "bf16" and precision not in self.only_stores:
            return f"bf16 products have float32 sums, by {dots.VDPBF16PS.name}"
        if precision in ("fp16", "bf16"):
            return (
                f"{precision} saves memory, not arithmetic: weights are stored in 16 bits, "
                "and multiplied in float32"
            )
        return "products keep the model's own types"

    def regroup(self, graph: Graph) -> Graph:
        return graph

    def lower(self, graph: Graph) -> Graph:
        rules = lowering.rules(self.target, self.choices)
        return rewrite(graph, [*rules, block_product.tied_tables(graph, self.target)])

    def compile(self, plan: Plan, progress: Progress) -> tuple[Program, dict[str, Any]]:
        target = self.target
        kernels: dict[Kernel, KernelCode] = {}
        modules = _Modules(target.architecture, [limit.function(target)])
        share_kernels(plan)
        distinct = dict.fromkeys(launch.kernel for launch in plan.launches)
        for n, spec in enumerate(distinct):
            progress("generating kernels", n, len(distinct))
            function, kernels[spec] = self.trace(f"kernel{n}", spec)
            modules.add(function)
        modules.close()
        linked = plan_code.generate(plan, kernels, modules.add)
        sources = modules.close()
        objects = assembler.assemble_all(
            sources, target.machine, lambda done: progress("compiling", done, len(sources))
        )
        sections = {"runtime": [runtime_object(target.architecture)], "code": objects}
        processor = Processor(target.architecture, target.features)
        return linked.program(target.name, "cpu", processor, sections)

    def trace(self, name: str, spec: Kernel) -> tuple[lang.Function, KernelCode]:
        cycles: list[Dim] = []
        generate = _GENERATORS[type(spec.primitive)]
        function = lang.trace_kernel(name, lambda: cycles.append(generate(spec, self.target)))
        code = KernelCode(
            name, tuple(function.arguments), function.tasks, function.scratch_bytes, cycles[0]
        )
        return function, code


@dataclass
class _Modules:
    """Functions become text a module at a time, as their loop IR takes several times the memory."""

    architecture: str
    functions: list[lang.Function]
    sources: list[str] = field(default_factory=list)

    def add(self, function: lang.Function) -> None:
        if sum(traced.length for traced in self.functions) > _MODULE_INSTRUCTIONS:
            self.close()
        self.functions.append(function)

    def close(self) -> list[str]:
        """End the open module, and return them all."""
        self.sources.append(emitter.emit(self.functions, self.architecture))
        self.functions = []
        return self.sources


@functools.cache
def runtime_object(architecture: str) -> bytes:
    """The pool and the function table. It is the same in every engine, so they share one pool."""
    baseline = [t for t in TARGETS.values() if t.architecture == architecture][-1]
    return assembler.assemble(emitter.emit(pool.functions(), architecture), baseline.machine)
