"""The table of ONNX operators.

An operator is one function. Its positional parameters are the node's inputs, with None for one
that is left out, and its keyword-only parameters are the node's attributes, with their defaults.
Strings arrive as `str`, lists as tuples and tensors as arrays. It returns one result or a sequence.

Two keyword names are reserved: `opset` is the model's version of the operator's domain, and
`outputs` says, for each output of the node, whether the model names it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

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


def find(domain: str, name: str, opset: int) -> Convert | None:
    versions = OPERATORS.get((domain, name), {})
    fitting = [since for since in versions if since <= opset]
    return versions[max(fitting)] if fitting else None
