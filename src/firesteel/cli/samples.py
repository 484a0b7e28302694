"""Inputs to measure with: the user's, and made-up ones for the rest, the same on every call."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import firesteel as fs
from firesteel.cli import free_sizes, terminal, values
from firesteel.format.manifest import PictureSpec, TensorSpec
from firesteel.runtime.inputs import as_array
from firesteel.runtime.picture_inputs import dense_shape

# Integers are mostly rows of a table. Smaller ones are tried if the model refuses these.
_INDEX_LIMITS = (100, 2, 1)
# A rule inside a branch or a loop shows only in a run.
_MOST_RUNS = 50


@dataclass(frozen=True)
class Sample:
    made_up: list[str]
    inputs: dict[str, Any]
    outputs: dict[str, Any]

    def report(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "shape": list(getattr(x, "shape", ())), "made_up": name in self.made_up}
            for name, x in self.inputs.items()
        ]

    def show(self) -> None:
        rows = [
            (each["name"], each["shape"], "made up" if each["made_up"] else "given")
            for each in self.report()
        ]
        terminal.show_section("Inputs", rows)


def conditions(engine: fs.Engine, sample: Sample) -> dict[str, Any]:
    """What a measurement was made on."""
    return {
        "target": engine.program.target,
        "device": engine.device.name,
        "threads": engine.threads,
        "inputs": sample.report(),
    }


def conditions_text(report: Mapping[str, Any]) -> str:
    threads = terminal.counted(report["threads"], "thread")
    return f"{report['device']} ({report['target']}), {threads}"


def sample(
    engine: fs.Engine, assignments: Iterable[values.Assignment], sizes: Mapping[str, int]
) -> Sample:
    """A full set of inputs, on which the engine has run once."""
    specs = {spec.name: spec for spec in engine.inputs}
    given = values.given_inputs(assignments, engine.inputs)
    shaped: dict[str, Any] = {}
    for name, value in given.items():
        if name not in specs:
            raise fs.InputError(f"there is no input {name!r}. The inputs are {list(specs)}")
        if isinstance(spec := specs[name], PictureSpec):
            shaped[name] = np.broadcast_to(0, dense_shape(value, spec))
        else:  # Converted here, so that no measurement includes it.
            shaped[name] = given[name] = as_array(value, spec) if _is_tensor(spec) else value
    missing = [name for name in specs if name not in given]
    refusal = None
    for found in itertools.islice(free_sizes.candidates(engine, sizes, shaped), _MOST_RUNS):
        shapes = dict(zip(specs, found, strict=True))
        try:
            return Sample(missing, *_first_run(engine, given, shapes))
        except (fs.DataError, fs.ShapeError) as error:
            if not missing:
                raise
            made_up = ", ".join(f"{name!r} {list(shapes[name])}" for name in missing)
            advice = f"these were made up: {made_up}. Use --input or --size"
            refusal = refusal or type(error)(f"{error} ({advice})")
    assert refusal is not None
    raise refusal


def _first_run(
    engine: fs.Engine, given: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    def attempt(limit: int) -> tuple[dict[str, Any], dict[str, Any]]:
        random = np.random.default_rng(0)
        inputs = {
            x.name: given[x.name] if x.name in given else _made_up(x, shapes, limit, random)
            for x in engine.inputs
        }
        return inputs, engine.run(inputs)

    for limit in _INDEX_LIMITS[:-1]:
        with contextlib.suppress(fs.DataError):
            return attempt(limit)
    return attempt(_INDEX_LIMITS[-1])


def _is_tensor(spec: TensorSpec) -> bool:
    return bool(spec.shape) or not spec.dtype.hasobject


def _made_up(
    spec: TensorSpec, shapes: Mapping[str, Sequence[int]], limit: int, random: np.random.Generator
) -> np.ndarray:
    """Exporters' names for inputs say which values would be valid, and would cause all the work."""
    shape, dtype = shapes[spec.name], spec.dtype
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", spec.name).lower()))
    if not _is_tensor(spec):
        raise fs.InputError(f"cannot make up {spec.name!r}, which is no tensor. Use --input")
    made: Any
    try:
        if dtype.hasobject:
            made = "text"
        elif "mask" in words:
            made = 1
        elif "float" in dtype.name:
            made = random.random(shape, np.float32)  # Positive, so that roots and logs are finite.
        elif dtype.kind == "b":
            made = random.random(shape) < 0.5 if np.prod(shape) > 1 else False
        elif dtype.itemsize == 1 and limit == _INDEX_LIMITS[0]:
            made = random.integers(0, 256, shape, np.uint8)
        elif words & {"type", "types", "segment"}:
            made = 0
        elif words & {"position", "positions"} and shape:
            made = np.arange(shape[-1])
        elif words & {"len", "lens", "length", "lengths"}:
            made = next((each[1] for each in shapes.values() if len(each) > 1), 1)
        elif words & {"sr", "rate"}:
            made = 16000
        else:
            made = random.integers(0, limit, shape) if np.prod(shape) > 1 else min(1, limit - 1)
        return np.broadcast_to(made, shape).astype(dtype, order="C")
    except ValueError as error:
        raise fs.OutOfMemoryError(f"input {spec.name!r} cannot be as large as {shape}") from error
