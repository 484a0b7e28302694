"""The tables of the manifest that the numbers in a plan's native code refer to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from firesteel.backends.program import KernelCode
from firesteel.format import abi, manifest
from firesteel.graph import Failure
from firesteel.schedule import plan as steps
from firesteel.schedule import work
from firesteel.schedule.plan import Buffer, Kernel, Plan, Step


@dataclass
class Linked:
    plan: Plan
    kernels: Mapping[Kernel, KernelCode]
    weights: dict[Buffer, int] = field(default_factory=dict)  # Each constant's number.
    arrays: list[np.ndarray] = field(default_factory=list)
    failures: dict[Failure, int] = field(default_factory=dict)
    sites: dict[Step, int] = field(default_factory=dict)
    host_calls: list[steps.CallHost] = field(default_factory=list)
    externals: dict[str, int] = field(default_factory=dict)

    def number(self, failure: Failure) -> int:
        return self.failures.setdefault(failure, len(self.failures) + 1)

    def program(
        self, target: str, device: str, processor: manifest.Processor, sections: dict[str, Any]
    ) -> tuple[manifest.Program, dict[str, Any]]:
        order = {spec: n for n, spec in enumerate(self.kernels)}
        read = {x for step in steps.walk(self.plan.steps) for x in work.usually_touches(step)}
        program = manifest.Program(
            target=target,
            device=device,
            processor=processor,
            kernels=tuple(code.name for code in self.kernels.values()),
            blocks=self.plan.blocks,
            uses_seed=self.plan.uses_seed,
            failures=tuple(map(_failure_entry, self.failures)),
            launches=tuple(_launch_entry(launch, order) for launch in self.plan.launches),
            host_calls=tuple(map(_host_entry, self.host_calls)),
            functions=tuple(self.externals),
            updates=tuple(self.plan.updates),
            spare_weights=tuple(n for buffer, n in self.weights.items() if buffer not in read),
        )
        return program, {**sections, "weights": self.arrays}


def _failure_entry(failure: Failure) -> manifest.Message:
    known = failure.details[: abi.MAX_DETAILS]
    parts = (known.index(part) if part in known else str(part) for part in failure.parts)
    return manifest.Message(failure.error.code, tuple(parts))


def _launch_entry(launch: steps.Launch, order: Mapping[Kernel, int]) -> manifest.Launch:
    result = launch.buffers[0]
    layers = tuple((layer.name, layer.operator) for layer in launch.layers)
    shape = f"{result.dtype.name}{list(result.shape)}"
    return manifest.Launch(order[launch.kernel], launch.kernel.name, shape, layers)


def _host_entry(call: steps.CallHost) -> manifest.HostCall:
    inputs, outputs = (
        tuple((buffer.dtype.name, len(buffer.shape)) for buffer in side)
        for side in (call.inputs, call.outputs)
    )
    return manifest.HostCall(
        call.operator.name, call.operator.attributes, str(call.layer), inputs, outputs
    )
