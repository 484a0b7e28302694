"""The operators of language models, called at once on arrays, against their definitions."""

import math

import numpy as np
import pytest

import firesteel as fs
from firesteel import ops
from tests import graphs
from tests.graphs import assert_same, random


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)).astype(x.dtype)) / 2


def real(weight):
    """The floats that quantized weights stand for."""
    codes = weight.codes[..., None] >> np.arange(0, 8, weight.bits) & (1 << weight.bits) - 1
    centred = codes.reshape(*weight.scales.shape, weight.block) - (1 << weight.bits - 1)
    rows = (centred * weight.scales.astype(np.float64)[..., None]).reshape(len(codes), -1)
    return rows[:, : weight.inputs].astype(np.float32)


def test_activations():
    x = random(3, 10) * 3
    gate, up = x[:, :5], x[:, 5:]
    assert_same(ops.silu(x), x * sigmoid(x))
    assert_same(ops.glu(x), gate * sigmoid(up))
    assert_same(ops.swiglu(x), gate * sigmoid(gate) * up)
    assert_same(ops.geglu(gate, up), gelu(gate) * up)
    half = x.T.astype(np.float16)
    assert_same(ops.swiglu(half, axis=0), (gate * sigmoid(gate) * up).T.astype(np.float16), 2e-3)
    with pytest.raises(fs.errors.ShapeError, match="cannot split a size of 9"):
        ops.swiglu(x[:, :9])


def test_norms():
    x, weight, bias = random(2, 3, 20) + 5, random(20), random(20, seed=1)
    centred = x - x.mean(-1, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * weight + bias
    assert_same(ops.layer_norm(x, weight, bias), expected)
    expected = x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 0.5) * weight
    assert_same(ops.rms_norm(x, weight, axis=1, epsilon=0.5), expected)
    # Its squares are beyond float16.
    assert_same(ops.rms_norm(np.full((1, 4), 300, np.float16)), np.ones((1, 4), np.float16))


