"""Sorts, suppression and scans, around each size at which their kernels change course."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import ops
from firesteel.backends.cpu import sorting
from firesteel.ops import composite, selection
from tests import graphs


@pytest.mark.parametrize("count", [0, 1, 5, 40])
@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_with_nan_greatest(count, descending):
    x = np.round(graphs.random(4, 40) * 2)
    x[1, [3, 20]] = x[2, :9] = np.nan
    graphs.check(lambda x: ops.argsort(x, 1, descending, count), x)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("descending", [False, True])
def test_a_few_or_all_of_a_long_row(dtype, descending):
    def body(x):
        return [ops.argsort(x, 1, descending, n) for n in (None, 3, x.shape[1] // 30)]

    traced = graphs.trace(body, (dtype, ("m", "n")))
    engine, size = graphs.build(traced), np.dtype(dtype).itemsize
    for n in (3, 23, 24, 47, 48, 191, 192, 1003):
        x = np.random.default_rng(n).integers(0, 256, (3, n * size), np.uint8).view(dtype).copy()
        x[1], x[2, ::2], x[2, ::3] = x[1, 0], x[2, 1], -0.0
        graphs.agree(traced, engine, x)


def test_a_row_too_long_to_sort_is_refused(monkeypatch):
    monkeypatch.setattr(sorting, "MAX_LENGTH", 62)
    engine = graphs.build(graphs.trace(lambda x: ops.argsort(x, 0), ("n",)))
    with pytest.raises(fs.LimitError, match="axis of size 70: the most is 62"):
        engine.run(graphs.random(70))


@pytest.mark.parametrize(("threshold", "expands"), [(None, False), (0.5, False), (0.5, True)])
def test_suppression_agrees_with_its_expansion(threshold, expands):
    def body(corners, scores):
        scalars = (None if x is None else ops.constant(x, "float32") for x in (0.1, threshold))
        return selection.non_max_suppression(corners, scores, ops.constant(20, "int64"), *scalars)

    traced = graphs.trace(body, (2, "n", 4), (2, 3, "n"))
    engine = graphs.build(composite.expanded(traced) if expands else traced)
    for n in (0, 1, 8, 131):
        corners, scores = graphs.random(2, n, 4), np.round(graphs.random(2, 3, n), 1)
        corners[:, 3::50], scores[0, 0, 5::9], scores[1, 2] = np.nan, np.nan, -np.inf
        graphs.agree(traced, engine, corners, scores)


@pytest.mark.parametrize("tiles", graphs.TILE_TABLES)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_scan_across_rows(tiles, dtype):
    traced = graphs.trace(lambda x: ops.scan("add", x, 1) + 1, (dtype, (2, "m", "n")))
    engine = graphs.build(traced, tiles)
    assert graphs.kinds(engine) == ["scanacross"]
    for m, n in [(0, 3), *((5, n + step) for n in (1, 8, 16, 1024) for step in (-1, 0, 1))]:
        graphs.agree(traced, engine, (graphs.random(2, m, n) * 9).astype(dtype))
