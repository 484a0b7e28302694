"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value, builder
from firesteel.importers.onnx import cases
from firesteel.importers.onnx.converter import Body
from firesteel.importers.onnx.operands import clamped
from firesteel.importers.onnx.refusals import invalid, unsupported
from firesteel.importers.onnx.registry import operator
from firesteel.importers.onnx.sequences import Chunks, Listed
from firesteel.symbolic import MAX_SIZE, Dim


@operator("If")
def if_(condition: Value, *, then_branch: Body, else_branch: Body) -> Body | list[Any]:
    if len(then_branch.graph.outputs) != len(else_branch.graph.outputs):
        raise invalid("its branches differ in their number of outputs")
    holds = ops.to_size(ops.cast(condition, dtypes.BOOL))
    if not ops.is_required(holds) and not ops.is_required(1 - holds):
        try:
            return cases.merge(cases.trace(holds, then_branch), cases.trace(1 - holds, else_branch))
        except cases.RanksDiffer:
            pass
    return then_branch if cases.decide(holds) else else_branch


class _FormsChanged(Exception):
    """A loop's body gave a container that the forms it was traced with do not fit."""


def carry(
    limit: Dim | None,
    initial: Sequence[Any],
    step: Callable[[Dim, list[Any]], tuple[Dim, Sequence[Any], Sequence[Any]]],
) -> tuple[list[Any], list[Value]]:
    """`ops.loop`, where what is carried may also be a sequence or an optional."""
    forms = [cases.common_form(item, item) for item in initial]

    def on_tensors(trip: Dim, parts: list[Value]) -> tuple[Dim, list[Value], Sequence[Value]]:
        proceed, following, rows = step(trip, cases.unpack(forms, counts, parts))
        if len(following) != len(forms) or not all(isinstance(row, Value) for row in rows):
            raise invalid("its body must give what it carries, and then only tensors")
        wider = [form.join(item) for form, item in zip(forms, following, strict=True)]
        if wider != forms:
            forms[:] = wider
            raise _FormsChanged
        return proceed, cases.pack(forms, following)[0], rows

    while True:
        parts, counts = cases.pack(forms, initial)
        try:
            last, stacked = ops.loop(limit, parts, on_tensors)
        except _FormsChanged:
            continue
        return cases.unpack(forms, counts, last), stacked


@operator("Loop")
def loop(
    most: Value | None = None, condition: Value | None = None, *initial: Any, body: Body
) -> list[Any]:
    limit = MAX_SIZE if most is None else clamped(ops.reshape(most, ()), low=0)[0]
    if condition is not None:
        limit = symbolic.select(ops.to_size(condition), limit, 0)
    # Some exporters declare both of the body's scalars as vectors of one element.
    ranks = [len(value.shape or ()) for value in body.graph.inputs[:2]]
    # A list that each trip only adds a tensor to is a stacked output, if its shape stays the same.
    lists = [n for n, item in enumerate(initial) if _is_only_appended_to(item, body.graph, n)]
    steady = symbolic.symbols(*(n for x in builder.current().graph.inputs for n in x.shape))

    def step(trip: Dim, carried: list[Any]) -> tuple[Dim, list[Any], list[Any]]:
        scalars = zip((ops.from_sizes(trip), ops.constant(True)), ranks, strict=True)
        again, *results = body(*(ops.reshape(x, [1] * rank) for x, rank in scalars), *carried)
        # Given only a count of trips, it is a plain `for` loop, whatever its body says.
        proceed = 1 if condition is None and most is not None else ops.to_size(again)
        following, rows = results[: len(carried)], results[len(carried) :]
        for n in lists:
            added = following[n].items if isinstance(following[n], Listed) else ()
            if not added or not symbolic.symbols(*added[0].shape) <= steady:
                lists.remove(n)
                raise _FormsChanged
            following[n] = carried[n]
            rows += added
        return proceed, following, rows

    last, stacked = carry(limit, initial, step)
    for n in reversed(lists):
        last[n] = Chunks(stacked.pop(), axis=0, size=1, keepdims=False)
    return [*last, *stacked]


def _is_only_appended_to(first: Any, body: ir.Graph, n: int) -> bool:
    """Whether a loop's nth carried value starts as an empty list, which nothing else reads."""
    if not isinstance(first, Listed) or first.items:
        return False
    if n + 2 >= len(body.inputs) or n + 1 >= len(body.outputs):
        return False
    before, after = body.inputs[n + 2], body.outputs[n + 1]
    node = after.producer()
    if node is None or (node.domain, node.op_type, len(node.inputs)) != ("", "SequenceInsert", 2):
        return False
    is_read = len(before.uses()) > 1 or bool(after.uses()) or before.is_graph_output()
    return node.inputs[0] is before and not is_read and list(body.outputs).count(after) == 1


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise invalid(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    layouts = _layouts(len(scanned), scan_input_axes, scan_input_directions)
    sources = [
        _directed(ops.move_axis(x, axis, 0), backward)
        for x, (axis, backward) in zip(scanned, layouts, strict=True)
    ]
    last, stacked = _over_rows(sources, states, lambda carried, rows: body(*carried, *rows))
    layouts = _layouts(len(stacked), scan_output_axes, scan_output_directions)
    return last + [
        ops.move_axis(_directed(x, backward), 0, axis)
        for x, (axis, backward) in zip(stacked, layouts, strict=True)
    ]


def _layouts(count: int, axes: Sequence[int], directions: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


def _directed(x: Value, backward: int) -> Value:
    return ops.flip(x, 0) if backward else x


def _over_rows(
    sources: Sequence[Value],
    states: Sequence[Value],
    body: Callable[[list[Value], list[Value]], list[Value]],
) -> tuple[list[Value], list[Value]]:
    length = sources[0].shape[0]
    sources = [ops.conform(x, (length, *x.shape[1:]), "a scanned input") for x in sources]

    def step(trip: Dim, carried: list[Value]) -> tuple[Dim, list[Value], list[Value]]:
        results = body(carried, [ops.squeeze(ops.narrow(x, 0, trip, 1), 0) for x in sources])
        return 1, results[: len(carried)], results[len(carried) :]

    return ops.loop(length, states, step)


@operator("Scan", since=8)
def batched_scan(
    lengths: Value | None,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    if lengths is not None:
        raise unsupported("sequence_lens is not supported. Convert the model to opset 9 or later")

    def one_sample(_: list[Value], rows: list[Value]) -> list[Value]:
        return scan(
            *rows, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )

    return _over_rows(inputs, (), one_sample)[1]
