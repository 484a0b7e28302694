import numpy as np
import pytest

from firesteel import errors
from firesteel.graph.control import Loop
from firesteel.graph.products import MatMul
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, compare, one_node, random, run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, BATCH, FEATURES = 5, 3, 4


def layer(operator, steps=6, lengths=None, free=("x",), edit=None, **attributes):
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[operator] * HIDDEN
    inputs = {
        "x": random(steps, BATCH, FEATURES),
        "w": random(ways, rows, FEATURES) / 2,
        "r": random(ways, rows, HIDDEN) / 2,
        "b": random(ways, 2 * rows),
        "lengths": None if lengths is None else np.int32(lengths),
        "h": random(ways, BATCH, HIDDEN),
    }
    if operator == "LSTM":
        inputs |= {"c": random(ways, BATCH, HIDDEN, seed=1), "p": random(ways, 3 * HIDDEN)}
    inputs = {name: x if x is None or not edit else edit(name, x) for name, x in inputs.items()}
    options = {"constant": ["w", "r", "b", "p"], "outputs": 3 if operator == "LSTM" else 2}
    return one_node(operator, inputs, free=free, hidden_size=HIDDEN, **options, **attributes)


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("lengths", [None, [6, 0, 2]])
def test_both_directions(operator, lengths):
    compare(*layer(operator, lengths=lengths, direction="bidirectional"))


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("RNN", {"clip": 0.7, "direction": "reverse"}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
        ("GRU", {"clip": 0.7, "linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "opset": 7}),
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.2, 1.5],
                "activation_beta": [0.6],
            },
        ),
    ],
)
def test_attributes(operator, attributes):
    compare(*layer(operator, **attributes))


def test_batch_first():
    def swap(name, x):
        return x.swapaxes(0, 1) if name in "xhc" else x

    y, *states = run(*layer("LSTM", direction="bidirectional"))
    actual = run(*layer("LSTM", direction="bidirectional", layout=1, edit=swap))
    assert_close(actual, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


def test_half_floats():
    expected = [y.astype(np.float16) for y in run(*layer("GRU"))]
    assert_close(run(*layer("GRU", edit=lambda _, x: x.astype(np.float16))), expected, atol=4e-3)


def test_no_steps_leave_the_states_as_they_were():
    model, inputs = layer("LSTM", steps=0)
    assert_close(run(model, inputs), [random(0, 1, BATCH, HIDDEN), inputs["h"], inputs["c"]])


def test_a_single_step_needs_no_loop():
    model, inputs = layer("LSTM", steps=1, free=())
    assert not any(isinstance(node.primitive, Loop) for node in read(model).graph.nodes)
    compare(model, inputs)


@pytest.mark.parametrize(
    ("operator", "attributes"), [("RNN", {}), ("LSTM", {}), ("GRU", {"linear_before_reset": 1})]
)
def test_each_step_is_one_product(operator, attributes):
    nodes = read(layer(operator, **attributes)[0]).graph.nodes
    (loop,) = (node.primitive for node in nodes if isinstance(node.primitive, Loop))
    assert sum(isinstance(node.primitive, MatMul) for node in loop.body.nodes) == 1


def test_bad_input_is_an_error():
    with pytest.raises(errors.DataError, match="length of 7"):
        run(*layer("GRU", lengths=[1, 7, 2]))
    with pytest.raises(errors.ModelError, match="Swish"):
        run(*layer("RNN", activations=["Swish"]))
