"""The PyTorch importer: a module, an exported program or a `.pt2` file, by way of ONNX."""

import os
from typing import Any

from firesteel import extras
from firesteel.errors import OptionError
from firesteel.graph import Network


def require() -> None:
    """Check for the packages that this package's modules import."""
    for module in ("torch", "onnxscript"):
        extras.require(module, "torch", "a PyTorch model")


def read(
    model: Any, *, example_inputs: Any = None, dynamic_shapes: Any = None, **reading: Any
) -> Network:
    """Read a model, with the keywords of the ONNX reader. The network has a copy of its weights."""
    require()
    import torch

    from firesteel.importers.pytorch import archive, modules, programs

    if isinstance(model, torch.nn.Module):
        program, names = modules.export(
            model, example_inputs, dynamic_shapes, reading.get("shapes") or {}
        )
        return programs.read(program, names, dynamic_shapes, **reading)
    if example_inputs is not None or dynamic_shapes is not None:
        raise OptionError(
            "`example_inputs` and `dynamic_shapes` are for a torch.nn.Module. An exported program "
            "has its own, which `shapes` can narrow"
        )
    if isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        model = archive.load(model)
    if not isinstance(model, torch.export.ExportedProgram):
        raise OptionError(
            "a PyTorch model is a torch.nn.Module, an ExportedProgram or a .pt2 file, "
            f"not {type(model).__name__}"
        )
    return programs.read(model, **reading)
