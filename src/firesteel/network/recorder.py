"""Adding layers to a network: calls of operators, branches and loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from firesteel import dtypes, ops, symbolic
from firesteel.calling import GraphOperator, nests, recording
from firesteel.calling.mistakes import user_line
from firesteel.calling.operator import adapted, array_of, float_among
from firesteel.errors import ModelError, OptionError, ShapeError, UnsupportedError
from firesteel.graph import Source, Value, builder, layer
from firesteel.importers.onnx.registry import supported
from firesteel.network import calls
from firesteel.network.model import Model, element_type
from firesteel.network.tensors import Layer, Tensor
from firesteel.ops.elementwise import tensors as of_one_type
from firesteel.runtime.buffer import as_tensor
from firesteel.symbolic import Expr, Symbol

_SIZE = GraphOperator(ops.from_sizes, "Size")


class Recorder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._graph, self._prefix = model.main, ""
        self._tensors: dict[ir.Value, Tensor] = {}
        self._layers: dict[ir.Node, Layer] = {}

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a network cannot be copied or pickled. Use `fs.read(it.to_onnx())`")

    def tensor(self, value: ir.Value) -> Tensor:
        return self._tensors.setdefault(value, Tensor(self, value))

    def layer(self, node: ir.Node) -> Layer:
        return self._layers.setdefault(node, Layer(self, node))

    def constant(self, data: Any, dtype: Any = None, name: str | None = None) -> Tensor:
        if isinstance(data, Value) and data.data is not None:
            data, name = data.data, name or data.name or None
        is_literal = dtype is None and isinstance(data, list | tuple | float)
        array = array_of(data) if is_literal else np.asarray(as_tensor(data, "the constant"))
        wanted = supported(array.dtype.newbyteorder("=") if dtype is None else dtypes.of(dtype))
        if wanted.kind in "OSUT":
            raise OptionError(f"a constant must be made of numbers, not {data!r}")
        # The caller may go on to change an array that can be written.
        array = array.astype(wanted, order="C", copy=array.flags.writeable)
        model = self.model
        name = model.new_name(f"{self._prefix}constant") if name is None else model.claim(name)
        return self.tensor(model.add_constant(array, name))

    def own(self, item: Any, like: np.dtype | None = None) -> ir.Value:
        """A tensor of this network for a tensor, an array, a number or a size."""
        if isinstance(item, Tensor):
            if item.recorder is not self:
                raise OptionError(f"the tensor {item.name!r} belongs to another network")
            return item.value
        if isinstance(item, Expr):
            return self.call(_SIZE, [item], {}).value
        if item is None or isinstance(item, Layer):
            raise OptionError(f"expected a tensor, not {item!r}")
        return self.constant(adapted(item, like) if isinstance(item, np.ndarray) else item).value

    @contextmanager
    def scope(self, name: str = "", graph: ir.Graph | None = None) -> Iterator[None]:
        """Put `name/` before the names of new layers, and add them to `graph`."""
        outer = self._graph, self._prefix
        self._graph = self._graph if graph is None else graph
        self._prefix += f"{name}/" if name else ""
        token = recording.inside.set(self)
        try:
            yield
        finally:
            recording.inside.reset(token)
            self._graph, self._prefix = outer

    def _place(self, inputs: Sequence[ir.Value | None]) -> ir.Graph:
        """The graph for a new layer. One that reads a tensor of a finished body joins that body."""
        given = [value for value in inputs if value is not None]
        graphs: list[Any] = [self._graph, *(value.graph for value in given)]
        innermost = max(graphs, key=lambda graph: len(self.model.enclosing(graph)))
        for value in given:
            self.model.require_visible(value, innermost)
        return innermost

    def call(
        self, operator: GraphOperator[..., Any], args: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        if calls.has_one_type(operator):
            args = self._of_one_type(args)
        leaves, structure = nests.flatten((args, keywords))
        like = self._float_among(leaves)
        leaves = [x if isinstance(x, Expr) else self.own(x, like) for x in leaves]
        if operator.inline:
            given = (x if isinstance(x, Expr) else self.tensor(x) for x in leaves)
            args, keywords = nests.rebuild(structure, given)
            stem = self.model.new_name(self._prefix + operator.name).removeprefix(self._prefix)
            with self.scope(stem):
                return operator.function(*args, **keywords)

        inputs = [x for x in leaves if not isinstance(x, Expr)]
        sizes = {}
        for size in symbolic.symbols(*(x for x in leaves if isinstance(x, Expr))):
            owner, axis = self._having(size, inputs)
            inputs += [] if owner in inputs else [owner]
            sizes[size] = inputs.index(owner), axis
        numbers = itertools.count()
        slots = tuple(x if isinstance(x, Expr) else next(numbers) for x in leaves)
        call = calls.Call(operator, structure, slots, sizes, user_line())
        graph, kind = self._place(inputs), calls.type_name(operator)
        operands = list(map(self.model.item, inputs))
        with self.model.scratch(), layer(Source(operator=operator.name)):
            results, arrangement = call.emit(operands)
        stem = self._prefix + operator.name
        node = self.model.add_node(
            graph, stem, kind, inputs, domain=calls.DOMAIN, outputs=len(results)
        )
        node.meta["call"] = call
        self.model.values.update(zip(node.outputs, results, strict=True))
        return nests.rebuild(arrangement, map(self.tensor, node.outputs))

    def _of_one_type(self, args: Sequence[Any]) -> Sequence[Any]:
        """Numbers as constants, which a rewrite then finds as it does in an imported network."""
        like = next((Value(x.dtype, ()) for x in args if isinstance(x, Tensor)), None)
        if like is None:
            return args

        def gives_way(x: Any) -> bool:
            if isinstance(x, np.generic | np.ndarray):
                return dtypes.is_float(like.dtype) or np.can_cast(x.dtype, like.dtype)
            return isinstance(x, int | float)

        with self.model.scratch():
            return [of_one_type(like, x)[1] if gives_way(x) else x for x in args]

    def _float_among(self, items: Sequence[Any]) -> np.dtype | None:
        return float_among(
            self.model.item(x.value) for x in items if isinstance(x, Tensor) and x.recorder is self
        )

    def _having(self, size: Symbol, near: Sequence[ir.Value]) -> tuple[ir.Value, int]:
        """A tensor and its axis of this size."""
        model, around = self.model, self.model.enclosing(self._place(near))
        for value in itertools.chain(model.inputs, near, list(model.values)):
            shape = getattr(model.item(value), "shape", ())
            if size in shape and value.graph in around:
                return value, shape.index(size)
        raise ShapeError(f"no tensor here has the size {size}. Take sizes from a tensor's `shape`")

    def node(
        self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any], **options: Any
    ) -> list[Tensor]:
        """Add a layer that is an ONNX node."""
        like = self._float_among(inputs)
        values = [None if x is None else self.own(x, like) for x in inputs]
        stem, graph = self._prefix + operator.lower(), self._place(values)
        for value in filter(None, values):
            self.model.item(value)
        node = self.model.add_node(graph, stem, operator, values, attributes, **options)
        try:
            self.model.infer(node)
        except BaseException:
            graph.remove(node, safe=True)
            raise
        return list(map(self.tensor, node.outputs))

    def _body(
        self, name: str, around: ir.Graph, inputs: Sequence[Value], trace: Callable[..., Any]
    ) -> ir.Graph:
        model = self.model
        body = ir.Graph([], [], nodes=[], name=model.new_name(name))
        model.parents[body] = around
        for x in inputs:
            kind = ir.TensorType(element_type(x.dtype))
            body.inputs.append(
                ir.Value(
                    name=model.new_name(f"{self._prefix}{x.name}"),
                    type=kind,
                    shape=ir.Shape([None] * x.rank),
                )
            )
            model.values[body.inputs[-1]] = Value(x.dtype, x.shape)
        with self.scope(graph=body):
            for result in trace(*map(self.tensor, body.inputs)):
                body.outputs.append(self.made_in(body, self.own(result)))
        return body

    def made_in(self, body: ir.Graph, value: ir.Value) -> ir.Value:
        """A tensor as a result of a body, which ONNX wants a node of that body to make."""
        self.model.require_visible(value, body)
        if value.graph is body and value.producer() is not None and value not in body.outputs:
            return value
        with self.scope(graph=body):
            return self.node("Identity", [self.tensor(value)], {})[0].value

    def _require_alike(self, first: Sequence[Value], second: Sequence[Value], what: str) -> None:
        if [(x.dtype, x.rank) for x in first] != [(x.dtype, x.rank) for x in second]:
            raise ModelError(f"{what} {list(first)} and {list(second)}: types and ranks must agree")

    def branch(self, condition: Any, then: Any, otherwise: Any) -> list[Tensor]:
        holds = self.own(
            ops.cast(self.tensor(self.own(condition)), bool)
            if isinstance(condition, Expr)
            else condition
        )
        around = self._place([holds])
        sides = {
            "then_branch": self._body("then", around, (), then),
            "else_branch": self._body("otherwise", around, (), otherwise),
        }
        first, second = ([self.model.item(x) for x in body.outputs] for body in sides.values())
        self._require_alike(first, second, "the two branches give")
        return self.node("If", [self.tensor(holds)], sides, outputs=len(first))

    def loop(self, count: Any, holds: Any, initial: Sequence[Any], step: recording.Step) -> Any:
        """The body is traced again for as long as it changes a size that was taken to stay."""

        def scalar(x: Any, dtype: np.dtype) -> Tensor:
            tensor = self.tensor(self.own(x))
            tensor = tensor if tensor.dtype == dtype else ops.cast(tensor, dtype)
            return ops.reshape(tensor, ()) if tensor.rank else tensor

        def trace(trip: Tensor, going: Tensor, *state: Tensor) -> list[Any]:
            again, results = step(trip, list(state))
            return [going if again is None else scalar(again, dtypes.BOOL), *results]

        limits = [
            None if x is None else scalar(x, t)
            for x, t in ((count, dtypes.INT64), (holds, dtypes.BOOL))
        ]
        starts = [self.tensor(self.own(x)) for x in initial]
        around = self._place([x.value for x in (*limits, *starts) if x is not None])
        counters = [Value(dtypes.INT64, (), name="trip"), Value(dtypes.BOOL, (), name="going")]
        carried, free = [Value(x.dtype, x.shape, name="carried") for x in starts], list[Symbol]()
        while True:
            body = self._body("body", around, [*counters, *carried], trace)
            following = [self.model.item(x) for x in body.outputs[1 : 1 + len(carried)]]
            self._require_alike(carried, following, "before and after a trip, the loop carries")
            known = len(free)
            with self.model.scratch():
                for x, y in zip(carried, following, strict=True):
                    for axis, (before, after) in enumerate(zip(x.shape, y.shape, strict=True)):
                        if before != after and before not in free:
                            free.append(builder.new_symbol("carried"))
                            x.shape = (*x.shape[:axis], free[-1], *x.shape[axis + 1 :])
            if len(free) == known:
                return self.node(
                    "Loop", [*limits, *starts], {"body": body}, outputs=len(body.outputs) - 1
                )
