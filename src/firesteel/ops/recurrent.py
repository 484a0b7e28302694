"""Recurrent layers. What does not depend on the state is computed for all steps at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from firesteel import dtypes, ops
from firesteel.graph import Value
from firesteel.graph.core import VALUE
from firesteel.symbolic import Dim

Activation: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class Weights:
    """Of one direction. The gates lie one after another along the first axis of each."""

    input: Value
    state: Value
    input_bias: Value | None
    state_bias: Value | None


@dataclass(frozen=True)
class Cell:
    # From `[steps, batch, features]` to the input's share of every gate at every step.
    project: Callable[[Value], Value]
    # From one step of that and the states to the next states. The first is the output.
    advance: Callable[..., list[Value]]


def _linear(x: Value, weight: Value, *biases: Value | None) -> Value:
    given = [bias for bias in biases if bias is not None]
    product = x @ ops.transpose(weight)
    return product + sum(given[1:], given[0]) if given else product


def _gates(x: Value, count: int) -> list[Value]:
    return ops.split(x, -1, [x.shape[-1] // count] * count)


def _projection(weights: Weights) -> Callable[[Value], Value]:
    return lambda x: _linear(x, weights.input, weights.input_bias, weights.state_bias)


def simple(weights: Weights, activation: Activation) -> Cell:
    return Cell(_projection(weights), lambda x, h: [activation(_linear(h, weights.state) + x)])


def gru(weights: Weights, gate: Activation, candidate: Activation, reset_after: bool) -> Cell:
    """Gates in the order update, reset, candidate. The reset gate scales the state's share of the
    candidate either after its matrix product, or before it, which takes a second product."""
    hidden = weights.state.shape[1]

    def late_reset(x: Value, h: Value) -> list[Value]:
        xz, xr, xn = _gates(x, 3)
        hz, hr, hn = _gates(_linear(h, weights.state, weights.state_bias), 3)
        return blend(gate(xz + hz), candidate(xn + gate(xr + hr) * hn), h)

    def early_reset(x: Value, h: Value) -> list[Value]:
        x_gates, xn = ops.split(x, 1, [2 * hidden, hidden])
        for_gates, for_candidate = ops.split(weights.state, 0, [2 * hidden, hidden])
        update, reset = _gates(gate(_linear(h, for_gates) + x_gates), 2)
        return blend(update, candidate(_linear(reset * h, for_candidate) + xn), h)

    def blend(update: Value, new: Value, h: Value) -> list[Value]:
        return [(1 - update) * new + update * h]

    if reset_after:
        return Cell(lambda x: _linear(x, weights.input, weights.input_bias), late_reset)
    return Cell(_projection(weights), early_reset)


def lstm(
    weights: Weights,
    gate: Activation,
    candidate: Activation,
    output: Activation,
    peepholes: Value | None = None,
    coupled: bool = False,
) -> Cell:
    """Gates in the order input, output, forget, candidate. Coupled, forget is `1 - input`."""

    def peeping(n: int, x: Value, c: Value) -> Value:
        return gate(x if peepholes is None else x + _gates(peepholes, 3)[n] * c)

    def advance(x: Value, h: Value, c: Value) -> list[Value]:
        i, o, f, new = _gates(_linear(h, weights.state) + x, 4)
        write = peeping(0, i, c)
        c = (1 - write if coupled else peeping(2, f, c)) * c + write * candidate(new)
        return [peeping(1, o, c) * output(c), c]

    return Cell(_projection(weights), advance)


def run(
    cell: Cell, x: Value, initial: Sequence[Value], lengths: Value | None, backward: bool
) -> tuple[Value, list[Value]]:
    """The output at every step of `[steps, batch, features]`, and the last states.

    Past its length, a sequence outputs zeros and keeps its states. An empty one's are zero.
    """
    steps = x.shape[0]
    projected = cell.project(x)
    if lengths is not None:
        lengths = checked_lengths(lengths, steps)[:, None]

    def step(trip: Dim, states: list[Value]) -> tuple[Dim, Sequence[Value], Sequence[Value]]:
        time = steps - 1 - trip if backward else trip
        new = cell.advance(ops.squeeze(ops.narrow(projected, 0, time, 1), 0), *states)
        if lengths is None:
            return 1, new, new[:1]
        live = lengths > time
        kept = [ops.where(live, a, b) for a, b in zip(new, states, strict=True)]
        return 1, kept, [ops.where(live, new[0], 0)]

    if steps == 1:
        _, last, (y,) = step(0, list(initial))
        y = y[None]
    else:
        last, (y,) = ops.loop(steps, initial, step)
        y = ops.conform(y, (steps, *y.shape[1:]))
    if lengths is not None:
        last = [ops.where(lengths > 0, state, 0) for state in last]
    return ops.flip(y, 0) if backward else y, list(last)


def checked_lengths(lengths: Value, steps: Dim) -> Value:
    """The lengths of sequences as int64. The run fails if one is not from 0 to `steps`."""
    lengths = ops.cast(lengths, dtypes.INT64)
    message = ("a sequence has a length of ", VALUE, ", but there are ", steps, " steps")
    return ops.check(lengths, (lengths >= 0) & (lengths <= steps), *message)
