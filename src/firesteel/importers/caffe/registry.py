"""The table of Caffe's layers.

A layer is one function. It takes a `Writer` and the layer's bottoms, and its keyword-only
parameters are the fields of its section of the prototxt, with Caffe's defaults. It returns one
tensor, or a list with one for each top.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from firesteel.importers.caffe.definition import spelling

_F = TypeVar("_F", bound=Callable[..., Any])


class Entry(NamedTuple):
    function: Callable[..., Any]
    section: str


LAYERS: dict[str, Entry] = {}


def layer(*types: str, section: str = "") -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        LAYERS.update(dict.fromkeys(map(spelling, types), Entry(function, section)))
        return function

    return register
