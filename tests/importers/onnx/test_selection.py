import numpy as np
import pytest

from firesteel import errors
from tests.onnx_models import assert_close, compare, one_node, random, run


@pytest.mark.parametrize("shape", [(7,), (2, 3, 4), (3, 0), (0, 3)])
def test_nonzero(shape):
    x = np.maximum(random(*shape), 0)
    assert_close(run(*one_node("NonZero", {"x": x}, free=["x"])), [np.array(np.nonzero(x))])


def test_nonzero_of_a_scalar_has_no_axes():
    assert run(*one_node("NonZero", {"x": np.float32(2)}))[0].shape == (0, 1)


@pytest.mark.parametrize("condition", [[], [False] * 3, [True, False], [True, True, True, False]])
def test_compress(condition):
    inputs = {"x": random(2, 3), "c": np.array(condition, bool)}
    compare(*one_node("Compress", inputs, free=inputs, axis=1))


def test_compress_cannot_choose_past_the_end():
    with pytest.raises(errors.DataError, match="out of range"):
        run(*one_node("Compress", {"x": random(1), "c": np.array([False, True])}))


@pytest.mark.parametrize("k", [0, 3, 9])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_takes_the_first_of_equals(k, largest):
    inputs = {"x": np.rint(random(9, 4)), "k": np.int64([k])}
    compare(*one_node("TopK", inputs, free=["x"], outputs=2, axis=0, largest=largest))


def test_top_k_by_attribute():
    compare(*one_node("TopK", {"x": random(2, 5)}, outputs=2, opset=9, k=2))
    with pytest.raises(errors.ShapeError, match="6 elements"):
        run(*one_node("TopK", {"x": random(2, 5)}, free=["x"], outputs=2, opset=9, k=6))


@pytest.mark.parametrize("in_order", [0, 1])
@pytest.mark.parametrize("axis", [{}, {"axis": 1}])
def test_unique(in_order, axis):
    x = (random(2, 30, 2) > 0).astype(np.int64) * [1, -3]
    compare(*one_node("Unique", {"x": x}, free=["x"], outputs=4, sorted=in_order, **axis))


@pytest.mark.parametrize("x", [np.float32([]), np.float32([np.nan, 1, np.nan]), random(5) > 0])
def test_unique_as_numpy_has_it(x):
    actual = run(*one_node("Unique", {"x": x}, free=["x"], outputs=4))
    assert_close(actual, np.unique(x, True, True, True))


@pytest.mark.parametrize(
    ("centred", "count", "threshold"), [(0, 60, 0.3), (1, 60, None), (1, 60, 9), (0, 0, 0.3)]
)
def test_non_max_suppression(centred, count, threshold):
    inputs = {
        "boxes": abs(random(2, count, 4)),
        "scores": random(2, 3, count),
        "most": np.int64([2**63 - 1 if centred else 5]),
        "overlap": np.float32([0.2]),
        "threshold": None if threshold is None else np.float32([threshold]),
    }
    options = {"free": ["boxes", "scores"], "constant": ["most"], "center_point_box": centred}
    compare(*one_node("NonMaxSuppression", inputs, **options))
