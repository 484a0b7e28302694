"""Time Firesteel, ONNX Runtime and OpenVINO in turn, in fp32, and print a Markdown table.

    python -m benchmarks.peers [NAME ... | --untuned] [--threads 2] [--json FILE]

The runtimes take turns in short rounds, so that a drifting clock or a noisy neighbour hits all
alike, and each figure is the median over every round. Each model gets a process of its own.
"""

import argparse
import json
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import models, untuned

FIRESTEEL, ORT, OPENVINO = RUNTIMES = ("Firesteel", "ONNX Runtime", "OpenVINO")

# Idle workers spin for a while after a run, and would take cores from the next runtime.
SETTLE_SECONDS = 0.25
# A turn starts untimed: its workers are asleep and another runtime's weights fill the cache.
WARM_UP_SECONDS = 0.1
TURN_SECONDS = 0.4

Run = Callable[[], Sequence[np.ndarray]]


@dataclass
class Row:
    """One model at one input size. `ms` and `failures` are keyed by runtime."""

    model: str
    case: str
    headline: bool
    ms: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    error: float | None = None
    build_seconds: float | None = None

    @property
    def ratio(self) -> float | None:
        """The faster peer's time over Firesteel's: above 1, Firesteel is ahead."""
        peers = [ms for runtime, ms in self.ms.items() if runtime != FIRESTEEL]
        return min(peers) / self.ms[FIRESTEEL] if peers and FIRESTEEL in self.ms else None


def build_firesteel(name: str, path: Path, target: Path) -> float:
    """Build and save an engine with its sizes left free, and return the seconds that took."""
    import firesteel as fs

    model, inputs = models.find(name), models.inputs(name)
    pins = {
        "shapes": {key: inputs[key].shape for key in model.pinned_shapes},
        "constants": {key: inputs[key] for key in model.pinned_values},
    }
    build = fs.build  # Resolved first: importing the compiler is no part of a build's time.
    start = time.perf_counter()
    build(path, **{keyword: value for keyword, value in pins.items() if value}).save(target)
    return time.perf_counter() - start


def load_firesteel(path: Path, inputs: models.Inputs, threads: int) -> Run:
    import firesteel as fs

    engine = fs.load(path, threads=threads)
    unpinned = {spec.name: inputs[spec.name] for spec in engine.inputs}
    return lambda: list(engine.run(unpinned).values())


