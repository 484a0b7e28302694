"""Values, nodes and graphs, and what every primitive must say about itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from firesteel import errors, symbolic
from firesteel.dtypes import DType
from firesteel.graph.terms import Term
from firesteel.symbolic import Dim, Expr, Shape, Symbol

MAX_RANK = 64
"""NumPy's own limit. An operator may need more axes than its inputs have."""
MAX_ELEMENTS = 1 << 56
"""Of a tensor's fixed sizes together. Its bytes, and sums of a few such, then fit in 64 bits."""

Type: TypeAlias = tuple[DType, Shape]
Sizes: TypeAlias = dict[Any, Any]
"""The value of each symbol during a NumPy evaluation."""
Read: TypeAlias = Callable[..., Term]
"""`read(n, position, *picks)` is the element of a node's input `n` at that position."""


@dataclass(eq=False, repr=False)
class Value:
    """A tensor: a graph's input, a constant, or a node's output. `ops` gives it operators."""

    dtype: DType
    shape: Shape
    node: Node | None = None
    # The contents, where the build knows them. A broadcast constant has both a node and data.
    data: np.ndarray | None = None
    name: str = ""
    # How `data` follows from the model's weights, if it does.
    recipe: Recipe | None = None
    # For a folded constant: a token and the size of each large constant that it comes from.
    basis: frozenset[tuple[object, int]] | None = None

    __array_ufunc__ = None  # NumPy arrays then defer to the reflected operators.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return symbolic.product(self.shape)

    @property
    def type(self) -> Type:
        return self.dtype, self.shape

    @property
    def primitive(self) -> Primitive | None:
        return self.node.primitive if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while the graph is being built")

    if TYPE_CHECKING:
        # `ops` defines these, as it knows how to broadcast.
        def __add__(self, other: Any) -> Value: ...
        def __radd__(self, other: Any) -> Value: ...
        def __sub__(self, other: Any) -> Value: ...
        def __rsub__(self, other: Any) -> Value: ...
        def __mul__(self, other: Any) -> Value: ...
        def __rmul__(self, other: Any) -> Value: ...
        def __truediv__(self, other: Any) -> Value: ...
        def __rtruediv__(self, other: Any) -> Value: ...
        def __floordiv__(self, other: Any) -> Value: ...
        def __mod__(self, other: Any) -> Value: ...
        def __pow__(self, other: Any) -> Value: ...
        def __matmul__(self, other: Any) -> Value: ...
        def __and__(self, other: Any) -> Value: ...
        def __rand__(self, other: Any) -> Value: ...
        def __or__(self, other: Any) -> Value: ...
        def __ror__(self, other: Any) -> Value: ...
        def __xor__(self, other: Any) -> Value: ...
        def __lshift__(self, other: Any) -> Value: ...
        def __rshift__(self, other: Any) -> Value: ...
        def __lt__(self, other: Any) -> Value: ...
        def __le__(self, other: Any) -> Value: ...
        def __gt__(self, other: Any) -> Value: ...
        def __ge__(self, other: Any) -> Value: ...
        def __getitem__(self, other: Any) -> Value: ...
        def __neg__(self) -> Value: ...
        def __invert__(self) -> Value: ...
        def __abs__(self) -> Value: ...


@dataclass(eq=False)
class Weight:
    """A named constant of the model, which a refit may replace."""

    name: str
    data: np.ndarray
    is_frozen: bool = False  # The graph's very structure may depend on its value.


@dataclass(frozen=True, eq=False)
class Folded:
    """One folded node. It holds none of the arrays in between, so it costs no memory."""

    primitive: Primitive
    inputs: tuple[Recipe | Value, ...]
    source: Source


Recipe: TypeAlias = Weight | Folded


