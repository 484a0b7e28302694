"""Nodes that bind to the user's operators.

TensorFlow refuses a graph that has a type that it does not know, and to register one would clash
with the user's own library. So a `PyFunc` stands in for such a node while the graph is converted:
it takes any tensors, nothing folds it, and its token can carry the node's type and attributes.
It is never run.
"""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import handler

from firesteel import dtypes, graph, symbolic
from firesteel.errors import ShapeError, UnsupportedError
from firesteel.graph import Source, Value, builder
from firesteel.importers.onnx import files
from firesteel.importers.tensorflow import gaps, nodes
from firesteel.importers.unknown import unknown_operators

OPSET = 18
_STAND_IN, _MARK = "PyFunc", "firesteel:"
# tf2onnx has no rule for these alone, but removes them, or rewrites the patterns that they form.
_REWRITTEN = (
    *("Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch", "TensorArray", "TensorList"),
    *("Assert", "NoOp", "PartitionedCall", "StatefulPartitionedCall", "Var", "ReadVariableOp"),
)


def _call(node: Any) -> tuple[str, dict[str, Any]]:
    """The type and the attributes of a node, or of the one that it stands in for."""
    if node.op == _STAND_IN and (token := node.attr["token"].s.decode()).startswith(_MARK):
        return json.loads(token.removeprefix(_MARK))
    return node.op, {}


def _attributes(node: Any, operator: Any) -> dict[str, Any]:
    """Those that are plain values. Types follow from the inputs, and so does a list's length."""
    found = {}
    for name, value in node.attr.items():
        kind = value.WhichOneof("value")
        if kind == "list":
            plain = [*value.list.i, *value.list.f, *value.list.b, *map(bytes.decode, value.list.s)]
        elif kind == "tensor":
            plain = tf.make_ndarray(value.tensor).tolist()
        elif kind in ("i", "f", "b", "s"):
            plain = value.s.decode() if kind == "s" else getattr(value, kind)
        else:
            continue
        is_count = name == "N" and name not in (operator.attributes or ())
        if not (name.startswith("_") or is_count or plain == []):
            found[name] = plain
    return found


def _stand_in(node: Any, operator: Any, inputs: Iterable[int], outputs: Iterable[int]) -> None:
    if node.op == operator.name:
        token = _MARK + json.dumps([node.op, _attributes(node, operator)])
        for name in set(node.attr) - {"_output_shapes"}:
            del node.attr[name]
        node.op, node.attr["token"].s = _STAND_IN, token.encode()
    for name, types in (("Tin", inputs), ("Tout", outputs)):
        node.attr[name].list.SetInParent()
        node.attr[name].list.type[:] = types


def stand_in_by_definition(
    whole: Any, operators: Sequence[Any], described: Mapping[str, Any]
) -> None:
    """Replace the bound nodes whose `OpDef` is at hand, in `described` or in TensorFlow itself."""
    bound = {operator.name: operator for operator in operators}
    for function in (None, *whole.library.function):
        body, renamed = whole.node if function is None else function.node_def, dict[str, str]()
        for node in body:
            operation = node.op in bound and (described.get(node.op) or nodes.definition(node.op))
            if not operation:
                continue
            inputs = nodes.argument_types(node, operation, operation.input_arg)
            outputs = nodes.argument_types(node, operation, operation.output_arg)
            # Inside a function, a tensor is `node:argument:index`.
            named = zip(operation.output_arg, outputs, strict=True)
            old = (f"{node.name}:{x.name}:{n}" for x, types in named for n in range(len(types)))
            renamed |= {name: f"{node.name}:output:{n}" for n, name in enumerate(old)}
            _stand_in(node, bound[node.op], itertools.chain(*inputs), itertools.chain(*outputs))
        if function is not None and renamed:
            for node in body:
                node.input[:] = [renamed.get(name, name) for name in node.input]
            function.ret.update({key: renamed.get(x, x) for key, x in function.ret.items()})


def refuse_unknown(whole: Any, ends: Sequence[str], operators: Sequence[Any]) -> None:
    """Name any types that TensorFlow lacks, with those that `ends` need and tf2onnx lacks."""
    known = {x.signature.name for x in whole.library.function} | {x.name for x in operators}

    def others(part: Any) -> list[Any]:
        return [node for node in nodes.every_node(part) if _call(node)[0] not in known]

    if unknown := [node for node in others(whole) if not nodes.definition(node.op)]:
        mapped = {*handler.tf_op.create_mapping(OPSET, []), *gaps.SPELLED_OUT}
        needed = others(nodes.part(whole, ends))
        unknown += [x for x in needed if not (x.op in mapped or x.op.startswith(_REWRITTEN))]
        raise unknown_operators(dict.fromkeys((node.op, node.name) for node in unknown))


