"""Attention that reads a decoder's cache where it lies."""

import pytest

from firesteel import ops
from tests import graphs


def step(group):
    def repeated(x):
        b, heads, n, d = x.shape
        return ops.reshape(
            ops.broadcast_to(x[:, :, None], (b, heads, group, n, d)), (b, heads * group, n, d)
        )

    def body(q, k, v, past_k, past_v, bias):
        k, v = ops.concat([past_k, k], 2), ops.concat([past_v, v], 2)
        scores = (q * 0.6) @ (ops.move_axis(repeated(k), -1, -2) * 0.6)
        bias = ops.conform(bias, scores.shape[1:])
        y = ops.move_axis(ops.softmax(scores + bias) @ repeated(v), 1, 2)
        return ops.reshape(y, (*y.shape[:2], y.shape[2] * y.shape[3])), k, v

    return body


def shapes(heads, group, depth, features, b, new, past, total):
    cached = [(b, heads, n, d) for n in (new, past) for d in (depth, features)]
    return [(b, heads * group, new, depth), *cached, (heads * group, new, total)]


@pytest.mark.parametrize(
    ("tiles", "sizes"),
    [
        (None, (2, 1, 64, 64)),
        (None, (1, 5, 3, 21)),
        *((tiles, (2, 3, 19, 64)) for tiles in graphs.TILE_TABLES),
    ],
)
def test_a_step_copies_its_cache_only_into_the_outputs(tiles, sizes):
    traced = graphs.trace(step(sizes[1]), *shapes(*sizes, "b", "new", "past", "total"))
    engine = graphs.build(traced, tiles)
    if sizes[3] == 64:  # Two parts of each cache, the scaled queries, and attention.
        assert len(graphs.kinds(engine)) == 6
    for new, past in [(0, 0), (1, 0), (0, 3), (1, 14), (1, 15), (1, 16), (2, 63), (9, 5), (25, 70)]:
        given = shapes(*sizes, 2, new, past, new + past)
        graphs.agree(traced, engine, *(graphs.random(*s, seed=n) for n, s in enumerate(given)))


def test_heads_that_share_only_their_keys_stay_apart():
    def body(q, k, v):
        keys = ops.broadcast_to(ops.move_axis(k, -1, -2), (4, 8, 11))
        return ops.softmax(q @ keys) @ ops.flip(v, 0)

    graphs.check(body, graphs.random(4, 3, 8), graphs.random(1, 11, 8), graphs.random(4, 11, 16))
