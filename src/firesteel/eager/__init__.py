"""Operators that run at once on arrays and buffers, through engines that are compiled on demand."""

from __future__ import annotations

from typing import Any

import numpy as np

from firesteel.calling import GraphOperator, Spec, nests
from firesteel.calling.nests import Structure
from firesteel.eager import tracing
from firesteel.eager.cache import CACHE
from firesteel.errors import InputError
from firesteel.graph import Value
from firesteel.runtime import native
from firesteel.runtime.buffer import Buffer, as_tensor
from firesteel.runtime.device import Device, chosen
from firesteel.runtime.futures import Future
from firesteel.runtime.streams import Stream


def _operands(leaves: list[Any], may_be_specs: bool = False) -> Device | None:
    """Make each leaf an array or a buffer, in place. Returns the buffers' device, a GPU first."""
    device = None
    for n, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray:
            continue
        if isinstance(leaf, Spec):
            if not may_be_specs or None in leaf.shape:
                raise InputError(f"{leaf} cannot stand for a tensor here")
            continue
        if not isinstance(leaf, Buffer):
            leaf = leaves[n] = as_tensor(
                leaf.data if isinstance(leaf, Value) else leaf, "an operand"
            )
        if isinstance(leaf, Buffer) and (device is None or device.kind == "cpu"):
            device = leaf.device
    return device


def call(operator: GraphOperator[..., Any], leaves: list[Any], structure: Structure) -> Any:
    """The results: buffers if any operand is one, and otherwise arrays."""
    device = _operands(leaves)
    engine, results = CACHE.find(operator, structure, leaves, device)
    if device is None:
        return nests.rebuild(results, engine.run(leaves).values())
    out = None
    if device.kind != "cpu":
        shapes = zip(engine.outputs, engine.infer_shapes(leaves).values(), strict=True)
        out = {x.name: Buffer(shape, x.dtype, device) for x, shape in shapes if shape is not None}
    return nests.rebuild(results, [_buffer(x, device) for x in engine.run(leaves, out).values()])


def _buffer(result: np.ndarray | Buffer, device: Device) -> Buffer:
    if isinstance(result, Buffer):
        return result
    if device.kind != "cpu":
        return Buffer.from_array(result, device)
    return Buffer.at(native.address_of(result), result.shape, result.dtype, device, result)


def infer_shapes(operator: GraphOperator[..., Any], leaves: list[Any], structure: Structure) -> Any:
    _operands(leaves, may_be_specs=True)
    traced = tracing.trace(operator, structure, leaves, [x.shape for x in leaves])
    specs = (
        Spec([n if isinstance(n, int) else None for n in x.shape], x.dtype)
        for x in traced.graph.outputs
    )
    return nests.rebuild(traced.results, specs)


def workspace_size(
    operator: GraphOperator[..., Any], leaves: list[Any], structure: Structure, device: Any
) -> int:
    found = _operands(leaves, may_be_specs=True)
    engine, _ = CACHE.find(operator, structure, leaves, chosen(device) or found)
    return engine.workspace_size(leaves)


def execute(
    operator: GraphOperator[..., Any],
    leaves: list[Any],
    structure: Structure,
    out: Any,
    workspace: Any,
    stream: Stream | None,
) -> Future[Any]:
    engine, results = CACHE.find(operator, structure, leaves, _operands(leaves))
    if isinstance(out, dict) and results is not None and results[0] is dict:
        out = [out.get(name) for name in results[1]]
    places, _ = nests.flatten(out)
    if len(places) != len(engine.outputs):
        counts = f"{len(engine.outputs)} results, but `out` has {len(places)} tensors"
        raise InputError(f"{operator.name} has {counts}")
    named = {spec.name: place for spec, place in zip(engine.outputs, places, strict=True)}
    return engine.submit(leaves, named, stream=stream, workspace=workspace)
