"""The TensorFlow importer: frozen graphs, SavedModels and Keras models, by way of tf2onnx."""

import os
from typing import Any

from firesteel import extras
from firesteel.graph import Network


def read(model: Any, **reading: Any) -> Network:
    """Read a model, with the keywords of the ONNX reader, and a SavedModel's `signature`."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Or it reports on the CPU and on CUDA.
    for module in ("tf2onnx", "tensorflow"):
        extras.require(module, "tensorflow", "a TensorFlow model")
    from firesteel.importers.tensorflow import reader

    return reader.read(model, **reading)
