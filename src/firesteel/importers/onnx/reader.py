"""A model's inputs and outputs, as the file declares them and as the caller overrides them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from firesteel import dtypes as element_types
from firesteel import ops, symbolic
from firesteel.dtypes import OBJECT, DType
from firesteel.errors import InputError, ModelError, OptionError, ShapeError, UnsupportedError
from firesteel.format.operators import listed
from firesteel.graph import Graph, Network, Range, Source, Value, building, layer, prune
from firesteel.importers.onnx import containers, files, hints
from firesteel.importers.onnx.cases import NeverEmpty
from firesteel.importers.onnx.converter import Converter, needed_nodes
from firesteel.importers.onnx.operands import literal
from firesteel.importers.onnx.registry import element_type
from firesteel.symbolic import Dim, Shape

Size: TypeAlias = int | str | Range | None
"""A fixed size, the name of a free one, a bounded one, or None to keep what the model says."""

# What exporters write for "any size". Two such sizes have nothing to do with each other.
_ANONYMOUS = ("", "?", "-1", "None")
_NAMES_SHOWN = 8
_T = TypeVar("_T")


def read(
    model: files.Model,
    *,
    shapes: Mapping[str, Sequence[Size]] | None = None,
    dtypes: Mapping[str, DTypeLike] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    operators: Any = None,
) -> Network:
    """Read an ONNX model from a path, bytes or a ModelProto.

    `shapes` overrides the shapes of inputs. What it says about a size that the model names also
    holds for the other inputs that use the name. `dtypes` sets the types in which inputs are
    passed and outputs returned. `constants` pins inputs to values. `inputs` and `outputs` name the
    tensors at which to cut the graph; those of its own inputs that the part needs remain.
    """
    loaded, path = files.load(model)
    operators = listed(operators)
    shapes, dtypes, constants = shapes or {}, dtypes or {}, constants or {}
    tensors = _tensors(loaded.graph)
    ends = list(loaded.graph.outputs) if outputs is None else pick(outputs, tensors, "outputs")
    if not ends:
        raise OptionError("`outputs` names no tensor")
    starts = pick(inputs or (), tensors, "inputs")
    pinned = pick(constants, tensors, "constants")
    _, live = needed_nodes(loaded.graph, ends, {*starts, *pinned})
    is_cut = inputs is not None or outputs is not None
    for value in loaded.graph.inputs:
        if value.const_value is None and value not in starts and (value in live or not is_cut):
            starts.append(value)
    starts = [value for value in starts if value not in pinned]
    pick(shapes, {_name(value): value for value in starts + pinned}, "shapes", "input")
    pick(dtypes, {_name(value): value for value in starts + ends}, "dtypes", "input or output")

    with building(Graph()):
        declared = {value: _declaration(value, loaded, path, shapes) for value in starts + pinned}
    sizes = input_shapes({_name(value): declared[value].shape for value in starts}, shapes)

    def convert(graph: Graph, sizes: Mapping[str, Shape]) -> dict[ir.Value, Any]:
        given = {value: _pin(value, declared[value], constants, shapes) for value in pinned}
        for value in starts:
            name, dtype = _name(value), declared[value].dtype
            graph.inputs.append(Value(_dtype(name, dtypes, dtype), sizes[name], name=name))
            given[value] = _entering(graph.inputs[-1], dtype, value)
        results = Converter(loaded, path, operators).convert_model(given, ends)
        for value, result in zip(ends, results, strict=True):
            with layer(Source(operator=f"output {value.name!r}")):
                result = result if isinstance(result, Value) else result.output()
                graph.outputs.append(ops.cast(result, _dtype(_name(value), dtypes, result.dtype)))
        return given

    has_grown = False
    while True:
        try:
            with building(Graph()) as graph:
                given = convert(graph, sizes)
            if has_grown or not (changes := hints.longer(graph)):
                break
            has_grown = True
        except NeverEmpty as found:
            old = found.size
            changes = {old: symbolic.symbol(old.name, 1, old.bounds[1], old.hint)}
        sizes = {k: tuple(symbolic.substitute(n, changes) for n in x) for k, x in sizes.items()}
    names, metadata = list(map(_name, ends)), dict(loaded.metadata_props)
    reading = Reading(graph, Converter(loaded, path, operators), starts, given, ends)
    return Network(prune(graph), names, metadata, model, reading)


@dataclass(frozen=True)
class Reading:
    """The part of a model that `graph` was made from, which edits start with."""

    graph: Graph
    converter: Converter
    starts: list[ir.Value]
    given: dict[ir.Value, Any]  # What the nodes see of each start, and of each pinned tensor.
    ends: list[ir.Value]


@dataclass(frozen=True)
class _Declaration:
    dtype: DType
    # None for an unknown rank, and for each size that has no name of its own.
    shape: Sequence[int | str | None] | None


def _name(value: ir.Value) -> str:
    return value.name or ""


def _tensors(graph: ir.Graph) -> dict[str, ir.Value]:
    made = (value for node in graph for value in node.outputs)
    return {v.name: v for v in (*graph.inputs, *graph.initializers.values(), *made) if v.name}


def pick(
    names: Iterable[str], among: Mapping[str, _T], option: str, kind: str = "tensor"
) -> list[_T]:
    names = list(dict.fromkeys([names] if isinstance(names, str) else names))
    for name in names:
        if name not in among:
            known = ", ".join(map(repr, list(among)[:_NAMES_SHOWN]))
            raise InputError(
                f"`{option}` names {name!r}, but the model has no such {kind}. It has {known}"
                + (" and more" if len(among) > _NAMES_SHOWN else "")
            )
    return [among[name] for name in names]


def _dtype(name: str, overrides: Mapping[str, DTypeLike], own: DType) -> DType:
    try:
        dtype = element_types.of(overrides.get(name, own))
    except (TypeError, ValueError, SyntaxError):  # NumPy parses "a,b" as a list of fields.
        raise OptionError(f"`dtypes` gives {name!r} the unknown type {overrides[name]!r}") from None
    if dtype != own and not all(map(element_types.is_arithmetic, (dtype, own))):
        raise OptionError(f"`dtypes` cannot convert {name!r} between {own} and {dtype}")
    return dtype


def _declaration(
    value: ir.Value, model: ir.Model, path: Path | None, shapes: Mapping[str, Sequence[Size]]
) -> _Declaration:
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return _Declaration(OBJECT, ())
    shape = None if value.shape is None else list(map(_declared_size, value.shape.dims))
    is_known = value.dtype and (shape is not None or value.name in shapes)
    if value.producer() is not None and not is_known:
        return _inferred(value, model, path)
    if not value.dtype:
        raise ModelError(f"the input {value.name!r} has no type")
    return _Declaration(element_type(value.dtype), shape)


def _declared_size(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        if size > symbolic.MAX_SIZE:
            raise ShapeError(f"an input has a size of {size}, but the limit is {symbolic.MAX_SIZE}")
        return size if size >= 0 else None
    return None if size.value in _ANONYMOUS else size.value


def _inferred(value: ir.Value, model: ir.Model, path: Path | None) -> _Declaration:
    """The type of a tensor inside the graph, found by importing the nodes that lead to it."""
    _, live = needed_nodes(model.graph, [value])
    starts = [v for v in model.graph.inputs if v in live and v.const_value is None]
    with building(Graph()):
        declared = {_name(v): _declaration(v, model, path, {}) for v in starts}
        sizes = input_shapes({name: each.shape for name, each in declared.items()}, {})
        given = {}
        for start, (name, each) in zip(starts, declared.items(), strict=True):
            given[start] = _entering(Value(each.dtype, sizes[name], name=name), each.dtype, start)
        (result,) = Converter(model, path).convert_model(given, [value])
    if not isinstance(result, Value):
        raise UnsupportedError(f"cannot cut the graph at {value.name!r}, which is not a tensor")
    named = {n: str(n) for shape in sizes.values() for n in shape}
    return _Declaration(
        result.dtype, [n if isinstance(n, int) else named.get(n) for n in result.shape]
    )


def _entering(value: Value, dtype: DType, declared: ir.Value) -> Any:
    """What the model's nodes see of an input."""
    if isinstance(declared.type, ir.SequenceType | ir.OptionalType):
        return containers.INPUTS[type(declared.type)](value, declared)
    with layer(Source(operator=f"input {value.name!r}")):
        return ops.cast(value, dtype)


