"""Graph to steps: decide, from the outputs backwards, what is stored and what fuses.

By the time a node is reached, all its readers have said at which positions they read it. A node
with a single such reader joins that reader's group if it can. Any other is stored, and so starts a
group of its own. Views, ranges and most pads join, however many readers they have.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from firesteel import dtypes, symbolic
from firesteel.graph import Graph, Node, Value, terms
from firesteel.graph.control import Bind, Guard, HostCall, If, Loop
from firesteel.graph.core import Primitive
from firesteel.graph.custom import Custom
from firesteel.graph.primitives import Concat, Iota, Map, Pad, Reduce, Scatter, Table, View
from firesteel.graph.terms import Term
from firesteel.schedule import custom
from firesteel.schedule.groups import MAX_NODES, Group
from firesteel.schedule.plan import Branch, Buffer, CallHost, ReadSize, Repeat, Require
from firesteel.schedule.storage import Storage, is_constant, row_major
from firesteel.symbolic import Dim, Index, Shape, loops

_FREE = (View, Pad, Iota, Table)


class Fuser:
    """Turns graphs into lists of steps, with a `Group` in the place of each launch."""

    def __init__(self, graph: Graph, lanes: int) -> None:
        self.lanes = lanes
        self.storage = Storage()
        # For each value, its readers and what each reads; and whether that is under a mask.
        self.reads: dict[Value, dict[tuple[Group | None, Term], bool]] = defaultdict(dict)
        self.uses = Counter(value for node in graph.walk() for value in set(node.inputs))
        self.prologues: dict[Value, Group] = {}  # For a value, the group that could compute it.
        self.blocks = 0
        self.first_block: dict[Node, int] = {}
        self.inputs = [self.storage.give(value, is_external=True) for value in graph.inputs]
        for node in graph.walk():
            self._give_results(node)

    def new_blocks(self, count: int = 1) -> int:
        self.blocks += count
        return self.blocks - count

    def _give_results(self, node: Node) -> None:
        primitive = node.primitive
        if isinstance(primitive, HostCall):
            for value in node.outputs:
                self.storage.give(value)
        if isinstance(primitive, If | Loop):
            self.first_block[node] = self.new_blocks(2 * len(node.outputs))
            for n, value in enumerate(node.outputs):
                self.storage.give(value, block=self._block(node, n))
        if isinstance(primitive, Loop):
            for n, value in enumerate(primitive.body.inputs):
                self.storage.give(value, block=self._block(node, n))

    def _block(self, node: Node, result: int, trip: Dim | None = None) -> Dim:
        """A carried value takes turns between two blocks, so no trip overwrites what it reads."""
        block = self.first_block[node] + 2 * result
        if isinstance(node.primitive, Loop) and result < len(node.inputs):
            return block + (node.primitive.trip if trip is None else trip) % 2
        return block

    def fuse(self, graph: Graph, results: Sequence[Buffer]) -> list[Any]:
        """The steps that leave the outputs of `graph` in these buffers."""
        own = {value for node in graph.nodes for value in node.outputs}
        backwards: list[Sequence[Any]] = []
        for value, buffer in zip(graph.outputs, results, strict=True):
            buffers = self.storage.buffers[value]
            # A loop's result buffer moves as it grows, so nothing else may read from it.
            is_free = value in own and not is_constant(value) and buffer.offset == 0
            if is_free and not buffers:
                buffers.append(buffer)
            elif is_free and _can_leave_its_block(value, buffers[0]) and buffer.is_external:
                buffers[0] = buffer
            else:
                backwards.append([self._store(graph, value, buffer)])
        for node in reversed(graph.nodes):
            steps = self._node(graph, node)
            backwards += [self._copies(graph, node.outputs), steps]
        backwards.append(self._copies(graph, graph.inputs))
        return list(itertools.chain(*reversed(backwards)))

    def _copies(self, scope: Graph, values: Sequence[Value]) -> list[Group]:
        copies = []
        for value in itertools.filterfalse(is_constant, values):
            for buffer in self.storage.buffers[value][1:]:
                axes = symbolic.axes(value.shape)
                copies.append(Group(scope, buffer, axes, axes))
                copies[-1].value = terms.element(value, value.dtype, axes)
                copies[-1].layers.update({value.node.source: None} if value.node else {})
        return copies

    def _store(
        self, scope: Graph, value: Value, buffer: Buffer, start: Sequence[Dim] = ()
    ) -> Group:
        """A group that reads all of `value` into a buffer, from position `start` on."""
        axes = symbolic.axes(value.shape)
        position = tuple(i + s for i, s in itertools.zip_longest(axes, start, fillvalue=0))
        group = Group(scope, buffer, axes, position)
        group.value = self._read(group, False, value, axes)
        return group

    def _read(
        self, group: Group | None, masked: bool, value: Value, position: Shape, *picks: Term
    ) -> Term:
        if is_constant(value) and value.size == 1 and value.recipe is None:
            return terms.constant(value.data, value.dtype)
        position, picks = _without_plain_picks(position, picks)
        primitive = value.primitive
        if isinstance(primitive, View):
            return self._read(group, masked, value.operands[0], primitive.at(position), *picks)
        if primitive == Map("cast", dtypes.FLOAT32) and dtypes.is_half(value.operands[0].dtype):
            narrow = self._read(group, masked, value.operands[0], position, *picks)
            return terms.apply("cast", value.dtype, narrow)  # Stored, it would be twice the size.
        is_skewed_pad = isinstance(primitive, Pad) and _is_skewed(position, value.shape)
        if isinstance(primitive, _FREE) and not picks and not is_skewed_pad:
            return self._expand(group, masked or isinstance(primitive, Pad), value, position)
        leaf = terms.element(value, value.dtype, position, *picks)
        key = (None if picks else group, leaf)
        self.reads[value][key] = masked or self.reads[value].get(key, False)
        return leaf

    def _expand(self, group: Group | None, masked: bool, value: Value, position: Shape) -> Term:
        def read(operand: int, at: Shape, *picks: Term) -> Term:
            return self._read(group, masked, value.operands[operand], at, *picks)

        assert value.primitive is not None
        return value.primitive.element(value, position, read)

    def _node(self, scope: Graph, node: Node) -> list[Any]:
        primitive = node.primitive
        match primitive:
            case Guard():
                return [Require(primitive.condition, primitive.failure)]
            case Bind():
                return [
                    ReadSize(
                        primitive.symbol, self.storage.dense(node.inputs[0]), primitive.failure
                    )
                ]
            case HostCall():
                inputs, outputs = (
                    tuple(map(self.storage.dense, x)) for x in (node.inputs, node.outputs)
                )
                return [CallHost(primitive, inputs, outputs, node.source)]
            case Custom():
                return [custom.launch(node, self.storage)]
            case If():
                return [self._branch(node, primitive)]
            case Loop():
                return self._loop(scope, node, primitive)
        (value,) = node.outputs
        if is_constant(value):
            return []
        reads = self.reads.pop(value, {})
        if not self.storage.buffers[value]:
            if not reads or self._repeats(scope, node, reads):
                return []
            ((reader, leaf), masked), *others = reads.items()
            if (
                reader
                and reader.scope is scope
                and not others
                and len(reader.expansions) < MAX_NODES
            ):
                term = self._join(reader, masked, node, leaf.indices, is_root=False)
                if term is not None:
                    reader.expansions[leaf] = term
                    return []
        groups = self._start(scope, node, self.storage.any(value))
        for group in groups:
            group.layers[node.source] = None
        return groups

    def _repeats(
        self, scope: Graph, node: Node, reads: dict[tuple[Group | None, Term], bool]
    ) -> bool:
        """Let each of two readers compute a shift or scale of a tensor that is stored anyway, as
        `x - mean` is, which saves writing a tensor as large."""
        (value,), primitive = node.outputs, node.primitive
        is_cheap = isinstance(primitive, Map) and primitive.function in ("add", "sub", "mul")
        large = [
            x
            for x in node.inputs
            if not isinstance(x.primitive, View) or x.operands[0].size == x.size
        ]
        readers = [(group, leaf) for group, leaf in reads if group and group.scope is scope]
        if not (
            is_cheap
            and len(large) == 1
            and self.uses[large[0]] > 1
            and len(readers) == len(reads) == 2
        ):
            return False
        for group, leaf in readers:
            group.expansions[leaf] = self._expand(group, reads[group, leaf], value, leaf.indices)
            group.layers[node.source] = None
        return True

    def _start(self, scope: Graph, node: Node, buffer: Buffer) -> list[Group]:
        primitive, inputs = node.primitive, node.inputs
        if isinstance(primitive, Concat):
            starts = itertools.accumulate((x.shape[primitive.axis] for x in inputs), initial=0)
            pairs = zip(inputs, starts, strict=False)
            return [self._store(scope, x, buffer, [0] * primitive.axis + [at]) for x, at in pairs]
        if isinstance(primitive, Scatter):
            return [self._store(scope, inputs[0], buffer), self._scatter(scope, node, buffer)]
        axes = symbolic.axes(node.outputs[0].shape)
        group = Group(scope, buffer, axes, axes, feeds=self.prologues.get(node.outputs[0]))
        term = self._join(group, False, node, axes, is_root=True)
        assert term is not None
        group.value = term
        return [group]

    def _join(
        self, group: Group, masked: bool, node: Node, position: Shape, is_root: bool
    ) -> Term | None:
        """The node's element at `position`, if the group can compute it."""
        primitive, (value,) = node.primitive, node.outputs
        if isinstance(primitive, Concat | Scatter):
            return None
        if isinstance(primitive, Pad) and _is_skewed(position, value.shape):
            return None
        if isinstance(primitive, Reduce):
            columns = None if masked else group.takes_reduction(value, position)
            if columns is None:
                return None
            at = primitive.source_position(position, columns)
            term = terms.reduced(primitive.function, self._read(group, False, node.inputs[0], at))
        elif type(primitive).element is not Primitive.element:
            if not is_root and not group.takes_map(value, position):
                return None
            term = self._expand(group, masked or isinstance(primitive, Pad), value, position)
        elif is_root or (
            primitive.takes_epilogue
            and not masked
            and group.takes_anchor(node, position, self.lanes)
        ):
            if is_root:
                own = symbolic.axes(value.shape, "t")
                group.anchor, group.from_anchor = node, dict(zip(position, own, strict=True))
            if primitive.takes_prologue and self._has_one_reader(node.inputs[0]):
                self.prologues[node.inputs[0]] = group
            group.operands = [self._operand(primitive, n, x) for n, x in enumerate(node.inputs)]
            term = terms.argument(0, value.dtype)
        else:
            return None
        group.layers[node.source] = None
        return term

    def _has_one_reader(self, value: Value) -> bool:
        """Whether only the node at hand reads it, of that node and all after it."""
        return self.uses[value] == 1 and not self.storage.buffers[value] and not self.reads[value]

    def _operand(self, primitive: Primitive, n: int, value: Value) -> Any:
        if primitive.inlines(n):
            return self._read(None, False, value, symbolic.axes(value.shape, "s"))
        if primitive.needs_dense(n):
            self.storage.dense(value)
        return self.storage.in_place(value, primitive.inner_axis(n) if value.rank else None)

    def _scatter(self, scope: Graph, node: Node, buffer: Buffer) -> Group:
        assert isinstance(node.primitive, Scatter)
        axes = symbolic.axes(node.inputs[1].shape)
        group = Group(scope, buffer, axes, (), is_ordered=True)
        update, *picks = (self._read(group, False, x, axes) for x in node.inputs[1:])
        group.position, group.picks = _without_plain_picks(
            tuple(map(terms.pick, range(len(picks)))), picks
        )
        group.value = update
        if function := node.primitive.function:
            there = terms.element(buffer, buffer.dtype, group.position, *group.picks)
            group.value = terms.apply(function, buffer.dtype, there, update)
        return group

    def _branch(self, node: Node, primitive: If) -> Branch:
        sizes: dict[Any, tuple[Dim, Dim]] = {}
        for shape, a, b in zip(
            primitive.shapes, primitive.then.outputs, primitive.otherwise.outputs, strict=True
        ):
            sizes.update(zip(shape, zip(a.shape, b.shape, strict=True), strict=True))

        def result(n: int, x: Value) -> Buffer:
            given = self.storage.buffers[node.outputs[n]][0]
            return given if given.is_external else row_major(x, block=self._block(node, n))

        then, otherwise = (
            self.fuse(body, [result(n, x) for n, x in enumerate(body.outputs)])
            for body in primitive.bodies
        )
        return Branch(
            primitive.condition, then, otherwise, {s: sizes[s] for s in primitive.new_sizes}
        )

    def _loop(self, scope: Graph, node: Node, loop: Loop) -> list[Any]:
        results = [
            row_major(x, block=self._block(node, n, loop.trip + 1))
            for n, x in enumerate(loop.body.outputs)
        ]
        for stacked in results[len(node.inputs) :]:
            stacked.offset = loop.trip * stacked.bytes
        sizes: dict[Any, tuple[Dim, Dim]] = {}
        for inside, first, following in zip(
            loop.body.inputs, node.inputs, loop.body.outputs, strict=False
        ):
            sizes.update(
                zip(inside.shape, zip(first.shape, following.shape, strict=True), strict=True)
            )
        body = self.fuse(loop.body, results)
        repeat = Repeat(
            loop.limit, body, loop.proceed, loop.trip, {s: sizes[s] for s in loop.new_sizes}
        )
        firsts = [
            self._store(scope, x, row_major(x, block=self._block(node, n, 0)))
            for n, x in enumerate(node.inputs)
        ]
        return [*firsts, repeat]


