"""Mixed placement: a kernel that the GPU lacks is compiled for the CPU that runs the plan."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from firesteel import lang
from firesteel.backends.cpu.backend import CpuBackend
from firesteel.backends.cpu.targets import TARGETS, Target
from firesteel.backends.program import Bytes, KernelCode, Slot
from firesteel.errors import HostOperatorError
from firesteel.format import cuda
from firesteel.schedule.plan import Kernel, Launch, Plan


def refuse(on_cpu: Mapping[Kernel, Sequence[Launch]], allowed: bool | frozenset[str]) -> None:
    kinds = () if isinstance(allowed, bool) else allowed
    layers = (layer for group in on_cpu.values() for launch in group for layer in launch.layers)
    refused = dict.fromkeys(str(layer) for layer in layers if layer.operator not in kinds)
    if refused and allowed is not True:
        raise HostOperatorError(
            "these have no GPU kernel and would run on the CPU, which cpu_operators refuses: "
            + ", ".join(refused)
        )


def processor(has_kernels: bool) -> Target:
    """The engine may be for another machine, so this asks no more than any host of such a GPU has.
    A plan alone gains nothing from vectors."""
    if has_kernels and platform.machine() == "x86_64":
        return TARGETS["x86-64-v3"]
    return [x for x in TARGETS.values() if x.architecture == platform.machine()][-1]


def trace(
    name: str, launches: Sequence[Launch], plan: Plan, host: Target
) -> tuple[lang.Function, KernelCode, cuda.Kernel]:
    """For the launches of one kernel."""
    first = launches[0]
    function, code = CpuBackend(host).trace(name, first.kernel)
    writers = Counter(buffer for x in plan.launches for buffer in x.buffers[: x.written])
    fills = all(writers[buffer] == 1 for x in launches for buffer in x.buffers[: x.written])
    slots = [key.number if isinstance(key, Slot) else -1 for key in code.arguments]
    buffers = (key for n in range(len(first.buffers)) for key in (Slot(n), Bytes(n)))
    arguments = (*code.arguments, *buffers, code.tasks, code.scratch_bytes, code.cycles)
    kernel = cuda.Kernel(0, len(first.buffers), [], cuda.OnCpu(slots, first.written, fills))
    return function, replace(code, arguments=arguments), kernel
