"""Python's operators on tensors. `==` stays identity: use `ops.equal`."""

from collections.abc import Callable, Mapping
from typing import Any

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


def install(kind: type, library: Mapping[str, Callable[..., Any]]) -> None:
    """Give a class Python's operators, from the library's by their names."""

    def define(name: str, function: Callable[..., Any], order: int = 1) -> None:
        setattr(kind, f"__{name}__", lambda *operands: function(*operands[::order]))

    for name, function in (_BINARY | _UNREFLECTED).items():
        define(name, library[function])
    for name, function in _BINARY.items():
        define(f"r{name}", library[function], -1)
    setattr(kind, "__iter__", None)  # noqa: B010 (or Python would iterate by subscripts)
