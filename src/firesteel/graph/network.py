"""A graph with the names and facts that its user sees."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from firesteel import symbolic
from firesteel.errors import OptionError
from firesteel.graph.core import Graph
from firesteel.graph.text import text


@dataclass(frozen=True)
class Range:
    """A free size from `low` to `high`, both included. Equal names mean equal sizes."""

    low: int
    high: int
    name: str | None = None

    def __post_init__(self) -> None:
        are_whole = isinstance(self.low, Integral) and isinstance(self.high, Integral)
        if not (are_whole and 0 <= self.low <= self.high <= symbolic.MAX_SIZE):
            raise OptionError(f"{self} needs integers with 0 <= low <= high <= {symbolic.MAX_SIZE}")
        if not isinstance(self.name, str | None):
            raise OptionError(f"{self} needs a string for its name")


@dataclass(repr=False)
class Network:
    """What the compiler takes. Each size of an input is an integer or a symbol, and each input
    value carries its name. `fs.Network` is the subclass that users build and edit."""

    graph: Graph
    output_names: list[str]
    metadata: dict[str, str] = field(default_factory=dict)
    origin: Any = None  # The model that it was read from.
    reading: Any = None  # What its importer leaves for `fs.Network` to edit.

    @property
    def input_names(self) -> list[str]:
        return [value.name for value in self.graph.inputs]

    def __repr__(self) -> str:
        return text(self.graph)
