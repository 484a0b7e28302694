"""`firesteel profile`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

import firesteel as fs
from firesteel.cli import (
    description,
    free_sizes,
    operators,
    options,
    samples,
    terminal,
    timing,
    values,
)
from firesteel.cli.destinations import check_destination
from firesteel.runtime.limits import Limits
from firesteel.runtime.profiler import Timing

# Perfetto is slow with many more, and they would show the same run again.
_TIMELINE_EVENTS = 100_000


def command(
    path: options.EnginePath,
    inputs: options.Inputs = None,
    sizes: options.SizesOrShapes = None,
    device: options.Device = None,
    threads: options.Threads = None,
    operator_files: options.Operators = None,
    duration: options.Duration = 2,
    top: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many rows each table has. 0 is for all.")
    ] = 20,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline that Perfetto opens.")
    ] = None,
    measures_limits: Annotated[
        bool,
        typer.Option(
            "--limits/--no-limits",
            help="Measure the CPU's compute and memory limits, which takes 512 MiB for a moment.",
        ),
    ] = True,
    as_json: options.Json = False,
) -> None:
    """Show the time of each kernel and each layer. Inputs that are not given are made up."""
    options.check_amount("--duration", duration)
    assignments = list(map(values.assignment, inputs or ()))
    if timeline:
        check_destination(timeline, [path, *values.paths(assignments)])
    engine = fs.load(path, device=device, threads=threads, operators=operators.load(operator_files))
    sample = samples.sample(engine, assignments, free_sizes.asked(sizes, engine.inputs))
    timing.in_turn(lambda: engine.run(sample.inputs), duration * timing.WARM_UP)
    with fs.Profiler(max_events=_TIMELINE_EVENTS if timeline else 0) as profiler:
        latencies = timing.in_turn(lambda: engine.run(sample.inputs), duration)
    if timeline:
        profiler.save_timeline(timeline)
    limits = engine.measure_limits() if measures_limits else None
    runs, kernels = len(latencies), profiler.kernels()
    total = sum(row.total for row in kernels)
    report = {
        **samples.conditions(engine, sample),
        "runs": runs,
        "run_ms": 1e3 * sum(latencies) / runs,
        "kernel_ms": 1e3 * total / runs,
        "limits": limits and dataclasses.asdict(limits),
        "kernels": [_row(row, runs, total, limits) for row in kernels],
        "layers": [_row(row, runs, total, limits) for row in profiler.layers()],
    }
    if as_json:
        terminal.show_json(report)
        return
    sample.show()
    terminal.show(
        f"{terminal.counted(runs, 'run')} on {samples.conditions_text(report)}: "
        f"{_time(report['run_ms'])} each, of which {_time(report['kernel_ms'])} in kernels"
    )
    if limits:
        terminal.show(
            f"Limits: {limits.operations_per_second / 1e9:.0f} GFLOP/s, "
            f"{terminal.byte_text(limits.bytes_per_second)}/s from memory"
        )
    sizes_used = free_sizes.within(engine.inputs, sample.inputs)
    kernel_rows = [
        x | {"detail": free_sizes.filled_in(x["detail"], sizes_used)} for x in report["kernels"]
    ]
    _show_rows("Kernels", ("Result", "Kernel"), kernel_rows, top)
    _show_rows("Layers", ("Operators", "Layers"), report["layers"], top)


def _row(row: Timing, runs: int, total: float, limits: Limits | None) -> dict[str, Any]:
    bound, reached = limits.share(row.operations, row.bytes, row.total) if limits else (None, None)
    return {
        "name": row.name,
        "detail": row.detail,
        "calls_per_run": row.calls / runs,
        "share": row.total / (total or 1),
        "ms_per_run": 1e3 * row.total / runs,
        "mean_ms": 1e3 * row.mean,
        "min_ms": 1e3 * row.minimum,
        "max_ms": 1e3 * row.maximum,
        "operations_per_run": row.operations / runs,
        "bytes_per_run": row.bytes / runs,
        "limit": bound,
        "share_of_limit": reached,
    }


def _time(milliseconds: float) -> str:
    return terminal.time_text(milliseconds / 1e3)


def _show_rows(title: str, headings: tuple[str, str], rows: list[dict[str, Any]], top: int) -> None:
    shown, rest = rows[: top or None], rows[top or len(rows) :]
    table = [
        (
            f"{row['share']:.1%}",
            _time(row["ms_per_run"]),
            f"{row['calls_per_run']:g}",
            *(_time(row[key]) for key in ("mean_ms", "min_ms", "max_ms")),
            f"{row['share_of_limit']:.0%} {row['limit']:<7}" if row["limit"] else "-",
            description.brief(row["detail"], 40),
            description.brief(row["name"], 80),
        )
        for row in shown
    ]
    heading = ("Share", "Per run", "Calls", "Mean", "Min", "Max", "Of the limit", *headings)
    terminal.show_section(title, [heading, *table] if table else [], ">>>>>>>")
    if rest:
        share = sum(row["share"] for row in rest)
        terminal.show(f"  and {len(rest)} more, with {share:.1%} of the time. --top 0 shows all")
