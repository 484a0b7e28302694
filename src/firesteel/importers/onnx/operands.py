"""Operands that many operators share: axes and bounds.

Axes may be known only at run time. The result's rank is still certain, so each axis gets a
condition for "it is listed", and sizes select on those. Constant axes make them all 0 or 1.
"""

from collections.abc import Sequence

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value, builder
from firesteel.graph.core import VALUE
from firesteel.importers.onnx import strings
from firesteel.importers.onnx.refusals import invalid
from firesteel.importers.onnx.registry import supported
from firesteel.symbolic import MAX_SIZE, Dim


def literal(data: np.ndarray, name: str = "") -> Value:
    """A tensor whose contents are in the model."""
    if supported(data.dtype) == dtypes.OBJECT:
        return strings.constant(data)
    return ops.constant(data, name=name)


def clamped(x: Value | Sequence[int], low: int = -MAX_SIZE) -> list[Dim]:
    """Integers for which anything past the largest size means the same, such as a slice's ends."""
    known = ops.known_sizes(x) if isinstance(x, Value) else list(x)
    if known is not None:
        return [min(max(n, low), MAX_SIZE) if isinstance(n, int) else n for n in known]
    assert isinstance(x, Value)
    return ops.to_sizes(ops.clip(ops.cast(x, dtypes.INT64), low, MAX_SIZE), low)


def axis_list(axes: Value | Sequence[int], rank: int) -> list[Dim]:
    """Distinct axes from 0 to `rank - 1`."""
    builder.check_rank(rank)
    if isinstance(axes, Value) and ops.known_sizes(axes) is None:
        valid = (axes >= -rank) & (axes < rank)
        axes = ops.check(axes, valid, "there is no axis ", VALUE, f" at rank {rank}")
        axes = ops.where(axes < 0, axes + rank, axes)
    given = ops.to_sizes(axes, 0, max(rank - 1, 0), 0) if isinstance(axes, Value) else axes
    if len(given) > rank:
        raise invalid(f"{len(given)} axes are listed at rank {rank}")
    found: list[Dim] = []
    for axis in given:
        inside = symbolic.at_least(axis, -rank) * symbolic.at_least(rank - 1, axis)
        ops.require(inside, "there is no axis ", axis, f" at rank {rank}")
        axis = symbolic.select(symbolic.at_least(axis, 0), axis, axis + rank)
        for other in found:
            ops.require(1 - symbolic.equal(axis, other), "axis ", axis, " is listed twice")
        found.append(axis)
    return found


def pick(keys: Sequence[Dim], values: Sequence[Dim], key: Dim, default: Dim) -> Dim:
    """The value whose key is `key`."""
    for candidate, value in zip(keys, values, strict=True):
        default = symbolic.select(symbolic.equal(candidate, key), value, default)
    return default


def listed(axes: Sequence[Dim], rank: int) -> list[Dim]:
    """For each axis, the condition that it is one of `axes`."""
    return [pick(axes, [1] * len(axes), axis, 0) for axis in range(rank)]


def _places_without(axes: Sequence[Dim], rank: int) -> list[Dim]:
    """Where each axis ends up once `axes` are removed, or -1 for those."""
    gone = listed(axes, rank)
    return [symbolic.select(gone[axis], -1, axis - sum(gone[:axis])) for axis in range(rank)]


def squeeze(x: Value, axes: Sequence[Dim]) -> Value:
    if len(fixed := [axis for axis in axes if isinstance(axis, int)]) == len(axes):
        return ops.squeeze(x, fixed)
    for axis in axes:
        size = pick(range(x.rank), x.shape, axis, 1)
        ops.require(symbolic.equal(size, 1), "cannot remove axis ", axis, ", of size ", size)
    places = _places_without(axes, x.rank)
    shape = [ops.opaque(pick(places, x.shape, place, 1)) for place in range(x.rank - len(axes))]
    return ops.view(x, shape, [pick(range(len(shape)), symbolic.axes(shape), p, 0) for p in places])


def unsqueeze(x: Value, axes: Sequence[Dim]) -> Value:
    if len(fixed := [axis for axis in axes if isinstance(axis, int)]) == len(axes):
        return ops.unsqueeze(x, fixed)
    places = _places_without(axes, x.rank + len(axes))
    shape = [ops.opaque(pick(range(x.rank), x.shape, place, 1)) for place in places]
    return ops.view(x, shape, [pick(places, symbolic.axes(shape), a, 0) for a in range(x.rank)])


def per_channel(x: Value, rank: int) -> Value:
    """Align `x` with axis 1 of a tensor of this rank."""
    return ops.unsqueeze(x, range(x.rank, rank - 1))
