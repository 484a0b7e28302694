"""A user's Triton kernel, wrapped in a generated one that takes the plan's arguments.

Kernels reach the compiler as text, so the user's function is copied with all that it refers to.
"""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
import types
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from firesteel import dtypes, symbolic
from firesteel.backends.cuda.source import Source, signature_type
from firesteel.backends.program import Slot
from firesteel.errors import KernelError, ShapeError
from firesteel.graph import Value
from firesteel.graph.custom import Custom, blaming
from firesteel.schedule.plan import Kernel
from firesteel.symbolic import Dim, Expr


def generate(spec: Kernel, source: Source) -> None:
    call = spec.primitive
    assert isinstance(call, Custom) and call.operator.launch is not None
    operator, function = call.operator, call.operator.triton
    operands: Any = spec.operands
    inputs = [Value(x.dtype, x.shape) for x in call.sides(operands)[0]]
    with blaming(operator.title, "`launch` rule", ShapeError):
        settings = dict(operator.call_body(operator.launch, inputs, call.keywords))
    try:
        grid = _grid(settings.pop("grid", None))
        source.warps = int(settings.pop("num_warps", 4))
        source.stages = int(settings.pop("num_stages", 3))
        arguments = [_pointer(source, x) for x in operands]
        arguments += _keywords(source, function, len(operands), settings, call.keywords)
        if len(grid) > 1:
            arguments += [f"_grid{n}={_size(source, grid[n])}" for n in range(len(grid))]
        copies = _Copies(len(grid))
        copies.add(function, name := f"{function.__name__}_body", is_top=True)
    except KernelError as error:
        raise KernelError(f"{operator.title}: {error}") from None
    source.tasks, source.prelude = symbolic.product(grid), copies.text
    source.wait()
    source.write(f"{name}({', '.join(arguments)})")


def _grid(given: Any) -> list[Dim]:
    grid = list(given) if isinstance(given, list | tuple) else [given]
    if not (1 <= len(grid) <= 3 and all(isinstance(n, Integral | Expr) for n in grid)):
        raise KernelError(f"its `launch` rule must give a 'grid' of 1 to 3 sizes, not {given!r}")
    return [n if isinstance(n, Expr) else int(n) for n in grid]


def _pointer(source: Source, x: Any) -> str:
    dtype = dtypes.UINT8 if x.dtype == dtypes.BOOL else x.dtype
    return str(source.parameter(Slot(x.slot), f"*{signature_type(dtype)}"))


def _size(source: Source, size: Dim) -> str:
    """As Triton's own launcher does, it passes 32 bits where those are enough."""
    if not isinstance(size, Expr):
        return str(size)
    if source.settings.large_tensors:
        return str(source.parameter(size, "i64"))
    source.limits[size] = None
    return str(source.parameter(size, "i32"))


def _keywords(
    source: Source, function: Any, first: int, settings: Mapping[str, Any], attributes: Any
) -> list[str]:
    """The arguments after the pointers, each from the `launch` rule or else an attribute."""
    if len(function.params) < first:
        raise KernelError(f"its Triton kernel must start with {first} pointers")
    parameters = function.params[first:]
    for name in settings.keys() - {each.name for each in parameters}:
        raise KernelError(
            f"its `launch` rule gives {name!r}, which its Triton kernel does not take"
        )
    found, given = [], {**attributes, **settings}
    for each in parameters:
        if each.name not in given and not each.has_default:
            raise KernelError(f"neither `launch` nor an attribute gives the argument {each.name!r}")
        value = given.get(each.name, each.default)
        if isinstance(value, Expr) and each.is_constexpr:
            raise KernelError(f"{each.name!r} is a constexpr, but {value} is known only in a run")
        if isinstance(value, Expr):
            text = _size(source, value)
        elif each.is_constexpr or not isinstance(value, int | float):
            text = _literal(value)
        else:
            kind = (
                "float32"
                if isinstance(value, float)
                else "int32"
                if abs(value) < 2**31
                else "int64"
            )
            text = f"tl.full((), {_literal(value)}, tl.{'int1' if type(value) is bool else kind})"
        found.append(f"{each.name}={text}")
    return found


