"""Optional packages, and the error that says how to get one."""

from importlib import import_module
from types import ModuleType

from firesteel.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module of an extra. `purpose` begins the error: "reading video"."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module} ({error}). "
            f'In the folder of Firesteel\'s source, run: pip install ".[{extra}]"'
        ) from error
