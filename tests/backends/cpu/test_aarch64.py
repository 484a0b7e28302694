"""The kernels as real NEON code, exported to C and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs
from firesteel import dtypes, graph, ops
from firesteel.backends.cpu import dots
from tests import graphs
from tests.backends.cpu import test_arithmetic, test_dots, test_kernels
from tests.random_graphs import Generator

COMPILER = "aarch64-linux-gnu-gcc"
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not all(map(shutil.which, (COMPILER, "qemu-aarch64"))),
        reason="it needs QEMU and a cross compiler",
    ),
]


def assert_agrees(folder, traced, *runs, tolerance=2e-5, target="aarch64"):
    network = graph.Network(traced, [f"y{n}" for n in range(len(traced.outputs))])
    code, *_ = fs.export.to_c(fs.build(network, target=target), folder, shared=False)
    source = Path(__file__).with_name("run_once.c")
    link = [COMPILER, "-static", "-I.", source, code, "-pthread", "-lm", "-o", "run"]
    subprocess.run(link, cwd=folder, check=True)
    for inputs in runs:
        given = b"".join(
            np.array([*x.shape, x.nbytes], np.int64).tobytes() + x.tobytes() for x in inputs
        )
        done = subprocess.run(
            ["qemu-aarch64", folder / "run"], input=given, capture_output=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        rest = done.stdout
        for expected in graph.evaluate(traced, inputs):
            actual, rest = (
                np.frombuffer(rest[: expected.nbytes], expected.dtype),
                rest[expected.nbytes :],
            )
            graphs.assert_same(actual.reshape(expected.shape), expected, tolerance)
        assert not rest


@pytest.mark.parametrize("name", test_kernels.CONVOLUTIONS)
def test_convolution(tmp_path, name):
    traced = test_kernels.convolution(name)
    _, channels, *space = traced.inputs[0].shape
    sizes = [(2, 4, 5, 3), (1, 13, 17, 2)]
    assert_agrees(
        tmp_path, traced, *([graphs.random(n, channels, *rest[: len(space)])] for n, *rest in sizes)
    )


def test_matmul_and_attention(tmp_path):
    types = [("m", 9), ("n", 9), ("n", 21), ("m", "n")]
    traced = graphs.trace(lambda *x: (test_kernels.attention(*x), x[3] @ x[2]), *types)
    runs = [
        [graphs.random(*shape, seed=i) for i, shape in enumerate([(m, 9), (n, 9), (n, 21), (m, n)])]
        for m, n in [(1, 1), (5, 3), (6, 16), (7, 17), (25, 33), (3, 0)]
    ]
    assert_agrees(tmp_path, traced, *runs)


@pytest.mark.parametrize("make", [test_dots.matmul, test_dots.convolution])
@pytest.mark.parametrize(
    ("target", "dot"),
    [("aarch64", dots.SMLAL), ("aarch64+dotprod", dots.SDOT)],
    ids=["smlal", "sdot"],
)
def test_integer_products(tmp_path, target, dot, make):
    traced, runs = make(dot)
    assert_agrees(tmp_path, traced, *runs[::3], target=target)


def test_vector_math(tmp_path):
    functions = (ops.exp, ops.log, ops.tanh, ops.erf, ops.sin, ops.cos, ops.sigmoid, ops.rint)
    traced = graphs.trace(lambda x: [function(x) for function in functions], ("n",))
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, -100, 100, 1e30], np.float32)
    assert_agrees(
        tmp_path, traced, [graphs.random(1001) * 3], *([x[None]] for x in special), tolerance=1e-6
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "int64", "uint8"])
def test_casts(tmp_path, name):
    traced = graphs.trace(
        lambda x: [ops.cast(x, other) for other in test_arithmetic.TYPES], (name, ("n",))
    )
    assert_agrees(tmp_path, traced, [test_arithmetic.awkward(dtypes.of(name))], tolerance=0)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(tmp_path, seed):
    generator = Generator(seed)
    assert_agrees(tmp_path, generator.graph, generator.inputs(), generator.inputs(), tolerance=1e-4)
