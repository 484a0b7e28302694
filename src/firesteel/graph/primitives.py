"""The primitives that have an index-level meaning, and so fuse by composition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel import dtypes, symbolic
from firesteel.dtypes import DType
from firesteel.graph import functions, terms
from firesteel.graph.core import VALUE, Failure, Primitive, Read, Sizes, Type, Value
from firesteel.graph.terms import Term
from firesteel.symbolic import Dim, Shape


def concrete(shape: Sequence[Dim], sizes: Sizes) -> tuple[int, ...]:
    return tuple(int(symbolic.evaluate(dim, sizes)) for dim in shape)


def _on_grid(dims: Sequence[Dim], shape: Shape, sizes: Sizes) -> list[np.ndarray]:
    """Evaluate expressions over the axes of `shape`, at every position."""
    extents = concrete(shape, sizes)
    grid = np.indices(extents, sparse=True)
    known = {**sizes, **dict(zip(symbolic.axes(shape), grid, strict=True))}
    return [np.broadcast_to(symbolic.evaluate(dim, known), extents) for dim in dims]


def _at(dims: Sequence[Dim], shape: Shape, position: Shape) -> Shape:
    changes = dict(zip(symbolic.axes(shape), position, strict=True))
    return tuple(symbolic.substitute(dim, changes) for dim in dims)


@dataclass(frozen=True)
class Map(Primitive):
    """A scalar function of operands that all have one shape."""

    function: str
    dtype: DType

    def infer(self, *inputs: Value) -> Sequence[Type]:
        assert all(x.shape == inputs[0].shape for x in inputs), "operands differ in shape"
        return [(self.dtype, inputs[0].shape)]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [functions.compute(self.function, self.dtype, list(inputs))]

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        operands = [read(n, position) for n in range(len(result.operands))]
        return terms.apply(self.function, self.dtype, *operands)


@dataclass(frozen=True)
class View(Primitive):
    """The input's element at `index`, which is an expression over `symbolic.axes(shape)`.

    This one primitive is reshape, transpose, slice, broadcast, flip, tile and sliding windows.
    """

    shape: Shape
    index: Shape

    def at(self, position: Shape) -> Shape:
        return _at(self.index, self.shape, position)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        assert len(self.index) == inputs[0].rank, "the index and the input differ in rank"
        return [(inputs[0].dtype, self.shape)]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (x,) = inputs
        shape = concrete(self.shape, sizes)
        if 0 in shape:
            return [np.empty(shape, x.dtype)]
        for is_dense in (False, True):
            array = np.require(x, requirements="C") if is_dense else x
            offset = sum(i * step for i, step in zip(self.index, array.strides, strict=True))
            if form := symbolic.affine(offset, symbolic.axes(self.shape)):
                known = {**sizes, **dict.fromkeys(symbolic.axes(self.shape), 0)}
                first: Any = (*(slice(i, i + 1) for i in concrete(self.index, known)), ...)
                corner = array[first]
                strided = np.lib.stride_tricks.as_strided
                # That function cannot describe ml_dtypes' types.
                raw = corner if x.dtype.hasobject else corner.view(f"u{x.itemsize}")
                return [strided(raw, shape, concrete(form[1], sizes)).view(x.dtype)]
        return [x[tuple(_on_grid(self.index, self.shape, sizes))]]

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        return read(0, self.at(position))


@dataclass(frozen=True)
class Iota(Primitive):
    """The value of an expression over `symbolic.axes(shape)`: a range, a mask, a size."""

    shape: Shape
    expression: Dim
    dtype: DType

    def at(self, position: Shape) -> Dim:
        return _at([self.expression], self.shape, position)[0]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(self.dtype, self.shape)]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [_on_grid([self.expression], self.shape, sizes)[0].astype(self.dtype)]

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        return terms.integer(self.at(position), self.dtype)


@dataclass(frozen=True)
class Table(Primitive):
    """A small integer or boolean tensor with an expression for each element, such as a shape."""

    shape: tuple[int, ...]
    entries: tuple[Dim, ...]
    dtype: DType

    def infer(self, *inputs: Value) -> Sequence[Type]:
        assert len(self.entries) == symbolic.product(self.shape), "wrong number of entries"
        return [(self.dtype, self.shape)]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        entries = np.array(concrete(self.entries, sizes), np.int64)
        return [entries.astype(self.dtype).reshape(self.shape)]

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        offset, entry = symbolic.flatten(position, self.shape), self.entries[0]
        for n, other in enumerate(self.entries[1:], 1):
            entry = symbolic.select(symbolic.equal(offset, n), other, entry)
        return terms.integer(entry, self.dtype)


@dataclass(frozen=True)
class Pad(Primitive):
    """The first input, with the second (a scalar) around it. No amount is negative."""

    before: Shape
    after: Shape

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x, fill = inputs
        assert fill.type == (x.dtype, ()), "the fill is not a scalar of the input's type"
        return [(x.dtype, tuple(map(sum, zip(self.before, x.shape, self.after, strict=True))))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, fill = inputs
        before, after = concrete(self.before, sizes), concrete(self.after, sizes)
        result = np.full(np.add(np.add(before, x.shape), after), fill, x.dtype)
        result[tuple(slice(b, b + n) for b, n in zip(before, x.shape, strict=True))] = x
        return [result]

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        inner = tuple(at - before for at, before in zip(position, self.before, strict=True))
        inside: Dim = 1
        extents = result.operands[0].shape
        for at, extent, before, after in zip(inner, extents, self.before, self.after, strict=True):
            inside *= symbolic.at_least(at, 0) if before != 0 else 1
            inside *= symbolic.at_least(extent - 1, at) if after != 0 else 1
        return terms.masked(inside, read(0, inner), read(1, ()))


@dataclass(frozen=True)
class Gather(Primitive):
    """NumPy's `x[i, j, ...]`: one int64 index for each axis, all of one shape and in range."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x, *indices = inputs
        assert len(indices) == x.rank > 0, "there is not one index for each axis"
        assert all(i.type == (dtypes.INT64, indices[0].shape) for i in indices), "bad indices"
        return [(x.dtype, indices[0].shape)]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.asarray(inputs[0][tuple(inputs[1:])])]

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        rank = result.operands[0].rank
        picks = [read(1 + axis, position) for axis in range(rank)]
        return read(0, tuple(map(terms.pick, range(rank))), *picks)


