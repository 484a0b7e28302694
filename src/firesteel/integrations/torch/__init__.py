"""Firesteel inside PyTorch: the backend of `torch.compile`, and operators of your own."""

from firesteel.importers import pytorch

pytorch.require()

from firesteel.integrations.torch.compilation import backend  # noqa: E402
from firesteel.integrations.torch.registration import register  # noqa: E402

__all__ = ["backend", "register"]
