"""The primitives that the plan itself carries out: guards, new sizes, branches, loops, calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.graph.core import Failure, Graph, Primitive, Sizes, Type, Value
from firesteel.graph.evaluation import bind_shapes, run_nodes
from firesteel.graph.primitives import concrete
from firesteel.symbolic import Dim, Shape, Symbol


@dataclass(frozen=True)
class Guard(Primitive):
    """Stop the run unless a condition on sizes holds. Later nodes rely on it."""

    condition: Dim
    failure: Failure = field(compare=False)

    has_effect = True
    folds = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return []

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if not symbolic.evaluate(self.condition, sizes):
            raise self.failure.exception(sizes)
        return []


@dataclass(frozen=True)
class Bind(Primitive):
    """Give a symbol the value of an int64 scalar. The run fails if that is out of its bounds."""

    symbol: Symbol
    failure: Failure

    folds = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        assert inputs[0].type == (dtypes.INT64, ()), "the input is not an int64 scalar"
        return []

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        sizes[self.symbol] = int(inputs[0])
        if not self.symbol.bounds[0] <= sizes[self.symbol] <= self.symbol.bounds[1]:
            raise self.failure.exception(sizes)
        return []

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


@dataclass(frozen=True)
class If(Primitive):
    """Run one of two bodies. A size of the results on which they disagree is a new symbol."""

    condition: Dim
    then: Graph
    otherwise: Graph
    shapes: tuple[Shape, ...]
    new_sizes: tuple[Symbol, ...]

    folds = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(x.dtype, shape) for x, shape in zip(self.then.outputs, self.shapes, strict=True)]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        taken = self.then if symbolic.evaluate(self.condition, sizes) else self.otherwise
        results = run_nodes(taken, [], dict(sizes))
        bind_shapes(self.shapes, results, self.new_sizes, sizes)
        return results

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.then, self.otherwise)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.new_sizes


@dataclass(frozen=True)
class Loop(Primitive):
    """Run a body up to `limit` times, for as long as it leaves `proceed` true.

    The inputs start the carried values, which are the body's inputs and first outputs. Its other
    outputs are stacked along a new first axis. `trip` counts the finished trips, during the loop
    and after it. A size that changes between trips is one of `new_sizes`.
    """

    limit: Dim
    body: Graph
    proceed: Dim
    trip: Symbol
    new_sizes: tuple[Symbol, ...]

    folds = False

    @property
    def trips(self) -> Dim:
        return self.limit if self.proceed == 1 else self.trip

    def infer(self, *inputs: Value) -> Sequence[Type]:
        stacked = self.body.outputs[len(inputs) :]
        carried = [x.type for x in self.body.inputs]
        return carried + [(x.dtype, (self.trips, *x.shape)) for x in stacked]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        carried, rows = list(inputs), list[list[np.ndarray]]()
        shapes = [x.shape for x in self.body.inputs]
        for trip in range(symbolic.evaluate(self.limit, sizes)):
            inside = {**sizes, self.trip: trip}
            bind_shapes(shapes, carried, self.new_sizes, inside)
            results = run_nodes(self.body, carried, inside)
            carried = results[: len(inputs)]
            rows.append(results[len(inputs) :])
            if not symbolic.evaluate(self.proceed, inside):
                break
        sizes[self.trip] = len(rows)
        bind_shapes(shapes, carried, self.new_sizes, sizes)
        return carried + [
            np.array([row[n] for row in rows], x.dtype).reshape(
                len(rows), *concrete(x.shape, sizes)
            )
            for n, x in enumerate(self.body.outputs[len(inputs) :])
        ]

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.trip, *self.new_sizes)


@dataclass(frozen=True)
class HostCall(Primitive):
    """Call an operator that runs in Python. The engine stores only its name and attributes.

    The plan allocates the results, so their shapes must be known. An operator whose shapes come
    from data is two calls: the first gives the sizes.
    """

    name: str
    attributes: str  # JSON
    results: tuple[Type, ...]
    # The NumPy meaning, if the importer has one: input arrays to output arrays.
    meaning: Callable[..., Sequence[np.ndarray]] | None = field(default=None, compare=False)

    folds = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.results

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        if self.meaning is None:
            raise NotImplementedError(f"the host operator {self.name!r} has no NumPy meaning")
        return self.meaning(*inputs)
