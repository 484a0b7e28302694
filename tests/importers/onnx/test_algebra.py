import numpy as np
import pytest

from firesteel import errors
from firesteel.graph.primitives import Reduce
from firesteel.graph.products import MatMul
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, one_node, random, run


def einsum(equation, *shapes, free=False):
    inputs = {f"x{n}": random(*shape, seed=n) for n, shape in enumerate(shapes)}
    return one_node("Einsum", inputs, free=inputs if free else (), equation=equation)


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("abc,cbd,de->ea", [(2, 3, 4), (4, 3, 5), (5, 6)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("aB", [(2, 3)]),
        ("ij,ij->", [(1, 3), (2, 3)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes, free):
    model, inputs = einsum(equation, *shapes, free=free)
    assert_close(run(model, inputs), [np.einsum(equation, *inputs.values())])


def test_a_contraction_is_one_matrix_product():
    nodes = read(einsum("bqhd,bkhd->bhqk", (2, 3, 4, 5), (2, 6, 4, 5))[0]).graph.nodes
    kinds = [type(node.primitive) for node in nodes]
    assert kinds.count(MatMul) == 1 and Reduce not in kinds


@pytest.mark.parametrize("equation", ["i", "ij,jk", "ij->ii", "ij->k", "i.j", "i1"])
def test_a_bad_equation_is_an_error(equation):
    with pytest.raises(errors.ModelError, match="the equation"):
        read(einsum(equation, (2, 2))[0])


def test_sizes_with_one_label_must_agree():
    with pytest.raises(errors.ShapeError):
        run(*einsum("i,i", (2,), (3,), free=True))


@pytest.mark.parametrize(
    "x",
    [
        random(2, 3, 7, 7),
        random(1, 1),
        random(2, 0, 0),
        np.float32([[0, 1], [1, 0]]),
        np.ones((3, 3)),
    ],
)
def test_determinant(x):
    assert_close(run(*one_node("Det", {"x": x}, free=["x"])), [np.linalg.det(x)])
