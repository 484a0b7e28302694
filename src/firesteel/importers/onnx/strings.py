"""Operators on strings. Those that only move strings are the ordinary ones, on handles."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel import dtypes, ops
from firesteel.dtypes import BOOL, INT64, OBJECT, DType
from firesteel.graph import Value
from firesteel.importers.onnx import features, host
from firesteel.importers.onnx.refusals import choice, invalid, unsupported
from firesteel.importers.onnx.registry import classical, operator
from firesteel.ops import narrow_types

# To compare with this many keys is faster than a binary search.
_FEW_KEYS = 64


def _text(item: Any) -> str:
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def constant(array: np.ndarray) -> Value:
    """A tensor of known strings. An engine stores no objects, so it makes them in each run."""
    texts = list(map(_text, array.flat))
    return host.call("Constant", [], (OBJECT, array.shape), texts=texts, shape=array.shape)


def _strings(*tensors: Value) -> list[Value]:
    for x in tensors:
        if x.dtype != OBJECT:
            raise invalid(f"it takes strings, not {x.dtype.name}")
    return ops.broadcast(*tensors)


def equal(a: Value, b: Value) -> Value:
    a, b = _strings(a, b)
    return host.call("Equal", [a, b], (BOOL, a.shape))


def cast(x: Value, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Value:
    """A cast from strings or to them."""
    if x.dtype == dtype:
        return x
    if dtype == OBJECT:
        return host.call("Cast", [ops.widen(narrow_types.decode(x))], (OBJECT, x.shape), to="str")
    read = dtype if dtypes.is_integer(dtype) else dtypes.FLOAT64
    numbers = host.call("Cast", [x], (read, x.shape), to=read.name)
    return narrow_types.convert(numbers, dtype, saturate, round_mode)


@operator("StringConcat")
def string_concat(a: Value, b: Value) -> Value:
    a, b = _strings(a, b)
    return host.call("StringConcat", [a, b], a.type)


@operator("StringSplit")
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Value]:
    rule = {"delimiter": delimiter, "maxsplit": maxsplit}
    shape = host.measure("StringSplit", _strings(x), (*x.shape, None), **rule)
    return host.call_all("StringSplit", [x], [(OBJECT, shape), (INT64, x.shape)], **rule)


@operator("StringNormalizer")
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    choice(case_change_action, ("LOWER", "UPPER", "NONE"), "case_change_action")
    # Only these languages change the case of some letters differently from Unicode's default.
    if re.match(r"(tr|az|lt)($|[^a-z])", locale):
        raise unsupported(f"the locale {locale!r}")
    lead = (1,) if x.rank > 1 else ()
    inputs = _strings(ops.conform(x, (*lead, x.shape[-1]), "the input"))
    rule = {
        "stopwords": stopwords,
        "is_case_sensitive": is_case_sensitive,
        "action": case_change_action,
    }
    shape = host.measure("StringNormalizer", inputs, (*lead, None), **rule)
    return host.call("StringNormalizer", inputs, (OBJECT, shape), **rule)


@operator("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str) -> Value:
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern, re.ASCII)
        if re.search(r"\[:\^?[a-z]+:\]", pattern):
            raise re.error("Python would read a POSIX class as a plain set")
    except re.error as error:
        message = f"the pattern {pattern!r} is not one that Python's `re` shares with RE2: {error}"
        raise unsupported(message) from None
    return host.call("RegexFullMatch", _strings(x), (BOOL, x.shape), pattern=pattern)


def _encode(x: Value, keys: np.ndarray, values: np.ndarray, default: Any) -> Value:
    """Each element's value, or the default. Of equal keys the last counts, and NaN is a key."""
    if keys.ndim != 1 or keys.shape != values.shape:
        raise invalid("there is not one value for each key")
    if keys.dtype == OBJECT:
        texts = list(map(_text, keys))
        found = host.call("LabelEncoder", _strings(x), (INT64, x.shape), keys=texts)
    elif len(keys) > _FEW_KEYS and not np.isnan(keys).any():
        place, is_known = features.look_up(x[..., None], keys[:, None], np.arange(len(keys)))
        found = ops.where(is_known, place, -1)
    else:
        column, row = x[..., None], ops.constant(keys)
        matches = ops.equal(column, row) | (ops.is_nan(column) & ops.is_nan(row))
        found = ops.maximum(ops.reduce_max(ops.where(matches, ops.arange(len(keys)), -1), -1), -1)
    table = np.concatenate([np.array(default, values.dtype).reshape(1), values])
    stored = constant(table) if table.dtype == OBJECT else ops.constant(table)
    return ops.take_unchecked(stored, found + 1, 0)


_LISTS = {"strings": OBJECT, "int64s": INT64, "floats": dtypes.FLOAT32, "tensor": None}


def _one_list(attributes: dict[str, Any], role: str) -> np.ndarray:
    given = [kind for kind in _LISTS if f"{role}_{kind}" in attributes]
    if len(given) != 1:
        raise invalid(f"it needs exactly one list of {role}")
    return np.array(attributes[f"{role}_{given[0]}"], _LISTS[given[0]])


@classical("LabelEncoder", since=2)
def label_encoder(
    x: Value,
    *,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: np.ndarray | None = None,
    **lists: Any,
) -> Value:
    keys, values = _one_list(lists, "keys"), _one_list(lists, "values")
    by_kind = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _encode(x, keys, values, by_kind if default_tensor is None else default_tensor)


@classical("LabelEncoder")
def label_encoder_of_classes(x: Value, *, classes_strings: Sequence[str], **defaults: Any) -> Value:
    numbers = range(len(classes_strings))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=numbers, **defaults)


@classical("CategoryMapper")
def category_mapper(
    x: Value,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Value:
    texts, numbers = np.array(cats_strings, OBJECT), np.array(cats_int64s, INT64)
    if x.dtype == OBJECT:
        return _encode(x, texts, numbers, default_int64)
    return _encode(x, numbers, texts, default_string)


@classical("ZipMap")
def zip_map(
    x: Value, *, classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()
) -> Value:
    labels = classlabels_strings or classlabels_int64s
    rows = x[None] if x.rank == 1 else x
    rows = ops.conform(rows, (rows.shape[0], len(labels)), "the table of scores")
    return host.call("ZipMap", [rows], host.HANDLE, labels=labels)
