"""A plan to a CPU program: trace each distinct kernel, and compile them with the plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firesteel import lang
from firesteel.backends import plan_code
from firesteel.backends.cpu import (
    assembler,
    attention,
    depthwise,
    emitter,
    limit,
    loop_kernel,
    lowering,
    pool,
    product,
    serial,
    winograd,
    winograd_kernel,
)
from firesteel.backends.cpu.targets import TARGETS, Target
from firesteel.backends.program import KernelCode, Progress
from firesteel.dtypes import FLOAT32
from firesteel.format.manifest import Processor, Program
from firesteel.graph import Graph, rewrite
from firesteel.graph.serial import Scan, Sort, Suppress
from firesteel.schedule.plan import Kernel, Plan
from firesteel.symbolic import Dim

# Each traces a kernel's body, and returns an estimate of its cycles.
_GENERATORS: dict[type, Callable[[Kernel, Target], Dim]] = {
    type(None): loop_kernel.generate,
    product.PackedMatMul: product.generate_matmul,
    product.PackedConv: product.generate_conv,
    depthwise.DepthwiseConv: depthwise.generate,
    winograd.WinogradConv: winograd_kernel.generate,
    attention.PackedAttention: attention.generate,
    Scan: serial.generate_scan,
    Sort: serial.generate_sort,
    Suppress: serial.generate_suppress,
}
# Small kernels share a module, as each module has a fixed cost in time and in loaded pages.
_MODULE_INSTRUCTIONS = 1500


@dataclass(frozen=True)
class CpuBackend:
    target: Target
    uses_winograd: bool = True

    @property
    def lanes(self) -> int:
        return self.target.lanes(FLOAT32)

    def regroup(self, graph: Graph) -> Graph:
        return graph

    def lower(self, graph: Graph) -> Graph:
        return rewrite(graph, lowering.rules(self.target, self.uses_winograd))

    def compile(self, plan: Plan, progress: Progress) -> tuple[Program, dict[str, Any]]:
        target = self.target
        kernels: dict[Kernel, KernelCode] = {}
        modules = [[limit.function(target)]]
        distinct = dict.fromkeys(launch.kernel for launch in plan.launches)
        for n, spec in enumerate(distinct):
            progress("generating kernels", n, len(distinct))
            function, kernels[spec] = self._trace(f"kernel{n}", spec)
            if sum(traced.length for traced in modules[-1]) > _MODULE_INSTRUCTIONS:
                modules.append([])
            modules[-1].append(function)
        linked = plan_code.generate(plan, kernels)
        modules.append(linked.functions)
        sources = [emitter.emit(module, target.architecture) for module in modules]
        objects = assembler.assemble_all(
            sources, target.machine, lambda done: progress("compiling", done, len(sources))
        )
        sections = {"runtime": [runtime_object(target.architecture)], "code": objects}
        processor = Processor(target.architecture, target.features)
        return linked.program(target.name, "cpu", processor, sections)

    def _trace(self, name: str, spec: Kernel) -> tuple[lang.Function, KernelCode]:
        cycles: list[Dim] = []
        generate = _GENERATORS[type(spec.primitive)]
        function = lang.trace_kernel(name, lambda: cycles.append(generate(spec, self.target)))
        code = KernelCode(
            name, tuple(function.arguments), function.tasks, function.scratch_bytes, cycles[0]
        )
        return function, code


@functools.cache
def runtime_object(architecture: str) -> bytes:
    """The pool and the function table. It is the same in every engine, so they share one pool."""
    baseline = [t for t in TARGETS.values() if t.architecture == architecture][-1]
    return assembler.assemble(emitter.emit(pool.functions(), architecture), baseline.machine)
