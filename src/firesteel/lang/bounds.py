"""Which memory each pointer of a user's kernel comes from, and the checks that follow from that."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from firesteel.dtypes import INT64
from firesteel.errors import KernelError
from firesteel.lang import ir, values
from firesteel.lang.ir import Block, Function, Instruction, Operand
from firesteel.lang.tensors import check

_Sources = dict[Operand, dict[Any, None]]


def guard(checks_bounds: bool) -> None:
    """Finish the kernel being traced: refuse stores into inputs, and if asked, check each access.

    A pointer that was made from an integer comes from no known memory, and is left alone.
    """
    function = ir.function()
    sources = _sources(function)
    for access in _instructions(function.body):
        if regions := [function.regions[start] for start in _starts(access, sources)]:
            if _writes(access) and all(region.is_read_only for region in regions):
                raise KernelError(f"{access.origin}: {regions[0].name} may only be read")
    if checks_bounds:
        _add_checks(function.body, sources)


def _instructions(block: Block) -> Iterator[Instruction]:
    for instruction in block.instructions:
        yield instruction
        for inner in instruction.blocks:
            yield from _instructions(inner)


def _sources(function: Function) -> _Sources:
    """For each pointer, the starts of the regions that it may have been made from."""
    flows: dict[Operand, list[Operand]] = defaultdict(list)
    for each in (*_instructions(function.entry), *_instructions(function.body)):
        if each.operation == "set":
            flows[each.operands[1]].append(each.operands[0])
        elif each.operation in ("offset", "select", "get") and each.result is not None:
            for operand in each.operands:
                flows[operand].append(each.result)
    sources: _Sources = defaultdict(dict)
    for start in function.regions:
        waiting = [start]
        while waiting:
            if start not in sources[pointer := waiting.pop()]:
                sources[pointer][start] = None
                waiting += flows[pointer]
    return sources


def _starts(instruction: Instruction, sources: _Sources) -> list[Any]:
    is_access = instruction.operation in ir.ACCESSES
    return list(sources[instruction.operands[0]]) if is_access else []


def _writes(access: Instruction) -> bool:
    return access.operation not in ("load", "gather") and access.detail != "load"


def _add_checks(block: Block, sources: _Sources) -> None:
    instructions, block.instructions = block.instructions, []
    for instruction in instructions:
        if starts := _starts(instruction, sources):
            _check_access(instruction, starts)
        block.instructions.append(instruction)
        for inner in instruction.blocks:
            inner.is_open = True
            ir.enter(inner)
            _add_checks(inner, sources)
            ir.leave()


def _check_access(access: Instruction, starts: Sequence[Any]) -> None:
    operands: Any = access.operands
    at, size = operands[0], operands[0].dtype.itemsize
    if access.operation in ("gather", "scatter"):
        offsets, mask = values.cast(operands[1], INT64), operands[-1]
    else:
        moved = operands[1] if access.result is None else access.result
        has_mask = len(operands) == {"load": 2, "store": 3}.get(access.operation)
        offsets = values.lane_numbers(moved.type.lanes)
        mask = operands[-1] if has_mask else values.number(True)
    regions = [ir.function().regions[start] for start in starts]
    places = [at.address - start.address + offsets * size for start in starts]
    inside = [
        (place >= 0) & (place <= region.count * start.dtype.itemsize - size)
        for place, region, start in zip(places, regions, starts, strict=True)
        if not (region.is_read_only and _writes(access))
    ]
    reached: list[Any] = ["outside ", " and ".join(region.name for region in regions)]
    if len(regions) == 1:
        element = places[0] // starts[0].dtype.itemsize
        reached = ["element ", element, f" of {regions[0].name}, which has ", regions[0].count]
    check(
        functools.reduce(operator.or_, inside, ~mask),
        f"{access.origin}: a {'store' if _writes(access) else 'load'} reaches ",
        *reached,
        error=KernelError,
    )
