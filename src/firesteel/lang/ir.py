"""The loop IR: typed registers and instructions in nested blocks, and the function being traced."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from firesteel import dtypes
from firesteel.dtypes import DType
from firesteel.errors import Error, KernelError
from firesteel.symbolic import Dim


@dataclass(frozen=True, slots=True)
class Type:
    """A scalar, a vector of several lanes, or a pointer to elements of `dtype`."""

    dtype: DType
    lanes: int = 1
    is_pointer: bool = False

    def __str__(self) -> str:
        lanes = f" x {self.lanes}" if self.lanes > 1 else ""
        return f"{'pointer to ' if self.is_pointer else ''}{self.dtype.name}{lanes}"


CACHE_LINE = 64
INDEX = Type(dtypes.INT64)
BYTES = Type(dtypes.UINT8, is_pointer=True)


class Operand:
    """A run-time value: a constant, a parameter, or the result of one instruction."""

    __slots__ = ("block", "constant", "type")

    def __init__(self, type: Type, block: Block | None = None, constant: Any = None) -> None:
        self.type, self.block, self.constant = type, block, constant


@dataclass(eq=False, slots=True)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False, slots=True)
class Instruction:
    operation: str
    result: Operand | None
    operands: Sequence[Operand]
    detail: Any = None
    blocks: Sequence[Block] = ()
    origin: str = ""  # For an access to memory in a user's kernel: its file and line.


@dataclass(frozen=True)
class Region:
    """The memory that a pointer, and those made from it, may reach."""

    name: str
    count: Dim  # Of elements of that pointer's type.
    is_read_only: bool = False


@dataclass(frozen=True)
class Setting:
    """What the back end tells a user's kernel."""

    vector_bytes: int
    features: tuple[str, ...]
    # Adds the code that records a failure, from its class and the parts of its message.
    report: Callable[[type[Error], Sequence[Any]], None]


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Operand] = field(default_factory=list)
    returns: Type | None = None
    entry: Block = field(default_factory=Block)  # Stack slots, and what is read from arguments.
    body: Block = field(default_factory=Block)
    length: int = 0  # In instructions.

    # The rest is for a kernel, and tells whoever launches it what it needs.
    arguments: dict[Hashable, Any] = field(default_factory=dict)  # Keys, in the order of the words.
    is_parallel: bool = False
    tasks: Dim = 1
    scratch_bytes: Dim = CACHE_LINE  # The first line is for `memo`.
    task_cycles: Dim | None = None  # The kernel's own estimate for one task.
    regions: dict[Operand, Region] = field(default_factory=dict)
    setting: Setting | None = None


ACCESSES = frozenset(("load", "store", "gather", "scatter", "atomic"))
FOLDER = os.path.dirname(__file__) + os.sep  # noqa: PTH120 (as code objects spell it)
Stack: TypeAlias = list[Block]
_tracing: ContextVar[tuple[Function, Stack]] = ContextVar("tracing")


def _state() -> tuple[Function, Stack]:
    if (state := _tracing.get(None)) is None:
        raise KernelError("a kernel can only be called from another, or by the compiler")
    return state


def function() -> Function:
    return _state()[0]


def block() -> Block:
    return _state()[1][-1]


@contextmanager
def tracing(target: Function) -> Iterator[Function]:
    token = _tracing.set((target, [target.body]))
    try:
        yield target
    finally:
        _tracing.reset(token)


def enter(inner: Block) -> None:
    _state()[1].append(inner)


def leave() -> None:
    _state()[1].pop().is_open = False


@contextmanager
def at_entry() -> Iterator[None]:
    """Add instructions at the start of the function, where every block can use their results."""
    current, stack = _state()
    stack.append(current.entry)
    yield
    stack.pop()


def append(instruction: Instruction) -> None:
    for operand in instruction.operands:
        if not is_usable(operand):
            raise KernelError("a value is used outside the loop or branch that computed it")
    current, stack = _state()
    if current.setting and instruction.operation in ACCESSES:
        instruction.origin = _users_line()
    stack[-1].instructions.append(instruction)
    current.length += 1


def _users_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(FOLDER):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def is_usable(operand: Operand) -> bool:
    return operand.block is None or operand.block.is_open
