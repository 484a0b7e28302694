import numpy as np
import pytest

import firesteel as fs
from firesteel import symbolic
from firesteel.graph.control import Bind
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, compare, evaluate, one_node, parse, random

X = random(2, 3, 4)


def output_of(model):
    return str(read(model).graph.outputs[0])


@pytest.mark.parametrize("constant", [(), ("shape",)])
@pytest.mark.parametrize(
    ("x", "shape", "allowzero"),
    [(X, [0, -1, 2], 0), (X, [-1, 0, 0], 0), (X[:, :0], [3, 0, 5], 1), (X[:0], [0, 12], 0)],
)
def test_reshape_of_free_sizes(x, shape, allowzero, constant):
    inputs = {"x": x, "shape": shape}
    compare(*one_node("Reshape", inputs, free=["x"], constant=constant, allowzero=allowzero))


@pytest.mark.parametrize("constant", [(), ("shape",)])
@pytest.mark.parametrize(
    "shape", [[5, -1], [-1, -1], [-2, 12], [2, 3, 4, 0], [2**40, 2**40], [2**62, 4]]
)
def test_impossible_reshape(shape, constant):
    with pytest.raises((fs.ShapeError, fs.ModelError), match="Reshape"):
        evaluate(*one_node("Reshape", {"x": X, "shape": shape}, constant=constant))


def test_chains_on_shapes_vanish():
    text = """g (float[b, s, 4] x) => (y) {
        lead = Shape <end = 2> (x) rows = ReduceProd (lead) flat = Concat <axis = 0> (rows, rest)
        t = Reshape (x, flat) heads = Concat <axis = 0> (lead, two, rest) y = Reshape (t, heads)
    }"""
    model = parse(text, rest=np.int64([-1]), two=np.int64([2]))
    assert output_of(model) == "float32[b, s, 2, 2]"
    compare(model, {"x": X})


def test_a_size_that_is_zero_by_accident_is_never_answered_wrongly():
    text = "g (float[a, b] x) => (y) { s = Shape (x) t = Gather (s, order) y = Reshape (x, t) }"
    model = parse(text, order=np.int64([0, 0]))
    assert output_of(model) == "float32[a, a]"
    with pytest.raises(fs.ShapeError, match="allowzero"):
        evaluate(model, {"x": random(0, 5)})


def test_a_zero_from_another_tensor_copies_the_size():
    model = parse("g (float[a, b] x, float[c, d] z) => (y) { s = Shape (z) y = Reshape (x, s) }")
    compare(model, {"x": X[0], "z": random(0, 4)})


def test_a_size_that_only_an_empty_input_makes_negative():
    text = """g (float[n] x, float[m] z) => (y) {
        n = Shape (x) twice = Add (n, n) s = Sub (twice, one) y = Reshape (z, s)
    }"""
    network = read(parse(text, one=np.int64([1])))
    assert symbolic.bounds(network.graph.inputs[0].shape[0])[0] == 1


def test_one_size_from_data_leaves_the_others_known():
    text = """g (float[n, 1, 1] x, int64[1] k) => (y) {
        n = Shape <end = 1> (x) s = Concat <axis = 0> (n, k, four)
        a = Expand (x, s) b = ConstantOfShape (s) y = Add (a, b)
    }"""
    model = parse(text, four=np.int64([4]))
    assert output_of(model) == "float32[n, size#0, 4]"
    assert sum(isinstance(node.primitive, Bind) for node in read(model).graph.nodes) == 1
    compare(model, {"x": X[:, :1, :1], "k": np.int64([5])})


@pytest.mark.parametrize("constant", [(), ("shape",)])
@pytest.mark.parametrize("size", [-1, 2**50])
def test_impossible_size(size, constant):
    with pytest.raises(fs.ShapeError, match=str(size)):
        evaluate(*one_node("ConstantOfShape", {"shape": [size]}, constant=constant))


