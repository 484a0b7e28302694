"""The graph of one call, with as many of its sizes left free as other calls could change."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import symbolic
from firesteel.calling import GraphOperator, nests
from firesteel.calling.mistakes import is_users
from firesteel.calling.nests import Structure
from firesteel.errors import InputError, OptionError
from firesteel.graph import Graph, Source, Value, building, layer, prune
from firesteel.graph.control import Guard
from firesteel.ops import LIBRARY, as_value
from firesteel.symbolic import Dim, Expr, Symbol

# Later calls may be far larger, so no kernel is tuned to a first call that is smaller than this.
_LEAST_HINT = 32


@dataclass(frozen=True)
class Traced:
    graph: Graph
    results: Structure


def trace(
    operator: GraphOperator[..., Any],
    structure: Structure,
    operands: Sequence[Any],
    shapes: Sequence[Sequence[Dim]],
) -> Traced:
    inputs = []
    for (_, name), x, shape in zip(
        _names(operator, structure, operands), operands, shapes, strict=True
    ):
        if x.dtype.kind in "OSUTcmM" or x.dtype.names:
            raise InputError(f"{operator.name} cannot take {x.dtype} for {name!r}")
        inputs.append(Value(x.dtype.newbyteorder("="), tuple(shape), name=name))
    args, keywords = nests.rebuild(structure, inputs)
    with building(Graph(inputs)) as graph, layer(Source(operator=operator.name)):
        result = operator.function(*args, **keywords)
        leaves, results = nests.flatten(result)
        if not leaves:
            raise OptionError(f"{operator.name} must return tensors, not {result!r}")
        graph.outputs = list(map(as_value, leaves))
    return Traced(prune(graph), results)


def _names(
    operator: GraphOperator[..., Any], structure: Structure, operands: Sequence[Any]
) -> list[tuple[str, str]]:
    """For each operand, the parameter that it is part of and a name of its own."""
    args, keywords = nests.rebuild(structure, [np.array(n) for n in range(len(operands))])
    names = {}
    for parameter, argument in operator.signature.bind(*args, **keywords).arguments.items():
        numbers, inside = nests.flatten(argument)
        for n, number in enumerate(numbers):
            names[int(number)] = parameter, parameter if inside is None else f"{parameter}.{n}"
    return [names[n] for n in range(len(operands))]


class _Size(Symbol):
    """A free size that counts `size in {2, 3}` and `table.get(size)` as comparisons."""

    __slots__ = ()

    def __hash__(self) -> int:
        if observe := symbolic.on_comparison.get():
            observe(self)
        return object.__hash__(self)


def _refuse(size: Expr) -> None:
    if is_users(sys._getframe(2)):
        raise TypeError(f"the value of {size} is not known until run time")


@contextmanager
def refusing_comparisons() -> Iterator[None]:
    """Make `size == 2` fail in a user's function, as `size < 2` does. It would be false for a free
    size, and the engine then wrong for a 2."""
    token = symbolic.on_comparison.set(_refuse)
    try:
        yield
    finally:
        symbolic.on_comparison.reset(token)


def most_general(
    operator: GraphOperator[..., Any],
    structure: Structure,
    operands: Sequence[Any],
    free_axes: int | None,
) -> Traced:
    """Of the first `free_axes` axes of each operand, a size stays fixed only if the operator says
    so, needs it as a number, or allows no other."""
    kind = Symbol if LIBRARY.get(operator.name) is operator else _Size
    exact = trace(operator, structure, operands, [x.shape for x in operands])
    sizes: dict[Symbol, int] = {}
    shapes: list[list[Dim]] = []
    for (parameter, name), x in zip(_names(operator, structure, operands), operands, strict=True):
        own = [
            symbolic.symbol(f"{name}[{axis}]", hint=max(n, _LEAST_HINT), kind=kind)
            for axis, n in enumerate(x.shape[: 0 if parameter in operator.fixed else free_axes])
        ]
        shapes.append([*own, *x.shape[len(own) :]])
        sizes.update(zip(own, x.shape, strict=False))

    def attempt(changes: Mapping[Symbol, Dim]) -> Traced | None:
        changed = [[symbolic.substitute(n, changes) for n in shape] for shape in shapes]
        # The exact trace passed, so any failure comes of a size that has to be a number.
        with suppress(Exception):
            with refusing_comparisons():
                traced = trace(operator, structure, operands, changed)
            return traced if _agrees(traced, exact, sizes) else None
        return None

    pinned: dict[Symbol, Dim] = {}
    if (best := attempt(pinned)) is None:
        best, pinned = exact, dict(sizes)
        for size in sizes:
            fewer = {other: n for other, n in pinned.items() if other is not size}
            if (traced := attempt(fewer)) is not None:
                best, pinned = traced, fewer
    forced = dict(_forced(_guards(best.graph, sizes), sizes))
    return (forced and attempt(pinned | forced)) or best


def _guards(graph: Graph, sizes: Mapping[Symbol, int]) -> list[Dim]:
    """The conditions that the inputs' sizes must meet."""
    conditions = (n.primitive.condition for n in graph.nodes if isinstance(n.primitive, Guard))
    return [each for each in conditions if symbolic.symbols(each) <= sizes.keys()]


def _hold(conditions: Sequence[Dim], sizes: Mapping[Symbol, int]) -> bool:
    known = dict(sizes)
    return all(symbolic.evaluate(condition, known) for condition in conditions)


def _agrees(general: Traced, exact: Traced, sizes: Mapping[Symbol, int]) -> bool:
    """Whether a trace with free sizes takes this call, and gives results like the exact one's."""
    if general.results != exact.results or not _hold(_guards(general.graph, sizes), sizes):
        return False
    for x, y in zip(general.graph.outputs, exact.graph.outputs, strict=True):
        shape = [symbolic.substitute(n, sizes) for n in x.shape]
        known = [(a, b) for a, b in zip(shape, y.shape, strict=True) if isinstance(a + b, int)]
        if x.dtype != y.dtype or any(a != b for a, b in known):
            return False
    return True


def _forced(guards: Sequence[Dim], sizes: Mapping[Symbol, int]) -> Iterator[tuple[Symbol, Dim]]:
    """Each size that cannot change alone, with the size or the number that it has to follow.

    Kernels are faster for knowing. A wrong guess only costs another compilation.
    """

    def may_change(group: Sequence[Symbol], conditions: Sequence[Dim]) -> bool:
        n = sizes[group[0]]
        others = [max(2 * n, 2), *([n // 2] if n >= 4 else [])]
        return any(_hold(conditions, {**sizes, **dict.fromkeys(group, m)}) for m in others)

    groups = {size: [size] for size in sizes}
    for guard in guards:
        tied = [s for s in sizes if s in symbolic.symbols(guard) and not may_change([s], [guard])]
        for a, b in itertools.combinations(tied, 2):
            if sizes[a] == sizes[b] and groups[a] is not groups[b]:
                groups.update(dict.fromkeys(joined := groups[a] + groups[b], joined))
    for size, group in groups.items():
        if not may_change(group, guards):
            yield size, sizes[size]
        elif group[0] is not size:
            yield size, group[0]
