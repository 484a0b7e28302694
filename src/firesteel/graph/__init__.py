"""The typed graph: its primitives, its text form, rewriting, and evaluation with NumPy."""

from firesteel.graph.builder import building, constant, emit, emit_all, layer
from firesteel.graph.checker import check
from firesteel.graph.core import Failure, Graph, Node, Primitive, Source, Value
from firesteel.graph.evaluation import evaluate
from firesteel.graph.network import Network, Range
from firesteel.graph.rewriting import Rule, prune, rewrite
from firesteel.graph.text import text

__all__ = [
    "Failure",
    "Graph",
    "Network",
    "Node",
    "Primitive",
    "Range",
    "Rule",
    "Source",
    "Value",
    "building",
    "check",
    "constant",
    "emit",
    "emit_all",
    "evaluate",
    "layer",
    "prune",
    "rewrite",
    "text",
]
