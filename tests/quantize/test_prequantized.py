import numpy as np
import pytest

import firesteel as fs
from tests import onnx_models
from tests.graphs import random
from tests.quantize import networks

BYTES = np.random.default_rng(0).integers(0, 256, 1024).astype(np.uint8)


def model(operator, x, w, axis, zero, quantizes=False):
    scales = np.float32(0.01) if axis is None else np.linspace(0.01, 0.02, w.shape[axis], dtype="f")
    stored = f"QuantizeLinear<axis = {axis}>(w, scales, zeros)" if quantizes else "Identity(w)"
    return onnx_models.parse(
        f"""qdq (float{list(x)} x) => (y) {{
            q = QuantizeLinear(x, scale, zero)  real = DequantizeLinear(q, scale, zero)
            stored = {stored}
            weights = DequantizeLinear<axis = {axis or 0}>(stored, scales, zeros)
            [product] y = {operator}(real, weights)
        }}""",
        scale=np.float32(0.02),
        zero=zero,
        w=w,
        scales=scales,
        zeros=np.full(
            np.shape(scales), 3 if w.dtype == np.uint8 else 0, "i1" if quantizes else w.dtype
        ),
    )


def weights(dtype, *shape):
    return BYTES[: np.prod(shape)].view(dtype).reshape(shape)


CASES = {
    "conv": model(
        "Conv<pads = [1, 1, 1, 1], strides = [2, 2]>",
        (1, 8, 5, 5),
        weights("i1", 6, 8, 3, 3),
        0,
        np.uint8(120),
    ),
    "unsigned weights": model("MatMul", (5, 32), weights("u1", 32, 9), None, np.uint8(0)),
    "signed, transposed": model("Gemm<transB = 1>", (5, 32), weights("i1", 9, 32), 0, np.int8(-7)),
    "float weights": model("MatMul", (2, 5, 32), random(32, 9), 1, np.uint8(128), quantizes=True),
}


@pytest.mark.parametrize("name", CASES)
def test_dequantized_operands_multiply_as_integers(name):
    case = CASES[name]
    assert networks.operands(networks.quantized(case, "model"))["product"] in ("uint8", "int8")
    engine = fs.build(case)
    assert networks.error(engine, case, {"x": random(*engine.inputs[0].shape)}) < 1e-6


def test_a_scale_along_the_sum_stays_in_float32():
    case = model("MatMul", (5, 32), weights("i1", 32, 9), 0, np.uint8(0))
    assert networks.operands(networks.quantized(case, "model")) == {"product": "float32"}


@pytest.mark.heavy
def test_refit_takes_new_bytes():
    engine, x = fs.build(CASES["conv"], refittable=True), {"x": random(1, 8, 5, 5)}
    other = model(
        "Conv<pads = [1, 1, 1, 1], strides = [2, 2]>",
        (1, 8, 5, 5),
        ~weights("i1", 6, 8, 3, 3),
        0,
        np.uint8(120),
    )
    engine.refit({"w": ~weights("i1", 6, 8, 3, 3)})
    assert networks.error(engine, other, x) < 1e-6
