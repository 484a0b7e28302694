"""Printing. Names come from files, so all text goes through `printable`."""

import contextlib
import json
import math
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from firesteel.printing import printable


def show(line: object = "") -> None:
    print(printable(line))


def show_table(rows: Iterable[Sequence[object]], align: str = "", indent: int = 0) -> None:
    """Columns, with `<` or `>` in `align` for each. No cell is cut or wrapped, so grep works."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for cell, width, side in zip(row, widths, align.ljust(len(row)), strict=True):
            gap = " " * (width - _width(cell))
            padded.append(gap + cell if side == ">" else cell + gap)
        print(" " * indent + "  ".join(padded).rstrip())


def show_section(title: str, rows: Sequence[Sequence[object]], align: str = "") -> None:
    show(title if rows else f"{title}: none")
    show_table(rows, align, indent=2)


def show_json(report: Any) -> None:
    print(json.dumps(_finite(report), indent=2))


def _finite(item: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_finite, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def byte_text(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def time_text(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / scale:.2f} {unit}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A function that hears a stage, how much is done and the total. Only a terminal shows them."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description:<18}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("starting")
        # A task that reaches its total stops its clock and its spinner for good.
        yield lambda stage, done, total: bar.update(
            task, description=stage, completed=min(99, 100 * done / max(total, 1))
        )
