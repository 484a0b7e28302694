"""An image on its device: the path from a caller's tensors to one native call and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from firesteel.errors import DeviceError, Error, InputError, OutOfMemoryError, TargetError
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.manifest import PictureSpec, Program, TensorSpec
from firesteel.runtime import buffer, native, picture_inputs, tracing
from firesteel.runtime import inputs as conversions
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.context import Context, Shapes
from firesteel.runtime.device import Device
from firesteel.runtime.futures import Future
from firesteel.runtime.host import Operators

Tensor = np.ndarray | Buffer
Span = tuple[int, int]  # A tensor's first address, and the one after its last.
_WORKSPACE = int(Run.WORKSPACE)  # To look up an enum's member is slow.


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

    def take_context(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self.module.new_context(self.operators)

    def give_back(self, context: Context) -> None:
        self._idle.append(context)

    @contextmanager
    def context(self) -> Iterator[Context]:
        context = self.take_context()
        yield context
        self.give_back(context)

    def run(
        self,
        inputs: Any,
        out: Mapping[str, Any] | None = None,
        workspace: Any = None,
        future: Future[Any] | None = None,
    ) -> dict[str, Any]:
        """Run now, on the calling thread. Cancelling `future` stops it."""
        tensors, context = self.tensors(inputs), self.take_context()
        is_sound = False  # After Ctrl-C, which can come at any point, its state is not trusted.
        try:
            if future is not None:
                future.watch(context.state)
            if self._has_objects or out is not None or workspace is not None or tracing.profiler:
                outputs = self._run_with_options(context, tensors, out, workspace)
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
        if self.holds(tensor) and tensor.dtype == spec.dtype:
            conversions.check_rank(tensor.shape, spec)
            return tensor
        return conversions.as_array(tensor, spec)

    def holds(self, tensor: Any) -> bool:
        """Whether it is a buffer on this device."""
        return isinstance(tensor, Buffer) and tensor.device.name == self.device.name

    def _run_with_options(
        self, context: Context, tensors: list[Any], out: Mapping[str, Any] | None, workspace: Any
    ) -> dict[str, Any]:
        host = context.host
        try:
            if self._has_objects:
                tensors = [host.to_handles(x) if x.dtype.hasobject else x for x in tensors]
            results, copies = self.prepare(context, tensors, out, workspace)
            if profiler := tracing.profiler:
                with profiler.watching(context):
                    context.run(tensors, results)
            else:
                context.run(tensors, results)
            for n, spec in enumerate(self.outputs) if self._has_objects else ():
                if spec.dtype.hasobject:
                    results[n] = _unboxed(host.from_handles(results[n]))
        finally:
            context.state[_WORKSPACE] = 0
            host.objects.clear()
        if copies:
            for n, destination in copies.items():
                self._check_fit(n, destination, results[n].shape)
            for n, destination in copies.items():
                buffer.assign(destination, results[n])
        return self.named(results, out)

    def named(self, results: Sequence[Any], out: Mapping[str, Any] | None) -> dict[str, Any]:
        outputs = dict(zip(self._output_names, results))  # noqa: B905 (strict is slow)
        outputs.update(out or ())
        return outputs

    def prepare(
        self, context: Context, tensors: list[Any], out: Mapping[str, Any] | None, workspace: Any
    ) -> tuple[list[Any], dict[int, Tensor]]:
        """The tensors for kernels to write, and the destinations that are not among them, and so
        need a copy afterwards. A workspace stays in the context's state until it is cleared."""
        destinations = {} if out is None else self._destinations(out)
        shapes = context.infer_shapes([x.shape for x in tensors])
        if workspace is not None:
            size, taken = context.state[Run.WORKSPACE_BYTES], [*tensors, *destinations.values()]
            context.state[_WORKSPACE] = native.address_of(self._workspace(workspace, size, taken))
        read = list(map(_span, tensors))
        for n, k in context.program.updates:
            if n in destinations and read[k] == _span(destinations[n]):
                read[k] = 0, 0  # The plan reads it only before it writes that output.
        shared = _shared([*read, *map(_span, destinations.values())])
        results: list[Any] = []
        for n, shape in enumerate(shapes):
            if shape is None:
                results.append(None)
            elif n in destinations and self._is_direct(n, destinations[n], shape, shared):
                results.append(destinations.pop(n))
            else:
                results.append(context.blank_output(n, shape))
        return results, destinations

    def _destinations(self, out: Mapping[str, Any]) -> dict[int, Tensor]:
        if not isinstance(out, (dict, Mapping)):  # The first is far quicker to find.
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

    def _is_direct(self, n: int, tensor: Tensor, shape: Sequence[int], shared: set[Span]) -> bool:
        """Whether kernels can write a destination, which must fit."""
        self._check_fit(n, tensor, shape)
        if shared and _span(tensor) in shared:
            return False
        if isinstance(tensor, Buffer):
            return self.holds(tensor)
        return tensor.flags.c_contiguous and not tensor.dtype.hasobject

    def _workspace(self, given: Any, size: int, taken: Sequence[Tensor]) -> np.ndarray:
        tensor = buffer.as_destination(given, "the workspace")
        held = buffer.extent(tensor)
        is_near = self.holds(tensor) if isinstance(tensor, Buffer) else self.device.kind == "cpu"
        if not is_near or not held.flags.c_contiguous or held.dtype.hasobject:
            raise InputError(f"the workspace must be contiguous memory on {self.device.name}")
        if held.nbytes < size:
            raise OutOfMemoryError(f"the workspace has {held.nbytes} bytes, but needs {size}")
        if _span(tensor) in _shared(list(map(_span, [tensor, *taken]))):
            raise InputError("the workspace overlaps an input or an output")
        return held

    def measure(self, given: Any) -> tuple[list[tuple[int, ...] | None], int]:
        """The outputs' shapes and the workspace's size, from the inputs or their shapes."""
        return self._measured(self._shapes(given, conversions.as_shape))

    def footprint(self, inputs: Any) -> int:
        """The bytes of a run's inputs, outputs and workspace, as far as shapes decide them. It
        reads no values, as earlier work on a stream may have yet to write them."""
        shapes = self._shapes(inputs, _shape_of)
        results, workspace = self._measured(shapes)
        pairs = zip(shapes + results, self.inputs + self.outputs, strict=True)
        return workspace + sum(math.prod(x) * s.dtype.itemsize for x, s in pairs if x is not None)

    def _measured(self, shapes: Shapes) -> tuple[list[tuple[int, ...] | None], int]:
        with self.context() as context:
            return context.infer_shapes(shapes), context.state[Run.WORKSPACE_BYTES]

    def _shapes(self, given: Any, shape_of: Callable[[Any, TensorSpec], tuple[int, ...]]) -> Shapes:
        shapes = []
        for x, spec in zip(
            conversions.in_order(given, self.arguments), self.arguments, strict=True
        ):
            shapes += (
                picture_inputs.native_shapes(x, spec)
                if isinstance(spec, PictureSpec)
                else [shape_of(x, spec)]
            )
        return shapes


