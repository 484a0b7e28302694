"""The shapes for which the loop kernel changes its form: short rows, long walks and short axes."""

from unittest import mock

import numpy as np
import pytest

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
