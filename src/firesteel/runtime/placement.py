"""An image on its device: the path from a caller's tensors to one native call and back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from firesteel.errors import DeviceError, Error, InputError, OutOfMemoryError, TargetError
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.manifest import Program, TensorSpec
from firesteel.runtime import buffer, native, tracing
from firesteel.runtime import inputs as conversions
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.context import Context, Shapes
from firesteel.runtime.device import Device
from firesteel.runtime.host import Operators
from firesteel.runtime.streams import Future

Tensor = np.ndarray | Buffer
Span = tuple[int, int]  # A tensor's first address, and the one after its last.


def choose(image: Image, device: Device | None, insists: bool) -> tuple[Device, Program]:
    """The best of a file's programs that can run here: on the wanted kind of device, else on a
    GPU, and then the one that uses the most of the processor. Of equals, the first."""
    wanted = device.kind if device else None
    programs = sorted(
        image.manifest.programs,
        key=lambda p: (p.device != wanted, p.device == "cpu", -len(p.processor.features)),
    )
    faults, absent = [], []
    for program in programs:
        if device and insists and program.device != wanted:
            faults.append(f"{program.target}, which does not run on {device.name}")
            continue
        try:
            place = device if device and program.device == wanted else Device(program.device)
        except DeviceError as error:
            absent.append(error)
            faults.append(f"{program.target}, but {error}")
            continue
        if not (missing := place.lacks(program)):
            return place, program
        faults.append(f"{program.target}, but this machine lacks {', '.join(missing)}")
    if len(absent) == len(programs):
        raise absent[0]
    raise TargetError(f"the engine is built for {'; and for '.join(faults)}. Rebuild it here")


class Placement:
    """It never changes. A refit makes a new one, and runs in flight keep the old."""

    def __init__(
        self,
        image: Image,
        device: Device,
        program: Program,
        threads: int | None,
        operators: Operators,
    ) -> None:
        self.module, self.operators = device.link(image, program, threads), operators
        self.image, self.device = image, device
        self.inputs, self.outputs = image.manifest.inputs, image.manifest.outputs
        self.arguments = image.manifest.arguments
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]
        self._output_numbers = {name: n for n, name in enumerate(self._output_names)}
        self._has_objects = bool(program.host_calls) or any(
            spec.dtype.hasobject for spec in self.inputs + self.outputs
        )
        self._idle = [self.module.new_context(operators)]

    def _take_context(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self.module.new_context(self.operators)

    @contextmanager
    def context(self) -> Iterator[Context]:
        context = self._take_context()
        yield context
        self._idle.append(context)

    def run(
        self,
        inputs: Any,
        out: Mapping[str, Any] | None = None,
        workspace: Any = None,
        future: Future[Any] | None = None,
    ) -> dict[str, Any]:
        """Run now, on the calling thread. Cancelling `future` stops it."""
        tensors, context = self.tensors(inputs), self._take_context()
        is_sound = False  # After Ctrl-C, which can come at any point, its state is not trusted.
        try:
            if future is not None:
                future.watch(context.state)
            if self._has_objects or out is not None or workspace is not None or tracing.profiler:
                outputs = self.run_with_options(context, tensors, out, workspace)
            else:
                context.run(tensors, results := _blank_results(context, tensors))
                outputs = dict(zip(self._output_names, results))  # noqa: B905 (strict is slow)
            is_sound = True
        except Error:
            is_sound = True
            raise
        finally:
            if future is not None:
                future.watch(None)
            if is_sound:
                self._idle.append(context)
        return outputs

    def tensors(self, inputs: Any) -> list[Any]:
        """Each input, dense, of the right type and rank, and where the device can take it."""
        if type(inputs) is dict and list(inputs) == self._input_names:
            tensors = list(inputs.values())
        else:
            tensors = conversions.in_order(inputs, self.inputs)
        for n, spec in enumerate(self.inputs):
            x = tensors[n]
            is_ready = type(x) is np.ndarray and x.dtype == spec.dtype and x.ndim == len(spec.shape)
            if not (is_ready and x.flags.c_contiguous):
                tensors[n] = self._conformed(x, spec)
        return tensors

    def _conformed(self, value: Any, spec: TensorSpec) -> Tensor:
        if conversions.is_boxed(spec):
            return conversions.as_array(value, spec)
        tensor = buffer.as_tensor(value, f"input {spec.name!r}")
        is_in_place = isinstance(tensor, Buffer) and tensor.device == self.device
        if is_in_place and tensor.dtype == spec.dtype:
            conversions.check_rank(tensor.shape, spec)
            return tensor
        return conversions.as_array(tensor, spec)

    def run_with_options(
        self, context: Context, tensors: list[Any], out: Mapping[str, Any] | None, workspace: Any
    ) -> dict[str, Any]:
        host = context.host
        with ExitStack() as stack:
            if self._has_objects:
                stack.callback(host.objects.clear)
                tensors = [host.to_handles(x) if x.dtype.hasobject else x for x in tensors]
            destinations = self._destinations({} if out is None else out)
            context.infer_shapes([x.shape for x in tensors])
            taken = [*tensors, *destinations.values()]
            if workspace is not None:
                stack.callback(context.state.__setitem__, Run.WORKSPACE, 0)
                held = self._workspace(workspace, context.state[Run.WORKSPACE_BYTES], taken)
                context.state[Run.WORKSPACE] = native.address_of(held)
            direct = self._in_place(context, tensors, destinations)
            results = _blank_results(context, tensors, direct)
            if profiler := tracing.profiler:
                stack.enter_context(profiler.watching(context))
            context.run(tensors, results)
            for n, spec in enumerate(self.outputs if self._has_objects else ()):
                if spec.dtype.hasobject:
                    results[n] = _unboxed(host.from_handles(results[n]))
        copies = {n: x for n, x in destinations.items() if x is not results[n]}
        for n, destination in copies.items():
            self._check_fit(n, destination, results[n].shape)
        for n, destination in copies.items():
            buffer.assign(destination, results[n])
        return {**dict(zip(self._output_names, results, strict=True)), **(out or {})}

    def writes_in_place(self, context: Context, tensors: list[Any], out: Mapping[str, Any]) -> bool:
        """Whether no tensor of `out` would get a copy after the run."""
        destinations = self._destinations(out)
        context.infer_shapes([x.shape for x in tensors])
        direct = self._in_place(context, tensors, destinations)
        return len(direct) == len(destinations)

    def _destinations(self, out: Mapping[str, Any]) -> dict[int, Tensor]:
        if not isinstance(out, Mapping):
            raise InputError(f"`out` must map output names to arrays, not be {type(out).__name__}")
        found = {}
        for name, value in out.items():
            if (n := self._output_numbers.get(name)) is None:
                raise InputError(f"there is no output {name!r}. They are: {self._output_names}")
            if self._has_objects and conversions.is_boxed(self.outputs[n]):
                raise InputError(f"output {name!r} is an object, so `out` cannot hold it")
            is_ready = type(value) is np.ndarray and value.flags.writeable
            found[n] = value if is_ready else buffer.as_destination(value, f"out[{name!r}]")
        return found

    def _check_fit(self, n: int, destination: Tensor, shape: Sequence[int]) -> None:
        spec = self.outputs[n]
        if (destination.dtype, destination.shape) != (spec.dtype, shape):
            raise InputError(
                f"out[{spec.name!r}] is {destination.dtype.name}{list(destination.shape)}, "
                f"but must be {spec.dtype.name}{list(shape)}"
            )

    def _in_place(
        self, context: Context, tensors: Sequence[Tensor], destinations: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """The destinations that kernels can write directly. The others get a copy afterwards."""
        written, read = {n: _span(x) for n, x in destinations.items()}, dict(enumerate(tensors))
        for n, k in context.program.updates:
            if k in read and n in written:
                if read[k] is destinations[n] or _span(read[k]) == written[n]:
                    del read[k]  # The plan reads it only before it writes that output.
        shared = _shared([*map(_span, read.values()), *written.values()])
        direct = {}
        for n, tensor in destinations.items():
            if (shape := context.output_shapes[n]) is not None:
                self._check_fit(n, tensor, shape)
                if isinstance(tensor, Buffer):
                    is_plain = tensor.device == self.device
                else:
                    is_plain = tensor.flags.c_contiguous and not tensor.dtype.hasobject
                if is_plain and written[n] not in shared:
                    direct[n] = tensor
        return direct

    def _workspace(self, given: Any, size: int, taken: Sequence[Tensor]) -> np.ndarray:
        tensor = buffer.as_destination(given, "the workspace")
        held = buffer.extent(tensor)
        is_near = (
            tensor.device == self.device
            if isinstance(tensor, Buffer)
            else self.device.kind == "cpu"
        )
        if not is_near or not held.flags.c_contiguous or held.dtype.hasobject:
            raise InputError(f"the workspace must be contiguous memory on {self.device.name}")
        if held.nbytes < size:
            raise OutOfMemoryError(f"the workspace has {held.nbytes} bytes, but needs {size}")
        if _span(tensor) in _shared(list(map(_span, [tensor, *taken]))):
            raise InputError("the workspace overlaps an input or an output")
        return held

    def measure(self, shapes: Shapes) -> tuple[list[tuple[int, ...] | None], int]:
        """The outputs' shapes and the workspace's size, for inputs of these shapes."""
        with self.context() as context:
            return context.infer_shapes(shapes), context.state[Run.WORKSPACE_BYTES]

    def footprint(self, inputs: Any) -> int:
        """The bytes of a run's inputs, outputs and workspace, as far as shapes decide them. It
        reads no values, as earlier work on a stream may have yet to write them."""
        shapes = list(
            map(self._shape, conversions.in_order(inputs, self.arguments), self.arguments)
        )
        results, workspace = self.measure(shapes)
        pairs = zip(shapes + results, self.arguments + self.outputs, strict=True)
        return workspace + sum(math.prod(x) * s.dtype.itemsize for x, s in pairs if x is not None)

    def _shape(self, x: Any, spec: TensorSpec) -> tuple[int, ...]:
        is_boxed = conversions.is_boxed(spec)
        shape = () if is_boxed else buffer.as_tensor(x, f"input {spec.name!r}").shape
        conversions.check_rank(shape, spec)
        return shape


def _blank_results(
    context: Context, tensors: list[Any], given: Mapping[int, Tensor] | None = None
) -> list[Any]:
    """A tensor for each output, or None where data decides its shape."""
    results: list[Any] = []
    for n, shape in enumerate(context.infer_shapes([x.shape for x in tensors])):
        if given and n in given:
            results.append(given[n])
        else:
            results.append(None if shape is None else context.blank_output(n, shape))
    return results


def _span(tensor: Tensor) -> Span:
    array = buffer.extent(tensor)
    if not array.flags.c_contiguous:
        return np.lib.array_utils.byte_bounds(array)
    start = native.address_of(array)
    return start, start + array.nbytes


def _shared(spans: Sequence[Span]) -> set[Span]:
    """Those that overlap another. A model with a cache has too many to try every pair."""
    found, furthest = set(), (0, 0)
    for span in sorted(spans):
        if span[0] < furthest[1] and span[0] < span[1]:
            found |= {span, furthest}
        if span[1] > furthest[1]:
            furthest = span
    return found


def _unboxed(array: np.ndarray) -> Any:
    """A sequence or an optional is itself, and strings stay an array."""
    return array if array.shape or isinstance(array[()], str) else array[()]
