"""What ONNX Runtime answers for a model, or for the part of it that an engine computes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from firesteel import errors, importers
from firesteel.importers import external_data
from firesteel.importers.formats import Format, recognize
from firesteel.importers.onnx import files, read


def onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise errors.Error(
            f"compare needs ONNX Runtime ({error}). Install it: pip install onnxruntime"
        ) from error
    return onnxruntime


def as_onnx(
    path: Path, reading: Mapping[str, Any], inputs: Mapping[str, Any], names: Sequence[str]
) -> files.Model:
    """An ONNX file as it is, or else the translation of the part from `inputs` to `names`."""
    if recognize(path) is Format.ONNX:
        return path
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    part = {"inputs": list(inputs), "outputs": names, "shapes": shapes}
    return importers.read(path, **{**reading, **part}).origin


def outputs(given: files.Model, inputs: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    """The tensors `names`. Any tensor of the model may be among them, or among `inputs`."""
    runtime, (model, path) = onnxruntime(), files.load(given)
    if path:
        _check_storage(path)
    graph = model.graph
    tensors = ir.convenience.create_value_mapping(graph)
    if unknown := [name for name in (*inputs, *names) if name not in tensors]:
        raise errors.OptionError(f"the engine is not this model's, which has no {unknown}")
    settings = runtime.SessionOptions()
    # Its optimizer has bugs of its own, and changes the arithmetic of quantized models.
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4
    source: Path | bytes | None = path
    own = {value.name for value in graph.inputs if value.const_value is None}
    is_whole = own == set(inputs) and set(names) <= {value.name for value in graph.outputs}
    if not (is_whole and path):
        _cut(model, given, [tensors[name] for name in inputs], [tensors[name] for name in names])
        source = ir.to_proto(model).SerializeToString()
    if path and not is_whole:
        folder = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(folder, str(path.parent))
    feeds = {}
    for value in graph.inputs:
        if value.name and value.name in inputs:
            feeds[value.name] = _feed(inputs[value.name], value)
        elif value.const_value is None:
            raise errors.InputError(
                f"the model needs {value.name!r}, which the engine does not take. "
                "Give the --constant that the engine was built with"
            )
    try:
        session = runtime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
        return session.run(list(names), feeds)
    except Exception as error:  # Its errors have no common base.
        raise errors.Error(f"ONNX Runtime cannot run the model: {str(error).strip()}") from error


def _check_storage(path: Path) -> None:
    """ONNX Runtime opens the files that a model names by itself, and by rules of its own."""
    for location in external_data.locations(files.parse(path, repr(str(path)))):
        if external_data.find(path, location) is None:
            raise errors.ModelError(
                f"a tensor is stored in {location!r}, which is outside the model's folder"
            )


def _cut(
    model: ir.Model, given: files.Model, starts: Sequence[ir.Value], ends: Sequence[ir.Value]
) -> None:
    graph = model.graph
    graph.outputs[:] = ends
    for old in starts:
        if old.producer() is not None or old.is_initializer():
            new = ir.Value(name=old.name, type=old.type or _inferred_type(given, str(old.name)))
            old.name = f"{old.name} (unused)"
            graph.inputs.append(new)
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    RemoveUnusedNodesPass()(model)
    graph.inputs[:] = [value for value in graph.inputs if value.uses() or value.is_graph_output()]


def _inferred_type(model: files.Model, name: str) -> ir.TensorType:
    (value,) = read(model, inputs=[name], outputs=[name]).graph.inputs
    return ir.TensorType(ir.DataType.from_numpy(value.dtype))


def _feed(item: Any, declared: ir.Value) -> Any:
    """An engine may take another type than its model does, and a constant another rank."""
    if not isinstance(declared.type, ir.TensorType):
        return item
    array = np.asarray(item).astype(declared.type.dtype.numpy())
    is_single = array.size == 1 and declared.shape is not None
    return array.reshape([1] * len(declared.shape or ())) if is_single else array
