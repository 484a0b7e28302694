"""Errors that start with the line of the user's program that caused them."""

import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, TracebackType

from firesteel import errors

_LIBRARIES = sys.stdlib_module_names | {"firesteel", "numpy", "onnx", "onnx_ir"}


def is_users(frame: FrameType) -> bool:
    """Whether this is the user's code, and not ours or a library's that we call."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _place(frame: FrameType, line: int) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line}"


def user_line() -> str:
    """The file and the line of the innermost caller that is not part of Firesteel."""
    stack = traceback.walk_stack(sys._getframe())
    return next((_place(f, n) for f, n in stack if is_users(f)), "")


def locate(error: Exception, what: str) -> errors.Error:
    """An error of ours that names the user's line. `what` was being called."""
    if isinstance(error, errors.Error) and hasattr(error, "line"):
        return error
    inside = traceback.walk_tb(error.__traceback__)
    places = [_place(f, n) for f, n in inside if is_users(f)]
    line = places[-1] if places else user_line()
    if isinstance(error, errors.Error):
        found, error.args = error, (f"{line}: {error}",)
    else:
        found = errors.OptionError(f"{line}: {what} failed: {type(error).__name__}: {error}")
        found.__cause__ = error
    vars(found)["line"] = line
    return found


@dataclass(frozen=True)
class Located:
    """Applies `locate` to whatever its block raises."""

    what: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and (found := locate(error, self.what)) is not error:
            raise found
