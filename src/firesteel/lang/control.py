"""Functions, loops, branches and calls, for code that generates code. `@kernel` gives the same
things Python's own syntax."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from firesteel import dtypes
from firesteel.errors import KernelError
from firesteel.lang import ir, values
from firesteel.lang.ir import BYTES, INDEX, Block, Function, Instruction, Operand, Type
from firesteel.lang.memory import Pointer
from firesteel.lang.values import Number, number
from firesteel.symbolic import Dim

WORDS = Type(dtypes.INT64, is_pointer=True)


def trace(
    name: str, types: Sequence[Type], returns: Type | None, body: Callable[..., Any]
) -> Function:
    """Record `body`, called with a value for each of `types`, as a native function."""
    parameters = [(Pointer if type.is_pointer else Number)(type) for type in types]
    with ir.tracing(Function(name, list(parameters), returns)) as function:
        finish(body(*parameters))
    return function


def trace_kernel(name: str, body: Callable[[], None]) -> Function:
    """Record `body` as a kernel: `void name(int64 *arguments, begin, end, void *scratch)`.

    Its threads each get a range of the tasks of its `parallel` loop. Without one it is one task.
    """
    return trace(name, [WORDS, INDEX, INDEX, BYTES], None, lambda *_: body())


def finish(result: Any = None) -> None:
    """Return from the native function, from any depth."""
    returns = ir.function().returns
    operands = [] if returns is None else [number(result, returns.dtype)]
    ir.append(Instruction("return", None, operands))


@dataclass(frozen=True)
class Counted:
    """The bounds of a loop that runs at run time. The step is positive."""

    start: Any
    stop: Any
    step: Any = 1

    def __iter__(self) -> Iterator[Number]:
        raise KernelError("write `for ... in parallel(...)` directly in a `@kernel` function")


def parallel(tasks: Dim, cycles: Dim | None = None) -> Counted:
    """The kernel's outer loop. Its tasks run in any order, on any of the threads. From `cycles`,
    a rough cost of one task, the pool decides how many threads are worth waking."""
    function = ir.function()
    if function.is_parallel or ir.block() is not function.body:
        raise KernelError("a kernel has one parallel loop, outside all other loops and branches")
    function.is_parallel = True
    function.tasks = values.known_at_launch(tasks, "the number of tasks")
    if cycles is not None:
        function.task_cycles = values.known_at_launch(cycles, "the cost of a task")
    return Counted(*function.parameters[1:3])


@contextmanager
def loop(bounds: Counted) -> Iterator[Number]:
    limits = [number(x) for x in (bounds.start, bounds.stop, bounds.step)]
    if any(x.type != INDEX for x in limits):
        raise KernelError(f"the bounds of a loop must be int64 scalars, not {limits}")
    body = Block()
    counter = Number(INDEX, body)
    ir.append(Instruction("for", counter, limits, blocks=[body]))
    ir.enter(body)
    yield counter
    ir.leave()


def _condition(value: Any) -> Number:
    condition = values.cast(value, dtypes.BOOL)
    if condition.lanes != 1:
        raise KernelError("a condition must be a scalar: use `select` or `any_lane` for vectors")
    return condition


def fork(condition: Any) -> tuple[Block, Block]:
    """Add a branch, and return its two sides for `inside`."""
    sides = Block(), Block()
    ir.append(Instruction("if", None, [_condition(condition)], blocks=sides))
    return sides


@contextmanager
def inside(block: Block) -> Iterator[None]:
    ir.enter(block)
    yield
    ir.leave()


@contextmanager
def when(condition: Any) -> Iterator[None]:
    with inside(fork(condition)[0]):
        yield


@contextmanager
def repeat() -> Iterator[Callable[[Any], None]]:
    """An endless loop. It yields a function that leaves the loop unless its argument is true."""
    body = Block()
    ir.append(Instruction("repeat", None, [], blocks=[body]))
    with inside(body):
        yield lambda condition: ir.append(
            Instruction("unless", None, [_condition(condition)], body)
        )


def call(callee: str | Number, returns: Type | None, *arguments: Any) -> Any:
    """Call a function of the C library or of this module by name, or any other by its address."""
    operands = [x if isinstance(x, Operand) else number(x) for x in arguments]
    result = None if returns is None else Number(returns, ir.block())
    if isinstance(callee, str):
        ir.append(Instruction("call", result, operands, callee))
    else:
        ir.append(Instruction("call", result, [callee, *operands]))
    return result


def function_address(name: str) -> Number:
    """The address of another function of the same module."""
    return values.emit("function", INDEX, [], name)


def pause() -> None:
    """Tell the core that this loop is waiting for another."""
    ir.append(Instruction("pause", None, []))
