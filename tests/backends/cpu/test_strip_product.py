import numpy as np
import pytest

from firesteel import ops
from firesteel.ops import Window
from tests import graphs
from tests.graphs import random


def product(weights, *types, tiles=None, **keywords):
    traced = graphs.trace(lambda x: ops.relu(ops.constant(weights, name="w") @ x + 1), *types)
    return traced, graphs.build(traced, tiles, **keywords)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize(("precision", "tolerance"), [("model", 1e-5), ("int16", 3e-4)])
def test_any_number_of_columns(tiles, precision, tolerance):
    traced, engine = product(random(15, 9), ("n", 9, "m"), tiles=tiles, precision=precision)
    assert graphs.kinds(engine) == ["stripmatmul"]
    for batch, columns in ((0, 5), (2, 0), (1, 1), (3, 127), (1, 128), (2, 129), (1, 12_345)):
        graphs.agree(traced, engine, random(batch, 9, columns), tolerance=tolerance)


def test_two_activations_with_free_rows_and_depth():
    traced = graphs.trace(lambda a, b: a @ b, ("m", "k"), ("k", 8200))
    engine = graphs.build(traced)
    assert graphs.kinds(engine) == ["stripmatmul"]
    for rows, depth in ((1, 3), (7, 40), (50, 2), (3, 0), (0, 3)):
        graphs.agree(traced, engine, random(rows, depth), random(depth, 8200))


@pytest.mark.parametrize("columns", [100, 2048])
def test_int16_scales_each_column_and_takes_new_weights(columns):
    weights, x = random(1, 20, 256), random(256, columns)
    x *= 10.0 ** (np.arange(columns) % 21 - 10)
    x[:, 1], x[:, 2], x[5, 3] = 0, weights[0, 0], np.nan
    traced = graphs.trace(lambda x: ops.constant(weights, name="w") @ x, (256, columns))
    engine = graphs.build(traced, precision="int16", refittable=True)
    assert ("stripmatmul" in graphs.kinds(engine)) == (columns > 100)
    for w in (weights, random(1, 20, 256, seed=1)):
        engine.refit({"w": w})
        got, wanted = engine.run(x)["y0"][0], w[0].astype(np.float64) @ x
        errors = np.linalg.norm(got - wanted, axis=0)[4:] / np.linalg.norm(wanted, axis=0)[4:]
        assert 1e-5 < errors.max() < 6e-4
        assert not got[:, 1].any() and np.isnan(got[:, 3]).all()
        np.testing.assert_allclose(got[:, 2], wanted[:, 2], atol=0.05)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
def test_few_filters_of_an_input_meet_its_planes_where_they_lie(tiles):
    def body(x):
        y = ops.conv(x, ops.constant(random(13, 24, 1, 1)), [Window(1)] * 2)
        return ops.relu(y + ops.constant(random(13, 1, 1)))

    assert graphs.kinds(graphs.check(body, random(2, 24, 47, 48), tiles=tiles)) == ["stripmatmul"]
    traced = graphs.trace(body, ("n", 24, "h", "w"))
    engine = graphs.build(traced, tiles)
    assert graphs.kinds(engine)[0] == "stripmatmul"
    for n, h, w in (0, 3, 3), (3, 1, 1), (2, 7, 5), (1, 33, 70):
        graphs.agree(traced, engine, random(n, 24, h, w))


@pytest.mark.parametrize(
    ("filters", "side", "window"), [(32, 48, Window(1)), (8, 12, Window(1)), (8, 96, Window(1, 2))]
)
def test_more_filters_a_small_map_or_a_stride_go_channels_last(filters, side, window):
    def body(x):
        return ops.conv(x, ops.constant(random(filters, 16, 1, 1)), [window] * 2)

    assert "stripmatmul" not in graphs.kinds(graphs.check(body, random(1, 16, side, side)))


def test_filters_that_meet_planes_can_be_refitted():
    def body(x):
        return ops.conv(x, ops.constant(random(4, 8, 1), name="w"), [Window(1)])

    x, w = random(1, 8, 3000), random(4, 8, 1, seed=1)
    engine = graphs.build(graphs.trace(body, x.shape), refittable=True)
    assert graphs.kinds(engine) == ["stripmatmul"]
    engine.refit({"w": w})
    graphs.assert_same(engine.run(x)["y0"], w[..., 0] @ x)
