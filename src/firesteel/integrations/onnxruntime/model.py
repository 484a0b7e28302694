"""An ONNX model and its engines, by way of the cache. Only a miss imports ONNX or the compiler."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llvmlite

import firesteel as fs
from firesteel import release
from firesteel.format import container, processor
from firesteel.format.container import Image
from firesteel.importers import external_data
from firesteel.integrations.onnxruntime.cache import Cache, Chunks
from firesteel.integrations.onnxruntime.signature import Signature


class Model:
    def __init__(self, source: str | os.PathLike[str] | bytes) -> None:
        self._source = source if isinstance(source, bytes) else Path(source).absolute()
        self._what = "the model" if isinstance(source, bytes) else repr(os.fspath(source))
        self._cache, self._digest = Cache(), self._own_digest()
        self.signature = self._cache.fetch(
            _key(self._digest) + ".json",
            lambda path: Signature.from_json(json.loads(path.read_bytes())),
            self._declared,
        )
        self._weights = self._weight_digests()

    def image(self, device: fs.Device, options: Mapping[str, Any]) -> Image:
        """The engine for a device and for these keywords of `build`."""

        def build() -> tuple[Image, Chunks]:
            image = fs.build(self._source, target=target, **options).image
            if (self._own_digest(), self._weight_digests()) != (self._digest, self._weights):
                raise self._changed()
            return image, image.chunks()

        # With this device bound, the target "cuda" is this GPU.
        target, gpu = ("host", "") if device.kind == "cpu" else ("cuda", device.description)
        key = _key(self._digest, self._weights, processor.identity(), gpu, options)
        with device:
            return self._cache.fetch(f"{key}.engine", container.read, build)

    def _declared(self) -> tuple[Signature, Chunks]:
        from firesteel.integrations.onnxruntime import declarations

        data = self._source if isinstance(self._source, bytes) else self._source.read_bytes()
        if hashlib.sha256(data).hexdigest() != self._digest:
            raise self._changed()
        signature = declarations.signature(data, self._what)
        return signature, [json.dumps(dataclasses.asdict(signature)).encode()]

    def _changed(self) -> fs.FileError:
        return fs.FileError(f"{self._what} has changed since its session began. Make a new session")

    def _own_digest(self) -> str:
        if isinstance(self._source, bytes):
            return hashlib.sha256(self._source).hexdigest()
        if (digest := _file_digest(self._source)) is None:
            raise fs.FileError(
                f"cannot read {self._what}: it is missing, or is not a readable file"
            )
        return digest

    def _weight_digests(self) -> list[str | None]:
        """None is for a file that the importer will refuse, if the model does use it."""
        if isinstance(self._source, bytes):
            return [None for _ in self.signature.weight_files]
        paths = (external_data.find(self._source, name) for name in self.signature.weight_files)
        return [None if path is None else _file_digest(path) for path in paths]


def _file_digest(path: Path) -> str | None:
    """A hash that resists forgery, so that no model can be made to take another's place."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def _key(*parts: Any) -> str:
    facts = [release.source_hash(), llvmlite.__version__, *parts]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
