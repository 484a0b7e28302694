"""A frozen graph's inputs and outputs: which they are, their names, and their shapes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from firesteel.errors import ModelError
from firesteel.importers.names import unique
from firesteel.importers.onnx.reader import pick
from firesteel.importers.tensorflow import custom, nodes
from firesteel.importers.tensorflow.sources import Frozen, settled

_OPTIONAL = "PlaceholderWithDefault"
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_ONE_RESULT = ("FusedBatchNorm", "Merge")  # Their other outputs are for training.
_NO_RESULTS = ("Const", "Switch", "Assign", "Apply", "Save", "Restore", "Placeholder")


@dataclass(frozen=True)
class Part:
    """The part of a graph that is to be converted, with its tensors by the engine's names."""

    graph: Any
    inputs: dict[str, str]
    outputs: dict[str, str]
    renamed: dict[str, str]  # From each spelling in the keywords to the engine's name.

    @property
    def names(self) -> dict[str, str]:
        """One name for each tensor, which is that of the input if it is one."""
        return {tensor: name for name, tensor in (*self.outputs.items(), *self.inputs.items())}


def choose(frozen: Frozen, reading: Mapping[str, Any]) -> Part:
    """A tensor has the keywords' first spelling, or its signature's name, or else has no `:0`."""
    frozen, reading = _told_apart(frozen, reading)
    graph, named = frozen.graph, nodes.by_name(frozen.graph)
    aliases = frozen.inputs | frozen.outputs
    tensors: dict[str, str] = {}
    for option in ("inputs", "outputs", "shapes", "constants", "dtypes"):
        tensors |= {x: _tensor(x, option, aliases, named) for x in _names(reading.get(option, ()))}
    names = {tensor: name for name, tensor in reversed([*tensors.items(), *aliases.items()])}

    def given(option: str) -> list[str]:
        return [tensors[name] for name in _names(reading.get(option, ()))]

    def name_of(tensor: str) -> str:
        return names.get(tensor, tensor.removesuffix(":0"))

    wanted = {name_of(tensor): tensor for tensor in given("outputs")} or frozen.outputs
    wanted = wanted or {name_of(tensor): tensor for tensor in _last_tensors(graph)}
    asked = {tensors[name]: shape for name, shape in reading.get("shapes", {}).items()}
    pinned = {tensors[name]: np.shape(x) for name, x in reading.get("constants", {}).items()}
    starts = {}
    for tensor in dict.fromkeys([*given("inputs"), *pinned]):
        starts[tensor] = _cut(graph, named, tensor, tensor in asked or tensor in pinned)
    for node in graph.node:
        if node.op == _OPTIONAL:
            _settle_optional(node, f"{node.name}:0" in asked)
    ends = {name: starts.get(tensor, tensor) for name, tensor in wanted.items()}
    is_cut = "inputs" in reading or "outputs" in reading
    kept = [*ends.values(), *starts.values(), *(() if is_cut else frozen.inputs.values())]
    graph = nodes.part(graph, kept)
    _refuse_state(graph, bool(frozen.tables))
    custom.refuse_unknown(graph, kept, reading["operators"])

    named = nodes.by_name(graph)
    own = [f"{node.name}:0" for node in graph.node if node.op in nodes.PLACEHOLDERS]
    for tensor in (*frozen.inputs.values(), *own):
        if tensor in own and tensor not in starts.values():
            starts[tensor] = tensor
    for tensor, placeholder in starts.items():
        node = named[nodes.node_name(placeholder)]
        shape = asked.get(tensor, pinned.get(tensor) if _declared(node) is None else None)
        _set_shape(graph, node, settled(name_of(tensor), _declared(node), shape))
    inputs = {name_of(tensor): placeholder for tensor, placeholder in starts.items()}
    return Part(graph, inputs, ends, {name: name_of(tensor) for name, tensor in tensors.items()})


def _told_apart(frozen: Frozen, reading: Mapping[str, Any]) -> tuple[Frozen, Mapping[str, Any]]:
    """A signature may give a state one name on its way in and on its way out. ONNX cannot."""
    taken = {*frozen.inputs, *frozen.outputs}
    shared = [x for x, tensor in frozen.outputs.items() if frozen.inputs.get(x, tensor) != tensor]
    new = {name: unique(f"{name}_out", taken) for name in shared}
    if "outputs" in reading:
        asked = [new.get(x.removesuffix(":0"), x) for x in _names(reading["outputs"])]
        reading = {**reading, "outputs": asked}
    return replace(frozen, outputs={new.get(k, k): x for k, x in frozen.outputs.items()}), reading


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _tensor(name: str, option: str, aliases: Mapping[str, str], named: Mapping[str, Any]) -> str:
    if (short := str(name).removesuffix(":0")) in aliases:
        return aliases[short]
    base, _, port = short.partition(":")
    if base in named and (not port or port.isdecimal()):
        types = nodes.output_types(named[base])
        if types is None or int(port or 0) < len(types):
            return f"{base}:{int(port or 0)}"
    is_input = option in ("shapes", "constants")
    likely = [x.name for x in named.values() if x.op in nodes.PLACEHOLDERS or not is_input]
    ordered = [*aliases, *(likely[::-1] if option == "outputs" else likely)]
    return pick([name], {x: x for x in ordered if x != name}, option)[0]


