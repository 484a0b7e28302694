"""Prove along which axes a model keeps its rows apart, so that requests can share a run.

The proof goes backward from the outputs. Of each value it claims either that row `b` of it is made
from row `b` of the inputs, in a way that depends neither on `b` nor on how many rows there are, or
that it has nothing to do with rows at all. Each primitive turns the claim on its result into claims
on its operands. What cannot be proved counts as mixing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from firesteel import symbolic
from firesteel.format.manifest import Batching
from firesteel.graph import Graph, Node, Value
from firesteel.graph.control import Bind, If, Loop
from firesteel.graph.primitives import Check, Concat, Gather, Iota, Map, Pad, Reduce, View, concrete
from firesteel.graph.products import Attention, Conv, MatMul
from firesteel.graph.serial import Scan, Sort
from firesteel.ops.projections import BlockMatMul
from firesteel.ops.sizes import formula
from firesteel.ops.views import broadcast_stride
from firesteel.symbolic import Dim, Shape, Symbol
from firesteel.symbolic.expressions import divide


@dataclass(frozen=True)
class _Rows:
    """Position `i` along `axis` belongs to row `i // inner % count`, as after a reshape."""

    axis: int
    inner: Dim = 1


_Claim: TypeAlias = tuple[Value, _Rows | None]


class _Mixes(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _Mixes


def batchings(graph: Graph, refittable: bool) -> tuple[Batching, ...]:
    """Every way to batch that can be proved, trying each size of the inputs as the row count."""
    sizes = dict.fromkeys(n for x in graph.inputs for n in x.shape if n not in (0, 1))
    guesses: list[Sequence[Dim]] = [[n] for n in sizes]
    # Exporters often leave each input's batch size unnamed, which makes them unrelated symbols.
    free = ([n for n in x.shape if isinstance(n, Symbol)] for x in graph.inputs)
    leading = dict.fromkeys(each[0] for each in free if each)
    guesses[:0] = [list(leading)] if len(leading) > 1 else []
    found: dict[Batching, None] = {}
    for guess in guesses:
        # A fixed size may turn up more than once in an output by chance.
        for choice in range(1 if isinstance(guess[0], Symbol) else 2):
            try:
                found[_Proof(graph, guess, refittable).batching(choice)] = None
            except _Mixes:
                continue
    return tuple(found)


class _Proof:
    def __init__(self, graph: Graph, sizes: Sequence[Dim], refittable: bool) -> None:
        self.graph, self.refittable = graph, refittable
        # A merged run is never empty, which settles the tests for zero that reshapes leave behind.
        self.count = sizes[0] if isinstance(sizes[0], int) else symbolic.symbol("row count", 1)
        self.renamed = {size: self.count for size in sizes if isinstance(size, Symbol)}
        self.row = symbolic.index("row", self.count)
        self.varying = symbolic.symbols(self.count, self.row)
        loops = [(n, n.primitive) for n in graph.walk() if isinstance(n.primitive, Loop)]
        self.carried = {
            inner: (node.inputs[k], loop.body.outputs[k])
            for node, loop in loops
            for k, inner in enumerate(loop.body.inputs)
        }

    def batching(self, choice: int) -> Batching:
        graph = self.graph
        outputs = [self._axis_of_count(x, choice) for x in graph.outputs]
        pairs = zip(graph.outputs, outputs, strict=True)
        waiting: list[_Claim] = [(x, None if axis is None else _Rows(axis)) for x, axis in pairs]
        waiting += [(n.inputs[0], None) for n in graph.walk() if isinstance(n.primitive, Bind)]
        claims: set[_Claim] = set()
        while waiting:
            if (claim := waiting.pop()) not in claims:
                claims.add(claim)
                waiting += self._reduce(*claim)
        inputs = []
        for x in graph.inputs:
            # One whose values nothing reads must still have a size that fits the others'.
            axis = self._axis_of_count(x, 0) if self.renamed else None
            made = [rows for value, rows in claims if value is x]
            rows, *others = made or [None if axis is None else _Rows(axis)]
            self._position(x, rows)
            _require(not others and (rows is None or self._dim(x.shape[rows.axis]) == self.count))
            inputs.append(rows.axis if rows else None)
        _require(set(inputs) != {None} and set(outputs) != {None})
        return Batching(tuple(inputs), tuple(outputs))

    def _dim(self, dim: Dim) -> Dim:
        dim = symbolic.substitute(dim, self.renamed)
        # A run-time broadcast reads row 0 if there is only one row, which is then no change.
        broadcast = self.row * broadcast_stride(self.count)
        while broadcast not in (0, self.row) and (parts := divide(dim, broadcast))[0] != 0:
            dim = parts[0] * self.row + parts[1]
        return dim

    def _steady(self, *dims: Dim) -> None:
        """These depend neither on which row it is nor on how many there are."""
        _require(not symbolic.symbols(*map(self._dim, dims)) & self.varying)

    def _axis_of_count(self, value: Value, choice: int) -> int | None:
        axes = [axis for axis, n in enumerate(value.shape) if self._dim(n) == self.count]
        return axes[min(choice, len(axes) - 1)] if axes else None

    def _position(self, value: Value, rows: _Rows | None) -> Shape:
        """Any position in a value, with the row as an index of its own."""
        shape = list(map(self._dim, value.shape))
        position = list(symbolic.axes(shape, "at"))
        if rows is not None:
            extent, span = shape[rows.axis], self.count * rows.inner
            shape[rows.axis] = outer = extent // span
            _require(outer * span == extent)
            before, within = symbolic.index("before", outer), symbolic.index("within", rows.inner)
            position[rows.axis] = before * span + self.row * rows.inner + within
        self._steady(*shape)
        return tuple(position)

    def _rows_read(self, index: Sequence[Dim]) -> _Rows | None:
        """The claim on a value that is read at this index."""
        rows = None
        for axis, at in enumerate(map(self._dim, index)):
            if not symbolic.symbols(at) & symbolic.symbols(self.row):
                self._steady(at)
                continue
            if rows is not None or (form := symbolic.affine(at, [self.row])) is None:
                raise _Mixes
            offset, (inner,) = form
            _require(symbolic.never_negative(inner))
            before = offset // (self.count * inner)
            within = offset - before * self.count * inner
            self._steady(inner, before, within)
            _require(
                symbolic.never_negative(within) and symbolic.never_negative(inner - 1 - within)
            )
            rows = _Rows(axis, inner)
        return rows

    def _reduce(self, value: Value, rows: _Rows | None) -> list[_Claim]:
        """The claims from which this one follows."""
        position = self._position(value, rows)
        if value in self.carried:
            return [(x, rows) for x in self.carried[value]]
        if value.node is not None:
            return list(self._of_node(value.node, value, rows, position))
        if value.data is not None and value.data.size and rows is not None:
            _require(not (self.refittable and value.recipe))
            sizes = concrete((self.count, rows.inner), {})
            along = np.moveaxis(value.data, rows.axis, -1).reshape(-1, *sizes)
            _require(along.tobytes() == np.broadcast_to(along[:, :1], along.shape).tobytes())
        return []

    def _of_node(
        self, node: Node, value: Value, rows: _Rows | None, position: Shape
    ) -> Iterator[_Claim]:
        inputs, n = node.inputs, node.outputs.index(value)
        match node.primitive:
            case View() as view:
                yield inputs[0], self._rows_read(view.at(position))
            case Iota() as iota:
                self._steady(iota.at(position))
            case Map() | Check():
                yield from ((x, rows) for x in inputs)
            case If(condition, then, otherwise):
                self._steady(condition)
                yield from ((body.outputs[n], rows) for body in (then, otherwise))
            case Loop(limit, body, proceed):
                self._steady(limit, proceed)
                if n < len(inputs):
                    yield body.inputs[n], rows
                else:
                    _require(rows is None or rows.axis > 0)
                    yield body.outputs[n], rows and _Rows(rows.axis - 1, rows.inner)
            case Gather():
                # An index that only counts positions may pick each row's own part of the source.
                formulas = [formula(x, position) for x in inputs[1:]]
                yield inputs[0], self._rows_read([0 if at is None else at for at in formulas])
                pairs = zip(inputs[1:], formulas, strict=True)
                yield from ((x, rows) for x, at in pairs if at is None)
            case primitive:
                self._steady(*primitive.symbols)
                claims = [None] * len(inputs) if rows is None else _along(node, rows)
                yield from zip(inputs, claims, strict=True)


def _along(node: Node, rows: _Rows) -> Sequence[_Rows | None]:
    """The claim on each input of a primitive that treats some of its axes as a batch."""
    inputs, axis, last = node.inputs, rows.axis, node.outputs[0].rank - 1
    match node.primitive:
        case Reduce(_, axes):
            kept = [a for a in range(inputs[0].rank) if a not in axes]
            return [_Rows(kept[axis], rows.inner)]
        case Concat(joined) if axis != joined:
            return [rows] * len(inputs)
        case Pad(before, after) if before[axis] == after[axis] == 0:
            return [rows, None]
        case Scan() | Sort() if axis != last:
            return [rows]
        case BlockMatMul() if axis != last:
            return [rows, *[None] * (len(inputs) - 1)]
        case Conv() if axis == 0:
            return [rows, None]
        case MatMul() if axis == last:
            return [None, _Rows(inputs[1].rank - 1, rows.inner)]
        case MatMul():
            return [rows, rows if axis < last - 1 and inputs[1].rank > 2 else None]
        case Attention() if axis != last:
            keys = rows if axis < last - 1 else None
            return [rows, keys, keys, *[rows] * (len(inputs) - 3)]
    raise _Mixes
