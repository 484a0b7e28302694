"""A broadcast that is decided at run time moves before a 1x1 convolution."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops, passes
from firesteel.graph.products import Conv
from firesteel.ops import Window
from firesteel.ops import resize as resizing
from tests import graphs

OFF = {"skip_passes": ["broadcast-first"]}


def mixed(x, size=1):
    w = ops.constant(graphs.random(32, x.shape[1], size, size))
    y = graph.emit(Conv((Window(size, before=size // 2, after=size // 2),) * 2), x, w)
    return y + ops.constant(graphs.random(32, 1, 1))


def down_and_up(x):
    """It has sides of 2 where `x` has 1, so that a sum of the two really broadcasts."""
    w = ops.constant(graphs.random(32, x.shape[1], 3, 3))
    small = graph.emit(Conv((Window(3, stride=2, before=1, after=1),) * 2), x, w)
    axes = {n: resizing.to_size(small.shape[n], 2 * small.shape[n]) for n in (2, 3)}
    return resizing.resize(small, axes, resizing.Method("nearest"))


def gated(x):
    y = mixed(x)
    return y + y * ops.sigmoid(ops.mean(y, (2, 3), True))


def moves(traced):
    with_it, without = (passes.optimize(traced, skip) for skip in ([], ["broadcast-first"]))
    graph.check(with_it)
    return graph.text(with_it) != graph.text(without)


@pytest.mark.parametrize("lateral", [mixed, gated, lambda x: ops.maximum(mixed(x + x), 0)])
def test_a_neck_takes_its_sum_as_an_epilogue(lateral):
    def neck(x):
        return ops.move_axis(lateral(x) + down_and_up(x), 1, -1)  # As the next layer would read it.

    traced = graphs.trace(neck, ("n", 5, "h", "w"))
    engine, plain = graphs.build(traced), graphs.build(traced, options=OFF)
    assert len(graphs.kinds(engine)) < len(graphs.kinds(plain))
    for n, h, w in [(2, 6, 10), (1, 1, 1), (2, 1, 8), (3, 4, 1), (0, 2, 2)]:
        x = graphs.random(n, 5, h, w)
        (y,) = graphs.agree(traced, engine, x)
        assert y.shape == (n, max(h, 2), max(w, 2), 32)


def test_nan_and_infinities_reach_the_same_places():
    traced = graphs.trace(lambda x: mixed(x) + down_and_up(x), (1, 5, "h", "w"))
    x = graphs.random(1, 5, 1, 12)
    x[0, 1, 0, 0], x[0, 2, 0, 6], x[0, 0, 0, 11] = np.inf, -np.inf, np.nan
    graphs.agree(traced, graphs.build(traced), x)


def test_sides_that_do_not_broadcast_are_still_refused():
    traced = graphs.trace(lambda x: mixed(x) + down_and_up(x), (1, 5, "h", "w"))
    with pytest.raises(fs.ShapeError, match="cannot broadcast"):
        graphs.build(traced).run([graphs.random(1, 5, 3, 4)])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: mixed(x, size=3) + down_and_up(x),
        lambda x: ((y := mixed(x)) + down_and_up(x), y),
        lambda x: (ops.maximum(y := mixed(x), 0) + down_and_up(x), y * y),
        lambda x: mixed(x[:, :, :1]) + down_and_up(x),
    ],
    ids=["a wider window", "also an output", "another reader", "one row"],
)
def test_what_would_change_or_repeat_work_stays(model):
    assert not moves(graphs.trace(model, (1, 5, "h", "w")))


def test_the_sizes_of_another_input_may_always_be_one():
    traced = graphs.trace(lambda x, y: mixed(x) + y, (1, 5, "h", "w"), (1, 32, "a", "b"))
    assert not moves(traced)
