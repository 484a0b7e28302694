import numpy as np
import pytest
from onnx import numpy_helper

from firesteel import errors
from tests.onnx_models import assert_close, compare, one_node, random, run


def forest(**changes):
    """Seven trees of one node, one for each mode, and one tree of two."""
    attributes = {
        "tree_roots": range(8),
        "nodes_featureids": [0, 1] * 4 + [0],
        "nodes_modes": np.uint8([*range(7), 0, 3]),
        "nodes_splits": np.float32([0, 1, -1] * 3),
        "nodes_truenodeids": [*range(7), 8, 7],
        "nodes_trueleafs": [1] * 7 + [0, 1],
        "nodes_falsenodeids": range(8, 17),
        "nodes_falseleafs": [1] * 9,
        "nodes_missing_value_tracks_true": [0, 1, 1, 0, 1, 1, 0, 1, 0],
        "membership_values": np.float32([1, -2, np.nan]),
        "leaf_targetids": [n % 3 for n in range(17)],
        "leaf_weights": random(17),
        "n_targets": 4,
    } | changes
    tensors = {
        k: numpy_helper.from_array(v) for k, v in attributes.items() if type(v) is np.ndarray
    }
    x = np.rint(random(40, 2))
    x[:3, 0] = x[2:5, 1] = np.nan
    options = {"domain": "ai.onnx.ml", "free": ["x"]}
    model, inputs = one_node("TreeEnsemble", {"x": x}, **options, **attributes | tensors)
    model.opset_import[-1].version = 5
    return model, inputs


@pytest.mark.parametrize("function", range(4))
def test_trees(function):
    compare(*forest(aggregate_function=function))


def test_transforms_are_numbered_as_in_the_specification():
    # ONNX Runtime takes 1 for the logistic function.
    grown = np.exp(run(*forest())[0])
    assert_close(run(*forest(post_transform=1)), [grown / grown.sum(1, keepdims=True)])
    assert_close(run(*forest(post_transform=2)), [grown / (1 + grown)])


def test_broken_trees_are_errors():
    with pytest.raises(errors.ModelError, match="cycle"):
        run(*forest(nodes_trueleafs=[1] * 7 + [0, 0]))
    with pytest.raises(errors.ModelError, match="a leaf has the invalid id 17"):
        run(*forest(nodes_falsenodeids=range(9, 18)))
    with pytest.raises(errors.ShapeError, match="3 features"):
        run(*forest(nodes_featureids=[2] * 9))


@pytest.mark.parametrize(("mode", "shape"), [("TF", (3, 40)), ("IDF", (40,)), ("TFIDF", (2, 2))])
def test_n_grams(mode, shape):
    pool = [2, 0, 1, 1, 0, 2, 0, 0, 2, 1, 0, 1, 1, 0, 1, 0, 0, 2]
    options = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "mode": mode}
    options |= {"pool_int64s": pool, "ngram_counts": [0, 2, 12], "weights": random(9).tolist()}
    x = abs(random(*shape) * 2).astype(np.int32)
    indexes = [3, 8, 1, 0, 7, 2, 6, 4, 5]
    compare(*one_node("TfIdfVectorizer", {"x": x}, free=["x"], ngram_indexes=indexes, **options))
