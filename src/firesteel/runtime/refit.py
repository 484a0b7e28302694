"""New weights for a compiled engine. A recipe, which is itself an engine, packs them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from firesteel.errors import InputError, ModelError, OptionError, ShapeError, TargetError
from firesteel.format import container, memory
from firesteel.format.container import Image
from firesteel.format.manifest import Program, TensorSpec
from firesteel.runtime import buffer, inputs
from firesteel.runtime.device import Device
from firesteel.runtime.placement import Placement, choose

_NAMES_SHOWN = 5
_recipes: weakref.WeakKeyDictionary[Image, dict[str, Image | None]] = weakref.WeakKeyDictionary()


def recipe_of(image: Image, program: Program) -> Image | None:
    known = _recipes.setdefault(image, {})
    if program.target not in known:
        stored = image.sections.get(f"{program.target}/recipe")
        known[program.target] = container.read(stored[0]) if stored else None
    return known[program.target]


def _typed(part: np.ndarray, spec: TensorSpec) -> np.ndarray:
    return part.view(spec.dtype).reshape([int(size) for size in spec.shape])


def _is_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


def weights(image: Image) -> dict[str, np.ndarray]:
    """The model's own weights by name, read-only. There are none unless it is refittable."""
    found: dict[str, np.ndarray] = {}
    for program in image.manifest.programs:
        if recipe := recipe_of(image, program):
            parts = image.parts(f"{program.target}/originals")
            for spec, part in zip(recipe.manifest.inputs, parts, strict=True):
                array = _typed(part, spec)
                array.flags.writeable = False
                known = found.setdefault(spec.name, array)
                if known is not array and not _is_equal(known, array):
                    raise ModelError(
                        f"two different weights are named {spec.name!r}, so a refit could not "
                        "tell them apart. Rename one"
                    )
    return found


def refitted(image: Image, source: Any, device: Device, threads: int | None) -> Image:
    """A new image, less any program whose recipe this machine cannot run. The old is untouched."""
    recipes = {p.target: recipe_of(image, p) for p in image.manifest.programs}
    if not any(recipes.values()):
        raise OptionError("this engine is not refittable. Build it with refittable=True")
    current = weights(image)
    update = source if isinstance(source, Mapping) else _from_model(source, image, current)
    if unknown := [name for name in update if name not in current]:
        raise InputError(
            f"the engine has no weight named {', '.join(map(repr, unknown[:_NAMES_SHOWN]))}. "
            "`Engine.weights` lists them: scalars, indices and shapes are compiled in"
        )
    specs = {s.name: s for recipe in recipes.values() if recipe for s in recipe.manifest.inputs}
    for name, value in update.items():
        array = np.asarray(buffer.as_tensor(value, f"weight {name!r}"))
        if array.shape != specs[name].shape:
            has = f"weight {name!r} has shape {list(array.shape)}"
            raise ShapeError(f"{has}, but needs {list(specs[name].shape)}")
        current[name] = inputs.as_array(array, specs[name], "weight")
    # All are copied, so that memory never stays alive for the sake of a few older weights.
    originals = dict(zip(current, memory.copies(list(current.values())), strict=True))
    sections, programs = {}, []
    for program in image.manifest.programs:
        if (recipe := recipes[program.target]) is None:
            continue
        try:
            placed = Placement(recipe, *choose(recipe, device, False), threads, {})
        except TargetError:
            continue
        own = f"{program.target}/"
        sections.update({name: x for name, x in image.sections.items() if name.startswith(own)})
        sections[own + "originals"] = [originals[spec.name] for spec in placed.inputs]
        sections[own + "weights"] = _packed(placed, originals, list(image.parts(own + "weights")))
        programs.append(program)
    if not programs:
        raise TargetError("this machine cannot run the code that packs the engine's weights")
    return Image(dataclasses.replace(image.manifest, programs=tuple(programs)), sections)


def _packed(
    recipe: Placement, originals: Mapping[str, np.ndarray], parts: list[np.ndarray]
) -> list[np.ndarray]:
    """Each output of a recipe is named by the number of the part that it replaces."""
    numbers = [int(spec.name) for spec in recipe.outputs]
    out = {}
    fresh = memory.blank([len(parts[n]) for n in numbers])
    for n, spec, part in zip(numbers, recipe.outputs, fresh, strict=True):
        parts[n], out[spec.name] = part, _typed(part, spec)
    tensors = [_typed(originals[spec.name], spec) for spec in recipe.inputs]
    with recipe.context() as context:
        context.infer_shapes([x.shape for x in tensors])
        context.run(tensors, list(out.values()))
    return parts


def _from_model(model: Any, image: Image, current: Mapping[str, Any]) -> dict[str, np.ndarray]:
    from firesteel.importers.onnx.weights import split

    if not image.manifest.frozen:
        raise OptionError("this engine was not built from ONNX: refit it with a mapping")
    # A network that was read from any format has its ONNX form, unless it has been edited.
    found, frozen = split(getattr(model, "origin", None) or model, current)
    if frozen != image.manifest.frozen:
        raise ModelError(
            "the model differs from the engine's in more than its weights: in its nodes, or in a "
            "scalar, an index or a shape that is compiled in. Build a new engine"
        )
    return found
