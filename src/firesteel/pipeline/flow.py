"""The description of a pipeline. Each method gives a new flow, and nothing runs until it starts."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from firesteel.arguments import positive
from firesteel.errors import Error, FileError, InputError, OptionError
from firesteel.format.image_input import check_choice
from firesteel.pipeline import decoding, inference, resizing, stages, videos, writing
from firesteel.pipeline.pool import Pool
from firesteel.pipeline.report import Report
from firesteel.pipeline.running import Progress, Run
from firesteel.pipeline.stages import Item, Stage
from firesteel.runtime import Engine

MAX_WORKERS = 256
_QUEUE = 4
_Path = str | os.PathLike[str]


class Flow:
    """The items that leave a stage. Two stages that are added to one flow each get them all.

    With `errors="skip"` an item that a stage fails on is reported by name, and the rest go on.
    With `"raise"` the items before it come out, and then the error does.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def _then(self, name: str, level: Any = None, workers: int = 1, **work: Any) -> Flow:
        workers = positive("workers", workers, MAX_WORKERS)
        return Flow(Stage(name, (self.stage,), level or self.stage.level, workers=workers, **work))

    def _each(self, name: str, function: Callable[[Any], Any], **work: Any) -> Flow:
        return self._then(name, each=lambda item: item.holding(function(item.value)), **work)

    def _split(self, name: str, function: Callable[[Any], Iterable[Any]], **work: Any) -> Flow:
        level = (*self.stage.level, ("split", object()))
        return self._then(name, level, stream=partial(stages.parts_of, split=function), **work)

    def _outside(self, kind: str, rule: str) -> Any:
        if self.stage.level[-1][0] != kind:
            raise OptionError(f"{rule}, with any later batch or split closed")
        return self.stage.level[:-1]

    def _single(self, name: str) -> Flow:
        if self.stage.level[-1][0] == "batch":
            raise OptionError(f"`{name}` takes one item at a time. Put `unbatch` before it")
        return self

    def _output(self, path: _Path) -> Path:
        target, sources = Path(path), self.stage.source.paths
        if target.exists() and any(x.exists() and x.samefile(target) for x in sources):
            raise FileError(f"{str(target)!r} is a file that the pipeline reads. Write to another")
        return target

    def map(
        self,
        function: Callable[..., Any],
        *,
        workers: int = 1,
        name: str | None = None,
        named: bool = False,
        errors: str = "raise",
    ) -> Flow:
        """`function(value)`, or if `named`, `function(name, value)`."""

        def each(item: Item) -> Item:
            return item.holding(function(item.name, item.value) if named else function(item.value))

        title = name or _title(function, "map")
        return self._then(title, each=each, workers=workers, skips=_skips(errors, Exception))

    def filter(self, keeps: Callable[[Any], object], *, workers: int = 1) -> Flow:
        """Only the values for which `keeps` is true."""

        def each(item: Item) -> Item:
            return item if keeps(item.value) else item.dropped()

        return self._then(_title(keeps, "filter"), each=each, workers=workers)

    def split(self, parts: Callable[[Any], Iterable[Any]] = iter, *, errors: str = "raise") -> Flow:
        """An item for each of `parts(value)`, which may be none."""
        return self._split("split", parts, skips=_skips(errors, Exception))

    def gather(self) -> Flow:
        """Undo a `split`, `crop` or `frames`: one item again, with the list of its parts."""
        level = self._outside("split", "`gather` follows a `split`, `crop` or `frames`")
        return self._then("gather", level, stream=stages.wholes)

    def batch(self, size: int, timeout: float | None = 0.1) -> Flow:
        """Lists of `size` values. One has fewer at the end, or if its first has waited `timeout`
        seconds and the next stage has taken all the lists before it."""
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise OptionError(f"timeout is None or seconds from 0 up, not {timeout!r}")
        stream = partial(stages.batches, size=positive("size", size), timeout=timeout)
        return self._then("batch", (*self.stage.level, ("batch", object())), stream=stream)

    def unbatch(self) -> Flow:
        """Undo a `batch`: each item gets the value at its place in the list."""
        level = self._outside("batch", "`unbatch` follows a `batch`")
        return self._then("unbatch", level, stream=stages.members_of)

    def infer(
        self,
        engine: Engine,
        *,
        workers: int = 1,
        threads: int | None = None,
        independent: bool | None = None,
        name: str = "infer",
        errors: str = "raise",
    ) -> Flow:
        """What `engine.run(value)` gives. The values of a batch share a run, as in a `Batcher`.

        `threads` caps each run. By default the workers share out the engine's.
        """
        if not isinstance(engine, Engine):
            raise OptionError(f"`infer` takes an Engine, from fs.build or fs.load, not {engine!r}")
        share = max(engine.threads // positive("workers", workers, MAX_WORKERS), 1)
        run = inference.runner(engine, share if threads is None else threads)
        if self.stage.level[-1][0] == "batch":
            run = inference.batched(engine, run, independent)
        return self._each(name, run, workers=workers, skips=_skips(errors))

    def read(self, *, workers: int = 1, errors: str = "skip") -> Flow:
        """The bytes of each path's file, in a pooled array."""
        read = partial(decoding.read, pool=Pool())
        return self._single("read")._each("read", read, workers=workers, skips=_skips(errors))

    def decode(
        self,
        *,
        workers: int = 1,
        shrink_for: Any = None,
        max_pixels: int = decoding.MAX_PIXELS,
        background: Any = decoding.WHITE,
        errors: str = "skip",
    ) -> Flow:
        """An upright RGB `Picture` from each path, or from a file's bytes.

        `shrink_for`, an engine or an `ImageInput`, lets a JPEG come out at a half, a quarter or an
        eighth of its size where that is still enough. `background` shows where a picture is
        transparent, and with None its alpha is ignored.
        """
        decoder = decoding.Decoder(shrink_for, max_pixels, background)
        work = {"workers": workers, "skips": _skips(errors)}
        return self._single("decode")._each("decode", decoder, **work)

    def frames(
        self,
        *,
        threads: int | None = None,
        matrix: str | None = None,
        max_pixels: int = decoding.MAX_PIXELS,
        errors: str = "skip",
    ) -> Flow:
        """A `Picture` for each frame of each path's video. `matrix` overrides the file's."""
        decoding.library("av")
        check_choice("matrix", matrix or "bt601")
        threads = None if threads is None else positive("threads", threads, MAX_WORKERS)
        limit = positive("max_pixels", max_pixels)
        frames = partial(videos.frames, threads=threads, matrix=matrix, max_pixels=limit)
        return self._single("frames")._split("frames", frames, skips=_skips(errors))

    def crop(self, boxes: Any = None, *, errors: str = "raise") -> Flow:
        """An item for each region `(left, top, right, bottom)` of a picture, with no copy.

        `boxes` is a list, or a function of the picture. Without it, a value is a pair of the two.
        """

        def regions(value: Any) -> Iterator[Any]:
            if boxes is None and not (isinstance(value, tuple) and len(value) == 2):
                raise InputError("without `boxes`, `crop` takes pairs of a picture and its boxes")
            value, found = value if boxes is None else (value, boxes)
            return map(resizing.one_picture(value).crop, found(value) if callable(found) else found)

        return self._single("crop")._split("crop", regions, skips=_skips(errors))

    def resize(self, size: Any, *, workers: int = 1, **settings: Any) -> Flow:
        """A `Picture` of this height and width, with an `ImageInput`'s keywords for fitting."""
        resize = resizing.resizer(size, **settings)
        return self._single("resize")._each("resize", resize, workers=workers)

    def encode(self, quality: int = 90, *, workers: int = 1) -> Flow:
        """The bytes of a JPEG file, from a `Picture` or an RGB array."""
        encode = decoding.library("simplejpeg").encode_jpeg
        quality = positive("quality", quality, 100)

        def encoded(value: Any) -> bytes:
            return encode(resizing.dense_rgb(value), quality, colorsubsampling="420")

        return self._single("encode")._each("encode", encoded, workers=workers)

    def write(self, folder: _Path, ending: str = ".jpg", *, workers: int = 1) -> Flow:
        """Put bytes or text in a file under the item's own name, and give its path."""
        each = partial(writing.write_file, folder=Path(folder), ending=ending)
        return self._single("write")._then("write", each=each, workers=workers)

    def write_lines(self, path: _Path) -> Flow:
        """Write a line of JSON with each item's name and value, and pass the item on."""
        return self._then("write lines", stream=partial(writing.lines, path=self._output(path)))

    def write_video(self, path: _Path, rate: float | Fraction, codec: str | None = None) -> Flow:
        """Write pictures as a video of `rate` frames a second, and pass them on."""
        decoding.library("av")
        if not (isinstance(rate, Real) and 0.001 <= rate < math.inf):
            raise OptionError(f"rate is the frames in a second, not {rate!r}")
        exact = Fraction(float(rate)).limit_denominator(1001)
        stream = partial(videos.written, path=self._output(path), rate=exact, codec=codec)
        return self._single("write_video")._then("write video", stream=stream)

    def start(self, *, queue: int = _QUEUE, progress: Progress | bool = False) -> Run:
        """Start every stage. `queue` is how many items may wait after each. With `progress` a
        terminal shows a bar, or a function hears the count and the total."""
        return Run([self.stage], queue, progress)

    def __iter__(self) -> Run:
        return self.start()

    def run(self, **settings: Any) -> Report:
        """Run to the end for what the stages do, with the keywords of `start`."""
        return run(self, **settings)


def join(*flows: Flow) -> Flow:
    """For each item, a tuple of what these branches made of it. If one drops it, so do all."""
    if len(flows) < 2 or len({stage.level for stage in _stages(flows)}) > 1:
        raise OptionError(
            "`join` takes two or more branches of one flow. A branch that batches must `unbatch` "
            "before it, and one that splits or crops must `gather`"
        )
    return Flow(Stage("join", _stages(flows), flows[0].stage.level, each=lambda item: item))


def run(*flows: Flow, queue: int = _QUEUE, progress: Progress | bool = False) -> Report:
    """Run one or more flows to their ends. The stages that they share run once."""
    with Run(_stages(flows), queue, progress) as running:
        for _ in running:
            pass
    return running.report()


def _stages(flows: Iterable[Flow]) -> tuple[Stage, ...]:
    if others := [x for x in flows if not isinstance(x, Flow)]:
        raise OptionError(f"expected flows, each as an argument of its own, not {others[0]!r}")
    return tuple(flow.stage for flow in flows)


def _skips(errors: str, kind: type[Exception] = Error) -> tuple[type[Exception], ...]:
    if errors not in ("skip", "raise"):
        raise OptionError(f'errors is "skip" or "raise", not {errors!r}')
    return (kind,) if errors == "skip" else ()


def _title(function: Any, default: str) -> str:
    if not callable(function):
        raise OptionError(f"`{default}` takes a function, not {function!r}")
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else default
