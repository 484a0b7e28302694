"""A layer that was made by hand: one call of an operator, which each lowering makes again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from firesteel import ops, symbolic
from firesteel.calling import GraphOperator, nests
from firesteel.errors import OptionError
from firesteel.graph import Source, Value
from firesteel.symbolic import Expr, Symbol

DOMAIN = "firesteel"

# So that one rewrite serves both imported and hand-made layers, these go by their ONNX types.
_BINARY_TYPES: dict[GraphOperator[..., Any], str] = {
    ops.add: "Add",
    ops.subtract: "Sub",
    ops.multiply: "Mul",
    ops.divide: "Div",
    ops.power: "Pow",
    ops.minimum: "Min",
    ops.maximum: "Max",
    ops.equal: "Equal",
    ops.less: "Less",
    ops.less_equal: "LessOrEqual",
    ops.greater: "Greater",
    ops.greater_equal: "GreaterOrEqual",
    ops.matmul: "MatMul",
}
_TYPES: dict[GraphOperator[..., Any], str] = {
    **_BINARY_TYPES,
    ops.negative: "Neg",
    ops.absolute: "Abs",
    ops.rint: "Round",
    ops.mean: "ReduceMean",
    ops.argmax: "ArgMax",
    ops.argmin: "ArgMin",
    ops.cumsum: "CumSum",
    ops.convolution: "Conv",
    ops.transposed_convolution: "ConvTranspose",
    ops.batch_norm: "BatchNormalization",
}


def type_name(operator: GraphOperator[..., Any]) -> str:
    """ONNX's name for an operator of the library, or its own in that style. Others keep theirs."""
    if operator in _TYPES or ops.LIBRARY.get(operator.name) is not operator:
        return _TYPES.get(operator, operator.name)
    return operator.name.title().replace("_", "")


def has_one_type(operator: GraphOperator[..., Any]) -> bool:
    """Whether a number or an array among its operands takes the other's type."""
    return operator in _BINARY_TYPES


@dataclass(frozen=True)
class LineSource(Source):
    line: str = ""

    def __str__(self) -> str:
        return f"{super().__str__()} from {self.line}"


@dataclass(frozen=True)
class Call:
    operator: GraphOperator[..., Any]
    arguments: nests.Structure
    leaves: tuple[int | Expr, ...]  # The number of one of the node's inputs, or a size.
    # The input and the axis that have each symbol. Edits may give them other sizes.
    sizes: Mapping[Symbol, tuple[int, int]]
    line: str

    @property
    def operands(self) -> int:
        """How many of the node's inputs are operands. The rest only lend their sizes."""
        return sum(isinstance(leaf, int) for leaf in self.leaves)

    def arguments_for(self, inputs: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        sizes = {size: inputs[n].shape[axis] for size, (n, axis) in self.sizes.items()}
        leaves = (
            inputs[leaf] if isinstance(leaf, int) else symbolic.substitute(leaf, sizes)
            for leaf in self.leaves
        )
        return nests.rebuild(self.arguments, leaves)

    def by_name(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Each parameter's argument, defaults included."""
        args, keywords = self.arguments_for(inputs)
        bound = self.operator.signature.bind(*args, **keywords)
        bound.apply_defaults()
        found: dict[str, Any] = {}
        for name, parameter in self.operator.signature.parameters.items():
            argument = bound.arguments[name]
            found |= argument if parameter.kind == parameter.VAR_KEYWORD else {name: argument}
        return found

    def emit(self, inputs: Sequence[Value]) -> tuple[list[Value], nests.Structure]:
        """Add its primitives to the graph being built."""
        args, keywords = self.arguments_for(inputs)
        result = self.operator.function(*args, **keywords)
        leaves, structure = nests.flatten(result)
        if not leaves:
            raise OptionError(f"{self.operator.name} must return tensors, not {result!r}")
        return list(map(ops.as_value, leaves)), structure


def call_of(node: ir.Node) -> Call | None:
    return node.meta.get("call") if node.domain == DOMAIN else None
