"""Firesteel compiles a trained model into one engine file, and runs it.

Names load on first use, so that running an engine never imports the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from firesteel.errors import *  # noqa: F403

if TYPE_CHECKING:
    from firesteel import lang as lang
    from firesteel import ops as ops
    from firesteel import pipeline as pipeline
    from firesteel.compiler import build as build
    from firesteel.compiler import read as read
    from firesteel.custom import Operator as Operator
    from firesteel.format.image_input import ImageInput as ImageInput
    from firesteel.graph.network import Range as Range
    from firesteel.integrations.onnxruntime import InferenceSession as InferenceSession
    from firesteel.integrations.onnxruntime import SessionOptions as SessionOptions
    from firesteel.network import Layer as Layer
    from firesteel.network import Network as Network
    from firesteel.network import Tensor as Tensor
    from firesteel.network import rewrite as rewrite
    from firesteel.precision import compare_layers as compare_layers
    from firesteel.precision import tune as tune
    from firesteel.quantize import Calibrator as Calibrator
    from firesteel.runtime import Engine as Engine
    from firesteel.runtime import load as load
    from firesteel.runtime.batcher import Batcher as Batcher
    from firesteel.runtime.buffer import Buffer as Buffer
    from firesteel.runtime.device import Device as Device
    from firesteel.runtime.device import devices as devices
    from firesteel.runtime.futures import Future as Future
    from firesteel.runtime.pictures import Picture as Picture
    from firesteel.runtime.profiler import Profiler as Profiler
    from firesteel.runtime.streams import Event as Event
    from firesteel.runtime.streams import Stream as Stream

__version__ = "0.1.0"

_MODULES = ("backend", "export", "lang", "ops", "pipeline")
_HOMES = {
    "Batcher": "runtime.batcher",
    "Buffer": "runtime.buffer",
    "Calibrator": "quantize",
    "Device": "runtime.device",
    "Engine": "runtime",
    "Event": "runtime.streams",
    "Future": "runtime.futures",
    "ImageInput": "format.image_input",
    "Picture": "runtime.pictures",
    "Operator": "custom",
    "Layer": "network",
    "InferenceSession": "integrations.onnxruntime",
    "Network": "network",
    "Profiler": "runtime.profiler",
    "Range": "graph.network",
    "SessionOptions": "integrations.onnxruntime",
    "Stream": "runtime.streams",
    "Tensor": "network",
    "build": "compiler",
    "compare_layers": "precision",
    "devices": "runtime.device",
    "load": "runtime",
    "read": "compiler",
    "rewrite": "network",
    "tune": "precision",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"firesteel.{name}")
    if name in _HOMES:
        home = import_module(f"firesteel.{_HOMES[name]}")
        return globals().setdefault(name, getattr(home, name))
    raise AttributeError(f"module 'firesteel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULES, *_HOMES])
