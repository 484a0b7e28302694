import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.graph import recipes
from tests import graphs


def test_constants_fold_and_equal_nodes_merge():
    traced = graphs.trace(
        lambda x: ops.exp(x) + ops.exp(x) * ops.sqrt(ops.constant([4.0], "float32")), (1,)
    )
    assert graphs.primitives(traced) == ["exp", "mul", "add"]


def test_dead_nodes_go_and_guards_stay():
    def body(x):
        ops.exp(x)
        ops.conform(x, (3,))
        return -x

    assert graphs.primitives(graphs.trace(body, ("n",))) == ["Guard", "neg"]


def test_arithmetic_on_shapes_leaves_no_node():
    def body(x):
        sizes = ops.from_sizes(x.shape)
        target = ops.concat([sizes[:1] * sizes[1:2], ops.constant([2, 3])], 0)
        return ops.reshape(x, ops.to_sizes(target))

    traced = graphs.trace(body, ("n", "m", 6))
    assert graphs.primitives(traced) == []
    assert str(traced.outputs[0]) in ("float32[n*m, 2, 3]", "float32[m*n, 2, 3]")


def test_views_compose_and_cancel():
    traced = graphs.trace(
        lambda x: ops.transpose(ops.transpose(ops.reshape(ops.reshape(x, (-1, 2)), x.shape))),
        ("n", 4),
    )
    assert traced.outputs == traced.inputs


def test_a_huge_constant_is_left_to_run_time():
    column, row = ops.constant(np.ones((4096, 1), "f")), ops.constant(np.ones(4096, "f"))
    assert graphs.primitives(graphs.trace(lambda: column + row)) == ["add"]


def test_the_checker_finds_a_use_before_its_definition():
    traced = graphs.trace(lambda x: -ops.exp(x), (3,))
    traced.nodes.reverse()
    with pytest.raises(fs.CompilerError, match="before it is defined"):
        graph.check(traced)


def test_the_checker_finds_a_wrong_type():
    traced = graphs.trace(ops.exp, (3,))
    traced.outputs[0].shape = (4,)
    with pytest.raises(fs.CompilerError, match="its rule gives"):
        graph.check(traced)


def test_the_text_form():
    def body(x):
        with graph.layer(graph.Source("pool", "ReduceSum")):
            return ops.reduce_sum(ops.transpose(x), 1)

    assert graph.text(graphs.trace(body, ("n", 3))).splitlines() == [
        "graph(%'x0': float32[n, 3]):",
        "  %1: float32[3, n] = view(%'x0', index=(i1, i0))  # node 'pool' (ReduceSum)",
        "  %2: float32[3] = reduce(%1, function=add, axes=(1,))  # node 'pool' (ReduceSum)",
        "  return %2",
    ]


def test_a_folded_weight_keeps_its_recipe():
    w, scale = graphs.random(3, 2), graphs.random(3)

    def body(x):
        return x @ (ops.transpose(ops.constant(w, name="w")) * ops.constant(scale, name="scale"))

    traced = graphs.trace(body, (5, 2))
    recipe, weights = recipes.unfold([traced.nodes[-1].inputs[1].recipe])
    new = {"w": w + 1, "scale": scale * 2}
    (stored,) = graph.evaluate(recipe, [new[weight.name] for weight in weights])
    graphs.assert_same(stored, new["w"].T * new["scale"])
    assert recipes.settle(traced, refittable=False).nodes[-1].inputs[1].recipe is None


def test_a_weight_that_is_folded_many_times_can_be_refitted():
    def body(x):
        w = ops.constant(np.ones(3, "f"), name="w")
        for _ in range(700):
            w = w + 1
        return x * w

    engine = graphs.build(graphs.trace(body, (3,)), refittable=True)
    engine.refit({"w": np.full(3, 5, "f")})
    np.testing.assert_array_equal(engine.run([np.ones(3, "f")])["y0"], [705] * 3)


@pytest.mark.parametrize("arguments", [("a", 3), (1.5, 3), (1, None), (3, 1), (1, 3, 5)])
def test_a_bad_range(arguments):
    with pytest.raises(fs.OptionError, match="needs"):
        fs.Range(*arguments)
