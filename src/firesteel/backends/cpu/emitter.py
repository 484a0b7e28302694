"""Loop IR to LLVM IR, as text. Every name in it is ours: nothing from a model reaches it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel import dtypes
from firesteel.errors import KernelError
from firesteel.lang.ir import Block, Function, Instruction, Operand, Type

_FLOATS = {"bfloat16": "bfloat", "float16": "half", "float32": "float", "float64": "double"}
# For floats, signed integers and unsigned ones.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "unsigned_div": ("", "udiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{c: (f"fcmp o{c}", f"icmp s{c}", f"icmp u{c}") for c in ("lt", "le", "gt", "ge")},
}
_INTRINSICS = {
    "fma": "fmuladd",
    "abs": "fabs",
    "round": "roundeven",
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc")},
}


def emit(functions: Sequence[Function], architecture: str) -> str:
    """One LLVM module with these functions."""
    declarations: dict[str, str] = {}
    bodies = [_Emitter(declarations, architecture).function(function) for function in functions]
    for function in functions:
        declarations.pop(function.name, None)
    return "\n".join([*declarations.values(), *bodies])


def _kind(dtype: np.dtype) -> int:
    return 0 if dtypes.is_float(dtype) else 1 if dtype.kind == "i" else 2


@functools.cache
def _scalar(dtype: np.dtype) -> str:
    return "i1" if dtype == dtypes.BOOL else _FLOATS.get(dtype.name, f"i{8 * dtype.itemsize}")


def _type(type: Type | None) -> str:
    if type is None or type.is_pointer:
        return "void" if type is None else "ptr"
    return _scalar(type.dtype) if type.lanes == 1 else f"<{type.lanes} x {_scalar(type.dtype)}>"


def _suffix(type: Type) -> str:
    element = f"{'f' if dtypes.is_float(type.dtype) else 'i'}{8 * type.dtype.itemsize}"
    return element if type.lanes == 1 else f"v{type.lanes}{element}"


def _literal(x: Any) -> str:
    if x.dtype == dtypes.BOOL:
        return "true" if x else "false"
    if dtypes.is_float(x.dtype):
        return f"0x{int(np.float64(x).view(np.uint64)):016X}"
    return str(int(x))


def _constant(type: Type, data: np.ndarray) -> str:
    lanes = [_literal(x) for x in np.broadcast_to(data.reshape(-1), type.lanes)]
    if type.lanes == 1:
        return lanes[0]
    return f"<{', '.join(f'{_scalar(type.dtype)} {lane}' for lane in lanes)}>"


class _Emitter:
    def __init__(self, declarations: dict[str, str], architecture: str) -> None:
        self.declarations, self.architecture = declarations, architecture
        self.lines: list[str] = []
        self.names: dict[Operand, str] = {}
        self.exits: dict[Block, str] = {}
        self.serial = itertools.count()

    def function(self, function: Function) -> str:
        self.names = {x: f"%p{n}" for n, x in enumerate(function.parameters)}
        parameters = ", ".join(map(self.typed, function.parameters))
        self.block(function.entry)
        self.block(function.body)
        header = f"define {_type(function.returns)} @{function.name}({parameters}) nounwind {{"
        return "\n".join([header, *self.lines, "unreachable", "}"])

    def name(self, x: Operand) -> str:
        return self.names[x] if x.constant is None else _constant(x.type, x.constant)

    def typed(self, x: Operand) -> str:
        return f"{_type(x.type)} {self.name(x)}"

    def value(self, text: str) -> str:
        name = f"%v{next(self.serial)}"
        self.lines.append(f"{name} = {text}")
        return name

    def labels(self, count: int) -> list[str]:
        return [f"b{next(self.serial)}" for _ in range(count)]

    def jump(self, target: str, then_start: str) -> None:
        self.lines += [f"br label %{target}", f"{then_start}:"]

    def call(self, name: str, returns: str, *arguments: tuple[str, str]) -> str:
        types = ", ".join(type for type, _ in arguments)
        self.declarations[name] = f"declare {returns} @{name}({types})"
        return self.invoke(f"@{name}", returns, arguments)

    def invoke(self, callee: str, returns: str, arguments: Sequence[tuple[str, str]]) -> str:
        text = f"call {returns} {callee}({', '.join(map(' '.join, arguments))})"
        if returns != "void":
            return self.value(text)
        self.lines.append(text)
        return ""

    def pair(self, x: Operand) -> tuple[str, str]:
        return _type(x.type), self.name(x)

    def block(self, block: Block) -> None:
        for instruction in block.instructions:
            operation, operands = instruction.operation, instruction.operands
            if operation in _BINARY:
                a, b = operands
                code = _BINARY[operation][_kind(a.type.dtype)]
                name = self.value(f"{code} {self.typed(a)}, {self.name(b)}")
            elif operation in _INTRINSICS:
                type = operands[0].type
                intrinsic = f"llvm.{_INTRINSICS[operation]}.{_suffix(type)}"
                name = self.call(intrinsic, _type(type), *map(self.pair, operands))
            else:
                name = getattr(self, f"_{operation}")(instruction, *operands)
            if instruction.result is not None and name:
                self.names[instruction.result] = name

    # Values

    def _neg(self, _: Any, x: Operand) -> str:
        return self.value(f"fneg {self.typed(x)}")

    def _select(self, _: Any, *operands: Operand) -> str:
        return self.value(f"select {', '.join(map(self.typed, operands))}")

    def _bitcast(self, instruction: Any, x: Operand) -> str:
        return self.value(f"bitcast {self.typed(x)} to {_type(instruction.result.type)}")

    def _cast(self, instruction: Any, x: Operand) -> str:
        source, target = x.type.dtype, instruction.result.type.dtype
        grows = target.itemsize > source.itemsize or source == dtypes.BOOL
        if _kind(source) == 0:
            code = ("fpext" if grows else "fptrunc", "fptosi", "fptoui")[_kind(target)]
        elif _kind(target) == 0:
            code = "sitofp" if _kind(source) == 1 else "uitofp"
        elif grows:
            code = "sext" if _kind(source) == 1 else "zext"
        else:
            code = "trunc" if target.itemsize < source.itemsize else "bitcast"
        type = _type(instruction.result.type)
        result = self.value(f"{code} {self.typed(x)} to {type}")
        # Out of range, those give poison, which would spread to whatever used the result.
        return self.value(f"freeze {type} {result}") if code.startswith("fpto") else result

    def _splat(self, instruction: Any, x: Operand) -> str:
        type = instruction.result.type
        first = self.value(f"insertelement {_type(type)} poison, {self.typed(x)}, i32 0")
        picks = f"<{type.lanes} x i32> zeroinitializer"
        return self.value(f"shufflevector {_type(type)} {first}, {_type(type)} poison, {picks}")

    def _shuffle(self, instruction: Any, a: Operand, b: Operand) -> str:
        picks = ", ".join(f"i32 {lane}" for lane in instruction.detail)
        mask = f"<{len(instruction.detail)} x i32> <{picks}>"
        return self.value(f"shufflevector {self.typed(a)}, {self.typed(b)}, {mask}")

    def _extract(self, instruction: Any, x: Operand) -> str:
        return self.value(f"extractelement {self.typed(x)}, i32 {instruction.detail}")

    def _insert(self, instruction: Any, x: Operand, lane: Operand) -> str:
        operands = f"{self.typed(x)}, {self.typed(lane)}"
        return self.value(f"insertelement {operands}, i32 {instruction.detail}")

    def _any(self, _: Any, mask: Operand) -> str:
        return self.call(f"llvm.vector.reduce.or.v{mask.type.lanes}i1", "i1", self.pair(mask))

    # Memory

    def _variable(self, instruction: Any) -> str:
        return self.value(f"alloca {_type(instruction.result.type)}")

    def _get(self, _: Any, slot: Operand) -> str:
        return self.value(f"load {_type(slot.type)}, ptr {self.names[slot]}")

    def _set(self, _: Any, slot: Operand, x: Operand) -> None:
        self.lines.append(f"store {self.typed(x)}, ptr {self.names[slot]}")

    def _stack(self, instruction: Any) -> str:
        size = instruction.detail * instruction.result.type.dtype.itemsize
        return self.value(f"alloca [{size} x i8], align 64")

    def _offset(self, _: Any, base: Operand, offset: Operand) -> str:
        element = f"i{8 * base.type.dtype.itemsize}"
        return self.value(f"getelementptr {element}, ptr {self.name(base)}, {self.typed(offset)}")

    def _address(self, _: Any, pointer: Operand) -> str:
        return self.value(f"ptrtoint {self.typed(pointer)} to i64")

    def _pointer(self, _: Any, address: Operand) -> str:
        return self.value(f"inttoptr {self.typed(address)} to ptr")

    def _load(self, instruction: Any, at: Operand, mask: Operand | None = None) -> str:
        type = instruction.result.type
        if mask is None:
            return self.value(f"load {_type(type)}, {self.typed(at)}, align 1")
        return self._masked_read("load", type, self.pair(at), "p0", mask)

    def _gather(self, instruction: Any, base: Operand, offsets: Operand, mask: Operand) -> str:
        type = instruction.result.type
        places = (f"<{type.lanes} x ptr>", self._offset(None, base, offsets))
        return self._masked_read("gather", type, places, f"v{type.lanes}p0", mask)

    def _masked_read(self, kind: str, type: Type, at: Any, suffix: str, mask: Operand) -> str:
        if type.lanes == 1:
            raise KernelError("a mask needs a vector: use `if` for a scalar")
        arguments = (at, ("i32", "1"), self.pair(mask), (_type(type), "zeroinitializer"))
        return self.call(f"llvm.masked.{kind}.{_suffix(type)}.{suffix}", _type(type), *arguments)

    def _store(self, _: Any, at: Operand, x: Operand, mask: Operand | None = None) -> None:
        if mask is None:
            self.lines.append(f"store {self.typed(x)}, {self.typed(at)}, align 1")
        else:
            arguments = (self.pair(x), self.pair(at), ("i32", "1"), self.pair(mask))
            self.call(f"llvm.masked.store.{_suffix(x.type)}.p0", "void", *arguments)

    def _scatter(self, _: Any, base: Operand, offsets: Operand, x: Operand, mask: Operand) -> None:
        lanes = x.type.lanes
        places = (f"<{lanes} x ptr>", self._offset(None, base, offsets))
        arguments = (self.pair(x), places, ("i32", "1"), self.pair(mask))
        self.call(f"llvm.masked.scatter.{_suffix(x.type)}.v{lanes}p0", "void", *arguments)

    def _prefetch(self, instruction: Any, at: Operand) -> None:
        level, to_write = instruction.detail
        flags = [("i32", str(flag)) for flag in (int(to_write), 4 - level, 1)]
        self.call("llvm.prefetch.p0", "void", self.pair(at), *flags)

    def _atomic(self, instruction: Any, *operands: Operand) -> str:
        type, listed = instruction.result.type, ", ".join(map(self.typed, operands))
        if instruction.detail == "load":
            return self.value(
                f"load atomic {_type(type)}, {listed} seq_cst, align {type.dtype.itemsize}"
            )
        if instruction.detail == "compare_exchange":
            both = self.value(f"cmpxchg {listed} seq_cst seq_cst")
            return self.value(f"extractvalue {{{_type(type)}, i1}} {both}, 0")
        code = {"add": "add", "exchange": "xchg"}[instruction.detail]
        return self.value(f"atomicrmw {code} {listed} seq_cst")

    # Control

    def _for(self, instruction: Any, start: Operand, stop: Operand, step: Operand) -> None:
        before, test, body, latch, done = self.labels(5)
        self.jump(before, before)
        self.jump(test, test)
        counter = self.value(f"phi i64 [{self.name(start)}, %{before}], [%{latch}.next, %{latch}]")
        self.names[instruction.result] = counter
        more = self.value(f"icmp slt i64 {counter}, {self.name(stop)}")
        self.lines += [f"br i1 {more}, label %{body}, label %{done}", f"{body}:"]
        self.block(instruction.blocks[0])
        self.jump(latch, latch)
        self.lines.append(f"%{latch}.next = add nsw i64 {counter}, {self.name(step)}")
        self.jump(test, done)

    def _if(self, instruction: Instruction, condition: Operand) -> None:
        then, otherwise, done = self.labels(3)
        self.lines += [f"br {self.typed(condition)}, label %{then}, label %{otherwise}", f"{then}:"]
        self.block(instruction.blocks[0])
        self.jump(done, otherwise)
        self.block(instruction.blocks[1])
        self.jump(done, done)

    def _repeat(self, instruction: Instruction) -> None:
        top, self.exits[instruction.blocks[0]] = self.labels(2)
        self.jump(top, top)
        self.block(instruction.blocks[0])
        self.jump(top, self.exits[instruction.blocks[0]])

    def _unless(self, instruction: Instruction, condition: Operand) -> None:
        (stay,), leave = self.labels(1), self.exits[instruction.detail]
        self.lines += [f"br {self.typed(condition)}, label %{stay}, label %{leave}", f"{stay}:"]

    def _return(self, _: Any, result: Operand | None = None) -> None:
        returned = "void" if result is None else self.typed(result)
        self.lines += [f"ret {returned}", f"{self.labels(1)[0]}:"]

    def _call(self, instruction: Instruction, *operands: Operand) -> str:
        returns = _type(None if instruction.result is None else instruction.result.type)
        if instruction.detail is not None:
            return self.call(instruction.detail, returns, *map(self.pair, operands))
        return self.invoke(
            self._pointer(None, operands[0]), returns, list(map(self.pair, operands[1:]))
        )

    def _function(self, instruction: Instruction) -> str:
        return self.value(f"ptrtoint ptr @{instruction.detail} to i64")

    def _pause(self, _: Any) -> None:
        if self.architecture == "aarch64":
            self.call("llvm.aarch64.hint", "void", ("i32", "1"))
        else:
            self.call("llvm.x86.sse2.pause", "void")
