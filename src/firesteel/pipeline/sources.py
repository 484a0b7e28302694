"""Where a pipeline begins."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, TypeAlias

from firesteel.arguments import of_type
from firesteel.errors import FileError, OptionError
from firesteel.format.pictures import PICTURE_ENDINGS
from firesteel.pipeline.flow import Flow
from firesteel.pipeline.stages import Item, Items, Stage
from firesteel.pipeline.videos import VIDEO_ENDINGS

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def items(values: Iterable[Any]) -> Flow:
    """Any values, named by their positions. The next is asked for only when there is room."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise OptionError(f"`items` takes an iterable, not {values!r}. For a path, use `files`")

    def stream(_: object) -> Items:
        yield from (Item(str(n), value, str(n)) for n, value in enumerate(values))

    return _source("items", stream, total=len(values) if isinstance(values, Sized) else None)


def files(paths: Paths, endings: Collection[str] = PICTURE_ENDINGS) -> Flow:
    """The path of each file given, and of those under each folder that have one of these endings
    in either case. A folder's are sorted, and hidden ones are left out."""
    listed = [endings] if isinstance(endings, str) or not isinstance(endings, Iterable) else endings
    wanted = tuple(of_type("an ending", x, str, "text, such as '.jpg'").lower() for x in listed)
    is_one = isinstance(paths, str) or not isinstance(paths, Iterable)
    given = list(map(_path, [paths] if is_one else paths))  # type: ignore[arg-type]
    if is_one and not given[0].exists():
        raise FileError(f"there is no file or folder {str(given[0])!r}")
    found = list(_listed(given, wanted))
    if is_one and not found:
        raise FileError(f"{str(given[0])!r} has no file that ends in {', '.join(wanted)}")

    def stream(_: object) -> Items:
        yield from found

    return _source("files", stream, total=len(found), paths=[x.value for x in found])


def video(paths: Paths, **settings: Any) -> Flow:
    """The frames of one video file, or of several in turn, with the keywords of `Flow.frames`."""
    return files(paths, VIDEO_ENDINGS).frames(**settings)


def _source(name: str, stream: Callable[[object], Items], **known: Any) -> Flow:
    return Flow(Stage(name, (), (("source", object()),), stream=stream, **known))


def _path(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"expected a path or a list of paths, not {given!r:.80}")
    return Path(given)


def _listed(paths: list[Path], endings: tuple[str, ...]) -> Iterator[Item]:
    """Short names start below the deepest folder that holds them all, so no two are alike."""
    homes = [os.path.abspath(path if path.is_dir() else path.parent) for path in paths]  # noqa: PTH100
    root = os.path.commonpath(homes) if homes else ""
    for given in paths:
        for path in _under(given, endings) if given.is_dir() else [given]:
            yield Item(str(path), path, os.path.relpath(path, root))


def _under(folder: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    """Links are followed, as data sets are often made of them, but to each folder only once."""

    def refuse(error: OSError) -> None:
        raise FileError(f"cannot list {error.filename!r}: {error.strerror}") from error

    root = folder.resolve()
    linked = {root}

    def is_new(path: Path) -> bool:
        if not path.is_symlink():
            return path.resolve() not in linked
        target = path.resolve()
        if root.is_relative_to(target) or not linked.isdisjoint([target, *target.parents]):
            return False
        linked.add(target)
        return True

    for home, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [x for x in sorted(folders) if x[0] != "." and is_new(Path(home, x))]
        shown = (name for name in sorted(names) if name[0] != ".")
        yield from (Path(home, name) for name in shown if name.lower().endswith(endings))
