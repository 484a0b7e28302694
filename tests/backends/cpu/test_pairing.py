"""Paired products: their tiles and blocks, and inputs that would show their extra terms."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.backends.cpu import targets
from firesteel.backends.cpu.backend import CpuBackend
from firesteel.format import spill
from firesteel.ops import Window
from tests import graphs
from tests.onnx_models import parse

ZEN = "x86-64-v4+zen"
# Plain sums of such numbers reach 6. Pairs double that where most inputs are zero.
ROUNDINGS = 16


def product(w, rows="n", **keywords):
    traced = graphs.trace(lambda x: x @ ops.constant(w), (rows, len(w)))
    return graphs.build(traced, ZEN, **keywords)


def errors(engine, x, w):
    """Each output's, in roundings of the sum of its own terms' magnitudes."""
    y, x, w = engine.run(x)["y0"], x.astype(np.float64), w.astype(np.float64)
    return abs(y - x @ w) / np.maximum(abs(x) @ abs(w), 1e-300) * 2.0**24


@pytest.fixture(scope="module")
def dense():
    """With a few zeros in each column, and the same few in the first ones."""
    w = graphs.random(384, 200, seed=1)
    w[graphs.random(384, 200, seed=2) > 2.7] = w[5:11, :40] = 0
    engine = product(w)
    assert graphs.kinds(engine) == ["pairedproduct"]
    return engine, w


@pytest.mark.parametrize(
    ("depth", "columns"), [(144, 128), (145, 240), (146, 129), (1300, 121), (1152, 48), (48, 1152)]
)
def test_every_height_and_tail(depth, columns):
    w, bias = (ops.constant(graphs.random(*shape)) for shape in ((depth, columns), (columns,)))
    traced = graphs.trace(lambda a, b: ops.relu(a @ w + bias) + b, ("m", depth), ("m", columns))
    engine = graphs.build(traced, ZEN)
    assert graphs.kinds(engine) == ["pairedproduct"]
    for m in [*range(27), 73, 145, 420]:
        a = graphs.random(m, depth)
        graphs.agree(traced, engine, a, graphs.random(m, columns))
        a[m // 3 :: 2, 7] = 1e5
        graphs.agree(traced, engine, a, graphs.random(m, columns))


@pytest.mark.parametrize("rows", [1, 7, 11])
def test_a_fixed_number_of_rows(rows):
    w, x = ops.constant(graphs.random(150, 144)), graphs.random(rows, 150)
    assert graphs.kinds(graphs.check(lambda a: a @ w, x, tiles=ZEN)) == ["pairedproduct"]


@pytest.mark.parametrize(
    ("channels", "windows"),
    [
        (130, [Window(1, 2), Window(1, 2)]),
        (21, [Window(3, 3, 1, 1, 1), Window(4, 3, 1, 1, 0)]),
        (37, [Window(6, 4)]),
    ],
)
def test_convolutions(channels, windows):
    w = ops.constant(graphs.random(128, channels, *(window.size for window in windows)))
    traced = graphs.trace(lambda x: ops.conv(x, w, windows), ("n", channels, *"hw"[: len(windows)]))
    engine = graphs.build(traced, ZEN)
    assert "pairedproduct" in graphs.kinds(engine)
    for batch, side in (1, 7), (3, 20):
        x = graphs.random(batch, channels, *[side] * len(windows))
        graphs.agree(traced, engine, x)
        x[0, 3, ..., 2] = np.inf
        with np.errstate(invalid="ignore"):
            graphs.agree(traced, engine, x)


@pytest.mark.parametrize("scale", [1e-36, 1e-21, 1e-19, 1e-6, 1, 1e9, 1e18, 1e21, 1e35])
def test_rows_of_any_magnitude_keep_their_accuracy(dense, scale):
    engine, w = dense
    x = graphs.random(20, 384) * np.float32(scale)
    for each in (x, abs(x), np.maximum(x - np.float32(scale), 0), np.full_like(x, scale)):
        assert errors(engine, each, w).max() < ROUNDINGS


@pytest.mark.parametrize("size", [3e3, 1e8, 1e37])
def test_large_values_do_not_reach_outputs_that_ignore_them(dense, size):
    engine, w = dense
    x = graphs.random(8, 384)
    for n in range(6):
        x[n, 5 : 6 + n] = size
    assert errors(engine, x, w)[:, :40].max() < ROUNDINGS


def test_one_hot_rows_pick_exact_weights_and_zeros_give_zeros(dense):
    engine, w = dense
    x = np.eye(390, 384, dtype=np.float32)
    np.testing.assert_array_equal(engine.run(x)["y0"], x @ w)


def test_infinities_and_nans_stay_in_their_rows(dense):
    engine, w = dense
    x = graphs.random(30, 384)
    x[0, 0], x[7, 6], x[8, 383], x[20, :2] = np.inf, -np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        graphs.assert_same(engine.run(x)["y0"], (x[:, :, None] * w).sum(1))


def test_a_row_has_the_same_bits_among_others_and_on_any_threads(dense):
    engine, _ = dense
    x = graphs.random(230, 384)
    x[::7, 0] = 1e6
    alone = np.concatenate([engine.run(row[None])["y0"] for row in x])
    for threads in (1, 3, 16):
        np.testing.assert_array_equal(fs.Engine(engine.image, threads=threads).run(x)["y0"], alone)


def test_features_and_outputs_in_any_units():
    by_row, by_column = (10 ** (graphs.random(*shape)) for shape in ((300, 1), (1, 160)))
    w = graphs.random(300, 160) * by_row * by_column
    w[3] = w[:, 9] = 0
    x = graphs.random(40, 300) / by_row.T
    x[:, 3] = 1e12
    engine = product(w)
    assert graphs.kinds(engine) == ["pairedproduct"]
    assert errors(engine, x, w).max() < ROUNDINGS


def test_a_panel_with_a_sparse_column_is_multiplied_plainly():
    w, x = graphs.random(300, 160), graphs.random(40, 300)
    w[:150, 70], x[:, :150] = 0, 1e7 * x[:, :150]
    engine = product(w)
    assert graphs.kinds(engine) == ["pairedproduct"]
    assert errors(engine, x, w).max() < ROUNDINGS


def test_two_large_neighbours_are_not_multiplied_by_each_other():
    w, x = graphs.random(3000, 128), graphs.random(40, 3000)
    w[6:8, 100], x[::2, 30:32] = 200, 200
    engine, plain = product(w), product(w, options={"skip_passes": ["pair-products"]})
    assert graphs.kinds(engine) == ["pairedproduct"]
    paired, expected = errors(engine, x, w), errors(plain, x, w)
    np.testing.assert_allclose(paired[::2], expected[::2])
    np.testing.assert_allclose(paired[:, 100], expected[:, 100])


def test_a_refit_scales_and_judges_the_new_weights():
    old, new, x = graphs.random(300, 160), graphs.random(300, 160, seed=1), graphs.random(9, 300)
    new[:150, :100], x[:, :150] = 0, 1e7 * x[:, :150]
    model = parse("g (float[n, 300] x) => (float[n, 160] y0) { y0 = MatMul(x, w) }", w=old)
    with graphs.emulated(ZEN) as target:
        engine = fs.build(model, target=target, refittable=True)
    assert graphs.kinds(engine) == ["pairedproduct"]
    engine.refit({"w": 1e-9 * new})
    assert errors(engine, x, 1e-9 * new).max() < ROUNDINGS
    with pytest.raises(fs.errors.DataError, match="'w' to be below"):
        engine.refit({"w": np.full_like(new, np.inf)})


def test_what_is_not_paired():
    w = graphs.random(256, 256)
    infinite = np.where(np.eye(256) > 0, np.inf, w).astype(np.float32)
    for weights in (np.triu(w), w * (w > 0), w[:, :16], w[:32], infinite):
        assert graphs.kinds(product(weights)) == ["packedmatmul"]
    assert graphs.kinds(product(w, options={"skip_passes": ["pair-products"]})) == ["packedmatmul"]


def test_weights_are_scaled_once_and_the_steps_are_not_kept(monkeypatch):
    kept, w = [], ops.constant(graphs.random(384, 384))
    monkeypatch.setattr(spill, "kept", lambda array: kept.append(array.nbytes) or array)
    traced = graphs.trace(lambda a: ops.tanh(ops.tanh(a @ w) @ w) @ w, (5, 384))
    assert graphs.primitives(CpuBackend(targets.TARGETS[ZEN]).lower(traced))[0] == "PairedProduct"
    assert sum(kept) < 1.1 * w.data.nbytes


def test_the_oracle_unscales_the_weights():
    w, x = graphs.random(145, 130), graphs.random(5, 145)
    traced = graphs.trace(lambda a: a @ ops.constant(w), x.shape)
    lowered = CpuBackend(targets.TARGETS[ZEN]).lower(traced)
    assert graphs.primitives(lowered) == ["PairedProduct"]
    graphs.assert_same(graph.evaluate(lowered, [x])[0], x @ w)