@pytest.mark.parametrize("shape", [[0, 1], [5, 2, 1, 1]])
def test_expand_of_free_sizes(shape):
    compare(*one_node("Expand", {"x": X[:, :1], "shape": shape}, free=["x"]))


@pytest.mark.parametrize(("operator", "axes"), [("Squeeze", [-1, 1]), ("Unsqueeze", [3, -6])])
def test_axes_from_data_and_from_an_attribute(operator, axes):
    x = random(2, 1, 3, 1)
    compare(*one_node(operator, {"x": x, "axes": axes}, free=["x"]))
    compare(*one_node(operator, {"x": x}, axes=axes, opset=11))


@pytest.mark.parametrize(
    ("axes", "message"), [([9], "no axis 9"), ([1, -3], "twice"), ([0], "size 2")]
)
def test_bad_axes_from_data(axes, message):
    with pytest.raises(fs.Error, match=message):
        evaluate(*one_node("Squeeze", {"x": random(2, 1, 3, 1), "axes": axes}))


@pytest.mark.parametrize("constant", [(), ("start", "limit", "delta")])
@pytest.mark.parametrize(
    "numbers",
    [
        np.int64([10, -3, -4]),
        np.int32([5, 5, 1]),
        np.int64([2**50, 2**50 + 7, 3]),
        np.float32([0.5, 2, 0.25]),
    ],
)
def test_range(numbers, constant):
    inputs = dict(zip(("start", "limit", "delta"), numbers, strict=True))
    compare(*one_node("Range", inputs, constant=constant))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_range_with_a_step_of_zero(dtype):
    with pytest.raises(fs.Error, match="Range"):
        evaluate(*one_node("Range", {"start": dtype(0), "limit": dtype(3), "delta": dtype(0)}))


def test_range_of_floats_up_to_a_size_has_that_size():
    text = "g (float[n] x) => (y) { n = Size (x) f = Cast <to = 1> (n) y = Range (zero, f, one) }"
    assert output_of(parse(text, zero=np.float32(0), one=np.float32(1))) == "float32[n]"


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("Tile", {"x": X, "repeats": [2, 0, 3]}, {}),
        ("Tile", {"x": X, "repeats": [1, 2, 3]}, {}),
        ("Flatten", {"x": X[:, :0]}, {"axis": -1}),
        ("EyeLike", {"x": X[0]}, {"k": -1, "dtype": 7}),
        ("DepthToSpace", {"x": random(2, 8, 3, 2)}, {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", {"x": random(2, 3, 4, 6)}, {"blocksize": 2}),
        ("Concat", {"x": X[:, :0], "z": X}, {"axis": -2}),
    ],
)
def test_free_sizes(operator, inputs, attributes):
    compare(*one_node(operator, inputs, free=["x"], **attributes))


def test_reshape_by_attribute():
    assert_close(
        evaluate(*one_node("Reshape", {"x": X}, shape=[0, -1], opset=4)), [X.reshape(2, 12)]
    )


def test_a_huge_constant_is_left_to_the_run():
    model, _ = one_node("Tile", {"x": X, "repeats": [1000] * 3}, constant=["x", "repeats"])
    assert read(model).graph.outputs[0].data is None


def test_a_quotient_of_sizes_rounds_down_once_a_guard_has_checked_it():
    text = """g (float[1, 1, n] x) => (float[m] y, int64[1] toward_zero) {
        length = Shape<start=2>(x)
        room = Sub(length, three)
        steps = Div(room, two)
        places = Add(steps, one)
        c = Conv<strides=[2]>(x, w)
        y = Reshape(c, places)
        short = Sub(length, ten)
        toward_zero = Div(short, two)
    }"""
    numbers = {"one": [1], "two": [2], "three": [3], "ten": [10]}
    model = parse(text, w=random(1, 1, 3), **{name: np.int64(x) for name, x in numbers.items()})
    imported = read(model).graph
    assert imported.outputs[0].shape == ((imported.inputs[0].shape[2] - 1) // 2,)
    for n in (3, 7, 12):
        compare(model, {"x": random(1, 1, n)})
