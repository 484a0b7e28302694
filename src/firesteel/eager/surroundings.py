"""What a user's function reads besides its arguments. An engine is stale once that has changed."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from firesteel.calling import GraphOperator

Check: TypeAlias = Callable[[], bool]
"""Whether one thing is still as it was."""

# Every call reads an array's bytes up to this many, and else a grid of about so many elements.
_WHOLE_BYTES = 4096
_SAMPLES = 16
_SCALARS = (int, float, str, bytes, np.generic, type(None))
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_MISSING = object()


def checks(root: GraphOperator[..., Any], arguments: Any) -> list[Check]:
    """For the globals, closures, attributes and items that an operator's code may reach."""
    homes = {_package(getattr(each, "__module__", "")) for each in root.traced}
    return _Search(homes | {"__main__"}).run([root, arguments])


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


class _Search:
    def __init__(self, homes: set[str]) -> None:
        self.homes = homes
        self.checks: list[Check] = []
        # The attributes that any of the code mentions, and those that Python looks up by itself.
        self.names = {"__call__", "__getitem__", "__iter__", "__wrapped__"}
        self.holders: list[tuple[Any, set[str]]] = []  # With the names that were looked up.

    def run(self, waiting: list[Any]) -> list[Check]:
        seen: dict[int, Any] = {}
        while waiting:
            item = waiting.pop()
            if not isinstance(item, _SCALARS) and id(item) not in seen:
                seen[id(item)] = item
                waiting += self._parts(item)
            if not waiting:
                for holder, done in self.holders:
                    waiting += self._attributes(holder, self.names - done)
                    done |= self.names
        return self.checks

    def _is_followed(self, module: Any, file: Any) -> bool:
        """Installed libraries are taken not to change, unless the operator is part of one."""
        package = _package(module)
        is_installed = not isinstance(file, str) or file.startswith(_INSTALLED)
        return package != "firesteel" and (package in self.homes or not is_installed)

    def _parts(self, item: Any) -> Iterable[Any]:
        if isinstance(item, np.ndarray):
            self.checks.append(_contents(item))
        elif isinstance(item, GraphOperator):
            return item.traced
        elif isinstance(item, FunctionType):
            return self._function(item)
        elif isinstance(item, MethodType):
            return item.__func__, item.__self__
        elif isinstance(item, functools.partial):
            return item.func, item.args, item.keywords
        elif isinstance(item, property):
            return [item.fget]
        elif isinstance(item, staticmethod | classmethod):
            return [item.__func__]
        elif isinstance(item, tuple):
            return item
        elif isinstance(item, list | set | dict):
            parts = item.values() if isinstance(item, dict) else item
            self.checks.append(_same_items(parts))
            if isinstance(item, dict):
                self.checks.append(_same_items(item))
            return parts
        elif isinstance(item, ModuleType):
            if self._is_followed(item.__name__, vars(item).get("__file__")):
                self.holders.append((item, set()))
        elif isinstance(item, type):
            file = getattr(inspect.getmodule(item), "__file__", None)
            if self._is_followed(item.__module__, file):
                self.holders.append((item, set()))
                return item.__bases__
        else:
            self.holders.append((item, set()))
            return [type(item)]
        return ()

    def _function(self, function: FunctionType) -> Iterator[Any]:
        yield vars(function).get("__wrapped__")
        around, code = function.__globals__, function.__code__
        if not self._is_followed(around.get("__name__"), code.co_filename):
            return
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()
        global_names = set()
        for each in _instructions(code):
            if each.opname == "LOAD_GLOBAL":
                global_names.add(each.argval)
            elif isinstance(each.argval, str) and "FAST" not in each.opname:
                self.names.add(each.argval)
        for name in global_names & around.keys():
            yield self._watch(functools.partial(around.get, name))
        for cell in function.__closure__ or ():
            yield self._watch(functools.partial(_inside, cell))

    def _attributes(self, holder: Any, names: set[str]) -> Iterator[Any]:
        """Only stored ones, as a property would run the user's code."""
        stored = getattr(holder, "__dict__", None)
        for name in names:
            if inspect.ismemberdescriptor(getattr(type(holder), name, None)):
                yield self._watch(functools.partial(getattr, holder, name, _MISSING))
            elif stored is not None and (name in stored or hasattr(type(holder), name)):
                yield self._watch(functools.partial(stored.get, name))

    def _watch(self, read: Callable[[], Any]) -> Any:
        was = read()
        self.checks.append(lambda: (now := read()) is was or _is_equal_scalar(now, was))
        return was


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _inside(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_equal_scalar(a: Any, b: Any) -> bool:
    """By their text, as -0.0 equals 0.0."""
    return a is b or (type(a) is type(b) and isinstance(a, _SCALARS) and repr(a) == repr(b))


def _same_items(items: Any) -> Check:
    were = list(items)
    return lambda: (
        len(items) == len(were)
        and (all(map(operator.is_, items, were)) or all(map(_is_equal_scalar, items, were)))
    )


def _contents(array: np.ndarray) -> Check:
    array = np.asarray(array)
    if array.nbytes > _WHOLE_BYTES:
        along = round(_SAMPLES ** (1 / max(sum(n > 1 for n in array.shape), 1)))
        array = array[tuple(slice(None, None, -(-n // along)) for n in array.shape)]
    was = array.tobytes()
    return lambda: array.tobytes() == was
