import tracemalloc

import numpy as np
import pytest

from firesteel import dtypes
from firesteel.graph import blocks, constant
from firesteel.graph.primitives import Map, Reduce
from firesteel.graph.products import MatMul
from tests.onnx_models import random

X = random(9, 5, 11)


@pytest.mark.parametrize(
    ("primitive", "arrays"),
    [
        (Map("mul", dtypes.FLOAT32), [np.broadcast_to(X[:1, :, :1], X.shape), X]),
        (Map("cast", dtypes.INT8), [100 * X.transpose(2, 0, 1)]),
        (Reduce("max", (0,)), [X]),
        (Reduce("min", (0, 2)), [X]),
        (Reduce("add", (0, 1, 2)), [X]),
        (MatMul(), [np.broadcast_to(random(3, 5), (9, 3, 5)), X]),
        (MatMul(), [X, random(11, 2)]),
    ],
)
def test_blocks_give_the_result_of_the_whole(monkeypatch, primitive, arrays):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 120)
    (expected,) = primitive.evaluate({}, *arrays)
    (result,) = blocks.evaluate(primitive, arrays, [constant(expected)])
    np.testing.assert_array_equal(result, expected, strict=True)


def test_rounding_a_weight_takes_less_memory_than_the_weight():
    weight, result = np.ones((2048, 2048), np.float32), constant(np.ones((2048, 2048), np.int8))
    tracemalloc.start()
    try:
        blocks.evaluate(Map("cast", dtypes.INT8), [weight], [result])
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes
    finally:
        tracemalloc.stop()
