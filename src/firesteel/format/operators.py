"""How an engine names and calls a user's operator whose body it does not hold."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from firesteel.errors import OptionError

PREFIX = "custom:"
"""What starts such an operator's name, so that it is never taken for one of Firesteel's own."""


@dataclass(frozen=True)
class Call:
    """The attributes of the host call to a NumPy body."""

    has_workspace: bool  # Then the last output is that.
    attributes: Mapping[str, Any]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def of(entry: Mapping[str, Any]) -> Call:
        return Call(**frozen(entry))


def listed(given: Any) -> list[Any]:
    """What a user gave as `operators`: a list of `fs.Operator`, or one."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    items = list(given) if is_many else [] if given is None else [given]
    by_title: dict[str, Any] = {}
    for item in items:
        if not hasattr(item, "call_body"):
            raise OptionError(f"`operators` takes a list of fs.Operator, and {item!r} is not one")
        if by_title.setdefault(item.title, item) is not item:
            raise OptionError(f"two different operators are both named {item.title!r}")
    return list(by_title.values())


def frozen(item: Any) -> Any:
    """Parsed JSON with tuples for lists, so that no call can change what the next one gets."""
    if isinstance(item, dict):
        return {name: frozen(value) for name, value in item.items()}
    return tuple(map(frozen, item)) if isinstance(item, list) else item
