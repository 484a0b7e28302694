import numpy as np
import pytest

from firesteel import graph, ops
from firesteel.backends.cpu.polyphase import Cells, Runs, RunsOfCells
from firesteel.graph.products import Conv, Window
from tests import graphs


@pytest.mark.parametrize("form", [Cells, RunsOfCells])
@pytest.mark.parametrize("side", [1, 2, 4])
@pytest.mark.parametrize(
    "windows",
    [
        [Window(11, 1, 5, 25, 25)],
        [Window(7, 2, 1, 3, 2), Window(5, 1, 3, 0, 4)],
        [Window(1, 1, 2), Window(4, 1, 2, 3, 3)],
    ],
)
def test_cells_compute_the_same_convolution(windows, side, form):
    conv, w = Conv(tuple(windows)), graphs.random(3, 2, *(window.size for window in windows))
    cells = form(conv, side)

    def both(x):
        plain = graph.emit(conv, x, ops.constant(w))
        y = graph.emit(cells.conv, cells.gather_input(x), cells.spread_filters(ops.constant(w)))
        return plain, cells.scatter_output(y, plain.shape)

    traced = graphs.trace(both, (2, 2, *"hw"[: len(windows)]))
    for size in (9, 20, 41):
        graphs.assert_same(*graph.evaluate(traced, [graphs.random(2, 2, *[size] * len(windows))]))


def test_a_long_dilated_window_goes_through_winograd():
    w, window = ops.constant(graphs.random(128, 128, 11)), Window(11, 1, 3, 15, 15)
    x = graphs.random(1, 128, 500)
    # The target's costs decide, and AVX-512's prefer the direct way at this size.
    engine = graphs.check(lambda x: ops.conv(x, w, [window]), x, tiles="x86-64-v3")
    assert "winogradconv" in graphs.kinds(engine)


@pytest.mark.parametrize("last", [Window(3, 1, 1, 1, 1), Window(4, 2, 1, 0, 3), Window(2, 1, 3)])
def test_runs_compute_the_same_convolution(last):
    conv, w = Conv((Window(3, 1, 1, 1, 1), Window(2), last)), graphs.random(3, 2, 3, 2, last.size)
    runs = Runs(conv)

    def both(x):
        y = graph.emit(runs.conv, runs.gather_input(x), runs.spread_filters(ops.constant(w)))
        return graph.emit(conv, x, ops.constant(w)), y

    traced = graphs.trace(both, (2, 2, "d", "h", "w"))
    for size in (4, 9):
        graphs.assert_same(*graph.evaluate(traced, [graphs.random(2, 2, 3, 5, size)]))


def test_a_large_first_layer_goes_through_winograd():
    w, windows = ops.constant(abs(graphs.random(64, 3, 7, 7))), [Window(7, 2, 1, 3, 3)] * 2
    traced = graphs.trace(lambda x: ops.conv(x, w, windows), ("n", 3, "h", "w"))
    engine = graphs.build(traced, "x86-64-v4")
    assert graphs.kinds(engine).count("winogradconv") == 1
    for n, *sizes in [(0, 9, 9), (1, 1, 1), (2, 23, 40), (1, 60, 7)]:
        graphs.agree(traced, engine, graphs.random(n, 3, *sizes))
    x = np.ones((12, 3, 30, 21), np.float32)
    for n in range(len(x)):
        x[n, 1, 7 + n, 9] = (1e8, np.inf, np.nan)[n % 3]
    np.testing.assert_allclose(engine.run(x)["y0"], graph.evaluate(traced, [x])[0], rtol=1e-4)


def test_a_volume_goes_through_winograd():
    w, windows = ops.constant(graphs.random(32, 22, 3, 3, 3)), [Window(3, 1, 1, 1, 1)] * 3
    traced = graphs.trace(lambda x: ops.conv(x, w, windows), ("n", 22, "d", "h", "w"))
    engine = graphs.build(traced, "x86-64-v3")
    assert "winogradconv" in graphs.kinds(engine)
    for n, *sizes in [(0, 2, 2, 2), (1, 1, 1, 1), (2, 5, 9, 6)]:
        graphs.agree(traced, engine, graphs.random(n, 22, *sizes))
    x = graphs.random(1, 22, 9, 9, 5)
    x[0, 21, 4, 4, 0], x[0, 0, 8, 0, 4] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        graphs.agree(traced, engine, x)
