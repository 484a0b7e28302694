"""The Python side of a run: objects as handles, and calls to host operators."""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from firesteel import dtypes, errors
from firesteel.format import abi
from firesteel.format.abi import Run
from firesteel.format.manifest import HostCall, Program
from firesteel.format.operators import PREFIX, Call
from firesteel.runtime import custom
from firesteel.runtime.buffer import Buffer
from firesteel.runtime.device import Device

Operators: TypeAlias = Mapping[str, Any]
"""By name, `custom.Bodies`, or a function from arrays and attributes to a list of arrays."""


class Host:
    """One run's objects. Native code moves a string or a sequence as its index among them."""

    def __init__(
        self, calls: Sequence[HostCall], operators: Operators, device: Device, state: Any
    ) -> None:
        self.calls, self.device, self.state = calls, device, state
        self.objects: list[Any] = []
        self._rooms: dict[int, np.ndarray] = {}
        self._unshared = 0
        self._buffers: dict[tuple[int, int], tuple[bytes, Buffer]] = {}
        self.on_check_in: Callable[[], None] | None = None
        known = _with_own(calls, operators)
        self.operators = [(known[call.name], _attributes(call)) for call in calls]

    def to_handles(self, array: np.ndarray) -> np.ndarray:
        first = len(self.objects)
        self.objects.extend(array.flat)
        return np.arange(first, len(self.objects), dtype=np.int64).reshape(array.shape)

    def from_handles(self, handles: np.ndarray) -> np.ndarray:
        objects = (self.objects[handle] for handle in handles.flat)
        return np.fromiter(objects, object, handles.size).reshape(handles.shape)

    def call(self) -> None:
        """The table's `call_host`. Python handles any waiting signal merely by running this."""
        number = self.state[Run.HOST_CALL]
        if number == abi.CHECK_IN:
            if self.on_check_in:
                self.on_check_in()
            return
        try:
            self._call(number, self.state[Run.HOST_TENSORS])
        except errors.Error:
            raise
        except Exception as error:
            message = f"{self.calls[number].layer} failed: {error!r}"
            raise errors.HostOperatorError(message) from error

    def _copy(self, position: int, source: np.ndarray) -> np.ndarray:
        """An operator may keep or change what it is given. Fresh pages cost many times what the
        copy does, so memory that no operator has kept is used again."""
        room = self._rooms.pop(position, None)
        if room is None or room.size < source.nbytes or sys.getrefcount(room) > self._unshared:
            room = np.empty(source.nbytes, np.uint8)
            self._unshared = sys.getrefcount(room)
        self._rooms[position] = room
        copy = np.ndarray(source.shape, source.dtype, room)
        copy[...] = source
        return copy

    def _places(self, number: int, descriptors: int) -> list[tuple[Buffer, bool]]:
        """A call's tensors, and whether each holds handles. Most runs find them where they were."""
        call, places = self.calls[number], []
        for n, (name, rank) in enumerate(call.inputs + call.outputs):
            words = ctypes.string_at(descriptors, 8 * (1 + rank))
            if (known := self._buffers.get((number, n))) is None or known[0] != words:
                address, *shape = memoryview(words).cast("q")
                buffer = Buffer.at(address, shape, stored(dtypes.of(name)), self.device)
                known = self._buffers[number, n] = words, buffer
            places.append((known[1], name == "object"))
            descriptors += len(words)
        return places

    def _call(self, number: int, descriptors: int) -> None:
        call, places = self.calls[number], self._places(number, descriptors)
        inputs = [
            self.from_handles(x.numpy()) if is_boxed else self._copy(n, x.numpy())
            for n, (x, is_boxed) in enumerate(places[: len(call.inputs)])
        ]
        (function, attributes), outputs = self.operators[number], places[len(inputs) :]
        if isinstance(attributes, Call):
            types = [(dtypes.OBJECT if boxed else x.dtype, x.shape) for x, boxed in outputs]
            results = function.run(attributes, inputs, types)
            del outputs[len(results) :]  # The workspace.
        else:
            results = list(map(np.asarray, function(*inputs, **attributes)))
        for (place, is_boxed), result in zip(outputs, results, strict=True):
            if result.shape != place.shape:
                message = f"gave shape {list(result.shape)} where {list(place.shape)} is needed"
                raise errors.ShapeError(f"{call.layer} {message}")
            place.write(self.to_handles(result) if is_boxed else result)


def _attributes(call: HostCall) -> Any:
    entry = json.loads(call.attributes or "{}")
    return Call.of(entry) if call.name.startswith(PREFIX) else entry


def _with_own(calls: Sequence[HostCall], operators: Operators) -> Operators:
    if all(call.name in operators for call in calls):
        return operators
    from firesteel.runtime.host_operators import OPERATORS

    return {**OPERATORS, **operators}


def link(program: Program, operators: Operators) -> list[int]:
    """Check that a program has all that it calls, and return the addresses of its C functions."""
    calls = program.host_calls
    custom.require([call.name for call in calls], program.functions, _with_own(calls, operators))
    return [operators[name].address() for name in program.functions]


def stored(dtype: np.dtype) -> np.dtype:
    """The type in which native code sees elements of `dtype`."""
    return dtypes.INT64 if dtype.hasobject else dtype
