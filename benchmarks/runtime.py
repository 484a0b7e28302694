"""Time what the runtime adds around the kernels, and print a Markdown table.

    python -m benchmarks.runtime [calls] [batcher] [refit] [--threads 2]

Things that are compared take turns in short rounds, so that noise hits them alike.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import firesteel as fs
from benchmarks import models, peers

ROUNDS = 5
CALLERS = 16
QUEUED = 100
ONE_NODE = '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) { y = Relu(x) }'

Row = tuple[str, str, str]
"""What is measured, its figure, and its target."""


def in_turns(*measures: Callable[[], float]) -> list[float]:
    """The median of each measure over the rounds."""
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([time.sleep(peers.SETTLE_SECONDS) or measure() for measure in measures])
    return list(map(statistics.median, zip(*rounds, strict=True)))


def median_ms(*calls: Callable[[], object]) -> list[float]:
    def measure(call: Callable[[], object]) -> Callable[[], float]:
        return lambda: statistics.median(peers.time_calls(call, peers.TURN_SECONDS, 5))

    return in_turns(*map(measure, calls))


def calls(threads: int) -> Iterator[Row]:
    """A model of one node, so that only the overhead is left."""
    inputs, stream = {"x": np.ones(4, np.float32)}, fs.Stream()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(ONE_NODE), path := Path(folder, "model.onnx"))
        engine = fs.load(fs.build(path), threads=threads)
        peer = peers.load_onnxruntime(path, inputs, threads)

    def queue_many() -> None:
        for _ in range(QUEUED):
            engine.submit(inputs, stream=stream)
        stream.synchronize()

    ours, theirs, queued, waited, handed_over = (
        1e3 * ms
        for ms in median_ms(
            lambda: engine.run(inputs),
            peer,
            queue_many,
            lambda: engine.submit(inputs, stream=stream).result(),
            lambda: engine.submit(inputs, stream=stream).result(timeout=60),
        )
    )
    yield "`run`, one node", f"{ours:.1f} µs", f"at most ONNX Runtime's {theirs:.1f} µs"
    yield "`submit` adds, on a busy stream", f"{queued / QUEUED - ours:.1f} µs", "under 30 µs"
    yield "`submit(...).result()` adds", f"{waited - ours:.1f} µs", "under 30 µs"
    yield "the same with a timeout, through another thread", f"{handed_over - ours:.1f} µs", ""


def batcher(threads: int) -> Iterator[Row]:
    path, inputs = models.fetch("minilm"), models.inputs("minilm", "1x16")
    merging = fs.Batcher(fs.load(fs.build(path), threads=threads), max_batch=CALLERS)
    peer = peers.load_onnxruntime(path, inputs, threads)

    def throughput(call: Callable[[], object]) -> Callable[[], float]:
        def measure() -> float:
            start = time.perf_counter()
            with ThreadPoolExecutor(CALLERS) as callers:
                done = list(callers.map(lambda _: peers.time_calls(call, 2, 1), range(CALLERS)))
            return sum(map(len, done)) / (time.perf_counter() - start)

        return measure

    ours, theirs = in_turns(throughput(lambda: merging.run(inputs)), throughput(peer))
    what = f"MiniLM at 16 tokens, {CALLERS} callers"
    yield f"{what}, one ONNX Runtime session", f"{theirs:.0f} requests/s", ""
    yield f"{what}, `Batcher`", f"{ours:.0f} requests/s ({ours / theirs:.2f}×)", "at least 2×"


def refit(threads: int) -> Iterator[Row]:
    path, inputs, build = models.fetch("resnet50"), models.inputs("resnet50"), fs.build
    start = time.perf_counter()
    plain = fs.load(build(path), threads=threads)
    build_ms = 1e3 * (time.perf_counter() - start)
    engine = fs.load(build(path, refittable=True), threads=threads)
    weights = engine.weights
    by_name, from_file = median_ms(lambda: engine.refit(weights), lambda: engine.refit(path))
    usual, refitted = median_ms(lambda: plain.run(inputs), lambda: engine.run(inputs))
    yield "resnet50, build", f"{build_ms:.0f} ms", ""
    for how, ms in (("arrays", by_name), ("an ONNX file", from_file)):
        figure = f"{ms:.0f} ms ({build_ms / ms:.0f}× quicker)"
        yield f"resnet50, refit from {how}", figure, "at least 10×"
    yield "resnet50, a refitted run over a normal one", f"{refitted / usual - 1:+.1%}", "within 2%"


def main() -> None:
    parts = {part.__name__: part for part in (calls, batcher, refit)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - parts.keys():
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(parts)}")
    print(", ".join(f"{key}: {value}" for key, value in peers.describe_machine().items()))
    print("\n| What | Measured | Target |\n|---|---|---|")
    for name in arguments.names or parts:
        for row in parts[name](arguments.threads):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
