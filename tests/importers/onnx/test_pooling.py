import numpy as np
import pytest

import firesteel as fs
from firesteel.graph.primitives import Reduce
from tests.onnx_models import (
    assert_close,
    compare,
    evaluate,
    one_node,
    onnxruntime_outputs,
    random,
    run,
)

WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [1, 2], "dilations": [2, 1], "pads": [1, 1, 0, 1]},
    {"kernel_shape": [3, 4], "strides": [2, 3], "auto_pad": "SAME_LOWER"},
]
POOLS = [
    ("MaxPool", {"outputs": 2}),
    ("MaxPool", {"outputs": 2, "storage_order": 1}),
    ("AveragePool", {}),
    ("AveragePool", {"count_include_pad": 1}),
    ("LpPool", {"p": 3}),
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(("operator", "options"), POOLS)
def test_one_engine_pools_every_size(operator, options, window):
    model, _ = one_node(operator, {"x": random(1, 1, 1, 1)}, free=["x"], **options, **window)
    engine = fs.build(model)
    for height, width in [(4, 6), (5, 7), (8, 5)]:
        inputs = {"x": random(2, 3, height, width) - 2}
        expected = onnxruntime_outputs(model, inputs)
        assert_close(evaluate(model, inputs), expected)
        assert_close(list(engine.run(inputs).values()), expected)


@pytest.mark.parametrize(("operator", "options"), POOLS)
def test_large_overlapping_windows_pool_one_axis_at_a_time(operator, options):
    window = {"kernel_shape": [9, 7], "pads": [4, 2, 3, 3], "strides": [1, 2], "ceil_mode": 1}
    inputs = {"x": random(2, 3, 13, 16) - 2}
    model, _ = one_node(operator, inputs, free=["x"], **options, **window)
    primitives = [node.primitive for node in fs.read(model).graph.nodes]
    assert [len(each.axes) for each in primitives if isinstance(each, Reduce)][:2] == [1, 1]
    assert_close(run(model, inputs), onnxruntime_outputs(model, inputs))


def test_padding_never_wins_an_integer_max():
    x = np.int8([[[-128, -5, -128]]])
    compare(*one_node("MaxPool", {"x": x}, kernel_shape=[2], pads=[1, 1]))


@pytest.mark.parametrize("operator", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(operator):
    compare(*one_node(operator, {"x": random(2, 3, 4, 5, 2)}, free=["x"]))


def test_unpool_checks_its_indices():
    inputs = {"x": random(1, 1, 2), "indices": [[[0, 4]]]}
    with pytest.raises(fs.DataError, match="index 4"):
        evaluate(*one_node("MaxUnpool", inputs, kernel_shape=[2], strides=[2]))
