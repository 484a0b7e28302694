import copy
import inspect
import re

import numpy as np
import pytest

import firesteel as fs
from firesteel import ops
from tests.graphs import assert_same, random
from tests.networks import by_hand, evaluate, operators


def test_an_engine_runs_a_hand_made_network_at_any_size():
    w, b = random(4, 3), random(3)
    network = fs.Network()
    x = network.input("x", "float32", ("batch", 4))
    network.output("y", ops.relu(x @ network.constant(w, name="w") + b) * 2 - 1)
    network.metadata["author"] = "me"
    engine = fs.build(network, refittable=True)
    assert (engine.inputs[0].shape, engine.metadata) == (("batch", 4), {"author": "me"})
    for x in random(1, 4), random(7, 4):
        assert_same(engine.run(x)["y"], np.maximum(x @ w + b, 0) * 2 - 1)
    engine.refit({"w": -w})
    assert_same(engine.run(x)["y"], np.maximum(x @ -w + b, 0) * 2 - 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (1 - a) * 2 / (b + 9) ** 2 + -abs(a) % 3 + 5 // (b + 9) + 2**a,
        lambda a, b: ((a < b) | (a >= 1)) & ~(b < 0) ^ (a <= b),
        lambda a, b: a[1:, ::-1][..., None, 0] + b[-1, 2],
        lambda a, b: np.ones((2, 3), np.float32) @ a,
    ],
)
def test_pythons_operators_mean_what_they_do_in_numpy(function):
    a, b = random(3, 4), random(3, 4, seed=1)
    assert_same(evaluate(by_hand(function, ("n", 4), ("n", 4)), a, b)[0], function(a, b))


def test_free_sizes_are_arguments():
    def function(x):
        (kept,) = ops.nonzero(x[:, 0] > 0)
        return ops.reshape(x, (x.shape[0] * 2, 2)), ops.arange(kept.shape[0] + x.shape[0])

    x = np.array([[1, 0, 0, 0], [-1, 0, 0, 0], [2, 0, 0, 0]], np.float32)
    pairs, steps = evaluate(by_hand(function, ("n", 4)), x)
    assert (pairs.shape, steps.tolist()) == ((6, 2), [0, 1, 2, 3, 4])


def test_a_name_is_one_size_and_a_range_bounds_it():
    network = fs.Network()
    a = network.input("a", "float32", (fs.Range(1, 8, "n"), None))
    b = network.input("b", "float32", ("n", None))
    assert a.shape[0] is b.shape[0] and a.shape[1] is not b.shape[1]
    with pytest.raises(fs.ShapeError, match="another range"):
        network.input("c", "float32", [fs.Range(1, 4, "n")])
    network.output("y", a)
    assert fs.build(network).inputs[1].bounds[0] == (1, 8)


def test_a_constant_keeps_the_contents_that_it_was_given():
    w = np.ones(2, np.float32)
    network = by_hand(lambda x: x * w, (2,))
    w[:] = 5
    assert evaluate(network, [1, 2])[0].tolist() == [1, 2]


def test_a_layer_that_no_output_needs_imposes_nothing():
    network = by_hand(lambda x: [ops.reshape(x, [4]), -x][1], ("n",))
    assert operators(network) == ["Neg"]
    assert evaluate(network, [1])[0].tolist() == [-1]


def test_graph_operators_nest_and_name_their_layers():
    inner = ops.graph(lambda x, w: ops.relu(x @ w))

    @ops.graph
    def block(x):
        return {"sum": x + inner(x, np.eye(2, dtype=np.float32))}

    network = by_hand(lambda x: block(block(x)["sum"])["sum"], (1, 2))
    assert [layer.name for layer in network.find("Relu")] == [
        "block/lambda/relu",
        "block_1/lambda/relu",
    ]
    assert evaluate(network, [[1, -1]])[0].tolist() == [[4, -1]]


def test_any_onnx_operator_can_be_a_layer():
    network = fs.Network()
    x = network.input("x", "float32", (1, 4, 1, 1))
    moved = network.node("DepthToSpace", x, blocksize=2)
    low, high = network.node("Split", moved, axis=2, num_outputs=2, outputs=2)
    network.output("y", network.node("Clip", high - low + moved, None, 4.0))
    assert evaluate(network, np.arange(4).reshape(x.shape))[0].ravel().tolist() == [2, 3, 4, 4]
    with pytest.raises(fs.UnsupportedError, match="Frobnicate"):
        network.node("Frobnicate", x)


