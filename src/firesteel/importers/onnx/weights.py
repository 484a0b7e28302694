"""A model's weights by name, apart from all in it that a refit cannot change."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from firesteel.importers.onnx import files


def split(model: files.Model, names: Collection[str]) -> tuple[dict[str, np.ndarray], str]:
    """The named tensors, and a digest of the rest: nodes, attributes and every other tensor."""
    loaded, path = files.load(model)
    walk = _Walk(names, path)
    walk.note(sorted(loaded.opset_imports.items()))
    walk.graph(loaded.graph)
    walk.names = ()  # A function's constants are compiled in, whatever their names.
    for function in loaded.functions.values():
        walk.note(function.identifier(), sorted(function.opset_imports.items()))
        for name, default in sorted(function.attributes.items()):
            walk.note(name)
            walk.attribute("", default.value)
        walk.graph(function.graph)
    return walk.found, walk.digest.hexdigest()


class _Walk:
    def __init__(self, names: Collection[str], path: Path | None) -> None:
        self.names, self.path = names, path
        self.found: dict[str, np.ndarray] = {}
        self.digest = xxhash.xxh3_128()

    def note(self, *facts: Any) -> None:
        self.digest.update(repr(facts).encode())

    def tensor(self, name: str, array: np.ndarray) -> None:
        self.note(name, array.dtype.name, array.shape)
        if name in self.names:
            self.found[name] = array
        elif array.dtype.hasobject:
            self.note(array.tolist())
        else:
            self.digest.update(array.tobytes())

    def graph(self, graph: ir.Graph) -> None:
        self.note([[value.name for value in side] for side in (graph.inputs, graph.outputs)])
        for name, value in sorted(graph.initializers.items()):
            if value.const_value is not None:
                self.tensor(name, files.array(value.const_value, self.path))
        for node in graph:
            ends = [[x and x.name for x in side] for side in (node.inputs, node.outputs)]
            self.note(node.op_identifier(), ends)
            # A Constant node's tensor goes by the name of its output.
            result = (node.outputs[0].name or "") if node.op_type == "Constant" else ""
            for name, attribute in sorted(node.attributes.items()):
                self.note(name, attribute.ref_attr_name)
                self.attribute(result, attribute.value)

    def attribute(self, result: str, value: Any) -> None:
        if isinstance(value, ir.Graph):
            self.graph(value)
        elif isinstance(value, ir.TensorProtocol):
            self.tensor(result, files.array(value, self.path))
        elif result in self.names:
            self.tensor(result, np.asarray(value, np.float32))
        else:
            self.note(value)
