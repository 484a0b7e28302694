"""`@kernel`: Python's `for`, `if` and `while`, turned into loop IR.

The function's syntax tree is rewritten so that each of those statements asks a `_Flow` what to do,
and is then compiled under its own file name and line numbers. Calling it runs all that is known at
compile time as ordinary Python, and records the rest.

`range` and `parallel` loops and `while` always run at run time. An `if` does when its condition is
a run-time value. Any other loop, such as one over `unroll`, is unrolled.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import textwrap
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import numpy as np

from firesteel.errors import KernelError
from firesteel.lang import control, ir
from firesteel.lang.control import Counted
from firesteel.lang.memory import Variable
from firesteel.symbolic import Expr

_F = TypeVar("_F", bound=Callable[..., Any])
_FLOW = "_kernel_flow"
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)
# In Python 3.11, `ast.parse` fails with a SystemError if another thread enters it too.
_parsing = threading.Lock()

unroll = range
"""A loop over this runs at compile time, so its index can pick a register."""


def kernel(function: _F) -> _F:
    """Make `function` a piece of kernel. Each call to it is inlined in the code being generated."""
    # The lines are read now, as the file may have changed by the time of the first call.
    source = linecache.getlines(function.__code__.co_filename, function.__globals__)

    @functools.cache
    def rewritten() -> Callable[..., Any]:
        with _parsing:
            return _rewrite(function, source)

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            return rewritten()(*args, **kwargs)
        except KernelError as error:
            file = function.__code__.co_filename
            lines = [
                at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == file
            ]
            if lines and not hasattr(error, "line") and not file.startswith(ir.FOLDER):
                error.args = (f"{file}, line {lines[-1]}: {error}",)
                error.line = lines[-1]  # type: ignore[attr-defined]
            raise

    traced.is_kernel = True  # type: ignore[attr-defined]
    return cast(_F, traced)


def _rewrite(function: Any, source: list[str]) -> Callable[..., Any]:
    code = function.__code__
    if not source:
        raise KernelError(f"the source of {code.co_name!r} cannot be found: define it in a file")
    tree = ast.parse(textwrap.dedent("".join(inspect.getblock(source[code.co_firstlineno - 1 :]))))
    ast.increment_lineno(tree, code.co_firstlineno - 1)
    definition = _Rewriter().visit(tree.body[0])
    definition.decorator_list = []
    # Inside this wrapper, the names that the function closes over stay free variables.
    wrapper: Any = ast.parse(f"def wrapper({', '.join({*code.co_freevars, _FLOW})}): pass")
    wrapper.body[0].body = [definition]
    if code.co_name not in code.co_freevars:
        wrapper.body[0].body.insert(0, ast.Global([code.co_name]))
    new = compile(ast.fix_missing_locations(wrapper), code.co_filename, "exec")
    for name in ("wrapper", code.co_name):
        new = next(c for c in new.co_consts if getattr(c, "co_name", None) == name)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple({**cells, _FLOW: types.CellType(_Flow)}[name] for name in new.co_freevars)
    result = types.FunctionType(new, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _own(node: ast.AST, skip: tuple[type, ...]) -> Iterator[ast.AST]:
    """The nodes under `node`, outside those of the kinds to skip."""
    for field, child in ast.iter_fields(node):
        if field == "target" and isinstance(node, ast.For):
            continue
        for item in child if isinstance(child, list) else [child]:
            if isinstance(item, ast.AST) and not isinstance(item, skip):
                yield item
                yield from _own(item, skip)


class _Rewriter(ast.NodeTransformer):
    def visit_For(self, node: ast.For) -> Any:
        callee = (
            ast.unparse(node.iter.func).split(".")[-1] if isinstance(node.iter, ast.Call) else ""
        )
        if callee not in ("range", "parallel"):
            return self.generic_visit(node)
        bounds = f"{_FLOW}.range(*ARGUMENTS)" if callee == "range" else "ITER"
        template = f"START\nfor TARGET in FLOW.count({bounds}):\n LOAD\n BODY\n SAVE\nLOAD"
        arguments = ast.Tuple(cast(ast.Call, node.iter).args, ast.Load())
        return self._expand(node, template, TARGET=node.target, ITER=node.iter, ARGUMENTS=arguments)

    def visit_While(self, node: ast.While) -> Any:
        template = "START\nfor _test in FLOW.repeat():\n LOAD\n _test(TEST)\n BODY\n SAVE\nLOAD"
        return self._expand(node, template, TEST=node.test)

    def visit_If(self, node: ast.If) -> Any:
        template = (
            "START\nif FLOW.then(TEST):\n BODY\n SAVE\n"
            "if FLOW.otherwise():\n LOAD\n ELSE\n SAVE\nLOAD"
        )
        return self._expand(node, template, TEST=node.test)

    def _expand(self, node: ast.For | ast.While | ast.If, template: str, **parts: Any) -> Any:
        stores = (n for n in _own(node, _SCOPES) if isinstance(n, ast.Name))
        names = tuple(dict.fromkeys(n.id for n in stores if isinstance(n.ctx, ast.Store)))
        jumps = [
            n for n in _own(node, (*_SCOPES, ast.For)) if isinstance(n, ast.Break | ast.Continue)
        ]
        jumps_out = bool(jumps) or any(isinstance(n, ast.Return) for n in _own(node, _SCOPES))
        jumps_out |= bool(node.orelse) and not isinstance(node, ast.If)
        self.generic_visit(node)
        flow = f"_flow_{node.lineno}_{node.col_offset}"
        for word, code in (
            ("FLOW", flow),
            ("START", f"{flow} = {_FLOW}({names!r}, locals(), {jumps_out})"),
            ("LOAD", f"[{', '.join(names)}] = {flow}.load(locals())"),
            ("SAVE", f"{flow}.save(locals())"),
        ):
            template = template.replace(word, code)
        tree = ast.parse(template)
        for item in ast.walk(tree):
            ast.copy_location(item, node)
            item.end_lineno, item.end_col_offset = node.lineno, node.col_offset  # type: ignore[attr-defined]
        return _Filler({**parts, "BODY": node.body, "ELSE": node.orelse}).visit(tree).body


class _Filler(ast.NodeTransformer):
    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = parts

    def visit_Name(self, node: ast.Name) -> Any:
        return self.parts.get(node.id, node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        return (
            self.visit(node.value) if isinstance(node.value, ast.Name) else self.generic_visit(node)
        )


class _Unset:
    def __repr__(self) -> str:
        return "a name that is not set on every path to here"


_UNSET = _Unset()


def _is_value(x: Any) -> bool:
    return ir.is_usable(x) if isinstance(x, ir.Operand) else isinstance(x, int | float | Expr)


class _Flow:
    """One statement's run. It carries the names that the statement assigns in variables."""

    def __init__(self, names: tuple[str, ...], scope: dict[str, Any], jumps_out: bool) -> None:
        self.before = {name: scope.get(name, _UNSET) for name in names}
        self.jumps_out = jumps_out
        self.variables: dict[str, Variable] | None = None  # None while it is compile-time.
        self.set_by_then: dict[str, Variable] = {}
        self.open = ExitStack()
        self.side = ""

    @staticmethod
    def range(*bounds: Any) -> Counted:
        return Counted(0, *bounds) if len(bounds) == 1 else Counted(*bounds)

    def _start(self) -> None:
        if self.jumps_out:
            raise KernelError("return, break, continue and a loop's else only work at compile time")
        self.variables = {name: Variable(x) for name, x in self.before.items() if _is_value(x)}

    def count(self, bounds: Counted) -> Iterator[Any]:
        self._start()
        step = bounds.step if isinstance(bounds.step, int | np.integer) else 1
        if step == 0:
            raise KernelError("the step of a loop cannot be 0")
        if step > 0:
            yield self.open.enter_context(control.loop(bounds))
        else:
            mirrored = Counted(-bounds.start, -bounds.stop, -step)
            yield -self.open.enter_context(control.loop(mirrored))

    def repeat(self) -> Iterator[Any]:
        self._start()
        yield self.open.enter_context(control.repeat())

    def then(self, condition: Any) -> bool:
        if not isinstance(condition, ir.Operand | Expr):
            self.taken = bool(condition)
            return self.taken
        self._start()
        self.sides, self.side = control.fork(condition), "then"
        self.open.enter_context(control.inside(self.sides[0]))
        return True

    def otherwise(self) -> bool:
        if self.variables is None:
            return not self.taken
        self.side = "else"
        self.open.enter_context(control.inside(self.sides[1]))
        return True

    def load(self, scope: dict[str, Any]) -> list[Any]:
        if self.variables is None:
            return [scope.get(name, _UNSET) for name in self.before]
        held = self.variables
        return [held[name].get() if name in held else x for name, x in self.before.items()]

    def save(self, scope: dict[str, Any]) -> None:
        if self.variables is None:
            return
        for name, before in self.before.items():
            now = scope.get(name, _UNSET)
            if name in self.variables:
                self.variables[name].set(now)
            elif before is not _UNSET and now is not before and not isinstance(before, ir.Operand):
                raise KernelError(f"{name!r} is a compile-time value, so it cannot change here")
            elif self.side == "then" and _is_value(now):
                self.set_by_then[name] = Variable(now)
            elif self.side == "else" and _is_value(now) and name in self.set_by_then:
                self.variables[name] = self.set_by_then[name]
                self.variables[name].set(now)
        self.open.close()
