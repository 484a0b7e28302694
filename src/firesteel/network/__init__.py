"""Networks that users build and edit, layer by layer."""

from firesteel.network.network import Network
from firesteel.network.passes import rewrite
from firesteel.network.tensors import Layer, Tensor

__all__ = ["Layer", "Network", "Tensor", "rewrite"]
