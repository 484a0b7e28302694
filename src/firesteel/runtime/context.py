"""One run's native state and working memory. It serves run after run, one at a time."""

from __future__ import annotations

import ctypes
import itertools
import random
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from firesteel import errors
from firesteel.format import abi
from firesteel.format.abi import Run
from firesteel.format.manifest import Manifest, Program
from firesteel.runtime import native
from firesteel.runtime.cpu import CpuProgram
from firesteel.runtime.host import Host, stored
from firesteel.runtime.native import address_of

_SEED, _FAILURE = int(Run.SEED), int(Run.FAILURE)
_seeds = random.SystemRandom()


class Context:
    def __init__(self, manifest: Manifest, program: Program, loaded: CpuProgram) -> None:
        self.program, self.loaded, self.outputs = program, loaded, manifest.outputs
        ranks = [len(spec.shape) for spec in manifest.inputs + manifest.outputs]
        starts = list(itertools.accumulate((1 + rank for rank in ranks), initial=0))
        self.input_starts = starts[: len(manifest.inputs)]
        self.output_starts = starts[len(manifest.inputs) : -1]
        self.output_types = [stored(spec.dtype) for spec in manifest.outputs]
        self.tensors = native.words([0] * starts[-1])
        self.host = Host(program.host_calls)
        # The inputs' shapes in the last run, and the outputs' that follow from them.
        self.shapes: list[tuple[int, ...]] | None = None
        self.output_shapes: list[tuple[int, ...] | None] = []

        self.state = state = native.words([0] * Run.WORDS)
        self.address = ctypes.addressof(state)
        self.callback = native.signature(3)(self.host.call)
        functions = {"call_host": ctypes.cast(self.callback, ctypes.c_void_p).value or 0}
        loaded.prepare(state, functions)
        self.table = native.words([functions[name] for name in abi.TABLE])
        blocks = native.words([0, 0] * (program.blocks + 1))
        state[Run.TABLE], state[Run.TENSORS] = map(ctypes.addressof, (self.table, self.tensors))
        state[Run.BLOCKS], state[Run.BLOCK_COUNT] = ctypes.addressof(blocks), program.blocks + 1
        self.infer = loaded.library.function(abi.PREFIX + "infer", 1)
        release = native.signature(1)(functions["release"])
        weakref.finalize(self, _release, release, state, blocks).atexit = False

    def infer_shapes(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...] | None]:
        """Each output's shape, or None if the data decides it. Raises if a size breaks a rule."""
        if shapes != self.shapes:
            self.shapes = None
            for start, shape in zip(self.input_starts, shapes, strict=True):
                self.tensors[start + 1 : start + 1 + len(shape)] = shape
            if status := self.infer(self.address):
                raise self._error(status)
            found = map(self._output_shape, range(len(self.outputs)))
            self.shapes, self.output_shapes = shapes, [None if -1 in s else s for s in found]
        return self.output_shapes

    def _output_shape(self, n: int) -> tuple[int, ...]:
        start = self.output_starts[n] + 1
        return tuple(self.tensors[start : start + len(self.outputs[n].shape)])

    def run(self, inputs: Sequence[np.ndarray], results: list[Any]) -> None:
        """Run on dense arrays whose shapes `infer_shapes` has just seen. Each of `results` is an
        array to fill, or None for one whose shape comes from data."""
        tensors = self.tensors
        for start, array in zip(self.input_starts, inputs):  # noqa: B905 (a keyword doubles its cost)
            tensors[start] = address_of(array)
        for start, array in zip(self.output_starts, results):  # noqa: B905
            if array is not None:
                tensors[start] = address_of(array)
        if self.program.uses_seed:
            self.state[_SEED] = _seeds.getrandbits(63)
        if status := self.loaded.run(self.address):
            raise self._error(status)
        if None in self.output_shapes:
            for n, start in enumerate(self.output_starts):
                if results[n] is None:
                    results[n] = native.array_at(
                        tensors[start], self.output_types[n], self._output_shape(n)
                    ).copy()

    def _error(self, status: int) -> BaseException:
        number, *details = self.state[_FAILURE:]
        self.state[_FAILURE] = 0
        raised, self.host.error = self.host.error, None
        if number:
            return self.program.failures[number - 1].exception(details)
        kind = errors.BY_CODE[status]
        return raised or kind(str(kind.__doc__).lower().rstrip("."))


def _release(release: Any, state: Any, _blocks: Any) -> None:
    release(ctypes.addressof(state))