def stand_in_by_rule(whole: Any, operators: Sequence[Any]) -> None:
    """Replace the bound nodes, with the types and shapes that their operators' rules give."""
    bound, named = {operator.name: operator for operator in operators}, nodes.by_name(whole)
    stand_in_by_definition(whole, operators, {})
    inside = (node for function in whole.library.function for node in function.node_def)
    waiting = {node.name: node for node in whole.node if _call(node)[0] in bound}
    stuck = [node for node in inside if node.op in bound]
    before = {name: nodes.ancestors(named, node.input) for name, node in waiting.items()}
    while waiting and not stuck:
        ready = [node for name, node in waiting.items() if before[name].isdisjoint(waiting)]
        if not ready:
            stuck = [node for node in waiting.values() if node.op in bound]
            break
        specs = iter(nodes.inferred(whole, [x for node in ready for x in nodes.data_inputs(node)]))
        for node in ready:
            inputs = list(itertools.islice(specs, len(nodes.data_inputs(node))))
            _apply_rule(waiting.pop(node.name), bound[_call(node)[0]], inputs)
    if stuck:
        raise UnsupportedError(
            f"node {stuck[0].name!r} ({stuck[0].op}) is in a loop or a function, where its types "
            "cannot be found. Call tf.load_op_library first, or give the model as a SavedModel"
        )


def _apply_rule(node: Any, operator: Any, inputs: Sequence[Any]) -> None:
    attributes = _attributes(node, operator) if node.op == operator.name else _call(node)[1]
    outputs = results(operator, inputs, attributes, node.name)
    _stand_in(node, operator, *([x.dtype.as_datatype_enum for x in xs] for xs in (inputs, outputs)))
    shapes = tf.compat.v1.AttrValue.ListValue(shape=[x.shape.as_proto() for x in outputs])
    node.attr["_output_shapes"].list.CopyFrom(shapes)


def copy_shapes(source: Any, whole: Any) -> None:
    """TensorFlow's optimizer forgets the shapes of stand-ins, and cannot infer them."""
    shaped = (x for x in source.node if x.op == _STAND_IN and "_output_shapes" in x.attr)
    shapes = {node.name: node.attr["_output_shapes"] for node in shaped}
    for node in whole.node:
        if node.name in shapes:
            node.attr["_output_shapes"].CopyFrom(shapes[node.name])


def results(
    operator: Any, inputs: Sequence[Any], attributes: Mapping[str, Any], name: str = ""
) -> list[Any]:
    """The `TensorSpec` of each result of an operator, from those of its inputs."""
    with graph.building(graph.Graph()), graph.layer(Source(name, operator.name)):
        if any(x.shape.rank is None for x in inputs):
            raise builder.failure(ShapeError, "the rank of an input is unknown").exception()
        values = [
            Value(
                dtypes.of(x.dtype.as_numpy_dtype),
                tuple(builder.new_symbol("size") if n is None else n for n in x.shape.as_list()),
            )
            for x in inputs
        ]
        found = tf.nest.flatten(operator(*values, **attributes))
    return [spec(x.shape, x.dtype) for x in found]


def spec(shape: Sequence[symbolic.Dim | str], dtype: Any) -> Any:
    return tf.TensorSpec([n if isinstance(n, int) else None for n in shape], tf.as_dtype(dtype))


def restore(model: onnx.ModelProto, operators: Sequence[Any]) -> None:
    """Give each stand-in the domain, the type and the attributes that bind it to its operator."""
    domains = {operator.name: operator.domain for operator in operators}
    for body in files.graphs(model.graph):
        for node in body.node:
            token = next((a.s.decode() for a in node.attribute if a.name == "token"), "")
            if node.op_type == _STAND_IN and token.startswith(_MARK):
                node.op_type, attributes = json.loads(token.removeprefix(_MARK))
                node.domain = domains[node.op_type]
                del node.attribute[:]
                node.attribute.extend(
                    itertools.starmap(onnx.helper.make_attribute, attributes.items())
                )
    for domain in set(domains.values()) - {each.domain for each in model.opset_import}:
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
