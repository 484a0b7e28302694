"""One operator, with each kind of body: the power of each difference, and the sum of those."""

import subprocess
from pathlib import Path

import numpy as np

import firesteel as fs
from firesteel import lang, ops
from tests import graphs, onnx_models

MODEL = onnx_models.parse(
    """model (float[n, 5] x, float[n, 5] y) => (float[n, 5] z, float total) {
        doubled = Add(x, x)
        [power] powers, total = local.PowerDifference<p = 3>(doubled, y)
        z = Neg(powers)
    }"""
)


def expected(x, y):
    return {"z": -((2 * x - y) ** 3), "total": ((2 * x - y) ** 3).sum()}


def check(engine, rows=3):
    x, y = graphs.random(rows, 5), graphs.random(rows, 5, seed=1)
    results = engine.run([x, y])
    for name, wanted in expected(x, y).items():
        graphs.assert_same(results[name], np.asarray(wanted))


def rule(x, y):
    ops.conform(y, x.shape, "y")
    return [x, (x.dtype, ())]


def with_ops(x, y, *, p):
    powers = ops.power(x - y, p)
    return powers, ops.reduce_sum(powers, (0, 1))


@lang.kernel
def with_kernel(x, y, powers, total, *, p, workspace):
    differences, running = workspace.of(x.dtype), lang.number(0.0)
    for i in range(x.size):
        differences[i] = x[i] - y[i]
    for i in range(x.size):
        power = lang.number(1.0)
        for _ in lang.unroll(p):
            power *= differences[i]
        powers[i] = power
        running += power
    total[()] = running


def with_numpy(x, y, *, p, workspace):
    differences = np.subtract(x, y, out=workspace.view(x.dtype).reshape(x.shape))
    return differences**p, (differences**p).sum()


def operator(**bodies):
    keywords = {"attributes": {"p": 2}, "rule": rule, "workspace": lambda x, y: 4 * x.size}
    return fs.Operator("PowerDifference", domain="local", **keywords | bodies)


def compile_library(folder):
    path, source = Path(folder, "libbodies.so"), Path(__file__).with_name("bodies.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{fs.Operator.HEADER.parent}"]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    return path
