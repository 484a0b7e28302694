"""Operators called at once on arrays, beside NumPy and PyTorch's eager mode.

    python -m benchmarks.library

Each engine is compiled by a call of other sizes than those that are timed.
"""

import os

THREADS = len(os.sched_getaffinity(0))
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(THREADS)

import statistics  # noqa: E402 (the libraries read the settings above as they load)
import time  # noqa: E402
from functools import partial  # noqa: E402

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch.nn import functional  # noqa: E402

from benchmarks import peers  # noqa: E402
from firesteel import ops  # noqa: E402


def median_time(function, *arguments):
    time.sleep(peers.SETTLE_SECONDS)
    run = partial(function, *arguments)
    peers.time_calls(run, peers.WARM_UP_SECONDS, 1)
    return statistics.median(peers.time_calls(run, peers.TURN_SECONDS, 5)) / 1e3


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def cases():
    """A title, our function, NumPy's, PyTorch's, and the operands' shapes for a number of rows."""
    wide, narrow = random(3072, 576) / 24, random(576, 1536) / 40
    torch_wide, torch_narrow = torch.from_numpy(wide), torch.from_numpy(narrow)

    @ops.graph
    def mlp(x):
        return x + ops.linear(ops.swiglu(ops.linear(ops.rms_norm(x), wide)), narrow)

    def numpy_mlp(x):
        gate, up = np.split(rms_norm(x, 1) @ wide.T, 2, -1)
        return x + (gate / (1 + np.exp(-gate)) * up) @ narrow.T

    def torch_mlp(x):
        gate, up = functional.linear(functional.rms_norm(x, [576], eps=1e-5), torch_wide).chunk(
            2, -1
        )
        return x + functional.linear(functional.silu(gate) * up, torch_narrow)

    def attention(q, k, v):
        return softmax(q @ k.swapaxes(-1, -2) / np.float32(8)) @ v

    add = ops.add, np.add, torch.add
    norm = ops.rms_norm, rms_norm, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5)
    linear = ops.linear, lambda x, w: x @ w.T, functional.linear
    attend = ops.attention, attention, functional.scaled_dot_product_attention
    return [
        ("add", *add, 1, lambda n: [(n, 8), (8,)]),
        ("add", *add, 512, lambda n: [(n, 1024), (1024,)]),
        ("softmax", ops.softmax, softmax, lambda x: x.softmax(-1), 512, lambda n: [(n, n * 2)]),
        ("rms_norm", *norm, 512, lambda n: [(n, 1024), (1024,)]),
        ("matmul", ops.matmul, np.matmul, torch.matmul, 512, lambda n: [(n, n), (n, n)]),
        ("linear", *linear, 1, lambda n: [(n, 1024), (1024, 1024)]),
        ("linear", *linear, 128, lambda n: [(n, 1024), (1024, 1024)]),
        ("attention", *attend, 256, lambda n: [(1, 8, n, 64)] * 3),
        ("MLP, one graph", mlp, numpy_mlp, torch_mlp, 1, lambda n: [(n, 576)]),
        ("MLP, one graph", mlp, numpy_mlp, torch_mlp, 128, lambda n: [(n, 576)]),
    ]


def main():
    ops.negative(random(1))  # Imports the compiler.
    print("| Operator | First operand | First call, ms | µs | NumPy ÷ ours | PyTorch ÷ ours |")
    print("|---|---|---|---|---|---|")
    for title, ours, numpy, peer, rows, shapes in cases():
        ops.engine_cache().clear()
        first, arrays = ([random(*shape) for shape in shapes(n)] for n in (rows * 2 + 3, rows))
        start = time.perf_counter()
        ours(*first)
        compiling = time.perf_counter() - start
        expected = numpy(*arrays)
        np.testing.assert_allclose(ours(*arrays), expected, atol=1e-4 * abs(expected).max())
        assert len(ops.engine_cache()) == 1
        seconds, numpy_seconds = median_time(ours, *arrays), median_time(numpy, *arrays)
        with torch.inference_mode():
            torch_seconds = median_time(peer, *map(torch.from_numpy, arrays))
        ratios = " | ".join(f"{other / seconds:.2f}" for other in (numpy_seconds, torch_seconds))
        print(
            f"| {title} | {'×'.join(map(str, arrays[0].shape))} | {compiling * 1e3:.0f} "
            f"| {seconds * 1e6:,.0f} | {ratios} |"
        )


if __name__ == "__main__":
    main()
