"""Sorts and scans, around each size at which their kernels change course."""

import numpy as np
import pytest

from firesteel import ops
from tests import graphs


@pytest.mark.parametrize("count", [0, 1, 5, 40])
@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_with_nan_greatest(count, descending):
    x = np.round(graphs.random(4, 40) * 2)
    x[1, [3, 20]] = x[2, :9] = np.nan
    graphs.check(lambda x: ops.argsort(x, 1, descending, count), x)


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "int8", "uint8", "uint32", "int64", "uint64"]
)
@pytest.mark.parametrize("descending", [False, True])
def test_a_few_or_all_of_a_long_row(dtype, descending):
    def body(x):
        return ops.argsort(x, 1, descending), ops.argsort(x, 1, descending, 3)

    traced = graphs.trace(body, (dtype, ("m", "n")))
    engine, size = graphs.build(traced), np.dtype(dtype).itemsize
    for n in (3, 10, 11, 95, 96, 1003):
        x = np.random.default_rng(n).integers(0, 256, (3, n * size), np.uint8).view(dtype).copy()
        x[1], x[2, ::2], x[2, ::3] = x[1, 0], x[2, 1], -0.0
        graphs.agree(traced, engine, x)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_scan_across_rows(tiles, dtype):
    traced = graphs.trace(lambda x: ops.scan("add", x, 1) + 1, (dtype, (2, "m", "n")))
    engine = graphs.build(traced, tiles)
    assert graphs.kinds(engine) == ["scanacross"]
    for m, n in [(0, 3), *((5, n + step) for n in (1, 8, 16, 1024) for step in (-1, 0, 1))]:
        graphs.agree(traced, engine, (graphs.random(2, m, n) * 9).astype(dtype))
