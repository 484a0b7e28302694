"""The plan as native code: size arithmetic, guards, launches, branches and loops.

It reaches the device only through the function table, so this is the same for every back end.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from firesteel import errors, lang, symbolic
from firesteel.backends.linked import Linked
from firesteel.backends.program import FAILURE_RECORD, THREADS, Bytes, External, KernelCode, Slot
from firesteel.dtypes import FLOAT64, INT64
from firesteel.format import abi
from firesteel.format.abi import Run
from firesteel.graph import Failure
from firesteel.graph.core import SEED
from firesteel.lang import INDEX, WORDS, Number, Pointer, control, ir, kernel
from firesteel.schedule import plan as steps
from firesteel.schedule import work
from firesteel.schedule.plan import Buffer, Kernel, Plan, Step
from firesteel.symbolic import Call, Dim, Expr, Symbol

# More than any machine has, and far enough below 2**63 that an estimate in floats can tell.
_MAX_BYTES = 2.0**47
# For a loop that launches nothing, and so would never check in.
_TRIPS_PER_CHECK_IN = 1 << 24
# LLVM's time grows faster than the length of a function, so a longer plan is cut into parts.
_PART_STEPS = 64
_GIVEN = symbolic.symbol("given")
_WORKSPACE_USED = "workspace used"


def generate(
    plan: Plan, kernels: Mapping[Kernel, KernelCode], finished: Callable[[lang.Function], None]
) -> Linked:
    """`finished` is given each of the plan's functions."""
    linked = Linked(plan, kernels)
    linked.sites = {launch: n for n, launch in enumerate(plan.launches)}
    constants = plan.constants
    linked.arrays = [b.data.transpose(b.order) for b in constants if b.data is not None]
    linked.weights = {buffer: n for n, buffer in enumerate(constants)}
    shared = _Shared(linked, finished)
    for name, body in (("run", _Frame.run), ("infer", _Frame.infer)):
        entry = functools.partial(_enter, shared, body)
        finished(lang.trace(abi.PREFIX + name, [WORDS], INDEX, entry))
    return linked


def _enter(shared: _Shared, body: Callable[[_Frame], Any], run: Pointer) -> Any:
    frame = _Frame(shared, run, lang.local(INT64, len(shared.words)))
    frame.start()
    return body(frame)


def _bound(step: Step) -> list[Symbol]:
    """The symbols that have a value from this step on."""
    if isinstance(step, steps.Repeat):
        return [*step.sizes, step.trip]
    if isinstance(step, steps.Branch):
        return list(step.sizes)
    return [step.symbol] if isinstance(step, steps.ReadSize) else []


def _length(step: Step) -> int:
    """How many steps it adds to its function. A long body has functions of its own."""
    inner = (sum(map(_length, body)) for body in steps.bodies(step))
    return 1 + sum(length for length in inner if length <= _PART_STEPS)


class _Shared:
    """What all the functions of a plan agree on. They hand sizes and addresses to each other in
    one array, which has a word for each symbol and each allocation."""

    def __init__(self, linked: Linked, finished: Callable[[lang.Function], None]) -> None:
        self.linked, self.finished, plan = linked, finished, linked.plan
        self.kernel_numbers = {spec: n for n, spec in enumerate(linked.kernels)}
        self.most_arguments = max((len(x.arguments) for x in linked.kernels.values()), default=0)
        self.opening = dict.fromkeys(itertools.takewhile(lambda x: not _bound(x), plan.steps))
        ends = (*plan.inputs, *plan.outputs)
        starts = itertools.accumulate((1 + len(buffer.shape) for buffer in ends), initial=0)
        self.descriptors = dict(zip(ends, starts, strict=False))
        self.origins: dict[Symbol, tuple[int, int]] = {}  # The first input and axis of each.
        for n, buffer in enumerate(plan.inputs):
            for axis, dim in enumerate(buffer.shape):
                if isinstance(dim, Symbol):
                    self.origins.setdefault(dim, (n, axis))
        keys: list[Hashable] = [_WORKSPACE_USED, SEED, THREADS, *self.origins]
        for step in steps.walk(plan.steps):
            keys += [step] if isinstance(step, steps.Allocate) else _bound(step)
        self.words = {key: n for n, key in enumerate(dict.fromkeys(keys))}
        self.allocations: dict[Buffer, steps.Allocate] = {}  # The latest, as code is generated.
        self.serial = itertools.count()


