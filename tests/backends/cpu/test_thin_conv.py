import numpy as np
import pytest

from firesteel import ops, symbolic
from firesteel.graph.products import Window
from tests import graphs

tables = pytest.mark.parametrize("tiles", ["x86-64-v3", "x86-64-v4"])


def pointwise(x, filters):
    return ops.conv(x, ops.constant(graphs.random(filters, x.shape[1], 1, 1)), [Window(1)] * 2)


def channels_last(x):
    return ops.transpose(x, (0, 3, 1, 2))


@tables
def test_a_gate_is_the_prologue_of_the_convolution_that_reads_it(tiles):
    def body(x, gate):
        return pointwise(channels_last(x) * gate, 21)

    traced = graphs.trace(body, ("n", "h", "w", 43), ("n", 43, 1, 1))
    engine = graphs.build(traced, tiles)
    assert graphs.kinds(engine) == ["thinconv", "copy"]  # The copy is to the output's planes.
    for n, h, w in [(0, 2, 2), (1, 1, 1), (3, 1, 5), (2, 7, 13), (2, 24, 24)]:
        graphs.agree(traced, engine, graphs.random(n, h, w, 43), graphs.random(n, 43, 1, 1))


@pytest.mark.parametrize("other", [lambda y: y, lambda y: y[:, 1:], ops.exp])
def test_a_value_with_another_reader_is_stored(other):
    def body(x):
        y = ops.relu(channels_last(x))
        return other(y), pointwise(y, 8)

    graphs.check(body, graphs.random(1, 5, 5, 16))


def test_a_map_that_changes_the_layout_is_no_prologue():
    engine = graphs.check(lambda x: pointwise(ops.relu(x), 8), graphs.random(1, 16, 5, 9))
    assert graphs.kinds(engine) == ["map", "thinconv"]


@tables
@pytest.mark.parametrize("width", ["w", 5])
def test_tiles_cross_lines_and_samples(tiles, width):
    """Both the input and the epilogue's addresses depend on the line."""

    def body(x, coarse):
        w = ops.constant(graphs.random(70, 3, 3, 3))
        y = ops.conv(channels_last(x), w, [Window(3, 2, 1, 1, 1), Window(3, 1, 2, 2, 2)])
        n, c, row, column = symbolic.axes(y.shape)
        return y + ops.view(coarse, y.shape, (n, row // 2, column // 2, c))

    traced = graphs.trace(body, ("n", "h", width, 3), ("n", 9, 20, 70))
    engine = graphs.build(traced, tiles)
    assert "thinconv" in graphs.kinds(engine)
    for n, h, w in [(1, 1, 1), (2, 5, 6), (3, 9, 37)]:
        x = graphs.random(n, h, w if width == "w" else width, 3)
        graphs.agree(traced, engine, x, graphs.random(n, 9, 20, 70))


@pytest.mark.parametrize("space", [(12, 1), (1, 12), (8, 4)])
def test_an_epilogue_that_depends_on_the_line_alone(space):
    def body(x, by_line):
        y = pointwise(channels_last(x), 8)
        return channels_last(y + ops.view(by_line, y.shape, [symbolic.axes(y.shape)[2] // 2]))

    graphs.check(body, graphs.random(2, *space, 8), graphs.random(6))


def test_a_nan_stays_in_its_pixel():
    x = graphs.random(1, 3, 5, 8)
    x[0, 2, 4, 0] = np.nan
    graphs.check(lambda x: pointwise(channels_last(x), 16), x)


@tables
def test_a_first_layer_reads_its_input_in_place(tiles):
    w, windows = graphs.random(24, 3, 3, 3), [Window(3, 2, 1, 1, 0), Window(3, 2, 1, 2, 1)]
    traced = graphs.trace(lambda x: ops.conv(x, ops.constant(w), windows), ("n", 3, "h", "w"))
    engine = graphs.build(traced, tiles)
    assert graphs.kinds(engine) == ["thinconv", "copy"]  # The copy is to the output's planes.
    for n, h, w in [(0, 2, 2), (1, 2, 1), (3, 5, 14), (2, 9, 75)]:
        graphs.agree(traced, engine, graphs.random(n, 3, h, w))
