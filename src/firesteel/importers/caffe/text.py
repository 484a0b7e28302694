"""A prototxt as nested fields, and fields as the keyword arguments of a function.

The text is read without a schema, as every fork of Caffe has its own. A function's keywords then
say which fields it knows, with their types and defaults, so a misspelt one is never ignored.
"""

from __future__ import annotations

import difflib
import inspect
import io
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from google.protobuf import text_format

from firesteel.errors import LimitError, ModelError

MAX_BYTES = 16 << 20
MAX_NESTING = 32
_MAX_INTEGER = 2**31 - 1
_MAX_FLOAT = 3.4028235e38
_CLOSERS = {"{": "}", "<": ">"}
_FLAGS = {"true": True, "True": True, "false": False, "False": False}
_KINDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "a name"}


@dataclass
class Message:
    """Each field's values in order: numbers, flags, strings and other messages."""

    fields: dict[str, list[Any]] = field(default_factory=dict)
    line: int = 1

    def error(self, complaint: str) -> ModelError:
        return ModelError(f"line {self.line} of the prototxt: {complaint}")

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        """A field as `kind`: a plain type, a `Literal` of names, or a `Sequence` of either."""
        values = self.fields.get(name)
        if not values:
            return default
        if get_origin(kind) is Sequence:
            return tuple(self._typed(name, value, get_args(kind)[0]) for value in values)
        if len(values) > 1:
            raise self.error(f"{name!r} is given {len(values)} times, but takes one value")
        return self._typed(name, values[0], kind)

    def section(self, name: str) -> Message:
        return self.get(name, Message, Message(line=self.line))

    def refuse_others(self, known: Collection[str]) -> None:
        for name in self.fields:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                advice = (
                    f"Did you mean {close[0]!r}?" if close else "It may be from a fork of Caffe"
                )
                raise self.error(f"the field {name!r} is unknown here. {advice}")

    def keywords(self, function: Callable[..., Any], idle: Collection[str] = ()) -> dict[str, Any]:
        """The fields as `function`'s keyword-only arguments. Those in `idle` have no effect."""
        parameters = _keywords(function)
        self.refuse_others([*parameters, *idle])
        for name, (_, is_required) in parameters.items():
            if is_required and not self.fields.get(name):
                raise self.error(f"the field {name!r} is missing")
        given = (name for name in parameters if self.fields.get(name))
        return {name: self.get(name, parameters[name][0]) for name in given}

    def _typed(self, name: str, value: Any, kind: Any) -> Any:
        if get_origin(kind) is Literal:
            if value in get_args(kind):
                return value
            wanted = f"one of {', '.join(get_args(kind))}"
        elif _fits(value, kind):
            return value if kind is Message else kind(value)
        else:
            wanted = _KINDS.get(kind, "a block in braces")
        found = "a block" if isinstance(value, Message) else repr(value)
        raise self.error(f"{name!r} must be {wanted}, not {found}")


def _fits(value: Any, kind: type) -> bool:
    if kind is bool:
        return isinstance(value, int) and value in (0, 1)
    if kind is int:
        return type(value) is int and abs(value) <= _MAX_INTEGER
    if kind is float:
        return type(value) in (int, float) and abs(value) <= _MAX_FLOAT
    return isinstance(value, kind)


@cache
def _keywords(function: Callable[..., Any]) -> dict[str, tuple[Any, bool]]:
    """Each keyword's type, short of its `| None`, and whether it is required."""
    hints, found = get_type_hints(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY:
            kind = get_args(hints[name])[0] if isinstance(hints[name], UnionType) else hints[name]
            found[name] = kind, parameter.default is parameter.empty
    return found


def parse(data: bytes, what: str) -> Message:
    if len(data) > MAX_BYTES:
        raise LimitError(f"{what} has more than the {MAX_BYTES >> 20} MB that a prototxt may have")
    # Caffe takes any bytes in a comment.
    lines = io.StringIO(data.decode(json.detect_encoding(data), "replace"), newline=None)
    try:
        return _message(text_format.Tokenizer(line.rstrip("\n") for line in lines), "", 0)
    except text_format.ParseError as error:
        raise ModelError(f"{what} is not a valid prototxt, at line {str(error)[:300]}") from None


def _message(tokens: Any, closer: str, depth: int) -> Message:
    if depth > MAX_NESTING:
        raise LimitError(f"the prototxt's blocks nest more than {MAX_NESTING} deep")
    message = Message(line=tokens.ParseError("").GetLine() or 1)
    if closer:
        tokens.NextToken()
    while not tokens.TryConsume(closer):
        if tokens.AtEnd():
            raise tokens.ParseError(f"the block from line {message.line} is never closed")
        values = message.fields.setdefault(tokens.ConsumeIdentifier(), [])
        if not tokens.TryConsume(":") and tokens.token not in ("{", "<", "["):
            raise tokens.ParseError("a colon or a brace must follow a field's name")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens, depth))
                if not tokens.LookingAt("]"):
                    tokens.Consume(",")
        else:
            values.append(_value(tokens, depth))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return message


def _value(tokens: Any, depth: int) -> Any:
    if tokens.token in _CLOSERS:
        return _message(tokens, _CLOSERS[tokens.token], depth + 1)
    if tokens.token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if tokens.token[:1].isalpha():
        word = tokens.ConsumeIdentifier()
        return _FLAGS.get(word, word)
    with suppress(text_format.ParseError):
        return tokens.ConsumeInteger()
    return tokens.ConsumeFloat()
