import numpy as np
import pytest
from onnx import numpy_helper

import firesteel as fs
from firesteel import graph, ops, quantize
from firesteel.graph.primitives import Reduce
from firesteel.graph.products import Conv, MatMul
from tests import graphs, onnx_models
from tests.graphs import random
from tests.quantize import networks


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("name", networks.CASES)
def test_networks_stay_close(name, precision):
    make, inputs = networks.CASES[name]
    calibration = [inputs(8)] if precision == "int8" else None
    engine = fs.build(make(), precision=precision, calibration=calibration)
    least, most = networks.INTEGER_ERRORS[precision]
    assert least < networks.error(engine, make(), inputs(2)) < most


def in_int16(function, *inputs):
    traced = graphs.trace(function, *(x.shape for x in inputs))
    narrow = quantize.Scheme("int16").apply(traced, quantize.Target())
    assert set(networks.operands(narrow).values()) == {"int16"}
    return graph.evaluate(narrow, inputs)[0], graph.evaluate(traced, inputs)[0]


@pytest.mark.parametrize("depth", [1, 3, 256, 4096])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_int16_cannot_overflow_where_rows_and_columns_are_parallel(depth, scale):
    w = np.concatenate([random(depth, 2), np.ones((depth, 1)), np.eye(depth, 1)], 1).astype("f")
    x = np.concatenate([w.T, -w.T]) * np.float32(scale)
    actual, expected = in_int16(lambda x: x @ graph.constant(w), x)
    assert abs(actual - expected).max() < 2e-3 * abs(expected).max()


@pytest.mark.parametrize(
    "window", [ops.Window(1), ops.Window(1, 2), ops.Window(3, 2, 2, 2, 1), ops.Window(1, before=1)]
)
def test_int16_convolutions_cannot_overflow(window):
    w = graph.constant(np.ones((4, 3, window.size, window.size), "f"))
    x = np.stack([np.ones((6, 7, 7), "f"), random(6, 7, 7)])
    actual, expected = in_int16(lambda x: ops.conv(x, w, [window] * 2, 2), x)
    np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_int16_keeps_zeros_and_shows_what_is_not_finite():
    w, x = random(8, 4), random(6, 8)
    w[:, 0], x[0], x[1, 0], x[2, 0], x[3], x[4] = 0, 0, np.nan, np.inf, 1e30, 1e-30
    actual, expected = in_int16(lambda x: x @ graph.constant(w), x)
    assert not actual[0].any() and actual[5, 0] == 0
    assert np.isnan(actual[1:4]).all() and abs(actual[4]).max() < 1e-20
    np.testing.assert_allclose(actual[5], expected[5], atol=1e-3)


def test_activations_stay_bytes_between_convolutions():
    samples = [{"x": random(4, 3, 20, 20)}]
    narrow = networks.quantized(networks.residual_network(), "int8", calibration=samples)
    assert set(networks.operands(narrow).values()) == {"uint8"}
    pool, mean = (node for node in narrow.nodes if isinstance(node.primitive, Reduce))
    assert (pool.outputs[0].dtype, mean.outputs[0].dtype) == (np.uint8, np.float32)


@pytest.mark.parametrize("words", [1, 2])
def test_weights_cannot_saturate_a_short_sum(words):
    model, samples = networks.residual_network(), [{"x": random(4, 3, 20, 20)}]
    target = quantize.Target(short_sum_words=words)
    for node in networks.quantized(model, "int8", target, calibration=samples).nodes:
        if isinstance(node.primitive, Conv | MatMul):
            w = np.moveaxis(node.inputs[1].data, int(isinstance(node.primitive, Conv)), -1)
            w = np.pad(w, [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % 4)])
            groups = w.reshape(-1, 1 if w.shape[-1] % (4 * words) else words, 2, 2)
            assert 120 < max(np.maximum(x, 0).sum((1, 3)).max() for x in (groups, -groups)) <= 128


def test_joins_groups_and_shared_activations():
    model = onnx_models.parse(
        """joins (float[batch, 4, 8, 8] x) => (y, b) {
            a = Conv(x, u)  b = Relu(a)  c = Conv<group = 2>(x, v)  d = Concat<axis = 1>(b, c)
            e = Pad(d, pads)  f = MaxPool<kernel_shape = [2, 2]>(e)  g = Conv<group = 3>(f, w)
            y = Add(g, f)
        }""",
        u=random(8, 4, 1, 1) * np.float32([5, 1] * 4).reshape(8, 1, 1, 1),
        v=random(4, 2, 1, 1),
        w=random(12, 4, 1, 1),
        pads=np.array([0, 0, 1, 1] * 2),
    )
    sample = {"x": random(4, 4, 8, 8)}
    actual = graph.evaluate(networks.quantized(model, "int8", calibration=[sample]), [sample["x"]])
    for ours, theirs in zip(actual, onnx_models.evaluate(model, sample), strict=True):
        assert 0 < np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


def test_a_product_in_a_branch_takes_int16():
    model = onnx_models.parse(
        """branch (float[rows, 32] x, bool c) => (y) {
            y = If(c) <then_branch = a () => (float[rows, 32] p) { [inner] p = MatMul(x, w) },
                       else_branch = b () => (float[rows, 32] q) { q = Neg(x) }>
        }""",
        w=random(32, 32),
    )
    narrow = networks.quantized(model, "int8", calibration=[{"x": random(2, 32), "c": True}])
    assert networks.operands(narrow) == {"inner": "int16"}


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int16", "int8", "all-fp16"])
def test_refit(precision):
    model, sample = networks.residual_network(), {"x": random(8, 3, 20, 20)}
    calibration = [sample] if precision == "int8" else None
    engine = fs.build(model, precision=precision, calibration=calibration, refittable=True)
    most = (networks.ERRORS | networks.INTEGER_ERRORS)[precision.removeprefix("all-")][1]
    assert networks.error(engine, model, sample) < most
    for tensor in model.graph.initializer:
        # The calibrated ranges stay, so only the last layer may change beyond recognition.
        if change := {"pointwise": 0.01, "classes": 1}.get(tensor.name):
            new = numpy_helper.to_array(tensor) + change * random(*tensor.dims, seed=50)
            tensor.raw_data = new.tobytes()
            engine.refit({tensor.name: new})
    assert networks.error(engine, model, sample) < most
