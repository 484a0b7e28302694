"""A program that is linked on a device, and the state of one run of it."""

from __future__ import annotations

import ctypes
import itertools
import math
import random
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from firesteel import errors
from firesteel.format import abi
from firesteel.format.abi import Run
from firesteel.format.container import Image
from firesteel.format.manifest import Program
from firesteel.runtime import native
from firesteel.runtime.device import Device
from firesteel.runtime.host import Host, Operators, link, stored

if TYPE_CHECKING:
    from firesteel.runtime.limits import Limits

Shapes = list[tuple[int, ...]]
_SEED = int(Run.SEED)
# A smaller output is quicker to copy out of its block than the block is to replace.
_LEAST_HANDED_OVER = 256 << 10
_seeds = random.SystemRandom()


class Module:
    """A program, with its code and weights in place on a device. Each kind has a subclass."""

    def __init__(
        self,
        image: Image,
        program: Program,
        device: Device,
        threads: int,
        library: native.Library,
        kernels: Sequence[int],
        weights: Sequence[int],
    ) -> None:
        """The library has the plan. Kernels are the device's handles, and weights its addresses."""
        self.image, self.program, self.device, self.threads = image, program, device, threads
        self.library = library
        self.kernels, self.weights = native.words(kernels), native.words(weights)

    def new_context(self, operators: Operators) -> Context:
        raise NotImplementedError

    def limits(self) -> Limits | None:
        """The most that the device can do for one run, if this kind can measure that."""
        return None


