"""From each form in which TensorFlow keeps a model to a frozen graph."""

import io
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import saved_model_pb2
from tf2onnx import tf_loader

from firesteel.errors import ModelError, OptionError, ShapeError, UnsupportedError
from firesteel.importers.formats import Format, contents, recognize
from firesteel.importers.tensorflow import custom, nodes

_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@dataclass
class Frozen:
    """A graph that has its weights as constants. It may be changed.

    `inputs` and `outputs` map the names in its signature, if it has one, to tensors.
    """

    graph: Any
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    tables: dict[Any, Any] = field(default_factory=dict)


def freeze(model: Any, signature: str | None, reading: Mapping[str, Any]) -> Frozen:
    found = recognize(model)
    what = repr(str(model)) if isinstance(model, str | os.PathLike) else "the model"
    if found is Format.SAVED_MODEL:
        return _saved_model(Path(model), signature, reading["operators"])
    if hasattr(model, "signatures"):
        return _of_function(_chosen(model.signatures, signature), model)
    if signature is not None:
        raise OptionError(f"`signature` is for a SavedModel, but this is {found.value}")
    if found in (Format.GRAPH, Format.GRAPH_TEXT):
        return Frozen(_parsed(tf.compat.v1.GraphDef(), model, found is Format.GRAPH_TEXT, what))
    if isinstance(model, tf.compat.v1.GraphDef):
        return Frozen(tf.compat.v1.GraphDef.FromString(model.SerializeToString()))
    if isinstance(model, tf.Graph):
        return Frozen(model.as_graph_def())
    return _of_function(_traced(_keras_file(model) if found is Format.KERAS else model, reading))


def _parsed(proto: Any, file: Any, is_text: bool, what: str) -> Any:
    data = contents(file, what)
    try:
        if is_text:
            lines = io.StringIO(data.decode(json.detect_encoding(data), "replace"), newline=None)
            return text_format.ParseLines(lines, proto)
        return proto.FromString(data)
    except (message.DecodeError, text_format.ParseError) as error:
        raise ModelError(f"{what} is truncated or damaged ({str(error)[:200]})") from None


def _chosen(signatures: Mapping[str, Any], name: str | None) -> Any:
    names = [key for key in signatures if not key.startswith("_")]
    if not names:
        raise ModelError(
            "the SavedModel has no signature. Save it with `signatures=`, or load it and give "
            "fs.build one of its functions"
        )
    if name is None:
        name = names[0] if len(names) == 1 else "serving_default"
    if name not in names:
        listed = ", ".join(map(repr, sorted(names)))
        raise OptionError(f"the SavedModel has no signature {name!r}. Set `signature` to: {listed}")
    return signatures[name]


def _saved_model(path: Path, signature: str | None, operators: Sequence[Any]) -> Frozen:
    folder = path if path.is_dir() else path.parent
    file = min(folder.glob("saved_model.pb*"), key=lambda x: len(x.name))
    saved = _parsed(saved_model_pb2.SavedModel(), file, file.suffix != ".pb", repr(str(file)))
    if not saved.meta_graphs:
        raise ModelError(f"{str(file)!r} holds no graph")
    meta = max(saved.meta_graphs, key=lambda each: list(each.meta_info_def.tags) == ["serve"])
    chosen, tags = _chosen(meta.signature_def, signature), list(meta.meta_info_def.tags)
    described = {each.name: each for each in meta.meta_info_def.stripped_op_list.op}
    custom.stand_in_by_definition(meta.graph_def, operators, described)
    custom.refuse_unknown(meta.graph_def, [x.name for x in chosen.outputs.values()], operators)
    # TensorFlow loads only from a folder, so the graph with its stand-ins gets one.
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, "saved_model.pb").write_bytes(saved.SerializeToString())
        for name in ("variables", "assets"):
            Path(copy, name).symlink_to(folder.absolute() / name)
        if not meta.HasField("object_graph_def"):
            return _of_session(copy, tags, chosen)
        loaded = tf.saved_model.load(copy, tags)
        return _of_function(_chosen(loaded.signatures, signature), loaded)


def _of_session(folder: str, tags: Sequence[str], signature: Any) -> Frozen:
    """TensorFlow 1's variables have values only inside a session."""
    inputs, outputs = (
        {name: tensors[name].name for name in sorted(tensors)}
        for tensors in (signature.inputs, signature.outputs)
    )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, tags, folder)
        graph = tf_loader.freeze_session(session, list(inputs.values()), list(outputs.values()))
    return Frozen(graph, inputs, outputs)


