"""A 1x1 convolution moves before the enlarging of its input."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops, passes
from firesteel.graph.products import Conv
from firesteel.ops import Window
from firesteel.ops import resize as resizing
from tests import graphs, onnx_models


def enlarged(x, like, mode):
    axes = {n: resizing.to_size(x.shape[n], like.shape[n]) for n in (2, 3)}
    return resizing.resize(x, axes, resizing.Method(mode))


def mixed(x, filters=24, size=1):
    w = ops.constant(graphs.random(filters, x.shape[1], size, size))
    return graph.emit(Conv((Window(size),) * 2), x, w)


def channels_read(traced, **keywords):
    optimized = passes.optimize(traced, **keywords)
    graph.check(optimized)
    return [n.inputs[0].shape[1:] for n in optimized.nodes if isinstance(n.primitive, Conv)]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("filters", [1, 24])
def test_a_neck(mode, filters):
    def neck(small, a, b):
        return mixed(ops.concat([a, enlarged(small + small, a, mode), b], 1), filters)

    shapes = (2, 16, 3, 4), (2, 5, 6, 11), (2, 3, 6, 11)
    traced = graphs.trace(neck, *(("n", *shape[1:]) for shape in shapes))
    assert channels_read(traced) == [(16, 3, 4), (8, 6, 11)]
    assert channels_read(traced, is_calibrated=True) == [(24, 6, 11)]
    inputs = [graphs.random(*shape) for shape in shapes]
    inputs[0][0, 3, 0, 0], inputs[0][0, 4, 0, 1], inputs[0][1, 0, 2, 2] = np.inf, -np.inf, np.nan
    graphs.agree(traced, graphs.build(traced), *inputs)


def test_a_mean_of_the_result_does_not_keep_the_large_input():
    def gated(x, big):
        y = mixed(enlarged(x, big, "linear"))
        return y * ops.mean(y, (2, 3), True)

    assert channels_read(graphs.trace(gated, (1, 16, 3, 4), (1, 16, 6, 8))) == [(16, 3, 4)]


def test_free_sides():
    def double(x):
        axes = {n: resizing.to_size(x.shape[n], 2 * x.shape[n]) for n in (2, 3)}
        return mixed(resizing.resize(x, axes, resizing.Method("linear")))

    traced = graphs.trace(double, ("n", 16, "h", "w"))
    assert channels_read(traced) == [traced.inputs[0].shape[1:]]
    engine = graphs.build(traced)
    for n, h, w in [(0, 2, 2), (1, 1, 1), (2, 5, 9)]:
        graphs.agree(traced, engine, graphs.random(n, 16, h, w))


@pytest.mark.parametrize(
    "between",
    [
        lambda x, big: ops.flip(x, 1),
        lambda x, big: x * ops.constant(graphs.random(16, 1, 1)),
        lambda x, big: x * x,
        lambda x, big: x * big[:, :1],
        lambda x, big: x + 1,
        lambda x, big: x + big,
        lambda x, big: ops.maximum(x, 0),
    ],
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_what_does_not_commute_stays(between, mode):
    traced = graphs.trace(
        lambda x, big: mixed(between(enlarged(x, big, mode), big)), (1, 16, 3, 4), (1, 16, 6, 8)
    )
    assert channels_read(traced) == [(16, 6, 8)]


def test_each_layer_can_still_be_named():
    text = """neck(float[1, 16, 4, 4] x, float[1, 3, 8, 8] other) => (float[1, 8, 8, 8] y) {
        [enlarge] large = Resize<mode = "linear">(x, , scales)
        [join] both = Concat<axis = 1>(large, other)
        [mix] y = Conv(both, w)
    }"""
    model = onnx_models.parse(text, scales=np.float32([1, 1, 2, 2]), w=graphs.random(8, 19, 1, 1))
    x = {"x": graphs.random(1, 16, 4, 4), "other": graphs.random(1, 3, 8, 8)}
    (y,) = (
        fs.build(model, precision="int16", layers={"enlarge": "fp32", "join": "fp32"})
        .run(x)
        .values()
    )
    graphs.assert_same(y, *onnx_models.evaluate(model, x), 1e-3)
