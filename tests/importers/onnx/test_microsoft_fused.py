import numpy as np
import pytest

from firesteel import errors
from tests.onnx_models import compare, one_node, random, run


def node(operator, inputs, **options):
    return one_node(operator, inputs, domain="com.microsoft", **options)


@pytest.mark.parametrize(
    ("operator", "bias"),
    [("Gelu", None), ("BiasGelu", random(9)), ("FastGelu", random(9)), ("QuickGelu", None)],
)
def test_gelus(operator, bias):
    inputs = {"x": 3 * random(2, 4, 9)} | ({} if bias is None else {"bias": bias})
    compare(*node(operator, inputs, free=["x"]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("operator", "vectors"),
    [
        ("SkipLayerNormalization", ["gamma", "beta", "bias"]),
        ("SkipSimplifiedLayerNormalization", ["gamma", "bias"]),
    ],
)
def test_skip_norms(operator, vectors, dtype):
    inputs = {"x": random(2, 3, 16, dtype=dtype), "skip": random(1, 3, 16, dtype=dtype)}
    inputs |= {name: random(16, dtype=dtype, seed=n) for n, name in enumerate(vectors)}
    model, feeds = node(operator, inputs, constant=vectors, free=["x"], outputs=4, epsilon=1e-3)
    # ONNX Runtime does not compute the mean and the deviation.
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    compare(model, feeds, atol=1e-5 if dtype == np.float32 else 4e-3)


def test_simplified_layer_normalization():
    inputs = {"x": random(2, 3, 8), "scale": random(3, 8)}
    compare(*one_node("SimplifiedLayerNormalization", inputs, axis=1, outputs=2, free=["x"]))


def embedding(ids, positions=None):
    ids = np.array(ids, np.int32)
    inputs = {"ids": ids, "segment_ids": ids % 2, "words": random(10, 8), "places": random(4, 8)}
    inputs |= {"segments": random(2, 8), "gamma": random(8), "beta": random(8, seed=1)}
    inputs |= {"mask": np.int32(ids > 0), "positions": positions}
    return node("EmbedLayerNormalization", inputs, free=["ids", "segment_ids", "mask"], outputs=3)


@pytest.mark.parametrize("positions", [None, np.array([[3, 1, 1]], np.int32)])
def test_embed_layer_normalization(positions):
    compare(*embedding([[4, 9, 1], [2, 0, 0]], positions))


@pytest.mark.parametrize("ids", [[[10]], [[-1]], [[1, 1, 1, 1, 1]]])
def test_ids_and_positions_past_their_tables_are_refused(ids):
    with pytest.raises(errors.DataError):
        run(*embedding(ids))


def test_quantized_embed_layer_normalization():
    ids = np.array([[4, 9, 1], [2, 0, 0]], np.int32)
    shapes = {"words": (10, 8), "places": (4, 8), "segments": (2, 8), "gamma": (8,), "beta": (8,)}
    inputs = {"ids": ids, "segment_ids": ids % 2}
    inputs |= {name: np.uint8(128 + 30 * random(*shape)) for name, shape in shapes.items()}
    inputs["mask"] = np.int32(ids > 0)
    inputs |= {f"{name}_scale": np.float32(0.01 * n) for n, name in enumerate(shapes, 1)}
    inputs |= {f"{name}_zero": np.uint8(120 + n) for n, name in enumerate(shapes)}
    compare(*node("QEmbedLayerNormalization", inputs, outputs=2))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", []), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv_adds_its_residual_before_the_activation(activation, parameters):
    inputs = {"x": random(2, 3, 5, 5), "w": random(4, 3, 3, 3), "bias": random(4)}
    inputs["residual"] = random(2, 4, 5, 5)
    options = {"activation": activation} | ({"activation_params": parameters} if parameters else {})
    compare(*node("FusedConv", inputs, constant=["w", "bias"], pads=[1] * 4, **options))


def test_fused_gemm():
    inputs = {"a": random(3, 5), "b": random(4, 5), "c": random(4)}
    options = {"activation": "LeakyRelu", "activation_alpha": 0.3, "alpha": 0.5, "transB": 1}
    compare(*node("FusedGemm", inputs, **options))


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        ((2, 5, 3), (4, 5), {"transA": 1, "transB": 1, "alpha": 0.25}),
        ((3, 2, 6, 5), (4, 2, 6, 5), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((5,), (5, 4), {"transA": 1}),
    ],
)
def test_fused_matmul(a, b, options):
    compare(*node("FusedMatMul", {"a": random(*a), "b": random(*b)}, **options))
