"""A launch's arguments, laid out for the driver as Triton's own launcher does it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from firesteel.format.cuda import TensorMap
from firesteel.format.memory import round_up
from firesteel.runtime import native
from firesteel.runtime.cuda import driver

_MAP_BYTES = 128  # The size of a tensor map, and its alignment.
_MAP_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by the bytes of an element.
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_ZEROS = 0, 2, 0
_INT, _WORD = ctypes.c_int, ctypes.c_void_p


class Parameters:
    """The driver copies them, so one of these serves launch after launch of a function. A 32-bit
    parameter is a word's low half. It must be made and changed inside `with gpu`."""

    def __init__(self, call: driver.Call) -> None:
        variant = call.function.variant
        self._words = native.words([*call.arguments, 0, 1])
        self._maps = list(map(_Map, variant.maps))
        start = ctypes.addressof(self._words)
        *places, zero, one = range(start, start + ctypes.sizeof(self._words), 8)
        addresses = []
        for each in self._maps:
            each.encode(self._words)
            addresses += [each.address, *(places[n] for n in each.arguments[2:]), one]
        # Triton adds two pointers to scratch memory of its own, which these kernels do not use.
        addresses += [*(places[n] for n in variant.parameters), zero, zero]
        self._addresses = native.words(addresses)
        self.address = ctypes.addressof(self._addresses)

    def fill(self, arguments: Sequence[int]) -> None:
        self._words[:-2] = arguments
        for each in self._maps:
            each.encode(arguments)

    def move(self, argument: int, address: int) -> None:
        """Put one buffer somewhere else."""
        self._words[argument] = address
        for each in self._maps:
            if each.arguments[0] == argument:
                each.encode(self._words)


class _Map:
    """cuda-bindings would put it in a Python object, without the alignment that it needs."""

    def __init__(self, described: TensorMap) -> None:
        self.arguments, self._size = described.arguments, described.element_bytes
        self._room = (ctypes.c_char * (2 * _MAP_BYTES))()
        self.address = round_up(ctypes.addressof(self._room), _MAP_BYTES)
        self._layout = native.words([0, 0, 0])  # The two sizes, and the stride.
        self._box = (ctypes.c_uint32 * 4)(*reversed(described.box), 1, 1)  # And then the steps.
        layout, box = map(ctypes.addressof, (self._layout, self._box))
        options = _NO_INTERLEAVE, described.swizzle, _PROMOTE_128_BYTES, _FILL_ZEROS
        self._rest = layout, layout + 16, box, box + 8, *options
        kinds = _WORD, _INT, _INT, *[_WORD] * 5, *[_INT] * 4
        self._encode = driver.plain("cuTensorMapEncodeTiled", *kinds)

    def encode(self, words: Sequence[int]) -> None:
        size = self._size
        address, offset, rows, columns, stride = map(words.__getitem__, self.arguments)
        self._layout[:] = columns, rows, size * stride
        first = address + size * offset
        if status := self._encode(self.address, _MAP_TYPES[size], 2, first, *self._rest):
            raise driver.error_for(status)
