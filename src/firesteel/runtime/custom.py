"""The bodies of users' operators that an engine file cannot hold: NumPy functions and C ones."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firesteel.errors import FileError, HostOperatorError, ShapeError
from firesteel.format.operators import PREFIX, Call, listed


@dataclass(frozen=True)
class Bodies:
    title: str
    numpy: Callable[..., Any] | None = None
    library: str | None = None  # An absolute path.
    symbol: str = ""

    def address(self) -> int:
        """Of the C function. Its library is loaded on first use, and stays."""
        assert self.library is not None
        try:
            function = _library(self.library)[self.symbol]
        except OSError as error:
            raise FileError(f"{self.title}: its library cannot be loaded: {error}") from None
        except AttributeError:
            raise HostOperatorError(
                f"{self.title}: {self.library!r} has no symbol {self.symbol!r}. Check the name, "
                'and in C++ declare the function `extern "C"`'
            ) from None
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    @functools.cached_property
    def _takes(self) -> frozenset[str] | None:
        return _keyword_names(self.numpy)

    def run(
        self, call: Call, inputs: Sequence[np.ndarray], types: Sequence[tuple[np.dtype, Any]]
    ) -> list[np.ndarray]:
        """The NumPy function's results. `types` has theirs, and then any workspace's."""
        assert self.numpy is not None
        keywords = dict(call.attributes)
        if call.has_workspace:
            *types, (_, size) = types
            keywords["workspace"] = np.empty(size, np.uint8)
        given = self.numpy(*inputs, **_among(self._takes, keywords))
        arrays = list(map(np.asarray, given if isinstance(given, tuple | list) else [given]))
        if len(arrays) != len(types):
            raise HostOperatorError(
                f"{self.title}: its NumPy function gave {len(arrays)} results, but its rule says "
                f"{len(types)}"
            )
        for n, (array, (dtype, shape)) in enumerate(zip(arrays, types, strict=True)):
            fits = np.can_cast(array.dtype, dtype, "same_kind")
            if array.shape != shape or not fits:
                raise (ShapeError if fits else HostOperatorError)(
                    f"{self.title}: its NumPy function gave {array.dtype.name}{list(array.shape)} "
                    f"as result {n}, but its rule says {dtype.name}{list(shape)}"
                )
            arrays[n] = array.astype(dtype, copy=False)
        return arrays


@functools.cache
def _library(path: str) -> ctypes.CDLL:
    # A symbol that it lacks is then an error now, and not the end of the process in a run.
    return ctypes.CDLL(path, os.RTLD_NOW)


def accepted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the keywords that a function takes, as few rules need every attribute."""
    return _among(_keyword_names(function), keywords)


def _among(names: frozenset[str] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if names is None or name in names}


def _keyword_names(function: Any) -> frozenset[str] | None:
    """None if it takes any."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A function that is written in C.
        return None
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else frozenset(parameters)


def by_name(given: Any) -> dict[str, Any]:
    """The bodies of some operators, under the names by which engines call them."""
    if isinstance(given, Mapping):
        return dict(given)
    return {PREFIX + each.host.title: each.host for each in listed(given)}


def require(calls: Sequence[str], functions: Sequence[str], given: Mapping[str, Any]) -> None:
    """Refuse to go on unless a program's Python calls and its C functions are all there."""
    missing = [
        f"{name.removeprefix(PREFIX)!r} ({kind})"
        for names, body, kind in ((calls, "numpy", "Python"), (functions, "library", "C"))
        for name in dict.fromkeys(names)
        if name not in given or getattr(given[name], body, True) is None
    ]
    if missing:
        raise HostOperatorError(
            f"the engine needs the operator{'s' * (len(missing) > 1)} {', '.join(missing)}. Give "
            "each, with that body, in `operators`, or to a command as --operators FILE.py"
        )


def linked(functions: Sequence[str], given: Mapping[str, Any]) -> list[Bodies]:
    """The bodies that hold a program's C functions."""
    require((), functions, given)
    return [given[name] for name in functions]
