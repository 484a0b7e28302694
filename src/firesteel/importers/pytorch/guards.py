"""What a trace assumed about sizes. ONNX has no place for it, but without it an engine would
answer for `if x.shape[0] % 2` with the branch that the example took."""

import ast
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import onnx_ir as ir

from firesteel import dtypes, ops, symbolic
from firesteel.errors import UnsupportedError
from firesteel.graph import Graph, Network, Range, Value, builder, building
from firesteel.symbolic import Shape


def _real(x: Value) -> Value:
    return ops.cast(x, dtypes.FLOAT64)


def _whole(rounding: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: ops.cast(rounding(_real(x)), dtypes.INT64)


# By the name of an operator's node, or of a function.
_MEANINGS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Div": lambda a, b: _real(a) / _real(b),
    "Pow": lambda a, b: ops.cast(_real(a) ** _real(b), a.dtype),
    "USub": operator.neg,
    "Not": operator.invert,
    "And": operator.and_,
    "Or": operator.or_,
    "Eq": ops.equal,
    "NotEq": lambda a, b: ~ops.equal(a, b),
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "abs": operator.abs,
    "max": ops.maximum,
    "min": ops.minimum,
    "float": _real,
    "round": _whole(ops.rint),
    "math.ceil": _whole(ops.ceil),
    "math.floor": _whole(ops.floor),
    "math.trunc": _whole(ops.trunc),
    "torch._sym_sqrt": lambda x: ops.sqrt(_real(x)),
    "torch.sym_float": _real,
    "torch.sym_max": ops.maximum,
    "torch.sym_min": ops.minimum,
}


class _AbsentError(Exception):
    """A rule is about an input that `constants` or a cut has removed."""


def add(
    network: Network,
    traced: Mapping[str, ir.Value],
    ranges: Mapping[str, Range],
    rules: Sequence[str],
) -> None:
    """Check these before the network's first node. `traced` has each input as it was traced, by
    PyTorch's name for it, and `rules` are PyTorch's guards: Python text, which is never run."""
    present = {value.name: value.shape for value in network.graph.inputs}
    with building(Graph()) as checks:
        builder.current().serial = itertools.count(-1, -1)  # The network's symbols count upward.
        for value in traced.values():
            _check_sizes(value, present.get(value.name or "", ()), ranges)
        shapes = {name: present.get(value.name or "") for name, value in traced.items()}
        for rule in rules:
            try:
                holds = _evaluate(ast.parse(rule, mode="eval").body, shapes)
            except _AbsentError:
                continue
            except (SyntaxError, LookupError, TypeError, RecursionError) as error:
                raise UnsupportedError(
                    f"the model was traced under a rule that Firesteel cannot check: {rule}. "
                    "Export it with those sizes fixed"
                ) from error
            ops.require(ops.to_size(holds), f"the model was traced for sizes with {rule}")
    network.graph.nodes[:0] = checks.nodes


def _check_sizes(traced: ir.Value, shape: Shape, ranges: Mapping[str, Range]) -> None:
    for axis, (then, now) in enumerate(zip(traced.shape or (), shape, strict=False)):
        limits = Range(then, then) if isinstance(then, int) else ranges.get(str(then))
        if limits is not None:
            fits = symbolic.at_least(now, limits.low) * symbolic.at_least(limits.high, now)
            allowed = f"{limits.low} to {limits.high}" if limits.low < limits.high else limits.low
            message = f" along axis {axis} of {traced.name!r}, but the model was traced for "
            ops.require(fits, "there is a size of ", now, f"{message}{allowed}")


def _evaluate(node: ast.expr, shapes: Mapping[str, Shape | None]) -> Value:
    def apply(name: str, *operands: ast.expr) -> Value:
        values = list(map(partial(_evaluate, shapes=shapes), operands))
        if any(dtypes.is_float(x.dtype) for x in values):
            values = list(map(_real, values))
        return reduce(_MEANINGS[name], values) if len(values) > 1 else _MEANINGS[name](*values)

    match node:
        case ast.Constant(int() | float() as number):
            return ops.constant(number)
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
            return ops.from_sizes(_shape(tensor, shapes)[axis])
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            return apply(type(kind).__name__, left, right)
        case ast.UnaryOp(sign, operand):
            return apply(type(sign).__name__, operand)
        case ast.BoolOp(junction, operands):
            return apply(type(junction).__name__, *operands)
        case ast.Call(function, operands):
            return apply(ast.unparse(function), *operands)
    raise LookupError(ast.unparse(node))


def _shape(source: ast.expr, shapes: Mapping[str, Shape | None]) -> Shape:
    """The shape of `L['kwargs']['states'][0]`, which is the input `states_0`."""
    keys = []
    while isinstance(source, ast.Subscript | ast.Attribute):
        is_field = isinstance(source, ast.Attribute)
        keys.append(source.attr if is_field else ast.literal_eval(source.slice))  # type: ignore[union-attr]
        source = source.value
    for count in range(len(keys), 0, -1):
        name = "_".join(map(str, keys[:count][::-1])).lower()
        if name in shapes:
            if (shape := shapes[name]) is None:
                raise _AbsentError
            return shape
    raise LookupError(keys)