def _pin(
    value: ir.Value,
    declared: _Declaration,
    constants: Mapping[str, ArrayLike],
    shapes: Mapping[str, Sequence[Size]],
) -> Value:
    name, dtype = _name(value), declared.dtype
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        raise UnsupportedError(f"`constants` cannot pin {name!r}, which is not a tensor")
    try:
        given = np.asarray(constants[name])
        with np.errstate(all="ignore"):
            data = given.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the constant for {name!r} is not a {dtype} tensor: {error}") from None
    if dtype.kind in "biu" and not np.array_equal(data, given):
        raise InputError(f"the constant for {name!r} has values that {dtype} cannot hold")
    shape = shapes.get(name, declared.shape)
    if shape is not None:
        if data.size == 1 and all(n == 1 for n in shape):
            data = data.reshape([1] * len(shape))
        fixed = zip(shape, data.shape, strict=False)
        if len(shape) != data.ndim or any(isinstance(n, int) and n != m for n, m in fixed):
            raise ShapeError(
                f"the constant for {name!r} has shape {list(data.shape)}, but needs {list(shape)}"
            )
    return literal(data)  # With a name it would be a weight, which a refit from a file replaces.


def input_shapes(
    declared: Mapping[str, Sequence[int | str | None] | None], shapes: Mapping[str, Sequence[Size]]
) -> dict[str, Shape]:
    """Each input's shape, as integers and symbols."""
    overridden: dict[tuple[str, int], int | str] = {}
    renamed: dict[int | str | None, int | str] = {}
    limits: dict[str, tuple[int, int]] = {}
    models: dict[str, Sequence[int | str | None]] = {}
    for name, own in declared.items():
        wanted = shapes.get(name)
        if wanted is None and own is None:
            raise ShapeError(f"the model does not say what rank {name!r} has. Give it in `shapes`")
        if isinstance(wanted, str) or not isinstance(wanted, Sequence | np.ndarray | None):
            raise OptionError(f"the shape of {name!r} must be a sequence of sizes, not {wanted!r}")
        if own is not None and wanted is not None and len(own) != len(wanted):
            raise ShapeError(
                f"`shapes` gives {name!r} rank {len(wanted)}, but it has rank {len(own)}"
            )
        models[name] = own if own is not None else [None] * len(shapes[name])
        for axis, size in enumerate(() if wanted is None else wanted):
            if size is not None:
                old = models[name][axis]
                fallback = old if isinstance(old, str) else f"{name}[{axis}]"
                overridden[name, axis] = _override(size, fallback, f"{name}[{axis}]", limits)
                if isinstance(old, str):
                    renamed.setdefault(old, overridden[name, axis])

    symbols: dict[str, Dim] = {}

    def size_at(name: str, axis: int) -> Dim:
        old, rank = models[name][axis], len(models[name])
        size = overridden.get((name, axis), renamed.get(old, old))
        size = f"{name}[{axis}]" if size is None else size
        if isinstance(size, int):
            return size
        low, high = limits.get(size, (0, symbolic.MAX_SIZE))
        hint = 1 if axis == 0 and rank > 1 else 128 if rank <= 3 else 256
        new = low if low == high else symbolic.symbol(size, low, high, hint)
        return symbols.setdefault(size, new)

    return {name: tuple(size_at(name, a) for a in range(len(own))) for name, own in models.items()}


def _override(size: Any, own: str, unique: str, limits: dict[str, tuple[int, int]]) -> int | str:
    """The integer or the name that a caller's size stands for. A range is added to `limits`."""
    if isinstance(size, Range):
        name = size.name or own
        low, high = limits.get(name, (size.low, size.high))
        limits[name] = low, high = max(low, size.low), min(high, size.high)
        if low > high:
            raise OptionError(f"the ranges of the size {name!r} have nothing in common")
        return name
    if isinstance(size, str):
        return unique if size in _ANONYMOUS else size
    if isinstance(size, Integral) and -1 <= int(size) <= symbolic.MAX_SIZE:
        return own if size == -1 else int(size)
    raise OptionError(f"{unique} cannot be {size!r}: a size is a number, a name or a Range")
