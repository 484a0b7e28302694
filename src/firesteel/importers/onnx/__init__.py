"""The ONNX importer. Each module of operators adds its own to the registry when it is imported."""

import pkgutil
from importlib import import_module

from firesteel.importers.onnx.reader import read

__all__ = ["read"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
