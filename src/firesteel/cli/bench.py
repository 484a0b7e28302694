"""`firesteel bench`."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

import firesteel as fs
from firesteel.cli import free_sizes, operators, options, samples, terminal, timing, values

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def command(
    path: options.EnginePath,
    inputs: options.Inputs = None,
    sizes: options.SizesOrShapes = None,
    batch: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Repeat the inputs' rows until a run has this many. "
            "An engine of another batch size gets them through a Batcher.",
        ),
    ] = None,
    streams: Annotated[
        int, typer.Option(metavar="N", min=1, max=10_000, help="How many runs are in flight.")
    ] = 1,
    device: options.Device = None,
    threads: options.Threads = None,
    operator_files: options.Operators = None,
    duration: options.Duration = 3,
    as_json: options.Json = False,
) -> None:
    """Measure an engine's throughput and latency. Inputs that are not given are made up."""
    options.check_amount("--duration", duration)
    assignments = list(map(values.assignment, inputs or ()))
    engine = fs.load(path, device=device, threads=threads, operators=operators.load(operator_files))
    sample = samples.sample(engine, assignments, free_sizes.asked(sizes, engine.inputs))
    runner = engine
    if batch is not None:
        sample = dataclasses.replace(sample, inputs=_with_rows(engine, sample.inputs, batch))
        runner = _runner(engine, sample.inputs)
    _measure(runner, sample.inputs, streams, duration * timing.WARM_UP)
    start = time.perf_counter()
    latencies = _measure(runner, sample.inputs, streams, duration)
    seconds = time.perf_counter() - start
    latency = {name: float(np.percentile(latencies, p)) for name, p in _PERCENTILES.items()}
    latency["mean"] = float(np.mean(latencies))
    report = {
        **samples.conditions(engine, sample),
        "streams": streams,
        "batch": batch,
        "uses_batcher": runner is not engine,
        "runs": len(latencies),
        "seconds": seconds,
        "runs_per_second": len(latencies) / seconds,
        "samples_per_second": batch and batch * len(latencies) / seconds,
        "latency_ms": {name: 1e3 * value for name, value in latency.items()},
    }
    if as_json:
        terminal.show_json(report)
    else:
        _show(report, sample)


def _with_rows(engine: "fs.Engine", inputs: dict[str, Any], rows: int) -> dict[str, Any]:
    axes = _batch_axes(engine)
    if all(axis is None for axis in axes):
        raise fs.OptionError("--batch needs an input that has rows, and the engine has none")
    repeated = dict(inputs)
    for (name, x), axis in zip(inputs.items(), axes, strict=True):
        if axis is not None:
            try:
                repeated[name] = np.take(x, np.arange(rows) % max(x.shape[axis], 1), axis)
            except (IndexError, ValueError) as error:
                raise fs.OptionError(f"input {name!r} cannot get {rows} rows: {error}") from error
    return repeated


def _batch_axes(engine: "fs.Engine") -> Sequence[int | None]:
    """Those that the compiler proved, or else each first axis that is as long as the first's."""
    if batchings := engine.image.manifest.batchings:
        return batchings[0].inputs
    first = next((spec.shape[:1] for spec in engine.inputs if spec.shape), None)
    return [0 if spec.shape[:1] == first else None for spec in engine.inputs]


def _runner(engine: "fs.Engine", inputs: dict[str, Any]) -> Any:
    """The engine, or a batcher if the engine does not take that many rows."""
    try:
        engine.infer_shapes(inputs)
    except fs.ShapeError:
        return fs.Batcher(engine, timeout=0)
    return engine


def _measure(runner: Any, inputs: dict[str, Any], count: int, seconds: float) -> Sequence[float]:
    if count == 1:
        return timing.in_turn(lambda: runner.run(inputs), seconds)
    if not isinstance(runner, fs.Engine):  # A batcher takes no stream.
        return timing.in_flight(lambda _: runner.submit(inputs), count, seconds)
    streams = [fs.Stream() for _ in range(count)]
    return timing.in_flight(lambda n: runner.submit(inputs, stream=streams[n]), count, seconds)


def _show(report: dict[str, Any], sample: samples.Sample) -> None:
    sample.show()
    how = [
        samples.conditions_text(report),
        terminal.counted(report["streams"], "stream"),
        *(["through a Batcher"] if report["uses_batcher"] else []),
    ]
    runs = terminal.counted(report["runs"], "run")
    terminal.show(f"{runs} in {report['seconds']:.2f} s on {', '.join(how)}")
    rows = f", {report['samples_per_second']:,.2f} samples/s" if report["batch"] else ""
    terminal.show(f"Throughput: {report['runs_per_second']:,.2f} runs/s{rows}")
    latency = report["latency_ms"]
    times = [terminal.time_text(value / 1e3) for value in latency.values()]
    terminal.show_section("Latency", [list(latency), times], ">" * len(times))