def _literal(value: Any) -> str:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(int(value))
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, tuple):
        return f"({''.join(f'{_literal(item)}, ' for item in value)})"
    if type(value).__module__ == "triton.language.core" and type(value).__name__ == "dtype":
        return f"tl.dtype({value.name!r})"
    raise KernelError(f"a Triton kernel cannot be given {value!r}: use numbers, texts or sizes")


class _Copies:
    """The definitions that a Triton function needs. Each gets a name of its own, as two functions
    may come from modules that mean different things by one name."""

    def __init__(self, grid_axes: int) -> None:
        self.grid_axes = grid_axes
        self.names: dict[int, str] = {}
        self.parts = ["import triton\nimport triton.language as tl"]

    @property
    def text(self) -> str:
        return "\n\n".join(self.parts) + "\n\n"

    def add(self, function: Any, name: str, is_top: bool = False) -> None:
        tree: Any = ast.parse(textwrap.dedent(function.src)).body[0]
        code = function.fn.__code__
        scope = {**function.fn.__globals__, **inspect.getclosurevars(function.fn).nonlocals}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in scope and node.id not in code.co_varnames:
                node.id = self._name(node.id, scope[node.id])
        for parameter, about in zip(tree.args.args, function.params, strict=True):
            parameter.annotation = (
                ast.parse("tl.constexpr", mode="eval").body if about.is_constexpr else None
            )
        if is_top:
            tree.args.defaults = []  # Its caller passes every argument.
        if self.grid_axes > 1:
            tree = _OneAxis(self.grid_axes, is_top).visit(tree)
            tree.args.args += [ast.arg(f"_grid{n}") for n in range(self.grid_axes) if is_top]
        tree.name, tree.returns = name, None
        self.parts.append(f"@triton.jit\n{ast.unparse(tree)}")

    def _name(self, own: str, item: Any) -> str:
        if id(item) in self.names:
            return self.names[id(item)]
        home = getattr(item, "__module__", None) or ""
        name = self.names[id(item)] = f"{own}_{len(self.names)}"
        if isinstance(item, types.ModuleType):
            self.parts.append(f"import {item.__name__} as {name}")
        elif type(item).__name__ == "constexpr":
            self.parts.append(f"{name} = tl.constexpr({_literal(item.value)})")
        elif home.startswith("triton.") and hasattr(item, "__name__"):
            self.parts.append(f"from {home} import {item.__name__} as {name}")
        elif hasattr(item, "src"):
            self.add(item, name)
        else:
            self.parts.append(f"{name} = {_literal(item)}")
        return name


class _OneAxis(ast.NodeTransformer):
    """Launches have one axis, so a block's place in a grid of more is computed from its number."""

    def __init__(self, axes: int, is_top: bool) -> None:
        self.axes, self.is_top = axes, is_top

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        asked = ast.unparse(node.func).rpartition(".")[2].rstrip("_0123456789")
        if asked not in ("program_id", "num_programs"):
            return node
        axis = [*node.args, *(keyword.value for keyword in node.keywords)][0]
        if not self.is_top or not isinstance(axis, ast.Constant) or axis.value not in (0, 1, 2):
            raise KernelError(
                f"with a grid of several axes, only the kernel itself can call {asked}, and with "
                "a plain number"
            )
        n = (0, 1, 2).index(axis.value)
        extent = f"_grid{n}" if n < self.axes else "1"
        inner = "".join(f" // _grid{each}" for each in range(min(n, self.axes)))
        text = extent if asked == "num_programs" else f"tl.program_id(0){inner} % {extent}"
        return ast.parse(text, mode="eval").body
