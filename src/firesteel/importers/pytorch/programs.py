"""From an exported program to a network: its inputs, outputs, weights and free sizes."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

import onnx_ir as ir
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.onnx._internal.exporter import _core, _dynamic_shapes
from torch.utils import _pytree as pytree

from firesteel import symbolic
from firesteel.errors import UnsupportedError
from firesteel.graph import Network, Range
from firesteel.importers import onnx
from firesteel.importers.pytorch import guards, lowering, translation
from firesteel.importers.pytorch import operators as custom


def leaf_name(path: Sequence[Any], root: str = "") -> str:
    """The name of a tensor inside nested lists, dicts and dataclasses: `states_0_key`."""
    keys = (astuple(entry)[0] for entry in path)
    return "_".join(map(str, [root, *keys] if root else keys))


def read(
    program: Any,
    names: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    operators: Any = None,
    **reading: Any,
) -> Network:
    """`names` are for the program's inputs, and `dynamic_shapes` may name their free sizes."""
    rules, outputs = program._guards_code, _output_names(program)
    own = _passed(program)
    program = _lowered(program)  # It may rename the inputs.
    signature, bound = program.graph_signature, custom.known(operators)
    # An engine has no state. What the program changes is an input, and its new value an output.
    state = [s.target for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT]
    stored = {**program.state_dict, **program.constants}
    renamed = dict(zip(_passed(program), names or own, strict=True))
    inputs, weights = dict(renamed), {}
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    for spec in signature.input_specs:
        if spec.kind == InputKind.CUSTOM_OBJ:
            raise UnsupportedError(f"the model holds {spec.target!r}, which is not a tensor")
        if spec.target in stored and (spec.arg.name in used or spec.target in state):
            inputs[spec.arg.name] = spec.target
            if spec.target not in state:
                weights[spec.target] = _weight(spec.target, stored[spec.target])
    results = program.graph.output_node().args[0]
    labels = [f"new_{renamed.get(name, name)}" for name in state] + outputs
    ends = [pair for pair in zip(labels, results, strict=True) if hasattr(pair[1], "meta")]
    ends = ends[len(state) :] + ends[: len(state)]
    if not ends:
        raise UnsupportedError("the model returns no tensor")
    model = translation.translate(program.graph_module, inputs, ends, bound)
    passed = [value for value in model.graph.inputs if value.name not in weights]
    ranges = _name_sizes(passed, program.range_constraints, dynamic_shapes)
    network = onnx.read(
        translation.with_weights(ir.to_proto(model), weights),
        shapes=shapes,
        operators=list(bound.values()),
        **reading,
    )
    guards.add(network, dict(zip(own, passed, strict=False)), ranges, rules)
    return network


def _passed(program: Any) -> list[str]:
    """PyTorch's names for the arguments that are not compiled in."""
    given = (s.arg for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT)
    return [argument.name for argument in given if not isinstance(argument, ConstantArgument)]


def _lowered(program: Any) -> Any:
    with translation.reporting("lower"), lowering.tracing():
        return program.run_decompositions(dict(lowering.decompositions()))


def _output_names(program: Any) -> list[str]:
    """The keys of a dict or a dataclass, or else `output`, or `output_0` and so on."""
    structure = program.call_spec.out_spec
    paths, _ = pytree.tree_flatten_with_path(structure.unflatten([0] * structure.num_leaves))
    return [
        leaf_name(path, "" if path and not isinstance(path[0], pytree.SequenceKey) else "output")
        for path, _ in paths
    ]


def _weight(name: str, tensor: Any) -> ir.TensorProtocol:
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        raise UnsupportedError(f"the weight {name!r} has no values. Load the model's weights first")
    return _core.TorchTensor(torch.view_as_real(tensor) if tensor.is_complex() else tensor)


def _name_sizes(
    inputs: Sequence[ir.Value], constraints: Mapping[Any, Any], dynamic_shapes: Any
) -> dict[str, Range]:
    """Replace PyTorch's symbols, such as `s77`, by readable names, and give each one's range."""
    names: dict[str, str] = {}
    if dynamic_shapes is not None:
        with warnings.catch_warnings(action="ignore"):  # That a name could not be used.
            names = _dynamic_shapes.create_rename_mapping(inputs, dynamic_shapes)
    for value in inputs:
        shape: list[Any] = list(value.shape or ())
        for axis, size in enumerate(shape):
            if not isinstance(size, int):
                shape[axis] = names.setdefault(str(size), f"{value.name}[{axis}]")
        value.shape = ir.Shape(shape)
    ranges = {}
    for symbol, limits in constraints.items():
        if name := names.get(str(symbol)):
            # PyTorch traces as if no size were 0 or 1, but lets both through when it runs.
            low = int(limits.lower) if limits.lower > 2 else 0
            ranges[name] = Range(low, int(min(limits.upper, symbolic.MAX_SIZE)))
    return ranges
