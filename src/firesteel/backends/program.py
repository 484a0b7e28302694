"""What every back end is, and what the plan needs to know of a compiled kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from firesteel import symbolic
from firesteel.format import abi
from firesteel.format.manifest import Program
from firesteel.graph import Graph
from firesteel.graph.products import Conv
from firesteel.schedule.plan import Plan
from firesteel.symbolic import Dim, Shape

Progress: TypeAlias = Callable[[str, int, int], None]
"""Hears the stage of a build, how much of it is done, and how much there is."""

THREADS = symbolic.symbol("threads of the run", 1, abi.MAX_THREADS, 2)
"""A kernel may cut its work into tasks by this, but no bit of its result may depend on it."""


class Backend(Protocol):
    @property
    def lanes(self) -> int:
        """How many neighbouring elements its kernels handle as one."""

    @property
    def square(self) -> int:
        """The side of the squares that its copies transpose in registers, or 0 if they do not."""

    @property
    def streams(self) -> int:
        """How many independent launches may run at once."""

    def keeps_float(self, conv: Conv, x: Shape, w: Shape, precision: str) -> bool:
        """Whether a convolution of these shapes is as fast in float32 as in an integer type."""

    def describe(self, precision: str) -> str:
        """What a precision does on this target, in one line."""

    def regroup(self, graph: Graph) -> Graph:
        """Rewrites that suit the device, made while the graph still has the model's types."""

    def lower(self, graph: Graph) -> Graph:
        """Rewrite the graph into the primitives that it has kernels for."""

    def compile(self, plan: Plan, progress: Progress) -> tuple[Program, dict[str, Any]]:
        """The program, and the parts of each of its sections."""


@dataclass(frozen=True)
class Bytes:
    """As an argument of a kernel: the size of this one of its launch's buffers."""

    number: int


@dataclass(frozen=True)
class Slot:
    """As an argument of a kernel: the address of this one of its launch's buffers."""

    number: int


@dataclass(frozen=True)
class External:
    """As an argument of a kernel: the address of the C function of the operator of this name."""

    name: str


FAILURE_RECORD = "failure record"
"""As an argument of a kernel: the address at which it reports a failed check."""


@dataclass(frozen=True)
class KernelCode:
    name: str
    # One word each: a `Slot`, an `External`, a size, `FAILURE_RECORD`, or a `Failure`'s number.
    arguments: tuple[Hashable, ...]
    tasks: Dim
    scratch_bytes: Dim = 0  # For each thread.
    cycles: Dim = 0  # An estimate, from which the pool decides how many threads to use.