def load_onnxruntime(path: Path, inputs: models.Inputs, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # Errors only.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def load_openvino(path: Path, inputs: models.Inputs, threads: int, precision: str = "f32") -> Run:
    """Compile for these exact shapes, where OpenVINO is at its fastest."""
    sys.modules["openvino_telemetry"] = None  # Where it is installed, importing it now fails.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({key: openvino.PartialShape(list(value.shape)) for key, value in inputs.items()})
    config = {
        "INFERENCE_PRECISION_HINT": precision,  # The default is bf16 where the CPU has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    compiled = core.compile_model(model, "CPU", config)
    if compiled.get_property("INFERENCE_NUM_THREADS") < threads:
        # It stops at one thread per physical core unless asked; the others do not.
        compiled = core.compile_model(model, "CPU", config | {"ENABLE_HYPER_THREADING": True})
    request = compiled.create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Return the worst output's largest difference, over its largest expected magnitude."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return float("inf")
    errors = [
        np.abs(output.astype(np.float64) - want).max(initial=0) / (np.abs(want).max(initial=0) or 1)
        for output, want in zip(outputs, expected, strict=True)
    ]
    return float(np.max(errors))  # Unlike the built-in, it keeps a NaN.


def time_calls(run: Run, seconds: float, at_least: int) -> list[float]:
    """Call `run` until both the time and the count are reached; return each call's ms."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(samples) < at_least:
        run()
        samples.append((time.perf_counter() - start) * 1e3)
    return samples


@contextmanager
def recording_failure(rows: Sequence[Row], *runtimes: str) -> Iterator[None]:
    """Turn an exception into a note in `rows`, so that the rest of the benchmark goes on."""
    try:
        yield
    except Exception as error:
        message = " ".join(f"{type(error).__name__}: {error}".split())
        for row in rows:
            row.failures.update(dict.fromkeys(runtimes, message))


def time_case(row: Row, onnx: Path, engine: Path, threads: int, rounds: int) -> None:
    """Fill in a row's times and Firesteel's error."""
    inputs = models.inputs(row.model, row.case)
    loaders = {
        FIRESTEEL: (load_firesteel, engine),
        ORT: (load_onnxruntime, onnx),
        OPENVINO: (load_openvino, onnx),
    }
    runs, outputs = {}, {}
    for runtime, (load, path) in loaders.items():
        if runtime not in row.failures:
            with recording_failure([row], runtime):
                runs[runtime] = load(path, inputs, threads)
                outputs[runtime] = runs[runtime]()
    if FIRESTEEL in outputs and ORT in outputs:
        row.error = relative_error(outputs[FIRESTEEL], outputs[ORT])

    samples: dict[str, list[float]] = {runtime: [] for runtime in outputs}
    for _ in range(rounds):
        for runtime in [runtime for runtime in samples if runtime not in row.failures]:
            time.sleep(SETTLE_SECONDS)
            with recording_failure([row], runtime):
                time_calls(runs[runtime], WARM_UP_SECONDS, at_least=1)
                samples[runtime] += time_calls(runs[runtime], TURN_SECONDS, at_least=3)
    row.ms = {key: statistics.median(ms) for key, ms in samples.items() if key not in row.failures}


def time_model(rows: list[Row], onnx: Path, threads: int, rounds: int) -> list[Row]:
    """Build one engine, and time every case of its model on it."""
    with tempfile.TemporaryDirectory() as folder:
        engine = Path(folder, "model.engine")
        with recording_failure(rows, FIRESTEEL):
            rows[0].build_seconds = build_firesteel(rows[0].model, onnx, engine)
        for row in rows:
            time_case(row, onnx, engine, threads, rounds)
    return rows


def benchmark(name: str, source: Path | None, threads: int, rounds: int) -> list[Row]:
    """Fetch a model and time it in a fresh process, so that a crash costs that model alone."""
    rows = [Row(name, case, headline=i == 0) for i, case in enumerate(models.find(name).cases)]
    with recording_failure(rows, *RUNTIMES):
        try:
            onnx = models.fetch(name, source)
        except models.UnavailableError as error:
            print(f"{name}: skipped: {error}", file=sys.stderr)
            return []
        print(f"{name}: timing", file=sys.stderr)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(time_model, rows, onnx, threads, rounds).result()
    return rows


def describe_machine() -> dict[str, str]:
    """Name the CPU and the version of everything that a figure depends on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = cpu.get("model name", platform.machine())
    # A virtual machine often hides the model's name, but not its family or instruction sets.
    details = [f"{key} {cpu[key]}" for key in ("cpu family", "model") if key in cpu]
    details += [flag for flag in ("avx2", "avx512f") if flag in cpu.get("flags", "").split()]
    machine = {
        "CPU": f"{name} ({', '.join(details)})" if details else name,
        "Python": platform.python_version(),
    }
    for package in ("firesteel", "llvmlite", "onnxruntime", "openvino"):
        try:
            machine[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            machine[package] = "not installed"
    return machine


def geometric_mean(rows: Sequence[Row]) -> float | None:
    ratios = [row.ratio for row in rows if row.headline and row.ratio]
    return statistics.geometric_mean(ratios) if ratios else None


def report(rows: Sequence[Row], machine: dict[str, str], threads: int) -> str:
    """Lay out the results as Markdown."""

    def cell(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    times = [f"{runtime} ms" for runtime in RUNTIMES]
    table = [["Model", "Input", *times, "Faster peer / Firesteel", "Relative error", "Build s"]]
    table.append(["---"] * 2 + ["---:"] * (len(table[0]) - 2))
    for row in rows:
        times = [format(row.ms[key], ".4g") if key in row.ms else "fails" for key in RUNTIMES]
        results = [cell(row.ratio, ".2f"), cell(row.error, ".1e"), cell(row.build_seconds, ".1f")]
        table.append([row.model, row.case + ("" if row.headline else " (extra)"), *times, *results])

    timed = sum(row.headline and row.ratio is not None for row in rows)
    failures = {(row.model, key): why for row in rows for key, why in row.failures.items()}
    return "\n".join(
        [
            *(f"| {' | '.join(cells)} |" for cells in table),
            "",
            f"Geometric mean of the ratios: {cell(geometric_mean(rows), '.2f') or 'none'}"
            f" ({timed} of {sum(row.headline for row in rows)} models; extra rows do not count).",
            f"Medians in fp32 with threads={threads}. The error is the largest difference from"
            " ONNX Runtime's output over that output's largest magnitude.",
            ", ".join(f"{key} {value}" for key, value in machine.items()) + ".",
            *([""] if failures else []),
            *(f"- {model} fails in {key}: {why[:300]}" for (model, key), why in failures.items()),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Firesteel beside its peers, in fp32.")
    models.add_arguments(parser)
    parser.add_argument("--threads", type=int, default=2, help="for every runtime (default: 2)")
    parser.add_argument("--rounds", type=int, default=7, help="turns per runtime (default: 7)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--untuned", action="store_true", help="the models of benchmarks.untuned")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    rows = [
        row
        for name in (untuned.MODELS if arguments.untuned else arguments.names)
        for row in benchmark(name, arguments.source, arguments.threads, arguments.rounds)
    ]
    machine = describe_machine()
    print(report(rows, machine, arguments.threads))
    if arguments.json:
        results = {
            "machine": machine,
            "threads": arguments.threads,
            "geometric_mean": geometric_mean(rows),
            "rows": [asdict(row) | {"ratio": row.ratio} for row in rows],
        }
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
