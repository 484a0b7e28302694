"""Between a traced graph's arguments and results, and an engine's inputs and outputs.

An engine takes and gives dense row-major arrays, but PyTorch relies on the strides that it traced,
and on which results share memory. So a tensor whose axes are only reordered, as in `channels_last`,
crosses in the order of its memory, and views of shared memory are taken outside the engine.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from firesteel.errors import UnsupportedError
from firesteel.importers.pytorch import layouts, operators, translation
from firesteel.integrations.torch import tensors
from firesteel.integrations.torch.engines import Engines

Getter = Callable[[Sequence[Any], list[Any]], Any]
"""One result, from the graph's arguments and the engine's outputs."""


@dataclass(frozen=True)
class Input:
    position: int  # Among the graph's arguments.
    name: str
    order: list[int] | None  # Of its axes in memory, unless that is row-major.

    def array(self, given: Any) -> np.ndarray:
        if not isinstance(given, torch.Tensor):
            return np.asarray(given)
        return tensors.to_array(given if self.order is None else given.permute(self.order))


class Boundary:
    """A compiled graph, as AOTAutograd calls it."""

    _boxed_call = True  # It takes its arguments as one list.

    def __init__(self, module: Any, _: Sequence[Any], options: Mapping[str, Any]) -> None:
        graph, facts = module.graph, torch._guards.TracingContext.get().fw_metadata
        self._arguments = graph.find_nodes(op="placeholder")
        self._outputs: dict[Any, int] = {}
        results = graph.output_node().args[0]
        self._sharing = Counter(layouts.base_of(x) for x in results if hasattr(x, "meta"))
        self._getters = [self._getter(result) for result in results]
        self._engines = None
        if not self._outputs:
            return
        ends = [(f"output_{n}", _in_memory_order(node)) for node, n in self._outputs.items()]
        graph.output_node().args = (tuple(node for _, node in ends),)
        graph.eliminate_dead_code()
        inputs = [_input(n, node) for n, node in enumerate(self._arguments) if node.users]
        _sizes_from_tensors([self._arguments[x.position] for x in inputs])
        inputs = [x for x in inputs if self._arguments[x.position].users]
        bound = operators.known(options.get("operators"))
        names = {self._arguments[x.position].name: x.name for x in inputs}
        model = ir.to_proto(translation.translate(module, names, ends, bound))
        # Parameters and buffers, unless the graph itself changes them.
        static = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        weights = [
            x for x in inputs if x.position in static and _is_fixed(self._arguments[x.position])
        ]
        self._engines = Engines(model, inputs, weights, {**options, "operators": [*bound.values()]})

    def __call__(self, arguments: list[Any]) -> list[Any]:
        outputs = self._engines.run(arguments) if self._engines else []
        return [getter(arguments, outputs) for getter in self._getters]

    def _getter(self, node: Any) -> Getter:
        if isinstance(node, list | tuple):
            items = list(map(self._getter, node))
            return lambda *sources: [item(*sources) for item in items]
        if not isinstance(node, torch.fx.Node):
            return lambda *_: node
        if node.op == "placeholder":
            position = self._arguments.index(node)
            return lambda arguments, _: arguments[position]
        base, traced = layouts.base_of(node), node.meta["val"]
        if node is not base and (base.op == "placeholder" or self._sharing[base] > 1):
            view, operands, keywords = node.target, self._getter(node.args), node.kwargs
            return lambda *sources: view(*operands(*sources), **keywords)
        n = self._outputs.setdefault(node, len(self._outputs))
        if not isinstance(traced, torch.Tensor):
            return lambda _, outputs: outputs[n].item()
        _check(traced, node.name)
        order, dtype = _order(traced), traced.dtype
        back = None if order is None else layouts.inverse(order)

        def tensor(_: Sequence[Any], outputs: list[Any]) -> Any:
            if isinstance(outputs[n], np.ndarray):  # Once, as views must have the same base.
                result = tensors.from_array(outputs[n])
                result = torch.view_as_complex(result).detach() if dtype.is_complex else result
                outputs[n] = result if back is None else result.permute(back).detach()
            return outputs[n]

        return tensor


def _check(traced: Any, name: str) -> None:
    if traced.device.type != "cpu" or traced.layout != torch.strided or traced.is_quantized:
        raise UnsupportedError(
            f'backend="firesteel" takes dense tensors on the CPU, but {name!r} is a '
            f"{traced.layout} {traced.dtype} on {traced.device}. For a GPU, call "
            'fs.build(module, example_inputs=..., target="cuda")'
        )


def _order(traced: Any) -> list[int] | None:
    order = layouts.memory_order(traced) if isinstance(traced, torch.Tensor) else None
    return None if order is None or order == sorted(order) else order


def _in_memory_order(node: Any) -> Any:
    order = _order(node.meta["val"])
    return node if order is None else layouts.permuted(node, order)


def _input(position: int, node: Any) -> Input:
    """Make a placeholder stand for its tensor in the order of its memory."""
    traced = node.meta["val"]
    if isinstance(traced, torch.Tensor):
        _check(traced, node.name)
    if (order := _order(traced)) is not None:
        node.meta["val"] = traced.permute(order)
        restored = layouts.permuted(node, layouts.inverse(order))
        node.replace_all_uses_with(restored, lambda user: user is not restored)
    return Input(position, node.name, order)


def _sizes_from_tensors(placeholders: Sequence[Any]) -> None:
    """Dynamo passes each free size as a number too. Read from a shape, it is provably that size."""
    sources = {
        str(size): (node, axis)
        for node in placeholders
        for axis, size in enumerate(getattr(node.meta["val"], "shape", ()))
    }
    for node in placeholders:
        if isinstance(size := node.meta["val"], torch.SymInt):
            if is_concrete_int(size):
                call: tuple[Any, Any] = torch.sym_sum, ([int(size)],)
            elif str(size) in sources:
                call = torch.ops.aten.sym_size.int, sources[str(size)]
            else:
                continue
            with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1]):
                read = node.graph.call_function(*call)
            read.meta["val"] = size
            node.replace_all_uses_with(read)


def _is_fixed(node: Any) -> bool:
    traced = node.meta["val"]
    return isinstance(traced, torch.Tensor) and all(map(is_concrete_int, traced.shape))
