"""From ONNX's nodes to primitives, one node at a time.

The work is a stack of steps. A function's body, or the branch that an If is known to take, is
pushed onto it, so "the rest of the graph" is always what the stack holds: see `cases`.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from firesteel import errors
from firesteel.errors import LimitError, UnsupportedError
from firesteel.graph import Source, Value, builder, layer
from firesteel.graph.control import Guard
from firesteel.importers.onnx import cases, extents, files, operands, registry, schemas
from firesteel.importers.onnx.refusals import invalid, unsupported
from firesteel.importers.unknown import unknown_operators
from firesteel.symbolic import Dim

# Before opset 6, a hint about memory.
_MEANINGLESS_ATTRIBUTES = {"consumed_inputs"}
# What an operator raises when it is given a list of the wrong length, or a string for a number.
BAD_OPERANDS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)

Step: TypeAlias = Callable[[], "list[Step]"]
"""Some work, which returns the steps that must follow it at once."""


@dataclass(frozen=True)
class Frame:
    """The main graph, or one call of a function. A subgraph shares the values of its frame."""

    opsets: Mapping[str, int]
    # A second trace of the same nodes just overwrites what the first left here.
    values: dict[ir.Value, Any] = field(default_factory=dict)
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)
    caller: Source | None = None
    depth: int = 0
    is_main: bool = False
    traces: Counter[ir.Graph] = field(default_factory=Counter)

    def deeper(self) -> Frame:
        if self.depth >= extents.MAX_NESTING:
            raise builder.failure(LimitError, extents.TOO_DEEP).exception()
        return replace(self, depth=self.depth + 1)


@dataclass(frozen=True)
class Body:
    """A graph attribute. Calling it imports its nodes into the graph being built. An operator
    whose results are just those of a body without inputs returns the body itself."""

    converter: Converter
    graph: ir.Graph
    frame: Frame

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise invalid(f"its body takes {len(self.graph.inputs)} inputs, but gets {len(inputs)}")
        self.frame.traces[self.graph] += 1
        if self.frame.traces[self.graph] > extents.MAX_TRACES:
            message = f"the loops around it make over {extents.MAX_TRACES:,} versions of its body"
            raise builder.failure(LimitError, message).exception()
        self.frame.values.update(zip(self.graph.inputs, inputs, strict=True))
        return self.converter.convert(self.graph, self.graph.outputs, self.frame)


def needed_nodes(
    graph: Sequence[ir.Node], outputs: Sequence[ir.Value], given: Collection[ir.Value] = ()
) -> tuple[list[ir.Node], set[ir.Value]]:
    """The nodes that lead from the given values to these outputs, and every value on the way."""
    live, nodes = set(outputs), []
    for node in reversed(graph):
        if any(value in live and value not in given for value in node.outputs):
            nodes.append(node)
            live.update(value for value in node.inputs if value is not None)
            for body in extents.subgraphs(node):
                live |= needed_nodes(body, body.outputs)[1]
    return nodes[::-1], live


@dataclass
class Converter:
    model: ir.Model
    path: Path | None
    operators: Sequence[Any] = ()  # The user's own, which come before all others.
    # Values that the caller has supplied, and that no node may replace.
    given: set[ir.Value] = field(default_factory=set)
    pending: list[ir.Node] = field(default_factory=list)
    cases: int = 0
    converted: int = 0

    def convert_model(self, inputs: dict[ir.Value, Any], outputs: Sequence[ir.Value]) -> list[Any]:
        self.given = set(inputs)
        self.pending = needed_nodes(self.model.graph, outputs, inputs)[0]
        extents.check_size(self.model, self.pending)
        frame = Frame(schemas.opsets(self.model.opset_imports), dict(inputs), is_main=True)

        def of_declared_ranks() -> list[Any]:
            return [_of_declared_rank(value, self._item(value, frame)) for value in outputs]

        with suppress(cases.RanksDiffer):
            return self.convert(self.model.graph, outputs, frame)
        # An output has one rank, so the model's declaration says which cases are to be refused.
        self.cases = 0
        try:
            steps = self._steps(self.model.graph, outputs, frame)
            return self._finish(steps[::-1], of_declared_ranks)
        except cases.RanksDiffer as difference:
            raise UnsupportedError(
                f"a rank depends on a run-time condition: the results are {difference}. "
                "Decide the condition with `shapes` or `constants`"
            ) from None

    def convert(
        self, graph: Sequence[ir.Node], outputs: Sequence[ir.Value], frame: Frame
    ) -> list[Any]:
        stack = self._steps(graph, outputs, frame)[::-1]
        return self._finish(stack, lambda: [self._item(value, frame) for value in outputs])

    def _steps(
        self, graph: Sequence[ir.Node], outputs: Sequence[ir.Value], frame: Frame
    ) -> list[Step]:
        nodes, _ = needed_nodes(graph, outputs, self.given)
        return [partial(self._node, node, frame) for node in nodes]

    def _finish(self, stack: list[Step], results: Callable[[], list[Any]]) -> list[Any]:
        while stack:
            try:
                following = stack[-1]()
            except cases.Undecided as undecided:
                condition = undecided.condition
                break
            stack[-1:] = following[::-1]
        else:
            return results()
        return self._both_cases(condition, lambda: self._finish(list(stack), results))

    def _both_cases(self, condition: Dim, rest: Callable[[], list[Any]]) -> list[Any]:
        self.cases += 1
        if self.cases > extents.MAX_CASES:
            raise LimitError(
                f"the model's ranks depend on run-time conditions in more than "
                f"{extents.MAX_CASES} ways. Decide some of them with `shapes` or `constants`"
            )
        return cases.merge(cases.trace(condition, rest), cases.trace(1 - condition, rest))

    def _item(self, value: ir.Value | None, frame: Frame) -> Any:
        if value is None:
            return None
        if value not in frame.values:
            if value.const_value is None:
                raise invalid(f"nothing defines {value.name!r}")
            data = files.array(value.const_value, self.path)
            weight = operands.literal(data, (value.name or "") if frame.is_main else "")
            if weight.node is not None:  # Strings are made by a node, which only this body sees.
                return weight
            frame.values[value] = weight
        return frame.values[value]

    def _node(self, node: ir.Node, frame: Frame) -> list[Step]:
        self.converted += 1
        extents.check_count(self.converted)
        source = frame.caller or _source(node)
        with layer(source):
            inputs = [self._item(value, frame) for value in node.inputs]
            attributes = dict(_attributes(node, frame))
            domain = schemas.domain(node.domain)
            opset = frame.opsets.get(domain, 1)
            if own := self.own_operator(node):
                while inputs and inputs[-1] is None:
                    inputs.pop()
                arguments = {name: self._attribute(a, frame) for name, a in attributes.items()}
                return self._store(node, frame, own(*inputs, **arguments))
            function = self.model.functions.get(node.op_identifier())
            if function is None and (convert := registry.find(domain, node.op_type, opset)):
                results = self._apply(convert, node, inputs, attributes, frame)
                if isinstance(results, Body):
                    return self._inline(node, frame, results.graph, results.frame)
                return self._store(node, frame, results)
            is_local = function is not None
            if function is None:
                function, attributes = schemas.expand(node, opset, inputs, attributes)
            if function is None:
                raise self._unsupported(node)
            defaults = {n: a for n, a in function.attributes.items() if a.value is not None}
            inner = Frame(
                {**frame.opsets, **schemas.opsets(function.opset_imports)},
                dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False)),
                defaults | attributes,
                frame.caller if is_local else source,
                frame.deeper().depth,
            )
            return self._inline(node, frame, function.graph, inner)

    def own_operator(self, node: ir.Node) -> Any:
        key = schemas.domain(node.domain), node.op_type
        return next((each for each in self.operators if (each.domain, each.name) == key), None)

    def _inline(self, node: ir.Node, frame: Frame, graph: ir.Graph, inner: Frame) -> list[Step]:
        outputs = graph.outputs[: len(node.outputs)]

        def store() -> list[Step]:
            with layer(frame.caller or _source(node)):
                return self._store(node, frame, [self._item(value, inner) for value in outputs])

        return [*self._steps(graph, outputs, inner), store]

    def _store(self, node: ir.Node, frame: Frame, results: Any) -> list[Step]:
        results = results if isinstance(results, list | tuple) else [results]
        for n, value in enumerate(node.outputs):
            result = results[n] if n < len(results) else None
            if result is None and (value.uses() or value.is_graph_output()):
                raise unsupported(f"it has no output {n} ({value.name!r})")
            # A weight goes by its name, which is unique only outside functions.
            is_weight = node.op_type == "Constant" and frame.is_main
            if is_weight and result is not None and result.data is not None:
                result = operands.literal(result.data, value.name or "")
            if isinstance(result, Value):
                extents.check_rank(result.rank, value.name)
            if value not in self.given:
                frame.values[value] = result
        return []

    def _apply(
        self,
        convert: registry.Convert,
        node: ir.Node,
        inputs: list[Any],
        attributes: dict[str, ir.Attr],
        frame: Frame,
    ) -> Any:
        signature = _signature(convert)
        keywords = {n for n, p in signature.parameters.items() if p.kind == p.KEYWORD_ONLY}
        takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        if not takes_any and (unknown := sorted(attributes.keys() - keywords)):
            raise unsupported(f"the attribute {' and '.join(map(repr, unknown))} is not supported")
        arguments = {name: self._attribute(a, frame) for name, a in attributes.items()}
        if "opset" in keywords:
            arguments["opset"] = frame.opsets.get(schemas.domain(node.domain), 1)
        if "outputs" in keywords:
            arguments["outputs"] = tuple(bool(value.name) for value in node.outputs)
        while inputs and inputs[-1] is None and not _fits(signature, inputs, arguments):
            inputs.pop()
        schemas.check_inputs(node, frame.opsets.get(schemas.domain(node.domain), 1), inputs)
        nodes = builder.current().graph.nodes
        first = len(nodes)
        try:
            signature.bind(*inputs, **arguments)
            results = convert(*inputs, **arguments)
        except MemoryError as error:
            message = "its constant result does not fit in memory"
            raise builder.failure(errors.OutOfMemoryError, message).exception() from error
        except BAD_OPERANDS as error:
            _stop_at_certain_failure(nodes[first:])
            message = f"it cannot take the inputs {inputs} with its attributes ({error})"
            raise invalid(message) from error
        _stop_at_certain_failure(nodes[first:])
        return results

    def _attribute(self, attribute: ir.Attr, frame: Frame) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, ir.Graph):
                return Body(self, value, frame.deeper())
            if attribute.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS):
                return files.array(value, self.path)
            return value

        value = attribute.value
        is_list = isinstance(value, list | tuple) and not isinstance(value, ir.TypeAndShape)
        return tuple(map(plain, value)) if is_list else plain(value)

    def _unsupported(self, first: ir.Node) -> errors.Error:
        """The error for one unknown operator, which lists all the others too."""
        opsets = schemas.opsets(self.model.opset_imports)
        missing: list[tuple[str, str]] = []
        nodes = dict.fromkeys([*self.pending, first])
        queue = list(nodes)
        for node in queue:
            function = self.model.functions.get(node.op_identifier())
            inner = [n for graph in [*extents.subgraphs(node), function or ()] for n in graph]
            queue += [n for n in inner if n not in nodes]
            nodes.update(dict.fromkeys(inner))
            domain = schemas.domain(node.domain)
            opset = opsets.get(domain, 1)
            known = registry.find(domain, node.op_type, opset) or schemas.has_body(node, opset)
            if node is first or not (known or function is not None or self.own_operator(node)):
                title = f"{domain}{'.' if domain else ''}{node.op_type} (opset {opset})"
                missing.append((title, _source(node).name))
        return unknown_operators(missing)


_signature = cache(inspect.signature)


def _fits(signature: inspect.Signature, inputs: list[Any], arguments: dict[str, Any]) -> bool:
    try:
        signature.bind(*inputs, **arguments)
    except TypeError:
        return False
    return True


def _source(node: ir.Node) -> Source:
    """A node that has no name goes by that of its first output."""
    names = (node.name, *(value.name for value in node.outputs))
    return Source(next(filter(None, names), ""), node.op_type)


def _attributes(node: ir.Node, frame: Frame) -> Iterator[tuple[str, ir.Attr]]:
    for name, attribute in node.attributes.items():
        found = (
            frame.attributes.get(attribute.ref_attr_name or "") if attribute.is_ref() else attribute
        )
        if found is not None and name not in _MEANINGLESS_ATTRIBUTES:
            yield name, found


def _of_declared_rank(output: ir.Value, item: Any) -> Any:
    if isinstance(item, Value) and output.shape is not None and len(output.shape) != item.rank:
        raise errors.ShapeError(
            f"with these inputs, the output {output.name!r} would have rank {item.rank}, not the "
            f"{len(output.shape)} that the model declares. Build for their sizes with `shapes`"
        )
    return item


def _stop_at_certain_failure(nodes: Sequence[Any]) -> None:
    """Inside a body `require` does not raise, but what follows a certain failure has no types."""
    for node in nodes:
        if isinstance(node.primitive, Guard) and node.primitive.condition == 0:
            raise node.primitive.failure.exception()
