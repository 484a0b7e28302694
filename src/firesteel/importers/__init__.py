"""Models to graphs. Every format is first translated to ONNX, which `Network.origin` then holds."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from firesteel.errors import OptionError
from firesteel.importers.formats import Format, recognize

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from firesteel.graph import Network
    from firesteel.importers.onnx.reader import Size

__all__ = ["read"]

# Each is a package here with a function `read`.
_IMPORTERS = {
    Format.ONNX: "onnx",
    Format.CAFFE_TEXT: "caffe",
    Format.CAFFE_WEIGHTS: "caffe",
    Format.GRAPH: "tensorflow",
    Format.GRAPH_TEXT: "tensorflow",
    Format.SAVED_MODEL: "tensorflow",
    Format.KERAS: "tensorflow",
    Format.TENSORFLOW: "tensorflow",
    Format.PYTORCH: "pytorch",
}
_OWNERS = {
    "weights": "Caffe",
    "signature": "TensorFlow",
    "example_inputs": "PyTorch",
    "dynamic_shapes": "PyTorch",
}


def read(
    model: Any,
    *,
    shapes: Mapping[str, Sequence[Size]] | None = None,
    dtypes: Mapping[str, DTypeLike] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    operators: Any = None,
    weights: str | os.PathLike[str] | bytes | None = None,
    signature: str | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
) -> Network:
    """Read an ONNX, TensorFlow, Keras, Caffe or PyTorch model: a path, bytes or the object itself.

    `shapes` overrides the shapes of inputs. `dtypes` sets the types in which inputs are passed and
    outputs returned. `constants` pins inputs to values. `inputs` and `outputs` name the tensors at
    which to cut the graph. `operators` are the `Operator`s that nodes of custom types bind to.

    The rest are for one format each: Caffe's `weights`, if they are not beside the prototxt, the
    `signature` of a SavedModel, and a PyTorch module's `example_inputs` and `dynamic_shapes`.
    """
    keywords = {
        "shapes": shapes,
        "dtypes": dtypes,
        "constants": constants,
        "inputs": inputs,
        "outputs": outputs,
        "operators": operators,
        "weights": weights,
        "signature": signature,
        "example_inputs": example_inputs,
        "dynamic_shapes": dynamic_shapes,
    }
    given = {name: value for name, value in keywords.items() if value is not None}
    _check_names(given)
    found = recognize(model)
    importer = _IMPORTERS[found]
    for name, owner in _OWNERS.items():
        if name in given and owner.lower() != importer:
            raise OptionError(f"`{name}` is for {owner} models, but this is {found.value}")
    return import_module(f"{__name__}.{importer}").read(model, **given)


def _check_names(given: Mapping[str, Any]) -> None:
    for keyword in ("shapes", "dtypes", "constants"):
        if not isinstance(value := given.get(keyword, {}), Mapping):
            raise OptionError(f"`{keyword}` goes by name, as in {{'x': {reprlib.repr(value)}}}")
    for keyword in ("inputs", "outputs"):
        names = given.get(keyword, ())
        if not isinstance(names, Collection) or not all(isinstance(x, str) for x in names):
            raise OptionError(f"`{keyword}` is a list of names, not {reprlib.repr(names)}")
