"""Where a pipeline begins."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, TypeAlias

from firesteel.errors import FileError, OptionError
from firesteel.pipeline.decoding import PICTURE_ENDINGS
from firesteel.pipeline.flow import Flow
from firesteel.pipeline.stages import Item, Items, Stage
from firesteel.pipeline.videos import VIDEO_ENDINGS

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def items(values: Iterable[Any]) -> Flow:
    """Any values, named by their positions. The next is asked for only when there is room."""
    if not isinstance(values, Iterable):
        raise OptionError(f"a pipeline's source is an iterable, not {values!r}")

    def stream(_: object) -> Items:
        yield from (Item(str(n), value, str(n)) for n, value in enumerate(values))

    total = len(values) if isinstance(values, Sized) else None
    return Flow(Stage("items", (), (("source", object()),), stream=stream, total=total))


def files(paths: Paths, endings: Collection[str] = PICTURE_ENDINGS) -> Flow:
    """The path of each file given, and of those under each folder that have one of these endings
    in either case. A folder's are sorted, and hidden ones are left out."""
    wanted = tuple(x.lower() for x in ([endings] if isinstance(endings, str) else endings))
    found: list[Item] = []
    if isinstance(paths, str | os.PathLike):
        if not Path(paths).exists():
            raise FileError(f"there is no file or folder {os.fspath(paths)!r}")
        found += _listed([Path(paths)], wanted)
        if not found:
            raise FileError(f"{os.fspath(paths)!r} has no file that ends in {', '.join(wanted)}")
    else:
        found += _listed(list(map(Path, paths)), wanted)

    def stream(_: object) -> Items:
        yield from found

    known: dict[str, Any] = {"total": len(found), "paths": [x.value for x in found]}
    return Flow(Stage("files", (), (("source", object()),), stream=stream, **known))


def video(paths: Paths, **settings: Any) -> Flow:
    """The frames of one video file, or of several in turn, with the keywords of `Flow.frames`."""
    return files(paths, VIDEO_ENDINGS).frames(**settings)


def _listed(paths: list[Path], endings: tuple[str, ...]) -> Iterator[Item]:
    """Short names start below the deepest folder that holds them all, so no two are alike."""
    homes = [os.path.abspath(path if path.is_dir() else path.parent) for path in paths]  # noqa: PTH100
    root = os.path.commonpath(homes) if homes else ""
    for given in paths:
        for path in _under(given, endings) if given.is_dir() else [given]:
            yield Item(str(path), path, os.path.relpath(path, root))


def _under(folder: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise FileError(f"cannot list {error.filename!r}: {error.strerror}") from error

    for home, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        shown = (name for name in sorted(names) if name[0] != ".")
        yield from (Path(home, name) for name in shown if name.lower().endswith(endings))
