"""Firesteel compiles a trained model into one engine file, and runs it.

Names load on first use, so that running an engine never imports the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from firesteel.errors import *  # noqa: F403

if TYPE_CHECKING:
    from firesteel import lang as lang
    from firesteel import ops as ops
    from firesteel.compiler import build as build
    from firesteel.compiler import read as read
    from firesteel.graph.network import Network as Network
    from firesteel.graph.network import Range as Range
    from firesteel.runtime import Engine as Engine
    from firesteel.runtime import load as load

__version__ = "0.1.0"

_MODULES = ("lang", "ops")
_HOMES = {
    "Engine": "runtime",
    "Network": "graph.network",
    "Range": "graph.network",
    "build": "compiler",
    "load": "runtime",
    "read": "compiler",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"firesteel.{name}")
    if name in _HOMES:
        return getattr(import_module(f"firesteel.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'firesteel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULES, *_HOMES])