def _is_skewed(position: Shape, shape: Shape) -> bool:
    """Whether a position takes a division at each step, which its row-major offset does not. A pad
    that is read so is better stored. Relative attention shifts its scores this way."""
    used = sorted((i for i in symbolic.symbols(*position) if isinstance(i, Index)), key=str)
    parts, changes = loops.split(used, position)
    calls = symbolic.calls(symbolic.substitute(dim, changes) for dim in position)
    divides = any(call.function == "floordiv" and call.symbols & set(parts) for call in calls)
    return divides and symbolic.affine(symbolic.flatten(position, shape), used) is not None


def _can_leave_its_block(value: Value, buffer: Buffer) -> bool:
    """Both sides of a branch can write straight into the caller's memory."""
    return isinstance(value.primitive, If) and not buffer.is_external


def _without_plain_picks(position: Shape, picks: Sequence[Term]) -> tuple[Shape, tuple[Term, ...]]:
    """Move each pick that is an index expression, and not data, into the position itself."""
    if not picks:
        return position, ()
    changes: dict[Any, Dim] = {}
    kept: list[Term] = []
    for n, pick in enumerate(picks):
        if pick.kind in ("integer", "constant"):
            changes[terms.pick(n)] = pick.indices[0] if pick.indices else int(terms.number(pick))
        elif terms.pick(n) in symbolic.symbols(*position):
            changes[terms.pick(n)] = terms.pick(len(kept))
            kept.append(pick)
    return tuple(symbolic.substitute(dim, changes) for dim in position), tuple(kept)
