"""A precision, its exceptions and its calibration, applied to a graph for one target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from firesteel import dtypes, symbolic
from firesteel.errors import OptionError
from firesteel.graph import Graph, Node, Primitive, Source, Value, rewrite
from firesteel.graph.products import Conv
from firesteel.graph.rewriting import original
from firesteel.quantize import cache, halves, int8, int16, layers, products, sizes
from firesteel.quantize.calibration import Calibrator, calibrate
from firesteel.quantize.layers import ALL_FP16, INTEGERS, MODEL
from firesteel.quantize.samples import Host
from firesteel.symbolic import Shape

_HALVES = {"float16": ("fp16", ALL_FP16), "bfloat16": ("bf16",)}


@dataclass(frozen=True)
class Target:
    """What a back end wants of the products that it is given."""

    # Whether float32 is faster than a precision, for a convolution of an input with weights.
    keeps_float: Callable[[Conv, Shape, Shape, str], bool] = lambda *_: False
    # For how many words of four bytes the products of int8 are summed in 16 bits, if at all.
    short_sum_words: int = 0
    # Rewrites that it makes while the floats still have the model's types.
    regroup: Callable[[Graph], Graph] = lambda graph: graph
    # The 16-bit precisions whose arithmetic it lacks. In those, it only stores weights.
    only_stores: frozenset[str] = frozenset()
    by_columns: int16.ByColumns = lambda *_: None

    def gains(self, primitive: Primitive, x: Value, w: Value, precision: str = "int8") -> bool:
        if not isinstance(primitive, Conv):
            return True
        return not self.keeps_float(primitive, x.shape, w.shape, precision)


@dataclass(frozen=True)
class Scheme:
    precision: str = MODEL
    exceptions: Mapping[Source, str] = field(default_factory=dict)
    encodings: Mapping[str, int8.Encoding] = field(default_factory=dict)  # By a product's name.

    @property
    def asked(self) -> set[str]:
        return {self.precision, *self.exceptions.values()} - {MODEL}

    def of(self, node: Node, target: Target) -> str:
        """The precision that a node gets. Integers give way where they cannot work, and where they
        would be slower, unless the layer itself was asked for."""
        precision = self.exceptions.get(node.source, self.precision)
        if precision in target.only_stores:
            return precision if halves.has_filters(node) else MODEL
        if precision not in INTEGERS:
            return precision
        if products.has_left_weights(node):
            return "int16" if symbolic.hint(node.inputs[0].shape[-1]) <= int16.MAX_DEPTH else MODEL
        if not products.has_weights(node):
            return MODEL
        (x, w), primitive = node.inputs, node.primitive
        depth = products.depth(primitive, w)
        if node.source.name not in self.encodings or depth > int8.MAX_DEPTH:
            precision = "int16"
        is_wanted = node.source in self.exceptions or target.gains(primitive, x, w, precision)
        return (
            precision if is_wanted and (precision == "int8" or depth <= int16.MAX_DEPTH) else MODEL
        )

    def census(self, graph: Graph, target: Target) -> Counter[str]:
        """How many float32 products get each precision."""
        return Counter(self.of(node, target) for node in graph.walk() if products.is_product(node))

    def apply(self, graph: Graph, target: Target) -> Graph:
        if self.asked.intersection(INTEGERS):
            graph = self._integers(graph, target)
        graph = target.regroup(graph)
        for half, precisions in _HALVES.items():
            if self.asked.intersection(precisions):
                given = {node: self.of(node, target) for node in graph.walk()}
                chosen = {node for node, own in given.items() if own in precisions}
                stored = {node for node in chosen if given[node] in target.only_stores}
                wholly = {node for node in chosen if given[node] == ALL_FP16}
                graph = halves.narrow(graph, dtypes.of(half), chosen - stored, wholly, stored)
        return graph

    def _integers(self, graph: Graph, target: Target) -> Graph:
        given = {node: self.of(node, target) for node in graph.walk()}
        encodings = {n: self.encodings[n.source.name] for n in given if given[n] == "int8"}

        def wide(primitive: Primitive, *inputs: Value) -> Value | None:
            if given[original()] != "int16":
                return None
            if products.has_left_weights(original()):
                return int16.left_product(inputs[0], inputs[1], target.by_columns)
            return int16.product(primitive, *inputs)

        narrow = int8.Quantizer(graph, encodings, target.short_sum_words)
        return rewrite(graph, [narrow.around([wide, int8.merge_biases])])


def prepare(
    graph: Graph, imported: Graph, precision: Any, rules: Any, calibration: Any, host: Host
) -> tuple[Graph, Scheme]:
    """Check what a build asks for, and calibrate. The scheme goes with the graph that is returned,
    and serves every target."""
    precision, asked = layers.checked(precision), layers.rules(rules)
    if calibration is not None and "int8" not in (precision, *asked.values()):
        raise OptionError(f"only int8 takes calibration, and the precision is {precision!r}")
    if precision == MODEL and not asked:
        return graph, Scheme()
    graph = products.named(graph)
    exact = {node.source: MODEL for node in sizes.deciding(graph)}
    scheme = Scheme(precision, exact | layers.chosen(graph, imported, asked))
    if "int8" in scheme.asked:
        model = cache.fingerprint(imported)
        scheme = replace(
            scheme, encodings=calibrate(graph, model, Calibrator.of(calibration), host)
        )
    return graph, scheme
