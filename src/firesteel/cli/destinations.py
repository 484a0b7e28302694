"""Checks of a file that a command will write, made before the work that fills it."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from firesteel.errors import FileError


def file_path(text: str) -> Path:
    """`Path` alone would make the folder "out/" the file "out"."""
    if str(text).endswith("/"):
        raise FileError(f"cannot write {text!r}: it is a folder. Give the name of a file")
    return Path(text)


def check_destination(path: Path, sources: Iterable[Path] = ()) -> None:
    """Raise unless `path` can be written, and is none of the files that the command reads."""
    refusal = f"cannot write {str(path)!r}"
    try:
        if path.is_dir():
            raise FileError(f"{refusal}: it is a folder. Give the name of a file")
        if path.exists():
            for source in sources:
                if source.exists() and path.samefile(source):
                    raise FileError(f"{refusal}: this command reads it. Choose another name")
            if not os.access(path, os.W_OK):
                raise FileError(f"{refusal}: it is read-only")
        if path.is_file() or not path.exists():
            tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise FileError(f"{refusal}: {error.strerror}") from error
