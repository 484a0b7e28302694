import numpy as np
import pytest

from firesteel import errors
from tests.onnx_models import assert_close, compare, one_node, onnxruntime_outputs, random, run


def node(operator, inputs, **options):
    return one_node(operator, inputs, domain="com.microsoft", **options)


def ints(values):
    return np.array(values, np.int32)


MASKS = {
    "none": None,
    "ends": ints([3, 1]),
    "ends and starts": ints([3, 2, 1, 0]),
    "keys": ints([[1, 0, 1], [0, 0, 0]]),
    "queries and keys": ints(random(2, 3, 3) > -0.5),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_form_of_mask(mask):
    inputs = {"x": random(2, 3, 8), "w": random(8, 20) / 3, "bias": random(20), "mask": MASKS[mask]}
    inputs |= {"past": None, "extra": random(1, 2, 3, 3)}
    options = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4], "constant": ["w", "bias"]}
    # Adding -10,000 to a row that is all padding leaves its scores three decimal places.
    compare(*node("Attention", inputs, free=["x", "mask"], **options), atol=2e-3)


@pytest.mark.parametrize(("queries", "past"), [(1, 4), (3, 0), (3, 2)])
def test_attention_with_a_past(queries, past):
    inputs = {"x": random(2, queries, 8), "w": random(8, 24) / 3, "bias": random(24)}
    inputs |= {"mask": np.ones((2, queries + past), np.int32), "past": random(2, 2, 2, past, 4)}
    options = {"num_heads": 2, "unidirectional": 1, "scale": 0.3, "outputs": 2}
    compare(*node("Attention", inputs, free=["x", "past", "mask"], **options))


@pytest.mark.parametrize("penalty", [-2.0, float(np.finfo(np.float32).min)])
def test_a_causal_query_that_sees_only_padding(penalty):
    inputs = {"x": random(2, 3, 8), "w": random(8, 24) / 3, "bias": random(24)}
    inputs["mask"] = ints([[0, 0, 1], [1, 1, 1]])
    compare(*node("Attention", inputs, num_heads=2, unidirectional=1, mask_filter_value=penalty))


def test_quantized_attention():
    x, w = (np.uint8(128 + 30 * random(*shape)) for shape in ((2, 3, 8), (8, 24)))
    inputs = {"x": x, "w": w, "bias": random(24), "x_scale": np.float32(0.02)}
    inputs |= {"w_scale": abs(random(24)) / 50, "mask": MASKS["ends"]}
    inputs |= {"x_zero": np.uint8(125), "w_zero": np.full(24, 130, np.uint8)}
    compare(*node("QAttention", inputs, num_heads=2, free=["x"]))


@pytest.mark.parametrize(("queries", "fresh"), [(1, 1), (1, 3), (3, 3)])
def test_multi_head_attention_with_a_past(queries, fresh):
    inputs = {"q": random(2, queries, 8), "k": random(2, fresh, 8, seed=1)}
    inputs |= {"v": random(2, fresh, 8, seed=2), "bias": random(24)}
    inputs |= {"mask": ints([[1] * (fresh + 2), [0] + [1] * (fresh + 1)])}
    inputs |= {"extra": random(2, 1, queries, fresh + 2)}
    inputs |= {"past_key": random(2, 2, 2, 4), "past_value": random(2, 2, 2, 4, seed=1)}
    options = {"num_heads": 2, "unidirectional": 1, "outputs": 3, "free": ["q", "k", "v"]}
    compare(*node("MultiHeadAttention", inputs, **options))


def test_cross_attention_adds_no_bias_to_cached_keys():
    inputs = {"q": random(2, 3, 8), "k": random(2, 2, 5, 4), "v": random(2, 2, 5, 4, seed=1)}
    inputs["bias"] = np.concatenate([random(8), np.zeros(16, np.float32)])
    compare(*node("MultiHeadAttention", inputs, num_heads=2))


