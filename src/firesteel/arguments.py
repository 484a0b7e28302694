"""Checks on the arguments of public functions. Each returns the value that it has passed."""

import contextlib
import os
import reprlib
from numbers import Integral
from typing import Any, SupportsFloat

from firesteel.errors import OptionError


def _refusal(name: str, rule: str, value: Any) -> OptionError:
    return OptionError(f"{name} must be {rule}, not {reprlib.repr(value)}")


def of_type(name: str, value: Any, kind: Any, rule: str) -> Any:
    if not isinstance(value, kind):
        raise _refusal(name, rule, value)
    return value


def path(name: str, value: Any) -> str:
    if "\0" in (text := os.fsdecode(of_type(name, value, str | os.PathLike, "a path"))):
        raise _refusal(name, "a path", value)
    return text


def positive(name: str, value: Any, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        rule = "a positive integer" if most == 2**63 - 1 else f"an integer from 1 to {most}"
        raise _refusal(name, rule, value)
    return int(value)


def seconds(name: str, value: Any, least: float, most: float) -> float:
    with contextlib.suppress(TypeError, OverflowError):  # As from an array, or a huge integer.
        if isinstance(value, SupportsFloat) and least <= float(value) <= most:
            return float(value)
    raise _refusal(name, f"{least} to {most:.0f} seconds", value)
