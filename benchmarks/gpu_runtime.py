"""Time what the runtime adds around a GPU's kernels, against PyTorch replaying a CUDA graph.

    python -m benchmarks.gpu_runtime [calls] [sizes] [streams]

The models are stacks of fp16 products with random weights, from float32 to float32. Things that
are compared take turns in short rounds, and each one's result is checked first.
"""

import argparse
import collections
import ctypes
import functools
import itertools
import statistics
import subprocess
import tempfile
import time

import numpy as np
import onnx
import torch

import firesteel as fs

ROUNDS, SECONDS_PER_ROUND = 5, 0.04
CALLS = 50  # In a row, between two readings of the clock.
BATCHES, AHEAD = 24, 4  # A loop's batches, and how many it submits before it takes a result.
MOST_ERROR = 1e-2

C_LOOPS = """#include "model.h"
static fs_engine *engine;
int start(void) { return fs_engine_create(&model_model, 0, &engine); }
int run(int calls, float *x, float *y, int64_t width, void *stream) {
    fs_tensor input = {x, 4 * width, FS_FLOAT32, 2, {1, width}}, output = {y, 4 * width};
    fs_future *futures[2] = {0, 0};
    int status = 0;
    for (int n = 0; n < calls && !status; n++) {
        fs_future_destroy(futures[n % 2]);
        status = stream ? fs_enqueue(engine, stream, &input, &output, futures + n % 2)
                        : fs_run(engine, &input, &output);
    }
    fs_future_destroy(futures[0]), fs_future_destroy(futures[1]);
    return status;
}"""


@functools.cache
def stack(*widths):
    """An engine, and the same function in PyTorch."""
    random, pairs = np.random.default_rng(0), list(itertools.pairwise(widths))
    weights = [random.standard_normal(x, np.float32) * (2 / x[0]) ** 0.5 for x in pairs]
    nodes = (f"p{n} = MatMul(x{n}, w{n})  x{n + 1} = Relu(p{n})" for n in range(len(pairs)))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21]>
        stack (float[n, {widths[0]}] x0) => (float[n, {widths[-1]}] y) {{
            {" ".join(nodes)}  y = Identity(x{len(pairs)})
        }}"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights)
    )
    halves = [torch.from_numpy(w).cuda().half() for w in weights]
    biases = [torch.zeros_like(w[0]) for w in halves]

    def function(x):
        x = x.half()
        for w, bias in zip(halves, biases, strict=True):
            x = torch._addmm_activation(bias, x, w)  # One kernel, with the ReLU.
        return x.float()

    return fs.build(model, target="cuda", precision="fp16"), function


class Replay:
    """A PyTorch function as a CUDA graph, with pinned twins of its input and its output."""

    def __init__(self, function, example):
        self.x, self.graph = torch.from_numpy(example).cuda(), torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()  # Graphs from one stream would share cuBLAS's workspace.
        with torch.cuda.stream(self.stream):
            function(self.x)
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="relaxed"):
            self.y = function(self.x)
        self.pinned_x, self.pinned_y = (x.cpu().pin_memory() for x in (self.x, self.y))

    def start(self, x):
        """From the host to the host, on a stream of its own."""
        source = x if torch.is_tensor(x) else self.pinned_x.copy_(torch.from_numpy(x))
        with torch.cuda.stream(self.stream):
            self.x.copy_(source, non_blocking=True)
            self.graph.replay()
            self.pinned_y.copy_(self.y, non_blocking=True)
        return self

    def result(self, is_copied=True):
        self.stream.synchronize()
        return self.pinned_y.clone().numpy() if is_copied else self.pinned_y


def compare(rows, expected, count, unit):
    """Each row has a label and two loops of `count` steps, which return their last result."""
    for label, *loops in rows:
        rounds = [[] for _ in loops]
        for loop in loops:
            torch.as_tensor(loop()).zero_()  # Some loops share their result's memory.
            torch.cuda.synchronize()
            error = (torch.as_tensor(loop()).cuda() - expected).norm() / expected.norm()
            if not error < MOST_ERROR:
                raise SystemExit(f"{label}: the error is {error:.1e}")
        for _ in range(ROUNDS):
            for loop, times in zip(loops, rounds, strict=True):
                loop()
                end = time.perf_counter() + SECONDS_PER_ROUND
                while (start := time.perf_counter()) < end:
                    loop()
                    times.append(time.perf_counter() - start)
        ours, theirs = (unit * statistics.median(times) / count for times in rounds)
        print(f"| {label} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f}× |", flush=True)


