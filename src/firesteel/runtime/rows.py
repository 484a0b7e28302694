"""Which axis of each tensor holds a batch's rows, and how requests become one batch and back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from firesteel.errors import OptionError, ShapeError
from firesteel.format.manifest import Batching, Manifest, PictureSpec, TensorSpec
from firesteel.runtime import buffer, inputs, picture_inputs
from firesteel.runtime.engine import Outputs

Axes: TypeAlias = Mapping[str, int | None]


@dataclass(frozen=True)
class Rows:
    """A request's inputs."""

    arrays: Sequence[np.ndarray]
    count: int = 1  # A request that runs whole counts as one row, so that nothing cuts it.
    key: Hashable = None  # Requests with equal keys can share a run. With None it runs whole.


Part: TypeAlias = tuple[Rows, int, int]
"""A request, and the start and the end of some of its rows."""


class Layout:
    def __init__(
        self, manifest: Manifest, input_axes: Axes, output_axes: Axes, independent: bool | None
    ) -> None:
        self.inputs, self.outputs = manifest.arguments, manifest.outputs
        declared = _declared(self.inputs, input_axes, "input")
        declared |= {
            len(self.inputs) + n: axis
            for n, axis in _declared(self.outputs, output_axes, "output").items()
        }
        specs = self.inputs + self.outputs
        axes = [declared.get(n, 0 if spec.shape else None) for n, spec in enumerate(specs)]
        # Unless the caller names an axis, rows run along the first axis of the first input left.
        if all(axis is None for axis in declared.values()):
            declared |= dict(itertools.islice(((n, 0) for n, a in enumerate(axes) if a == 0), 1))
        proved = [
            batching
            for batching in manifest.batchings
            if all((batching.inputs + batching.outputs)[n] == a for n, a in declared.items())
        ]
        usual = Batching(tuple(axes[: len(self.inputs)]), tuple(axes[len(self.inputs) :]))
        self.axes = next(iter(proved), usual)
        pairs = zip(self.inputs, self.axes.inputs, strict=True)
        bounds = [spec.bounds[axis] for spec, axis in pairs if axis is not None]
        self.least = max((low for low, _ in bounds), default=1)
        self.most = min((math.inf if high is None else high for _, high in bounds), default=0)
        self._has_rows = self.most >= max(self.least, 1)
        if independent is False and not self._has_rows:  # Nothing will be cut, so none are needed.
            self.least, self.most = 1, 1
        elif not bounds:
            raise OptionError("a batcher needs an input that has a batch axis")
        elif not self._has_rows:
            raise OptionError(
                "the inputs differ in size along their batch axes. Give each its own in "
                "`input_axes`, or None if it has no rows"
            )
        # With one row in a run, there is nothing for it to mix with.
        self.is_independent = (
            (bool(proved) or self.most == 1) if independent is None else independent
        )

    def accept(self, given: Any) -> Rows:
        arrays, counts, key = [], set(), list[Hashable]()
        values = inputs.in_order(given, self.inputs)
        for value, spec, axis in zip(values, self.inputs, self.axes.inputs, strict=True):
            if isinstance(spec, PictureSpec):
                x, size = picture_inputs.as_rows(value, spec)
                arrays.append(x)
                counts.add(len(x))
                key.append(size)
                continue
            if not inputs.is_boxed(spec):
                value = buffer.as_tensor(value, f"input {spec.name!r}")
            arrays.append(x := inputs.as_array(value, spec))
            if axis is None:
                key += [x.shape, x.tobytes()]
            else:
                counts.add(x.shape[axis])
                key.append(x.shape[:axis] + x.shape[axis + 1 :])
        # If counts differ, the model may broadcast one. If not, the engine names the rule.
        if len(counts) > 1 or not self._has_rows:
            return Rows(arrays)
        (count,) = counts
        fits = self.least <= count <= self.most
        if not (self.is_independent or fits):
            raise ShapeError(
                f"the request has {count} rows, and the engine takes from {self.least} to "
                f"{self.most}. The model may mix its rows, so to split or pad could change the "
                "answer. If it cannot, pass independent=True"
            )
        can_share = self.is_independent and count > 0 and self.most > 1
        return Rows(arrays) if fits and not can_share else Rows(arrays, count, tuple(key))

    def run(self, run: Callable[[list[Any]], Outputs], parts: Sequence[Part]) -> list[list[Any]]:
        """Each part's outputs, from one run."""
        first = parts[0][0]
        pairs = zip(first.arrays, self.inputs, strict=True)
        batch = [x[()] if inputs.is_boxed(spec) else x for x, spec in pairs]
        if first.key is None:
            return [list(run(batch).values())]
        edges = list(itertools.accumulate((stop - start for _, start, stop in parts), initial=0))
        size = max(edges[-1], self.least)
        for n, axis in enumerate(self.axes.inputs):
            if axis is not None:
                cuts = [_cut(rows.arrays[n], axis, *ends) for rows, *ends in parts]
                batch[n] = _stacked(cuts, axis, size)
        outputs = list(run(batch).values())
        for spec, axis, x in zip(self.outputs, self.axes.outputs, outputs, strict=True):
            if axis is not None and x.shape[axis] != size:
                raise ShapeError(
                    f"output {spec.name!r} has {x.shape[axis]} along axis {axis}, for {size} rows. "
                    "Give its batch axis in `output_axes`"
                )
        if len(parts) == 1 and size == edges[-1]:
            return [outputs]
        return [
            [_own(x, axis, *ends) for x, axis in zip(outputs, self.axes.outputs, strict=True)]
            for ends in itertools.pairwise(edges)
        ]

    def joined(self, results: Sequence[Sequence[Any]]) -> Outputs:
        """A request's outputs, from those of its parts."""
        outputs = {}
        columns = zip(*results, strict=True)
        for spec, axis, parts in zip(self.outputs, self.axes.outputs, columns, strict=True):
            if len(parts) == 1 or (axis is None and all(_same(x, parts[0]) for x in parts)):
                outputs[spec.name] = parts[0]
            elif axis is None:
                raise ShapeError(
                    f"output {spec.name!r} has no batch axis, but differs between the "
                    f"{len(parts)} runs that this request took. Send fewer rows at a time"
                )
            elif len({x.shape[:axis] + x.shape[axis + 1 :] for x in parts}) == 1:
                outputs[spec.name] = np.concatenate(parts, axis)
            else:
                raise ShapeError(f"output {spec.name!r} has another shape in each batch")
        return outputs


