"""An engine: one compiled model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from firesteel.errors import InputError, OptionError, OutOfMemoryError, TargetError
from firesteel.format import abi, container, processor
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.manifest import Program, TensorSpec
from firesteel.runtime import cpu, native
from firesteel.runtime import inputs as conversions
from firesteel.runtime.context import Context


def load(source: str | os.PathLike[str] | bytes, *, threads: int | None = None) -> Engine:
    """Open an engine file, or its bytes. An engine is a program: load only those that you trust.

    `threads` caps how many threads one run uses. By default that is one for each usable core.
    """
    engine = Engine(container.read(source), threads)
    engine._idle.append(engine._new_context())
    return engine


class Engine:
    """A compiled model. Any number of threads may run it at once."""

    def __init__(self, image: Image, threads: int | None = None) -> None:
        if threads is not None and not (
            isinstance(threads, int) and 1 <= threads <= abi.MAX_THREADS
        ):
            raise OptionError(f"threads must be from 1 to {abi.MAX_THREADS}, not {threads!r}")
        self.image = image
        self.inputs: tuple[TensorSpec, ...] = image.manifest.inputs
        self.outputs: tuple[TensorSpec, ...] = image.manifest.outputs
        self.metadata: dict[str, str] = dict(image.manifest.metadata)
        self.threads = threads or cpu.usable_cores()
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]
        self._has_objects = any(spec.dtype.hasobject for spec in self.inputs + self.outputs)
        self._loaded: cpu.CpuProgram | None = None
        self._idle: list[Context] = []

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{s.name!r}: {s}" for s in side) for side in (self.inputs, self.outputs)
        )
        return f"<Engine ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.image.data.tobytes(), self.threads)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the engine file. Whatever happens, `path` holds the old file or the whole new one."""
        with container.replacing(path) as file:
            file.write(self.image.data.data)

    @property
    def program(self) -> Program:
        """The best of the file's programs that this machine can run."""
        faults = []
        for program in self.image.manifest.programs:
            missing = processor.lacks(program.processor.architecture, program.processor.features)
            if not missing:
                return program
            faults.append(f"{program.target}, and this CPU lacks {', '.join(missing)}")
        raise TargetError(f"the engine is built for {'; and for '.join(faults)}. Rebuild it here")

    def _new_context(self) -> Context:
        program = self.program
        self._loaded = self._loaded or cpu.CpuProgram(self.image, program, self.threads)
        return Context(self.image.manifest, program, self._loaded)

    def _take_context(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self._new_context()

    def run(self, inputs: Any, out: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        """The outputs by name, in the model's order.

        `inputs` is a mapping by name, a list or tuple by position, or the one input itself. Each
        may be an array, a list, or anything with DLPack. `out` gives arrays to write outputs into.
        """
        context = self._take_context()
        try:
            return self._run(context, inputs, out)
        finally:
            self._idle.append(context)

    def _run(
        self, context: Context, inputs: Any, out: Mapping[str, np.ndarray] | None
    ) -> dict[str, Any]:
        arrays = self._arrays(inputs)
        if self._has_objects or context.host.calls:
            context.host.objects.clear()
            arrays = [context.host.to_handles(x) if x.dtype.hasobject else x for x in arrays]
        shapes = context.infer_shapes([x.shape for x in arrays])
        try:
            results = [
                None if shape is None else np.empty(shape, dtype)
                for shape, dtype in zip(shapes, context.output_types)  # noqa: B905
            ]
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(
                f"could not get memory for outputs of shapes {shapes}"
            ) from error
        if out:
            self._write_in_place(out, arrays, results)
        context.run(arrays, results)
        outputs = dict(zip(self._output_names, results))  # noqa: B905
        if self._has_objects:
            outputs.update(
                {
                    s.name: _unboxed(context.host.from_handles(outputs[s.name]))
                    for s in self.outputs
                    if s.dtype.hasobject
                }
            )
        for name, array in out.items() if out else ():
            if outputs[name] is not array:
                _check_out(name, array, outputs[name])
                array[...], outputs[name] = outputs[name], array
        return outputs

    def _arrays(self, inputs: Any) -> list[np.ndarray]:
        if type(inputs) is dict and list(inputs) == self._input_names:
            arrays = list(inputs.values())
        else:
            arrays = conversions.in_order(inputs, self.inputs)
        for n, spec in enumerate(self.inputs):
            x = arrays[n]
            is_ready = type(x) is np.ndarray and x.dtype == spec.dtype and x.ndim == len(spec.shape)
            if not (is_ready and x.flags.c_contiguous) or self._has_objects:
                arrays[n] = conversions.as_array(x, spec)
        return arrays

    def _write_in_place(
        self, out: Mapping[str, np.ndarray], arrays: list[np.ndarray], results: list[Any]
    ) -> None:
        """Let kernels write straight into each of the caller's arrays, where that is safe."""
        for name, array in out.items():
            if name not in self._output_names:
                raise InputError(
                    f"there is no output {name!r}. The outputs are {self._output_names}"
                )
            n = self._output_names.index(name)
            if results[n] is not None and not self.outputs[n].dtype.hasobject:
                _check_out(name, array, results[n])
                others = [*arrays, *(other for key, other in out.items() if key != name)]
                if array.flags.c_contiguous and not any(
                    np.may_share_memory(array, x) for x in others
                ):
                    results[n] = array

    def workspace_size(self, shapes: Sequence[Sequence[int]]) -> int:
        """The bytes of working memory for inputs of these shapes, until data decides a size."""
        context = self._take_context()
        try:
            if [len(shape) for shape in shapes] != [len(spec.shape) for spec in self.inputs]:
                raise InputError(f"the shapes {list(shapes)} do not fit {self}")
            context.infer_shapes([tuple(shape) for shape in shapes])
            return context.state[Run.WORKSPACE_BYTES]
        finally:
            self._idle.append(context)

    def time_launches(self, inputs: Any, runs: int = 1) -> list[float]:
        """The mean seconds a run spends in each of `program.launches`."""
        context = self._take_context()
        times = np.zeros(len(context.program.launches) + 1, np.int64)
        context.state[Run.TIMES] = native.address_of(times)
        try:
            for _ in range(runs):
                self._run(context, inputs, None)
        finally:
            context.state[Run.TIMES] = 0
            self._idle.append(context)
        return (times[:-1] / (runs * 1e9)).tolist()


def _check_out(name: str, array: Any, result: np.ndarray) -> None:
    is_writable = isinstance(array, np.ndarray) and array.flags.writeable
    if not is_writable or (array.dtype, array.shape) != (result.dtype, result.shape):
        raise InputError(
            f"out[{name!r}] must be a writable {result.dtype.name} array of shape {list(result.shape)}"
        )


def _unboxed(array: np.ndarray) -> Any:
    """A sequence or an optional is itself, and strings stay an array."""
    return array if array.shape or isinstance(array[()], str) else array[()]


def _unpickle(data: bytes, threads: int) -> Engine:
    return Engine(container.read(data), threads)
