"""What a network holds: its layers as an ONNX graph, and the type of each tensor.

Imported layers are the file's own nodes, and hand-made ones are nodes that hold a `Call`. Nothing
is ever deleted: a layer belongs to the network for as long as an output depends on it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from firesteel import dtypes
from firesteel.errors import ModelError, OptionError
from firesteel.graph import Graph, Value, builder, building
from firesteel.importers.onnx import schemas
from firesteel.importers.onnx.converter import Converter
from firesteel.network import lowering

OPSET = 18
"""The version of ONNX's operators that hand-made layers are saved in."""


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if isinstance(a.value, ir.Graph)]


def ancestors(values: Iterable[ir.Value], known: Container[ir.Value] = ()) -> dict[ir.Node, None]:
    """The nodes that these depend on, each after those that it depends on, inside bodies too.
    The search stops at `known` values."""
    found: dict[ir.Node, None] = {}
    stack: list[ir.Value | ir.Node | None] = list(values)
    while stack:
        top = stack.pop()
        if isinstance(top, ir.Node):
            found[top] = None
        elif top is not None and top not in known:
            if (node := top.producer()) is not None and node not in found:
                stack += [node, *node.inputs, *(x for body in bodies(node) for x in body.outputs)]
    return found


def element_type(dtype: np.dtype) -> ir.DataType:
    try:
        return ir.DataType.STRING if dtype == dtypes.OBJECT else ir.DataType.from_numpy(dtype)
    except TypeError:
        raise OptionError(f"a tensor cannot have the type {dtype}") from None


class Model:
    def __init__(self, converter: Converter | None = None) -> None:
        if converter is None:
            empty = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="network")
            converter = Converter(ir.Model(empty, ir_version=10), None)
        self.converter, self.main = converter, converter.model.graph
        self.inputs: dict[ir.Value, Value] = {}
        self.output_names: list[str] = []
        self.values: dict[ir.Value, Any] = {}
        self.is_edited = False
        self.lowered: Graph | None = None
        self._serial: Iterator[int] = itertools.count()
        self._layers: list[ir.Node] | None = None
        self._live: set[ir.Node] | None = None

        nodes = list(self.main.all_nodes())
        self.owners = {body: node for node in nodes for body in bodies(node)}
        self.parents: dict[ir.Graph, Any] = {body: n.graph for body, n in self.owners.items()}
        graphs = [self.main, *self.parents]
        named: list[Any] = [*nodes, *(x for node in nodes for x in node.outputs)]
        named += [x for graph in graphs for x in (*graph.inputs, *graph.initializers.values())]
        self.taken = {each.name for each in named}
        self._counts: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def changed(self) -> None:
        self.is_edited, self.lowered, self._layers, self._live = True, None, None, None

    def new_name(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            name = f"{stem}_{next(self._counts[stem])}"
        self.taken.add(name)
        return name

    def claim(self, name: Any) -> str:
        if not isinstance(name, str) or not name:
            raise OptionError(f"a name must be a string that is not empty, not {name!r}")
        if name in self.taken:
            raise OptionError(f"the network already has something named {name!r}")
        return self.new_name(name)

    @property
    def live(self) -> set[ir.Node]:
        """The nodes that an output depends on. Until there is an output, that is all of them."""
        if not self.main.outputs:
            return set(self.main.all_nodes())
        if self._live is None:
            self._live = set(ancestors(self.main.outputs))
        return self._live

    @property
    def layers(self) -> list[ir.Node]:
        """The live nodes in an order that can run, each followed by those of its bodies."""
        if self._layers is None or not self.main.outputs:
            self.main.sort()
            live = self.live
            self._layers = [node for node in self.main.all_nodes() if node in live]
        return self._layers

    @property
    def opset(self) -> int:
        return schemas.opsets(self.main.opset_imports).get("", 1)

    def is_used(self, value: ir.Value) -> bool:
        return value.is_graph_output() or not self.live.isdisjoint(value.consumers())

    def enclosing(self, graph: ir.Graph | None) -> list[ir.Graph]:
        """A graph and those around it, from the inside out."""
        chain = []
        while graph is not None:
            chain.append(graph)
            graph = self.parents.get(graph)
        return chain

    def require_visible(self, value: ir.Value, graph: ir.Graph | None) -> None:
        if value.graph not in self.enclosing(graph):
            raise ModelError(
                f"the tensor {value.name!r} exists only inside its branch or loop. Return it from "
                "there"
            )

    def add_constant(self, array: np.ndarray, name: str) -> ir.Value:
        kind = ir.TensorType(element_type(array.dtype))
        tensor = ir.Tensor(array, kind.dtype, name=name)
        value = ir.Value(name=name, type=kind, shape=ir.Shape(array.shape), const_value=tensor)
        self.main.register_initializer(value)
        return value

    def add_node(
        self,
        graph: ir.Graph,
        stem: str,
        operator: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        name = self.new_name(stem)
        node = ir.node(operator, inputs, attributes, domain=domain, num_outputs=outputs, name=name)
        for n, value in enumerate(node.outputs):
            value.name = self.new_name(f"{name}:{n}") if n else name
        graph.append(node)
        self.owners.update(dict.fromkeys(bodies(node), node))
        return node

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Trace primitives only for their types."""
        with building(Graph()):
            builder.current().serial = self._serial
            yield

    def infer(self, node: ir.Node) -> None:
        with self.scratch():
            lowering.infer(self.converter, node, self.values)

    def item(self, value: ir.Value) -> Any:
        """A tensor's `Value`, which has its type. A sequence or an optional has another class."""
        if value not in self.values:
            if value.producer() is None:
                with self.scratch():
                    return lowering.constant(self.converter, value, self.values)
            around = self.enclosing(value.graph)
            for node in ancestors([value], self.values):
                if node.graph in around:
                    self.infer(node)
        return self.values[value]

    def lower(self) -> lowering.Lowered:
        self.main.sort()
        return lowering.lower(self.converter, self.inputs)

    def retype(self) -> None:
        """Work out every type again. If that fails, the old ones stay."""
        lowered = self.lower()
        starts = {value: x for value, x in self.values.items() if value.producer() is None}
        self.values, self._serial = starts | lowered.values, lowered.serial