def test_packed_inputs_mean_what_separate_ones_do():
    packed = random(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, n].reshape(2, 3, 8) for n in range(3))
    expected = compare(*node("MultiHeadAttention", {"q": q, "k": k, "v": v}, num_heads=2))
    for inputs in ({"q": packed}, {"q": q, "k": packed[:, :, :, 1:]}):
        assert_close(run(*node("MultiHeadAttention", inputs, num_heads=2)), expected)


@pytest.mark.parametrize("positions", [[4], [[0, 1, 2], [8, 3, 3]]])
@pytest.mark.parametrize(("shape", "interleaved"), [((2, 3, 16), 0), ((2, 4, 3, 8), 1)])
def test_rotary_embedding(positions, shape, interleaved):
    inputs = {"x": random(*shape), "positions": np.array(positions)}
    inputs |= {"cos": random(9, 4), "sin": random(9, 4, seed=1)}
    compare(*node("RotaryEmbedding", inputs, interleaved=interleaved))


def grouped(queries, room, lengths, total, *, packed=False, extras=(), **options):
    batch = len(lengths)
    q, k, v = (random(batch, queries, width, seed=n) for n, width in enumerate((64, 32, 32)))
    inputs = {"q": q, "k": k, "v": v}
    if packed:
        inputs = {"q": np.concatenate([q, k, v], 2), "k": None, "v": None}
    inputs |= {"past_key": random(batch, 2, room, 16), "past_value": -random(batch, 2, room, 16)}
    inputs |= {"last": ints(lengths) - 1, "total": np.int32(total)}
    inputs |= dict.fromkeys(["cos", "sin", "positions", "bias", "sink"]) | dict(extras)
    if options.get("do_rotary"):
        inputs |= {"cos": np.cos(random(12, 8)), "sin": np.sin(random(12, 8))}
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    return node("GroupQueryAttention", inputs, free=["past_key", "past_value"], **options)


STEPS = {
    "prompt": (4, 0, [4, 4], 4),
    "prompt into a fixed cache": (4, 9, [4, 4], 4),
    "second prompt": (3, 4, [7], 7),
    "token": (1, 5, [6, 3], 6),
    "token into a fixed cache": (1, 9, [6, 3], 6),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.2, "smooth_softmax": 1},
        {"do_rotary": 1, "packed": True, "local_window_size": 2, "softcap": 1.5},
    ],
    ids=["smooth", "rotary in a window"],
)
def test_group_query_attention(step, options):
    compare(*grouped(*STEPS[step], **options))


@pytest.mark.parametrize("step", ["prompt", "token"])
def test_group_query_attention_with_positions_a_bias_and_sinks(step):
    queries, _, _, total = STEPS[step]
    extras = {"bias": random(2, 1, queries, total), "sink": random(4)}
    extras["positions"] = np.array([[2, 7, 1, 5], [4, 0, 3, 3]])[:, :queries]
    compare(*grouped(*STEPS[step], extras=extras, do_rotary=1, rotary_interleaved=1))


def test_padding_after_a_prompt_does_not_change_its_tokens():
    model, feeds = grouped(4, 0, [4, 2], 4, do_rotary=1)
    (y, k, _), (expected_y, expected_k, _) = run(model, feeds), onnxruntime_outputs(model, feeds)
    assert_close([y[1, :2], k[1, :, :2]], [expected_y[1, :2], expected_k[1, :, :2]])
    assert np.isfinite(y).all()


@pytest.mark.parametrize(
    ("lengths", "total", "message"),
    [([9, 3], 6, "seqlens_k holds 8"), ([8, 3], 8, "7 past tokens")],
)
def test_lengths_past_the_cache_are_refused(lengths, total, message):
    with pytest.raises(errors.DataError, match=message):
        run(*grouped(1, 5, lengths, total))


def test_a_quantized_cache_is_refused():
    with pytest.raises(errors.UnsupportedError, match="k_quant_type"):
        run(*grouped(*STEPS["token"], k_quant_type="PER_TENSOR"))