class PicturePlacement(Placement):
    """Callers speak of the manifest's `arguments`, and native code of its `inputs`."""

    def tensors(self, inputs: Any) -> list[Any]:
        tensors = picture_inputs.native_inputs(inputs, self.arguments, self.device)
        memories = {spec.name for spec in self.image.manifest.pictures}
        return [
            x if spec.name in memories else self._conformed(x, spec)
            for x, spec in zip(tensors, self.inputs, strict=True)
        ]


def _shape_of(x: Any, spec: TensorSpec) -> tuple[int, ...]:
    """Here a list is data."""
    is_boxed = conversions.is_boxed(spec)
    return (
        () if is_boxed else conversions.as_shape(buffer.as_tensor(x, f"input {spec.name!r}"), spec)
    )


def _blank_results(context: Context, tensors: list[Any]) -> list[Any]:
    """A tensor for each output, or None where data decides its shape."""
    results: list[Any] = []
    for n, shape in enumerate(context.infer_shapes([x.shape for x in tensors])):
        results.append(None if shape is None else context.blank_output(n, shape))
    return results


def _span(tensor: Tensor) -> Span:
    if isinstance(tensor, Buffer):
        return tensor.address, tensor.address + tensor.nbytes
    if not tensor.flags.c_contiguous:
        return np.lib.array_utils.byte_bounds(tensor)
    start = native.address_of(tensor)
    return start, start + tensor.nbytes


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
    """A sequence is a list, an optional is its content, and strings stay an array."""
    if array.shape or isinstance(content := array[()], str | bytes):
        return array
    return list(content) if isinstance(content, Sequence) else content
