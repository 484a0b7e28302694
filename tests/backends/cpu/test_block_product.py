"""Products with block-quantized weights, against the product with the weights as floats."""

from dataclasses import replace

import numpy as np
import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.backends.cpu import targets
from firesteel.ops import projections
from firesteel.ops.block_weights import QuantizedWeights
from tests import graphs
from tests.onnx_models import one_node

# One target for each dot instruction, and each width of vector.
TARGETS = ["x86-64-v4+vnni", "x86-64-v3", "x86-64-v2", "aarch64+dotprod", "aarch64"]


def weights(outputs, inputs, bits, block, has_zeros=False, scale_dtype="float16"):
    """Random weights with every code, and the floats that they stand for."""
    rng, blocks = np.random.default_rng(bits), -(-inputs // block)
    whole = rng.integers(0, 1 << bits, (outputs, blocks, block))
    whole[0], whole[1] = (1 << bits) - 1, 0
    scales = rng.uniform(-1, 1, (outputs, blocks)).astype(scale_dtype)
    zeros = rng.integers(0, 1 << bits, scales.shape).astype(np.uint8) if has_zeros else None
    centred = whole - (zeros[..., None] if has_zeros else 1 << bits - 1)
    real = (centred * scales.astype(np.float64)[..., None]).reshape(outputs, -1)[:, :inputs]
    fields = whole.reshape(outputs, -1, 8 // bits) << np.arange(0, 8, bits)
    return QuantizedWeights(
        fields.sum(-1).astype(np.uint8), scales, inputs, bits, block, zeros
    ), real


def engine_of(weight, tiles=None, then=lambda y: y, **keywords):
    def linear(x):
        return then(projections.linear(x, weight, **keywords))

    return graphs.build(graphs.trace(linear, ("rows", weight.inputs)), tiles)


def run(engine, x):
    (spec,) = engine.outputs
    y = graphs.guarded(np.full((len(x), spec.shape[1]), 77, np.float32))
    return engine.run(graphs.guarded(x), out={spec.name: y})[spec.name]


def whole_rows(rows, inputs):
    """Rows that rounding leaves as they are: each run's peak, alone and in pairs, is 127."""
    x = np.random.default_rng(rows).integers(-63, 64, (rows, inputs))
    x[:1] = 63
    x[:, 0::16], x[:, 1::16] = 127, 0
    return x.astype(np.float32) / 4


@pytest.mark.parametrize("tiles", TARGETS)
@pytest.mark.parametrize("bits", [4, 8])
def test_sums_are_exact_with_every_instruction(bits, tiles):
    weight, real = weights(70, 96, bits, 32)
    engine = engine_of(weight, tiles)
    assert graphs.kinds(engine) == ["packedblockmatmul"]
    for rows in (0, 1, 2, 3, 5, 6, 7, 9, 14, 131, 300):
        x = whole_rows(rows, 96)
        graphs.assert_same(run(engine, x), (x @ real.T).astype(np.float32), 1e-6)


@pytest.mark.parametrize("rounds", [True, False])
@pytest.mark.parametrize(
    ("bits", "block", "inputs", "scale_dtype"),
    [(2, 16, 48, "float32"), (4, 128, 200, "bfloat16"), (8, 48, 96, "float16")],
)
def test_blocks_and_zero_points(bits, block, inputs, scale_dtype, rounds):
    weight, real = weights(21, inputs, bits, block, True, scale_dtype)
    engine = engine_of(weight, then=ops.relu, round_inputs=rounds)
    for rows in (1, 13):
        x = whole_rows(rows, inputs) if rounds else graphs.random(rows, inputs)
        graphs.assert_same(run(engine, x), np.maximum(x @ real.T, 0).astype(np.float32), 1e-6)


@pytest.fixture(scope="module", params=[4, 8])
def product(request):
    weight, real = weights(40, 64, request.param, 32)
    return engine_of(weight), real


def test_rounding_stays_within_half_a_step_and_never_saturates(product):
    engine, real = product
    x = graphs.random(12, 64) * np.float32(10.0) ** np.arange(-12, 12, 2, np.float32)[:, None]
    x[0], x[1, :32], x[2] = 1, -1e6, 0
    # A pair of neighbours may set the step, so it is at most twice the peak over 127.
    half_steps = np.abs(x).reshape(12, 2, 32).max(-1).repeat(32, 1) / 127
    bound = half_steps @ np.abs(real).T * 1.0001  # Row 0 is all ties, and float32 rounds too.
    assert (np.abs(run(engine, x) - x @ real.T) <= bound).all()


def test_a_row_gives_the_same_bits_alone_and_among_others(product):
    engine, _ = product
    x = graphs.random(17, 64)
    np.testing.assert_array_equal(run(engine, x), np.concatenate([run(engine, r[None]) for r in x]))


def test_what_is_not_finite_spoils_its_own_row_only(product):
    engine, _ = product
    x = graphs.random(6, 64)
    x[1, 40], x[4, 3] = np.nan, np.inf
    assert np.isfinite(run(engine, x)).sum(1).tolist() == [40, 0, 40, 40, 0, 40]


def test_weights_may_be_inputs():
    weight, real = weights(24, 64, 4, 32)

    def linear(x, codes, scales):
        return projections.linear(x, replace(weight, codes=codes, scales=scales))

    x = whole_rows(4, 64).reshape(2, 2, 64)
    (y,) = (
        graphs.check(linear, x, weight.codes, weight.scales)
        .run([x, weight.codes, weight.scales])
        .values()
    )
    graphs.assert_same(y, (x @ real.T).astype(np.float32), 1e-6)


@pytest.mark.heavy
@pytest.mark.parametrize("target", targets.TARGETS)
def test_every_target_compiles(target):
    def linear(x):
        return [projections.linear(x, weights(64, 64, bits, 32)[0]) for bits in (4, 8)]

    network = graph.Network(graphs.trace(linear, ("rows", 64)), ["a", "b"])
    (program,) = fs.build(network, target=target).image.manifest.programs
    assert len(program.kernels) == 2


@pytest.mark.parametrize("level", [0, 4])
def test_matmul_n_bits_is_rounded_only_if_its_model_allows(level):
    weight, real = weights(20, 64, 4, 32, scale_dtype="float32")
    x = graphs.random(7, 64)
    inputs = {"a": x, "b": weight.codes.reshape(20, 2, 16), "scales": weight.scales}
    sizes = {"K": 64, "N": 20, "block_size": 32, "accuracy_level": level}
    model, _ = one_node(
        "MatMulNBits", inputs, domain="com.microsoft", constant=["b", "scales"], **sizes
    )
    engine = fs.build(model)
    assert graphs.kinds(engine) == ["packedblockmatmul"]
    (y,) = engine.run(x).values()
    error = np.abs(y - x @ real.T).max() / np.abs(y).max()
    assert 1e-4 < error < 2e-2 if level == 4 else error < 1e-6
