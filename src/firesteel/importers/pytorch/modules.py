"""From a module and example inputs to an exported program."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from firesteel.errors import Error, InputError, OptionError, ShapeError, UnsupportedError
from firesteel.graph import Range
from firesteel.importers.pytorch import lowering
from firesteel.importers.pytorch.programs import leaf_name
from firesteel.importers.pytorch.translation import cause_of


def export(
    module: Any, example: Any, dynamic_shapes: Any, shapes: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """The program, and the name of each of its tensor inputs."""
    module = getattr(module, "_orig_mod", module)  # What `torch.compile` has wrapped.
    args, kwargs = _arguments(example)
    paths, structure = pytree.tree_flatten_with_path((args, kwargs))
    parameters = _positional_names(module, args, kwargs)
    leaves, names, free = [], [], torch.export.ShapesCollection()
    for (part, first, *rest), leaf in paths:
        if isinstance(leaf, torch.Tensor | np.ndarray):
            names.append(leaf_name(rest, first.key if part.idx else parameters[first.idx]))
            # A copy, as the exporter takes one tensor that is passed twice for one input.
            leaf = leaf.detach().clone() if isinstance(leaf, torch.Tensor) else torch.tensor(leaf)
            if dynamic_shapes is None and names[-1] in shapes:
                leaf, axes = _resized(leaf, names[-1], shapes[names[-1]])
                free[leaf] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        leaves.append(leaf)
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    try:
        with _for_inference(module), lowering.tracing():
            sizes = free if dynamic_shapes is None else dynamic_shapes
            return torch.export.export(module, args, kwargs, dynamic_shapes=sizes), names
    except Error:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"torch.export cannot trace {type(module).__name__} with these inputs and shapes: "
            f"{cause_of(error)}\nA module that does not trace whole still runs under "
            'torch.compile(module, backend="firesteel")'
        ) from error


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if example is None:
        raise OptionError(
            "a PyTorch module needs `example_inputs`: a tensor, a tuple of arguments, or a dict "
            "of keyword arguments"
        )
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, list | tuple) else (example,), {}


def _positional_names(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = f"{type(module).__name__}.forward({', '.join(signature.parameters)})"
        raise InputError(f"`example_inputs` do not fit {takes}: {error}") from None
    names = []
    for name, value in bound.arguments.items():
        is_rest = signature.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{n}" for n in range(len(value))] if is_rest else [name]
    return names


def _resized(example: Any, name: str, shape: Any) -> tuple[Any, list[int]]:
    """An example that has this shape, and the axes that are free. Only its sizes are read."""
    if isinstance(shape, str) or not isinstance(shape, Sequence | np.ndarray):
        raise OptionError(f"the shape of {name!r} must be a sequence of sizes, not {shape!r}")
    if len(shape) != example.ndim:
        raise ShapeError(
            f"`shapes` gives {name!r} rank {len(shape)}, but its example has rank {example.ndim}"
        )
    sizes, free = list(example.shape), []
    for axis, size in enumerate(shape):
        if isinstance(size, Integral) and int(size) >= 0:
            sizes[axis] = int(size)
        elif size is not None:
            # The exporter takes a size of 0 or 1 for a constant.
            sizes[axis] = max(sizes[axis], 2)
            if isinstance(size, Range):
                sizes[axis] = min(max(sizes[axis], size.low), size.high)
            if not isinstance(size, Range) or size.high > max(size.low, 1):
                free.append(axis)
    return example.new_empty(sizes), free


@contextmanager
def _for_inference(module: Any) -> Iterator[None]:
    """Trace in evaluation mode, and leave the module as it was."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
