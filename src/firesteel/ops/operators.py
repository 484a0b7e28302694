"""Python's operators on tensors. `==` stays identity: use `ops.equal`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from firesteel.graph import Value
from firesteel.ops import elementwise, products, views
from firesteel.ops.elementwise import apply

_BINARY: dict[str, Callable[[Any, Any], Value]] = {
    **{name: partial(apply, name) for name in ("add", "sub", "mul", "and", "or", "xor")},
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.mod,
    "pow": elementwise.power,
    "matmul": products.matmul,
    "lshift": partial(apply, "shift_left"),
    "rshift": partial(apply, "shift_right"),
}


def install() -> None:
    def define(name: str, function: Callable[..., Value], reflected: bool = False) -> None:
        order = -1 if reflected else 1
        setattr(Value, f"__{name}__", lambda *operands: function(*operands[::order]))

    for name, function in _BINARY.items():
        define(name, function)
        define(f"r{name}", function, reflected=True)
    for name, mirror, function in (
        ("lt", "gt", elementwise.less),
        ("le", "ge", elementwise.less_equal),
    ):
        define(name, function)
        define(mirror, function, reflected=True)
    for name, meaning in (("neg", "neg"), ("abs", "abs"), ("invert", "not")):
        define(name, partial(apply, meaning))
    define("getitem", views.subscript)
    setattr(Value, "__iter__", None)  # noqa: B010 (or Python would iterate by subscripts)
