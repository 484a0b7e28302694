import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from firesteel import errors
from tests.onnx_models import assert_close, compare, evaluate, one_node, random, run


def codes(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("opset", [10, 21])
def test_quantize_rounds_ties_to_even_before_the_zero_point_and_saturates(opset):
    x = np.array([0.25, 0.75, 1.25, -0.25, -0.75, 1e30, -1e30, np.inf], np.float32)
    inputs = {"x": x, "scale": np.float32(0.5), "zero": np.int8(3)}
    (y,) = compare(*one_node("QuantizeLinear", inputs, constant=["scale", "zero"], opset=opset))
    assert y.tolist() == [3, 5, 5, 3, 1, 127, -128, 127]


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("block_size", [0, 4])
def test_scales_along_an_axis_of_free_size(rows, block_size):
    shape = (rows, 3) if block_size else (10,)
    inputs = {"x": random(rows, 10), "scale": abs(random(*shape)) / 40, "zero": codes(*shape)}
    options = {"free": list(inputs), "axis": -1, "block_size": block_size}
    check = compare if rows else run
    (stored,) = check(*one_node("QuantizeLinear", inputs, **options))
    (real,) = check(*one_node("DequantizeLinear", inputs | {"x": stored}, **options))
    assert real.shape == (rows, 10)


def test_scales_of_the_wrong_length_are_refused():
    inputs = {"x": codes(2, 5), "scale": random(4)}
    for free in ([], ["x"]):
        with pytest.raises(errors.ShapeError, match="DequantizeLinear"):
            run(*one_node("DequantizeLinear", inputs, free=free))


@pytest.mark.parametrize("x", [random(3, 40), abs(random(9)), np.zeros(4, np.float32)])
def test_dynamic_quantization(x):
    compare(*one_node("DynamicQuantizeLinear", {"x": x}, outputs=3, free=["x"]))


def test_dynamic_quantization_of_nothing():
    model, feeds = one_node("DynamicQuantizeLinear", {"x": random(0, 3)}, outputs=3, free=["x"])
    assert [y.tolist() for y in run(model, feeds)] == [[], 1, 0]


def test_integer_products_are_exact_where_float32_and_16_bit_sums_are_not():
    a, b = np.full((3, 2001), 255, np.uint8), np.full((2001, 5), 127, np.int8)
    a_zero, b_zero = np.array([0, 1, 2], np.uint8), codes(5, dtype=np.int8)
    inputs = {"a": a, "b": b, "a_zero": a_zero, "b_zero": b_zero}
    (y,) = run(*one_node("MatMulInteger", inputs, constant=["b", "b_zero"], free=["a"]))
    assert_close(y, (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero))


def test_qlinear_matmul_with_a_scale_for_each_column():
    inputs = {"a": codes(2, 5, 16), "a_scale": np.float32(0.02), "a_zero": np.uint8(120)}
    inputs |= {"b": codes(16, 7), "b_scale": abs(random(7)) / 50, "b_zero": codes(7) // 8 + 110}
    inputs |= {"y_scale": np.float32(0.1), "y_zero": np.uint8(128)}
    compare(*one_node("QLinearMatMul", inputs, constant=list(inputs)[1:], free=["a"]))


def test_qlinear_conv_pads_with_the_zero_point_and_scales_each_filter():
    inputs = {"x": codes(2, 4, 7, 6), "x_scale": np.float32(0.02), "x_zero": np.uint8(99)}
    inputs |= {"w": codes(6, 2, 3, 3), "w_scale": abs(random(6)) / 50}
    inputs |= {"w_zero": np.full(6, 130, np.uint8), "y_scale": np.float32(0.1)}
    inputs |= {"y_zero": np.uint8(128), "bias": codes(6, dtype=np.int16).astype(np.int32)}
    window = {"group": 2, "pads": [1, 2, 1, 0], "strides": [2, 1]}
    compare(*one_node("QLinearConv", inputs, constant=list(inputs)[1:], free=["x"], **window))


GGUF = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}
needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="an older onnx")


@needs_opset_29
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", GGUF)
def test_gguf_blocks_decode_as_in_the_reference(name):
    numbers, size = GGUF[name]
    attributes = {"format": f"gguf:{name}", "shape": [100, 3 * numbers]}
    model, feeds = one_node("DequantizePacked", {"x": codes(300 * size)}, opset=29, **attributes)
    expected = ReferenceEvaluator(model).run(None, feeds)
    assert_close(evaluate(model, feeds), expected, rtol=0, atol=0)


@needs_opset_29
@pytest.mark.parametrize(
    ("name", "error"), [("gguf:iq2_s", errors.UnsupportedError), ("gguf:q4_0", errors.ShapeError)]
)
def test_gguf_that_cannot_be_decoded_is_refused(name, error):
    with pytest.raises(error):
        run(*one_node("DequantizePacked", {"x": codes(82)}, opset=29, format=name, shape=[256]))
