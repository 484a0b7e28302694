"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from firesteel import ops
from firesteel.errors import ModelError
from firesteel.graph import Value
from firesteel.importers.onnx.refusals import choice
from firesteel.importers.onnx.registry import operator
from firesteel.importers.onnx.standard import standard
from firesteel.ops import recurrent
from firesteel.ops.recurrent import Activation, Cell, Weights

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# The operators that may be activations, and the attributes that each takes from the node's lists.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), ("alpha", "beta")),
}


@dataclass(frozen=True)
class _Layer:
    """The attributes that all three operators have."""

    hidden_size: int | None = None
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    # Before opset 7: whether the first output is wanted.
    output_sequence: int = 0

    @property
    def backward(self) -> list[bool]:
        return _DIRECTIONS[choice(self.direction, _DIRECTIONS, "direction")]

    def clipped(self, activation: Activation) -> Activation:
        limit = self.clip
        return activation if limit is None else lambda x: activation(ops.clip(x, -limit, limit))

    def functions(self, *defaults: str) -> list[list[Activation]]:
        """The activations of each direction."""
        count = len(defaults) * len(self.backward)
        names = self.activations or defaults * len(self.backward)
        ops.require(int(len(names) >= count), f"it needs {count} activations", error=ModelError)
        numbers = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        found = [_activation(name, numbers) for name in names]
        return [found[n : n + len(defaults)] for n in range(0, count, len(defaults))]

    def run(
        self,
        cell: Callable[[int, Weights], Cell],
        gates: int,
        inputs: tuple[Value, Value, Value, Value | None, Value | None],
        initial: Sequence[Value | None],
    ) -> list[Value]:
        x, w, r, bias, lengths = inputs
        swap = partial(ops.move_axis, source=0, destination=1 if self.layout else 0)
        x, dtype = ops.widen(swap(x)), x.dtype
        (steps, batch, _), ways = x.shape, len(self.backward)
        hidden = r.shape[-1] if self.hidden_size is None else self.hidden_size
        w = ops.widen(ops.conform(w, (ways, gates * hidden, w.shape[-1]), "W"))
        r = ops.widen(ops.conform(r, (ways, gates * hidden, hidden), "R"))
        x = ops.conform(x, (steps, batch, w.shape[-1]), "X")
        if bias is not None:
            bias = ops.widen(ops.conform(bias, (ways, 2 * gates * hidden), "B"))
        if lengths is not None:
            lengths = ops.conform(lengths, [batch], "sequence_lens")
        states = [
            ops.full((ways, batch, hidden), 0, x.dtype)
            if state is None
            else ops.widen(ops.conform(swap(state), (ways, batch, hidden), "the initial state"))
            for state in initial
        ]
        outputs, finals = [], []
        for n, backward in enumerate(self.backward):
            biases = (None, None) if bias is None else ops.split(bias[n], 0, [gates * hidden] * 2)
            one_way = cell(n, Weights(w[n], r[n], *biases))
            y, last = recurrent.run(one_way, x, [state[n] for state in states], lengths, backward)
            outputs.append(y)
            finals.append(last)
        y = ops.move_axis(ops.stack(outputs, 1), 2, 0 if self.layout else 2)
        results = [y, *(swap(ops.stack(state)) for state in zip(*finals, strict=True))]
        return [ops.cast(result, dtype) for result in results]


def _activation(name: str, numbers: dict[str, Iterator[float]]) -> Activation:
    name = next((known for known in _ACTIVATIONS if known.lower() == name.lower()), name)
    keys = _ACTIVATIONS[choice(name, _ACTIVATIONS, "an activation")]
    given = {key: number for key in keys if (number := next(numbers[key], None)) is not None}
    if name == "ScaledTanh":
        return lambda x: ops.tanh(x * given.get("beta", 1)) * given.get("alpha", 1)
    return lambda x: standard(name, x, **given)


@operator("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    layer = _Layer(**attributes)
    functions = layer.functions("Tanh")

    def cell(n: int, weights: Weights) -> Cell:
        return recurrent.simple(weights, layer.clipped(functions[n][0]))

    return layer.run(cell, 1, (x, w, r, bias, lengths), [h])


@operator("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    layer = _Layer(**attributes)
    functions = layer.functions("Sigmoid", "Tanh")

    def cell(n: int, weights: Weights) -> Cell:
        gate, candidate = map(layer.clipped, functions[n])
        return recurrent.gru(weights, gate, candidate, bool(linear_before_reset))

    return layer.run(cell, 3, (x, w, r, bias, lengths), [h])


@operator("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    layer = _Layer(**attributes)
    functions = layer.functions("Sigmoid", "Tanh", "Tanh")

    def cell(n: int, weights: Weights) -> Cell:
        # The clip bounds the gates only, and not the cell's state on its way out.
        gate, candidate = map(layer.clipped, functions[n][:2])
        shape = (len(functions), 3 * weights.state.shape[1])
        own = None if peepholes is None else ops.widen(ops.conform(peepholes, shape, "P"))[n]
        return recurrent.lstm(weights, gate, candidate, functions[n][2], own, bool(input_forget))

    return layer.run(cell, 4, (x, w, r, bias, lengths), [h, c])
