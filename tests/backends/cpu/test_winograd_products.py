"""Winograd convolutions with so few patches that the kernel transforms their filters."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops, symbolic
from firesteel.backends.cpu import winograd
from firesteel.ops import Window
from tests import graphs

SAME = Window(3, 1, 1, 1, 1)
# Channels, filters, groups, the map, and the windows.
LAYERS = {
    "3 by 3": (80, 88, 1, (7, 3), [SAME, SAME]),
    "5 by 2": (64, 96, 1, (2, 5), [Window(5, 1, 1, 4, 0), Window(2, 1, 1, 0, 1)]),
    "dilated line": (112, 112, 1, (9,), [Window(5, 1, 3, 6, 6)]),
    "grouped": (160, 160, 2, (3, 4), [SAME, SAME]),
}


def layer(w, groups, space, windows):
    shape = (symbolic.symbol("batch", hint=1), w.shape[1] * groups, *space)
    return graphs.trace(lambda x: ops.conv(x, ops.constant(w), windows, groups), shape)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize("name", LAYERS)
def test_any_number_of_patches(name, tiles, monkeypatch):
    channels, filters, groups, space, windows = LAYERS[name]
    w = graphs.random(filters, channels // groups, *(window.size for window in windows))
    choose = winograd.choose

    def deferring(conv, *arguments):
        transforms = (winograd.Transform(7 - each.size, each.size) for each in conv.windows)
        is_own = conv.windows == tuple(windows)
        return (0, winograd.Method(tuple(transforms), True)) if is_own else choose(conv, *arguments)

    monkeypatch.setattr(winograd, "choose", deferring)
    traced = layer(w, groups, space, windows)
    engine = graphs.build(traced, tiles)
    assert "winogradconv" in graphs.kinds(engine)
    for batch in (0, 1, 2, 3, 5, 7, 9, 11, 13, 15, 27):
        x = graphs.random(batch, channels, *space)
        (y,) = graphs.agree(traced, engine, x, tolerance=2e-5)
    np.testing.assert_array_equal(fs.Engine(engine.image, threads=7).run(x)["y0"], y)
    np.testing.assert_array_equal(engine.run(x[:1])["y0"], y[:1])


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v4"])
def test_a_deep_layer_on_a_small_map_stores_only_its_plain_filters(tiles, tmp_path):
    w = graphs.random(256, 512, 3, 3)
    engine = graphs.build(layer(w, 1, (7, 7), [SAME, SAME]), tiles)
    engine.save(tmp_path / "engine")
    assert "winogradconv" in graphs.kinds(engine)
    assert (tmp_path / "engine").stat().st_size < 1.1 * w.nbytes


def test_an_outlier_stays_away_from_its_neighbours():
    traced = layer(abs(graphs.random(256, 512, 3, 3)), 1, (7, 7), [SAME, SAME])
    x = np.ones((4, 512, 7, 7), np.float32)
    x[:, 77, 3, 4] = 1e8, -3e33, np.inf, np.nan
    y = graphs.build(traced).run(x)["y0"]
    np.testing.assert_allclose(y, graph.evaluate(traced, [x])[0], rtol=1e-4)