def test_linear():
    x, weight, bias = random(2, 3, 20), random(7, 20), random(7)
    assert_same(ops.linear(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize(("bits", "block"), [(8, 32), (4, 32), (2, 16), (4, 10)])
def test_quantized_weights(bits, block):
    matrix = random(9, 70)
    matrix[3] = 0
    weight = ops.quantize_weights(matrix, bits, block)
    # Only a magnitude that ties with the block's largest, on the other side, is a whole step off.
    steps = np.abs(weight.scales.astype(np.float32)).repeat(block, 1)[:, :70]
    errors = np.abs(real(weight) - matrix)
    assert (errors <= 1.1 * steps).all() and (errors <= steps / 2).mean() > 0.9
    x, bias, ids = random(5, 70), random(9), np.int32([[8, 0], [3, -2]])
    assert_same(ops.linear(x, weight, bias, round_inputs=False), x @ real(weight).T + bias)
    assert_same(ops.embedding(ids, weight), real(weight)[ids])


def test_tied_embeddings_are_stored_once():
    weight = ops.quantize_weights(random(500, 64), 4)

    def both(ids):
        return ops.linear(ops.embedding(ids, weight), weight, round_inputs=False)

    engine, ids = graphs.build(graphs.trace(both, ("int64", ("n",)))), np.int64([499, 0, 17])
    assert_same(engine.run(ids)["y0"], real(weight)[ids] @ real(weight).T)
    stored = sum(part.nbytes for part in engine.image.parts(f"{engine.program.target}/weights"))
    assert stored < 1.2 * (weight.codes.nbytes + weight.scales.nbytes)


def test_mistakes_with_quantized_weights():
    weight = ops.quantize_weights(random(4, 32))
    for error, message, call in (
        (fs.errors.OptionError, "2, 4 or 8 bits", lambda: ops.quantize_weights(random(4, 32), 3)),
        (fs.errors.ShapeError, "matrix of floats", lambda: ops.quantize_weights(random(32))),
        (fs.errors.DataError, "not finite", lambda: ops.quantize_weights([[np.nan, 1]])),
        (fs.errors.DataError, "too large", lambda: ops.quantize_weights([[1e9, 1]])),
        (fs.errors.ShapeError, r"needs \[2, 32\]", lambda: ops.linear(random(2, 31), weight)),
        (fs.errors.DataError, "index 4", lambda: ops.embedding(np.int64([4]), weight)),
    ):
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    x, positions = random(2, 3, 5, 12), np.arange(10).reshape(2, 5) * 7
    turns = np.exp(1j * positions[:, None, :, None] * 500.0 ** (-np.arange(4) / 4))
    a, b = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    expected, turned = x.copy(), (x[..., a] + 1j * x[..., b]) * turns
    expected[..., a], expected[..., b] = turned.real, turned.imag
    cos, sin = ops.rotary_tables(positions, 8, theta=500)
    assert_same(ops.rotary_embedding(x, cos, sin, interleaved=interleaved), expected)


def test_attention():
    q, k, v = random(2, 4, 5, 8), random(2, 2, 9, 8), random(2, 2, 9, 6)

    def expected(bias, scale=8**-0.5):
        weights = np.exp(q @ k.repeat(2, 1).swapaxes(2, 3) * scale + bias)
        totals = np.maximum(weights.sum(-1, keepdims=True), 1e-30)
        return (weights / totals @ v.repeat(2, 1)).astype(np.float32)

    bias, mask = random(4, 5, 9), random(2, 1, 5, 9) > 0
    mask[0, 0, 2] = False
    assert_same(ops.attention(q, k, v, bias, scale=0.2), expected(bias, 0.2))
    seen = mask & np.tri(5, 9, 4, bool) & ~np.tri(5, 9, 1, bool)
    found = ops.attention(q, k, v, mask, causal=True, window=3)
    assert_same(found, expected(np.where(seen, 0, -np.inf)))


def test_a_paged_cache_is_updated_in_the_memory_of_the_caller():
    keys, values = np.zeros((3, 2, 8, 16), np.float32), np.zeros((3, 2, 16, 8), np.float32)
    q, k, v = random(1, 4, 20, 8), random(1, 2, 20, 8), random(1, 2, 20, 8, seed=1)
    places = np.int64([[2, 0]]), np.int64([20])
    ops.write_cache.execute(k, v, keys, values, *places, out=(keys, values)).result()
    np.testing.assert_array_equal(values[2], v[0, :, :16])
    assert_same(ops.paged_attention(q, keys, values, *places), ops.attention(q, k, v, causal=True))


def chances(logits, temperature=1.0, top_k=0, top_p=1.0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights *= np.cumsum(weights) - weights < top_p * weights.sum()
    return np.bincount(order, weights / weights.sum(), len(logits))


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 5}, {"top_p": 0.8, "temperature": 1.5}, {"top_k": 99, "top_p": 0.3}],
    ids=str,
)
def test_even_draws_give_each_token_its_chance(options):
    logits, count = random(40) * 2, 2000
    logits[[0, 39]] = -np.inf
    uniform = np.linspace(0, 1, count)
    drawn = np.bincount(ops.sample(np.tile(logits, (count, 1)), uniform, **options), minlength=40)
    expected = chances(logits, **options)
    np.testing.assert_allclose(drawn / count, expected, rtol=0, atol=2 / count)
    assert not drawn[expected == 0].any()


def test_greedy_and_unseeded_draws():
    logits = random(64, 30)
    np.testing.assert_array_equal(ops.sample(logits, temperature=0), logits.argmax(1))
    first, second = (ops.sample(logits, top_p=0.9) for _ in range(2))
    assert (first != second).any()
    assert all(chances(row, top_p=0.9)[token] for row, token in zip(logits, first, strict=True))
    logits[0, 7], logits[1], logits[2] = np.inf, -np.inf, np.nan
    drawn = ops.sample(logits, top_p=0.9)
    assert drawn[0] == 7 and set(drawn) <= set(range(30))
    for bad in ({"temperature": -1}, {"top_k": -2}, {"top_p": 0}):
        with pytest.raises(fs.errors.OptionError, match=next(iter(bad))):
            ops.sample(logits, **bad)
