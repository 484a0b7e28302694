import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from firesteel import errors, passes
from firesteel.graph.products import Attention
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, compare, one_node, random, run


def with_cache(queries, past):
    return {
        "q": random(2, 4, queries, 8),
        "k": random(2, 2, queries, 8, seed=1),
        "v": random(2, 2, queries, 6),
        "mask": None,
        "past_key": random(2, 2, past, 8, seed=2),
        "past_value": random(2, 2, past, 6, seed=3),
    }


@pytest.mark.parametrize(("queries", "past"), [(1, 5), (3, 0), (3, 2)])
def test_causal_attention_with_shared_heads_and_every_size_free(queries, past):
    inputs = with_cache(queries, past)
    compare(*one_node("Attention", inputs, free=list(inputs), outputs=3, opset=23, is_causal=1))


@pytest.mark.parametrize("options", [{}, {"is_causal": 1, "softcap": 2.0}])
@pytest.mark.parametrize("mask", [None, random(3, 5), random(3, 5) > 0])
def test_it_becomes_one_attention_kernel(mask, options):
    model, _ = one_node("Attention", with_cache(3, 2) | {"mask": mask}, opset=23, **options)
    nodes = passes.optimize(read(model).graph).nodes
    assert sum(isinstance(node.primitive, Attention) for node in nodes) == 1


def test_no_queries():
    inputs = with_cache(0, 2)
    y, k, _ = run(*one_node("Attention", inputs, free=list(inputs), outputs=3, opset=23))
    assert (y.shape, k.shape) == ((2, 4, 0, 6), (2, 2, 2, 8))


def test_a_short_mask_of_free_size_hides_the_last_keys_and_a_hidden_row_is_zero():
    inputs = with_cache(3, 2) | {"mask": np.array([[1, 0, 1], [0, 0, 0], [1, 1, 1]], bool)}
    model, feeds = one_node("Attention", inputs, free=["mask"], opset=24, outputs=3)
    outputs = run(model, feeds)
    assert_close(outputs, ReferenceEvaluator(model).run(None, feeds))
    assert not outputs[0][:, :, 1].any()


def test_float16_products_are_scaled_before_they_can_overflow():
    x = np.full((1, 1, 2, 64), 40, np.float16)
    assert_close(run(*one_node("Attention", {"q": x, "k": x, "v": x}, opset=23)), [x])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": random(2, 3, 3, 8)}, errors.ShapeError, "3 query heads cannot share 2"),
        ({"q": random(2, 4, 3, 7)}, errors.ShapeError, "the key has shape"),
        ({"mask": random(3, 9)}, errors.ShapeError, "covers 9 keys of only 5"),
        ({"past_value": None}, errors.ModelError, "go together"),
    ],
)
def test_operands_that_do_not_fit_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        run(*one_node("Attention", with_cache(3, 2) | changes, opset=23))


def rotary(positions, **options):
    inputs = {"x": random(2, 3, 32), "cos": random(9, 2), "sin": random(9, 2, seed=1)}
    inputs["positions"] = np.array(positions)
    options |= {"num_heads": 4, "rotary_embedding_dim": 4, "constant": ["cos", "sin"]}
    return one_node("RotaryEmbedding", inputs, free=["x", "positions"], opset=23, **options)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_of_part_of_each_head(interleaved):
    compare(*rotary([[0, 1, 2], [8, 3, 3]], interleaved=interleaved))


def test_a_position_past_the_tables_is_refused():
    with pytest.raises(errors.DataError, match="index 9"):
        run(*rotary([[0, 1, 2], [9, 3, 3]]))
