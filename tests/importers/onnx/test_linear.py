import numpy as np
import pytest

import firesteel as fs
from tests.onnx_models import assert_close, compare, evaluate, one_node, random, run

X = random(2, 4, 7, 6)


@pytest.mark.parametrize(("a", "b"), [((3,), (3,)), ((2, 1, 4, 3), (5, 3, 2)), ((3,), (2, 3, 4))])
def test_matmul_of_free_sizes(a, b):
    compare(*one_node("MatMul", {"a": random(*a), "b": random(*b)}, free=["a", "b"]))


def test_gemm_ignores_c_when_beta_is_zero():
    a, b = random(3, 2), random(3, 4)
    inputs = {"a": a, "b": b, "c": np.float32([np.nan])}
    assert_close(run(*one_node("Gemm", inputs, transA=1, alpha=2.0, beta=0.0)), [2 * a.T @ b])


def test_gemm_of_integers():
    inputs = {"a": [[3, 4]], "b": [[5], [7]], "c": [1]}
    assert_close(run(*one_node("Gemm", inputs, alpha=0.5, beta=3.0)), [np.int64([[24]])])


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 4]},
        {"auto_pad": "VALID", "dilations": [2, 1]},
        {"pads": [0, 3, 2, 1], "strides": [1, 2], "dilations": [1, 2]},
    ],
)
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_convolutions_of_free_sizes(operator, attributes):
    if operator == "ConvTranspose" and attributes.get("auto_pad", "").startswith("SAME"):
        attributes = {**attributes, "strides": [2, 2]}
    inputs = {"x": X, "w": random(4, 2, 3, 2), "b": random(4)}
    compare(*one_node(operator, inputs, group=2, free=["x"], constant=["w", "b"], **attributes))


@pytest.mark.parametrize(
    "attributes",
    [
        {"output_padding": [1, 2], "pads": [1, 0, 0, 1]},
        {"output_shape": [14, 17]},
        {"output_shape": [16, 19]},
    ],
)
def test_size_of_a_transposed_convolution(attributes):
    inputs = {"x": X, "w": random(4, 3, 3, 3)}
    compare(*one_node("ConvTranspose", inputs, strides=[2, 3], constant=["w"], **attributes))


@pytest.mark.parametrize(
    ("w", "attributes", "message"),
    [
        ((2, 3, 3, 3), {}, "the input has shape"),
        ((2, 4, 9, 3), {}, "window of 9 does not fit"),
        ((2, 4, 3), {}, "cannot slide"),
        ((2, 4, 3, 3), {"strides": [0, 1]}, "positive"),
        ((2, 4, 3, 3), {"pads": [1, 1]}, "do not fit 2 axes"),
        ((2, 4, 3, 3), {"auto_pad": "SAME"}, "auto_pad is 'SAME'"),
        ((2, 4, 3, 3), {"kernel_shape": [2, 2]}, "the weight"),
        ((2, 4, 3, 3), {"group": 0}, "0 groups"),
    ],
)
def test_impossible_convolution(w, attributes, message):
    with pytest.raises(fs.Error, match=message):
        evaluate(*one_node("Conv", {"x": X, "w": random(*w)}, free=["x"], **attributes))
