"""An engine as a stage of Ray Data."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import firesteel as fs
from firesteel.extras import require
from firesteel.format import container
from firesteel.format.manifest import TensorSpec
from firesteel.runtime.inputs import reading

Batch = Mapping[str, np.ndarray]


def map_engine(
    dataset: Any,
    engine: fs.Engine | str | os.PathLike[str],
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
    keep: Sequence[str] | None = None,
    operators: Any = None,
    batch_size: int = 64,
    **options: Any,
) -> Any:
    """A dataset with the engine's outputs as new columns. The other keywords are `map_batches`'s.

    The engine travels through Ray's object store, so its file need only be on this machine.
    """
    ray = require("ray", "ray", "a Ray Data stage")
    # Nothing is linked here, as the workers may have a GPU or a processor that this machine lacks.
    image = engine.image if isinstance(engine, fs.Engine) else container.read(engine)
    operators = operators or getattr(engine, "operators", None)
    _columns(inputs, image.manifest.arguments, "inputs")
    _columns(outputs, image.manifest.outputs, "outputs")
    settings = {"inputs": inputs, "outputs": outputs, "keep": keep, "operators": operators}
    return dataset.map_batches(
        EngineStage,
        fn_constructor_args=[ray.put(image.data)],
        fn_constructor_kwargs={**settings, "max_batch": batch_size},
        batch_size=batch_size,
        batch_format="numpy",
        **{"num_cpus": 1, **options},
    )


class EngineStage:
    """A class for `map_batches`. Each worker loads the engine once, for the CPUs that it was given.

    `engine` is a path that every worker can read, an engine, or a reference to either. `inputs` and
    `outputs` map tensors to columns, which by default have the tensors' names; outputs that are not
    in `outputs` are dropped. `keep` has the columns that go on, by default all that no input reads.
    """

    def __init__(
        self,
        engine: Any,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        keep: Sequence[str] | None = None,
        operators: Any = None,
        max_batch: int | None = None,
    ) -> None:
        ray = require("ray", "ray", "a Ray Data stage")
        resources = ray.get_runtime_context().get_assigned_resources()
        self.engine = fs.load(
            ray.get(engine) if isinstance(engine, ray.ObjectRef) else engine,
            device="cuda" if resources.get("GPU") else "cpu",
            threads=max(int(resources.get("CPU", 1)), 1),
            operators=operators,
            copy=True,
        )
        self._stage = Columns(self.engine, inputs, outputs, keep, max_batch)

    def __call__(self, batch: Batch) -> dict[str, np.ndarray]:
        return self._stage(batch)


class Columns:
    """Runs an engine on columns of rows, whatever batch size it was built for."""

    def __init__(
        self,
        engine: fs.Engine,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        keep: Sequence[str] | None = None,
        max_batch: int | None = None,
    ) -> None:
        self._inputs = _columns(None, engine.inputs, "inputs")
        self._inputs |= _columns(inputs, engine.inputs, "inputs")
        self._outputs = _columns(outputs, engine.outputs, "outputs")
        self._keep = [keep] if isinstance(keep, str) else keep
        self._batcher = fs.Batcher(engine, max_batch=max_batch, timeout=0)

    def __call__(self, batch: Batch) -> dict[str, np.ndarray]:
        read = list(self._inputs.values())
        keep = [name for name in batch if name not in read] if self._keep is None else self._keep
        if missing := [name for name in (*read, *keep) if name not in batch]:
            raise fs.InputError(
                f"the dataset has no column {missing[0]!r}, only {list(batch)}. "
                "`inputs` maps the engine's inputs to columns"
            )
        if taken := set(keep) & set(self._outputs.values()):
            raise fs.OptionError(
                f"there is a column {min(taken)!r} already. Rename it in `outputs`"
            )
        return {name: batch[name] for name in keep} | self._results([batch[x] for x in read])

    def _results(self, columns: list[np.ndarray]) -> dict[str, np.ndarray]:
        count = len(columns[0])
        if not any(map(_is_ragged, columns)):
            return self._run(columns, count)
        # Each row is an array of its own. Rows of equal shapes run together.
        rows = [list(map(_dense, row)) for row in zip(*columns, strict=True)]
        groups: dict[tuple[tuple[int, ...], ...], list[int]] = {}
        for n, row in enumerate(rows):
            groups.setdefault(tuple(x.shape for x in row), []).append(n)
        results = {name: np.empty(count, object) for name in self._outputs.values()}
        for members in groups.values():
            stacked = [np.stack(x) for x in zip(*(rows[n] for n in members), strict=True)]
            for name, values in self._run(stacked, len(members)).items():
                for n, value in zip(members, values, strict=True):
                    results[name][n] = value
        return {name: _joined(values) for name, values in results.items()}

    def _run(self, arrays: list[np.ndarray], count: int) -> dict[str, np.ndarray]:
        results, columns = self._batcher.run(arrays), {}
        for name, column in self._outputs.items():
            array = np.asarray(results[name])
            if array.shape[:1] != (count,):
                raise fs.ShapeError(
                    f"output {name!r} has shape {list(array.shape)}, so it is not a column of "
                    f"{count} rows. Name the others in `outputs`"
                )
            # Arrow has none of ml_dtypes' types, and float32 holds them all.
            columns[column] = array.astype(np.float32) if array.dtype.isbuiltin == 2 else array
        return columns


def _columns(
    given: Mapping[str, str] | None, specs: Iterable[TensorSpec], option: str
) -> dict[str, str]:
    names = [spec.name for spec in specs]
    if unknown := [name for name in given or () if name not in names]:
        raise fs.OptionError(f"`{option}` names {unknown[0]!r}, but the {option} are {names}")
    return dict(given or zip(names, names, strict=True))


def _is_ragged(column: np.ndarray) -> bool:
    """Ray gives a column of lists in this form, even if they are all as long."""
    return column.dtype.hasobject and any(isinstance(x, np.ndarray | list) for x in column.flat)


def _dense(cell: Any) -> np.ndarray:
    with reading("a row"):
        array = np.asarray(cell)
        return np.stack(list(map(_dense, array))) if _is_ragged(array) else array


def _joined(rows: np.ndarray) -> np.ndarray:
    """One array if the rows have one shape, and otherwise an array of arrays."""
    return np.stack(list(rows)) if len(set(map(np.shape, rows))) == 1 else rows
