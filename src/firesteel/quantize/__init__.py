"""Graph to graph, for any device: the precisions that a build may ask for."""

from firesteel import dtypes
from firesteel.errors import OptionError
from firesteel.graph import Graph
from firesteel.quantize import halves

_HALVES = {"fp16": "float16", "bf16": "bfloat16"}
PRECISIONS = ("model", *_HALVES)


def apply(graph: Graph, precision: str) -> Graph:
    if precision not in PRECISIONS:
        raise OptionError(
            f"there is no precision {precision!r}. Use one of: {', '.join(PRECISIONS)}"
        )
    return graph if precision == "model" else halves.narrow(graph, dtypes.of(_HALVES[precision]))
