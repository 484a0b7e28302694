import numpy as np
import onnx.parser
import pytest

import firesteel as fs
from firesteel import ops
from tests.graphs import assert_same, random
from tests.networks import by_hand, check_saved, evaluate, operators

SPREAD = """
<ir_version: 7, opset_import: ["": 11]>
spread (float[n, 2] x) => (float[n, 2] y) <float two = {2}, float[2, 2] w = {1, 2, 3, 4}> {
    [centre] mean = ReduceMean<axes = [0]>(x)
    [minus] gap = Sub(x, mean)
    [square] squared = Pow(gap, two)
    [turn] turned = Transpose(squared)
    [back] straight = Transpose(turned)
    [mix] mixed = MatMul(straight, w)
    [act] y = Relu(mixed)
}
"""
BRANCHES = """
<ir_version: 8, opset_import: ["": 16]>
branches (float[n] x, bool flag) => (float[n] y) {
    doubled = Add(x, x)
    y = If(flag) <
        then_branch = a () => (float[n] p) { [inner] p = Neg(doubled) },
        else_branch = b () => (float[n] q) { q = Abs(x) }
    >
}
"""
X, W = random(3, 2), np.array([[1, 2], [3, 4]], np.float32)
SQUARED = (X - X.mean(0)) ** 2


def read(text=SPREAD, **keywords):
    return fs.read(onnx.parser.parse_model(text), **keywords)


def gives(network, *expected):
    for actual, wanted in zip(evaluate(network, X), expected, strict=True):
        assert_same(actual, wanted)
    check_saved(network, [X], [random(1, 2)])


def test_layers_are_found_as_the_file_has_them():
    network = read()
    assert operators(network) == ["ReduceMean", "Sub", "Pow", *["Transpose"] * 2, "MatMul", "Relu"]
    assert [x.name for x in network.find("Transpose")] == ["turn", "back"]
    assert [x.name for x in network.find(name="m*")] == ["minus", "mix"]
    assert network.match("Sub", "Pow") == [(network.layer("minus"), network.layer("square"))]
    assert network.match("Sub", "Relu") == []
    assert network.layer("centre").attributes == {"axes": (0,)}
    turned = network.tensor("turned")
    assert (turned.dtype, turned.shape) == (np.float32, (2, network.inputs[0].shape[0]))
    assert (turned.producer.name, turned.consumers) == ("turn", [network.layer("back")])
    assert network.layer("square").inputs[1].data == 2
    assert network.origin is not None
    with pytest.raises(fs.OptionError, match=r"no layer 'sqare'\. The closest names are 'square'"):
        network.layer("sqare")


def test_insert_reaches_a_tensor_that_import_folds_away():
    network = read()
    network.insert("turned", lambda x: x + np.array([[1], [2]]))
    gives(network, (SQUARED + np.float32([1, 2])) @ W)
    assert network.origin is None


def test_insert_at_the_ends_keeps_their_names():
    network = read()
    network.insert("x", lambda x: x * 2)
    network.insert("y", lambda y: -y)
    assert (network.input_names, network.output_names) == (["x"], ["y"])
    gives(network, -4 * SQUARED @ W)


def test_replace_remove_and_rewire():
    network = read()
    network.replace(network.layer("square"), abs(network.tensor("gap")))
    network.rewire("minus", 1, 1.0)
    network.remove("mix")
    assert operators(network) == ["Sub", "Abs", "Transpose", "Transpose", "Relu"]
    gives(network, abs(X - 1))


def test_a_new_shape_flows_through_later_layers():
    network = read()
    network.insert("y", lambda y: ops.reshape(y, (y.shape[0], -1, 1)))
    network.replace("w", np.ones((2, 5)))
    assert network.outputs["y"].shape[1:] == (5, 1)
    gives(network, (SQUARED @ np.ones((2, 5), np.float32))[..., None])


