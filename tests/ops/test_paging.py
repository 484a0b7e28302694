"""The paged cache, against attention over each sequence's own keys and values."""

import numpy as np
import pytest

import firesteel as fs
from firesteel.ops import composite, paging
from tests import graphs


def reference(q, k, v, causal=True, bias=0.0):
    """For one sequence: `[heads, tokens, size]`."""
    k, v = (x.astype(np.float64).repeat(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]) + bias
    queries, keys = scores.shape[1:]
    if causal:
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).astype(np.float32)


def step(q, k, v, keys, values, table, lengths, mask=None, **options):
    keys, values = paging.write_cache(k, v, keys, values, table, lengths)
    return paging.paged_attention(q, keys, values, table, lengths, mask, **options), keys, values


class Cache:
    """Two sequences whose pages are shuffled. What was never written is NaN."""

    def __init__(self, heads=6, shared=2, size=16, page=16, dtype="float32"):
        self.heads, self.shared, self.size, pages = heads, shared, size, 2 * -(-80 // page)
        self.keys = graphs.guarded(np.full((pages, shared, size, page), np.nan, dtype))
        self.values = graphs.guarded(np.full((pages, shared, page, size), np.nan, dtype))
        self.table = np.random.default_rng(0).permutation(pages).reshape(2, -1).astype(np.int32)
        self.held = [np.empty((2, shared, 0, size), dtype)] * 2

    def trace(self, *extra, **options):
        new = [("batch", n, "tokens", self.size) for n in (self.heads, self.shared, self.shared)]
        caches = [(x.dtype, ("pages", *x.shape[1:])) for x in (self.keys, self.values)]
        places = [("int32", ("batch", "most")), ("int32", ("batch",))]
        return graphs.trace(lambda *x: step(*x, **options), *new, *caches, *places, *extra)

    def advance(self, engine, which, tokens, *mask, causal=True):
        sizes, seed = (self.heads, self.shared, self.shared), self.held[which[0]].shape[2]
        q, k, v = (
            graphs.random(len(which), n, tokens, self.size, seed=seed + i)
            for i, n in enumerate(sizes)
        )
        for row, n in enumerate(which):
            new = np.stack([k[row], v[row]]).astype(self.keys.dtype)
            self.held[n] = np.concatenate([self.held[n], new], 2)
        lengths = np.int32([self.held[n].shape[2] for n in which])
        inputs = [q, k, v, self.keys, self.values, self.table[which], lengths, *mask]
        y = engine.run(inputs, out={"y1": self.keys, "y2": self.values})["y0"]
        for row, n in enumerate(which):
            bias = np.where(mask[0][: lengths[row]], 0, -np.inf) if mask else 0
            graphs.assert_same(y[row], reference(q[row], *self.held[n], causal, bias))

    def converse(self, engine):
        for which, tokens in (([0], 35), ([1], 3), ([0, 1], 1), ([1, 0], 12), ([0], 1), ([0], 31)):
            self.advance(engine, which, tokens)


@pytest.mark.parametrize(
    ("tiles", "sizes"),
    [
        (None, {}),
        (None, {"heads": 7, "shared": 1, "size": 12, "page": 5, "dtype": "bfloat16"}),
        ("x86-64-v4", {"heads": 2, "size": 64, "page": 32, "dtype": "float16"}),
        ("aarch64", {"heads": 8, "page": 1}),
    ],
)
def test_prompts_and_single_tokens(tiles, sizes):
    cache = Cache(**sizes)
    engine = graphs.build(cache.trace(), tiles)
    assert graphs.kinds(engine).count("cachedattention") == 1
    assert engine.program.updates == ((1, 3), (2, 4))
    cache.converse(engine)


def test_the_expansion_means_the_same():
    cache = Cache(dtype="float16")
    engine = graphs.build(composite.expanded(cache.trace()))
    assert "cachedattention" not in graphs.kinds(engine)
    cache.converse(engine)


def test_a_mask_and_no_causality():
    cache = Cache()
    engine = graphs.build(cache.trace(("bool", ("room",)), causal=False))
    cache.advance(engine, [0, 1], 19, np.arange(80) % 3 != 1, causal=False)
    new = [graphs.random(1, n, 1, 16) for n in (6, 2, 2)]
    inputs = [*new, cache.keys, cache.values, cache.table[:1], np.int32([20]), np.zeros(80, bool)]
    assert not engine.run(inputs)["y0"].any()


def test_a_bad_table_or_length_is_refused_before_anything_is_written():
    cache = Cache()
    engine, new = graphs.build(cache.trace()), [graphs.random(1, n, 2, 16) for n in (6, 2, 2)]

    def run(table, length):
        inputs = [*new, cache.keys, cache.values, np.int32([table]), np.int32([length])]
        return engine.run(inputs, out={"y1": cache.keys, "y2": cache.values})

    for table, length, message in (
        ([0, 10], 17, "has page 10, but the cache has 10 pages"),
        ([-1, 0], 17, "has page -1"),
        ([0, 1], 33, "length is 33, but must be from the 2 new tokens to the 32"),
        ([0, 1], 1, "length is 1"),
    ):
        with pytest.raises(fs.errors.DataError, match=message):
            run(table, length)
        assert np.isnan(cache.keys).all() and np.isnan(cache.values).all()
    assert np.isfinite(run([3, -1], 2)["y0"]).all()  # A page that is not used may be anything.


def test_mismatched_shapes_are_named():
    def build(values):
        caches = (4, 2, 8, 16), values, ("int64", (1, 2)), ("int64", (1,))
        graphs.trace(step, (1, 4, 1, 8), (1, 2, 1, 8), (1, 2, 1, 8), *caches)

    with pytest.raises(fs.errors.ShapeError, match=r"cache of values has shape \[4, 2, 8, 16\]"):
        build((4, 2, 8, 16))