def _declared(specs: Sequence[TensorSpec], axes: Axes, role: str) -> dict[int, int | None]:
    if not isinstance(axes, Mapping):
        raise OptionError(f"`{role}_axes` goes by name, as in {{'x': 1}}, unlike {axes!r}")
    numbers = {spec.name: n for n, spec in enumerate(specs)}
    found: dict[int, int | None] = {}
    for name, axis in axes.items():
        if name not in numbers:
            raise OptionError(f"`{role}_axes` names {name!r}, but the {role}s are {list(numbers)}")
        rank = len(specs[numbers[name]].shape)
        if axis is not None and axis not in range(-rank, rank):
            raise OptionError(f"{role} {name!r} has rank {rank}, so it has no axis {axis!r}")
        found[numbers[name]] = None if axis is None else int(axis) % rank
    return found


def _cut(array: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    return array[(*[slice(None)] * axis, slice(start, stop))]


def _same(one: Any, other: Any) -> bool:
    """Whether two outputs are equal, NaNs too. Either may be a sequence."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    one, other = np.asarray(one), np.asarray(other)
    return np.array_equal(one, other, equal_nan=not one.dtype.hasobject)


def _own(output: Any, axis: int | None, start: int, stop: int) -> Any:
    """A copy, so that no request can change another's answer or keep its memory alive."""
    if axis is not None:
        return _cut(output, axis, start, stop).copy()
    return output.copy() if isinstance(output, np.ndarray | list) else output


def _stacked(arrays: list[np.ndarray], axis: int, size: int) -> np.ndarray:
    """Padding repeats a real row, as the model might refuse a zero as an index or a divisor."""
    first = max(arrays, key=lambda x: x.shape[axis])
    if (missing := size - sum(x.shape[axis] for x in arrays)) and not first.shape[axis]:
        return np.zeros((*first.shape[:axis], size, *first.shape[axis + 1 :]), first.dtype)
    padding = [_cut(first, axis, 0, 1).repeat(missing, axis)] if missing else []
    return np.concatenate(arrays + padding, axis) if padding or len(arrays) > 1 else first
