"""The bodies of an inference request and its response, with the extension for binary tensors."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from firesteel.errors import InputError
from firesteel.format.manifest import TensorSpec
from firesteel.runtime.inputs import in_order
from firesteel.serve import tensors

JSON_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"  # Of every model. Many clients put one in the path.
_KINDS = {str: "a string", list: "a list", dict: "an object", int: "an integer", bool: "a boolean"}
# These change what a tensor means, so to pass over them would give a wrong answer.
_UNSUPPORTED = ("shared_memory_region", "classification")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Request:
    inputs: list[np.ndarray]  # In the engine's order.
    outputs: dict[str, bool]  # Those that are wanted, and whether as bytes.
    id: str | None = None


def parse(
    body: bytes | bytearray,
    json_length: int | None,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> Request:
    """`json_length` is where binary tensors start, if there are any."""
    data = memoryview(body)
    if json_length == 0:
        return Request([_raw(data, inputs)], {spec.name: True for spec in outputs})
    if (split := len(data) if json_length is None else json_length) > len(data):
        raise InputError(f"{JSON_LENGTH} is {split}, but the body has only {len(data)} bytes")
    message, rest = _loaded(data[:split]), data[split:]
    given = {}
    for spec, entry in _entries(_field(message, "inputs", list, "the request"), inputs, "input"):
        given[spec.name], rest = _input(entry, spec, rest)
    if len(rest):
        raise InputError(f"the body has {len(rest)} bytes that no binary_data_size accounts for")
    parameters = _field(message, "parameters", dict, "the request", {})
    is_binary = _field(parameters, "binary_data_output", bool, "the request", False)
    wanted = {}
    asked = _field(message, "outputs", list, "the request", [])
    for spec, entry in _entries(asked, outputs, "output"):
        what = f"output {spec.name!r}"
        wanted[spec.name] = _field(_parameters(entry, what), "binary_data", bool, what, is_binary)
    return Request(
        in_order(given, inputs),
        wanted or {spec.name: is_binary for spec in outputs},
        _field(message, "id", str, "the request", None),
    )


def _loaded(text: memoryview) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:  # Clients write NaN and Infinity, and editors a BOM. Only the slower parser takes those.
        message = json.loads(bytes(text))
        orjson.dumps(message)  # It also takes half a surrogate pair, which could not be sent back.
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None
    return message


def _field(holder: Any, key: str, kind: type, what: str, default: Any = _REQUIRED) -> Any:
    if not isinstance(holder, dict):
        raise InputError(f"{what} must be an object, not {reprlib.repr(holder)}")
    if (value := holder.get(key)) is None:
        if default is _REQUIRED:
            raise InputError(f'{what} has no "{key}"')
        return default
    if type(value) is not kind:
        raise InputError(f'"{key}" of {what} must be {_KINDS[kind]}, not {reprlib.repr(value)}')
    return value


def _entries(
    entries: list[Any], specs: Sequence[TensorSpec], role: str
) -> list[tuple[TensorSpec, dict[str, Any]]]:
    known, found = {spec.name: spec for spec in specs}, {}
    for entry in entries:
        name = _field(entry, "name", str, f"an {role}")
        if name not in known:
            raise InputError(f"there is no {role} {name[:200]!r}. They are: {list(known)}")
        if name in found:
            raise InputError(f"{role} {name!r} is named twice")
        found[name] = known[name], entry
    return list(found.values())


def _parameters(entry: dict[str, Any], what: str) -> dict[str, Any]:
    parameters = _field(entry, "parameters", dict, what, {})
    for key in filter(parameters.get, _UNSUPPORTED):
        raise InputError(f'{what} has the parameter "{key}", which this server does not support')
    return parameters


def _input(
    entry: dict[str, Any], spec: TensorSpec, rest: memoryview
) -> tuple[np.ndarray, memoryview]:
    """The array, and the binary data that is left for later inputs."""
    what, needed = f"input {spec.name!r}", tensors.datatype(spec.dtype)
    if (datatype := _field(entry, "datatype", str, what)) != needed:
        raise InputError(f"{what} has datatype {reprlib.repr(datatype)}, but needs {needed!r}")
    tensors.check_shape(shape := _field(entry, "shape", list, what), spec)
    size = _field(_parameters(entry, what), "binary_data_size", int, what, None)
    if (size is None) == (entry.get("data") is None):
        raise InputError(f'{what} needs either "data" or the parameter "binary_data_size"')
    if size is None:
        return tensors.from_json(entry["data"], shape, spec), rest
    if not 0 <= size <= len(rest):
        raise InputError(
            f"{what} has a binary_data_size of {size}, but {len(rest)} bytes are left. "
            f"They follow the JSON, whose length goes in the header {JSON_LENGTH}"
        )
    return tensors.from_bytes(rest[:size], shape, spec), rest[size:]


def _raw(data: memoryview, specs: Sequence[TensorSpec]) -> np.ndarray:
    """With no JSON, the body is the only input, and its length settles one free size."""
    shape = tensors.described(specs[0])["shape"] if len(specs) == 1 else None
    if shape is None or shape.count(-1) > 1 or specs[0].dtype.hasobject:
        raise InputError(
            "a request with no JSON needs a model of one numeric input, with at most one free size"
        )
    step = specs[0].dtype.itemsize * abs(math.prod(shape))
    shape = [len(data) // max(step, 1) if size < 0 else size for size in shape]
    tensors.check_shape(shape, specs[0])
    return tensors.from_bytes(data, shape, specs[0])


def response(model: str, request: Request, results: Mapping[str, Any]) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    entries, binaries = [], []
    for name, is_binary in request.outputs.items():
        if not isinstance(array := results[name], np.ndarray):
            raise InputError(
                f"output {name!r} is a sequence or an empty optional, which the protocol cannot "
                'carry. Name the others in "outputs"'
            )
        entry = {"name": name, "datatype": tensors.datatype(array.dtype), "shape": array.shape}
        if is_binary:
            binaries.append(tensors.to_bytes(array))
            entries.append({**entry, "parameters": {"binary_data_size": len(binaries[-1])}})
        else:
            entries.append({**entry, "data": tensors.to_json(array)})
    echo = {} if request.id is None else {"id": request.id}
    message = {"model_name": model, "model_version": VERSION, **echo, "outputs": entries}
    text = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
    return (b"".join([text, *binaries]), len(text)) if binaries else (text, None)