@dataclass(frozen=True)
class Check(Primitive):
    """The first input, an integer. The run fails if the second is false anywhere."""

    failure: Failure

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x, valid = inputs
        assert valid.type == (dtypes.BOOL, x.shape), "the condition does not match the input"
        return [x.type]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, valid = inputs
        if not valid.all():
            raise self.failure.exception({**sizes, VALUE: int(x[~valid][0])})
        return [x]

    def element(self, result: Value, position: Shape, read: Read) -> Term:
        details = self.failure.details
        return terms.checked(read(0, position), read(1, position), details, self.failure)


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combine elements along some axes, which the result lacks. The order is not specified."""

    function: str
    axes: tuple[int, ...]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (x,) = inputs
        assert self.function in functions.REDUCTIONS and list(self.axes) == sorted(set(self.axes))
        return [(x.dtype, tuple(n for axis, n in enumerate(x.shape) if axis not in self.axes))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        (x,) = inputs
        combine: Any = functions.FUNCTIONS[self.function].compute
        wide = dtypes.FLOAT64 if dtypes.is_float(x.dtype) else x.dtype
        first = functions.identity(self.function, x.dtype)
        total = combine.reduce(x.astype(wide), self.axes, wide, initial=first)
        return [np.asarray(total).astype(x.dtype)]

    def source_position(self, position: Shape, columns: Shape) -> Shape:
        """Where the input is read, given an index for each reduced axis."""
        merged = list(position)
        for axis, column in zip(self.axes, columns, strict=True):
            merged.insert(axis, column)
        return tuple(merged)


@dataclass(frozen=True)
class Concat(Primitive):
    """Each input is computed straight into its part of the result."""

    axis: int

    def infer(self, *inputs: Value) -> Sequence[Type]:
        others = {(x.dtype, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in inputs}
        assert len(others) == 1, "the inputs differ off the axis"
        ((dtype, before, after),) = others
        return [(dtype, (*before, sum(x.shape[self.axis] for x in inputs), *after))]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        return [np.concatenate(inputs, self.axis)]


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of `x` after `x[i, j, ...] = updates`, in row-major order of the updates.

    The inputs are `x`, the updates, and indices as for `Gather`. With a function, each update is
    combined with the element that is there.
    """

    function: str | None = None

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x, updates, *indices = inputs
        assert [updates.type] == Gather().infer(x, *indices), "the updates do not match"
        return [x.type]

    def evaluate(self, sizes: Sizes, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        x, updates, *indices = inputs
        result, place = x.copy(), tuple(i.ravel() for i in indices)
        if self.function is None:
            result[place] = updates.ravel()
        else:
            combine: Any = functions.FUNCTIONS[self.function].compute
            combine.at(result, place, updates.ravel())
        return [result]