class _Frame:
    """The function being generated, and the sizes that it has computed so far."""

    def __init__(self, shared: _Shared, run: Pointer, memory: Pointer) -> None:
        self.shared, self.linked, self.plan = shared, shared.linked, shared.linked.plan
        self.state, self.memory = run, memory
        self.sizes: dict[Any, Any] = {}
        self.weights, self.table, self.tensors = (
            lang.pointer(run[at], INT64) for at in (Run.WEIGHTS, Run.TABLE, Run.TENSORS)
        )
        self.words = lang.local(INT64, shared.most_arguments + 1)

    def _in_parts(
        self,
        items: Sequence[Any],
        add: Callable[[_Frame, Any], None],
        length: Callable[[Any], int] = lambda _: 1,
    ) -> None:
        """Add the code of each item: here if they are few, and else in functions called here."""

        def part(some: Sequence[Any], run: Pointer, memory: Pointer) -> int:
            frame = _Frame(self.shared, run, memory)
            for item in some:
                add(frame, item)
            return 0

        parts: dict[int, list[Any]] = {}
        for item, end in zip(items, itertools.accumulate(map(length, items)), strict=True):
            parts.setdefault((end - 1) // _PART_STEPS, []).append(item)
        if max(parts, default=0) == 0:
            for item in items:
                add(self, item)
            return
        for some in parts.values():
            name, body = f"part{next(self.shared.serial)}", functools.partial(part, some)
            self.shared.finished(lang.trace(name, [WORDS, WORDS], INDEX, body))
            self._pass_on(lang.call(name, INDEX, self.state, self.memory))

    def start(self) -> None:
        self._keep(
            {SEED: self.state[Run.SEED], THREADS: self.state[Run.THREADS], _WORKSPACE_USED: 0}
        )
        axes = [(n, a) for n, x in enumerate(self.plan.inputs) for a in range(len(x.shape))]
        self._in_parts(axes, _Frame._accept)

    def _accept(self, place: tuple[int, int]) -> None:
        """Bind or check one size of an input."""
        (n, axis), names = place, self.plan.input_names
        dim = self.plan.inputs[n].shape[axis]
        self.sizes[_GIVEN] = given = self._descriptor(self.plan.inputs[n])[1 + axis]
        has = (f"input {names[n]!r} has ", _GIVEN, f" along axis {axis}")
        if not isinstance(dim, Symbol):
            self._fail_unless(given == self.size(dim), errors.ShapeError, *has, ", but needs ", dim)
        elif self.shared.origins[dim] != place:
            other, its_axis = self.shared.origins[dim]
            rule = (
                f", but input {names[other]!r} has ",
                dim,
                f" along axis {its_axis}. Both are {dim.name!r}, so they must be equal",
            )
            self._fail_unless(given == self.size(dim), errors.ShapeError, *has, *rule)
        else:
            low, high = dim.bounds
            limits = f" ({dim.name!r}), but the engine takes from {low} to {high}"
            self._fail_unless((given >= low) & (given <= high), errors.ShapeError, *has, limits)
            self._keep({dim: given})

    def _keep(self, values: Mapping[Any, Any]) -> None:
        for key, value in values.items():
            self.memory[self.shared.words[key]] = value
            self.sizes.pop(key, None)

    def _kept(self, key: Hashable) -> Number:
        return self.memory[self.shared.words[key]]

    def size(self, dim: Dim) -> Any:
        for symbol in sorted(symbolic.symbols(dim), key=lambda symbol: symbol.order):
            if symbol not in self.sizes or not ir.is_usable(self.sizes[symbol]):
                self.sizes[symbol] = self._kept(symbol)
        return lang.size(dim, self.sizes)

    def address(self, buffer: Buffer) -> Any:
        if buffer.data is not None:
            return self.weights[self.linked.weights[buffer]]
        if buffer.is_external:
            return self._descriptor(buffer)[0]
        allocation = self.shared.allocations[buffer]
        return self._kept(allocation) + self.size(allocation.offsets[buffer])

    def _descriptor(self, buffer: Buffer) -> Pointer:
        return self.tensors + self.shared.descriptors[buffer]

    def _fail_unless(self, holds: Any, error: type[errors.Error], *parts: str | Dim) -> None:
        failure = Failure(error, parts)
        with lang.when(~lang.cast(holds, bool)):
            self.state[Run.FAILURE] = self.linked.number(failure)
            for n, detail in enumerate(failure.details[: abi.MAX_DETAILS], 1):
                self.state[Run.FAILURE + n] = self.size(detail)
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
        checks = [x for x in self.shared.opening if isinstance(x, steps.Require | steps.Allocate)]
        self._in_parts(checks, _Frame._foresee)
        self.state[Run.WORKSPACE_BYTES] = self._kept(_WORKSPACE_USED)
        self._in_parts(self.plan.outputs, _Frame._predict)
        return 0

    def _foresee(self, step: steps.Require | steps.Allocate) -> None:
        if isinstance(step, steps.Require):
            self._require(step)
        else:
            self._check_bytes(step.bytes)
            if self._is_in_workspace(step):
                self._keep({_WORKSPACE_USED: self._kept(_WORKSPACE_USED) + self.size(step.bytes)})

    def _predict(self, output: Buffer) -> None:
        if output.is_external:
            self._check_bytes(output.bytes)
        for axis, dim in enumerate(output.shape, 1):
            is_known = all(symbol in self.shared.origins for symbol in symbolic.symbols(dim))
            # A size is only negative if it breaks a guard that the run has yet to reach.
            self._descriptor(output)[axis] = self.size(symbolic.maximum(dim, 0)) if is_known else -1

    def _is_in_workspace(self, step: steps.Allocate) -> bool:
        """The caller can supply the arenas whose sizes follow from the inputs' alone."""
        return step in self.shared.opening and all(buffer.block is None for buffer in step.offsets)

    def _steps(self, body: Sequence[Step]) -> None:
        self._in_parts(body, _Frame._step, _length)

    def _step(self, step: Step) -> None:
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
                self._in_parts(step.outputs, _Frame._publish)

    def _publish(self, output: Buffer) -> None:
        self._describe(self._descriptor(output), output)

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
                self.words[n] = self.size(symbolic.substitute(key, step.offsets))
            elif isinstance(key, Bytes):
                self.words[n] = self.size(step.buffers[key.number].bytes)
            else:
                assert key == FAILURE_RECORD
                self.words[n] = self.state[Run.DEVICE_FAILURE]
        with lang.when(self.state[Run.WORK]):
            totals = lang.pointer(self.state[Run.WORK], INT64) + 2 * self.linked.sites[step]
            totals[0] += self.size(work.operations(step))
            totals[1] += self.size(work.traffic(step))
        number = self.shared.kernel_numbers[step.kernel]
        handle = lang.pointer(self.state[Run.KERNELS], INT64)[number]
        needs = map(self.size, (code.tasks, code.scratch_bytes, code.cycles))
        self._pass_on(
            self._device("launch", self.linked.sites[step], handle, self.words.address, *needs)
        )

    def _require(self, step: steps.Require) -> None:
        """The message goes on to say which inputs gave the sizes that broke the rule."""
        parts = list(step.failure.parts)
        origins = self.shared.origins
        blamed = [s for s in symbolic.symbols(step.condition) if s in origins]
        for n, symbol in enumerate(sorted(blamed, key=origins.__getitem__)):
            name, axis = self.plan.input_names[origins[symbol][0]], origins[symbol][1]
            lead = ", and input" if n else ". Input"
            parts += [f"{lead} {name!r} has ", symbol, f" along axis {axis} ({symbol.name!r})"]
        self._fail_unless(self.size(step.condition), step.failure.error, *parts)

    def _check_bytes(self, size: Dim) -> None:
        """Refuse a size that is absurd, or has overflowed, by computing it again in floats."""
        if symbolic.bounds(size)[1] >= _MAX_BYTES:
            used = sorted(symbolic.symbols(size), key=lambda symbol: symbol.order)
            known = {symbol: lang.cast(self.size(symbol), FLOAT64) for symbol in used}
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
            workspace, used = self.state[Run.WORKSPACE], self._kept(_WORKSPACE_USED)
            found = lang.Variable(workspace + used)
            with lang.when(workspace == 0):
                found.set(self._device("allocate", *request))
            base = found.get()
            self._keep({_WORKSPACE_USED: used + request[1]})
        else:
            base = self._device("allocate", *request)
        message = ("could not get ", step.bytes, " bytes of working memory")
        self._fail_unless(base, errors.OutOfMemoryError, *message)
        self._keep({step: base})
        self.shared.allocations.update(dict.fromkeys(step.offsets, step))

    def _read_size(self, step: steps.ReadSize) -> None:
        self._pass_on(self._device("copy", self.words.address, self.address(step.buffer), 8))
        value = self.words[0]
        self._keep({step.symbol: value})
        low, high = step.symbol.bounds
        self._fail_unless((value >= low) & (value <= high), step.failure.error, *step.failure.parts)

    def _scoped(self, body: Sequence[Step], then: Sequence[Dim]) -> list[Any]:
        """Generate a body, and return the values of `then` at its end."""
        outer, self.sizes = self.sizes, dict(self.sizes)
        self._steps(body)
        results = [self.size(dim) for dim in then]
        self.sizes = outer
        return results

    def _branch(self, step: steps.Branch) -> None:
        sides = control.fork(self.size(step.condition))
        for n, (side, body) in enumerate(zip(sides, steps.bodies(step), strict=True)):
            with control.inside(side):
                results = self._scoped(body, [pair[n] for pair in step.sizes.values()])
                self._keep(dict(zip(step.sizes, results, strict=True)))

    @kernel
    def _repeat(self, step: steps.Repeat) -> None:
        changing = {**step.sizes, step.trip: (0, step.trip + 1)}
        self._keep({symbol: self.size(first) for symbol, (first, _) in changing.items()})
        limit, proceeds = self.size(step.limit), lang.number(True)
        while proceeds & (self._kept(step.trip) < limit):
            following = [then for _, then in changing.values()]
            go_on, *results = self._scoped(step.body, [step.proceed, *following])
            self._keep(dict(zip(changing, results, strict=True)))
            proceeds = lang.cast(go_on, bool)
            if self._kept(step.trip) % _TRIPS_PER_CHECK_IN == 0:
                self._ask_host(abi.CHECK_IN)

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
