"""The stages that write results to files."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from firesteel.errors import FileError, InputError
from firesteel.pipeline.queues import Port
from firesteel.pipeline.stages import Item, Items


@contextmanager
def creating(path: Path) -> Iterator[None]:
    """Make the folder for a file, and name the file in any failure to write it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise FileError(f"cannot write {str(path)!r}: {error.strerror}") from error


def write_file(item: Item, folder: Path, ending: str) -> Item:
    """A name keeps its own ending too, so that "a.png" and "a.jpg" do not become one file."""
    if not isinstance(item.value, bytes | bytearray | memoryview | str):
        kind = type(item.value).__name__
        raise InputError(f"`write` takes bytes or text, not a {kind}. For pictures, `encode` first")
    path = folder / (item.short_name.removesuffix(ending) + ending)
    if os.path.realpath(path) == os.path.realpath(item.name):
        raise FileError(f"{str(path)!r} is the file that was read. Write to another folder")
    with creating(path):
        path.write_bytes(item.value.encode() if isinstance(item.value, str) else item.value)
    return item.holding(path)


def lines(port: Port, path: Path) -> Items:
    with creating(path), path.open("w", encoding="utf-8") as file:
        for item in port:
            if item.is_live:
                print(json.dumps({"name": item.name, "value": _plain(item.value)}), file=file)
            yield item


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int | str | os.PathLike | None):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise InputError(f"`write_lines` cannot write a {type(value).__name__} as JSON")
