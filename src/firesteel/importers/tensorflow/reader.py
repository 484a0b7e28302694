"""From a frozen graph to an ONNX model."""

import copy
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from firesteel.errors import Error, ModelError, OptionError
from firesteel.format.operators import listed
from firesteel.graph import Network
from firesteel.importers.onnx import read as read_onnx
from firesteel.importers.tensorflow import custom, ends, gaps, naming, nodes, sources

_CONVERTING = threading.RLock()  # tf2onnx keeps a model's functions in a global table.
_MESSAGE_SHOWN = 600


def read(model: Any, *, signature: str | None = None, **reading: Any) -> Network:
    reading["operators"] = listed(reading.get("operators"))
    if not reading.get("outputs", True):
        raise OptionError("`outputs` names no tensor")
    with _CONVERTING, _reporting():
        frozen = sources.freeze(model, signature, reading)
        part = ends.choose(frozen, reading)
        custom.stand_in_by_rule(part.graph, reading["operators"])
        converted = _convert(part, frozen.tables)
    custom.restore(converted, reading["operators"])
    by_name: dict[str, Any] = {
        option: {part.renamed[name]: value for name, value in reading.get(option, {}).items()}
        for option in ("shapes", "dtypes", "constants")
    }
    return read_onnx(naming.settled(converted), operators=reading["operators"], **by_name)


@contextmanager
def _reporting() -> Iterator[None]:
    """Both libraries raise errors of any class, and log what their errors say anyway."""
    loggers = {each: each.level for each in (logging.getLogger("tf2onnx"), tf.get_logger())}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:_MESSAGE_SHOWN]}"
        raise ModelError(f"TensorFlow and tf2onnx cannot convert the model ({cause})") from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


def _convert(part: ends.Part, tables: Mapping[Any, Any]) -> onnx.ModelProto:
    inputs, outputs = (list(dict.fromkeys(x.values())) for x in (part.inputs, part.outputs))
    gaps.allow_inlining(part.graph)
    with tf.Graph().as_default():  # So that nothing is added to the user's own.
        folded = tf_loader.tf_optimize(inputs, outputs, part.graph)
    custom.copy_shapes(part.graph, folded)
    live = nodes.imported(folded)
    with live.as_default():
        graph = tfonnx.process_tf_graph(
            live,
            opset=custom.OPSET,
            input_names=inputs,
            output_names=outputs,
            initialized_tables=tables,
            custom_rewriter=[gaps.spell_out],
            tensors_to_rename=part.names,
        )
        convolutions = gaps.convolution_names(graph)
        model = _optimized(graph).make_model("from TensorFlow")
    gaps.restore_names(model, convolutions)
    _declare_ends(model, part)
    return model


def _optimized(graph: Any) -> Any:
    """To survive a pass that fails, tf2onnx copies the graph before each, which is slow."""
    # Equal nodes merge at import anyway, and there a weight's name does not depend on its values.
    passes = {
        k: each for k, each in optimizer._get_optimizers().items() if k != "merge_duplication"
    }
    spare = copy.deepcopy(graph)
    try:
        return optimizer.optimize_graph(graph, catch_errors=False, optimizers=passes)
    except Exception:
        return optimizer.optimize_graph(spare, catch_errors=True, optimizers=passes)


def _declare_ends(model: onnx.ModelProto, part: ends.Part) -> None:
    """List the inputs and outputs in the part's order."""
    made = {value.name for value in model.graph.output}
    for name, tensor in part.outputs.items():
        if name not in made:  # A signature may give one tensor several names.
            model.graph.node.append(onnx.helper.make_node("Identity", [part.names[tensor]], [name]))
    declared = {value.name: value for value in model.graph.input}
    for size in (size for x in declared.values() for size in x.type.tensor_type.shape.dim):
        size.ClearField("dim_param")  # tf2onnx makes up a name for each free size.
    ordered = [declared[name] for name in part.inputs]
    del model.graph.input[:], model.graph.output[:]
    model.graph.input.extend(ordered)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in part.outputs)
