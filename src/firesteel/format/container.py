"""The engine file: a header, a JSON index, and sections that are used where they lie.

    magic (8 bytes) | checksum of the rest, up to the first section (8) | version (8)
    | bytes up to the first section (8) | JSON, padded with spaces | sections

Integers are little-endian, and checksums are XXH3-64. The JSON holds the manifest and each
section's offset, length, checksum and parts. A section is padded to a page and a part to a cache
line, and every byte of the file is under the magic or a checksum.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import mmap
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from firesteel.errors import EngineFileError, FileError, OutOfMemoryError
from firesteel.format import manifest as manifests
from firesteel.format.manifest import Manifest

MAGIC = b"\x89FSTEEL\n"
VERSION = 1
_HEADER = struct.Struct("<8sQQQ")
_CHECKED_FROM = 16
_PAGE, _LINE = 4096, 64

Part = bytes | np.ndarray


@dataclass(frozen=True)
class Image:
    """An engine file in memory, checked."""

    data: np.ndarray
    manifest: Manifest
    index: Mapping[str, Any]
    start: int

    def section(self, name: str) -> np.ndarray:
        entry = self.index[name]
        return self.data[self.start + entry["offset"] :][: entry["bytes"]]

    def parts(self, name: str) -> list[np.ndarray]:
        section = self.section(name)
        return [section[offset : offset + size] for offset, size in self.index[name]["parts"]]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _bytes(part: Part) -> int:
    return part.nbytes if isinstance(part, np.ndarray) else len(part)


def part_offsets(parts: Sequence[Part]) -> list[int]:
    """Where each part starts within its section, and then where the last one's padding ends."""
    return list(itertools.accumulate((_round_up(_bytes(part), _LINE) for part in parts), initial=0))


def _memory(size: int) -> np.ndarray:
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise OutOfMemoryError(f"could not get {size} bytes for the engine") from error
    return np.frombuffer(memory, np.uint8)[:size]


def assemble(manifest: Manifest, sections: Mapping[str, Sequence[Part]]) -> Image:
    """Lay out a new file in memory. Each array is copied once, straight to its place."""
    index: dict[str, Any] = {}
    end = 0
    for name, parts in sections.items():
        *offsets, size = part_offsets(parts)
        places = [[offset, _bytes(part)] for offset, part in zip(offsets, parts, strict=True)]
        index[name] = {
            "offset": end,
            "bytes": _round_up(size, _PAGE),
            "checksum": "0" * 16,
            "parts": places,
        }
        end += index[name]["bytes"]
    contents = {"manifest": manifests.to_json(manifest), "sections": index}
    start = _round_up(_HEADER.size + len(json.dumps(contents)), _PAGE)
    image = Image(_memory(start + end), manifest, index, start)
    for name, parts in sections.items():
        for place, part in zip(image.parts(name), parts, strict=True):
            array = part if isinstance(part, np.ndarray) else np.frombuffer(part, np.uint8)
            place.view(array.dtype).reshape(array.shape)[...] = array
        index[name]["checksum"] = xxhash.xxh3_64_hexdigest(image.section(name).data)
    text = json.dumps(contents).encode().ljust(start - _HEADER.size)
    image.data[:start] = np.frombuffer(_HEADER.pack(MAGIC, 0, VERSION, start) + text, np.uint8)
    checksum = xxhash.xxh3_64_intdigest(image.data[_CHECKED_FROM:start].data)
    _HEADER.pack_into(image.data.data, 0, MAGIC, checksum, VERSION, start)
    return image


def read(source: str | os.PathLike[str] | bytes) -> Image:
    """Map a file, or copy bytes, and check all of it."""
    if isinstance(source, bytes | bytearray | memoryview):
        data = _memory(len(source))
        data[:] = np.frombuffer(source, np.uint8)
        return _parse(data, "the data")
    name = repr(os.fspath(source))
    try:
        with Path(source).open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise _not_an_engine(name)
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            mapped = mmap.mmap(file.fileno(), 0, flags=flags, prot=mmap.PROT_READ)
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror}") from error
    return _parse(np.frombuffer(mapped, np.uint8), name)


def _not_an_engine(name: str) -> EngineFileError:
    return EngineFileError(f"{name} is not a Firesteel engine. Make one from a model with `build`")


def _parse(data: np.ndarray, name: str) -> Image:
    def damaged(how: str) -> EngineFileError:
        return EngineFileError(f"{name} is damaged: {how}. Copy it again, or rebuild it")

    if data[: len(MAGIC)].tobytes() != MAGIC:
        raise _not_an_engine(name)
    if len(data) < _HEADER.size:
        raise damaged("it is cut short")
    _, checksum, version, start = _HEADER.unpack_from(data.data)
    if xxhash.xxh3_64_intdigest(data[_CHECKED_FROM:start].data) != checksum:
        raise damaged("it is cut short" if start > len(data) else "its header fails its checksum")
    if version > VERSION:
        raise EngineFileError(
            f"{name} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade Firesteel, or rebuild the engine"
        )
    contents = json.loads(data[_HEADER.size : start].tobytes())
    image = Image(data, manifests.from_json(contents["manifest"]), contents["sections"], start)
    size = start + sum(entry["bytes"] for entry in image.index.values())
    if len(data) != size:
        raise damaged(f"it has {len(data)} bytes, and should have {size}")
    for section, entry in image.index.items():
        if xxhash.xxh3_64_hexdigest(image.section(section).data) != entry["checksum"]:
            raise damaged(f"its section {section!r} fails its checksum")
    return image


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file to write that takes the place of `path` only once it is whole and on disk."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}.part")
    try:
        if target.exists() and not target.is_file():  # A device or a pipe is not ours to replace.
            with target.open("wb") as file:
                yield file
            return
        try:
            with draft.open("xb") as file:
                if target.exists():
                    os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error
