"""Adding ONNX nodes, and the arithmetic on sizes that they need."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper

from firesteel import dtypes, symbolic
from firesteel.errors import UnsupportedError
from firesteel.graph import Value
from firesteel.graph.core import SEED
from firesteel.network.model import element_type
from firesteel.symbolic import Call, Dim, Expr, Index, Shape, Symbol

_SMALL_CONSTANT = 256
# A float64 holds every integer up to here.
_SEEDS = float(2**53)


class Writer:
    """Tensors go by their names. What a body adds is not seen outside it."""

    def __init__(self, taken: set[str | None]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.operators: list[Any] = []  # The custom ones that became nodes.
        self.layer = ""  # The stem of new names.
        self.known: ChainMap[Any, str] = ChainMap()  # The tensor for a `Value` or a size.
        self._owners: ChainMap[Dim, tuple[str, int]] = ChainMap()
        self._small: dict[Any, str] = {}
        self._taken, self._count = set(taken), 0

    @property
    def domains(self) -> list[str]:
        return [operator.domain for operator in self.operators]

    def new_name(self, kind: str) -> str:
        while (name := f"{self.layer}/{kind}_{self._count}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name

    @contextmanager
    def body(self) -> Iterator[list[onnx.NodeProto]]:
        outer = self.nodes, self.known, self._owners
        self.nodes, self.known, self._owners = [], self.known.new_child(), self._owners.new_child()
        yield self.nodes
        self.nodes, self.known, self._owners = outer

    def add_all(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.new_name(kind) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.add_all(kind, 1, *inputs, **attributes)[0]

    def constant(self, data: Any, dtype: np.dtype = dtypes.INT64) -> str:
        array = np.asarray(data, dtype)
        is_small = array.nbytes <= _SMALL_CONSTANT
        key = (array.dtype, array.shape, array.tobytes()) if is_small else object()
        if key not in self._small:
            self._small[key] = self.new_name("constant")
            self.constants[self._small[key]] = array
        return self._small[key]

    def cast(self, x: str, have: np.dtype, need: np.dtype) -> str:
        return x if have == need else self.add("Cast", x, to=int(element_type(need)))

    def along(self, kind: str, x: str, axes: Sequence[int]) -> str:
        """Squeeze or Unsqueeze."""
        return self.add(kind, x, self.constant(axes)) if axes else x

    def reshape(self, x: str, shape: Sequence[Dim]) -> str:
        if sum(isinstance(n, Expr) for n in shape) == 1 and 0 not in shape:
            return self.add(
                "Reshape", x, self.sizes([-1 if isinstance(n, Expr) else n for n in shape])
            )
        return self.add("Reshape", x, self.sizes(shape), allowzero=1)

    def expand(self, x: str, shape: Sequence[Dim]) -> str:
        return self.add("Expand", x, self.sizes(shape))

    def declare(self, name: str, value: Value) -> None:
        """From here on, sizes may be read off this tensor."""
        for axis, n in enumerate(value.shape):
            if isinstance(n, Expr):
                self._owners.setdefault(n, (name, axis))

    def sizes(self, dims: Sequence[Dim]) -> str:
        """An int64 vector."""
        if not symbolic.symbols(*dims):
            return self.constant(dims)
        if (key := tuple(dims)) not in self.known:
            self.known[key] = (
                self.add("Concat", *(self.sizes([n]) for n in dims), axis=0)
                if len(dims) > 1
                else self.along("Unsqueeze", self.size(dims[0]), [0])
            )
        return self.known[key]

    def grid(self, dim: Dim, shape: Shape) -> str:
        """An expression over the axes of `shape`, as a tensor that broadcasts to it."""
        ranges: dict[Any, str] = {}
        for n, axis in enumerate(symbolic.axes(shape)):
            if axis in symbolic.symbols(dim):
                steps = self.add("Range", self.size(0), self.size(shape[n]), self.size(1))
                ranges[axis] = self.along("Unsqueeze", steps, range(1, len(shape) - n))
        return self.size(dim, ranges)

    def size(self, dim: Dim, ranges: dict[Any, str] | None = None) -> str:
        """An int64 scalar, unless it uses the axes that `ranges` has."""
        if not isinstance(dim, Expr):
            return self.constant(dim)
        is_local = any(isinstance(symbol, Index) for symbol in dim.symbols)
        known: Any = ranges if is_local else self.known
        if dim not in known:
            known[dim] = self._compute(dim, ranges)
        return known[dim]

    def _compute(self, dim: Expr, ranges: dict[Any, str] | None) -> str:
        follows = all(s in self.known or s in self._owners for s in dim.symbols)
        if dim in self._owners and (isinstance(dim, Symbol) or not follows):
            name, axis = self._owners[dim]
            return self.add("Gather", self.add("Shape", name), self.constant(axis))
        if dim is SEED:
            seed = self.add("RandomUniform", shape=[1], high=_SEEDS, dtype=onnx.TensorProto.DOUBLE)
            return self.cast(self.along("Squeeze", seed, [0]), dtypes.FLOAT64, dtypes.INT64)
        if isinstance(dim, Symbol):
            raise UnsupportedError(f"cannot save {self.layer!r}: no tensor has its size {dim}")
        if isinstance(dim, Call):
            return self._call(dim, ranges)
        total = ""
        for monomial, scale in dim.terms.items():
            parts: list[Dim] = [*monomial] if monomial and scale == 1 else [*monomial, scale]
            term, *factors = (self.size(x, ranges) for x in parts)
            for factor in factors:
                term = self.add("Mul", term, factor)
            total = self.add("Add", total, term) if total else term
        return total

    def _call(self, call: Call, ranges: dict[Any, str] | None) -> str:
        if call.function == "floordiv":
            dividend, divisor = call.arguments
            a, b = self.size(dividend, ranges), self.size(symbolic.maximum(divisor, 1), ranges)
            if not symbolic.never_negative(dividend):
                a = self.add("Sub", a, self.add("Mod", a, b))
            return self.add("Div", a, b)
        first, *others = (self.size(x, ranges) for x in call.arguments)
        if call.function == "select":
            return self.add("Where", self.cast(first, dtypes.INT64, dtypes.BOOL), *others)
        if call.function in ("min", "max"):
            return self.add(call.function.title(), first, *others)
        test = "Equal" if call.function == "zero" else "GreaterOrEqual"
        return self.cast(self.add(test, first, self.size(0)), dtypes.BOOL, dtypes.INT64)

    def condition(self, holds: Dim) -> str:
        return self.cast(self.size(holds), dtypes.INT64, dtypes.BOOL)


def value_info(name: str, dtype: np.dtype, shape: Sequence[Any]) -> onnx.ValueInfoProto:
    sizes = [n if isinstance(n, int | str) else None for n in shape]
    return helper.make_tensor_value_info(name, int(element_type(dtype)), sizes)
