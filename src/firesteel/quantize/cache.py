"""The calibration cache: a JSON file with a line for each fact about each activation."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from firesteel import dtypes, release
from firesteel.errors import OptionError
from firesteel.format import container
from firesteel.graph import Graph, builder
from firesteel.graph.primitives import View
from firesteel.quantize import json_files
from firesteel.quantize.int8 import Encoding

_FORMAT = "firesteel calibration 1"
# Their products, and the inverses of those, are still normal float32 numbers.
_LARGEST_END, MOST_SMOOTHING = 1e30, 1e7
# A tensor this small may be a setting, such as a resize's scales, which an importer need not keep.
_MOST_SETTINGS = 8


class Fingerprint(NamedTuple):
    """Hashes of an imported model. Its sizes are left out."""

    model: str  # Of its float arithmetic and constants, which another release may spell otherwise.
    weights: str  # Of its weights as its file has them, which is the same in any release.


def fingerprint(graph: Graph) -> Fingerprint:
    digest = xxhash.xxh3_128()
    for node in graph.walk():
        if any(dtypes.is_float(x.dtype) for x in node.outputs):
            if not isinstance(node.primitive, View):
                digest.update(repr(node.source).encode())
            for x in node.inputs:
                if x.data is not None and x.node is None and dtypes.is_float(x.dtype):
                    digest.update(x.data.tobytes())
    recipes = [x.recipe for node in graph.walk() for x in node.inputs if x.recipe]
    arrays = (x.data for x in builder.weights_of(recipes) if x.data.size > _MOST_SETTINGS)
    each = sorted({xxhash.xxh3_128_digest(array.tobytes()) for array in arrays})
    return Fingerprint(digest.hexdigest(), xxhash.xxh3_128_hexdigest(b"".join(each)))


def short(numbers: np.ndarray) -> np.ndarray:
    """Numbers as the file spells them, so that a build from it is the very same engine."""
    return np.array([float(f"{x:.4g}") for x in numbers])


def write(
    path: str | os.PathLike[str],
    model: Fingerprint,
    settings: Mapping[str, Any],
    encodings: Mapping[str, Encoding],
) -> None:
    def members(items: Mapping[str, Any], indent: str) -> str:
        return ",\n".join(f"{indent}{json.dumps(k)}: {json.dumps(x)}" for k, x in items.items())

    entries = []
    for x in dict.fromkeys(encodings.values()):
        layers = [name for name, own in encodings.items() if own is x]
        facts = {"layers": layers, "low": x.low, "high": x.high}
        lists = {"smoothing": x.smoothing.tolist(), "means": x.means.tolist()}
        entries.append(f"    {{\n{members(facts | lists, '      ')}\n    }}")
    head = members(
        {
            "format": _FORMAT,
            "release": release.source_hash(),
            **model._asdict(),
            "settings": settings,
        },
        "  ",
    )
    body = ",\n".join(entries)
    with container.replacing(path) as file:
        file.write(f'{{\n{head},\n  "activations": [\n{body}\n  ]\n}}\n'.encode())


def read(
    path: str | os.PathLike[str], model: Fingerprint, channels: Mapping[str, int]
) -> tuple[Any, bool, dict[str, Encoding]]:
    """The settings, whether the model is known to be the very same, and an encoding for each of
    these layers, whose inputs have these channels."""
    content, name = json_files.read(path), repr(os.fspath(path))
    if content.get("format") != _FORMAT or not isinstance(content.get("activations"), list):
        raise OptionError(f"{name} is not a calibration cache of the format {_FORMAT!r}")
    is_same = content.get("model") == model.model
    has_other_weights = content.get("weights", model.weights) != model.weights
    if not is_same and (has_other_weights or content.get("release") == release.source_hash()):
        raise OptionError(
            f"{name} was calibrated for another model, or other weights. Delete it, or name another"
        )
    encodings: dict[str, Encoding] = {}
    for n, entry in enumerate(content["activations"], 1):
        try:
            encoding = _encoding(entry, channels)
            if any(layer in encodings for layer in entry["layers"]):
                raise ValueError("an earlier activation has the same layer")
        except (ValueError, OverflowError) as error:
            raise OptionError(f"{name}, activation {n}: {error}") from error
        encodings.update(dict.fromkeys(entry["layers"], encoding))
    if missing := [layer for layer in channels if layer not in encodings]:
        raise OptionError(f"{name} has no range for {missing[0]!r}. Delete it, and calibrate again")
    return content.get("settings"), is_same, encodings


def _encoding(entry: Any, channels: Mapping[str, int]) -> Encoding:
    layers = entry.get("layers") if isinstance(entry, dict) else None
    if not isinstance(layers, list) or not all(isinstance(layer, str) for layer in layers):
        raise ValueError("'layers' must be a list of names")
    low, high = _numbers([entry.get("low"), entry.get("high")], "'low' and 'high'")
    smoothing, means = (_numbers(entry.get(key), repr(key)) for key in ("smoothing", "means"))
    if not low <= 0 <= high:
        raise ValueError(f"the range from {low} to {high} must hold 0")
    if not ((smoothing >= 1 / MOST_SMOOTHING) & (smoothing <= MOST_SMOOTHING)).all():
        raise ValueError(f"'smoothing' must be within {MOST_SMOOTHING:g} times of 1")
    for count in (channels[layer] for layer in layers if layer in channels):
        if len(smoothing) not in (1, count) or len(means) not in (0, count):
            raise ValueError(f"'smoothing' needs 1 or {count} numbers, and 'means' 0 or {count}")
    encoding = Encoding(float(low), float(high), smoothing, means)
    if abs(means).max(initial=0) > _LARGEST_END * encoding.step * smoothing.min(initial=1):
        raise ValueError("the range is far too narrow for its 'means'")
    return encoding


def _numbers(items: Any, what: str) -> np.ndarray:
    if not isinstance(items, list) or not all(type(x) in (int, float) for x in items):
        raise ValueError(f"{what} must be numbers, without quotes")
    if not all(abs(x) <= _LARGEST_END for x in items):
        raise ValueError(f"{what} must be finite, and at most {_LARGEST_END:g}")
    return np.array(items, float)
