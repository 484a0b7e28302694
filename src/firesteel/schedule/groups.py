"""A group is the nodes that become one kernel. It grows from the value that it stores, by taking
in the nodes that compute what it reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from firesteel import symbolic
from firesteel.graph import Graph, Node, Source, Value
from firesteel.graph.primitives import Check, Map, Reduce, View
from firesteel.graph.terms import Term
from firesteel.schedule.plan import Buffer, volume
from firesteel.schedule.storage import InPlace
from firesteel.symbolic import Index, Shape, loops

# A value is stored rather than computed more often than this.
MAX_RECOMPUTE = 1.5
# Longer chains gain nothing more from fusion, and compile slowly.
MAX_NODES = 128
# The most nodes between a row's reduction and its broadcast, as in `1 / sqrt(sum / n + epsilon)`.
_STATISTIC_DEPTH = 12


@dataclass(eq=False)
class Group:
    scope: Graph
    buffer: Buffer
    axes: Shape  # The index of each axis of what it computes.
    position: Shape  # Where in the buffer that goes.
    value: Term = field(init=False)
    picks: Sequence[Term] = ()  # For a position that comes from data.
    is_ordered: bool = False
    columns: tuple[Index, ...] = ()
    # What each "element" that it reads stands for, where that is not stored.
    expansions: dict[Term, Term] = field(default_factory=dict)
    layers: dict[Source, None] = field(default_factory=dict)

    # The hand-scheduled node for which the rest is the epilogue, if any.
    anchor: Node | None = None
    operands: Sequence[InPlace | Term] = ()
    from_anchor: loops.Changes = field(default_factory=dict)  # Its loops, over the anchor's.
    feeds: Group | None = None  # The only reader of what it stores, if that takes a prologue.

    @property
    def loops(self) -> list[Index]:
        return [axis for axis in self.axes if isinstance(axis, Index)]

    @property
    def rows(self) -> list[Index]:
        return [loop for loop in self.loops if loop not in self.columns]

    def takes_map(self, value: Value, position: Shape) -> bool:
        """Whether computing `value` here, at this position, repeats little enough work."""
        if self.is_ordered and isinstance(value.primitive, Check):
            return False  # It must fail before a scatter writes, as that may be into an input.
        if not self.columns and (reduction := _statistic(value)) is not None:
            self.takes_reduction(reduction, position, adds_loops=False)
        uses_columns = symbolic.symbols(*position) & set(self.columns)
        count = volume([*self.rows, *(self.columns if uses_columns else ())])
        return symbolic.hint(count) <= MAX_RECOMPUTE * symbolic.hint(value.size)

    def takes_reduction(
        self, result: Value, position: Shape, adds_loops: bool = True
    ) -> Shape | None:
        """If each row needs its own element of `result`, the index of each reduced axis.

        The first reduction decides which loops are the columns: those that its position does not
        use, or new ones if it uses all.
        """
        assert isinstance(result.primitive, Reduce)
        extents = [result.operands[0].shape[axis] for axis in result.primitive.axes]
        used = symbolic.symbols(*position)
        columns = self.columns or tuple(loop for loop in self.loops if loop not in used)
        if not columns and adds_loops:
            columns = tuple(i for i in symbolic.axes(extents, "r") if isinstance(i, Index))
        rows = [loop for loop in self.loops if loop not in columns]
        fits = (volume(rows), volume(columns)) == (result.size, symbolic.product(extents))
        if not fits or used & set(columns) or self.anchor or self.is_ordered:
            return None
        self.columns = columns
        sizes = [column.extent for column in columns]
        return (
            columns
            if sizes == extents
            else symbolic.unflatten(symbolic.flatten(columns, sizes), extents)
        )

    def takes_anchor(self, node: Node, position: Shape, lanes: int) -> bool:
        """Whether the group can be this node's epilogue, which it then becomes."""
        if self.anchor or self.columns or self.is_ordered:
            return False
        (result,) = node.outputs
        inverse = loops.invert(self.loops, position, symbolic.axes(result.shape, "t"))
        if inverse is None:
            return False
        if (inner := node.primitive.inner_axis(None)) is not None:
            run = inverse[1][inner]  # A vector must not straddle two rows of what is stored.
            if run != result.shape[inner] and run % lanes != 0:
                return False
        self.anchor, self.from_anchor = node, inverse[0]
        return True


def _statistic(value: Value) -> Value | None:
    """The reduction that `value` is an elementwise function of."""
    searched: dict[Value, int] = {}  # How deep, since paths that meet again would multiply.

    def search(x: Value, depth: int) -> Value | None:
        if isinstance(x.primitive, Reduce):
            return x
        if depth <= searched.get(x, 0) or not isinstance(x.primitive, Map | View):
            return None
        searched[x] = depth
        return next(
            (
                found
                for y in x.operands
                if y.size == x.size and (found := search(y, depth - 1)) is not None
            ),
            None,
        )

    return search(value, _STATISTIC_DEPTH)
