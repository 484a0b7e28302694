"""Products whose right operand repeats along a leading axis."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.backends.cpu import lowering, targets
from firesteel.backends.cpu.product import PackedMatMul
from tests import graphs, onnx_models


def panels(traced):
    lowered = graph.rewrite(traced, lowering.rules(targets.find("host"), lowering.Choices()))
    (product,) = (node for node in lowered.nodes if isinstance(node.primitive, PackedMatMul))
    return product.inputs[1]


@pytest.mark.parametrize("leading", [(3,), (1, 3, 1), (2, 1, 1)])
def test_weights_for_each_head_are_packed_by_the_build(leading):
    w, inner = graphs.random(*leading, 10, 20), (2, 3, 3)
    traced = graphs.trace(lambda x: x @ ops.constant(w), ("n", *inner, "rows", 10))
    engine = graphs.build(traced)
    assert panels(traced).data is not None
    for n, rows in [(0, 4), (2, 0), (1, 1), (3, 7)]:
        graphs.agree(traced, engine, graphs.random(n, *inner, rows, 10))


def test_a_batch_that_shares_an_axis_with_the_heads():
    def body(x, table):
        n = x.shape[0]
        repeated = ops.reshape(ops.broadcast_to(table, (n, 3, 10, 200)), (3 * n, 10, 200))
        return ops.reshape(x, (3 * n, 5, 10)) @ repeated

    traced = graphs.trace(body, ("n", 3, 5, 10), (3, 10, 200))
    engine = graphs.build(traced)
    assert panels(traced).shape[:-3] == (3,)
    for n in (0, 1, 4):
        graphs.agree(traced, engine, graphs.random(n, 3, 5, 10), graphs.random(3, 10, 200))


@pytest.mark.parametrize("constant", [(), ("b",)])
def test_integers_stay_exact(constant):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (2, 3, 5, 70)), rng.integers(-128, 128, (3, 70, 20))
    inputs = {"a": a.astype("uint8"), "b": b.astype("int8"), "zero": np.uint8(3)}
    onnx_models.run(*onnx_models.one_node("MatMulInteger", inputs, constant=(*constant, "zero")))


def test_a_refit_reaches_every_sample():
    x, w = graphs.random(2, 3, 5, 10), graphs.random(3, 10, 20)
    model, _ = onnx_models.one_node("MatMul", {"x": x, "w": w}, constant=["w"])
    engine = fs.build(model, refittable=True)
    engine.refit({"w": w[::-1].copy()})
    graphs.assert_same(engine.run(x)["output0"], x @ w[::-1])
