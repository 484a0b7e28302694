"""A transformer layer and a residual block, as exporters spell them."""

import numpy as np

import firesteel as fs
from firesteel import compiler, quantize
from firesteel.graph.primitives import View
from firesteel.graph.products import Conv, MatMul
from tests import onnx_models
from tests.graphs import random


def _weights(**shapes):
    return {
        name: random(*shape, seed=n)
        / np.float32(np.sqrt(shape[0] if len(shape) == 2 else np.prod(shape[1:])))
        for n, (name, shape) in enumerate(shapes.items())
    }


def transformer(width=64, heads=2):
    square = dict.fromkeys(["wq", "wk", "wv", "wo"], (width, width))
    vectors = dict.fromkeys(["bq", "bk", "bv", "gain"], (width,))
    projections = "".join(
        f"""{n}0 = MatMul(normal, w{n})  {n}1 = Add({n}0, b{n})  {n}2 = Reshape({n}1, split)
        {n}3 = Transpose<perm = {order}>({n}2) """
        for n, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()
    )
    return onnx_models.parse(
        f"""layer (float[batch, length, {width}] x, float[batch, 1, 1, length] keep) => (y) {{
            normal = LayerNormalization(x, gain)  {projections}
            q = Mul(q3, scale)  k = Mul(k3, scale)  products = MatMul(q, k)
            hidden = Sub(one, keep)  mask = Mul(hidden, lowest)  scores = Add(products, mask)
            shares = Softmax(scores)  mixed = MatMul(shares, v3)
            tokens = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(tokens, join)
            attended = MatMul(joined, wo)  residual = Add(attended, normal)
            again = LayerNormalization(residual, gain)
            wide = MatMul(again, up)  active = Gelu(wide)  narrow = MatMul(active, down)
            y = Add(narrow, residual)
        }}""",
        **_weights(**square, **vectors, up=(width, 4 * width), down=(4 * width, width)),
        split=np.array([0, 0, heads, width // heads]),
        join=np.array([0, 0, width]),
        scale=np.float32((width // heads) ** -0.25),
        one=np.float32(1),
        lowest=np.finfo(np.float32).min,
    )


def transformer_inputs(batch, length, width=64):
    """The last sample hides all its tokens, which a mask in 16 bits would turn into NaN."""
    keep = (random(batch, 1, 1, length) > -0.5).astype(np.float32)
    keep[-1] = 0
    return {"x": random(batch, length, width), "keep": keep}


def residual_network(channels=16, side=20):
    return onnx_models.parse(
        f"""block (float[batch, 3, {side}, {side}] x) => (y) {{
            a = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, stem, bias)  b = Relu(a)
            c = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(b)
            d = Conv<pads = [1, 1, 1, 1]>(c, spatial, bias)  e = Relu(d)
            f = Conv(e, pointwise, bias)  g = Add(f, c)  h = Relu(g)
            i = GlobalAveragePool(h)  j = Flatten(i)  y = MatMul(j, classes)
        }}""",
        **_weights(
            stem=(channels, 3, 7, 7),
            spatial=(channels, channels, 3, 3),
            pointwise=(channels, channels, 1, 1),
            bias=(channels,),
            classes=(channels, 40),
        ),
    )


def error(engine, model, inputs):
    """The relative error of the one output, which keeps its type."""
    (actual,), (expected,) = engine.run(inputs).values(), onnx_models.evaluate(model, inputs)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


CASES = {
    "transformer": (transformer, lambda batch: transformer_inputs(batch, 19)),
    "residual": (residual_network, lambda batch: {"x": random(batch, 3, 20, 20)}),
}
# The least shows that the precision did drop.
ERRORS = {"model": (0, 2e-6), "fp16": (2e-5, 2e-3), "bf16": (2e-4, 2e-2)}
INTEGER_ERRORS = {"int16": (1e-5, 5e-4), "int8": (1e-3, 4e-2)}


def chain(width=32):
    """Three products. The second one's inputs have outliers, which its weights all but ignore."""
    weights = _weights(a=(width, width), b=(width, width), c=(width, width))
    weights["a"][:, :2] *= 300
    weights["b"][:2] /= 300
    return onnx_models.parse(
        f"""chain (float[rows, {width}] x) => (y) {{
            [first] p = MatMul(x, a)  [second] q = MatMul(p, b)  [rectify] r = Relu(q)
            [third] y = Gemm(r, c)
        }}""",
        **weights,
    )


def rows(count=4, seed=0, width=32):
    return [{"x": random(64, width, seed=100 + seed + n)} for n in range(count)]


def quantized(model, precision, target=None, **keywords):
    """The graph that a back end is given."""
    request = compiler.Request(precision=precision, **keywords)
    backends = compiler.backends_for("host", request.options)
    graph, scheme = compiler.prepared(fs.read(model), backends, request)
    return scheme.apply(graph, target or quantize.Target())


def operands(graph):
    """For each product by name, the narrowest type that its activation went through."""

    def narrowest(x):
        is_kept = isinstance(x.primitive, View) or getattr(x.primitive, "function", "") in _WIDENING
        return narrowest(x.operands[0]) if x.dtype == np.int32 and is_kept else x.dtype.name

    found = [node for node in graph.walk() if isinstance(node.primitive, MatMul | Conv)]
    return {node.source.name: narrowest(node.inputs[0]) for node in found}


_WIDENING = ("cast", "sub")
