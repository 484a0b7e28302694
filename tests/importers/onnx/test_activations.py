import numpy as np
import pytest

from firesteel.importers.onnx import read
from tests import graphs
from tests.onnx_models import assert_close, compare, evaluate, one_node, parse, random, run

WIDE = np.float64([-700, -90, -30, -12, -1, -1e-3, 0, 1e-3, 1, 12, 30, 90, 700])
MEANINGS = {
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("operator", MEANINGS)
def test_tails_are_accurate(operator, dtype):
    x = WIDE.astype(dtype)
    expected = MEANINGS[operator](x.astype(np.float64)).astype(dtype)
    assert_close(run(*one_node(operator, {"x": x})), [expected], atol=1e-35)


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_rows_of_each_opset(operator, opset):
    compare(*one_node(operator, {"x": np.round(random(2, 3, 4))}, axis=1, opset=opset, free=["x"]))


def test_prelu_slope_is_per_channel_before_opset_7():
    x, slope = random(2, 3, 3), random(3)
    for opset, aligned in ((6, slope[:, None]), (7, slope)):
        outputs = evaluate(*one_node("PRelu", {"x": x, "slope": slope}, opset=opset))
        assert_close(outputs, [np.where(x < 0, x * aligned, x)])


def test_experimental_operators():
    x, bias = random(2, 3, 2, 2), np.float32([1, 2, 3])
    scaled = evaluate(*one_node("ImageScaler", {"x": x}, scale=0.5, bias=bias.tolist(), opset=7))
    assert_close(scaled, [x / 2 + bias[:, None, None]])
    assert_close(evaluate(*one_node("Affine", {"x": x}, alpha=2.0, beta=1.0, opset=7)), [2 * x + 1])


def test_dropout_is_nothing_unless_it_trains():
    inputs = {"x": random(9), "ratio": np.float32(0.5), "training": False}
    assert not read(one_node("Dropout", inputs, constant=["training"])[0]).graph.nodes


def test_dropout_in_training():
    inputs = {"x": np.ones(4000, np.float32), "ratio": np.float32(0.75), "training": True}
    y, kept = run(*one_node("Dropout", inputs, outputs=2, seed=3))
    assert_close(y, kept * np.float32(4))
    assert 0.22 < kept.mean() < 0.28


@pytest.mark.parametrize(
    ("inner", "has_tanh"), [("s = Softplus(x)", False), ("r = Relu(x)\n s = Add(r, x)", True)]
)
def test_a_mish_that_is_spelled_out_takes_one_exponential(inner, has_tanh):
    model = parse(f"g (float[n] x) => (float[n] y) {{ {inner}\n y = Tanh(s) }}")
    assert ("tanh" in graphs.primitives(read(model).graph)) == has_tanh
    x = np.float32([-np.inf, -80, -20, -1, 0, 0.5, 9, 100, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        exact = np.tanh(np.maximum(x, 0) + x if has_tanh else np.logaddexp(0, np.float64(x)))
    assert_close(run(model, {"x": x}), [np.float32(exact)], rtol=1e-6, atol=0)