class Context:
    """One run's native state and working memory. It serves run after run, one at a time.

    Each kind of device has a subclass, which sets DEVICE and DEVICE_FAILURE and defines `execute`.
    """

    def __init__(self, module: Module, functions: Mapping[str, int], operators: Operators) -> None:
        """`functions` has the address of each of the table's, but for `call_host`."""
        manifest, program = module.image.manifest, module.program
        self.module, self.program, self.outputs = module, program, manifest.outputs
        ranks = [len(spec.shape) for spec in manifest.inputs + manifest.outputs]
        starts = list(itertools.accumulate((1 + rank for rank in ranks), initial=0))
        self.input_starts = starts[: len(manifest.inputs)]
        self.output_starts = starts[len(manifest.inputs) : -1]
        self.output_types = [stored(spec.dtype) for spec in manifest.outputs]
        self.tensors = native.words([0] * starts[-1])
        # The inputs' shapes in the last run, and the outputs' that follow from them.
        self.shapes: Shapes | None = None
        self.output_shapes: list[tuple[int, ...] | None] = []
        self._has_late_outputs = False

        self.state = state = native.words([0] * Run.WORDS)
        self.address = ctypes.addressof(state)
        self._functions = native.words(link(program, operators))
        self.host = Host(program.host_calls, operators, module.device, state)
        self._callback = native.Callback(self.host.call, errors.HostOperatorError.code)
        functions = {**functions, "call_host": self._callback.address}
        self._table = native.words([functions[name] for name in abi.TABLE])
        self.blocks = native.words([0, 0] * (program.blocks + 1))
        for word, array in (
            (Run.TABLE, self._table),
            (Run.KERNELS, module.kernels),
            (Run.WEIGHTS, module.weights),
            (Run.TENSORS, self.tensors),
            (Run.BLOCKS, self.blocks),
            (Run.FUNCTIONS, self._functions),
        ):
            state[word] = ctypes.addressof(array)
        state[Run.BLOCK_COUNT], state[Run.THREADS] = program.blocks + 1, module.threads
        state[Run.SIGNAL_THREAD] = threading.main_thread().ident
        self.entry = module.library.function(abi.PREFIX + "run", 1)
        self._infer = module.library.function(abi.PREFIX + "infer", 1)
        self._release = native.signature(1)(functions["release"])
        self._owner = _Owner(self._release, state, self.blocks, module)

    def infer_shapes(self, shapes: Shapes) -> list[tuple[int, ...] | None]:
        """Each output's shape, or None if the data decides it. Raises if a size breaks a rule."""
        if shapes != self.shapes:
            self.shapes = None
            for start, shape in zip(self.input_starts, shapes, strict=True):
                self.tensors[start + 1 : start + 1 + len(shape)] = shape
            if status := self._infer(self.address):
                raise self._error(status)
            found = map(self._output_shape, range(len(self.outputs)))
            self.output_shapes = [None if -1 in shape else shape for shape in found]
            self._has_late_outputs, self.shapes = None in self.output_shapes, shapes
        return self.output_shapes

    def _output_shape(self, n: int) -> tuple[int, ...]:
        start = self.output_starts[n] + 1
        return tuple(self.tensors[start : start + len(self.outputs[n].shape)])

    def execute(self, inputs: Sequence[Any], results: Sequence[Any]) -> int:
        """Put each tensor's device address in `tensors`, call `entry`, and return its status once
        the results are whole. Each is a dense array, or a `Buffer` if the device is not a CPU."""
        raise NotImplementedError

    def run(self, inputs: Sequence[Any], results: list[Any]) -> None:
        """Run on tensors whose shapes `infer_shapes` has just seen. A result is None if its shape
        comes from data, and is then replaced by an array."""
        if self.program.uses_seed:
            self.state[_SEED] = _seeds.getrandbits(63)
        if status := self.execute(inputs, results):
            raise self._error(status)
        if self._has_late_outputs:
            for n, start in enumerate(self.output_starts):
                if results[n] is None:
                    results[n] = self._late_output(n, self.tensors[start], self._output_shape(n))

    def _late_output(self, n: int, address: int, shape: tuple[int, ...]) -> np.ndarray:
        dtype = self.output_types[n]
        size = math.prod(shape) * dtype.itemsize
        if size >= _LEAST_HANDED_OVER and (owner := self._give_up_block(address, size)):
            return native.array_at(address, dtype, shape, owner=owner)
        result = self.blank_output(n, shape)
        if size:
            self.module.device.copy(native.address_of(result), address, size)
        return result

    def _give_up_block(self, address: int, size: int) -> object:
        """The new owner of the block that these bytes mostly fill, if the host can read one. It
        is the state of a run that has only that block."""
        starts = self.blocks[::2]
        if self.module.device.kind != "cpu" or address not in starts:
            return None
        at = 2 * starts.index(address)
        if self.blocks[at + 1] > 2 * size:
            return None
        state, block = (ctypes.c_int64 * Run.WORDS)(), native.words(self.blocks[at : at + 2])
        state[Run.BLOCKS], state[Run.BLOCK_COUNT] = ctypes.addressof(block), 1
        self.blocks[at : at + 2] = 0, 0
        return _Owner(self._release, state, block)

    def blank_output(self, n: int, shape: tuple[int, ...]) -> np.ndarray:
        try:
            return np.empty(shape, self.output_types[n])
        except (MemoryError, ValueError) as error:
            message = f"could not get memory for output {self.outputs[n].name!r} of shape"
            raise errors.OutOfMemoryError(f"{message} {list(shape)}") from error

    def _error(self, status: int) -> BaseException:
        number, *details = self.state[Run.FAILURE : Run.HOST_CALL]
        self.state[Run.FAILURE] = self.state[Run.CANCEL] = 0
        if raised := self._callback.take_error():
            return raised
        if number:
            return self.program.failures[number - 1].exception(details)
        kind = errors.BY_CODE[status]
        return kind(str(kind.__doc__).lower().rstrip("."))


class _Owner:
    """When it is dropped, so are the blocks of a run's state."""

    def __init__(self, release: Any, state: Any, *still_needed: Any) -> None:
        weakref.finalize(self, _release, release, state, *still_needed).atexit = False


def _release(release: Any, state: Any, *_still_needed: Any) -> None:
    release(ctypes.addressof(state))
