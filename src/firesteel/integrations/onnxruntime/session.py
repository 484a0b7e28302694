"""`InferenceSession`."""

from __future__ import annotations

import concurrent.futures
import copy
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

import firesteel as fs
from firesteel.integrations.onnxruntime.model import Model
from firesteel.integrations.onnxruntime.options import (
    CPU,
    CUDA,
    Providers,
    RunOptions,
    SessionOptions,
    choose_providers,
)
from firesteel.integrations.onnxruntime.signature import ModelMetadata, NodeArg, Signature
from firesteel.integrations.onnxruntime.values import IOBinding, OrtValue, unwrapped
from firesteel.runtime import buffer

Feed: TypeAlias = Mapping[str, Any]
Names: TypeAlias = Sequence[str] | None


@dataclass(frozen=True)
class _Variant:
    """How a feed goes beyond what the model declares. ONNX Runtime allows each of these, and each
    takes an engine of its own."""

    ranks: tuple[tuple[str, int], ...] = ()  # Of the inputs that declare none.
    overrides: tuple[str, ...] = ()  # The weights that are fed.
    unties_sizes: bool = False  # Sizes differ that have one name.


class InferenceSession:
    """ONNX Runtime's session. It compiles an ONNX model, and keeps the engine in a cache on disk.

    It also takes an engine, for a model that needs other options of `build` or `load`.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | fs.Engine,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,  # Such as `disabled_optimizers`, which name parts of ONNX Runtime.
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes | fs.Engine):
            kind = type(path_or_bytes).__name__
            raise fs.OptionError(f"a session takes a path, bytes or an engine, not {kind}")
        self._options = _adopted(sess_options or SessionOptions())
        if self._options.optimized_model_filepath:
            message = "optimized_model_filepath is not written: the engine is cached instead"
            warnings.warn(message, stacklevel=2)
        if isinstance(path_or_bytes, fs.Engine):
            self._model: Model | fs.Engine = path_or_bytes
            self._signature = Signature.of(path_or_bytes)
        else:
            self._model = Model(path_or_bytes)
            self._signature = self._model.signature
        sizes: Mapping[Any, int] = self._options.free_sizes
        self._inputs = [
            replace(x, shape=[sizes.get(size, size) for size in x.shape])
            for x in self._signature.inputs
        ]
        self._optional = {x.name: None for x in self._inputs if x.type.startswith("optional")}
        self._output_names = [x.name for x in self._signature.outputs]
        self._building = threading.Lock()
        self.set_providers(providers, provider_options)
        self._profiler = fs.Profiler().__enter__() if self._options.enable_profiling else None

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._providers, self._device = choose_providers(providers, provider_options)
        self._engines: dict[_Variant, fs.Engine] = {}
        if isinstance(self._model, fs.Engine):
            is_gpu = self._model.device.kind == "cuda"
            self._providers = {name: {} for name in ([CUDA, CPU] if is_gpu else [CPU])}
        self._usual = None if self._signature.rankless else self._engine(_Variant())

    def run(
        self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None
    ) -> list[Any]:
        return self._picked(self._run(input_feed, None, run_options), output_names)

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback` gets the outputs, `user_data`, and the text of an error or else ""."""

        def finish(run: concurrent.futures.Future[dict[str, Any]]) -> None:
            try:
                outputs, message = self._picked(_result(run), output_names), ""
            except fs.Error as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        engine, feed = self._prepared(input_feed)
        _submitted(engine, feed, None, run_options).add_done_callback(finish)

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Feed,
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: unwrapped(value) for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        out = {name: tensor for name, tensor in iobinding.outputs.items() if tensor is not None}
        results, names = self._run(iobinding.inputs, out, run_options), list(iobinding.outputs)
        iobinding.results = dict(zip(names, self._picked(results, names), strict=False))

    def _run(self, feed: Feed, out: Feed | None, options: RunOptions | None) -> dict[str, Any]:
        if self._usual and options is None and type(feed) is dict:
            # Looking at the feed first would double the cost of a small model's run.
            try:
                return self._usual.run(feed, out)
            except (fs.InputError, fs.ShapeError):
                pass  # It may hold OrtValues or need another engine. If not, it fails again below.
        engine, feed = self._prepared(feed)
        if options is None:
            return engine.run(feed, out)
        return _result(_submitted(engine, feed, out, options))

    def _picked(self, results: dict[str, Any], names: Names) -> list[Any]:
        try:
            return [results[name] for name in names or self._output_names]
        except KeyError as error:
            raise fs.InputError(f"there is no output {error}. They are: {list(results)}") from None

    def _prepared(self, given: Feed) -> tuple[fs.Engine, dict[str, Any]]:
        """The engine for a feed, and the feed as that takes it."""
        if not isinstance(given, Mapping):
            raise fs.InputError(f"the feed must map names to arrays, not be {type(given).__name__}")
        feed = self._optional | {name: unwrapped(value) for name, value in given.items()}
        overrides = tuple(x.name for x in self._signature.overridable if x.name in feed)
        names = [*(x.name for x in self._inputs), *overrides]
        if feed.keys() != set(names):
            raise fs.InputError(f"the feed has {list(feed)}, but the model takes {names}")
        shapes = {x.name: _shape(feed, x) for x in self._inputs if x.type.startswith("tensor")}
        sizes = {
            (size, actual)
            for x in self._inputs
            for size, actual in zip(x.shape, shapes.get(x.name, ()), strict=False)
            if isinstance(size, str) and size != "?"
        }
        ranks = tuple((name, len(shapes[name])) for name in self._signature.rankless)
        engine = self._engine(_Variant(ranks, overrides, len(dict(sizes)) < len(sizes)))
        return engine, {spec.name: feed[spec.name] for spec in engine.inputs}

    def _engine(self, variant: _Variant) -> fs.Engine:
        if isinstance(self._model, fs.Engine):
            return self._model
        if variant not in self._engines:
            with self._building:
                if variant not in self._engines:
                    image = self._model.image(self._device, self._build_options(variant))
                    threads = self._options.intra_op_num_threads
                    unplaced, cap = fs.Engine(image), threads if threads > 0 else None
                    self._engines[variant] = fs.load(unplaced, device=self._device, threads=cap)
        return self._engines[variant]

    def _build_options(self, variant: _Variant) -> dict[str, Any]:
        # To `read`, "?" is a size that has nothing to do with any other.
        shapes: dict[str, list[Any]] = {name: ["?"] * rank for name, rank in variant.ranks}
        for own, declared in zip(self._inputs, self._signature.inputs, strict=True):
            untied = ["?" if isinstance(size, str) else size for size in own.shape]
            shape = untied if variant.unties_sizes else own.shape
            if shape != declared.shape and own.type.startswith("tensor"):
                shapes[own.name] = shape
        inputs = list(variant.overrides) or None
        return {"precision": self._options.precision, "shapes": shapes, "inputs": inputs}

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        if self._usual is None:
            return list(self._signature.outputs)
        specs = {spec.name: spec for spec in self._usual.outputs}
        return [x.settled(specs[x.name]) for x in self._signature.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._signature.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._signature.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return dict(self._providers)

    def disable_fallback(self) -> None:
        """A run never moves to another provider."""

    def end_profiling(self) -> str:
        """Write the timeline and return its path, or "" if there is none."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return ""
        profiler.__exit__()
        path = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        profiler.save_timeline(path)
        return path


def _adopted(options: Any) -> SessionOptions:
    """A copy. Where only the session is swapped, the options are still ONNX Runtime's own."""
    if isinstance(options, SessionOptions):
        return copy.deepcopy(options)
    if not hasattr(options, "intra_op_num_threads"):
        raise fs.OptionError(f"sess_options must be SessionOptions, not {type(options).__name__}")
    names = (x.name for x in fields(SessionOptions) if hasattr(options, x.name))
    return SessionOptions(**{name: getattr(options, name) for name in names})


def _shape(feed: Feed, declared: NodeArg) -> tuple[int, ...]:
    return buffer.as_tensor(feed[declared.name], f"input {declared.name!r}").shape


def _submitted(
    engine: fs.Engine, feed: Feed, out: Feed | None, options: RunOptions | None
) -> fs.Future[dict[str, Any]]:
    if options is not None and options.terminate:
        raise fs.CancelledError("the run was terminated")
    run = engine.submit(feed, out)
    if isinstance(options, RunOptions):
        options.govern(run)
    return run


def _result(run: concurrent.futures.Future[dict[str, Any]]) -> dict[str, Any]:
    try:
        return run.result()
    except concurrent.futures.CancelledError:
        raise fs.CancelledError("the run was terminated") from None