def _last_tensors(graph: Any) -> list[str]:
    """Those that nothing reads, short of what a graph's construction leaves behind."""
    named, found = nodes.by_name(graph), []
    read = {nodes.node_name(x) for node in graph.node for x in node.input}
    inputs = {node.name for node in graph.node if node.op in (*nodes.PLACEHOLDERS, _OPTIONAL)}
    for node in graph.node:
        if node.name in read or node.op.startswith(_NO_RESULTS):
            continue
        sources = [named.get(nodes.node_name(x)) for x in node.input]
        is_pivot = node.op == "Identity" and any(x and x.op == "Switch" for x in sources)
        if not is_pivot and not (inputs and inputs.isdisjoint(nodes.ancestors(named, [node.name]))):
            types = nodes.output_types(node)
            count = 1 if types is None or node.op.startswith(_ONE_RESULT) else len(types)
            found += [f"{node.name}:{port}" for port in range(count)]
    # Each variable of a loop has an exit, of which the model mostly uses few.
    found = [x for x in found if named[nodes.node_name(x)].op != "Exit"] or found
    if not found:
        raise ModelError("the graph has no outputs that can be found. Name them in `outputs`")
    return found


def _cut(graph: Any, named: Mapping[str, Any], tensor: str, has_shape: bool) -> str:
    """The placeholder that now gives this tensor to its readers."""
    name, _, port = tensor.partition(":")
    if named[name].op == _OPTIONAL:
        _settle_optional(named[name], True)
    if named[name].op in nodes.PLACEHOLDERS:
        return tensor
    types = nodes.output_types(named[name])
    if has_shape:  # Then the nodes before it may be of any type.
        typed = named[name].attr.get("T")
        spec = tf.TensorSpec(
            None, types[int(port)] if types else typed.type if typed else "float32"
        )
    else:
        custom.refuse_unknown(nodes.part(graph, [tensor]), [tensor], ())
        (spec,) = nodes.inferred(graph, [tensor])
    fresh = f"{name}/input_{port}"
    while fresh in named:
        fresh += "_"
    for node in graph.node:
        node.input[:] = [fresh if nodes.tensor_name(x) == tensor else x for x in node.input]
    node = graph.node.add(name=fresh, op="Placeholder")
    node.attr["dtype"].type = spec.dtype.as_datatype_enum
    node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())
    return f"{fresh}:0"


def _settle_optional(node: Any, is_input: bool) -> None:
    if is_input:
        node.op, node.input[:] = "Placeholder", []
    else:
        node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
        del node.attr["dtype"], node.attr["shape"]


def _declared(placeholder: Any) -> Sequence[int | None] | None:
    shape = placeholder.attr["shape"].shape if "shape" in placeholder.attr else None
    return None if shape is None or shape.unknown_rank else tf.TensorShape(shape).as_list()


def _set_shape(graph: Any, placeholder: Any, sizes: Sequence[int | None]) -> None:
    declared = _declared(placeholder)
    if declared is not None and not tf.TensorShape(sizes).is_subtype_of(tf.TensorShape(declared)):
        for node in graph.node:  # What the file says of other shapes no longer holds.
            node.attr.pop("_output_shapes", None)
    placeholder.attr.pop("_output_shapes", None)
    placeholder.attr["shape"].shape.CopyFrom(tf.TensorShape(sizes).as_proto())


def _refuse_state(graph: Any, has_tables: bool) -> None:
    for node in graph.node:
        if node.op == "LookupTableFindV2" and not has_tables:
            raise ModelError(
                f"node {node.name!r} reads a lookup table, whose contents are not in the graph. "
                "Give the model as a SavedModel of TensorFlow 2"
            )
        if node.op in _VARIABLES:
            raise ModelError(
                f"the graph is not frozen: the variable {node.name!r} has its value elsewhere. "
                "Give the SavedModel, or freeze it with convert_variables_to_constants"
            )
