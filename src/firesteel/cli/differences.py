"""How far one output is from a reference's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel.tensor_files import flattened


@dataclass(frozen=True)
class Difference:
    name: str
    shape: tuple[int, ...]
    absolute: float = math.inf
    # The largest difference over the reference's largest finite magnitude.
    relative: float = math.inf
    # What no tolerance excuses.
    fault: str = ""


def differences(name: str, actual: Any, expected: Any) -> Iterator[Difference]:
    """One for each array of an output: a sequence has several."""
    ours, theirs = dict(flattened(name, actual)), dict(flattened(name, expected))
    if ours.keys() != theirs.keys():
        yield Difference(name, (), fault=f"{len(ours)} arrays, and the reference has {len(theirs)}")
    elif not ours:
        yield Difference(name, (), 0, 0)
    else:
        yield from (_difference(key, ours[key], theirs[key]) for key in ours)


def _difference(name: str, actual: np.ndarray, expected: np.ndarray) -> Difference:
    shape = actual.shape
    if shape != expected.shape:
        return Difference(name, shape, fault=f"the reference has shape {list(expected.shape)}")
    if actual.dtype.kind != "f":
        if expected.dtype.kind == "f":  # The engine was asked for another type than the model's.
            expected = expected != 0 if actual.dtype.kind == "b" else np.trunc(expected)
        if wrong := np.count_nonzero(actual != expected):
            return Difference(name, shape, fault=f"{wrong} of {actual.size} values differ")
        return Difference(name, shape, 0, 0)
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    if wrong := np.count_nonzero(~finite & ~is_same):
        return Difference(name, shape, fault=f"NaN or infinity differs in {wrong} of {ours.size}")
    absolute = float(np.abs(ours[finite] - theirs[finite]).max(initial=0))
    scale = float(np.abs(theirs[finite]).max(initial=0))
    return Difference(name, shape, absolute, absolute / (scale or 1))
