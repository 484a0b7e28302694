"""A folder of built engines: private to its user, bounded, and shared safely between processes.

An entry is a file that appears whole or not at all, and is never written into. So readers take no
lock, and an entry can be evicted while an engine has it mapped.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from firesteel.errors import EngineFileError, FileError, OptionError
from firesteel.format import container

_T = TypeVar("_T")
Chunks = Iterable[bytes | memoryview]
_DEFAULT_MIB = 10 << 10
# An entry, or the draft of one that a killed process has left. Nothing else is ours to remove.
_OURS = re.compile(r"[0-9a-f]{64}\.\w+|\.[0-9a-f.]+\.part")


class Cache:
    """If it cannot be used, it warns and every entry is a miss."""

    def __init__(self) -> None:
        size = os.environ.get("FIRESTEEL_CACHE_MIB") or str(_DEFAULT_MIB)
        if not re.fullmatch("[0-9]{1,12}", size):
            raise OptionError(f"FIRESTEEL_CACHE_MIB must be a whole number, not {size!r}")
        self.limit = int(size) << 20
        self.folder = _private_folder() if self.limit else None

    def fetch(
        self,
        name: str,
        read: Callable[[Path], _T],
        make: Callable[[], tuple[_T, Chunks | None]],
    ) -> _T:
        """An entry, read or else made. `make` also gives its file, or None if it is not to be kept.

        Of the processes that miss one entry at once, one makes it and the others wait for that.
        """
        if self.folder is None:
            return make()[0]
        path = self.folder / name
        if (found := _found(path, read)) is not None:
            return found
        # Entries share a few locks, since removing a lock file could give it two holders.
        with _locked(self.folder / f"{name[:2]}.lock"):
            if (found := _found(path, read)) is not None:
                return found
            made, chunks = make()
            if chunks is not None:
                self._store(path, list(chunks))
            return made

    def _store(self, path: Path, chunks: list[bytes | memoryview]) -> None:
        if (size := sum(map(len, chunks))) > self.limit:
            _warn(f"an engine of {size >> 20} MiB is more than FIRESTEEL_CACHE_MIB allows")
            return
        try:
            # Writers take turns, or each would count on the same free space.
            with _locked(path.with_name("space.lock")):
                _trim(path.parent, self.limit - size)
                with container.replacing(path) as file:
                    file.writelines(chunks)
        except (OSError, FileError) as error:
            _warn(str(error))


def _private_folder() -> Path | None:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "firesteel")
    try:
        folder = Path(os.environ.get("FIRESTEEL_CACHE") or base, "engines").expanduser().absolute()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        # An engine is a program, so whoever can write here can run code in this process.
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            _warn(f"another user can write to {str(folder)!r}. Remove it, or set FIRESTEEL_CACHE")
            return None
        if status.st_mode & 0o077:
            folder.chmod(0o700)
    except (OSError, RuntimeError) as error:  # The second is for a user with no home.
        _warn(f"{error}. Set FIRESTEEL_CACHE to a folder that you can write to")
        return None
    return folder


def _warn(reason: str) -> None:
    warnings.warn(
        f"Firesteel cannot cache this build, so it will be repeated: {reason}", stacklevel=2
    )


def _found(path: Path, read: Callable[[Path], _T]) -> _T | None:
    try:
        found = read(path)
    except (OSError, FileError, EngineFileError, ValueError, TypeError, KeyError):
        return None  # It is missing or damaged, and a new one will take its place.
    with contextlib.suppress(OSError):  # A cache may be baked into a read-only image.
        os.utime(path)
    return found


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The kernel frees the lock of a process that dies."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # With no lock, work may be repeated but is never wrong.
            file = stack.enter_context(path.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may have it open.
        yield


def _trim(folder: Path, room: int) -> None:
    """Keep the most recently used entries that fit."""
    entries = []
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
