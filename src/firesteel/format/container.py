"""The engine file: a header, a JSON index, and parts that are used where they lie.

docs/engine-format.md has the layout. Every byte is the magic, under a checksum, or a zero.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import operator
import os
import stat
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from firesteel import arguments
from firesteel.errors import EngineFileError, Error, FileError, OptionError
from firesteel.format import manifest as manifests
from firesteel.format import memory, spill
from firesteel.format.manifest import Manifest

MAGIC = b"\x89FSTEEL\n"
VERSION = 1
_HEADER = struct.Struct("<8sQQQ")
_CHECKED_FROM = 16
_PAGE = 4096

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray


@dataclass(frozen=True, eq=False)
class Image:
    """An engine file in memory, checked. Each section is a list of parts, which are bytes."""

    manifest: Manifest
    sections: Mapping[str, Sequence[np.ndarray]]

    def parts(self, name: str) -> Sequence[np.ndarray]:
        return self.sections[name]

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The file, piece by piece. Equal parts are stored once."""
        numbers: dict[str, int] = {}
        stored: list[np.ndarray] = []
        index: dict[str, list[int]] = {name: [] for name in self.sections}
        for name, parts in self.sections.items():
            for part in parts:
                index[name].append(numbers.setdefault(_digest(part), len(stored)))
                stored += [part][: len(numbers) - len(stored)]
                spill.release(after=part)
        table = [[len(part), digest] for part, digest in zip(stored, numbers, strict=True)]
        contents = {"manifest": manifests.to_json(self.manifest), "parts": table, "sections": index}
        text = json.dumps(contents, separators=(",", ":")).encode()
        start = memory.round_up(_HEADER.size + len(text), _PAGE)
        head = (_HEADER.pack(MAGIC, 0, VERSION, start) + text).ljust(start)
        checksum = xxhash.xxh3_64_intdigest(head[_CHECKED_FROM:])
        yield _HEADER.pack(MAGIC, checksum, VERSION, start) + head[_HEADER.size :]
        for part in stored:
            yield part.data
            spill.release(after=part)
            yield bytes(-len(part) % memory.ALIGNMENT)

    @property
    def nbytes(self) -> int:
        """The size of the file."""
        return sum(map(len, self.chunks()))

    @property
    def data(self) -> np.ndarray:
        """A copy of the whole file."""
        return np.frombuffer(b"".join(self.chunks()), np.uint8)


def _digest(part: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(part.data)


def assemble(
    manifest: Manifest,
    sections: Mapping[str, Sequence[bytes | np.ndarray]],
    most_in_memory: float = math.inf,
) -> Image:
    """A new image. Each array is copied once, straight to its place. An image of more bytes than
    `most_in_memory` keeps its large parts in temporary files."""
    arrays = [memory.as_array(part) for parts in sections.values() for part in parts]
    is_large = sum(array.nbytes for array in arrays) > most_in_memory
    spills = [is_large and array.nbytes >= spill.LEAST_BYTES for array in arrays]
    places = memory.blank([0 if out else x.nbytes for x, out in zip(arrays, spills, strict=True)])

    def placed(array: np.ndarray, place: np.ndarray, is_spilled: bool) -> np.ndarray:
        if is_spilled:
            return spill.in_file(array)
        memory.fill(place, array)
        spill.release(after=place)
        return memory.share(place, _digest(place))

    shared = map(placed, arrays, places, spills)
    taken = {name: list(itertools.islice(shared, len(parts))) for name, parts in sections.items()}
    return Image(manifest, taken)


def read(source: Source, *, copy: bool = False) -> Image:
    """Map a file or copy it, or copy bytes, and check all of it."""
    if isinstance(source, bytes | bytearray | memoryview | np.ndarray):
        dense = source if isinstance(source, bytes) else np.ascontiguousarray(source)
        return _parse(memory.copies([np.frombuffer(dense, np.uint8)])[0], "the data")
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"an engine comes from a path or bytes, not {type(source).__name__}")
    name = repr(os.fspath(source))
    try:
        with Path(source).open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise _not_an_engine(name)
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                (data,) = memory.copies([MAGIC + file.read()])
            elif copy:
                file.seek(0)
                (data,) = memory.blank([status.st_size])
                data = data[: file.readinto(data.data)]
            else:
                data = memory.mapped(file)
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    return _parse(data, name)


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
    try:
        contents: dict[str, Any] = json.loads(data[_HEADER.size : start].tobytes())
        manifest = manifests.from_json(contents["manifest"])
        table = [(operator.index(size), digest) for size, digest in contents["parts"]]
        numbers = range(len(table))
        sections = {key: [numbers[n] for n in x] for key, x in contents["sections"].items()}
        programs = manifest.programs
        spare = {sections[f"{x.target}/weights"][n] for x in programs for n in x.spare_weights}
    except (ValueError, TypeError, LookupError, AttributeError, Error) as error:
        raise damaged(f"its manifest cannot be read ({error!r})") from error
    edges = memory.offsets([size for size, _ in table], start)
    if len(data) != edges[-1]:
        raise damaged(f"it has {len(data)} bytes, and should have {edges[-1]}")
    parts: list[np.ndarray] = []
    for (size, digest), (first, end) in zip(table, itertools.pairwise(edges), strict=True):
        part = data[first : first + size]
        memory.bring_in(part)
        if _digest(part) != digest or data[first + size : end].tobytes().strip(b"\0"):
            raise damaged(f"the part at byte {first} fails its checksum")
        if len(parts) in spare:
            memory.leave_in_file(part)
        parts.append(memory.share(part, digest))
    return Image(manifest, {key: [parts[n] for n in x] for key, x in sections.items()})


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file to write that takes the place of `path` only once it is whole and on disk."""
    path = arguments.path("the file to write", path)
    try:
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as file:  # A device or a pipe is not ours to replace.
                yield file
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{target.name[:50]}.{os.urandom(6).hex()}.part")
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
