"""Tensors as the command line spells them: `NAME=FILE`, `NAME=VALUES`, or a file alone."""

from __future__ import annotations

import ast
import itertools
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import firesteel as fs
from firesteel import tensor_files
from firesteel.cli import images
from firesteel.errors import InputError
from firesteel.format.manifest import PictureSpec, TensorSpec

_WORDS = {"true": True, "false": False, "nan": math.nan, "inf": math.inf, "infinity": math.inf}


@dataclass(frozen=True)
class Assignment:
    """One argument. It has either a `path`, with perhaps a `key` within it, or `values`."""

    name: str | None
    path: Path | None = None
    key: str | None = None
    values: np.ndarray | None = None

    @property
    def is_picture(self) -> bool:
        return self.path is not None and images.is_picture(self.path)

    def array(self) -> np.ndarray:
        if self.path is None:
            assert self.values is not None
            return self.values
        if self.is_picture:
            return fs.pipeline.decode(self.path).array()[None]
        arrays = tensor_files.read(self.path)
        if self.key is None and len(arrays) == 1:
            return next(iter(arrays.values()))
        key = self.name if self.key is None else self.key
        if key not in arrays:
            raise InputError(
                f"{str(self.path)!r} has no array {key!r}. It has {list(arrays)}: "
                "choose one with NAME=FILE.npz:KEY"
            )
        return arrays[key]


def assignment(text: str) -> Assignment:
    """Names and paths may both hold `=`: the name ends at the first one that a value follows."""
    splits = [(text[:n], text[n + 1 :]) for n, c in enumerate(text) if c == "="]
    for name, rest in [*splits, (None, text)]:
        if (values := _inline(rest)) is not None:
            return Assignment(name, values=values)
        if (found := _file(name, rest)).path and os.path.exists(found.path):  # noqa: PTH110
            return found
    name, rest = splits[-1] if splits else (None, text)
    if "/" in rest or Path(rest).suffix[1:2].isalpha():
        return _file(name, rest)  # Reading it reports that it is missing.
    raise InputError(
        f"{rest!r} in {text!r} is neither a file nor a value. Values look like 16000, true, "
        """0.5,1,2 or [[1,2],[3,4]], with rows of equal length. Text needs quotes: '"word"'"""
    )


def _file(name: str | None, text: str) -> Assignment:
    archive, is_keyed, key = text.partition(".npz:")
    path = Path(os.path.expanduser(f"{archive}.npz" if is_keyed else text))  # noqa: PTH111
    return Assignment(name, path if text else None, key if is_keyed else None)


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_WORDS[word]) if word in _WORDS else node


def _inline(text: str) -> np.ndarray | None:
    """The array that `text` spells as JSON or Python would, if it does."""
    try:
        with warnings.catch_warnings(action="ignore"):  # A file's name may be dubious Python.
            literal = ast.literal_eval(_Words().visit(ast.parse(text.strip(), mode="eval")))
        array = np.array(literal)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return None
    if array.dtype.kind == "U":  # NumPy would turn a number among strings into one.
        return array if all(isinstance(x, str) for x in np.array(literal, object).flat) else None
    return array if array.dtype.kind in "biuf" else None


def paths(assignments: Iterable[Assignment]) -> list[Path]:
    return [each.path for each in assignments if each.path]


def given_inputs(assignments: Iterable[Assignment], specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """Values by input name. Those with no name go, in order, to the inputs that are left."""
    named: list[tuple[str, Any, Assignment]] = []
    unnamed: list[tuple[np.ndarray, Assignment]] = []
    by_name = {spec.name: spec for spec in specs}
    for each in assignments:
        if each.name is not None:
            named.append((each.name, each.array(), each))
        elif each.path is None or each.key is not None or each.is_picture:
            unnamed.append((each.array(), each))
        elif (only := tensor_files.nameless(arrays := tensor_files.read(each.path))) is not None:
            unnamed.append((only, each))
        else:
            named += [(name, x, each) for name, x in _with_sequences(arrays, specs).items()]
    left = [name for name in by_name if all(name != taken for taken, _, _ in named)]
    if len(unnamed) > len(left):
        raise InputError(f"there are more values than inputs. The inputs are {list(by_name)}")
    given = {}
    for name, value, source in named + [(n, *x) for n, x in zip(left, unnamed, strict=False)]:
        if name in given:
            raise InputError(f"input {name!r} is given twice")
        is_tensor = name in by_name and isinstance(value, np.ndarray)
        given[name] = _fitted(value, by_name[name], source) if is_tensor else value
    return given


def _with_sequences(arrays: dict[str, np.ndarray], specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """An archive holds a sequence as `name/0`, `name/1` and so on."""
    gathered: dict[str, Any] = dict(arrays)
    for spec in specs:
        if spec.dtype.hasobject and f"{spec.name}/0" in arrays:
            keys = (f"{spec.name}/{n}" for n in itertools.count())
            gathered[spec.name] = list(
                map(gathered.pop, itertools.takewhile(arrays.__contains__, keys))
            )
    return gathered


def _fitted(array: np.ndarray, spec: TensorSpec, source: Assignment) -> Any:
    if source.is_picture and isinstance(spec, PictureSpec):
        return fs.Picture(array[0])  # It is RGB, whatever the engine takes an array for.
    if source.is_picture and (spec.dtype != np.uint8 or spec.shape[-1:] != (3,)):
        raise InputError(
            f"input {spec.name!r} is {spec}, and not a picture. To give it "
            f"{str(source.path)!r}, build the engine with --image"
        )
    if source.is_picture:
        return array if len(spec.shape) == array.ndim else array[0]
    if source.path is None:  # Nobody wants to type the brackets of a batch of one.
        return array.reshape((1,) * (len(spec.shape) - array.ndim) + array.shape)
    # `numpy.save` writes bfloat16 and its kin as raw bytes.
    is_raw = array.dtype == np.dtype((np.void, spec.dtype.itemsize)) and spec.dtype.kind == "V"
    return array.view(spec.dtype) if is_raw else array