def _of_function(function: Any, owner: Any = None) -> Frozen:
    """`owner` is the loaded SavedModel, which has the contents of any lookup tables."""
    for node in nodes.every_node(function.graph.as_graph_def()):
        if node.op in _ASSIGNMENTS:  # tf2onnx would drop it.
            raise UnsupportedError(
                f"node {node.name!r} changes a variable, but an engine keeps no state. Trace the "
                "model with training=False, and make any state an input and an output"
            )
    tensors = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    given = tf.nest.flatten(function.structured_input_signature, expand_composites=True)
    specs = [spec for spec in given if isinstance(spec, tf.TensorSpec)]
    inputs = {x.name or y.op.name: y.name for x, y in zip(specs, tensors, strict=True)}
    results = function.structured_outputs
    keys = sorted(results) if isinstance(results, Mapping) else []
    names = [str(key) for key in keys if results[key] is not None]
    if len(names) != len(function.outputs):
        names = [f"output_{n}" for n in range(len(function.outputs))]
    outputs = {name: tensor.name for name, tensor in zip(names, function.outputs, strict=True)}
    ends = list(inputs.values()), list(outputs.values())
    if owner is None:
        return Frozen(tf_loader.from_function(function, *ends), inputs, outputs)
    graph, tables = tf_loader.from_trackable(owner, function, *ends, False)
    return Frozen(graph, inputs, outputs, tables)


def _keras_file(model: Any) -> Any:
    """Keras's safe mode refuses a file that holds Python code."""
    if not isinstance(model, str | os.PathLike):
        raise OptionError("Keras reads a model only from a file: give its path")
    return tf.keras.models.load_model(os.fspath(model), compile=False, safe_mode=True)


def sizes(shape: Any) -> list[int | None]:
    """An entry of `shapes` as TensorFlow has it, where every free size is None."""
    if isinstance(shape, str) or not hasattr(shape, "__iter__"):
        raise OptionError(f"a shape must be a sequence of sizes, not {shape!r}")
    return [int(n) if isinstance(n, Integral) and int(n) >= 0 else None for n in shape]


def _traced(model: Any, reading: Mapping[str, Any]) -> Any:
    """The concrete function of a Keras model, a `tf.function` or a callable module."""
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return model
    if getattr(model, "input_signature", None) is not None:
        return model.get_concrete_function()
    if not callable(model):
        raise OptionError(f"a {type(model).__name__} is not a TensorFlow model")
    is_keras = hasattr(model, "layers")
    if is_keras and tf.keras.backend.backend() != "tensorflow":
        raise UnsupportedError("Keras runs on another backend here. Set KERAS_BACKEND=tensorflow")
    shapes, dtypes = (
        {name.removesuffix(":0"): x for name, x in reading.get(option, {}).items()}
        for option in ("shapes", "dtypes")
    )
    if declared := getattr(model, "inputs", None):
        specs = [_keras_spec(x, shapes) for x in declared]
    elif shapes:
        specs = [
            tf.TensorSpec(sizes(shape), dtypes.get(name, "float32"), name)
            for name, shape in shapes.items()
        ]
    else:
        raise ShapeError("the model does not declare its inputs. Give each, in order, in `shapes`")

    def call(*tensors: Any) -> Any:
        if not is_keras:
            return model(*tensors)
        if isinstance(structure := getattr(model, "input", None), Mapping):
            given = tf.nest.pack_sequence_as(structure, tensors)
        else:
            given = tensors[0] if len(tensors) == 1 else list(tensors)
        results = model(given, training=False)
        flat, names = tf.nest.flatten(results), getattr(model, "output_names", None) or ()
        is_named = not isinstance(results, Mapping) and len(set(names)) == len(flat)
        return dict(zip(names, flat, strict=True)) if is_named else results

    return tf.function(call).get_concrete_function(*specs)


def _keras_spec(tensor: Any, shapes: Mapping[str, Any]) -> Any:
    """The sizes in `shapes` count from the start, as layers compute with them while they trace."""
    source = getattr(tensor, "_keras_history", None)
    name = source[0].name if source else tensor.name
    return tf.TensorSpec(settled(name, tensor.shape, shapes.get(name)), tensor.dtype, name)


def settled(name: str, declared: Sequence[int | None] | None, asked: Any) -> list[int | None]:
    """An input's sizes, from those that the model declares and its entry in `shapes`."""
    if asked is None and declared is None:
        raise ShapeError(f"the model does not say what rank {name!r} has. Give it in `shapes`")
    if asked is None or declared is None:
        return sizes(declared if asked is None else asked)
    if len(sizes(asked)) != len(declared):
        raise ShapeError(
            f"`shapes` gives {name!r} rank {len(asked)}, but it has rank {len(declared)}"
        )
    return sizes(own if n is None else n for own, n in zip(declared, asked, strict=True))
