"""The plan as native code: size arithmetic, guards, launches, branches and loops in one function.

It reaches the device only through the function table, so this is the same for every back end.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from firesteel import errors, lang, symbolic
from firesteel.backends.program import FAILURE_RECORD, Bytes, External, KernelCode, Slot
from firesteel.dtypes import FLOAT64, INT64
from firesteel.format import abi, manifest
from firesteel.format.abi import Run
from firesteel.graph import Failure
from firesteel.graph.core import SEED
from firesteel.lang import INDEX, WORDS, Number, Pointer, control, kernel
from firesteel.schedule import plan as steps
from firesteel.schedule import work
from firesteel.schedule.plan import Buffer, Kernel, Plan, Step
from firesteel.symbolic import Call, Dim, Expr, Symbol

# More than any machine has, and far enough below 2**63 that an estimate in floats can tell.
_MAX_BYTES = 2.0**47
# For a loop that launches nothing, and so would never check in.
_TRIPS_PER_CHECK_IN = 1 << 24


@dataclass
class Linked:
    """The plan's functions, and the tables that their numbers refer to."""

    plan: Plan
    kernels: Mapping[Kernel, KernelCode]
    functions: list[lang.Function] = field(default_factory=list)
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


def generate(plan: Plan, kernels: Mapping[Kernel, KernelCode]) -> Linked:
    linked = Linked(plan, kernels)
    linked.sites = {launch: n for n, launch in enumerate(plan.launches)}
    constants = plan.constants
    linked.arrays = [b.data.transpose(b.order) for b in constants if b.data is not None]
    linked.weights = {buffer: n for n, buffer in enumerate(constants)}
    linked.functions = [
        lang.trace(abi.PREFIX + "run", [WORDS], INDEX, lambda run: _Frame(linked, run).run()),
        lang.trace(abi.PREFIX + "infer", [WORDS], INDEX, lambda run: _Frame(linked, run).infer()),
    ]
    return linked


def _binds_nothing(step: Step) -> bool:
    return not (isinstance(step, steps.ReadSize | steps.Repeat) or getattr(step, "sizes", None))


