import numpy as np
import pytest

import firesteel as fs
from tests.onnx_models import assert_close, compare, evaluate, one_node, random, run

X = random(2, 3, 4)
KINDS = ["Sum", "Max", "Min", "Mean", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
def test_axes_as_an_attribute(kind):
    compare(
        *one_node(f"Reduce{kind}", {"x": abs(X)}, axes=[-1, 0], keepdims=0, opset=11, free=["x"])
    )


@pytest.mark.parametrize("keepdims", [0, 1])
def test_one_engine_takes_any_axes(keepdims):
    model, _ = one_node("ReduceMean", {"x": X, "axes": [0, 1]}, keepdims=keepdims, free=["x"])
    engine = fs.build(model)
    for axes in [(0, 1), (2, 0), (-1, -2)]:
        y = engine.run({"x": X, "axes": np.int64(axes)})["output0"]
        assert_close(y, X.mean(axes, keepdims=bool(keepdims)))


def test_no_axes_still_squares():
    model = one_node("ReduceSumSquare", {"x": X}, noop_with_empty_axes=1)
    assert_close(evaluate(*model), [X * X])


def test_integers():
    x = np.int32([[-7, 2], [3, 4]])
    assert_close(
        run(*one_node("ReduceMean", {"x": x}, axes=[1], opset=13)), [np.int32([[-2], [3]])]
    )
    assert_close(run(*one_node("ReduceL2", {"x": x}, axes=[1], opset=13)), [np.int32([[7], [5]])])


def test_halves_do_not_overflow_on_the_way():
    x = np.float16([3000, 4000])
    assert_close(run(*one_node("ReduceL2", {"x": x})), [np.float16([5000])])


def test_log_sum_exp_of_infinities():
    x = np.float32([[-np.inf, -np.inf], [np.inf, 1], [-np.inf, 1000]])
    outputs = run(*one_node("ReduceLogSumExp", {"x": x}, axes=[1], keepdims=0, opset=13))
    assert_close(outputs, [np.float32([-np.inf, np.inf, 1000])])


def test_argmax_of_an_empty_axis():
    with pytest.raises(fs.ShapeError, match="empty axis"):
        evaluate(*one_node("ArgMax", {"x": X[:0]}, free=["x"]))


@pytest.mark.parametrize("constant", [(), ("axis",)])
@pytest.mark.parametrize("x", [X, X[:, :0]])
def test_exclusive_reverse_cumsum(x, constant):
    inputs = {"x": x, "axis": -2}
    compare(*one_node("CumSum", inputs, exclusive=1, reverse=1, free=["x"], constant=constant))
