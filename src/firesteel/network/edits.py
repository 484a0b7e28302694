"""Making layers read other tensors. An edit that would break the network is undone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from firesteel import symbolic
from firesteel.errors import ModelError
from firesteel.graph import Value, folding
from firesteel.graph.primitives import Table
from firesteel.network.model import Model, ancestors
from firesteel.network.recorder import Recorder


@dataclass(frozen=True)
class Slot:
    """An input of a node, or an output of a graph."""

    holder: ir.Node | ir.Graph
    index: int

    def get(self) -> ir.Value | None:
        is_node = isinstance(self.holder, ir.Node)
        return (self.holder.inputs if is_node else self.holder.outputs)[self.index]

    def set(self, value: Any) -> None:
        if isinstance(self.holder, ir.Node):
            self.holder.replace_input_with(self.index, value)
        else:
            self.holder.outputs[self.index] = value


def readers(model: Model, old: ir.Value, new: ir.Value) -> list[Slot]:
    """Where `old` is read, apart from the layers that `new` is computed by."""
    slots = [Slot(node, n) for node, n in old.uses()]
    if (graph := old.graph) is not None:
        slots += [Slot(graph, n) for n, value in enumerate(graph.outputs) if value is old]
    sources = ancestors([new])
    return [slot for slot in slots if slot.holder not in sources]


def connect(recorder: Recorder, changes: Iterable[tuple[Slot, ir.Value | None]]) -> None:
    """Put these tensors in these places, all or none."""
    model, planned = recorder.model, list[tuple[Slot, ir.Value | None]]()
    sources: dict[ir.Value, set[ir.Node]] = {}
    for slot, new in changes:
        if new is not None:
            holder = slot.holder
            graph = holder.graph if isinstance(holder, ir.Node) else holder
            around = model.enclosing(graph)
            if new.graph not in around and isinstance(holder, ir.Node) and holder not in model.live:
                continue
            model.require_visible(new, graph)
            if new not in sources:
                sources[new] = set(ancestors([new]))
            if not sources[new].isdisjoint([holder, *map(model.owners.get, around)]):
                raise ModelError(f"{new.name!r} depends on a layer that would then read it")
            if isinstance(holder, ir.Graph) and holder is not model.main:
                new = recorder.made_in(holder, new)
        planned.append((slot, new))
    before = [(slot, slot.get()) for slot, _ in planned]
    pairs = {(old, new) for (_, old), (_, new) in zip(before, planned, strict=True)}
    is_neutral = all(_is_alike(model, old, new) for old, new in pairs)
    was_edited = model.is_edited
    try:
        _assign(model, planned)
        if is_neutral:
            _forget_contents(model, [slot.holder for slot, _ in planned])
        else:
            model.retype()
    except BaseException:
        _assign(model, before)
        model.is_edited = was_edited
        raise


def _assign(model: Model, changes: Sequence[tuple[Slot, ir.Value | None]]) -> None:
    for slot, value in changes:
        slot.set(value)
    model.changed()


def _is_alike(model: Model, old: ir.Value | None, new: ir.Value | None) -> bool:
    """Whether the change leaves the types after it as they are. Small constants may be sizes."""
    if old is None or new is None:
        return False
    items = model.item(old), model.item(new)
    if not all(isinstance(x, Value) for x in items) or items[0].type != items[1].type:
        return False
    is_known = any(x.data is not None or isinstance(x.primitive, Table) for x in items)
    return not is_known or symbolic.hint(items[0].size) > folding.MAX_TABLE


def _forget_contents(model: Model, holders: list[Any]) -> None:
    """Drop what was folded from constants that these no longer read."""
    while holders:
        for value in holders.pop().outputs:
            if value.producer() and getattr(model.values.get(value), "data", None) is not None:
                del model.values[value]
                holders += value.consumers()
