"""One matrix product, made faster step by step in the kernel language. docs/matmul-steps.md
explains each step.

It multiplies 256 x 256 weights by a 256 x 327,680 input, and needs about 1.5 GB of memory.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import firesteel as fs
from firesteel import lang

SIDE, COLUMNS = 256, 327_680
ROWS, VECTORS = 6, 2  # Of a register tile: 12 sums, 2 vectors of b and a broadcast of a.
STRIP = 128  # Columns of b that are copied together: 128 KB, which the second-level cache holds.
STRIPS_PER_TASK = 16
LINE = 16  # Floats in a cache line.


@lang.kernel
def scalar(a, b, c):
    """One multiply-add at a time. `j` is innermost, so that memory is read in order."""
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            c[i, j] = 0.0
        for k in range(a.shape[1]):
            factor = a[i, k]
            for j in range(c.shape[1]):
                c[i, j] += factor * b[k, j]


@lang.kernel
def one_row(a, b, c, i):
    lanes = lang.lanes(c.dtype)
    for j in range(0, c.shape[1], lanes):
        c.store((i, j), lang.splat(0.0, lanes))
    for k in range(a.shape[1]):
        factor = a[i, k]
        for j in range(0, c.shape[1], lanes):
            c.store((i, j), lang.fma(factor, b.load((k, j), lanes), c.load((i, j), lanes)))


@lang.kernel
def vector(a, b, c):
    """A register's worth of columns at a time."""
    for i in range(c.shape[0]):
        one_row(a, b, c, i)


@lang.kernel
def multi_core(a, b, c):
    """The rows are shared among the cores."""
    for i in lang.parallel(c.shape[0]):
        one_row(a, b, c, i)


@lang.kernel
def pack_row(b, k, column, strip):
    """Copy one row of a strip of `b` into panels, each of which a tile reads in order."""
    width = VECTORS * lang.lanes(b.dtype)
    for j in lang.unroll(0, STRIP, width):
        strip.store(j * b.shape[0] + k * width, b.load((k, column + j), width))


@lang.kernel
def multiply_rows(a, strip, c, i, rows, column, meanwhile=lambda j: None):
    """Some rows of a strip of `c`, as tiles whose sums stay in registers."""
    lanes, depth = lang.lanes(c.dtype), a.shape[1]
    width, left = VECTORS * lanes, a + (i, 0)  # noqa: RUF005 (this is a position)
    for j in range(0, STRIP, width):
        meanwhile(j)
        sums, panel = lang.Registers((rows, VECTORS), lang.splat(0.0, lanes)), strip + j * depth
        for first in range(0, depth, 4):
            for k in [first + n for n in lang.unroll(4)]:
                right = [panel.load(k * width + v * lanes, lanes) for v in lang.unroll(VECTORS)]
                for row in lang.unroll(rows):
                    for v in lang.unroll(VECTORS):
                        sums[row, v] = lang.fma(left[row * depth + k], right[v], sums[row, v])
        for row in lang.unroll(rows):
            for v in lang.unroll(VECTORS):
                c.store((i + row, column + j + v * lanes), sums[row, v])


@lang.kernel
def for_each_tile(total, body):
    """Call `body(i, rows)` for whole tiles, and then for the rows that are left."""
    for i in range(0, total - ROWS + 1, ROWS):
        body(i, ROWS)
    if total % ROWS:
        body(total - total % ROWS, total % ROWS)


