"""What a user's shape and workspace rules return, checked before anything relies on it."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from firesteel import dtypes, ops, symbolic
from firesteel.errors import ShapeError
from firesteel.graph import Value
from firesteel.graph.core import Type
from firesteel.symbolic import Dim, Expr


def results(title: str, given: Any) -> list[Type]:
    """The types of the results, from a rule that gave one or several."""
    is_one = isinstance(given, Value) or (_is_pair(given) and not _is_result(given[0]))
    if is_one or not isinstance(given, list | tuple) or not given:
        given = [given]
    return [_result(title, item) for item in given]


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2


def _is_result(item: Any) -> bool:
    return isinstance(item, Value) or _is_pair(item)


def _result(title: str, item: Any) -> Type:
    if isinstance(item, Value):
        return item.type
    if not _is_pair(item) or not isinstance(item[1], Sequence) or item[0] is None:
        raise ShapeError(
            f"{title}: for each result its rule must give (dtype, shape), or a tensor that has "
            f"those, not {item!r}"
        )
    try:
        dtype = dtypes.of(item[0])
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.kind in "cmMSU" or dtype.fields or not dtype.isnative:
        raise ShapeError(f"{title}: its rule gives {item[0]!r}, which is not a tensor's type")
    return dtype, tuple(size(title, "rule", n) for n in item[1])


def size(title: str, rule: str, n: Any) -> Dim:
    if isinstance(n, bool) or not isinstance(n, Integral | Expr):
        raise ShapeError(
            f"{title}: its {rule} gives the size {n!r}. A size is an integer, or is computed from "
            "the inputs' sizes with + - * // %"
        )
    dim = n if isinstance(n, Expr) else int(n)
    ops.require(symbolic.at_least(dim, 0), f"its {rule} gives the negative size ", dim)
    return dim