def collatz(n):
    def step(n, count):
        return ops.if_else(ops.equal(n % 2, 0), lambda: n // 2, lambda: 3 * n + 1), count + 1

    return ops.while_loop(lambda n, _: n > 1, step, n, 0)[1]


def test_a_branch_in_a_loop_means_the_same_in_every_way_of_calling():
    engine = fs.build(by_hand(collatz, ("int64", ())))
    for n, steps in (1, 0), (6, 8):
        assert engine.run(np.array(n))["y0"] == ops.graph(collatz)(np.array(n)) == steps
        assert collatz(np.array(n)) == steps


def test_a_loop_may_grow_a_tensor_and_stack_others():
    def function(x, count):
        def body(trip, grown):
            return ops.concat([grown, x[trip][None] * grown.shape[0]]), ops.reduce_sum(grown)

        return ops.for_loop(count, body, x[:1])

    network = by_hand(function, ("n",), ("int32", ()))
    grown, sums = evaluate(network, [1, 2, 3], 3)
    assert (grown.tolist(), sums.tolist()) == ([1, 1, 4, 9], [1, 2, 6])
    assert [x.tolist() for x in evaluate(network, [1], 0)] == [[1], []]


def test_a_loop_that_only_its_body_ties_to_the_network_is_not_unrolled():
    network = by_hand(lambda x: ops.for_loop(1000, lambda _, total: total + x, 0.0), ())
    assert operators(network).count("Add") == 1
    assert evaluate(network, 2)[0] == 2000


def test_a_tensor_cannot_leave_its_branch():
    inside = []

    def function(x):
        ops.if_else(x > 0, lambda: inside.append(x + 1) or x, lambda: x)
        return inside[0] * 2

    with pytest.raises(fs.ModelError, match="only inside its branch"):
        by_hand(function, ())


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x, i: x @ x, fs.ShapeError, r"cannot multiply \[2, 3\] by \[2, 3\]"),
        (lambda x, i: x + i, fs.ModelError, "one type, not float32 and int64"),
        (lambda x, i: i * 0.5, fs.ModelError, "0.5 is not an integer"),
        (lambda x, i: i * np.array(0.5), fs.ModelError, "one type, not int64 and float64"),
        (lambda x, i: x + np.ones(4), fs.ShapeError, "cannot broadcast"),
        (lambda x, i: ops.softmax(x, 2), fs.ShapeError, "no axis 2"),
        (lambda x, i: ops.relu(x, 1), fs.OptionError, "relu failed.*1 positional"),
        (lambda x, i: x[x], fs.ModelError, "must be integers"),
        (lambda x, i: x if x > 0 else i, fs.OptionError, "if_else"),
        (lambda x, i: x == 0, fs.OptionError, "ops.equal"),
        (lambda x, i: np.asarray(x), fs.OptionError, "no elements"),
        (lambda x, i: x + fs.Network().constant(1.0), fs.OptionError, "another network"),
        (lambda x, i: ops.if_else(x > 0, list, list), fs.ShapeError, "one element"),
        (lambda x, i: ops.if_else(i > 0, lambda: x, lambda: i), fs.ModelError, "two branches"),
        (lambda x, i: ops.for_loop(i, lambda _, y: y[0], x), fs.ModelError, "ranks must agree"),
        (lambda x, i: ops.graph(lambda y: y[5])(x), fs.ShapeError, "index 5"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, error, words):
    line = re.escape(f"test_building.py:{mistake.__code__.co_firstlineno}: ")
    with pytest.raises(error, match=f"^{line}.*{words}"):
        by_hand(mistake, (2, 3), ("int64", ()))


def test_a_run_that_breaks_a_rule_names_the_line_too():
    line = inspect.currentframe().f_lineno + 1
    engine = fs.build(by_hand(lambda x: ops.reshape(x, (-1, 2)), ("n",)))
    with pytest.raises(fs.ShapeError, match=f"test_building.py:{line}"):
        engine.run(random(3))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda network: fs.build(network), "no outputs"),
        (lambda network: network.input("x", "float32", ()), "already has"),
        (lambda network: network.input("z", "float33", ()), "float33"),
        (lambda network: network.input("z", "float32", 3), "sequence of sizes"),
        (lambda network: network.input("z", "float32", [1.5]), "cannot be 1.5"),
        (lambda network: network.constant("text"), "numbers"),
        (lambda network: network.output(network.inputs[0]), "name comes first"),
        (lambda network: network.output("x", -network.inputs[0]), "name of an input"),
    ],
)
def test_bad_declarations(mistake, words):
    network = fs.Network()
    network.input("x", "float32", (2,))
    with pytest.raises(fs.Error, match=words):
        mistake(network)


def test_equality_of_two_tensors_is_no_operand():
    network = fs.Network()
    x, y = (network.input(name, "float32", (3,)) for name in "xy")
    assert x != y and [x, y].index(y) == 1
    with pytest.raises(fs.OptionError, match=r"test_building.py:.*ops.equal"):
        ops.where(x == y, x, y)


def test_a_network_refuses_to_be_copied():
    network = fs.Network()
    network.output("y", -network.input("x", "float32", (3,)))
    with pytest.raises(fs.UnsupportedError, match="to_onnx"):
        copy.deepcopy(network)


def test_two_operators_of_one_name_are_not_saved():
    network = fs.Network()
    x = network.input("x", "float32", (3,))
    for body in np.sin, np.cos:
        x = fs.Operator("Wave", domain="test", rule=lambda x: x, numpy=body)(x)
    network.output("y", x)
    with pytest.raises(fs.OptionError, match="both named"):
        network.to_onnx()