@lang.kernel
def cache_tiled(a, b, c):
    """A task copies a strip of `b` into its cache, and multiplies every row of `a` by it."""
    strip = lang.scratch(b.dtype, b.shape[0] * STRIP)
    for task in lang.parallel(b.shape[1] // STRIP):
        column = task * STRIP
        for k in range(b.shape[0]):
            pack_row(b, k, column, strip)
        for_each_tile(a.shape[0], lambda i, rows: multiply_rows(a, strip, c, i, rows, column))  # noqa: B023


@lang.kernel
def double_buffered(a, b, c):
    """While one strip is multiplied, the next is fetched and copied, a few rows with each tile."""
    front, back = (lang.scratch(b.dtype, b.shape[0] * STRIP) for _ in lang.unroll(2))
    span = STRIPS_PER_TASK * STRIP
    for task in lang.parallel(lang.ceil_div(b.shape[1], span)):
        end = lang.minimum((task + 1) * span, b.shape[1])
        for k in range(b.shape[0]):
            pack_row(b, k, task * span, front)
        for column in range(task * span, end, STRIP):
            overlapped_strip(a, b, c, column, column + STRIP < end, front, back)
            front, back = back, front


@lang.kernel
def overlapped_strip(a, b, c, column, has_next, front, back):
    """`a` is square, so as its rows go by, so do those of `b`."""

    def step(i, rows):
        def prefetch(j):
            for row in lang.unroll(rows):
                for line in lang.unroll(0, VECTORS * lang.lanes(b.dtype), LINE):
                    b.prefetch((i + row, column + STRIP + j + line), level=2)
                    c.prefetch((i + row, column + j + line + LINE), level=2)

        multiply_rows(a, front, c, i, rows, column, prefetch)
        if has_next:
            for k in range(i, i + rows):
                pack_row(b, k, column + STRIP, back)

    for_each_tile(a.shape[0], step)


STEPS = [scalar, vector, multi_core, cache_tiled, double_buffered]


def product_rule(a, b):
    """What the kernels rely on is checked here, before they run."""
    fs.ops.conform(a, (SIDE, SIDE), "a")
    fs.ops.conform(b, (SIDE, b.shape[1] // STRIP * STRIP), "b")
    return a.dtype, b.shape


def build(product: Callable[..., Any], weights: np.ndarray, columns: int, **how: Any) -> fs.Engine:
    network = fs.Network()
    b = network.input("b", "float32", (SIDE, columns))
    network.output("c", product(network.constant(weights, name="a"), b))
    return fs.build(network, **how)


def best_seconds(run: Callable[[], object], budget: float = 1.5) -> float:
    """The best of as many runs as start within the budget."""
    time.sleep(0.2)  # OpenBLAS's threads spin for a while after their work.
    times: list[float] = []
    while sum(times) < budget and len(times) < 20:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


class Table:
    """Prints each step's time and error beside NumPy's, and fails if a result is wrong."""

    def __init__(self, a: np.ndarray, b: np.ndarray) -> None:
        self.c = np.ones_like(b)
        self.operations = 2 * a.size * b.shape[1]
        # A prime stride meets every lane of a tile, and float64 for all of it would take 1.3 GB.
        self.expected = a.astype(np.float64) @ b[:, ::31].astype(np.float64)
        self.numpy_seconds = best_seconds(lambda: np.matmul(a, b, out=self.c))
        print(f"{'step':<18}{'ms':>10}{'GFLOP/s':>10}{'vs NumPy':>10}{'error':>10}")
        self.add("NumPy", self.numpy_seconds, 1e-5)

    def add(self, name: str, seconds: float, tolerance: float) -> None:
        error = np.linalg.norm(self.c[:, ::31] - self.expected) / np.linalg.norm(self.expected)
        rate, ratio = self.operations / seconds / 1e9, self.numpy_seconds / seconds
        print(
            f"{name:<18}{seconds * 1e3:>10.1f}{rate:>10.1f}{ratio:>10.2f}{error:>10.1e}", flush=True
        )
        if not error < tolerance or np.isnan(self.c.sum()):
            raise SystemExit(f"{name} is wrong: its relative error should be under {tolerance}")
        self.c[...] = np.nan

    def time(self, name: str, engine: fs.Engine, b: np.ndarray, tolerance: float = 1e-5) -> None:
        engine = fs.load(engine)
        self.add(name, best_seconds(lambda: engine.run(b, out={"c": self.c})), tolerance)


def time_on_gpu(table: Table, a: np.ndarray, b: np.ndarray) -> None:
    """fp16 on the tensor cores, with float32 sums. The input and the result stay on the GPU."""
    engine = build(fs.ops.matmul, a, b.shape[1], target="cuda", precision="fp16")
    there, result = (
        fs.Buffer.from_array(b, engine.device),
        fs.Buffer(b.shape, b.dtype, engine.device),
    )
    seconds = best_seconds(lambda: engine.run(there, out={"c": result}))
    table.c[...] = result.numpy()
    table.add("library fp16, GPU", seconds, 6e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, default=COLUMNS, help=f"a multiple of {STRIP}")
    parser.add_argument("--fast", action="store_true", help="skip the first three steps")
    parser.add_argument("--check-bounds", action="store_true", help="check every load and store")
    options = parser.parse_args()
    if options.columns <= 0 or options.columns % STRIP:
        parser.error(f"--columns must be a positive multiple of {STRIP}")

    random = np.random.default_rng(0)
    a, b = (random.standard_normal((SIDE, n), np.float32) for n in (SIDE, options.columns))
    print(f"{SIDE} x {SIDE} by {SIDE} x {options.columns:,}, on {fs.Device('cpu').description}\n")
    table = Table(a, b)
    for step in STEPS[3 if options.fast else 0 :]:
        operator = fs.Operator(
            "Product", rule=product_rule, kernel=step, check_bounds=options.check_bounds
        )
        table.time(step.__name__.replace("_", "-"), build(operator, a, options.columns), b)
    table.time("library fp32", build(fs.ops.matmul, a, options.columns), b)
    table.time(
        "library int16", build(fs.ops.matmul, a, options.columns, precision="int16"), b, 6e-4
    )
    if any(device.kind == "cuda" for device in fs.devices()):
        time_on_gpu(table, a, b)
    else:
        print("\nThere is no GPU here, so its step is left out.")


if __name__ == "__main__":
    main()
