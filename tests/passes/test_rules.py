"""Each rule: a small graph, the nodes that remain, and equal numbers."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops, passes, symbolic
from firesteel.graph.primitives import View
from firesteel.graph.products import Conv, MatMul
from firesteel.ops import Window
from tests import graphs, onnx_models

SPECIAL = np.array([0.0, -0.0, 1.5, -2.0, np.inf, -np.inf, np.nan, 1e-40], np.float32)
W = ops.constant(graphs.random(4, 3, 3, 3))
SAME = [Window(3, before=1, after=1)] * 2


def remaining(function, *inputs):
    traced = graphs.trace(function, *((x.dtype, x.shape) for x in inputs))
    optimized = passes.optimize(traced)
    graph.check(optimized)
    for got, wanted in zip(*(graph.evaluate(g, inputs) for g in (optimized, traced)), strict=True):
        graphs.assert_same(got, wanted)
        np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))
    return graphs.primitives(optimized)


def by_channel(seed):
    return ops.constant(graphs.random(4, 1, 1, seed=seed))


@pytest.mark.parametrize(
    ("function", "nodes"),
    [
        (lambda x: 1 * (x / 1) - 0, []),
        (lambda x: x + 0, ["add"]),  # It turns -0.0 into 0.0.
        (lambda x: x * 0, ["mul"]),
        (lambda x: 1 / x, ["div"]),
        (lambda x: x / 8, ["mul"]),
        (lambda x: x / 3, ["div"]),
        (lambda x: x**3, ["mul", "mul"]),
        (lambda x: x**2.5, ["pow"]),
        (lambda x: ops.where(ops.constant(False), -x, x), []),
        (lambda x: ops.cast(ops.cast(x, "float64"), "float32"), []),
        (lambda x: ops.cast(ops.cast(x, "float16"), "float32"), ["cast", "cast"]),
        (lambda x: ops.cast(ops.cast(x, "int32"), "float32"), ["cast", "cast"]),
    ],
)
def test_algebra(function, nodes):
    assert remaining(function, SPECIAL) == nodes


def test_a_square_root_keeps_the_special_cases_of_pow():
    traced = passes.optimize(graphs.trace(lambda x: x**0.5, (4,)))
    assert "pow" not in graphs.primitives(traced)
    (y,) = graph.evaluate(traced, [np.array([4, -0.0, -np.inf, -1], "f")])
    np.testing.assert_array_equal(y, [2, 0, np.inf, np.nan])
    assert not np.signbit(y[1])


def test_int64_through_float64_is_not_exact():
    x = np.array([2**53 + 1])
    assert remaining(lambda x: ops.cast(ops.cast(x, "float64"), "int64"), x) == ["cast", "cast"]


def test_a_batch_norm_folds_into_the_convolution():
    def body(x):
        return (ops.conv(x, W, SAME) + by_channel(0) - by_channel(1)) / by_channel(2) * by_channel(
            3
        ) + by_channel(4)

    assert remaining(body, graphs.random(2, 3, 5, 5)) == ["Conv", "add"]


def test_a_convolution_with_another_reader_is_not_repeated():
    def body(x):
        y = ops.conv(x, W, SAME)
        return y * by_channel(0), y

    assert remaining(body, graphs.random(1, 3, 5, 5)) == ["Conv", "mul"]


def test_a_scale_along_the_width_stays():
    scale = ops.constant(graphs.random(4))
    assert remaining(lambda x: ops.conv(x, W, SAME) * scale, graphs.random(1, 3, 4, 4)) == [
        "Conv",
        "mul",
    ]


def test_an_infinite_scale_stays():
    assert remaining(lambda x: ops.conv(x, W, SAME) * np.inf, graphs.random(1, 3, 4, 4)) == [
        "Conv",
        "mul",
    ]


@pytest.mark.parametrize(("fill", "nodes"), [(0, ["Conv"]), (1, ["Pad", "Conv"])])
def test_only_zero_padding_folds(fill, nodes):
    def body(x):
        return ops.conv(ops.pad(x, (0, 0, 1, 2), (0, 0, 0, 3), fill), W, SAME)

    assert remaining(body, graphs.random(1, 3, 5, 5)) == nodes


QKV = [graphs.random(2, 3, *shape, seed=n) for n, shape in enumerate([(5, 8), (8, 6), (6, 4)])]


def test_attention_takes_any_work_on_its_scores():
    def body(q, k, v, mask):
        return ops.softmax(ops.where(mask, ops.tanh(q @ k * 0.3), -1e4)) @ v

    assert remaining(body, *QKV, graphs.random(2, 1, 1, 6) > 0) == ["Attention"]


def test_attention_is_found_through_reshapes_of_the_heads():
    def body(q, k, v, bias):
        q, k, v = (ops.reshape(x, (6, *x.shape[2:])) for x in (q, k, v))
        scores = ops.reshape(q @ k, (2, 3, 5, 6)) + bias
        return ops.reshape(ops.softmax(scores), (6, 5, 6)) @ v

    assert remaining(body, *QKV, graphs.random(3, 5, 6)) == ["Attention"]


def test_a_softmax_along_another_axis_is_not_attention():
    assert "Attention" not in remaining(lambda q, k, v: ops.softmax(q @ k, -2) @ v, *QKV)


def test_long_reductions_are_split():
    assert (
        remaining(lambda x: ops.reduce_sum(x, (1, 2)), graphs.random(2, 100, 100)) == ["Reduce"] * 2
    )
    assert remaining(ops.reduce_max, -abs(graphs.random(100_001))) == ["Pad", "Reduce", "Reduce"]


def test_a_reduction_that_starts_at_a_free_batch_is_split():
    batch = symbolic.symbol("batch", hint=1)
    optimized = passes.optimize(graphs.trace(ops.reduce_sum, (batch, 100, 100)))
    assert [node.primitive.axes for node in optimized.nodes] == [(2,), (0, 1)]


def test_unsafe_math_is_opt_in():
    traced = graphs.trace(lambda x: (x * 0 + x) / 3, (3,))
    assert graphs.primitives(passes.optimize(traced)) == ["mul", "add", "div"]
    assert graphs.primitives(passes.optimize(traced, enable=["unsafe-math"])) == ["mul"]


def test_factors_merge_before_a_product_and_not_before_a_floor():
    x, w = graphs.random(3, 4), ops.constant(graphs.random(4, 2))
    assert remaining(lambda x: (ops.relu(x) / 6 * 1.1) @ w, x) == ["max", "mul", "MatMul"]
    assert remaining(lambda x: ops.floor(x / 3) @ w, x) == ["div", "floor", "MatMul"]


def test_only_the_row_that_is_read_is_computed():
    w = ops.constant(graphs.random(8, 8))

    def body(x):
        attended = ops.softmax(x @ w @ ops.move_axis(x, 1, 2)) @ x
        return ops.standardize(attended @ w + x, -1, 1e-5)[:, 2]

    traced = graphs.trace(body, ("batch", "length", 8))
    products = [n for n in passes.optimize(traced).nodes if isinstance(n.primitive, MatMul)]
    assert [node.outputs[0].shape[1] for node in products] == [1] * 4
    engine = graphs.build(traced)
    graphs.agree(traced, engine, graphs.random(2, 5, 8), tolerance=1e-4)
    with pytest.raises(fs.ShapeError, match="index 2 is out of range"):
        engine.run(graphs.random(2, 2, 8))


def test_a_pass_can_be_skipped_by_name():
    traced = graphs.trace(lambda x: x**2, (3,))
    assert graphs.primitives(passes.optimize(traced, ["powers"])) == ["pow"]
    with pytest.raises(fs.OptionError, match=r"no pass 'power'.*powers"):
        passes.check_names(["power"])


@pytest.mark.parametrize("names", [None, 5, "powers", [1, "x"], [["powers"]]])
def test_passes_are_named_in_a_list(names):
    with pytest.raises(fs.OptionError, match="pass"):
        graphs.build(graphs.trace(lambda x: x + 1, (3,)), options={"skip_passes": names})


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("before", "nodes"), [((0, 1, 0, 0), ["Conv"]), ((0, 1, 0, 1), ["Pad", "Conv"])]
)
def test_a_pad_before_a_transposition(batch, before, nodes):
    def body(x):
        padded = ops.transpose(ops.pad(x, before, (0, 2, 1, 0)), (0, 3, 1, 2))
        return graph.emit(Conv((Window(3, stride=2),) * 2), padded, W)

    assert remaining(body, graphs.random(batch, 6, 6, 3 - before[3])) == nodes


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 3, 2, 0)])
@pytest.mark.parametrize(("summed", "is_first"), [((2, 3), True), ((2,), False), ((1, 2), False)])
def test_a_mean_of_a_pointwise_convolution(order, summed, is_first):
    def body(x):
        y = graph.emit(Conv((Window(1),) * 2), x, W[:, :, :1, :1]) + by_channel(1)
        return ops.mean(ops.transpose(y, order), [order.index(axis) for axis in summed])

    x = graphs.random(2, 3, 5, 5)
    x[0, 1, 2, 2] = np.inf
    assert (remaining(body, x)[0] == "Reduce") == is_first


GATED = """gated(float[1, 3, h, 64] x) => (float[1, 4, h, 64] z) {
    [mix] y = Conv(x, w)
    [pool] mean = GlobalAveragePool(y)
    gate = Sigmoid(mean)
    z = Mul(y, gate)
}"""


@pytest.mark.parametrize("height", [1, 60, "h"])
def test_a_mean_taken_first_fits_16_bits_and_keeps_its_layer(height):
    model = onnx_models.parse(GATED, w=graphs.random(4, 3, 1, 1))
    network = fs.read(model, shapes={"x": (1, 3, height, 64)})
    optimized = passes.optimize(network.graph)
    assert [n.source.name for n in optimized.nodes if isinstance(n.primitive, Conv)] == ["mix"] * 2
    x = graphs.random(1, 3, 64 if height == "h" else height, 64) + 20
    (z,) = fs.build(network, precision="all-fp16").run([x]).values()
    graphs.assert_same(z, *onnx_models.evaluate(model, {"x": x}), 1e-2)


@pytest.mark.parametrize(
    ("stride", "start", "count", "step", "folds"),
    [
        (1, 0, 9, 1, True),
        (1, 3, 6, 1, True),
        (2, 1, 5, 1, True),
        (1, 0, 8, 1, False),  # It cuts off more than the padding gave.
        (1, 0, 6, 2, False),
        (1, 12, 13, -1, False),
    ],
)
def test_outputs_that_are_cut_off_come_off_the_padding(stride, start, count, step, folds):
    def body(x):
        y = ops.conv(x, W, [Window(3), Window(3, stride, 2, 4, 4)]) + by_channel(1)
        return ops.views.narrow(y, 3, start, count, step)

    x = graphs.random(2, 3, 4, 9)
    assert remaining(body, x) == ["Conv", "add"]
    (y,) = passes.optimize(graphs.trace(body, x.shape)).outputs
    assert isinstance(y.primitive, View) != folds


def test_a_causal_convolution_of_any_length():
    def body(x):
        return ops.conv(x, W[:, :, 0], [Window(3, 1, 2, 4, 4)])[:, :, :-4]

    traced = graphs.trace(body, (2, 3, "time"))
    assert isinstance(passes.optimize(traced).outputs[0].primitive, Conv)
    engine = graphs.build(traced)
    for time in (0, 1, 20):
        graphs.agree(traced, engine, graphs.random(2, 3, time))
