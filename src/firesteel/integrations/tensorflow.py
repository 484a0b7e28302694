"""Engines and operators as functions of TensorFlow's tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from firesteel import extras
from firesteel.errors import OptionError
from firesteel.runtime import Engine
from firesteel.runtime.inputs import in_order

tf: Any = extras.require("tensorflow", "tensorflow", "calling from TensorFlow")


def function(target: Any) -> Callable[..., Any]:
    """A function that works eagerly, and in `tf.function`, `tf.data` and Keras layers.

    For an engine it takes what `run` takes, or the inputs as arguments, and returns a dict. For an
    operator it takes tensors, and attributes as keywords. No gradient flows through it, and it runs
    in this process, so a SavedModel cannot hold it.
    """
    if not hasattr(target, "infer_shapes") and not isinstance(target, Engine):
        raise OptionError(f"give an engine or an operator, not a {type(target).__name__}")
    run = _run_engine if isinstance(target, Engine) else _run_operator

    @tf.autograph.experimental.do_not_convert  # It would rewrite all of Firesteel that this calls.
    def call(*inputs: Any, **keywords: Any) -> Any:
        return run(target, inputs, keywords)

    return call


def _run_engine(engine: Engine, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    if inputs and named:
        raise OptionError("give the inputs all by position, or all by name")
    is_whole = len(inputs) == 1 and isinstance(inputs[0], Mapping)
    given = in_order(inputs[0] if is_whole else named or list(inputs), engine.inputs)
    pairs = zip(given, engine.inputs, strict=True)
    tensors = [tf.convert_to_tensor(x, dtype_hint=tf.as_dtype(spec.dtype)) for x, spec in pairs]

    def run(*arrays: Any) -> list[np.ndarray]:
        return list(engine.run(list(arrays)).values())

    def shapes() -> list[Any]:
        """A name that an output shares with an input is the same size."""
        known: dict[int | str, int] = {}
        for x, spec in zip(tensors, engine.inputs, strict=True):
            if x.shape.rank == len(spec.shape):
                known |= {a: n for a, n in zip(spec.shape, x.shape, strict=True) if n is not None}
        sizes = (
            [n if isinstance(n, int) else known.get(n) for n in y.shape] for y in engine.outputs
        )
        return [
            tf.TensorSpec(a, tf.as_dtype(y.dtype))
            for a, y in zip(sizes, engine.outputs, strict=True)
        ]

    results = _call(run, tensors, shapes)
    return {spec.name: y for spec, y in zip(engine.outputs, results, strict=True)}


def _run_operator(operator: Any, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    tensors = list(map(tf.convert_to_tensor, inputs))

    def run(*arrays: Any) -> list[np.ndarray]:
        return tf.nest.flatten(operator(*arrays, **attributes))

    def shapes() -> list[Any]:
        from firesteel.importers.tensorflow.custom import results

        return results(operator, tensors, attributes)

    found = _call(run, tensors, shapes)
    return found[0] if len(found) == 1 else tuple(found)


def _call(
    run: Callable[..., list[np.ndarray]], tensors: Sequence[Any], specs: Callable[[], list[Any]]
) -> list[Any]:
    if tf.executing_eagerly():  # This way an error keeps its class.
        return list(map(tf.convert_to_tensor, run(*map(np.asarray, tensors))))
    declared = specs()
    results = tf.nest.flatten(tf.numpy_function(run, tensors, [spec.dtype for spec in declared]))
    for result, spec in zip(results, declared, strict=True):
        result.set_shape(spec.shape)
    return results
