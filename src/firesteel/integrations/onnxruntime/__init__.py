"""ONNX Runtime's Python interface, on Firesteel's engines.

import firesteel.integrations.onnxruntime as ort
"""

import firesteel
from firesteel.integrations.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_all_providers,
    get_available_providers,
    get_device,
)
from firesteel.integrations.onnxruntime.session import InferenceSession
from firesteel.integrations.onnxruntime.signature import ModelMetadata, NodeArg
from firesteel.integrations.onnxruntime.values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
# Programs compare this with ONNX Runtime's releases, to see which calls they may make.
__version__ = f"1.22.0+firesteel.{firesteel.__version__}"


def _needless(*_: object, **__: object) -> None:
    """Firesteel has no log, no telemetry and no libraries to preload."""


set_default_logger_severity = set_default_logger_verbosity = _needless
disable_telemetry_events = preload_dlls = _needless
