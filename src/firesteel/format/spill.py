"""Large arrays of a build, in temporary files that are mapped.

Transformed weights can be many times the size of their model. In a file they take no memory that
the system cannot have back at once. The files have no names, and end with their last array.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass

import numpy as np

from firesteel.format import memory

MOST_IN_MEMORY = 128 << 20
"""Of computed constants, a process holds this many bytes in memory, and the rest in files."""
LEAST_BYTES = 256 << 10
"""A smaller array always stays in memory."""
# A mapping holds a file descriptor, so arrays share files. What is not written takes no disk.
_FILE_BYTES = 256 << 20


@dataclass
class _Room:
    """The rest of the newest file. Only the process that made it may write there."""

    descriptor: int
    pages: weakref.ref[np.ndarray]
    process: int
    used: int = 0


_lock = threading.Lock()
_rooms: list[_Room] = []
_files: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_held: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def kept(array: np.ndarray) -> np.ndarray:
    """A newly computed array, or its copy in a file if memory already holds enough of those."""
    if array.nbytes < LEAST_BYTES or array.dtype.hasobject:
        return array
    with _lock:
        fits = array.nbytes + sum(x.nbytes for x in _held.values()) <= MOST_IN_MEMORY
        if fits:
            owner = _owner(array)
            _held[id(owner)] = owner
    if not fits:
        return in_file(array).view(array.dtype).reshape(array.shape)
    release(after=array)
    return array


def _owner(array: np.ndarray) -> np.ndarray:
    """The array that lives for as long as any view of this one does."""
    base = array
    while getattr(base, "base", None) is not None:
        base = base.base  # type: ignore[assignment]
        array = base if isinstance(base, np.ndarray) else array
    return array


def in_file(array: np.ndarray) -> np.ndarray:
    """The bytes of an array in row-major order. They stay in memory if no file has room."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    try:
        pages, descriptor, start = _reserve(len(data))
        written = 0
        while written < len(data):  # A write through the mapping would crash on a full disk.
            written += os.pwrite(descriptor, data[written:].data, start + written)
    except OSError:
        return memory.copies([data])[0]
    release(after=data)
    return pages[start : start + len(data)]


def _reserve(size: int) -> tuple[np.ndarray, int, int]:
    with _lock:
        room = _rooms[0] if _rooms and _rooms[0].process == os.getpid() else None
        pages = room.pages() if room else None
        if room is None or pages is None or room.used + size > len(pages):
            with tempfile.TemporaryFile(prefix="firesteel-") as file:
                file.truncate(max(size, _FILE_BYTES))
                pages = memory.mapped(file)
                room = _Room(os.dup(file.fileno()), weakref.ref(pages), os.getpid())
            weakref.finalize(pages, os.close, room.descriptor)
            _rooms[:], _files[id(pages)] = [room], pages
        start = room.used
        room.used += memory.round_up(size, mmap.PAGESIZE)
        return pages, room.descriptor, start


def release(after: np.ndarray) -> None:
    """Give back the pages that reading has brought in, if the array just handled was large."""
    if after.nbytes < LEAST_BYTES:
        return
    with _lock:
        files = list(_files.values())
    for pages in files:
        memory.leave_in_file(pages)
