"""Calls of the operators in `runtime.host_operators`."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from firesteel import dtypes, ops
from firesteel.graph import Value, emit_all
from firesteel.graph.control import HostCall
from firesteel.graph.core import Type
from firesteel.runtime import host_operators
from firesteel.symbolic import Dim, Shape

HANDLE: Type = (dtypes.OBJECT, ())
"""The type of a sequence or an optional that only a run can know."""


def call_all(
    name: str, inputs: Sequence[Value], results: Sequence[Type], **attributes: Any
) -> Sequence[Value]:
    text = json.dumps(attributes, sort_keys=True)
    meaning = partial(host_operators.OPERATORS[name], **json.loads(text))
    return emit_all(HostCall(name, text, tuple(results), meaning), *inputs)


def call(name: str, inputs: Sequence[Value], result: Type, **attributes: Any) -> Value:
    return call_all(name, inputs, [result], **attributes)[0]


def measure(
    name: str, inputs: Sequence[Value], known: Sequence[Dim | None], **attributes: Any
) -> Shape:
    """The shape of the first result. Each size that is not known comes from a call of its own."""
    if all(n is not None for n in known):
        return tuple(n for n in known if n is not None)
    rank = len(known)
    sizes = call(name, inputs, (dtypes.INT64, (rank,)), measure=True, rank=rank, **attributes)
    return tuple(ops.to_size(sizes[axis]) if n is None else n for axis, n in enumerate(known))
