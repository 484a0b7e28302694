"""PyTorch's custom operator `domain::name` binds to the `Operator` with that domain and name."""

import re
from typing import Any

import onnx_ir as ir
from torch.onnx._internal.exporter import _core, _registration

from firesteel.format.operators import listed

REGISTERED: dict[str, Any] = {}
"""The operators that were given to PyTorch, by its name for them."""


def torch_name(operator: Any) -> str:
    parts = (operator.domain or "firesteel", operator.name)
    return "::".join(re.sub(r"\W|^(?=\d)", "_", part, flags=re.ASCII) for part in parts)


def known(given: Any) -> dict[str, Any]:
    """The registered operators and these, by PyTorch's name for them."""
    return REGISTERED | {torch_name(operator): operator for operator in listed(given)}


def name_of(target: Any) -> str:
    """The name of what an FX node calls."""
    return target.name() if hasattr(target, "name") else target.__name__


def translation(target: Any, operator: Any) -> Any:
    """The exporter's entry for one custom node: tensors are inputs, and the rest attributes."""
    schema = target._schema

    def convert(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        inputs, attributes = [], {}
        for argument in schema.arguments:
            value = given.get(argument.name, argument.default_value)
            if "Tensor" in str(argument.type):
                inputs += value if isinstance(value, list) else [value]
            elif value is not None:
                attributes[argument.name] = value
        while inputs and inputs[-1] is None:
            inputs.pop()
        node = ir.node(
            operator.name,
            inputs,
            attributes,
            domain=operator.domain,
            num_outputs=len(schema.returns),
            version=1 if operator.domain else None,
        )
        _core.current_tracer.nodes.append(node)
        return node.outputs[0] if len(node.outputs) == 1 else list(node.outputs)

    return _registration.OnnxDecompMeta(convert, target, None, skip_signature_inference=True)
