import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops, quantize
from firesteel.graph.products import MatMul
from tests import graphs
from tests.graphs import random
from tests.quantize import networks


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", networks.CASES)
def test_networks_stay_close(name, precision):
    make, inputs = networks.CASES[name]
    least, most = networks.ERRORS[precision]
    assert least < networks.error(fs.build(make(), precision=precision), make(), inputs(2)) < most


def narrowed(traced, precision):
    return quantize.Scheme(precision).apply(traced, quantize.Target())


def products(traced):
    return [n.inputs[0].dtype.name for n in traced.walk() if isinstance(n.primitive, MatMul)]


def test_a_product_whose_weights_overflow_stays_in_float32():
    small, large = graph.constant(random(8, 8)), graph.constant(random(8, 8) * 1e6)
    traced = graphs.trace(lambda x: x @ small @ large, (2, 8))
    assert products(narrowed(traced, "fp16")) == ["float16", "float32"]
    assert products(narrowed(traced, "bf16")) == ["bfloat16", "bfloat16"]


def test_squares_sums_and_masks_do_not_round():
    def function(x, mask):
        y = x @ graph.constant(np.eye(8, dtype="f"))
        squares, masked = y * y, y + mask
        return [ops.reduce_sum(squares, 1), masked - ops.reduce_max(masked, 1, keepdims=True)]

    traced = graphs.trace(function, (2, 8), (2, 8))
    inputs = np.full((2, 8), 1000, "f"), np.full((2, 8), -3e38, "f")
    sums, shifted = graph.evaluate(narrowed(traced, "fp16"), inputs)
    assert (sums == 8e6).all() and (shifted == 0).all()


def test_other_types_are_left_alone():
    traced = graphs.trace(lambda a, b: [a @ a, b @ b], ("float64", (4, 4)), ("int32", (4, 4)))
    assert products(narrowed(traced, "fp16")) == ["float64", "int32"]


def winograd_layer():
    w = graph.constant(
        random(64, 64, 3, 3) * np.logspace(-9, 3, 64, dtype="f").reshape(-1, 1, 1, 1)
    )
    windows = [ops.Window(3, 1, 1, 1, 1)] * 2
    return graphs.trace(lambda x: ops.conv(x, w, windows), (1, 64, 24, 24))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_winograd_filters_of_any_size_are_halved(precision):
    traced, x = winograd_layer(), random(1, 64, 24, 24)
    x[0, 3, 5, 7] = 1e5  # Its patch is computed from the plain filters.
    engines = [graphs.build(traced, "x86-64-v3", precision=mode) for mode in ("model", precision)]
    full, half = (sum(map(len, e.image.parts(f"{e.program.target}/weights"))) for e in engines)
    assert "winogradconv" in graphs.kinds(engines[1]) and half < 0.51 * full
    exact, actual = (engine.run(x)["y0"][0, :, 12:] for engine in engines)
    if precision == "fp16":  # The smallest filters are below its range.
        exact, actual = exact[32:], actual[32:]
    errors = abs(actual - exact).max((1, 2)) / abs(exact).max((1, 2))
    assert errors.max() < {"fp16": 4e-3, "bf16": 8e-3}[precision]
    graphs.assert_same(engines[1].run(x)["y0"], engines[0].run(x)["y0"], 4e-3)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int16"])
def test_what_is_rounded_into_a_size_stays_in_float32(precision):
    durations, sounds = graph.constant(np.full((8, 2), 0.99999, "f")), graph.constant(random(8, 8))

    def speak(x):
        length = ops.to_size(ops.cast(ops.reduce_sum(ops.floor(x @ durations)), "int64"))
        return [ops.arange(length), x @ sounds]

    lines, traced = [], graphs.trace(speak, (2, 8))
    engine = graphs.build(traced, precision=precision, report=lines.append)
    assert len(engine.run(np.ones((2, 8), "f"))["y0"]) == 4 * 7
    assert f"1 in {precision}" in lines[0] and "1 in fp32" in lines[0]


def test_an_unknown_precision():
    with pytest.raises(fs.OptionError, match=r"no precision 'int4'.* model, fp16, bf16"):
        fs.build(networks.residual_network(), precision="int4")


def test_all_fp16_rounds_every_result_and_keeps_a_mask_finite():
    traced = graphs.trace(lambda x, hidden: [ops.exp(x), hidden * -3e38], (2, 8), (2, 8))
    x, hidden = random(2, 8), np.eye(2, 8, dtype="f")
    powers, mask = graph.evaluate(narrowed(traced, "all-fp16"), [x, hidden])
    assert (powers == np.exp(x).astype(np.float16)).all()
    assert (mask == -65504 * hidden).all()
