import numpy as np
import pytest

from firesteel import ops
from firesteel.graph.products import Window
from tests import graphs


def depthwise(w, windows):
    """Its input has the channels last, so the kernel reads it between the guard pages."""
    return lambda x: ops.conv(ops.transpose(x, (0, 3, 1, 2)), ops.constant(w), windows, len(w))


@pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v4"])
def test_bands_of_rows_and_chunks_of_channels(tiles):
    convolve = depthwise(graphs.random(172, 1, 5, 5), [Window(5, 1, 1, 2, 2)] * 2)
    traced = graphs.trace(lambda x: ops.sigmoid(convolve(x)), ("n", "h", "w", 172))
    engine = graphs.build(traced, tiles)
    for sizes in [(1, 1, 1), (3, 2, 9), (2, 13, 27)]:
        graphs.agree(traced, engine, graphs.random(*sizes, 172))


def test_an_infinite_weight_meets_the_padding():
    w = graphs.random(8, 1, 3, 3)
    w[2, 0, 0, 1] = np.inf
    with np.errstate(invalid="ignore"):
        graphs.check(depthwise(w, [Window(3, 1, 1, 1, 1)] * 2), graphs.random(1, 4, 20, 8))


def test_rows_that_are_all_padding():
    windows = [Window(2, 1, 1, 4, 3), Window(3, 2, 1, 0, 0)]
    graphs.check(depthwise(graphs.random(16, 1, 2, 3), windows), graphs.random(2, 2, 40, 16))


@pytest.mark.parametrize("window", [Window(128, 1, 1, 64, 63), Window(87, 2, 2, 86, 86)])
def test_long_windows(window):
    convolve = depthwise(graphs.random(12, 1, 1, window.size), [Window(1), window])
    traced = graphs.trace(convolve, (2, 1, "time", 12))
    engine = graphs.build(traced)
    assert "depthwiseconv" in graphs.kinds(engine)
    for time in (1, 70, 301):
        graphs.agree(traced, engine, graphs.random(2, 1, time, 12))


@pytest.mark.parametrize("filters", [1, 2])
def test_few_filters_of_one_plane_have_vectors_of_pixels(filters):
    w, windows = graphs.random(filters, 1, 4, 3), [Window(4, 1, 1, 2, 1), Window(3, 1, 2, 0, 4)]
    traced = graphs.trace(lambda x: ops.conv(x, ops.constant(w), windows), ("n", 1, "h", "w"))
    engine = graphs.build(traced)
    assert graphs.kinds(engine) == ["reduce"]
    for n, *sizes in [(0, 3, 3), (1, 1, 1), (2, 9, 43)]:
        graphs.agree(traced, engine, graphs.random(n, 1, *sizes))
