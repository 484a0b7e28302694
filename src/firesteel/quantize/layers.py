"""Which precision each layer gets: by its name, by a pattern, by its type, or else the build's."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from firesteel.errors import OptionError
from firesteel.graph import Graph, Node, Source
from firesteel.quantize import json_files, products

MODEL, ALL_FP16 = "model", "all-fp16"
INTEGERS = ("int16", "int8")
PRECISIONS = (MODEL, "fp16", "bf16", *INTEGERS, ALL_FP16)
# Nothing is ever widened, so for a layer that could drop the two mean the same.
FP32 = "fp32"


def checked(precision: Any, whose: str = "") -> str:
    if precision not in (*PRECISIONS, FP32):
        known = ", ".join(PRECISIONS)
        raise OptionError(f"there is no precision {precision!r}{whose}. Use one of: {known}")
    return MODEL if precision == FP32 else str(precision)


def rules(given: Any) -> dict[str, str]:
    """From a mapping, or from the path of a JSON file that holds one."""
    found = json_files.read(given) if isinstance(given, str | os.PathLike) else given
    if found is None:
        return {}
    if not isinstance(found, Mapping) or not all(isinstance(key, str) for key in found):
        raise OptionError(
            f"layers must be a file, or a dict like {{'Conv': 'fp32'}}, not {given!r}"
        )
    return {key: checked(precision, f" for {key!r}") for key, precision in found.items()}


def chosen(graph: Graph, imported: Graph, asked: Mapping[str, str]) -> dict[Source, str]:
    """What the rules say of the layers of `graph`. The most specific wins, and then the last."""
    best: dict[Source, tuple[int, str]] = {}
    for key, precision in asked.items():
        matches = [(node, rank) for node in graph.walk() if (rank := _rank(key, node))]
        if not matches:
            raise OptionError(_no_match(key, graph, imported))
        weighted = (products.has_weights(x) or products.has_left_weights(x) for x, _ in matches)
        if precision in INTEGERS and not any(weighted):
            raise OptionError(
                f"{key!r} cannot be {precision}: only float32 convolutions and matrix products "
                "with stored weights can"
            )
        for node, rank in matches:
            if rank >= best.get(node.source, (0,))[0]:
                best[node.source] = rank, precision
    return {source: precision for source, (_, precision) in best.items()}


def spelled(precisions: Mapping[Node, str], names: Iterable[str]) -> dict[str, str]:
    """Rules that give the named products their precisions, and change no other's. A name may also
    be a type, a pattern or a layer of several products, and those that it catches get their own."""
    by_name = {node.source.name: precision for node, precision in precisions.items()}
    keys = list(names)
    for key in keys:
        keys += [x.source.name for x in precisions if _rank(key, x) and x.source.name not in keys]
    return {key: FP32 if by_name[key] == MODEL else by_name[key] for key in keys}


def _rank(key: str, node: Node) -> int:
    source = node.source
    kind = type(node.primitive).__name__ if products.is_product(node) else None
    tests = (
        key == kind,
        key == source.operator,
        fnmatchcase(source.name, key) or fnmatchcase(products.layer_name(source), key),
        key == products.layer_name(source),
        key == source.name,
    )
    return max((rank for rank, holds in enumerate(tests, 1) if holds and key), default=0)


def _no_match(key: str, graph: Graph, imported: Graph) -> str:
    if any(_rank(key, node) for node in imported.walk()):
        return (
            f"{key!r} was folded or fused into another layer, and has no precision of its own. "
            "`firesteel compare --layers` lists those that do"
        )
    words = {word for node in graph.walk() for word in (node.source.name, node.source.operator)}
    near = ", ".join(map(repr, difflib.get_close_matches(key, sorted(words))))
    advice = f". The nearest are {near}" if near else ""
    return f"no layer has the name, the pattern or the operator type {key!r}{advice}"
