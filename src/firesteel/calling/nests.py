"""Arguments and results, taken apart into their tensors and everything else."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeAlias

import numpy as np

from firesteel.symbolic import Expr

Structure: TypeAlias = tuple[Any, ...] | None
"""A nest without its leaves. It is hashable if its plain values are, and tells 1 from 1.0."""

_PLAIN = frozenset({bool, int, str, type(None)})


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """The tensors and free sizes inside tuples, lists, dicts, slices and dataclasses."""
    leaves: list[Any] = []
    return leaves, _take_apart(nest, leaves)


def flatten_call(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[list[Any], Structure]:
    """`flatten((args, keywords))`, and quicker where that is all arrays."""
    if not keywords:
        for item in args:
            if type(item) is not np.ndarray:
                break
        else:
            return list(args), (tuple, (), ((tuple, (), (None,) * len(args)), (dict, (), ())))
    return flatten((args, keywords))


def _take_apart(item: Any, leaves: list[Any]) -> Structure:
    kind = type(item)
    if kind is np.ndarray:
        leaves.append(item)
        return None
    if kind in _PLAIN:
        return (kind, item)
    if isinstance(item, (tuple, list)):
        return (kind, (), tuple([_take_apart(part, leaves) for part in item]))
    if isinstance(item, dict):
        return (dict, tuple(item), tuple([_take_apart(part, leaves) for part in item.values()]))
    if kind is float:
        return (float, item.hex())  # NaN must equal itself, and -0.0 must not equal 0.0.
    if isinstance(item, (np.generic, np.dtype, type)):
        return (kind, item)
    if isinstance(item, Expr) or hasattr(kind, "shape") or hasattr(item, "shape"):
        leaves.append(item)
        return None
    if kind is slice:
        return (
            slice,
            (),
            tuple(_take_apart(x, leaves) for x in (item.start, item.stop, item.step)),
        )
    if is_dataclass(item) and not callable(item):
        names = tuple(field.name for field in fields(item) if field.init)
        return (kind, names, tuple(_take_apart(getattr(item, name), leaves) for name in names))
    return (kind, item)


def rebuild(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The nest that `flatten` took apart, with these leaves."""
    return _put_together(structure, iter(leaves))


def _put_together(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if len(structure) == 2:
        kind, plain = structure
        return float.fromhex(plain) if kind is float else plain
    kind, names, inside = structure
    parts = [_put_together(part, leaves) for part in inside]
    if kind is dict:
        return dict(zip(names, parts, strict=True))
    if kind is slice or hasattr(kind, "_fields"):
        return kind(*parts)
    return (
        kind(parts)
        if issubclass(kind, (tuple, list))
        else kind(**dict(zip(names, parts, strict=True)))
    )
