"""`--image`: an `ImageInput` as the command line spells it, and picture files as inputs."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import firesteel as fs
from firesteel.format.image_input import ImageInput
from firesteel.format.pictures import PICTURE_ENDINGS

_NUMERIC = ("size", "shorter", "fill", "scale", "mean", "std")
_KEYS = [field.name for field in dataclasses.fields(ImageInput)]


def image_inputs(texts: Sequence[str] | None) -> ImageInput | dict[str, ImageInput] | None:
    """What `build` takes as `images`."""
    found: dict[Any, ImageInput] = {}
    for text in texts or ():
        name, image = _image_input(text)
        if name in found or (name is None and len(texts or ()) > 1):
            raise fs.OptionError("with several --image, begin each with another input's name")
        found[name] = image
    return found.get(None, found) or None


def _image_input(text: str) -> tuple[str | None, ImageInput]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise fs.OptionError(f"cannot read --image {text!r}: {error}") from None
    name = words.pop(0) if words and "=" not in words[0] else None
    settings: dict[str, Any] = {}
    for word in words:
        key, is_pair, value = word.partition("=")
        if not is_pair or key not in _KEYS or key in settings:
            raise fs.OptionError(
                f"cannot read {word!r} in --image. It takes an input's name, and then KEY=VALUE "
                f"with spaces between, once each for any of: {', '.join(_KEYS)}"
            )
        settings[key] = _numbers(key, value) if key in _NUMERIC else value.lower()
    return name, ImageInput(**settings)


def _numbers(key: str, text: str) -> list[float]:
    try:
        parts = (x.partition("/") for x in text.split(","))
        return [float(top) / float(bottom if slash else 1) for top, slash, bottom in parts]
    except (ValueError, ArithmeticError):
        form = (
            "HEIGHT,WIDTH" if key == "size" else "numbers such as 0.5 or 1/255, with commas between"
        )
        raise fs.OptionError(f"{key} in --image takes {form}, not {text!r}") from None


def spelled(image: ImageInput) -> str:
    """The settings that are not the defaults."""
    plain, words = ImageInput(), []
    for key in _KEYS:
        if (value := getattr(image, key)) != getattr(plain, key):
            parts: Iterable[Any] = value if isinstance(value, tuple) else [value]
            words.append(f"{key}={','.join(x if isinstance(x, str) else f'{x:g}' for x in parts)}")
    return " ".join(words)


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_ENDINGS


def samples(folder: Path | None) -> Iterator[Any] | Path | None:
    """The pictures under a folder of samples, if it holds any. Otherwise, the folder itself."""
    if folder is None or not any(map(is_picture, folder.rglob("*"))):
        return folder
    return (item.value for item in fs.pipeline.files(folder).decode())
