"""What it means to call an operator: on a graph's values, on a network's tensors, or on arrays."""

from firesteel.calling.operator import GraphOperator, Spec, engine_cache, graph

__all__ = ["GraphOperator", "Spec", "engine_cache", "graph"]
