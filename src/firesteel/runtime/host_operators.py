"""The operators that run in Python: those on strings, sequences and optionals.

Each takes its input arrays and its attributes, and returns its output arrays. A sequence is a
scalar object that holds a sequence of arrays, and an optional one that holds None or its content.

The plan allocates every result before the call. Where a shape comes from data, the engine first
calls the same operator with `measure=True`, and gets the sizes of its first result.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from firesteel import dtypes
from firesteel.errors import DataError, InputError, ShapeError

Arrays: TypeAlias = Sequence[np.ndarray]
Operator: TypeAlias = Callable[..., Arrays]

OPERATORS: dict[str, Operator] = {}
_LONG_SEQUENCE = 64  # A shorter one is quicker as a plain list.


def _operator(name: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        def call(*inputs: np.ndarray, measure: bool = False, rank: int = 0, **rest: Any) -> Arrays:
            results = function(*inputs, **rest)
            if measure and results[0].ndim != rank:
                raise ShapeError(f"{name} gives rank {results[0].ndim}, but the model needs {rank}")
            return [np.array(results[0].shape, np.int64)] if measure else results

        OPERATORS[name] = call
        return function

    return register


def _objects(items: Iterable[Any], shape: Sequence[int]) -> np.ndarray:
    """`np.array` would look inside items that are lists or arrays."""
    return np.fromiter(items, object).reshape(shape)


def _texts(x: np.ndarray) -> list[str]:
    texts = [item.decode() if isinstance(item, bytes) else item for item in x.flat]
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"a tensor of strings holds {type(text).__name__} {text!r}")
    return texts


@_operator("Constant")
def _constant(*, texts: list[str], shape: list[int]) -> Arrays:
    return [_objects(texts, shape)]


@_operator("Equal")
def _equal(a: np.ndarray, b: np.ndarray) -> Arrays:
    return [np.array(list(map(str.__eq__, _texts(a), _texts(b))), bool).reshape(a.shape)]


@_operator("Cast")
def _cast(x: np.ndarray, *, to: str) -> Arrays:
    if x.dtype != dtypes.OBJECT:
        return [_objects(map(_spell, x.flat), x.shape)]
    dtype = dtypes.of(to)
    numbers = [_parse(text, dtypes.is_integer(dtype)) for text in _texts(x)]
    with np.errstate(all="ignore"):
        wide = np.array(numbers, np.uint64 if dtypes.is_integer(dtype) else np.float64)
        return [wide.astype(dtype).reshape(x.shape)]


def _spell(number: Any) -> str:
    if number.dtype.kind in "biu":
        return str(int(number))
    text = np.format_float_positional(number, trim="-")
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _parse(text: str, as_integer: bool) -> float:
    try:
        if not as_integer:
            return float(text)
        # Not through a float where that can be helped: it has only 53 bits.
        return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
    except (ValueError, OverflowError):
        raise DataError(f"Cast cannot read {text!r} as a number") from None


@_operator("StringConcat")
def _string_concat(a: np.ndarray, b: np.ndarray) -> Arrays:
    return [_objects(map(str.__add__, _texts(a), _texts(b)), a.shape)]


@_operator("StringSplit")
def _string_split(x: np.ndarray, *, delimiter: str, maxsplit: int) -> Arrays:
    rows = [_split(text, delimiter, maxsplit) for text in _texts(x)]
    width = max(map(len, rows), default=0)
    parts = (part for row in rows for part in [*row, *[""] * (width - len(row))])
    counts = np.array(list(map(len, rows)), np.int64)
    return [_objects(parts, (*x.shape, width)), counts.reshape(x.shape)]


def _split(text: str, delimiter: str, maxsplit: int) -> list[str]:
    if delimiter and text:
        return text.split(delimiter, maxsplit)
    return text.strip().split(None, maxsplit)


@_operator("StringNormalizer")
def _string_normalizer(
    x: np.ndarray, *, stopwords: list[str], is_case_sensitive: bool, action: str
) -> Arrays:
    key: Callable[[str], str] = str if is_case_sensitive else str.lower
    change: Any = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}[action]
    dropped = set(map(key, stopwords))
    kept = [change(text) for text in _texts(x) if key(text) not in dropped] or [""]
    return [_objects(kept, (*x.shape[:-1], len(kept)))]


@_operator("RegexFullMatch")
def _regex_full_match(x: np.ndarray, *, pattern: str) -> Arrays:
    # In RE2, which ONNX names, \d, \s and \w match only ASCII.
    found = [re.fullmatch(pattern, text, re.ASCII) is not None for text in _texts(x)]
    return [np.array(found, bool).reshape(x.shape)]


@_operator("LabelEncoder")
def _label_encoder(x: np.ndarray, *, keys: list[str]) -> Arrays:
    """Each string's position among the keys, or -1."""
    places = {key: n for n, key in enumerate(keys)}
    return [np.array([places.get(text, -1) for text in _texts(x)], np.int64).reshape(x.shape)]


