"""The memory that parts of engine files live in. A process holds equal parts once."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import weakref
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from firesteel.errors import OutOfMemoryError

ALIGNMENT = 64
# A smaller part would free too few whole pages to be worth the comparison.
_LEAST_SHARED = 64 << 10
_MADV_POPULATE_READ = 22


class _MappedFile(mmap.mmap):
    """Memory that changes if someone writes into its file."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def offsets(sizes: Sequence[int], start: int = 0) -> list[int]:
    """Where each of some aligned parts starts, and then where the last one's padding ends."""
    return list(itertools.accumulate((round_up(n, ALIGNMENT) for n in sizes), initial=start))


def blank(sizes: Sequence[int]) -> list[np.ndarray]:
    """Aligned, zeroed bytes of each size, which go back to the system when the last is dropped."""
    *starts, end = offsets(sizes)
    try:
        pages = mmap.mmap(-1, max(end, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"could not get {end} bytes of memory") from error
    with contextlib.suppress(OSError):  # Kernels without huge pages refuse the advice.
        pages.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(pages, np.uint8)
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=True)]


def copies(parts: Sequence[bytes | np.ndarray]) -> list[np.ndarray]:
    """The bytes of each, in row-major order."""
    arrays = list(map(as_array, parts))
    places = blank([array.nbytes for array in arrays])
    for place, array in zip(places, arrays, strict=True):
        fill(place, array)
    return places


def as_array(part: bytes | np.ndarray) -> np.ndarray:
    return np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part


def fill(place: np.ndarray, array: np.ndarray) -> None:
    place.view(array.dtype).reshape(array.shape)[...] = array


def mapped(file: IO[bytes]) -> np.ndarray:
    return np.frombuffer(_MappedFile(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)


def bring_in(part: np.ndarray) -> None:
    """Map all of a part's pages at once, which is quicker than a fault for every few."""
    _advise(part, _MADV_POPULATE_READ)


def leave_in_file(part: np.ndarray) -> None:
    """Give back a part's pages, if a file can supply them again."""
    if isinstance(_pages(part), _MappedFile):
        _advise(part, mmap.MADV_DONTNEED)


def _advise(part: np.ndarray, advice: int) -> None:
    """For the pages that lie wholly within a part."""
    if len(part) < _LEAST_SHARED:
        return
    pages = _pages(part)
    first = part.ctypes.data - np.frombuffer(pages, np.uint8).ctypes.data
    start = round_up(first, mmap.PAGESIZE)
    with contextlib.suppress(OSError):  # The pages may be locked, or the advice unknown.
        pages.madvise(advice, start, (first + len(part) - start) // mmap.PAGESIZE * mmap.PAGESIZE)


_parts: weakref.WeakValueDictionary[tuple[str, bool], np.ndarray] = weakref.WeakValueDictionary()


def share(part: np.ndarray, digest: str) -> np.ndarray:
    """An equal part that the process already holds, in which case this one's pages are given back.

    The part must come from this module, and have no other user. One in private memory is never
    swapped for one in a file.
    """
    if len(part) < _LEAST_SHARED:
        return part
    is_mapped = isinstance(_pages(part), _MappedFile)
    known = _parts.get((digest, False))
    if known is None and is_mapped:
        known = _parts.get((digest, True))
        known = known if known is not None and _is_intact(known, part) else None
    if known is None:
        _parts[digest, is_mapped] = part
        return part
    _advise(part, mmap.MADV_DONTNEED)
    return known


def _pages(part: np.ndarray) -> mmap.mmap:
    owner: Any = part
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner.obj


def _is_intact(known: np.ndarray, part: np.ndarray) -> bool:
    """Whether the file behind `known` still holds it. To read past a file's end is fatal."""
    pages, words = _pages(known), len(part) // 8 * 8
    return (
        pages.size() == len(pages)
        and np.array_equal(known[:words].view(np.int64), part[:words].view(np.int64))
        and np.array_equal(known[words:], part[words:])
    )
