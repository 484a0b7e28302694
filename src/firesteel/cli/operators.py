"""`--operators`: the Python files in which a user defines operators."""

import functools
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import firesteel as fs


def load(paths: Sequence[Path] | None) -> list[Any]:
    """Run each file, once, and return every `fs.Operator` among its global names."""
    return [operator for path in paths or () for operator in _defined_in(path.resolve())]


@functools.cache
def _defined_in(path: Path) -> list[Any]:
    if not path.is_file():
        raise fs.FileError(f"--operators takes a Python file, and there is none at {str(path)!r}")
    found = [item for item in _run(path).values() if isinstance(item, fs.Operator)]
    if not found:
        raise fs.OptionError(f"{str(path)!r} gives no global name to an fs.Operator")
    return found


def _run(path: Path) -> dict[str, Any]:
    """As Python runs a script, but for its name: modules beside it can be imported."""
    name = f"firesteel_operators_{_defined_in.cache_info().currsize}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    except fs.Error:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {at.lineno}" for at in frames if at.filename == str(path)]
        cause = f"{type(error).__name__}: {error}"
        raise fs.OptionError(f"{path}{''.join(lines[-1:])} failed: {cause}") from error
    return vars(module)
