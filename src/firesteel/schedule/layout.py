"""Groups to launches, in running order: choose each layout, then turn positions into offsets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firesteel import symbolic
from firesteel.graph import Value, terms
from firesteel.graph.terms import Term
from firesteel.schedule.groups import Group
from firesteel.schedule.plan import Buffer, Kernel, Launch, Require, Step, bodies, extent
from firesteel.schedule.storage import InPlace, Storage
from firesteel.symbolic import Dim, Index, loops


def lay_out(steps: list[Any], storage: Storage, square: int) -> list[Step]:
    """Replace each group among `steps` by its launches, and drop those that store nothing."""
    kept = [step for step in steps if not _is_empty(step)]
    steps.clear()
    following = dict(itertools.pairwise(step for step in kept if not isinstance(step, Require)))
    for step in kept:
        if not isinstance(step, Group):
            for body in bodies(step):
                lay_out(body, storage, square)
            steps.append(step)
        elif (
            step.feeds is None
            or step.feeds is not following.get(step)
            or not _hand_over(step, storage)
        ):
            steps += [_launch(part, storage) for part in _staged(step, storage, square)]
    return steps


def _staged(group: Group, storage: Storage, square: int) -> list[Group]:
    """The group, or if it would store its vectors lane by lane, that into a buffer of its own
    layout, and then a copy that turns squares. Lanes that lie a power of two apart, as the planes
    of many outputs do, evict each other from every cache."""
    buffer = group.buffer
    if not square or buffer.inner is None or not (group.anchor or group.columns):
        return [group]
    inner = _inner_axis(group, *_expanded([group.value], group, storage))
    if inner is None or (axis := group.axes[inner]) not in group.rows:
        return [group]
    form = symbolic.affine(buffer.locate(group.position), [axis])
    if not form or symbolic.hint(form[1][0]) < square or symbolic.hint(extent(axis)) <= square // 2:
        return [group]
    own = Buffer(buffer.dtype, tuple(map(extent, group.axes)), inner)
    copy = Group(group.scope, buffer, group.axes, group.position, layers=group.layers)
    copy.value = terms.element(own, own.dtype, group.axes)
    first = replace(group, buffer=own, position=group.axes)
    first.value = group.value
    return [first, copy]


def _hand_over(group: Group, storage: Storage) -> bool:
    """Make an elementwise group the prologue of its reader, if it reads memory in the same order.
    A squeeze-and-excite gate is such a group, and so is an activation before a convolution."""
    reader = group.feeds
    assert reader is not None and reader.anchor is not None
    if group.anchor is not None or group.columns:
        return False
    (value,) = _expanded([group.value], group, storage)
    inner = group.axes[reader.anchor.primitive.inner_axis(0) or 0]
    for load in (term for term in terms.walk([value]) if term.kind == "element"):
        form = symbolic.affine(load.detail.locate(load.indices), [inner])
        if load.operands or form is None or form[1][0] not in (0, 1):
            return False
    changes = dict(zip(group.axes, symbolic.axes(group.buffer.shape, "s"), strict=True))
    reader.operands = [*terms.substitute([value], changes), *reader.operands[1:]]
    reader.layers.update(group.layers)
    return True


def _is_empty(step: Any) -> bool:
    return isinstance(step, Group) and any(loop.extent == 0 for loop in step.loops)


def _launch(group: Group, storage: Storage) -> Launch:
    value, *picks = _expanded([group.value, *group.picks], group, storage)
    buffer = group.buffer
    if buffer.inner is None:
        inner = _inner_axis(group, value)
        buffer.inner = len(group.axes) - 1 if inner is None else inner
    place = terms.element(buffer, buffer.dtype, group.position, *picks)
    slots = {buffer: 0}

    def located(term: Term) -> Term:
        if term.kind != "element":
            return term
        slot = slots.setdefault(term.detail, len(slots))
        return terms.make(
            "load", term.dtype, term.operands, [term.detail.locate(term.indices)], slot
        )

    def operand(x: InPlace | Term) -> Any:
        if isinstance(x, InPlace):
            return replace(x.strided, slot=slots.setdefault(x.buffer, len(slots)))
        return terms.transform(_expanded([x], group, storage), located)[0]

    operands = tuple(map(operand, group.operands))
    roots = terms.transform([place, value], located)
    if group.anchor is None:
        kernel = _loop_kernel(group, roots)
    else:
        rows = symbolic.axes(group.anchor.outputs[0].shape, "t")
        place, value = terms.substitute(roots, group.from_anchor)
        kernel = Kernel(rows, (), place, value, False, group.anchor.primitive, operands)
    return Launch(
        kernel, tuple(slots), tuple(source for source in reversed(group.layers) if str(source))
    )


def _expanded(roots: Sequence[Term], group: Group, storage: Storage) -> list[Term]:
    """The terms with all that the group took in filled in, and buffers in place of values."""
    done: dict[Term, Term] = {}
    stack = list(roots)
    while stack:
        term = stack[-1]
        parts = [group.expansions[term]] if term in group.expansions else term.operands
        if missing := [part for part in parts if part not in done]:
            stack += missing
            continue
        stack.pop()
        if term in group.expansions:
            done[term] = done[parts[0]]
        else:
            detail = storage.any(term.detail) if isinstance(term.detail, Value) else term.detail
            done[term] = terms.make(
                term.kind, term.dtype, [done[p] for p in parts], term.indices, detail
            )
    return [done[root] for root in roots]


def _inner_axis(group: Group, value: Term) -> int | None:
    """The axis along which the anchor, or else the largest operand, is contiguous, if any is.

    With that last, a convolution's channels stay last through all the elementwise work after it.
    """
    if group.anchor is not None:
        inner = group.anchor.primitive.inner_axis(None)
        own = symbolic.axes(group.anchor.outputs[0].shape, "t")[-1 if inner is None else inner]
        steps = [_step(group.from_anchor.get(axis, 0), own) for axis in group.axes]
    else:
        loads = [t for t in terms.walk([value]) if t.kind == "element"]
        # The indices of a lookup say nothing of how its table lies.
        indices = set(terms.walk(pick for load in loads for pick in load.operands))
        voters = (t for t in loads if t.indices and t.detail.data is None and t not in indices)
        largest = max(voters, key=_weight, default=None)
        if largest is None or group.is_ordered:
            return None
        steps = [_step(largest.indices[largest.detail.order[-1]], axis) for axis in group.axes]
    return max((axis for axis, step in enumerate(steps) if step == 1), default=None)


def _step(dim: Dim, loop: Dim) -> int:
    """How far `dim` moves with each step of a loop, between the points where it wraps around."""
    return symbolic.terms(dim).get((loop,), 0) if isinstance(loop, Index) else 0


def _weight(load: Term) -> int:
    buffer: Buffer = load.detail
    return symbolic.hint(buffer.bytes)


def _loop_kernel(group: Group, roots: list[Term]) -> Kernel:
    order = range(len(group.axes)) if group.is_ordered else group.buffer.order
    rows = [
        i for axis in order if isinstance(i := group.axes[axis], Index) and i not in group.columns
    ]
    nests = [rows, list(group.columns)]
    for reshape in (loops.split, loops.merge):
        for n, nest in enumerate(nests):
            dims = list(dict.fromkeys(dim for term in terms.walk(roots) for dim in term.indices))
            nests[n], changes = reshape(nest, dims)
            roots = terms.substitute(roots, changes) if nests[n] != nest else roots
    return Kernel(tuple(nests[0]), tuple(nests[1]), roots[0], roots[1], group.is_ordered)
