"""Branches and loops. A body is a Python function, which may use any value from around it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from firesteel import symbolic
from firesteel.errors import ModelError, UnsupportedError
from firesteel.graph import Graph, Value, builder, building, emit_all
from firesteel.graph.control import If, Loop
from firesteel.ops import views
from firesteel.ops.sizes import from_sizes, require, to_size, to_sizes
from firesteel.symbolic import Dim, Symbol

Step: TypeAlias = Callable[[Dim, list[Value]], tuple[Dim, Sequence[Value], Sequence[Value]]]
"""From the trip's number and the carried values to: whether to go on, the next carried values,
and the values to stack."""


def trace(body: Callable[[], Sequence[Value]]) -> Graph:
    """Record a body for `branch_between`."""
    with building(Graph(), body=True) as graph:
        graph.outputs = list(body())
    return graph


@contextmanager
def resuming(scope: builder.Builder) -> Iterator[Graph]:
    """Add more nodes to a body whose tracing has ended."""
    with building(scope.graph, body=True) as graph:
        builder.current().known = scope.known
        yield graph


def branch(
    condition: Dim, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
) -> list[Value]:
    """The results of one of two bodies. `to_size` makes a condition from a boolean tensor."""
    if isinstance(condition, int):
        return list(then() if condition else otherwise())
    return branch_between(condition, trace(then), trace(otherwise))


def branch_between(condition: Dim, then: Graph, otherwise: Graph) -> list[Value]:
    """`branch`, for bodies that are already traced."""
    _match(then.outputs, otherwise.outputs, "the two branches give")
    local = _local_symbols(then) | _local_symbols(otherwise)
    new: dict[tuple[Dim, Dim], Symbol] = {}

    def size(a: Dim, b: Dim) -> Dim:
        if a == b and not symbolic.symbols(a) & local:
            return a
        if (a, b) not in new:
            new[a, b] = builder.new_symbol("branch", hint=symbolic.hint(a))
        return new[a, b]

    pairs = zip(then.outputs, otherwise.outputs, strict=True)
    shapes = tuple(tuple(map(size, a.shape, b.shape)) for a, b in pairs)
    return list(emit_all(If(condition, then, otherwise, shapes, tuple(new.values()))))


def _local_symbols(body: Graph) -> set[Symbol]:
    return {symbol for node in body.nodes for symbol in node.primitive.defines}


def _match(first: Sequence[Value], second: Sequence[Value], what: str) -> None:
    if [x.dtype for x in first] != [x.dtype for x in second]:
        raise builder.failure(ModelError, f"{what} {list(first)} and {list(second)}").exception()
    if [x.rank for x in first] != [x.rank for x in second]:
        message = f"{what} {list(first)} and {list(second)}, whose ranks differ"
        raise builder.failure(UnsupportedError, message).exception()


def loop(
    limit: Dim | None, initial: Sequence[Value], step: Step
) -> tuple[list[Value], list[Value]]:
    """Run `step` up to `limit` times, and return the last carried values and the stacked ones.

    `step` is traced until nothing changes. At first every carried value is taken to stay as it is,
    and is read straight from outside the loop; one that does not becomes an input of the body, and
    a size that changes becomes a new symbol.
    """
    limit = symbolic.MAX_SIZE if limit is None else symbolic.maximum(limit, 0)
    trip = builder.new_symbol("trip")
    shapes = [list(x.shape) for x in initial]
    moving: list[int] = []
    new_sizes: list[Symbol] = []
    while True:
        body = Graph([Value(initial[n].dtype, tuple(shapes[n])) for n in moving])
        carried = list(initial)
        for n, value in zip(moving, body.inputs, strict=True):
            carried[n] = value
        with building(body, body=True, trip=trip):
            proceed, following, rows = step(trip, list(carried))
        _match(carried, following, "a loop's carried values are")
        moved = sorted({*moving, *(n for n, x in enumerate(carried) if following[n] is not x)})
        changing = [
            (n, axis)
            for n in moved
            for axis, size in enumerate(following[n].shape)
            if size != shapes[n][axis] and shapes[n][axis] not in new_sizes
        ]
        if moved == moving and not changing:
            break
        moving = moved
        for n, axis in changing:
            new_sizes.append(builder.new_symbol("carried"))
            shapes[n][axis] = new_sizes[-1]
    varying = {trip, *new_sizes, *_local_symbols(body)}
    for n, row in enumerate(rows):
        if symbolic.symbols(*row.shape) & varying:
            return _loop_with_measured_row(limit, initial, step, n, row)
    if rows and proceed == 1:
        require(symbolic.at_least(symbolic.MAX_SIZE - 1, limit), "a loop that never ends")
    body.outputs = [*(following[n] for n in moving), *rows]
    results = emit_all(
        Loop(limit, body, proceed, trip, tuple(new_sizes)), *(initial[n] for n in moving)
    )
    for n, value in zip(moving, results, strict=False):
        carried[n] = value
    return carried, list(results[len(moving) :])


def _loop_with_measured_row(
    limit: Dim, initial: Sequence[Value], step: Step, n: int, like: Value
) -> tuple[list[Value], list[Value]]:
    """`loop`, where only a trip can tell the shape of the `n`th stacked value.

    Its elements are appended to a carried vector, and the stack's shape is carried beside them.
    """

    def appending(trip: Dim, carried: list[Value]) -> tuple[Dim, list[Value], list[Value]]:
        *own, elements, shape = carried
        proceed, following, rows = step(trip, own)
        row = rows[n]
        for size, earlier in zip(row.shape, to_sizes(shape)[1:], strict=True):
            agrees = symbolic.maximum(symbolic.equal(trip, 0), symbolic.equal(size, earlier))
            require(agrees, "a loop cannot stack a size of ", size, " on one of ", earlier)
        elements = views.concat([elements, views.reshape(row, [row.size])], 0)
        following = [*following, elements, from_sizes([trip + 1, *row.shape])]
        return proceed, following, [*rows[:n], *rows[n + 1 :]]

    empty = from_sizes([0, *(size if isinstance(size, int) else 0 for size in like.shape)])
    last, stacked = loop(limit, [*initial, views.full([0], 0, like.dtype), empty], appending)
    *own, elements, shape = last
    sizes = [to_size(shape[0])]
    sizes += [m if isinstance(m, int) else to_size(shape[k]) for k, m in enumerate(like.shape, 1)]
    return own, [*stacked[:n], views.reshape(elements, sizes), *stacked[n:]]
