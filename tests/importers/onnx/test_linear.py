import itertools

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


def scattered(x, w, stride, dilation):
    """A transposed convolution of vectors, as it is defined."""
    y = np.zeros((len(x) - 1) * stride + (len(w) - 1) * dilation + 1, np.float32)
    for place, tap in np.ndindex(len(x), len(w)):
        y[place * stride + tap * dilation] += x[place] * w[tap]
    return y


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 2, 1), (2, 1, 3), (3, 4, 2), (4, 2, 1)]
)
def test_an_infinity_reaches_only_the_outputs_under_its_taps(size, stride, dilation):
    x, w = np.float32([1, 2, np.inf, 3, 4]), abs(random(size))
    inputs = {"x": x[None, None], "w": w[None, None]}
    options = {"strides": [stride], "dilations": [dilation], "constant": ["w"], "free": ["x"]}
    (y,) = run(*one_node("ConvTranspose", inputs, **options))
    assert_close(y[0, 0], scattered(x, w, stride, dilation))


def test_transposed_convolution_with_every_small_window():
    for n, size, stride, dilation in itertools.product((1, 4), (1, 2, 3, 4), (1, 2, 3), (1, 2, 3)):
        x, w = random(n), random(size, seed=1)
        whole = scattered(x, w, stride, dilation)
        for before, after in [(0, 0), (1, 0), (4, 1), (0, 5)]:
            if before + after < len(whole):
                window = {"strides": [stride], "dilations": [dilation], "pads": [before, after]}
                inputs = {"x": x[None, None], "w": w[None, None]}
                (y,) = evaluate(*one_node("ConvTranspose", inputs, free=["x"], **window))
                assert_close(y[0, 0], whole[before : len(whole) - after])
