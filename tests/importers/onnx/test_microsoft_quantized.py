import ml_dtypes
import numpy as np
import pytest

from tests.onnx_models import compare, one_node, onnxruntime_outputs, random, run


def node(operator, inputs, **options):
    return one_node(operator, inputs, domain="com.microsoft", **options)


def codes(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def grid(name, scale, zero):
    return {f"{name}_scale": np.float32(scale), f"{name}_zero": np.uint8(zero)}


def stored(name, *shape, scale=0.031, zero=120):
    return {name: codes(*shape, seed=zero)} | grid(name, scale, zero)


X, OTHER = stored("x", 2, 4, 5, 6), stored("other", 2, 4, 5, 6, scale=0.017, zero=90)
Y, UNIT = grid("y", 0.043, 110), grid("y", 1 / 256, 0)
WINDOW = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("QLinearAdd", X | stored("b", 6, zero=7) | Y, {}),
        ("QLinearMul", X | OTHER | Y, {}),
        ("QLinearLeakyRelu", X | Y, {"alpha": 0.3}),
        ("QLinearSigmoid", X | UNIT, {}),
        ("QLinearSoftmax", X | UNIT, {"axis": 2}),
        ("QLinearAveragePool", X | Y, WINDOW),
        ("QLinearAveragePool", X | Y, WINDOW | {"channels_last": 1, "count_include_pad": 1}),
        ("QLinearGlobalAveragePool", X | Y, {"channels_last": 1}),
        ("QLinearConcat", Y | X | OTHER, {"axis": -2}),
        ("QLinearWhere", {"choice": codes(5, 6) > 99} | X | OTHER | Y, {}),
        (
            "QLinearConv",
            X | stored("w", 3, 6, 3, 2, scale=0.003) | Y,
            WINDOW | {"channels_last": 1},
        ),
        ("NhwcMaxPool", {"x": X["x"]}, WINDOW),
    ],
)
def test_operators_on_stored_numbers_are_within_one_step(operator, inputs, attributes):
    constant = [name for name in inputs if "_" in name]
    model, feeds = node(operator, inputs, constant=constant, **attributes)
    if operator == "QLinearSoftmax":
        model.graph.node[0].attribute.add(name="opset", i=11, type="INT")
    (actual,), (expected,) = run(model, feeds), onnxruntime_outputs(model, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert abs(actual.astype(int) - expected).max() <= 1
    assert (actual != expected).mean() < 0.05


@pytest.mark.parametrize("result", [{}, Y])
def test_qgemm(result):
    inputs = stored("a", 3, 16) | {"b": codes(5, 16), "b_scale": abs(random(5)) / 99}
    inputs |= {"b_zero": codes(5) // 8 + 110, "c": np.int32(3000 * random(5))} | result
    compare(*node("QGemm", inputs, transB=1, alpha=0.5))


def test_products_with_a_float_result():
    weights = {"b": codes(16, 5), "b_scale": abs(random(5)) / 99, "b_zero": codes(5)}
    inputs = {"a": random(2, 3, 16)} | weights | {"bias": random(5)}
    compare(*node("DynamicQuantizeMatMul", inputs, constant=weights, free=["a"]))
    inputs |= stored("a", 2, 3, 16)
    order = ["a", "b", "a_scale", "b_scale", "a_zero", "b_zero", "bias"]
    compare(*node("MatMulIntegerToFloat", {name: inputs[name] for name in order}, constant=weights))


def test_sixteen_bit_quantization():
    inputs = {"x": 99 * random(3, 4), "scale": np.float32(0.004), "zero": np.uint16(30000)}
    (x,) = compare(*node("QuantizeLinear", inputs))
    compare(*node("DequantizeLinear", inputs | {"x": x}))


@pytest.mark.parametrize("per_gate", [(), (24,)])
def test_dynamic_quantize_lstm_is_within_the_rounding_of_its_activations(per_gate):
    inputs = {"x": random(4, 3, 5), "w": codes(2, 5, 24), "r": codes(2, 6, 24), "b": random(2, 48)}
    inputs |= {"lengths": None, "h": random(2, 3, 6), "c": None, "peepholes": None}
    for name in "wr":
        inputs[f"{name}_scale"] = abs(random(2, *per_gate)) / 400
        inputs[f"{name}_zero"] = np.full((2, *per_gate), 128, np.uint8)
    options = {"hidden_size": 6, "direction": "bidirectional", "outputs": 3}
    compare(*node("DynamicQuantizeLSTM", inputs, **options), atol=2e-2)


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(4, None), (4, codes(5, 2)), (4, 8 + random(5, 3)), (8, codes(5, 3)), (2, codes(5, 1))],
)
def test_matmul_n_bits_with_a_last_block_that_is_not_full(bits, zeros):
    inputs = {"a": random(2, 3, 40), "b": codes(5, 3, 2 * bits), "scales": random(5, 3) / 2**bits}
    inputs |= {"zeros": zeros, "groups": None, "bias": random(5)}
    options = {"K": 40, "N": 5, "bits": bits, "block_size": 16, "constant": list(inputs)[1:]}
    compare(*node("MatMulNBits", inputs, free=["a"], **options))


def test_matmul_n_bits_with_a_block_for_each_row_of_weights():
    inputs = {"a": random(3, 32), "b": codes(5, 2, 8), "scales": random(5, 2) / 16}
    # With both groups and packed zero points, ONNX Runtime disagrees even with itself.
    inputs |= {"zeros": None, "groups": np.int32(codes(32) % 2)}
    compare(*node("MatMulNBits", inputs, K=32, N=5, block_size=16, constant=list(inputs)[1:]))


def nibbles(*shape):
    return (codes(*shape) % 16 - 8).view(np.int8).astype(ml_dtypes.int4)


@pytest.mark.parametrize(
    ("data", "scales", "zeros", "attributes"),
    [
        (codes(6, 24), random(6, 3), None, {}),
        (codes(6, 24), random(6, 3), codes(6, 2), {}),
        (codes(6, 48), random(6, 3), codes(6, 3), {"bits": 8}),
        (nibbles(6, 40), random(6, 3), nibbles(6, 3), {}),
        (nibbles(3, 40), random(3, 3), None, {"gather_axis": 1}),
    ],
)
def test_gather_block_quantized(data, scales, zeros, attributes):
    inputs = {
        "data": data,
        "indices": np.array([[5, -2], [0, 99]]),
        "scales": scales,
        "zeros": zeros,
    }
    options = {"constant": ["data", "scales", "zeros"], "free": ["indices"], "block_size": 16}
    compare(*node("GatherBlockQuantized", inputs, **options, **attributes))