def exported(engine):
    with tempfile.TemporaryDirectory() as folder:
        fs.export.to_c(engine, folder, shared=False)
        command = ["cc", "-O2", "-shared", "-fPIC", "-I.", "model.o", "-xc", "-", "-o", "loops.so"]
        subprocess.run(command, input=C_LOOPS, text=True, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/loops.so")
    library.run.argtypes = ctypes.c_int, *[ctypes.c_int64] * 4
    if library.start():
        raise SystemExit("the export could not start")
    return library


def calls():
    """Three small products, so that little but the overhead is left."""
    engine, function = stack(64, 64, 64, 64)
    x = np.random.default_rng(1).standard_normal((1, 64), np.float32)
    x_gpu, peer, c = torch.from_numpy(x).cuda(), Replay(function, x), exported(engine)
    y, y_gpu, theirs = np.empty_like(x), torch.empty_like(x_gpu), torch.cuda.current_stream()
    given, out = fs.Buffer.from_dlpack(x_gpu), {"y": fs.Buffer.from_dlpack(y_gpu)}
    shared = fs.Stream.wrap(theirs)

    def loop(call, result, then=lambda: None):
        def repeat():
            for _ in range(CALLS):
                last = call()
            then()
            return last if result is None else result

        return repeat

    def from_c(source, result, stream=0):
        addresses = [torch.as_tensor(each).data_ptr() for each in (source, result)]
        return lambda: None if c.run(CALLS, *addresses, 64, stream) else result

    def copy_and_replay():
        peer.x.copy_(x_gpu)
        peer.graph.replay()
        y_gpu.copy_(peer.y)
        theirs.synchronize()

    waits = loop(lambda: (peer.graph.replay(), theirs.synchronize()), peer.y)
    queues = loop(peer.graph.replay, peer.y, theirs.synchronize)
    through_host = loop(lambda: peer.start(x).result(), None)
    submits = loop(lambda: engine.submit(given, out, stream=shared), y_gpu, shared.synchronize)
    rows = [
        ("`run` on `Buffer`s", loop(lambda: engine.run(given, out), y_gpu), waits),
        (
            "`run` on PyTorch's tensors",
            loop(lambda: engine.run(x_gpu, {"y": y_gpu}), y_gpu),
            loop(copy_and_replay, y_gpu),
        ),
        ("`run` on NumPy arrays", loop(lambda: engine.run(x)["y"], None), through_host),
        ("`submit` on a shared stream", submits, queues),
        ("`fs_run` on the GPU's memory", from_c(x_gpu, y_gpu), waits),
        ("`fs_run` on the host's memory", from_c(x, y), through_host),
        ("`fs_enqueue`", from_c(x_gpu, y_gpu, peer.stream.cuda_stream), queues),
    ]
    print("\n| A call | Firesteel, µs | PyTorch, µs | Ratio |\n|---|---|---|---|")
    compare(rows, function(x_gpu), CALLS, 1e6)


def sizes():
    """Far more sizes than there are graphs, in no order. PyTorch then runs without any."""
    engine, function = stack(*[1024, 4096] * 6, 1024)
    x, y = torch.randn(256, 1024, device="cuda"), torch.empty(256, 1024, device="cuda")
    random, stream = np.random.default_rng(0), torch.cuda.current_stream()

    def loop(call):
        def repeat():
            for n in [*random.integers(1, len(x), CALLS - 1).tolist(), len(x)]:
                last = call(x[:n], y[:n])
            return last

        return repeat

    ours = loop(lambda x, y: engine.run(x, {"y": y})["y"])
    theirs = loop(lambda x, _: (function(x), stream.synchronize())[0])
    for _ in range(20):  # Until the cache of graphs is full.
        ours(), theirs()
    print("\n| A call | Firesteel, µs | PyTorch, µs | Ratio |\n|---|---|---|---|")
    compare([("12 products, on 1 to 256 rows", ours, theirs)], function(x), CALLS, 1e6)


def streams():
    """Batches from the host to the host. At the largest, copies and kernels take about as long."""
    engine, function = stack(*[1024, 4096] * 6, 1024)
    print("\n| A batch | Firesteel, ms | PyTorch, ms | Ratio |\n|---|---|---|---|")
    for size in (64, 512, 4096):
        batches = list(np.random.default_rng(1).standard_normal((AHEAD, size, 1024), np.float32))
        expected = function(torch.from_numpy(batches[(BATCHES - 1) % AHEAD]).cuda())
        compare(stream_rows(engine, function, batches), expected, BATCHES, 1e3)


def stream_rows(engine, function, batches):
    stream, peers = fs.Stream(), [Replay(function, x) for x in batches]
    pinned = [torch.from_numpy(x).pin_memory() for x in batches]
    out = [{"y": torch.empty_like(x, pin_memory=True)} for x in pinned]

    def loop(start, finish, ahead):
        def repeat():
            started = collections.deque()
            for n in range(BATCHES + ahead):
                if n >= ahead:
                    last = finish(started.popleft())
                if n < BATCHES:
                    started.append(start(n % AHEAD))
            return last

        return repeat

    def result(future):
        return future.result()["y"]

    each_way = f"{batches[0].nbytes / 2**20:g} MiB each way"
    return [
        (
            f"{each_way}, `run`",
            loop(lambda n: engine.run(batches[n]), lambda outputs: outputs["y"], 1),
            loop(lambda n: peers[0].start(batches[n]), Replay.result, 1),
        ),
        (
            f"{each_way}, `submit`",
            loop(lambda n: engine.submit(batches[n], stream=stream), result, AHEAD),
            loop(lambda n: peers[n].start(batches[n]), Replay.result, AHEAD),
        ),
        (
            f"{each_way}, `submit`, pinned",
            loop(lambda n: engine.submit(pinned[n], out[n], stream=stream), result, AHEAD),
            loop(lambda n: peers[n].start(pinned[n]), lambda peer: peer.result(False), AHEAD),
        ),
    ]


def main():
    parts = {part.__name__: part for part in (calls, sizes, streams)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(parts)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - parts.keys():
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(parts)}")
    torch.set_num_threads(4)  # For its copies on the host. `make test-gpu` would leave it one.
    print(f"{fs.Device('cuda').description}; PyTorch {torch.__version__}")
    for name in arguments.names or parts:
        parts[name]()


if __name__ == "__main__":
    main()
