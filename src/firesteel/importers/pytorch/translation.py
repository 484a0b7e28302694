"""From a lowered FX graph to an ONNX model, with the functions of PyTorch's own exporter.

`torch.onnx.export` takes no graph from `torch.compile`. At each call it would also trace again,
load those functions anew and optimize the result, which takes many times as long as translating.
"""

import copy
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch.onnx._internal.exporter import _constants, _core, _dispatching, _fx_passes, _ir_passes

from firesteel.errors import Error, UnsupportedError
from firesteel.importers.pytorch import layouts, lowering, operators
from firesteel.importers.unknown import unknown_operators

_LINES_SHOWN = 6


def _innermost(error: BaseException) -> BaseException:
    return (
        _innermost(error.__cause__) if error.__cause__ and not isinstance(error, Error) else error
    )


def cause_of(error: BaseException) -> str:
    """The start of the innermost message: PyTorch's go on for pages."""
    error = _innermost(error)
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: " + "\n".join(lines[:_LINES_SHOWN])


@contextmanager
def reporting(verb: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(own := _innermost(error), Error):
            raise own from None
        where = f"{str(error).splitlines()[0]} " if error.__cause__ and str(error) else ""
        message = f"PyTorch cannot {verb} the model: {where}{cause_of(error)}"
        raise UnsupportedError(message) from error


def translate(
    module: Any,
    inputs: Mapping[str, str],
    outputs: Sequence[tuple[str, Any]],
    bound: Mapping[str, Any],
) -> ir.Model:
    """A model without weights. `inputs` names the placeholders that it takes, `outputs` has the
    name and the node of each result, and `bound` the custom operators. The module is used up."""
    module.graph.output_node().args = (tuple(node for _, node in outputs),)
    _fx_passes.remove_assertion_nodes(module)
    parts = dict(module.named_modules(remove_duplicate=False))
    for part in parts.values():
        layouts.resolve_strides(part.graph)
        part.graph.eliminate_dead_code()
    registry = copy.copy(lowering.registry())
    registry.functions = dict(registry.functions)
    _bind_or_refuse([node for part in parts.values() for node in part.graph.nodes], registry, bound)
    model = ir.Model(ir.Graph([], [], nodes=[], name="main"), ir_version=_constants.ONNX_IR_VERSION)
    with reporting("translate"), lowering.tracing():
        _fx_passes.insert_type_promotion_nodes(module)
        _translate_part("", module, model, model.graph, registry)
    graph, placeholders = model.graph, module.graph.find_nodes(op="placeholder")
    starts = {node.name: value for node, value in zip(placeholders, graph.inputs, strict=True)}
    graph.inputs.clear()
    for placeholder, name in inputs.items():
        starts[placeholder].name = name
        graph.inputs.append(starts[placeholder])
    for n, ((name, _), value) in enumerate(zip(outputs, graph.outputs, strict=True)):
        # One value may be several outputs, or an input too.
        end = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[end]))
        graph.outputs[n] = end
    for node in graph.all_nodes():
        node.metadata_props.clear()
        if source := node.meta.get("node"):
            node.name = source.meta["layer"]
    model.opset_imports[""] = registry.opset_version
    _ir_passes.add_opset_imports(model)
    return NameFixPass()(model).model


def with_weights(
    model: onnx.ModelProto, weights: Mapping[str, ir.TensorProtocol]
) -> onnx.ModelProto:
    """A copy in which these inputs are weights."""
    result = copy.deepcopy(model)
    del result.graph.input[:]
    result.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    for name, tensor in weights.items():
        stored = result.graph.initializer.add()
        ir.serde.serialize_tensor_into(stored, tensor)
        stored.name = name
    return result


def _layer_name(node: Any) -> str:
    """The path of the module that made a node, and the node's own name."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = re.sub(r"^L\['\w+'\]\.?", "", stack[-1][0]) if stack else ""  # Dynamo's local variable.
    return f"{path}/{node.name}" if path else node.name


def _bind_or_refuse(nodes: Sequence[Any], registry: Any, bound: Mapping[str, Any]) -> None:
    missing = []
    for node in nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        name = operators.name_of(node.target)
        if name in bound:
            registry.functions[name] = [operators.translation(node.target, bound[name])]
        elif _dispatching.dispatch(node, registry)[0] is None:
            is_mutating = name.startswith("auto_functionalized")
            title = f"{node.args[0].name()}, which changes its inputs," if is_mutating else name
            missing.append((title, _layer_name(node)))
    if missing:
        raise unknown_operators(missing)


def _translate_part(path: str, module: Any, model: ir.Model, into: Any, registry: Any) -> None:
    """Translate a graph. The bodies of its branches and loops become functions."""
    bodies = {}
    for name, child in module.named_children():
        domain = _constants.LOCAL_FUNCTION_DOMAIN
        body = ir.Function(domain, f"{path}{name}", graph=ir.Graph((), (), nodes=()), attributes=())
        model.functions[body.identifier()] = bodies[name] = body
        _translate_part(f"{path}{name}__", child, model, body, registry)
    for node in module.graph.nodes:
        node.meta |= {"layer": _layer_name(node), "nn_module_stack": {}}
        if node.op == "get_attr" and isinstance(x := getattr(module, node.target), torch.Tensor):
            node.meta["val"] = x
    _core._translate_fx_graph(
        module.graph,
        model,
        graph_like=into,
        owned_graphs=bodies,
        lower="at_conversion",
        registry=registry,
    )
