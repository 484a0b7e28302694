"""Each hand-scheduled kernel at sizes below, at and above every tile of every target's table."""

import functools
import itertools

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops, symbolic
from firesteel.backends.cpu import microkernel, targets
from firesteel.ops import Window, padding, pooling
from tests import graphs

every_table = pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
TILES = [(name, tile) for name in graphs.TILE_TABLES for tile in targets.TARGETS[name].tiles]


def around(*sizes):
    return sorted({max(n + step, 0) for n in sizes for step in (-1, 0, 1)})


def weight(*shape):
    return ops.constant(graphs.random(*shape, seed=1))


@pytest.mark.parametrize(("tiles", "tile"), TILES, ids=str)
def test_matmul_around_a_tile(tiles, tile, monkeypatch):
    shape = microkernel.Shape(tile.rows, tile.vectors, targets.TARGETS[tiles].lanes(np.dtype("f")))
    monkeypatch.setattr(microkernel, "choose", lambda *_: shape)
    traced = graphs.trace(lambda a, b, c: ops.relu(a @ b + c), ("m", "k"), ("k", "n"), ("n",))
    engine = graphs.build(traced, tiles)
    depths = itertools.cycle((0, 1, 3, 4, 5, 9, 8))
    for m in [*range(2 * tile.rows + 2), 145]:
        for n, k in zip(around(shape.lanes, shape.width, 2 * shape.width), depths, strict=False):
            graphs.agree(traced, engine, graphs.random(m, k), graphs.random(k, n), graphs.random(n))
    for m, n in zip(around(tile.rows), around(shape.width), strict=True):
        graphs.check(lambda a, n=n: a @ weight(7, n), graphs.random(m, 7), tiles=tiles)


@every_table
def test_matmul_that_streams_its_weights(tiles):
    traced = graphs.trace(lambda a: a @ weight(700, 130), ("b", "m", 700))
    engine = graphs.build(traced, tiles)
    for rows in [(1, 1), (1, 143), (3, 48), (2, 151)]:
        graphs.agree(traced, engine, graphs.random(*rows, 700))


@every_table
def test_a_row_alone_gives_the_same_bits_as_in_a_batch(tiles):
    traced = graphs.trace(lambda a: a @ weight(37, 333), (symbolic.symbol("batch", hint=1), 37))
    engine, rows = graphs.build(traced, tiles), graphs.random(7, 37)
    (alone,), (together,) = (graphs.agree(traced, engine, x) for x in (rows[:1], rows))
    np.testing.assert_array_equal(alone, together[:1])


@every_table
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_panel_that_is_widened_once_gives_the_same_bits(dtype, tiles):
    w = ops.constant(graphs.random(301, 500, dtype=dtype))
    traced = graphs.trace(lambda a: a @ w, (dtype, ("m", 301)))
    engine, rows = graphs.build(traced, tiles), graphs.random(140, 301, dtype=dtype)
    (few,), (many,) = (graphs.agree(traced, engine, x, tolerance=1e-2) for x in (rows[:9], rows))
    np.testing.assert_array_equal(few, many[:9])


@pytest.mark.parametrize("dtype", ["float64", "float16", "int32", "int64", "uint8"])
def test_matmul_in_other_types(dtype):
    a, b = (abs(graphs.random(*shape) * 9).astype(dtype) for shape in [(2, 7, 11), (2, 11, 19)])
    graphs.check(ops.matmul, a, b, tolerance=1e-3 if dtype == "float16" else 1e-12)


