"""Products of bytes on tensor cores, which must give the very sums of int32."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import compiler, graph, ops
from firesteel.graph import emit
from firesteel.graph.products import Conv, Window
from tests import graphs, onnx_models
from tests.cuda import engines
from tests.graphs import random
from tests.quantize import networks, test_prequantized


def whole(dtype, *shape, seed=0):
    """Every value of the type is likely."""
    return np.random.default_rng(seed).integers(0, 256, shape).astype(np.uint8).view(dtype)


def centred(x, zero):
    return ops.cast(x, "int32") - ops.cast(zero, "int32")


def lowered(model, **keywords):
    request = compiler.Request(**keywords)
    (backend,) = compiler.backends_for("cuda:sm_90", request.options)
    prepared = compiler.prepared(compiler.network_of(model, {}), [backend], request)
    return compiler._lowered(*prepared, backend, request)


def operands(model, **keywords):
    """The type that each product multiplies."""
    nodes = lowered(model, **keywords).walk()
    return [x.inputs[0].dtype.name for x in nodes if type(x.primitive).__name__.startswith("Tiled")]


def check(traced, *inputs):
    assert operands(graph.Network(traced, ["y"])) == ["int8"]
    engine = engines.build(traced)
    for given in inputs:
        engines.agree(traced, engine, *given)


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("right", ["signed", "by column", "given"])
def test_matrix_products_with_zero_points(gpu, left, right):
    w = whole("uint8", 48, 21).astype("i") - (128 if right == "signed" else whole("uint8", 21))

    def function(x, zero, y):
        return centred(x, zero) @ (centred(y, y[0, 0]) if right == "given" else graph.constant(w))

    traced = graphs.trace(function, (left, ("n", 48)), (left, ()), ("uint8", (48, 21)))
    check(
        traced,
        *([whole(left, n, 48), whole(left, seed=n), whole("uint8", 48, 21)] for n in (1, 19)),
    )


@pytest.mark.parametrize("by_filter", [False, True])
@pytest.mark.parametrize(
    ("channels", "windows", "groups"),
    [
        (3, [Window(7, 2, 1, 3, 3)] * 2, 1),
        (20, [Window(3, 1, 1, 1, 1), Window(3, 2, 1, 0, 1)], 1),
        (16, [Window(4, 3, 2, 9, 5)], 2),
        (32, [Window(1, 2)] * 2, 1),
    ],
)
def test_convolutions_pad_with_the_zero_point(gpu, channels, windows, groups, by_filter):
    w = whole("int8", 6, channels // groups, *(x.size for x in windows)).astype("i")
    w -= by_filter * whole("int8", 6, *[1] * (w.ndim - 1))
    conv, space = Conv(tuple(windows), groups), "hw"[: len(windows)]
    traced = graphs.trace(
        lambda x: emit(conv, centred(x, ops.constant(77, "uint8")), graph.constant(w)),
        ("uint8", (2, channels, *space)),
    )
    # In the smaller picture, a window is cut at both ends.
    check(
        traced, *([whole("uint8", 2, channels, *sides[: len(space)])] for sides in [(9, 8), (1, 2)])
    )


def test_weights_that_are_not_bytes_stay_exact(gpu):
    w = whole("int8", 16, 8).astype("i") * 3
    traced = graphs.trace(lambda x: ops.cast(x, "int32") @ graph.constant(w), ("int8", (5, 16)))
    assert operands(graph.Network(traced, ["y"])) == ["int32"]
    engines.agree(traced, engines.build(traced), whole("int8", 5, 16))


@pytest.mark.parametrize("name", test_prequantized.CASES)
def test_quantized_models(gpu, name):
    model = test_prequantized.CASES[name]
    assert operands(model) == ["int8"]
    engine = fs.build(model, target="cuda")
    assert networks.error(engine, model, {"x": random(*engine.inputs[0].shape)}) < 1e-6


def test_a_dynamically_quantized_model(gpu):
    model = onnx_models.parse(
        """dynamic (float[n, 32] x) => (y) {
            q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero, w_zero)
            real = Cast<to = 1>(sums)  y = Mul(real, scale)
        }""",
        w=whole("uint8", 32, 24),
        w_zero=np.uint8(140),
    )
    assert operands(model) == ["int8"]
    assert networks.error(fs.build(model, target="cuda"), model, {"x": random(7, 32)}) < 1e-6


@pytest.mark.parametrize("name", networks.CASES)
@pytest.mark.parametrize("target", ["cuda", "cuda:sm_80"])
def test_calibrated_networks(gpu, is_real, target, name):
    make, inputs = networks.CASES[name]
    keywords = {"precision": "int8", "calibration": [inputs(8)]}
    assert set(operands(make(), **keywords)) == {"int8"}
    lines = []
    engine = fs.build(make(), target=target, report=lines.append, **keywords)
    assert "int8 products have exact int32 sums, on tensor cores" in lines
    least, most = networks.INTEGER_ERRORS["int8"]
    for batch in [2, *[1, 7, 64, 300, 300] * is_real]:
        assert least < networks.error(engine, make(), inputs(batch)) < most


def test_activations_are_stored_once_and_as_bytes(gpu):
    make, inputs = networks.CASES["residual"]
    engine = fs.build(make(), target="cuda", precision="int8", calibration=[inputs(8)])
    pictures = [x for x in engine.program.launches if x.result.count(",") == 3]
    assert [(x.kind, x.result.partition("[")[0]) for x in pictures[1:5]] == [
        ("map", "int8"),
        ("tiledconv", "uint8"),
        ("reduce", "int8"),
        ("tiledconv", "int8"),
    ]


def test_a_refit_keeps_the_tensor_cores(gpu):
    model, samples = networks.chain(), networks.rows()
    keywords = {"precision": "int8", "calibration": samples, "refittable": True}
    assert operands(model, **keywords) == ["int8"] * 3
    engine = fs.build(model, target="cuda", **keywords)
    before = engine.run(samples[0])["y"]
    engine.refit({"c": -engine.weights["c"]})
    graphs.assert_same(engine.run(samples[0])["y"], -before)
