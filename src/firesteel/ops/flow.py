"""Branches and loops as users write them. Python decides those that depend on no graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from firesteel.calling import nests
from firesteel.calling.mistakes import Located
from firesteel.calling.operator import array_of, is_building
from firesteel.calling.recording import Step, recorder_of
from firesteel.errors import ModelError, ShapeError
from firesteel.graph import Value, constant
from firesteel.ops import control
from firesteel.ops.sizes import from_sizes, to_size
from firesteel.symbolic import MAX_SIZE, Dim, Expr


class _Primitives:
    """What a network's recorder does, for a graph that is being traced."""

    def branch(self, condition: Any, then: Any, otherwise: Any) -> list[Any]:
        holds = to_size(as_value(condition))
        return control.branch(
            holds, lambda: list(map(as_value, then())), lambda: list(map(as_value, otherwise()))
        )

    def loop(self, count: Any, holds: Any, initial: Sequence[Any], step: Step) -> list[Any]:
        def traced(trip: Dim, carried: list[Value]) -> tuple[Dim, list[Value], list[Value]]:
            again, results = step(from_sizes(trip), carried)
            values = list(map(as_value, results))
            proceed = 1 if again is None else to_size(as_value(again))
            return proceed, values[: len(carried)], values[len(carried) :]

        limit = MAX_SIZE if count is None else to_size(as_value(count), -MAX_SIZE)
        limit *= 1 if holds is None else to_size(as_value(holds))
        last, stacked = control.loop(limit, list(map(as_value, initial)), traced)
        return [*last, *stacked]


def as_value(x: Any) -> Value:
    """What a user's function returned, which may also be an array or a free size."""
    return x if isinstance(x, Value) else from_sizes(x) if isinstance(x, Expr) else constant(x)


def _tensor(x: Any) -> Any:
    """A Python number as an array, and anything else as it is."""
    return array_of(x) if isinstance(x, int | float | np.generic) else x


def _several(results: Any) -> list[Any]:
    return list(map(_tensor, results if isinstance(results, tuple | list) else [results]))


def _one_or_several(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _graph_of(*items: Any) -> Any:
    return _Primitives() if is_building() else recorder_of(nests.flatten(items)[0])


def _scalar(x: Any, what: str, kinds: str) -> Any:
    if isinstance(x := _tensor(x), Expr):
        return x
    if x.dtype.kind not in kinds:
        raise ModelError(
            f"{what} must be {'bool' if kinds == 'b' else 'an integer'}, not {x.dtype}"
        )
    if any(n != 1 for n in x.shape):
        raise ShapeError(f"{what} must have one element, not shape {list(x.shape)}")
    return x


def if_else(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """The results of `then()` if a bool tensor is true, and else those of `otherwise()`.

    Only the chosen one runs. Both give the same types and ranks, and their sizes may differ.
    """
    with Located("if_else"):
        condition = _scalar(condition, "the condition", "b")
        if isinstance(condition, np.ndarray) or (graph := _graph_of(condition)) is None:
            return then() if np.asarray(condition).item() else otherwise()
        results = graph.branch(condition, lambda: _several(then()), lambda: _several(otherwise()))
        return _one_or_several(results)


def for_loop(count: Any, body: Callable[..., Any], *carried: Any) -> Any:
    """Run `carried = body(trip, *carried)` `count` times, and give the last carried tensors.

    `trip` is an int64 scalar. Any further results of `body` are stacked along a new first axis.
    """
    with Located("for_loop"):
        count = _scalar(count, "the count of trips", "iu")
        return _loop(count, None, carried, lambda trip, state: (None, _several(body(trip, *state))))


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], *carried: Any) -> Any:
    """Run `carried = body(*carried)` while `condition(*carried)`, and give the last ones.

    Any further results of `body` are stacked along a new first axis.
    """

    def test(state: Sequence[Any]) -> Any:
        return _scalar(condition(*state), "the condition", "b")

    def step(_: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        results = _counted(_several(body(*state)), state)
        return test(results[: len(state)]), results

    with Located("while_loop"):
        initial = _several(carried)
        return _loop(
            None, test(list(map(as_value, initial)) if is_building() else initial), initial, step
        )


def _counted(results: list[Any], carried: Sequence[Any]) -> list[Any]:
    if len(results) < len(carried):
        raise ModelError(
            f"the loop carries {len(carried)} tensors, but its body gives {len(results)}"
        )
    return results


def _loop(count: Any, holds: Any, carried: Sequence[Any], body: Step) -> Any:
    def step(trip: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        again, results = body(trip, state)
        return again, _counted(results, state)

    initial = _several(carried)
    graph, state, going = _graph_of(count, holds, initial), initial, holds
    rows: list[list[Any]] = []
    while graph is None:
        is_over = (
            len(rows) >= np.asarray(count).item() if going is None else not np.asarray(going).item()
        )
        if is_over:
            return _one_or_several([*state, *map(np.stack, zip(*rows, strict=True))])
        going, results = step(np.asarray(len(rows)), state)
        state = results[: len(initial)]
        rows.append(results[len(initial) :])
        # Only now does it show whether the body takes a network's tensor from around it.
        graph = _graph_of(going, results)
    return _one_or_several(graph.loop(count, holds, initial, step))
