import itertools

import numpy as np
import pytest

import firesteel as fs
from tests.onnx_models import (
    assert_close,
    compare,
    evaluate,
    one_node,
    onnxruntime_outputs,
    parse,
    random,
    run,
)

X = random(2, 3, 5)
HUGE = 2**63 - 1


def test_slice_with_every_kind_of_end():
    def node(start, end, step, n, **options):
        inputs = {"x": random(n), "starts": [start], "ends": [end], "axes": [0], "steps": [step]}
        return one_node("Slice", inputs, free=["x"], **options)

    engine = fs.build(node(0, 0, 1, 1)[0])
    ends = (-HUGE - 1, -9, -2, 0, 3, 9)
    for case in itertools.product((*ends, HUGE), ends, (-HUGE, -2, 1, 3), (0, 4)):
        model, inputs = node(*case)
        expected = onnxruntime_outputs(model, inputs)
        assert_close(list(engine.run(inputs).values()), expected)
        assert_close(evaluate(*node(*case, constant=("starts", "ends", "axes", "steps"))), expected)


def test_slice_by_attributes():
    compare(
        *one_node(
            "Slice", {"x": X}, starts=[1, -3], ends=[HUGE, -1], axes=[2, 1], opset=9, free=["x"]
        )
    )


def test_slice_with_a_step_of_zero():
    inputs = {"x": X, "starts": [0], "ends": [2], "axes": [0], "steps": [0]}
    with pytest.raises(fs.ShapeError, match="step of 0"):
        evaluate(*one_node("Slice", inputs))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("constant", [(), ("pads",)])
def test_padding_wider_than_the_axis(mode, constant):
    x = random(1, 3, 5)
    model = one_node(
        "Pad", {"x": x, "pads": [2, 7, -1, 1, 0, 9]}, mode=mode, free=["x"], constant=constant
    )
    assert_close(run(*model), [np.pad(x[..., 1:], [(2, 1), (7, 0), (0, 9)], mode)])


def test_padding_that_adds_and_removes():
    inputs = {"x": X, "pads": [2, -1, -4, 3], "fill": np.float32(7), "axes": [-1, 1]}
    compare(*one_node("Pad", inputs, free=["x"]))
    compare(*one_node("Pad", {"x": X}, pads=[0, 1, -1, 1, 0, 2], value=1.5, opset=7))


@pytest.mark.parametrize(
    ("x", "pads", "mode", "message"),
    [(X[0, 0], [-4, -2], "constant", "cannot remove 6"), (X[0, 0, :0], [1, 0], "edge", "empty")],
)
def test_impossible_padding(x, pads, mode, message):
    with pytest.raises(fs.ShapeError, match=message):
        evaluate(*one_node("Pad", {"x": x, "pads": pads}, mode=mode, free=["x"]))


def test_split():
    compare(*one_node("Split", {"x": X}, axis=-1, num_outputs=2, outputs=2, free=["x"]))
    compare(*one_node("Split", {"x": X}, axis=2, split=[0, 5], outputs=2, opset=11))
    with pytest.raises(fs.ShapeError, match="cannot split a size of 5"):
        evaluate(*one_node("Split", {"x": X}, axis=2, outputs=2, opset=13, free=["x"]))


@pytest.mark.parametrize("index", [3, -4, 2**40])
def test_gather_out_of_range(index):
    model, inputs = one_node("Gather", {"x": X, "ids": [0, index]}, axis=1, free=["x"])
    with pytest.raises(fs.DataError, match=f"index {index} from input 'ids'"):
        fs.build(model).run(inputs)


@pytest.mark.parametrize("k", [-1, HUGE, -HUGE])
def test_trilu(k):
    expected = np.tril(X, max(min(k, 9), -9))
    assert_close(run(*one_node("Trilu", {"x": X, "k": k}, upper=0, free=["x"])), [expected])


def test_crop():
    x = random(1, 2, 6, 7)
    assert_close(
        evaluate(*one_node("Crop", {"x": x}, border=[1, 2, 3, 0], opset=7)), [x[..., 2:, 1:4]]
    )
    sized = one_node("Crop", {"x": x}, border=[1, 2, 0, 0], scale=[3, 2], opset=7, free=["x"])
    assert_close(evaluate(*sized), [x[..., 2:5, 1:3]])


def test_slice_whose_start_is_itself_a_slice():
    model = parse(
        """g (float[n, 3] x, int64[m] rows, int64[1] i) => (float[?, 3] y) {
            next = Add(i, one)
            start = Slice(rows, i, next)
            end = Add(start, one)
            y = Slice(x, start, end, zero)
        }""",
        zero=[0],
        one=[1],
    )
    inputs = {"x": random(5, 3), "rows": np.int64([4, 2])}
    compare(model, inputs | {"i": np.int64([1])})
    with pytest.raises(fs.ShapeError):
        evaluate(model, inputs | {"i": np.int64([2])})


def test_lists_that_are_all_slices_have_one_entry():
    model = parse("""g (float[n, 2] x, int64[k] offsets, int64[1] i, int64[1] j, int64[1] l)
        => (float[m, 2] y) {
        start = Slice(offsets, i, j)
        end = Slice(offsets, j, l)
        y = Slice(x, start, end)
    }""")
    inputs = {"x": random(9, 2), "offsets": np.int64([0, 2, 7, 9])}
    compare(model, inputs | dict(zip("ijl", np.int64([[1], [2], [3]]), strict=True)))
    with pytest.raises(fs.UnsupportedError, match="is 2 but must be 1"):
        evaluate(model, inputs | dict(zip("ijl", np.int64([[0], [2], [4]]), strict=True)))
