"""The rules that every graph keeps, after every stage."""

from collections.abc import Sequence

from firesteel import symbolic
from firesteel.errors import CompilerError
from firesteel.graph.core import SEED, Graph, Value
from firesteel.graph.functions import FUNCTIONS
from firesteel.graph.primitives import Map
from firesteel.symbolic import Symbol


def check(graph: Graph) -> None:
    """Raise unless each value and symbol is defined before its use, and has its rule's type."""
    _check(graph, {SEED, *symbolic.symbols(*(n for x in graph.inputs for n in x.shape))})


def _check(graph: Graph, defined: set[Value | Symbol]) -> set[Value | Symbol]:
    """Returns what the graph itself defines, and leaves `defined` as it was."""
    own: set[Value | Symbol] = set()

    def define(new: Sequence[Value | Symbol]) -> None:
        own.update(x for x in new if x not in defined)
        defined.update(new)

    def require(values: tuple[Value, ...], reader: str) -> None:
        for value in values:
            is_constant = value.data is not None and value.node is None
            if not is_constant and value not in defined:
                raise CompilerError(f"{reader} reads {value} before it is defined")

    define(graph.inputs)
    for node in graph.nodes:
        primitive = node.primitive
        name = f"{type(primitive).__name__} of {node.source}"
        require(node.inputs, name)
        define(primitive.defines)
        inside = set[Value | Symbol]().union(*(_check(b, defined) for b in primitive.bodies))
        used = primitive.symbols | symbolic.symbols(*(n for x in node.outputs for n in x.shape))
        if unbound := used - defined - inside:
            raise CompilerError(f"{name} uses {set(unbound)} before it is bound")
        try:
            types = list(primitive.infer(*node.inputs))
        except AssertionError as error:
            raise CompilerError(f"{name} breaks its type rule: {error}") from error
        if types != [value.type for value in node.outputs]:
            raise CompilerError(f"{name} has outputs {node.outputs}, but its rule gives {types}")
        if isinstance(primitive, Map) and (function := FUNCTIONS.get(primitive.function)):
            kinds = {x.dtype for x in node.inputs}
            if len(node.inputs) != function.arity or len(kinds) > 1 or not function.takes(*kinds):
                raise CompilerError(f"{name} applies {primitive.function} to {node.inputs}")
        define(node.outputs)
    require(tuple(graph.outputs), "an output")
    defined -= own
    return own
