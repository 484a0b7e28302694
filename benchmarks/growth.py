"""The processor time and peak memory of jobs at their usual size and at ten times that.

python -m benchmarks.growth [JOB ...]

Each is a process of its own on one core, so other work on the machine changes little. A build
includes saving its engine. The jobs named `memory` and `models` hold builds to their memory bound.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import firesteel as fs
from benchmarks import large_models, models

# What each counts, and its usual size.
JOBS = {
    "chain": ("elementwise nodes in a row", 2000),
    "layers": ("nodes of dense layers in a row", 2000),
    "fan": ("nodes of dense layers side by side", 2000),
    "unrolled": ("nodes of an unrolled recurrence", 2000),
    "branches": ("`If` nodes", 100),
    "distinct": ("layers that share no kernel, each wider than the last", 10),
    "ends": ("inputs, and as many outputs", 100),
    "wide": ("MB of dense weights", 40),
    "convolutions": ("MB of 3×3 filters", 38),
    "attention": ("tokens of attention, built and run", 512),
    "calibration": ("calibration samples", 32),
    "pipeline": ("files in a pipeline", 1000),
}
PRECISIONS = ("model", "fp16", "bf16", "int16", "int8")
MEMORY_MEGABYTES = 300


def _peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _samples(shape: tuple[int, ...], count: int) -> Iterator[list[np.ndarray]]:
    random = np.random.default_rng(0)
    return ([random.standard_normal(shape, np.float32)] for _ in range(count))


def _build(
    path: Path, out: Path, precision: str = "model", shape: Any = (), count: int = 2
) -> None:
    calibration = _samples(shape, count) if precision == "int8" else None
    fs.build(path, precision=precision, calibration=calibration).save(out)


def _attend(path: Path, length: int) -> None:
    fs.build(path).run(next(_samples((1, 4, length, 64), 1)))


def _decode(folder: Path, count: int) -> None:
    assert sum(1 for _ in fs.pipeline.files(folder).decode().batch(8).unbatch()) == count


def _timed(job: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    # With one core, a build starts no compiler processes, whose cost would be missed here.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    _ = fs.build  # Importing the compiler is not part of a job.
    began = time.process_time()
    job(*arguments)
    return time.process_time() - began, _peak_megabytes()


def measure(job: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    """The seconds and the peak megabytes of a job, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_timed, job, *arguments).result()


def _saved(model: Any, folder: Path) -> Path:
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def at_size(name: str, size: int, folder: Path) -> tuple[float, float]:
    if name == "pipeline":
        import simplejpeg

        picture = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)
        data = simplejpeg.encode_jpeg(picture)
        for n in range(size):
            (folder / f"{n}.jpg").write_bytes(data)
        return measure(_decode, folder, size)
    if name == "calibration":
        path = _saved(large_models.convolutions(1, channels=96), folder)
        return measure(_build, path, folder / "engine", "int8", (1, 96, 32, 32), size)
    path = _saved(getattr(large_models, name)(size), folder)
    if name == "attention":
        return measure(_attend, path, size)
    return measure(_build, path, folder / "engine")


def growth(name: str) -> Iterator[str]:
    (what, size), results = JOBS[name], []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            results.append(at_size(name, scale * size, Path(folder)))
    (seconds, peak), (more_seconds, higher_peak) = results
    times = f"{seconds:.1f} | {more_seconds:.1f} | {more_seconds / seconds:.1f}"
    yield f"| {size:,} {what} | {times} | {peak:.0f} | {higher_peak:.0f} |"


def _peaks(name: str, path: Path, shape: tuple[int, ...], folder: Path) -> str:
    weights = path.stat().st_size / 1e6
    peaks = [measure(_build, path, folder / "engine", each, shape)[1] for each in PRECISIONS]
    numbers = " | ".join(f"{n:,.0f}" for n in (weights, 3 * weights + 500, *peaks))
    return f"| {name} | {numbers} |"


def memory(kind: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("resnet18", "vit_base") if kind == "models" else ():
            yield _peaks(name, models.fetch(name), (1, 3, 224, 224), folder)
        if kind == "memory":
            path = _saved(large_models.convolutions(MEMORY_MEGABYTES), folder)
            yield _peaks("3×3 convolutions", path, (1, 512, 32, 32), folder)
            model = large_models.wide(MEMORY_MEGABYTES)
            width = model.graph.initializer[0].dims[0]
            yield _peaks("Four dense layers", _saved(model, folder), (1, width), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*JOBS, "models", "memory"]
    parser.add_argument("jobs", nargs="*", default=names, help=", ".join(names))
    jobs = parser.parse_args().jobs
    if unknown := set(jobs) - set(names):
        parser.error(f"there is no job {min(unknown)!r}. The jobs are: {', '.join(names)}")
    tables = {
        growth: ["Usual size", "Seconds", "At 10×", "Ratio", "Peak MB", "At 10×"],
        memory: ["Peak MB of a build", "Weights", "Bound", "fp32", *PRECISIONS[1:]],
    }
    for rows, columns in tables.items():
        if chosen := [job for job in jobs if (job in JOBS) == (rows is growth)]:
            print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
            for row in (row for job in chosen for row in rows(job)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