class _Frame:
    """The state of the function being generated: the sizes and addresses that it has so far."""

    def __init__(self, linked: Linked, run: Pointer) -> None:
        self.linked, self.plan, self.state = linked, linked.plan, run
        self.sizes: dict[Any, Any] = {SEED: run[Run.SEED]}
        self.addresses: dict[Buffer, Any] = {}
        self.origins: dict[Symbol, tuple[str, int]] = {}
        self.descriptors: dict[Buffer, Pointer] = {}
        self.kernel_numbers = {spec: n for n, spec in enumerate(linked.kernels)}
        self.weights, self.table = (lang.pointer(run[at], INT64) for at in (Run.WEIGHTS, Run.TABLE))
        self.opening = list(itertools.takewhile(_binds_nothing, self.plan.steps))
        self.workspace_bytes: Any = 0
        lengths = [len(code.arguments) for code in linked.kernels.values()]
        self.words = lang.local(INT64, max(lengths, default=0) + 1)
        descriptor = lang.pointer(run[Run.TENSORS], INT64)
        for buffer in (*self.plan.inputs, *self.plan.outputs):
            self.descriptors[buffer] = descriptor
            if buffer.is_external:
                self.addresses[buffer] = descriptor[0]
            descriptor += 1 + len(buffer.shape)
        for name, buffer in zip(self.plan.input_names, self.plan.inputs, strict=True):
            for axis, dim in enumerate(buffer.shape):
                self._accept(name, axis, dim, self.descriptors[buffer][1 + axis])

    def _accept(self, name: str, axis: int, dim: Dim, given: Number) -> None:
        """Bind or check one size of an input."""
        actual = symbolic.symbol(f"given {len(self.sizes)}")
        self.sizes[actual] = given
        has = (f"input {name!r} has ", actual, f" along axis {axis}")
        if not isinstance(dim, Symbol):
            self._fail_unless(given == self.size(dim), errors.ShapeError, *has, ", but needs ", dim)
        elif dim in self.origins:
            other, its_axis = self.origins[dim]
            rule = (
                f", but input {other!r} has ",
                dim,
                f" along axis {its_axis}. Both are {dim.name!r}, so they must be equal",
            )
            self._fail_unless(given == self.sizes[dim], errors.ShapeError, *has, *rule)
        else:
            low, high = dim.bounds
            limits = f" ({dim.name!r}), but the engine takes from {low} to {high}"
            self._fail_unless((given >= low) & (given <= high), errors.ShapeError, *has, limits)
            self.sizes[dim], self.origins[dim] = given, (name, axis)

    def size(self, dim: Dim) -> Any:
        return lang.size(dim, self.sizes)

    def address(self, buffer: Buffer) -> Any:
        if buffer.data is not None:
            return self.weights[self.linked.weights[buffer]]
        return self.addresses[buffer]

    def _fail_unless(self, holds: Any, error: type[errors.Error], *parts: str | Dim) -> None:
        failure = Failure(error, parts)
        with lang.when(~lang.cast(holds, bool)):
            known = dict(self.sizes)
            self.state[Run.FAILURE] = self.linked.number(failure)
            for n, detail in enumerate(failure.details[: abi.MAX_DETAILS], 1):
                self.state[Run.FAILURE + n] = lang.size(detail, known)
            lang.finish(error.code)

    def _device(self, function: str, *arguments: Any) -> Number:
        return lang.call(self.table[abi.TABLE.index(function)], INDEX, self.state, *arguments)

    def _pass_on(self, status: Number) -> None:
        with lang.when(status):
            lang.finish(status)

    def run(self) -> Number:
        self.state[Run.CYCLES] = 0
        self._steps(self.plan.steps)
        return self._device("synchronize")

    def infer(self) -> int:
        """Check the guards that need only the inputs' sizes, and report what those decide."""
        for step in self.opening:
            if isinstance(step, steps.Require):
                self._require(step)
            elif isinstance(step, steps.Allocate):
                self._check_bytes(step.bytes)
                if self._is_in_workspace(step):
                    self.workspace_bytes += self.size(step.bytes)
        self.state[Run.WORKSPACE_BYTES] = self.workspace_bytes
        for buffer in self.plan.outputs:
            if buffer.is_external:
                self._check_bytes(buffer.bytes)
            for axis, dim in enumerate(buffer.shape, 1):
                is_known = symbolic.symbols(dim) <= self.origins.keys()
                # A size is only negative if it breaks a guard that the run has yet to reach.
                self.descriptors[buffer][axis] = (
                    self.size(symbolic.maximum(dim, 0)) if is_known else -1
                )
        return 0

    def _is_in_workspace(self, step: steps.Allocate) -> bool:
        """The caller can supply the arenas whose sizes follow from the inputs' alone."""
        return step in self.opening and all(buffer.block is None for buffer in step.offsets)

    def _steps(self, body: Sequence[Step]) -> None:
        for step in body:
            match step:
                case steps.Launch(may_be_in_place=True, buffers=(copy, source)):
                    with lang.when(self.address(copy) != self.address(source)):
                        self._launch(step)
                case steps.Launch():
                    self._launch(step)
                case steps.Require():
                    self._require(step)
                case steps.Allocate():
                    self._allocate(step)
                case steps.ReadSize():
                    self._read_size(step)
                case steps.Branch():
                    self._branch(step)
                case steps.Repeat():
                    self._repeat(step)
                case steps.CallHost():
                    self._call_host(step)
                case steps.Publish():
                    for buffer in step.outputs:
                        self._describe(self.descriptors[buffer], buffer)

    def _describe(self, descriptor: Pointer, buffer: Buffer) -> None:
        for n, word in enumerate((self.address(buffer), *map(self.size, buffer.shape))):
            descriptor[n] = word

    def _launch(self, step: steps.Launch) -> None:
        code = self.linked.kernels[step.kernel]
        for n, key in enumerate(code.arguments):
            if isinstance(key, Slot):
                self.words[n] = self.address(step.buffers[key.number])
            elif isinstance(key, External):
                number = self.linked.externals.setdefault(key.name, len(self.linked.externals))
                self.words[n] = lang.pointer(self.state[Run.FUNCTIONS], INT64)[number]
            elif isinstance(key, Failure):
                self.words[n] = self.linked.number(key)
            elif isinstance(key, Expr | int):
                self.words[n] = self.size(key)
            elif isinstance(key, Bytes):
                self.words[n] = self.size(step.buffers[key.number].bytes)
            else:
                assert key == FAILURE_RECORD
                self.words[n] = self.state[Run.DEVICE_FAILURE]
        with lang.when(self.state[Run.WORK]):
            totals = lang.pointer(self.state[Run.WORK], INT64) + 2 * self.linked.sites[step]
            known = dict(self.sizes)
            totals[0] += lang.size(work.operations(step), known)
            totals[1] += lang.size(work.traffic(step), known)
        handle = lang.pointer(self.state[Run.KERNELS], INT64)[self.kernel_numbers[step.kernel]]
        needs = map(self.size, (code.tasks, code.scratch_bytes, code.cycles))
        self._pass_on(
            self._device("launch", self.linked.sites[step], handle, self.words.address, *needs)
        )

    def _require(self, step: steps.Require) -> None:
        """The message goes on to say which inputs gave the sizes that broke the rule."""
        parts = list(step.failure.parts)
        blamed = [s for s in self.origins if s in symbolic.symbols(step.condition)]
        for n, symbol in enumerate(blamed):
            name, axis = self.origins[symbol]
            lead = ", and input" if n else ". Input"
            parts += [f"{lead} {name!r} has ", symbol, f" along axis {axis} ({symbol.name!r})"]
        self._fail_unless(self.size(step.condition), step.failure.error, *parts)

    def _check_bytes(self, size: Dim) -> None:
        """Refuse a size that is absurd, or has overflowed, by computing it again in floats."""
        if symbolic.bounds(size)[1] >= _MAX_BYTES:
            known = {s: lang.cast(self.sizes[s], FLOAT64) for s in symbolic.symbols(size)}
            estimate = lang.number(symbolic.evaluate(size, known, self._roughly), FLOAT64)
            message = "these sizes need more memory than any machine has"
            self._fail_unless(estimate < _MAX_BYTES, errors.OutOfMemoryError, message)

    def _roughly(self, call: Call, arguments: list[Any]) -> Number:
        a, *rest = (lang.number(x, FLOAT64) for x in arguments)
        if call.function == "floordiv":
            return a / lang.maximum(rest[0], 1.0)
        if call.function in ("min", "max"):
            return (lang.minimum if call.function == "min" else lang.maximum)(a, *rest)
        return lang.select(a, *rest) if rest else lang.cast(self.size(call), FLOAT64)

    def _allocate(self, step: steps.Allocate) -> None:
        self._check_bytes(step.bytes)
        request = [self.size(dim) for dim in (step.block, step.bytes, step.keep)]
        if self._is_in_workspace(step):
            workspace = self.state[Run.WORKSPACE]
            found = lang.Variable(workspace + self.workspace_bytes)
            with lang.when(workspace == 0):
                found.set(self._device("allocate", *request))
            base = found.get()
            self.workspace_bytes += request[1]
        else:
            base = self._device("allocate", *request)
        message = ("could not get ", step.bytes, " bytes of working memory")
        self._fail_unless(base, errors.OutOfMemoryError, *message)
        self.addresses.update((buffer, base + self.size(at)) for buffer, at in step.offsets.items())

    def _read_size(self, step: steps.ReadSize) -> None:
        self._pass_on(self._device("copy", self.words.address, self.address(step.buffer), 8))
        self.sizes[step.symbol] = value = self.words[0]
        low, high = step.symbol.bounds
        self._fail_unless((value >= low) & (value <= high), step.failure.error, *step.failure.parts)

    def _scoped(
        self, body: Sequence[Step], sizes: dict[Any, Any], then: Sequence[Dim]
    ) -> list[Any]:
        """Generate a body with some more sizes, and return the values of `then` at its end."""
        outer = self.sizes, self.addresses
        self.sizes, self.addresses = self.sizes | sizes, dict(self.addresses)
        self._steps(body)
        results = [self.size(dim) for dim in then]
        self.sizes, self.addresses = outer
        return results

    def _branch(self, step: steps.Branch) -> None:
        variables = {symbol: lang.Variable(0) for symbol in step.sizes}
        sides = control.fork(self.size(step.condition))
        for n, (side, body) in enumerate(zip(sides, steps.bodies(step), strict=True)):
            with control.inside(side):
                results = self._scoped(body, {}, [pair[n] for pair in step.sizes.values()])
                for variable, result in zip(variables.values(), results, strict=True):
                    variable.set(result)
        self.sizes.update((symbol, variable.get()) for symbol, variable in variables.items())

    @kernel
    def _repeat(self, step: steps.Repeat) -> None:
        changing = {**step.sizes, step.trip: (0, step.trip + 1)}
        variables = {s: lang.Variable(self.size(first)) for s, (first, _) in changing.items()}
        limit, proceeds = self.size(step.limit), lang.number(True)
        while proceeds & (variables[step.trip].get() < limit):
            now = {symbol: variable.get() for symbol, variable in variables.items()}
            go_on, *results = self._scoped(
                step.body, now, [step.proceed, *(then for _, then in changing.values())]
            )
            for variable, result in zip(variables.values(), results, strict=True):
                variable.set(result)
            proceeds = lang.cast(go_on, bool)
            if variables[step.trip].get() % _TRIPS_PER_CHECK_IN == 0:
                self._ask_host(abi.CHECK_IN)
        self.sizes.update((symbol, variable.get()) for symbol, variable in variables.items())

    def _call_host(self, step: steps.CallHost) -> None:
        buffers = step.inputs + step.outputs
        descriptor = first = lang.local(INT64, sum(1 + len(b.shape) for b in buffers) + 1)
        for buffer in buffers:
            self._describe(descriptor, buffer)
            descriptor += 1 + len(buffer.shape)
        self.linked.host_calls.append(step)
        self.state[Run.HOST_TENSORS] = first.address
        self._ask_host(len(self.linked.host_calls) - 1)

    def _ask_host(self, number: int) -> None:
        self._pass_on(self._device("synchronize"))
        self.state[Run.HOST_CALL] = number
        self._pass_on(self._device("call_host"))