CONVOLUTIONS = {
    "pointwise": (24, 20, 1, [Window(1)] * 2),
    "strided pointwise": (16, 16, 1, [Window(1, 2)] * 2),
    "strided": (9, 33, 1, [Window(3, 2, 1, 1, 0), Window(3, 2, 1, 0, 2)]),
    "few channels": (3, 17, 1, [Window(7, 2, 1, 3, 3)] * 2),
    "few filters": (16, 3, 1, [Window(9, 1, 1, 4, 4)] * 2),
    "few of both": (3, 16, 1, [Window(5, 1, 1, 2, 2)] * 2),
    "one filter": (8, 1, 1, [Window(7, 1, 1, 3, 3)]),
    "many taps": (9, 8, 1, [Window(9, 2, 1, 4, 4)] * 2),
    "dilated": (10, 16, 1, [Window(3, 1, 3, 3, 3), Window(2, 1, 2, 2, 0)]),
    "grouped": (18, 10, 2, [Window(3, 1, 1, 1, 1)] * 2),
    "groups of 2": (22, 22, 11, [Window(3, 1, 1, 1, 1)] * 2),
    "groups of 4": (36, 36, 9, [Window(3, 2, 1, 1, 1)] * 2),
    "groups of 24": (48, 48, 2, [Window(3, 2, 1, 1, 1)] * 2),
    "depthwise": (43, 43, 43, [Window(3, 1, 1, 1, 1)] * 2),
    "depthwise, strided": (32, 32, 32, [Window(5, 2, 1, 2, 2)] * 2),
    "depthwise, dilated": (16, 16, 16, [Window(3, 1, 9, 9, 9)]),
    "depthwise, doubled": (8, 16, 8, [Window(3, 1, 1, 1, 1)] * 2),
    "depthwise, long": (16, 16, 16, [Window(39, 1, 2, 38, 38)]),
    "mostly padding": (10, 20, 1, [Window(3, 1, 100, 100, 100), Window(3, 1, 9, 9, 9)]),
    "winograd, odd channels": (45, 48, 1, [Window(3, 1, 1, 1, 1)] * 2),
    "winograd, two of three axes": (
        32,
        32,
        1,
        [Window(3, 1, 1, 1, 1), Window(1, 2), Window(3, 1, 1, 2, 0)],
    ),
    "three axes": (8, 16, 1, [Window(2, 1, 1, 1, 0)] * 3),
    "winograd": (32, 40, 1, [Window(3, 1, 1, 1, 1)] * 2),
    "winograd, strided": (64, 72, 1, [Window(3, 2, 1, 1, 0), Window(4, 2, 1, 1, 2)]),
    "winograd, one strided axis": (64, 64, 1, [Window(3, 2, 1, 1, 1), Window(3, 1, 1, 0, 1)]),
    "winograd, strided line": (128, 128, 1, [Window(3, 2, 1, 0, 1)]),
    "winograd, grouped": (48, 40, 2, [Window(3, 1, 1, 1, 1)] * 2),
    "winograd, 5 by 2": (36, 64, 1, [Window(5, 1, 1, 4, 0), Window(2, 1, 1, 0, 1)]),
    "winograd, dilated": (64, 64, 1, [Window(5, 1, 3, 6, 6)]),
    "winograd, long": (64, 64, 1, [Window(11, 1, 2, 10, 10)]),
}


def convolution(name):
    channels, filters, groups, sliding = CONVOLUTIONS[name]
    w = weight(filters, channels // groups, *(window.size for window in sliding))
    bias, space = weight(filters, *[1] * len(sliding)), ("h", "w", "d")[: len(sliding)]
    return graphs.trace(
        lambda x: ops.relu(ops.conv(x, w, sliding, groups) + bias), ("n", channels, *space)
    )


@every_table
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, tiles):
    traced = convolution(name)
    _, channels, *space = traced.inputs[0].shape
    engine = graphs.build(traced, tiles)
    if name in ("winograd", "winograd, dilated", "winograd, strided", "winograd, odd channels"):
        assert "winogradconv" in graphs.kinds(engine)
    for batch, *sizes in [
        (0, 3, 3, 3),
        (1, 2, 2, 2),
        (2, 4, 5, 3),
        (1, 7, 12, 2),
        (3, 37, 13, 1),
        (1, 8, 33, 1),
    ]:
        graphs.agree(
            traced, engine, graphs.random(batch, channels, *sizes[: len(space)]), tolerance=2e-5
        )


def test_an_infinite_weight_meets_padding_that_finite_ones_skip():
    w, windows = graphs.random(8, 8, 3, 3), [Window(3, 1, 9, 9, 9)] * 2
    w[2, 0, 0, 1] = np.inf
    with np.errstate(invalid="ignore"):
        graphs.check(lambda x: ops.conv(x, ops.constant(w), windows), graphs.random(1, 8, 7, 12))


@functools.cache
def positive_convolution(stride):
    w, windows = ops.constant(abs(graphs.random(64, 64, 3, 3))), [Window(3, stride, 1, 1, 1)] * 2
    traced = graphs.trace(lambda x: ops.conv(x, w, windows), (1, 64, 48, 48))
    return traced, graphs.build(traced)


@pytest.mark.parametrize("outlier", [1e8, -3e37, np.inf, np.nan])
@pytest.mark.parametrize("background", [1.0, 0.0, 1e-12])
@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_keeps_an_outlier_from_its_neighbours(outlier, background, stride):
    traced, engine = positive_convolution(stride)
    assert "winogradconv" in graphs.kinds(engine)
    x = np.full((1, 64, 48, 48), background, np.float32)
    for channel, row, column in [(0, 0, 0), (31, 9, 10), (7, 16, 21), (9, 29, 7), (3, 23, 28)]:
        x[0, channel, row, column] = outlier * (background or 1)
    np.testing.assert_allclose(engine.run(x)["y0"], graph.evaluate(traced, [x])[0], rtol=1e-4)


