"""The shapes for which the loop kernel changes its form: short rows, long walks and short axes."""

from unittest import mock

import numpy as np
import pytest

import firesteel as fs
from firesteel import lang, ops, symbolic
from firesteel.backends.cpu import loop_kernel
from tests import graphs


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize("shape", [(19, 3), (5, 43), (65, 1061)], ids=str)
def test_rows_and_columns_with_extreme_values(shape, tiles):
    def body(x):
        reductions = (ops.softmax, ops.reduce_sum, ops.reduce_max)
        return [reduce(x, axis) for axis in (0, 1) for reduce in reductions]

    x = graphs.random(*shape) * 30
    x[0, -1], x[1, 1], x[-1, 1:] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        graphs.check(body, x, tiles=tiles)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize(("dtype", "count"), [("float32", 2), ("uint8", 3), ("float16", 4)])
def test_a_short_last_axis_is_woven_from_long_ones(dtype, count, tiles):
    def body(x):
        return ops.transpose(x), ops.broadcast_to(x[0][:, None], (x.shape[1], count)), abs(x)

    traced = graphs.trace(body, (dtype, (count, "n")))
    engine = graphs.build(traced, tiles)
    for n in (0, 1, 7, 16, 33, 211):
        graphs.agree(traced, engine, abs(graphs.random(count, n) * 50).astype(dtype))
    graphs.check(body, abs(graphs.random(count, 43) * 50).astype(dtype), tiles=tiles)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
def test_two_short_last_axes_are_woven_together(tiles):
    traced = graphs.trace(lambda x: ops.transpose(x + 1, (2, 3, 1, 0)), (3, 2, "m", "n"))
    engine = graphs.build(traced, tiles)
    for n in (0, 1, 15, 16, 17, 70):
        graphs.agree(traced, engine, graphs.random(3, 2, 5, n))


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
def test_a_nan_wins_from_every_place_of_a_row(tiles):
    x = np.where(np.eye(151, 150, dtype=bool), np.nan, graphs.random(151, 150))
    graphs.check(lambda x: [ops.reduce_max(x, 1), ops.reduce_min(x, 1)], x, tiles=tiles)


def test_rows_that_are_looked_up_are_fetched_ahead_but_not_past_the_last():
    traced = graphs.trace(lambda x, i: ops.softmax(ops.take(x, i)), (9, 100), ("int64", ("n",)))
    engine, table = graphs.build(traced), graphs.random(9, 100)
    for count in (0, 1, 50):
        graphs.agree(traced, engine, table, np.arange(count) % 9)
    with pytest.raises(fs.DataError, match="11"):
        engine.run([table, np.array([0, 11, 12])])


def test_a_large_operand_that_every_head_reads():
    x, shared = graphs.random(2, 3, 301, 260), graphs.random(2, 1, 301, 260)
    graphs.check(lambda x, shared: [x * shared, ops.softmax(x + shared)], x, shared)


def test_a_map_is_shared_out_though_it_reads_statistics_of_the_whole():
    def body(x):
        low = ops.reduce_min(x)
        return x - ops.minimum(low, 0), low

    traced = graphs.trace(body, (symbolic.symbol("batch", hint=1), 1024))
    tasks = []
    with mock.patch.object(loop_kernel, "parallel", lambda n: tasks.append(n) or lang.parallel(n)):
        engine = graphs.build(traced)
    assert max(symbolic.evaluate(n, {traced.inputs[0].shape[0]: 64}) for n in tasks) >= 32
    graphs.agree(traced, engine, graphs.random(5, 1024))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_few_channels_normalized_along_a_free_length(order):
    traced = graphs.trace(
        lambda x: ops.transpose(ops.standardize(x, 1, 1e-5), order), ("n", "time", 76)
    )
    engine = graphs.build(traced)
    for n, time in [(0, 3), (1, 0), (1, 1), (2, 300)]:
        graphs.agree(traced, engine, graphs.random(n, time, 76))


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize("dtype", ["float32", "uint8", "float64"])
def test_squares_are_turned_up_to_every_edge(dtype, tiles):
    traced = graphs.trace(lambda x: ops.transpose(x, (0, 2, 1)) + 1, (dtype, (2, "m", "n")))
    engine = graphs.build(traced, tiles)
    for m, n in (0, 5), (1, 1), (15, 17), (16, 16), (255, 9), (257, 65), (64, 300), (530, 63):
        graphs.agree(traced, engine, abs(graphs.random(2, m, n) * 50).astype(dtype))
