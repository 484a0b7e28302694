"""What ONNX's own definitions say: the types that an operator takes, and its body if it has one."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from firesteel import dtypes
from firesteel.errors import UnsupportedError
from firesteel.graph import Value
from firesteel.importers.onnx.refusals import invalid

# The first word that a type's name holds, in ONNX's spelling or NumPy's, gives its kind.
_KINDS = {
    **dict.fromkeys(("seq", "optional", "map"), "container"),
    **dict.fromkeys(("float", "double"), "float"),
    **dict.fromkeys(("string", "object"), "string"),
    **{word: word for word in ("int", "bool", "complex")},
}


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets(imports: Mapping[str, int]) -> dict[str, int]:
    versions = {domain(name): version for name, version in imports.items()}
    newest = onnx.defs.onnx_opset_version()
    if versions.get("", 1) > newest:
        raise UnsupportedError(
            f"the model needs opset {versions['']}, but the installed onnx package only defines "
            f"those up to {newest}"
        )
    return versions


@cache
def find(name: str, opset: int, home: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain(home))
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_body(node: ir.Node, opset: int) -> bool:
    schema: Any = find(node.op_type, opset, node.domain)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def check_inputs(node: ir.Node, opset: int, inputs: Sequence[Any]) -> None:
    """Refuse a node that lacks a required input, or has one of the wrong kind of type."""
    schema = find(node.op_type, opset, node.domain)
    for n, formal in enumerate(schema.inputs if schema else ()):
        item = inputs[n] if n < len(inputs) else None
        # Exporters leave out Resize's `roi`, which opset 11 requires and ONNX Runtime does not.
        if item is None and formal.option == formal.option.Single and node.op_type != "Resize":
            raise invalid(f"its input {formal.name!r} is missing")
        if item is not None and _kind(item) not in _kinds(node.op_type, node.domain, formal.name):
            found = item.dtype.name if isinstance(item, Value) else "a sequence or an optional"
            raise invalid(f"its input {formal.name!r} cannot be {found}")


def _kind(item: Any) -> str:
    if not isinstance(item, Value):
        return "container"
    return next(kind for word, kind in _KINDS.items() if word in item.dtype.name)


@cache
def _kinds(name: str, home: str, parameter: str) -> set[str]:
    """The kinds of type that an input has in any opset. Real files break the finer rules."""
    versions = (find(name, opset, home) for opset in range(1, onnx.defs.onnx_opset_version() + 1))
    formals = [f for schema in versions if schema for f in schema.inputs if f.name == parameter]
    texts = {text for formal in formals for text in formal.types}
    return {next(kind for word, kind in _KINDS.items() if word in text) for text in texts}


def expand(
    node: ir.Node, opset: int, inputs: Sequence[Any], attributes: dict[str, ir.Attr]
) -> tuple[ir.Function | None, dict[str, ir.Attr]]:
    """The function that defines this node, if any, and its attributes with their defaults."""
    schema: Any = find(node.op_type, opset, node.domain)
    if not has_body(node, opset):
        return None, attributes
    check_inputs(node, opset, inputs)
    if unknown := sorted(attributes.keys() - schema.attributes.keys()):
        raise invalid(f"it has no attribute {unknown[0]!r}")
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    attributes = {a.name: ir.serde.deserialize_attribute(a) for a in defaults} | attributes
    if schema.has_function:
        body = schema.get_function_with_opset_version(
            _nearest(schema.function_opset_versions, opset)
        )
    else:
        body = _body_in_context(schema, node, opset, inputs, attributes)
    if not body:
        raise invalid(f"it cannot take the inputs {list(inputs)} with its attributes")
    return ir.serde.deserialize_function(onnx.FunctionProto.FromString(body)), attributes


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _body_in_context(
    schema: Any, node: ir.Node, opset: int, inputs: Sequence[Any], attributes: dict[str, ir.Attr]
) -> bytes:
    call = onnx.helper.make_node(
        node.op_type,
        ["" if item is None else f"input{n}" for n, item in enumerate(inputs)],
        [value.name or "" for value in node.outputs],
        domain=node.domain,
    )
    for name, attribute in attributes.items():
        call.attribute.append(ir.serde.serialize_attribute(attribute))
        call.attribute[-1].name = name
    types = [_type_proto(item).SerializeToString() for item in inputs]
    version = _nearest(schema.context_dependent_function_opset_versions, opset)
    try:
        return schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    except (
        RuntimeError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise invalid(str(error)) from error


def _type_proto(item: Any) -> onnx.TypeProto:
    if not isinstance(item, Value):
        return onnx.TypeProto()
    code = ir.DataType.STRING if item.dtype == dtypes.OBJECT else ir.DataType.from_numpy(item.dtype)
    shape = [n if isinstance(n, int) else None for n in item.shape]
    return onnx.helper.make_tensor_type_proto(int(code), shape)
