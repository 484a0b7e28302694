import numpy as np
import pytest

import firesteel as fs
from tests.onnx_models import assert_close, compare, evaluate, one_node, random, run

SPECIAL = np.float32([-np.inf, -2.5, -0.0, 0, 0.5, 3, np.inf, np.nan])


def test_one_engine_broadcasts_unrelated_sizes_in_every_way():
    model, _ = one_node("Sub", {"a": random(1, 1), "b": random(1)}, free=["a", "b"])
    engine = fs.build(model)
    for n, m in [(5, 5), (1, 5), (5, 1), (0, 1), (1, 0)]:
        a, b = random(2, n), random(m)
        assert_close(engine.run({"a": a, "b": b})["output0"], a - b)
    with pytest.raises(fs.ShapeError, match="cannot broadcast"):
        engine.run({"a": random(2, 3), "b": random(4)})


def test_broadcast_along_an_axis_before_opset_7():
    a, b = random(2, 3, 3), random(3)
    outputs = evaluate(*one_node("Mul", {"a": a, "b": b}, broadcast=1, axis=1, opset=6))
    assert_close(outputs, [a * b[:, None]])


@pytest.mark.parametrize("exponent", [0, 0.5, 1, 2, 3, 4, -1, 2.5])
def test_constant_powers_of_special_values(exponent):
    inputs = {"x": SPECIAL, "e": np.float32([[exponent]])}
    with np.errstate(all="ignore"):
        expected = np.power(SPECIAL[None], np.full(8, exponent, np.float32))
    assert_close(run(*one_node("Pow", inputs, constant=["e"])), [expected])


def test_integer_powers_are_exact():
    inputs = {"x": [3, -1, -1, 2, 0, 1, -7], "e": [39, 1001, -3, -1, 0, 2**40, 2]}
    assert_close(run(*one_node("Pow", inputs)), [np.int64([3**39, -1, -1, 0, 1, 1, 49])])


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_integer_division_by_zero_and_overflow(operator):
    model, inputs = one_node(operator, {"a": np.int32([-(2**31), 1]), "b": np.int32([-1, 1])})
    run(model, inputs)
    with pytest.raises(fs.DataError, match="divided by zero"):
        fs.build(model).run({**inputs, "b": np.int32([1, 0])})


@pytest.mark.parametrize("x", [SPECIAL, np.uint8([0, 200]), np.int64([-5, 0, 9])])
def test_sign(x):
    assert_close(run(*one_node("Sign", {"x": x})), [np.sign(x)])


def test_sum_of_halves_rounds_once():
    inputs = {"a": np.float16([2048]), "b": np.float16([1]), "c": np.float16([1])}
    assert_close(run(*one_node("Sum", inputs)), [np.float16([2050])], rtol=0)


def test_clip_by_attributes():
    compare(*one_node("Clip", {"x": random(9)}, min=-0.5, opset=7))
    x = np.float16([-3, 3])
    assert_close(evaluate(*one_node("Clip", {"x": x}, min=0.0, max=3e38, opset=7)), [x.clip(0)])
