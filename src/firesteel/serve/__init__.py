"""Engines behind the Open Inference Protocol (KServe v2), over HTTP.

`Server` and `application` load on first use, so that the command's help needs no extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from firesteel.extras import require
from firesteel.serve.settings import Settings

if TYPE_CHECKING:
    from firesteel.serve.endpoints import application
    from firesteel.serve.server import Server

__all__ = ["Server", "Settings", "application"]
_HOMES = {"Server": "server", "application": "endpoints"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module in ("httptools", "orjson", "prometheus_client", "starlette", "uvicorn"):
        require(module, "serve", "serving")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
