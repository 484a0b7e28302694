"""The plan: what a run does, step by step, on any device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from firesteel import symbolic
from firesteel.dtypes import DType
from firesteel.graph import Failure, Primitive, Source, terms
from firesteel.graph.control import HostCall
from firesteel.graph.core import Recipe
from firesteel.graph.terms import Term
from firesteel.symbolic import Dim, Index, Shape, Symbol


@dataclass(eq=False)
class Buffer:
    """The memory of one stored tensor. Its layout is row-major, but for one axis moved last."""

    dtype: DType
    shape: Shape
    inner: int | None = None  # The axis with stride 1. None until the layout pass has chosen.
    data: np.ndarray | None = None  # For a constant, in logical order.
    recipe: Recipe | None = None
    is_external: bool = False  # The caller supplies it.
    # One that outlives its scope, or whose size comes from data, has a block to itself. It starts
    # at `offset`, and the bytes before that stay as they are when the block grows.
    block: Dim | None = None
    offset: Dim = 0

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: axis == self.inner)

    @property
    def bytes(self) -> Dim:
        return symbolic.product(self.shape) * self.dtype.itemsize

    def locate(self, position: Sequence[Dim]) -> Dim:
        """The offset of an element, in elements."""
        order = self.order
        return symbolic.flatten([position[a] for a in order], [self.shape[a] for a in order])


@dataclass(frozen=True)
class Strided:
    """An operand that a hand-scheduled kernel reads in place, from one of its launch's buffers."""

    slot: int
    dtype: DType
    shape: Shape
    offset: Dim
    strides: Shape

    def locate(self, position: Sequence[Dim]) -> Dim:
        return self.offset + sum(i * step for i, step in zip(position, self.strides, strict=True))


@dataclass(frozen=True)
class Kernel:
    """Store `value` at `place`, for every position of some loops. Equal kernels share their code.

    Both terms read memory through "load" terms, whose detail is a slot among the launch's buffers
    and whose one index is an offset. A load's operands are the values of its `terms.pick`s.

    Without a primitive, this is all there is. Each "reduced" term then runs over the columns, once
    for each row, and the store runs over the columns too if its place depends on them.

    With a primitive, `rows` is the index of each axis of its result, and `value` is its epilogue:
    argument 0 is the result's element. An operand that it inlines is a term over
    `symbolic.axes(shape, "s")`.
    """

    rows: Shape
    columns: tuple[Index, ...]
    place: Term
    value: Term
    is_ordered: bool = False  # Stores may collide, and must happen in row-major order.
    primitive: Primitive | None = None
    operands: tuple[Strided | Term, ...] = ()

    @property
    def terms(self) -> list[Term]:
        inlined = (x for x in self.operands if isinstance(x, Term))
        return terms.walk([self.place, self.value, *inlined])

    @property
    def name(self) -> str:
        if self.primitive is not None:
            return type(self.primitive).__name__.lower()
        if self.is_ordered or self.columns:
            return "scatter" if self.is_ordered else "reduce"
        return "copy" if self.value.kind == "load" else "map"


def extent(loop: Dim) -> Dim:
    """How far a loop runs. One that is the constant 0 runs once."""
    return loop.extent if isinstance(loop, Index) else 1


def volume(loops: Sequence[Dim]) -> Dim:
    return symbolic.product(map(extent, loops))


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    buffers: tuple[Buffer, ...]
    layers: tuple[Source, ...]
    written: int = 1  # How many of the buffers, from the first on, it writes.
    may_be_in_place: bool = False  # It is a copy, and is skipped if its two buffers are one.
    offsets: dict[Symbol, Dim] = field(default_factory=dict)  # For a kernel that leaves them open.


@dataclass(eq=False)
class Require:
    condition: Dim
    failure: Failure


@dataclass(eq=False)
class ReadSize:
    """Wait for the device, and give a symbol the value of an int64."""

    symbol: Symbol
    buffer: Buffer
    failure: Failure


@dataclass(eq=False)
class Allocate:
    """Make a block at least this large, keeping its first bytes, and place buffers in it.

    A run's blocks last from one run to the next, so a warm run allocates nothing.
    """

    block: Dim
    bytes: Dim
    keep: Dim
    offsets: dict[Buffer, Dim]


@dataclass(eq=False)
class Branch:
    condition: Dim
    then: list[Step]
    otherwise: list[Step]
    sizes: dict[Symbol, tuple[Dim, Dim]]  # The value of each after either side.


@dataclass(eq=False)
class Repeat:
    limit: Dim
    body: list[Step]
    proceed: Dim
    trip: Symbol
    sizes: dict[Symbol, tuple[Dim, Dim]]  # The value of each at first, and after a trip.


@dataclass(eq=False)
class CallHost:
    operator: HostCall
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    layer: Source


@dataclass(eq=False)
class Publish:
    """Tell the caller the outputs' shapes, and where those are that it did not supply."""

    outputs: tuple[Buffer, ...]


Step: TypeAlias = Launch | Require | ReadSize | Allocate | Branch | Repeat | CallHost | Publish


@dataclass(frozen=True)
class Turn:
    """A launch's place in a stretch of launches that several streams share."""

    first: Launch  # Of the stretch.
    number: int
    stream: int
    ancestors: int  # A bit for each launch of the stretch that is over before this one starts.
    follows: tuple[int, ...]  # How far back the ancestors are that imply the others.

    def overlaps(self, earlier: Turn) -> bool:
        return self.first is earlier.first and not self.ancestors >> earlier.number & 1


@dataclass(eq=False)
class Plan:
    input_names: list[str]
    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Step] = field(default_factory=list)
    blocks: int = 0
    uses_seed: bool = False
    turns: dict[Launch, Turn] = field(default_factory=dict)  # Empty if there is one stream.
    # Each output that may be given the very memory of an input, with that input.
    updates: list[tuple[int, int]] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in walk(self.steps) if isinstance(step, Launch)]

    @property
    def constants(self) -> list[Buffer]:
        used = dict.fromkeys(buffer for step in walk(self.steps) for buffer in touches(step))
        return [buffer for buffer in used if buffer.data is not None]


def bodies(step: Step) -> tuple[list[Step], ...]:
    if isinstance(step, Branch):
        return step.then, step.otherwise
    return (step.body,) if isinstance(step, Repeat) else ()


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, those of bodies too."""
    for step in steps:
        yield step
        for body in bodies(step):
            yield from walk(body)


def touches(step: Step) -> tuple[Buffer, ...]:
    """The buffers that a step itself reads or writes."""
    match step:
        case Launch():
            return step.buffers
        case ReadSize():
            return (step.buffer,)
        case CallHost():
            return step.inputs + step.outputs
        case Publish():
            return step.outputs
    return ()
