"""Finding the network that a call adds a layer to, if there is one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

from firesteel.errors import OptionError
from firesteel.symbolic import Expr

Step: TypeAlias = Callable[[Any, list[Any]], tuple[Any, list[Any]]]
"""From a trip's number and the carried tensors to whether to go on (None if only the count of
trips decides), and the next carried tensors followed by those to stack."""


class Recorder(Protocol):
    """What a network does for the operators that are called on its tensors."""

    def call(self, operator: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any: ...

    def branch(self, condition: Any, then: Any, otherwise: Any) -> list[Any]: ...

    def loop(self, count: Any, holds: Any, initial: Sequence[Any], step: Step) -> list[Any]: ...


class Handle:
    """A tensor that belongs to a network."""

    recorder: Any


inside: ContextVar[Recorder | None] = ContextVar("inside", default=None)
"""The network whose graph operator, branch or loop is running."""
latest: ContextVar[weakref.ref[Any] | None] = ContextVar("latest", default=None)
"""The network that last gave out a shape. A free size does not know whose it is."""


def recorder_of(leaves: Iterable[Any]) -> Recorder | None:
    size = None
    for leaf in leaves:
        if isinstance(leaf, Handle):
            return leaf.recorder
        if isinstance(leaf, Expr):
            size = leaf
    recorder = inside.get()
    if recorder is None and size is not None:
        known = latest.get()
        if (recorder := known() if known else None) is None:
            raise OptionError(f"the size {size} belongs to no network")
    return recorder