@pytest.mark.parametrize("outlier", [1e8, np.inf, np.nan])
def test_a_large_window_over_cells_keeps_an_outlier_from_its_neighbours(outlier):
    w = ops.constant(abs(graphs.random(3, 16, 9, 9)))
    traced = graphs.trace(lambda x: ops.conv(x, w, [Window(9, 1, 1, 4, 4)] * 2), (1, 16, "h", "w"))
    engine = graphs.build(traced)
    assert "winogradconv" in graphs.kinds(engine)
    x = np.ones((1, 16, 61, 70), np.float32)
    x[0, 3, 22, 41] = x[0, 9, 47, 8] = outlier
    np.testing.assert_allclose(engine.run(x)["y0"], graph.evaluate(traced, [x])[0], rtol=1e-4)


@every_table
def test_transposes_around_every_tile(tiles):
    traced = graphs.trace(
        lambda x: ops.transpose(ops.pad(x, (0, 1, 0), (0, 0, 2)) * 2, (0, 2, 1)), (2, "m", "n")
    )
    engine = graphs.build(traced, tiles)
    for m in around(1, 8, 16, 64):
        for n in around(4, 16, 64):
            graphs.agree(traced, engine, graphs.random(2, m, n))


def attention(q, k, v, mask):
    return ops.softmax(q @ ops.move_axis(k, -1, -2) * 0.3 + mask) @ v


@every_table
def test_attention(tiles):
    traced = graphs.trace(
        attention, ("b", 2, "m", 9), ("b", 2, "n", 9), ("b", 2, "n", 21), ("b", 1, "m", "n")
    )
    engine = graphs.build(traced, tiles)
    assert "packedattention" in graphs.kinds(engine)
    for m in (0, 1, 2, 3, 5, 6, 7, 13, 23, 24, 25):
        for n in around(1, 4, 8, 16, 64):
            shapes = [(2, 2, m, 9), (2, 2, n, 9), (2, 2, n, 21), (2, 1, m, n)]
            graphs.agree(traced, engine, *(graphs.random(*s, seed=i) for i, s in enumerate(shapes)))


@pytest.mark.parametrize("keys", [1, 11])
@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_attention_with_a_fully_masked_row(zeroes_nan, keys):
    def body(q, k, v, mask):
        weights = ops.softmax(q @ k + mask)
        return (ops.where(ops.is_nan(weights), 0, weights) if zeroes_nan else weights) @ v

    mask = np.zeros((7, keys), np.float32)
    mask[2], mask[3, 1:], mask[4] = -np.inf, -np.inf, np.finfo("f").min
    graphs.check(body, graphs.random(7, 4), graphs.random(4, keys), graphs.random(keys, 5), mask)


@every_table
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_around_every_vector_width(tiles, axis):
    def body(x):
        return ops.softmax(x, axis), ops.standardize(x, axis, 1e-5), ops.reduce_min(x, axis), x * 2

    traced = graphs.trace(body, ("m", "n"))
    engine = graphs.build(traced, tiles)
    for n in around(1, 4, 8, 16, 32, 64, 80, 2048):
        graphs.agree(traced, engine, graphs.random(3, n))


@every_table
def test_borders_along_the_vector(tiles):
    def body(x):
        sliding = [Window(3, 1, 1, 1, 1), Window(3, 2, 2, 2, 3)]
        extended = (padding.extend(x, (0, 0, 0, 3), (0, 0, 1, 2), mode) for mode in padding.MODES)
        filters = ops.conv(x, weight(2, 1, 3, 3), [Window(3, 1, 1, 1, 1)] * 2, 2)
        return pooling.max_pool(x, sliding), pooling.average_pool(x, sliding), filters, *extended

    for width in (40, "w"):
        traced = graphs.trace(body, (1, 2, "h", width))
        engine = graphs.build(traced, tiles)
        for n in around(8, 16, 33, 64) if width == "w" else [width]:
            graphs.agree(traced, engine, graphs.random(1, 2, 4, n))


def test_a_long_sum_stays_accurate():
    graphs.check(ops.reduce_sum, np.full(3_000_000, 0.1, np.float32), tolerance=2e-6)


@every_table
@pytest.mark.parametrize("name", ["strided", "winograd", "winograd, grouped", "matmul"])
def test_tasks_cut_for_more_threads_give_the_same_bits(name, tiles):
    if name == "matmul":
        traced = graphs.trace(lambda a: a @ weight(700, 130), ("n", "m", 700))
        shapes = [(1, rows, 700) for rows in (7, 13, 50, 151)]
    else:
        traced = convolution(name)
        shapes = [(1, traced.inputs[0].shape[1], side, 13) for side in (2, 9, 14, 41)]
    engine = graphs.build(traced, tiles)
    engines = [fs.Engine(engine.image, threads=threads) for threads in (1, 3, 16)]
    for x in (graphs.random(*shape) for shape in shapes):
        alone, *others = (graphs.agree(traced, each, x, tolerance=2e-5) for each in engines)
        for other in others:
            np.testing.assert_array_equal(other, alone)
