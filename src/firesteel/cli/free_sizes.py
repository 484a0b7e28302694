"""A shape for each input of an engine: what the user asked for, and a usual size for the rest."""

from __future__ import annotations

import ast
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import firesteel as fs
from firesteel.cli import shapes
from firesteel.format.manifest import TensorSpec

# Tried where the model refuses a usual size, as for a free axis that must hold 3 channels.
_OTHER_SIZES = (1, 3, 128, 224, 256, 512, 64, 32, 48, 80, 16, 8, 4, 2, 384, 640, 768, 1024, 0)
_MOST_TRIES = 20_000
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def asked(texts: Sequence[str] | None, specs: Sequence[TensorSpec]) -> dict[str, int]:
    """The free sizes that `--size` sets, each by its own name or through an input's shape."""
    by_name = {spec.name: spec for spec in specs}
    free = list(_usual(specs))
    sizes: dict[str, int] = {}
    for name, shape in shapes.shapes(texts, "--size").items():
        if name in free and len(shape) == 1:
            declared: Sequence[int | str] = [name]
        elif name in by_name:
            declared = by_name[name].shape
        else:
            raise fs.OptionError(
                f"--size takes one number for a free size, of {free}, or the shape of an input, "
                f"of {list(by_name)}. It was given {name!r}"
            )
        if not all(isinstance(n, int | None) for n in shape):
            raise fs.OptionError(f"--size takes only numbers and ?, which {name!r} lacks")
        pairs = [(own, n) for own, n in zip(declared, shape, strict=False) if n is not None]
        if len(shape) != len(declared) or any(isinstance(o, int) and o != n for o, n in pairs):
            raise fs.ShapeError(f"input {name!r} is {by_name[name]}, and cannot have {shape}")
        for own, n in pairs:
            if isinstance(own, str) and sizes.setdefault(own, n) != n:
                raise fs.OptionError(f"--size makes {own!r} both {sizes[own]} and {n}")
    return sizes


def within(specs: Sequence[TensorSpec], arrays: Mapping[str, Any]) -> dict[str, int]:
    """The free sizes that these inputs set."""
    return {
        name: n
        for spec in specs
        if spec.name in arrays and spec.shape
        for name, n in zip(spec.shape, arrays[spec.name].shape, strict=True)
        if isinstance(name, str)
    }


def candidates(
    engine: fs.Engine, sizes: Mapping[str, int], given: Mapping[str, Any]
) -> Iterator[list[tuple[int, ...]]]:
    """Shapes that agree with `sizes` and with the `given` arrays, the most usual first.

    There is at least one. Each keeps the engine's rules, but for those that only a run checks.
    """
    known = within(engine.inputs, given)
    for name, n in sizes.items():
        if known.setdefault(name, n) != n:
            raise fs.OptionError(f"--size makes {name!r} {n}, but it is {known[name]} in an input")
    usual = {name: n for name, n in _usual(engine.inputs).items() if name not in known}
    refusal, has_any = None, False
    for guess in itertools.islice(_guesses(usual), _MOST_TRIES):
        chosen = known | guess
        found = [
            given[spec.name].shape
            if spec.name in given and spec.shape
            else tuple(chosen[n] if isinstance(n, str) else n for n in spec.shape)
            for spec in engine.inputs
        ]
        try:
            engine.infer_shapes(found)
        except fs.ShapeError as error:
            refusal = refusal or error
        else:
            has_any = True
            yield found
    if not has_any:
        blamed = {name: n for name, n in usual.items() if name in str(refusal)}
        advice = f" (the sizes {blamed} were made up: set them with --size)" if blamed else ""
        raise fs.ShapeError(f"{refusal}{advice}")


def _usual(specs: Sequence[TensorSpec]) -> dict[str, int]:
    """One sample: 128 steps of a sequence, an image of 224 by 224, and nothing in a cache."""
    sizes: dict[str, int] = {}
    for spec in specs:
        rank = len(spec.shape)
        for axis, (name, (low, high)) in enumerate(zip(spec.shape, spec.bounds, strict=True)):
            if isinstance(name, str):
                # A recurrent state is [layers, batch, channels].
                is_state = (axis, rank) == (1, 3) and "state" in spec.name.lower()
                if "batch" in name.lower() or (axis == 0 and rank > 1) or is_state:
                    size = 1
                elif name.lower().startswith("past") and name.isidentifier():
                    size = 0
                else:
                    size = 224 if rank == 4 else 32 if rank > 4 else 128
                sizes.setdefault(name, max(low, size if high is None else min(size, high)))
    return sizes


def _guesses(usual: dict[str, int]) -> Iterator[dict[str, int]]:
    """The usual sizes, and then those that differ from them in one size, in two, and so on."""
    for count in range(len(usual) + 1):
        for others in itertools.product(_OTHER_SIZES, repeat=count):
            for names in itertools.combinations(usual, count):
                yield usual | dict(zip(names, others, strict=True))


def filled_in(text: str, sizes: Mapping[str, int]) -> str:
    """A type such as "float32[n, 2*n]", with each size worked out that `sizes` decide."""
    for name in sorted(sizes, key=len, reverse=True):
        text = re.sub(rf"(?<=[ \[(*-]){re.escape(name)}(?=[ \]),*])", str(sizes[name]), text)
    try:
        tree = _Folding().visit(ast.parse(text, mode="eval"))
    except (SyntaxError, ArithmeticError, RecursionError):  # A size comes from data.
        return text
    return ast.unparse(tree)


class _Folding(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        match self.generic_visit(node):
            case ast.BinOp(ast.Constant(int(a)), kind, ast.Constant(int(b))):
                if type(kind) in _ARITHMETIC:
                    return ast.Constant(_ARITHMETIC[type(kind)](a, b))
        return node