@dataclass(frozen=True)
class Failure:
    """The error for a broken rule. Sizes among the parts are filled in at run time, and `VALUE`
    stands for the element that failed a `Check`."""

    error: type[errors.Error]
    parts: tuple[str | Dim, ...]

    @property
    def details(self) -> tuple[Expr, ...]:
        return tuple(part for part in self.parts if isinstance(part, Expr))

    def exception(self, sizes: Sizes | None = None) -> errors.Error:
        parts = (
            symbolic.evaluate(part, sizes) if sizes and isinstance(part, Expr) else part
            for part in self.parts
        )
        return self.error("".join(map(str, parts)))


VALUE = symbolic.symbol("value", -(2**63), 2**63 - 1)
SEED = symbolic.symbol("seed", 0, 2**63 - 1)
"""A random number that is new in every run."""


class Primitive:
    """An operation of the graph. Each is a frozen dataclass whose fields are its attributes."""

    # It stays in the graph even when nothing reads its outputs.
    has_effect: ClassVar[bool] = False
    # It can be computed at build time from constant inputs.
    folds: ClassVar[bool] = True
    # Its kernel hands each element of its one output to a generated epilogue.
    takes_epilogue: ClassVar[bool] = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        """The type rule. It may assume what `ops` has checked, and asserts the rest."""
        raise NotImplementedError

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """The NumPy meaning."""
        raise NotImplementedError

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        """The index-level meaning. Only primitives that fuse into their readers have one."""
        raise NotImplementedError

    def inner_axis(self, operand: int | None) -> int | None:
        """For a primitive with a kernel of its own: the axis of an input (for None, of the
        outputs) along which that kernel needs a stride of 1. None accepts any strides."""
        return -1

    def needs_dense(self, operand: int) -> bool:
        """Whether its own kernel needs this input in row-major order, with no gaps."""
        return False

    def products(self, result: Shape, *inputs: Shape) -> Dim:
        """How many multiply-adds its definition has, for profiles."""
        return 0

    def rarely_reads(self, operand: int) -> bool:
        """Whether its own kernel leaves this input alone in a normal run, for profiles."""
        return False

    def inlines(self, operand: int) -> bool:
        """Whether its own kernel takes this input as a term, and so needs it stored nowhere."""
        return False

    @property
    def takes_prologue(self) -> bool:
        """Whether its own kernel can take its first input as a term, if that saves a kernel."""
        return False

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return ()

    @property
    def defines(self) -> tuple[Symbol, ...]:
        """The symbols that have a value from this node on."""
        return ()

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes that its attributes use."""
        used = symbolic.symbols(*_expressions(self)) - {VALUE}
        return frozenset(s for s in used if not isinstance(s, symbolic.Index))


def _expressions(attribute: Any) -> Iterator[Expr]:
    if isinstance(attribute, Expr):
        yield attribute
    elif isinstance(attribute, tuple):
        for item in attribute:
            yield from _expressions(item)
    elif isinstance(attribute, Primitive | Failure) and is_dataclass(attribute):
        for item in fields(attribute):
            yield from _expressions(getattr(attribute, item.name))


@dataclass(frozen=True)
class Source:
    """The layer of the user's model that a node came from."""

    name: str = ""
    operator: str = ""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator})" if self.name else self.operator


@dataclass(eq=False, repr=False)
class Node:
    primitive: Primitive
    inputs: tuple[Value, ...]
    source: Source
    outputs: tuple[Value, ...] = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        """Its inputs, and the values from outside that its bodies use."""
        return self.inputs + tuple(v for body in self.primitive.bodies for v in body.captures())


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in an order that can run. A body may also use any value of the graphs around it."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def captures(self) -> list[Value]:
        """The values that it reads and does not define, constants aside."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        reads = [*(value for node in self.nodes for value in node.reads), *self.outputs]
        return [v for v in dict.fromkeys(reads) if v not in own and (v.node or v.data is None)]

    def walk(self) -> Iterator[Node]:
        """Every node, those of bodies too."""
        for node in self.nodes:
            yield node
            for body in node.primitive.bodies:
                yield from body.walk()
