"""The Python side of a run: objects as handles, and calls to host operators."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel import dtypes, errors
from firesteel.format.manifest import HostCall
from firesteel.runtime import native


class Host:
    """One run's objects. Native code moves a string or a sequence as its index among them."""

    def __init__(self, calls: Sequence[HostCall]) -> None:
        self.calls = calls
        self.objects: list[Any] = []
        self.error: BaseException | None = None
        if calls:
            from firesteel.runtime.host_operators import OPERATORS

            if missing := sorted({call.name for call in calls} - OPERATORS.keys()):
                raise errors.HostOperatorError(
                    f"the engine needs unknown host operators: {missing}"
                )
            self.operators = [(OPERATORS[c.name], json.loads(c.attributes or "{}")) for c in calls]

    def to_handles(self, array: np.ndarray) -> np.ndarray:
        first = len(self.objects)
        self.objects.extend(array.flat)
        return np.arange(first, len(self.objects), dtype=np.int64).reshape(array.shape)

    def from_handles(self, handles: np.ndarray) -> np.ndarray:
        objects = (self.objects[handle] for handle in handles.flat)
        return np.fromiter(objects, object, handles.size).reshape(handles.shape)

    def call(self, _run: int, number: int, descriptors: int) -> int:
        """The table's `call_host`. An exception cannot cross native code, so it waits here."""
        try:
            self._call(number, descriptors)
        except BaseException as error:
            self.error = error
            if isinstance(error, Exception) and not isinstance(error, errors.Error):
                self.error = errors.HostOperatorError(
                    f"{self.calls[number].layer} failed: {error!r}"
                )
                self.error.__cause__ = error
            return errors.HostOperatorError.code
        return 0

    def _call(self, number: int, descriptors: int) -> None:
        call, arrays = self.calls[number], []
        for name, rank in call.inputs + call.outputs:
            address, *shape = native.array_at(descriptors, dtypes.INT64, [1 + rank]).tolist()
            arrays.append(
                (native.array_at(address, stored(dtypes.of(name)), shape), name == "object")
            )
            descriptors += 8 * (1 + rank)
        inputs = [self.from_handles(x) if boxed else x for x, boxed in arrays[: len(call.inputs)]]
        function, attributes = self.operators[number]
        results = function(*inputs, **attributes)
        for (place, boxed), result in zip(arrays[len(inputs) :], results, strict=True):
            if result.shape != place.shape:
                message = f"gave shape {list(result.shape)} where {list(place.shape)} is needed"
                raise errors.ShapeError(f"{call.layer} {message}")
            place[...] = self.to_handles(result) if boxed else result


def stored(dtype: np.dtype) -> np.dtype:
    """The type in which native code sees elements of `dtype`."""
    return dtypes.INT64 if dtype.hasobject else dtype
