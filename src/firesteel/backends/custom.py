"""Choose, for one kind of device, which body each custom operator runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from firesteel import dtypes, ops
from firesteel.dtypes import DType
from firesteel.errors import TargetError, UnsupportedError
from firesteel.format.operators import PREFIX, Call
from firesteel.graph import Graph, Primitive, Value, builder, emit_all, rewrite
from firesteel.graph.control import HostCall
from firesteel.graph.custom import Custom, Definition


@dataclass(frozen=True)
class KernelBody(Custom):
    """It runs its kernel in the kernel language."""


@dataclass(frozen=True)
class LibraryBody(Custom):
    """It calls its C function."""


@dataclass(frozen=True)
class TritonBody(Custom):
    """It runs its Triton kernel."""


def operators_of(graph: Graph) -> list[Definition]:
    calls = (node.primitive for node in graph.walk())
    return list(dict.fromkeys(call.operator for call in calls if isinstance(call, Custom)))


def choose_bodies(graph: Graph, is_gpu: bool) -> Graph:
    return rewrite(graph, [functools.partial(_choose, is_gpu)]) if operators_of(graph) else graph


def _choose(is_gpu: bool, call: Primitive, *inputs: Value) -> Sequence[Value] | None:
    """Whatever stays on the device comes first, and Python last."""
    if not isinstance(call, Custom):
        return None
    operator, host = call.operator, call.operator.host
    native = KernelBody if operator.kernel else LibraryBody if host.library else None
    own = (TritonBody if operator.triton else None) if is_gpu else native
    if operator.ops and not own:
        return call.expand(*inputs)
    if kind := own or native:
        return _native(kind, call, inputs)
    if host.numpy is None:
        message = "its only body is a Triton kernel. Build for a GPU, or give it another body"
        raise builder.failure(TargetError, message).exception()
    attributes = Call(call.has_workspace, call.keywords).to_json()
    return emit_all(HostCall(PREFIX + operator.title, attributes, call.results), *inputs)


def _native(kind: type[Custom], call: Custom, inputs: Sequence[Value]) -> list[Value]:
    def seen_as(dtype: DType) -> DType:
        if kind is not LibraryBody and not dtypes.is_arithmetic(dtype):
            message = f"a kernel cannot compute with {dtype.name}. Cast it, or pass its bits"
            raise builder.failure(UnsupportedError, message).exception()
        # The kernel language has no arithmetic in 16 bits, as few processors have.
        return dtypes.accumulator(dtype) if kind is KernelBody else dtype

    results = tuple((seen_as(dtype), shape) for dtype, shape in call.results)
    body = kind(call.operator, call.attributes, results, call.has_workspace)
    outputs = emit_all(body, *(ops.cast(x, seen_as(x.dtype)) for x in inputs))
    return [ops.cast(x, dtype) for x, (dtype, _) in zip(outputs, call.results, strict=True)]
