"""One use of a custom operator, added to the graph being built."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from firesteel import dtypes, errors, ops
from firesteel.custom import attributes as declarations
from firesteel.custom import rules
from firesteel.graph import Source, Value, builder, constant, emit_all
from firesteel.graph.core import Type
from firesteel.graph.custom import Custom, blaming

if TYPE_CHECKING:
    from firesteel.custom.operator import Operator


def add(operator: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Its one result, or a tuple of them. Inside another layer, it goes by that layer's name."""
    with builder.layer(Source(builder.current().source.name, operator.name)):
        if operator.attributes is not None:
            attributes = declarations.complete(_subject(), operator.attributes, attributes)
        if operator.is_only_ops:
            results: Sequence[Value] = inlined(operator, inputs, attributes)
        else:
            results = _node(operator, list(map(_input, inputs)), attributes)
    return results[0] if len(results) == 1 else tuple(results)


def _subject() -> str:
    return str(builder.current().source)


def inlined(
    operator: Operator, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> list[Value]:
    assert operator.ops is not None
    with blaming(_subject(), "`ops` body", errors.ModelError):
        if operator.attributes is None:
            given = operator.ops(*inputs, **attributes)
        else:
            given = operator.call_body(operator.ops, inputs, attributes)
    results = list(given) if isinstance(given, list | tuple) else [given]
    if not results or not all(isinstance(x, Value) for x in results):
        raise errors.ModelError(f"{_subject()}: its `ops` body must give tensors, not {given!r}")
    if operator.rule is None:
        return results
    wanted = [Value(*each) for each in _types(operator, inputs, attributes)]
    if [(x.dtype, x.rank) for x in results] != [(x.dtype, x.rank) for x in wanted]:
        message = f"its `ops` body gives {results}, but its rule says {wanted}"
        raise errors.ShapeError(f"{_subject()}: {message}")
    pairs = zip(results, wanted, strict=True)
    return [ops.conform(x, like.shape, "a result of its `ops` body") for x, like in pairs]


def _types(
    operator: Operator, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> list[Type]:
    """Without a rule, the `ops` body serves as one. Its nodes go unread, and are dropped."""
    with blaming(_subject(), "rule", errors.ShapeError):
        given = operator.call_body(operator.rule or operator.ops, inputs, attributes)
    return rules.results(_subject(), given)


def _input(x: Any) -> Value:
    """An optional input that is left out is an empty tensor."""
    if isinstance(x, Value):
        return x
    if not isinstance(x, np.ndarray | np.generic | int | float | None):
        raise errors.InputError(f"{_subject()}: its inputs must be tensors, not {x!r}")
    is_float32 = x is None or type(x) is float
    return constant([] if x is None else x, dtypes.FLOAT32 if is_float32 else None)


def _node(
    operator: Operator, inputs: list[Value], attributes: Mapping[str, Any]
) -> Sequence[Value]:
    types = _types(operator, inputs, attributes)
    holds_objects = any(dtype.hasobject for dtype, _ in [*types, *(x.type for x in inputs)])
    if holds_objects and operator.is_native:
        raise errors.UnsupportedError(f"{_subject()}: only a NumPy body can work on strings")
    count = len(types)
    if operator.workspace is not None:
        with blaming(_subject(), "workspace rule", errors.ShapeError):
            size = operator.call_body(operator.workspace, inputs, attributes)
        types.append((dtypes.UINT8, (rules.size(_subject(), "workspace rule", size),)))
    call = Custom(operator, json.dumps(attributes), tuple(types), len(types) > count)
    return emit_all(call, *inputs)[:count]
