import numpy as np
import pytest

import firesteel as fs
from firesteel import errors
from firesteel.graph.primitives import Check
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, compare, evaluate, one_node, parse, random, run


def test_gather_nd_with_free_sizes_and_negative_indices():
    inputs = {"x": random(2, 3, 4, 5), "i": np.int64([[[-1], [0]], [[2], [-3]]])}
    compare(*one_node("GatherND", inputs, free=["x"], batch_dims=1))


def test_gather_elements_from_a_larger_tensor():
    inputs = {"x": random(4, 5), "i": np.int32([[-1, 0], [4, 2]])}
    compare(*one_node("GatherElements", inputs, free=inputs, axis=1))


@pytest.mark.parametrize("index", [3, -4])
@pytest.mark.parametrize("operator", ["GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_out_of_range_is_an_error(operator, index):
    inputs = {"x": random(3), "i": np.int64([[index]] if "ND" in operator else [index])}
    updates = {"u": random(1)} if "Scatter" in operator else {}
    with pytest.raises(errors.DataError, match=f"index {index} from input 'i'"):
        run(*one_node(operator, inputs | updates))


def test_no_updates_leave_the_data_as_it_is():
    inputs = {"x": random(3, 2), "i": np.zeros((0, 1), np.int64), "u": random(0, 2)}
    assert_close(run(*one_node("ScatterND", inputs, free=["x", "u"])), [inputs["x"]])


def test_updates_must_have_the_addressed_shape():
    inputs = {"x": random(3, 2), "i": np.int64([[0]]), "u": random(1, 1)}
    with pytest.raises(errors.ShapeError, match="the update tensor"):
        run(*one_node("ScatterND", inputs, free=["u"]))


def test_half_floats_are_summed_in_float32():
    inputs = {"x": np.float16([2048]), "i": np.int64([0] * 4), "u": np.float16([1] * 4)}
    assert run(*one_node("ScatterElements", inputs, reduction="add"))[0] == 2052


def test_an_integer_mean_rounds_down_and_does_not_overflow():
    big = 2**63 - 1
    inputs = {"x": np.int64([big, -1]), "i": np.int64([0, 0, 1]), "u": np.int64([big, big, -2])}
    (y,) = run(*one_node("ScatterElements", inputs, reduction="mean"))
    assert y.tolist() == [big, -2]


def test_a_cache_cannot_be_written_past_its_end():
    inputs = {"cache": random(1, 4, 2), "new": random(1, 2, 2), "at": np.int64([3])}
    with pytest.raises(errors.DataError, match="2 steps at 3 in a cache of 4"):
        run(*one_node("TensorScatter", inputs, opset=24, free=["new"]))
    (y,) = run(*one_node("TensorScatter", inputs, opset=24, free=inputs, mode="circular"))
    assert_close(y[0, [3, 0]], inputs["new"][0])


@pytest.mark.parametrize(("opset", "last"), [(9, 0), (11, 1)])
def test_one_hot_wraps_negative_indices_from_opset_11(opset, last):
    inputs = {"i": np.int64([-1, 1, 7]), "depth": np.float32(3), "values": np.int32([0, 1])}
    (y,) = run(*one_node("OneHot", inputs, opset=opset, constant=["depth"], free=["i"]))
    assert y.tolist() == [[0, 0, last], [0, 1, 0], [0, 0, 0]]


def test_reverse_sequence_checks_its_lengths():
    inputs = {"x": random(4, 3, 2), "n": np.int64([0, 4, 2])}
    compare(*one_node("ReverseSequence", inputs, free=inputs))
    with pytest.raises(errors.DataError, match="length of 5"):
        run(*one_node("ReverseSequence", inputs | {"n": np.int64([0, 5, 2])}))


@pytest.mark.parametrize(
    "node",
    ["GatherElements(x, spread)", 'ScatterElements<reduction="add">(x, spread, updates)'],
)
def test_indices_that_are_a_broadcast_are_checked_once(node):
    text = f"""g (float[n, 20] x, int64[e, 1] i, float[e, 20] updates) => (float[m, 20] y) {{
        shape = Shape(updates)
        spread = Expand(i, shape)
        y = {node}
    }}"""
    model, x = parse(text), random(5, 20)
    (check,) = (n for n in read(model).graph.nodes if isinstance(n.primitive, Check))
    assert check.outputs[0].shape[1] == 1

    def inputs(*rows):
        return {"x": x, "i": np.int64(rows).reshape(-1, 1), "updates": random(len(rows), 20)}

    compare(model, inputs(4, -1, 0, 2, 2, 2))
    engine = fs.build(model)
    assert_close(list(engine.run(inputs()).values()), evaluate(model, inputs()))
    with pytest.raises(errors.DataError):
        engine.run(inputs(0, 5))


def checks(model):
    return sum(isinstance(node.primitive, Check) for node in read(model).graph.nodes)


def slice_assignment(first):
    """`y[:, first:first + 3] = updates`, as PyTorch exports it."""
    text = """g (float[n, m] x, float[n, 3] updates) => (float[n, m] y) {
        shape = Shape(updates)
        count = Gather(shape, zero)
        range = Range(zero, count, one)
        column = Unsqueeze(range, last)
        rows = Expand(column, shape)
        columns = Expand(chosen, shape)
        a = Unsqueeze(rows, last)
        b = Unsqueeze(columns, last)
        indices = Concat<axis=-1>(a, b)
        y = ScatterND(x, indices, updates)
    }"""
    numbers = {"zero": 0, "one": 1, "last": [-1], "chosen": np.arange(3) + first}
    return parse(text, **{name: np.int64(x) for name, x in numbers.items()})


@pytest.mark.parametrize(("first", "checked"), [(2, 0), (-3, 1), (-1, 1)])
def test_an_assignment_to_a_slice_reads_no_indices(first, checked):
    model = slice_assignment(first)
    assert checks(model) == checked
    compare(model, {"x": random(4, 5), "updates": random(4, 3)})


def test_a_slice_past_the_end_fails_unless_it_is_empty():
    engine = fs.build(slice_assignment(2))
    assert engine.run([random(0, 4), random(0, 3)])["y"].shape == (0, 4)
    with pytest.raises(errors.DataError, match="index 4 is out of range for an axis of size 4"):
        engine.run([random(2, 4), random(2, 3)])


def strided_rows(stride):
    """`as_strided`, as PyTorch exports it: its range is the NonZero of a row of ones."""
    text = """g (float[n] x, float[m] like) => (float[m, 4] y) {
        shape = Shape(like)
        ones = ConstantOfShape<value=int64[1] {1}>(shape)
        found = NonZero(ones)
        range = Transpose(found)
        starts = Mul(range, stride)
        indices = Add(starts, offsets)
        y = Gather(x, indices)
    }"""
    return parse(text, stride=np.int64(stride), offsets=np.int64([6, 4, 2, 0]))


def test_indices_in_equal_steps_are_strides():
    model = strided_rows(3)
    assert checks(model) == 0
    compare(model, {"x": random(19), "like": random(5)})
    with pytest.raises(errors.DataError, match="index 18"):
        fs.build(model).run([random(18), random(5)])


@pytest.mark.parametrize("stride", [2**40, 2**62])
def test_steps_that_could_wrap_around_are_checked_one_by_one(stride):
    assert checks(strided_rows(stride)) == 1
    with pytest.raises(errors.DataError):
        fs.build(strided_rows(stride)).run([random(19), random(5)])
