"""The Caffe importer. Each module of layers adds its own to the registry when it is imported."""

from firesteel.importers.caffe import (  # noqa: F401
    arithmetic,
    detection,
    normalization,
    pooling,
    products,
    shapes,
)
from firesteel.importers.caffe.reader import read

__all__ = ["read"]
