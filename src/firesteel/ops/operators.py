"""Python's operators on tensors. `==` stays identity, so that lists can be searched for them."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from firesteel.calling import mistakes
from firesteel.errors import OptionError
from firesteel.symbolic import Expr

_BINARY = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "mod",
    "pow": "power",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "shift_left",
    "rshift": "shift_right",
}
_UNREFLECTED = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "abs": "absolute",
    "invert": "bitwise_not",
    "getitem": "subscript",
}


def _refuse_elements(*_: Any, **__: Any) -> NoReturn:
    error = OptionError("`==` and `!=` do not compare elements. Use `ops.equal` or `ops.not_equal`")
    raise mistakes.locate(error, "a comparison")


@dataclass(frozen=True)
class _Answer:
    """Whether two tensors are the same one. As an operand, a bool would pass for their mask."""

    holds: bool
    shape = dtype = property(_refuse_elements)
    __array__ = _refuse_elements

    def __bool__(self) -> bool:
        return self.holds


def _comparison(kind: type, wants_same: bool) -> Callable[[Any, Any], Any]:
    def compare(x: Any, other: Any) -> Any:
        holds = (x is other) == wants_same
        if not mistakes.is_users(sys._getframe(1)):
            return holds
        if isinstance(other, int | float | np.ndarray | np.generic | Expr):
            _refuse_elements()
        return _Answer(holds) if isinstance(other, kind) else holds

    return compare


def install(kind: type, library: Mapping[str, Callable[..., Any]]) -> None:
    """Give a class Python's operators, from the library's by their names."""

    def define(name: str, function: Callable[..., Any], order: int = 1) -> None:
        setattr(kind, f"__{name}__", lambda *operands: function(*operands[::order]))

    for name, function in (_BINARY | _UNREFLECTED).items():
        define(name, library[function])
    for name, function in _BINARY.items():
        define(f"r{name}", library[function], -1)
    # Without `__iter__`, Python would iterate by subscripts.
    rest = {"eq": _comparison(kind, True), "ne": _comparison(kind, False), "iter": None}
    for name, method in rest.items():
        setattr(kind, f"__{name}__", method)
