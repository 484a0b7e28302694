"""The table of ONNX operators.

An operator is one function. Its positional parameters are the node's inputs, with None for one
that is left out, and its keyword-only parameters are the node's attributes, with their defaults.
Strings arrive as `str`, lists as tuples, tensors as arrays, graphs as `converter.Body` and types as
`onnx_ir.TypeAndShape`. It returns one result, or a list or tuple of them.

Two keyword names are reserved: `opset` is the model's version of the operator's domain, and
`outputs` says, for each output of the node, whether the model names it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import onnx_ir as ir

from firesteel import dtypes
from firesteel.importers.onnx.refusals import invalid, unsupported

Convert = Callable[..., Any]
_F = TypeVar("_F", bound=Convert)

OPERATORS: dict[tuple[str, str], dict[int, Convert]] = {}
"""For each domain and name, the function for each opset at which the meaning changed."""


def operator(*names: str, domain: str = "", since: int = 1) -> Callable[[_F], _F]:
    """Register the meaning that these operators have from opset `since` until the next entry."""

    def register(function: _F) -> _F:
        for name in names:
            versions = OPERATORS.setdefault((domain, name), {})
            assert since not in versions, f"{name} is defined twice"
            versions[since] = function
        return function

    return register


microsoft = partial(operator, domain="com.microsoft")
classical = partial(operator, domain="ai.onnx.ml")


def find(domain: str, name: str, opset: int) -> Convert | None:
    versions = OPERATORS.get((domain, name), {})
    fitting = [since for since in versions if since <= opset]
    return versions[max(fitting)] if fitting else None


def element_type(code: int) -> dtypes.DType:
    """The type for a number of `TensorProto.DataType`. Strings are objects."""
    try:
        return supported(ir.DataType(code).numpy())
    except (TypeError, ValueError):
        raise invalid(f"{code!r} is not an element type") from None


def supported(dtype: dtypes.DType) -> dtypes.DType:
    if dtype.kind == "c":
        raise unsupported(f"{dtype} tensors are not supported")
    return dtype