def test_an_edit_that_breaks_a_later_layer_is_undone():
    network = read()
    with pytest.raises(fs.ShapeError, match=r"^test_editing.py:\d+: node 'mix' \(MatMul\)"):
        network.replace("w", random(3, 3))
    with pytest.raises(fs.ModelError, match="depends on a layer that would then read it"):
        network.rewire("minus", 0, "squared")
    with pytest.raises(fs.OptionError, match="has 2 inputs"):
        network.rewire("minus", 2, "x")
    assert network.origin is not None
    gives(network, SQUARED @ W)


def test_what_follows_from_a_weight_changes_with_it():
    network = by_hand(lambda x: x @ ops.transpose(x.recorder.constant(random(50, 2))), ("n", 2))
    (turn,) = network.find("Transpose")
    network.rewire(turn, 0, w := random(50, 2, seed=1))
    assert_same(turn.output.data, w.T)
    gives(network, X @ w.T)


def test_outputs_come_and_go():
    network = read()
    network.output("squared")
    network.output("again", "squared")
    network.output("same", "x")
    network.output("weights", "w")
    network.remove_output("y")
    assert operators(network) == ["ReduceMean", "Sub", "Pow"]
    gives(network, SQUARED, SQUARED, X, W)


def test_an_input_gives_way_to_another():
    network = read()
    with pytest.raises(fs.ModelError, match="still in use"):
        network.remove_input("x")
    raw = network.input("raw", "uint8", (2, "m"))
    network.replace("x", ops.transpose(ops.cast(raw, "float32")))
    network.remove_input("x")
    given = np.array([[0, 2], [0, 4]], np.uint8)
    assert evaluate(network, given)[0].tolist() == [[13, 18], [13, 18]]
    check_saved(network, [given])


def test_the_keywords_of_read_survive_an_edit():
    network = read(
        inputs=["gap"],
        outputs=["mixed"],
        constants={"two": 3},
        dtypes={"gap": "float64", "mixed": "float64"},
        shapes={"gap": (fs.Range(1, 4), 2)},
    )
    network.insert("squared", lambda x: x + 1)
    x = X.astype(np.float64)
    assert_same(evaluate(network, x)[0], (x**3 + 1) @ W)
    assert fs.build(network).inputs[0].bounds[0] == (1, 4)
    check_saved(network, [x])


def test_layers_inside_a_branch_can_be_edited():
    network = read(BRANCHES)
    assert network.find("If")[0].layers[0] is network.layer("inner")
    network.insert("p", ops.exp)
    network.replace("q", network.tensor("doubled"))
    network.insert("doubled", lambda x: x + 1)
    with pytest.raises(fs.ModelError, match="only inside its branch"):
        network.output("p")
    x = random(4)
    assert_same(evaluate(network, x, True)[0], np.exp(-2 * x - 1))
    assert_same(evaluate(network, x, False)[0], 2 * x + 1)
    check_saved(network, [x, np.array(True)], [x, np.array(False)])


@fs.rewrite("Sub", "Pow")
def absolute_gap(sub, power):
    return abs(sub.output) if power.inputs[1].data == 2 else None


def test_one_pass_serves_imported_and_hand_made_networks():
    network = by_hand(lambda x: ((x - 1) ** 2 - 3) ** 2 + (x - 1) ** 3, ("n", 2))
    assert absolute_gap(network) == 2
    gives(network, abs(abs(X - 1) - 3) + (X - 1) ** 3)
    engine = fs.build(onnx.parser.parse_model(SPREAD), rewrites=[absolute_gap])
    assert_same(engine.run(X)["y"], abs(X - X.mean(0)) @ W)


def test_a_pass_skips_a_chain_that_it_has_taken_apart():
    network = by_hand(lambda x: ops.negative(ops.negative(-x)), ("n", 2))
    assert fs.rewrite("Neg", "Neg")(lambda first, _: first.inputs[0])(network) == 1
    gives(network, -X)


def test_an_exception_in_a_pass_names_its_line():
    def broken(network):
        return network.find("Conv")[0]

    line = broken.__code__.co_firstlineno + 1
    with pytest.raises(fs.OptionError, match=f"^test_editing.py:{line}: the pass broken failed"):
        read(rewrites=[broken])
