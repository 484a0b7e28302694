"""The kernels of custom operators: a user's own, or one that calls a user's C function."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from firesteel import dtypes, errors, lang, symbolic
from firesteel.backends.cpu import arithmetic, elements
from firesteel.backends.cpu.targets import Target
from firesteel.backends.program import External, Slot
from firesteel.format import abi
from firesteel.format.operators import PREFIX
from firesteel.graph import Failure
from firesteel.graph.custom import Custom, blaming
from firesteel.lang import Tensor, bounds, ir, tensors
from firesteel.schedule.plan import Kernel, Strided
from firesteel.symbolic import Dim

# With no estimate of its own, a kernel's task counts as enough work to wake a thread for.
_TASK_CYCLES = 4_000


def generate_kernel(spec: Kernel, target: Target) -> Dim:
    call, inputs, outputs, workspace = _open(spec, target)
    operator, keywords = call.operator, call.keywords
    keywords |= {"workspace": workspace[0]} if workspace else {}
    with blaming(operator.title, "kernel", errors.KernelError):
        operator.call_body(operator.kernel, [*inputs, *outputs], keywords)
        bounds.guard(operator.check_bounds)
    function = ir.function()
    if function.task_cycles is not None:
        return function.tasks * function.task_cycles
    return symbolic.maximum(sum(x.size for x in inputs + outputs), function.tasks * _TASK_CYCLES)


def generate_library_call(spec: Kernel, target: Target) -> Dim:
    call, inputs, outputs, workspace = _open(spec, target)
    types = [x.dtype for x in spec.operands]
    head = [
        *_tensors(inputs, types),
        *_tensors(outputs, types[len(inputs) :]),
        *_attributes(call.keywords),
        *([workspace[0].size, workspace[0].address] if workspace else [0, 0]),
    ]
    function = lang.argument(External(PREFIX + call.operator.title))
    status = lang.call(function, lang.Type(dtypes.INT32), _array(head))
    lang.check(status == 0, "its C function returned ", status, error=errors.HostOperatorError)
    return sum(x.size for x in outputs)


def _open(spec: Kernel, target: Target) -> tuple[Custom, list[Tensor], list[Tensor], list[Tensor]]:
    """Start the kernel, and return its call, inputs, outputs and workspace, if it has one."""
    call = spec.primitive
    assert isinstance(call, Custom)

    def report(error: type[errors.Error], parts: Sequence[Any]) -> None:
        known: dict[Any, lang.Number] = {}
        message: list[str | Dim] = [f"{call.operator.title}: "]
        for part in parts:
            if isinstance(part, lang.Number):
                message.append(symbolic.symbol(f"quoted {len(known)}", -(2**63), 2**63 - 1))
                known[message[-1]] = part
            else:
                message.append(part)
        failure = Failure(error, tuple(message))
        if len(failure.details) > abi.MAX_DETAILS:
            raise errors.KernelError(f"a message can quote up to {abi.MAX_DETAILS} numbers")
        elements.report(failure, known)

    def side(role: str, operands: Sequence[Any]) -> list[Tensor]:
        return [_tensor(x, role.format(n), "input" in role) for n, x in enumerate(operands)]

    ir.function().setting = ir.Setting(target.vector_bytes, target.features, report)
    inputs, outputs, workspace = call.sides(spec.operands)
    named = side("input {}", inputs), side("output {}", outputs), side("the workspace", workspace)
    return call, *named


def _tensor(x: Strided, name: str, is_read_only: bool) -> Tensor:
    start = lang.pointer_argument(Slot(x.slot), arithmetic.in_memory(x.dtype))
    return tensors.tensor(start, x.shape, name, is_read_only)


# The rest lays out the structures of firesteel_operator.h on the stack. Each field is a word.


def _array(words: Sequence[Any]) -> lang.Number:
    memory = lang.local(dtypes.INT64, len(words) + 1)
    for n, word in enumerate(words):
        memory[n] = word
    return memory.address


def _bytes(data: bytes) -> lang.Number:
    """The data, and then at least one zero."""
    return _array(np.frombuffer(data + bytes(8 - len(data) % 8), np.int64).tolist())


def _tensors(side: Sequence[Tensor], types: Sequence[np.dtype]) -> list[Any]:
    words: list[Any] = []
    for x, dtype in zip(side, types, strict=False):
        words += [x.address, _bytes(dtype.name.encode()), x.rank, _array(x.shape)]
    return [len(side), _array(words)]


def _attributes(attributes: Mapping[str, Any]) -> list[Any]:
    words: list[Any] = []
    for name, value in attributes.items():
        words += [_bytes(name.encode()), *_attribute(value)]
    return [len(attributes), _array(words)]


def _attribute(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [len(value.encode()), 0, 0, _bytes(value.encode())]
    numbers = [] if value is None else np.ravel(value).tolist()
    if not all(isinstance(x, int | float) for x in numbers):
        raise errors.OptionError(f"a C function cannot take the attribute {value!r}")
    is_whole = all(isinstance(x, int) for x in numbers)
    reals = _bytes(struct.pack(f"{len(numbers)}d", *numbers))
    return [len(numbers), _array(numbers) if is_whole else 0, reals, 0]
