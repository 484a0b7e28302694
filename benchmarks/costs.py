"""Time what surrounds a run: starting up, leaving sizes free, and adding threads.

python -m benchmarks.costs [start] [sizes] [threads] [--models NAME ...] [--threads 2]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import firesteel as fs
from benchmarks import models, peers

ROUNDS = 5
LARGE_MODELS = ("resnet50", "vit_base", "minilm", "ppocr_det", "candy")
# Each prints its peak memory in KiB, once it has a first result.
_FIRST_RESULT = """
import os, sys, numpy as np
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
x = np.ones((1, 3, 224, 224), np.float32)
{run}
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line), flush=True)
"""
_STARTS = {
    peers.FIRESTEEL: "import firesteel as fs; fs.load(sys.argv[1], threads=2).run(x)",
    peers.ORT: (
        "import onnxruntime as ort; options = ort.SessionOptions()\n"
        "options.intra_op_num_threads = 2\n"
        "ort.InferenceSession(sys.argv[2], options).run(None, dict(pixel_values=x))"
    ),
}


def in_turns(runs: Sequence[peers.Run]) -> list[float]:
    """The median milliseconds of each."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, own in zip(runs, samples, strict=True):
            peers.time_calls(run, peers.WARM_UP_SECONDS, at_least=1)
            own += peers.time_calls(run, peers.TURN_SECONDS, at_least=3)
    return list(map(statistics.median, samples))


def start(folder: Path) -> Iterator[str]:
    """From starting a process to resnet50's first result, with the files in the page cache."""
    paths = [folder / "resnet50.engine", models.fetch("resnet50")]
    fs.build(paths[1]).save(paths[0])
    results: dict[str, list[tuple[float, int]]] = {runtime: [] for runtime in _STARTS}
    for _ in range(ROUNDS):
        for runtime, run in _STARTS.items():
            command = [sys.executable, "-c", _FIRST_RESULT.format(run=run), *map(str, paths)]
            began = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                peak = int(process.stdout.readline())
                results[runtime].append((time.perf_counter() - began, peak))
    yield from ("| Runtime | Seconds to a first result | Peak MiB |", "|---|--:|--:|")
    for runtime, samples in results.items():
        seconds, peak = map(statistics.median, zip(*samples, strict=True))
        yield f"| {runtime} | {seconds:.2f} | {peak / 1024:.0f} |"


def sizes(names: Sequence[str], threads: int) -> Iterator[str]:
    yield from ("| Model | Free sizes, ms | Exact sizes, ms | Ratio |", "|---|--:|--:|--:|")
    for name in names:
        path, inputs = models.fetch(name), models.inputs(name)
        shapes = {key: value.shape for key, value in inputs.items()}
        engines = [fs.load(fs.build(path, shapes=given), threads=threads) for given in ({}, shapes)]
        free, exact = in_turns(
            [lambda engine=engine, x=inputs: engine.run(x) for engine in engines]
        )
        yield f"| {name} | {free:.2f} | {exact:.2f} | {free / exact:.2f} |"


def scaling(names: Sequence[str], threads: int) -> Iterator[str]:
    yield from (f"| Model | 1 thread, ms | {threads} threads, ms | Ratio |", "|---|--:|--:|--:|")
    for name in names:
        built, inputs = fs.build(models.fetch(name)), models.inputs(name)
        engines = [fs.load(built, threads=count) for count in (1, threads)]
        one, many = in_turns([lambda engine=engine, x=inputs: engine.run(x) for engine in engines])
        yield f"| {name} | {one:.2f} | {many:.2f} | {one / many:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["start", "sizes", "threads"])
    parser.add_argument("--models", nargs="+", default=LARGE_MODELS, choices=models.MODELS)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tables = {
            "start": start(Path(folder)),
            "sizes": sizes(arguments.models, arguments.threads),
            "threads": scaling(arguments.models, arguments.threads),
        }
        for part in arguments.parts:
            if part not in tables:
                parser.error(f"there is no part {part!r}. The parts are: {', '.join(tables)}")
            print(*tables[part], sep="\n", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