@_operator("ZipMap")
def _zip_map(x: np.ndarray, *, labels: list[Any]) -> Arrays:
    return _holding([dict(zip(labels, row, strict=True)) for row in x.tolist()])


def _holding(content: Any) -> Arrays:
    return [_objects([content], ())]


@dataclass(frozen=True)
class _Prefix(Sequence[Any]):
    """The start of a list that only grows. A run keeps every sequence that it makes, so if each
    had a list of its own, a loop that appends would need the square of its trips in memory."""

    items: list[Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, place: Any) -> Any:
        return self.items[range(self.length)[place]]


def _items(sequence: np.ndarray) -> Sequence[Any]:
    items = sequence[()]
    if not isinstance(items, list | tuple | _Prefix):
        raise InputError(f"a sequence must be a list of arrays, not {type(items).__name__}")
    return items


def _tensor(item: Any, dtype: str) -> np.ndarray:
    array = np.asarray(item)
    if not np.can_cast(array.dtype, dtypes.of(dtype), "same_kind"):
        raise InputError(f"a sequence or optional of {dtype} holds a tensor of {array.dtype}")
    return array.astype(dtypes.of(dtype), copy=False)


def _place(name: str, position: np.ndarray, count: int, last: int) -> int:
    if not -count <= (place := int(position)) <= last:
        raise DataError(f"{name}: position {place} is out of range for a sequence of {count}")
    return place + count if place < 0 else place


# An input may lie in memory that is far larger than it, so whatever keeps a tensor copies it.
@_operator("SequenceConstruct")
def _sequence_construct(*tensors: np.ndarray) -> Arrays:
    return _holding([x.copy() for x in tensors])


@_operator("SequenceInsert")
def _sequence_insert(
    sequence: np.ndarray, x: np.ndarray, position: np.ndarray | None = None
) -> Arrays:
    old = _items(sequence)
    n = len(old)
    place = n if position is None else _place("SequenceInsert", position, n, n)
    items = old.items if isinstance(old, _Prefix) and place == len(old.items) else list(old)
    items.insert(place, x.copy())
    return _holding(_Prefix(items, n + 1) if n >= _LONG_SEQUENCE else items)


@_operator("SequenceErase")
def _sequence_erase(sequence: np.ndarray, position: np.ndarray) -> Arrays:
    items = list(_items(sequence))
    del items[_place("SequenceErase", position, len(items), len(items) - 1)]
    return _holding(items)


@_operator("SequenceAt")
def _sequence_at(sequence: np.ndarray, position: np.ndarray, *, dtype: str) -> Arrays:
    items = _items(sequence)
    return [_tensor(items[_place("SequenceAt", position, len(items), len(items) - 1)], dtype)]


@_operator("SequenceLength")
def _sequence_length(sequence: np.ndarray) -> Arrays:
    return [np.array(len(_items(sequence)), np.int64)]


@_operator("SplitToSequence")
def _split_to_sequence(x: np.ndarray, sizes: np.ndarray, *, axis: int, keepdims: bool) -> Arrays:
    if (sizes < 0).any() or sizes.sum() != x.shape[axis]:
        message = f"SplitToSequence: cannot split a size of {x.shape[axis]} into {sizes.tolist()}"
        raise ShapeError(message)
    parts = np.split(x.copy(), np.cumsum(sizes), axis)[:-1]
    return _holding([part if keepdims else part.squeeze(axis) for part in parts])


@_operator("ConcatFromSequence")
def _concat_from_sequence(sequence: np.ndarray, *, axis: int, stack: bool, dtype: str) -> Arrays:
    tensors = [_tensor(item, dtype) for item in _items(sequence)]
    try:
        return [np.stack(tensors, axis) if stack else np.concatenate(tensors, axis)]
    except ValueError as error:
        raise ShapeError(f"ConcatFromSequence: {error}") from None


@_operator("Optional")
def _optional(x: np.ndarray | None = None) -> Arrays:
    return _holding(None if x is None else x.copy())


@_operator("OptionalHasElement")
def _optional_has_element(optional: np.ndarray) -> Arrays:
    return [np.array(optional[()] is not None)]


@_operator("OptionalGetElement")
def _optional_get_element(optional: np.ndarray, *, dtype: str | None = None) -> Arrays:
    """The tensor of this type, or with no type the sequence."""
    if optional[()] is None:
        raise DataError("OptionalGetElement: the optional is empty")
    return _holding(optional[()]) if dtype is None else [_tensor(optional[()], dtype)]
