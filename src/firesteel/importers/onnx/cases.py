"""Ranks that depend on a run-time condition, and the results of two bodies made into one.

Every value has one rank. So where an operator's rank depends on a condition, it calls `decide`,
and the converter imports the rest of the graph once for each answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from firesteel import errors, ops, symbolic
from firesteel.graph import Graph, Value, builder, building
from firesteel.importers.onnx.containers import Form
from firesteel.symbolic import Dim, Symbol

# What a body raises when no run could get through it, as opposed to one that Firesteel lacks.
_IMPOSSIBLE = (errors.ShapeError, errors.ModelError, errors.DataError)


@dataclass
class Undecided(Exception):
    """An operator cannot go on until it knows whether this condition holds."""

    condition: Dim


class RanksDiffer(Exception):
    """Two cases reach the end of a graph with results of different ranks."""


@dataclass
class NeverEmpty(Exception):
    """The model cannot run when this size of an input is 0, so it is worth reading again."""

    size: Symbol


def insist_on_size(n: Dim) -> None:
    """Require that `n`, such as `2 * length - 1`, is not negative.

    If only an empty input breaks that, the input's bounds should exclude it. Unlike a guard, they
    are known to the simplifier, which otherwise carries the empty case through every later size.
    """
    scope = builder.current()
    inputs = {size for x in scope.graph.inputs for size in x.shape}
    if not scope.known.maps[1:] and len(used := symbolic.symbols(n)) == 1 and used <= inputs:
        (size,) = used
        filled = symbolic.substitute(n, {size: size + 1})
        is_refused = symbolic.substitute(n, {size: 0}) < 0  # type: ignore[operator]
        if size.bounds[0] == 0 and is_refused and symbolic.never_negative(filled):
            raise NeverEmpty(size)
    ops.require(symbolic.at_least(n, 0), "an axis cannot have size ", n)


def decide(condition: Dim) -> bool:
    """Whether the condition holds in the case that is being imported."""
    if ops.is_required(condition) or ops.is_required(1 - condition):
        return ops.is_required(condition)
    raise Undecided(condition)


@dataclass(frozen=True)
class Plain:
    """The form of a tensor."""

    def join(self, item: Any) -> Form:
        return self if isinstance(item, Value) else item.form()

    def pack(self, item: Any) -> list[Value]:
        return [item]

    def unpack(self, parts: Sequence[Value]) -> Any:
        return parts[0]


def common_form(first: Any, second: Any) -> Form:
    return Plain().join(first).join(second).join(first)


def pack(forms: Sequence[Form], items: Sequence[Any]) -> tuple[list[Value], list[int]]:
    """The tensors for all the items, and how many each of them has."""
    groups = [form.pack(item) for form, item in zip(forms, items, strict=True)]
    return [part for group in groups for part in group], list(map(len, groups))


def unpack(forms: Sequence[Form], counts: Sequence[int], parts: Sequence[Value]) -> list[Any]:
    rest = iter(parts)
    return [f.unpack([next(rest) for _ in range(n)]) for f, n in zip(forms, counts, strict=True)]


@dataclass
class Case:
    """A body that was traced on the assumption that its condition holds."""

    condition: Dim
    scope: builder.Builder
    results: list[Any]
    error: errors.Error | None = None

    def exclude(self) -> None:
        """Make a run that would get to this impossible case fail with its error."""
        assert self.error is not None
        ops.require(1 - self.condition, str(self.error), error=type(self.error))

    def adopt(self) -> list[Any]:
        """Move the body into the graph around it, where its condition is now certain."""
        builder.current().graph.nodes += self.scope.graph.nodes
        builder.current().known.update(self.scope.known.maps[0])
        return self.results


def trace(condition: Dim, body: Callable[[], Sequence[Any]]) -> Case:
    with building(Graph(), body=True):
        ops.assume(condition)
        try:
            return Case(condition, builder.current(), list(body()))
        except _IMPOSSIBLE as error:
            return Case(condition, builder.current(), [], error)


def merge(then: Case, otherwise: Case) -> list[Any]:
    """The results of whichever case a run takes. One that cannot be typed becomes a guard."""
    if then.error and otherwise.error:
        raise then.error
    for impossible, other in ((then, otherwise), (otherwise, then)):
        if impossible.error:
            impossible.exclude()
            return other.adopt()
    forms = [common_form(a, b) for a, b in zip(then.results, otherwise.results, strict=True)]
    graphs = []
    for case in (then, otherwise):
        with ops.resuming(case.scope) as graph:
            graph.outputs, counts = pack(forms, case.results)
        graphs.append(graph)
    if len({tuple(x.rank for x in graph.outputs) for graph in graphs}) > 1:
        raise RanksDiffer(f"{graphs[0].outputs} or {graphs[1].outputs}")
    return unpack(forms, counts, ops.branch_between(then.condition, *graphs))
