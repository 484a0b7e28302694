"""An `Operator` as a PyTorch custom operator."""

from __future__ import annotations

import inspect
import operator as python
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import firesteel as fs
from firesteel import symbolic
from firesteel.errors import OptionError
from firesteel.graph import Graph, Value, building
from firesteel.importers.pytorch import operators
from firesteel.integrations.torch import tensors

_KINDS = {bool: "bool", int: "int", float: "float", str: "str"}
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "floordiv": python.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
    # A condition becomes a guard of the trace.
    "nonnegative": lambda a: int(bool(a >= 0)),
    "zero": lambda a: int(bool(a == 0)),
    "select": lambda condition, a, b: a if condition else b,
}


def register(operator: fs.Operator, *, inputs: int | None = None, outputs: int = 1) -> Any:
    """Define `torch.ops.<domain>.<name>`, and return it. Without a domain, that is `firesteel`.

    It takes tensors by position and attributes by keyword. PyTorch must know how many tensors it
    takes and gives: `inputs` is needed only if the operator's rule takes `*inputs`.
    """
    if not isinstance(operator, fs.Operator):
        raise OptionError(f"`register` takes an fs.Operator, not {operator!r}")

    def results(given: Any) -> Sequence[Any]:
        found = given if isinstance(given, tuple) else (given,)
        if len(found) != outputs:
            raise OptionError(
                f"{operator.title} has {len(found)} results. Register it with outputs={len(found)}"
            )
        return found

    def run(*given: Any, **attributes: Any) -> Any:
        arrays = [None if x is None else tensors.to_array(x.cpu()) for x in given]
        found = results(operator(*arrays, **_set(attributes)))
        made = [tensors.from_array(x).to(given[0].device) for x in found]
        return made[0] if outputs == 1 else tuple(made)

    def trace(*given: Any, **attributes: Any) -> Any:
        sizes: dict[Any, Any] = {}
        with building(Graph()):
            values = [None if x is None else _value(x, sizes) for x in given]
            found = results(operator(*values, **_set(attributes)))
        made = [_blank(x, sizes, given[0]) for x in found]
        return made[0] if outputs == 1 else tuple(made)

    name = operators.torch_name(operator)
    schema = f"({', '.join(_parameters(operator, inputs))}) -> ({', '.join(['Tensor'] * outputs)})"
    try:
        torch.library.custom_op(name, run, mutates_args=(), schema=schema).register_fake(trace)
    except (RuntimeError, ValueError) as error:
        raise OptionError(f"PyTorch cannot define {name}{schema}: {error}") from error
    operators.REGISTERED[name] = operator
    return python.attrgetter(name.replace("::", "."))(torch.ops)


def _set(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _parameters(operator: fs.Operator, count: int | None) -> list[str]:
    """Those of a schema. An attribute that is left out is None, for the operator's own default."""
    own = inspect.signature(operator.rule or operator.ops).parameters.values()  # type: ignore[arg-type]
    attributes = operator.attributes
    if attributes is None:
        attributes = {p.name: p.default for p in own if p.kind == p.KEYWORD_ONLY}
        attributes = {
            name: None if x is inspect.Parameter.empty else x for name, x in attributes.items()
        }
    if count is not None:
        found = [f"Tensor input_{n}" for n in range(count)]
    elif any(p.kind == p.VAR_POSITIONAL for p in own):
        raise OptionError(f"{operator.title} takes any number of inputs. Give one, as `inputs`")
    else:
        leading = [p for p in own if p.kind < p.KEYWORD_ONLY and p.name not in attributes]
        found = [
            f"Tensor? {p.name}=None" if p.default is None else f"Tensor {p.name}" for p in leading
        ]
    if not found:
        raise OptionError(f"{operator.title} takes no tensor, but a PyTorch operator needs one")
    keywords = [
        f"{_kind(x)} {name}" if isinstance(x, type) else f"{_kind(x)}? {name}=None"
        for name, x in attributes.items()
    ]
    return found + (["*", *keywords] if keywords else [])


def _kind(default: Any) -> str:
    kind = default if isinstance(default, type) else type(default)
    if kind in (list, tuple):
        return f"{_kind(default[0]) if default is not kind and default else 'Scalar'}[]"
    return _KINDS.get(kind, "Scalar")


def _value(traced: Any, sizes: dict[Any, Any]) -> Value:
    """A value of this type. Each of PyTorch's free sizes gets a symbol, and is put in `sizes`."""
    shape = [n if isinstance(n, int) else symbolic.symbol(str(n)) for n in traced.shape]
    sizes.update(zip(shape, traced.shape, strict=True))
    return Value(tensors.element_type(traced.dtype), tuple(shape))


def _blank(value: Value, sizes: dict[Any, Any], like: Any) -> Any:
    for from_data in symbolic.symbols(*value.shape) - sizes.keys():
        sizes[from_data] = torch.library.get_ctx().new_dynamic_size()
    shape = [
        symbolic.evaluate(n, sizes, lambda call, parts: _ON_SIZES[call.function](*parts))
        for n in value.shape
    ]
    return like.new_empty(shape, dtype=getattr(torch, value.dtype.name))
