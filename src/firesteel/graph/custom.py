"""A user's operator as one node, whose inside the compiler does not see."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from firesteel.errors import Error
from firesteel.format import operators
from firesteel.graph.builder import constant, emit
from firesteel.graph.core import Primitive, Sizes, Type, Value
from firesteel.graph.primitives import View, concrete

_T = TypeVar("_T")
_PACKAGE = Path(__file__).parents[1]


class Definition(Protocol):
    """What the compiler uses of an `fs.Operator`. A body that it lacks is None."""

    name: str
    domain: str
    title: str
    ops: Callable[..., Any] | None
    kernel: Callable[..., None] | None
    triton: Any
    launch: Callable[..., Mapping[str, Any]] | None
    host: Any  # `runtime.custom.Bodies`
    check_bounds: bool

    def inlined(self, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> list[Value]:
        """Add the nodes of its `ops` body."""

    def call_body(self, function: Any, tensors: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Call one of its functions, with those of the keywords that this takes."""


@dataclass(frozen=True)
class Custom(Primitive):
    """It reads dense inputs and fills dense results. Equal inputs give equal results."""

    operator: Definition
    attributes: str  # JSON
    results: tuple[Type, ...]
    has_workspace: bool = False  # Then the last result is that, and nothing reads it.

    folds = False

    @property
    def keywords(self) -> dict[str, Any]:
        return operators.frozen(json.loads(self.attributes))

    def sides(self, operands: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
        """Its kernel's operands as inputs, outputs, and a workspace or none."""
        first, last = len(operands) - len(self.results), len(operands) - self.has_workspace
        return operands[:first], operands[first:last], operands[last:]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.results

    def expand(self, *inputs: Value) -> Sequence[Value]:
        """The results of the operator's `ops` body."""
        results = self.operator.inlined(inputs, self.keywords)
        if self.has_workspace:
            results.append(emit(View(self.results[-1][1], ()), constant(0, self.results[-1][0])))
        return results

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        host = self.operator.host
        if host.numpy is None:
            raise NotImplementedError(f"{self.operator.title} has no NumPy meaning")
        types = [(dtype, concrete(shape, sizes)) for dtype, shape in self.results]
        results = host.run(operators.Call(self.has_workspace, self.keywords), inputs, types)
        return [*results, *(np.zeros(shape, dtype) for dtype, shape in types[len(results) :])]


@contextmanager
def blaming(title: str, part: str, kind: type[Error]) -> Iterator[None]:
    """Turn an exception in a user's function into an error that names it and its line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [at for at in frames if _PACKAGE not in Path(at.filename).parents]
        own = [at for at in own if at.filename == own[0].filename]
        where = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise kind(f"{title}: its {part} failed{where}: {error!r}") from error
