"""Rows of a fixed length, whose kernels have no masks at run time and keep values in scratch."""

import numpy as np
import pytest

from firesteel import ops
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
