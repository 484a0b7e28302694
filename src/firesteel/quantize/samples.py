"""Sample inputs, from an iterable or from files, checked once and then read as often as needed."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from firesteel import errors, tensor_files
from firesteel.graph import Graph

_ENDINGS = (".npz", ".npy", ".pb")
Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class Host(Protocol):
    """What the compiler lends: it runs graphs on this machine, whatever the build's target."""

    def arrays(self, sample: Any) -> list[np.ndarray]:
        """The model's inputs, from anything that `Engine.run` takes."""

    def compile(self, graph: Graph) -> Run: ...

    def progress(self, stage: str, done: int, total: int) -> None: ...


class Samples:
    """They wait in a temporary file, so that a generator serves several passes and none of them
    holds more than one sample."""

    def __init__(self, data: Any, graph: Graph, host: Host) -> None:
        self.host, self.labels = host, list[str]()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._fill(data, [x.name for x in graph.inputs])
        except BaseException:
            self.file.close()
            raise

    def __enter__(self) -> Samples:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def _fill(self, data: Any, names: Sequence[str]) -> None:
        for label, sample in _labelled(data):
            self.host.progress("reading samples", 0, 1)
            with _blaming(label):
                arrays = self.host.arrays(sample)
                for name, x in zip(names, arrays, strict=True):
                    if "float" in x.dtype.name and not np.isfinite(x).all():
                        raise errors.DataError(f"input {name!r} holds NaN or infinity")
            try:
                pickle.dump(arrays, self.file)
            except OSError as error:
                message = f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}"
                raise errors.FileError(message) from error
            self.labels.append(label)
        if not self.labels:
            raise errors.InputError("the sample data is empty. A generator can be used only once")

    def results(self, run: Callable[[Sequence[np.ndarray]], Any], stage: str) -> Iterator[Any]:
        """What `run` gives for each sample in turn."""
        self.file.seek(0)
        for n, label in enumerate(self.labels):
            self.host.progress(stage, n, len(self.labels))
            with _blaming(label):
                result = run(pickle.load(self.file))
            yield result


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except errors.Error as error:
        raise type(error)(f"{label}: {error}") from error


def _labelled(data: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(data, str | os.PathLike):
        for path in _files(Path(data)):
            only = tensor_files.nameless(tensors := tensor_files.read(path))
            yield f"sample {str(path)!r}", tensors if only is None else only
    elif isinstance(data, Mapping):
        yield "the sample", data
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        yield from ((f"sample {n}", sample) for n, sample in enumerate(data))
    else:
        raise errors.OptionError(
            f"sample data is an iterable of inputs or a folder, not {type(data).__name__}"
        )


def _files(folder: Path) -> list[Path]:
    try:
        found = [folder] if folder.is_file() else sorted(folder.iterdir())
    except OSError as error:
        raise errors.FileError(f"cannot read {str(folder)!r}: {error.strerror}") from error
    files = [x for x in found if x.suffix.lower() in _ENDINGS and not x.name.startswith(".")]
    if not files:
        raise errors.InputError(
            f"{str(folder)!r} holds no .npz, .npy or .pb file. Save each sample, prepared as the "
            "model takes it, with `numpy.savez(path, **inputs)`"
        )
    return files
