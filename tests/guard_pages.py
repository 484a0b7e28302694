"""Runs in which every byte around the memory that kernels are given is a trap.

Under `watching`, each run on a CPU happens twice more: with its inputs, outputs, weights, arenas
and scratch all ending at a page that cannot be touched, and with all of them starting at one.
Working memory starts as NaN. An engine is deterministic, so those runs must give the same bits.
"""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

from firesteel import schedule
from firesteel.format import abi
from firesteel.format.abi import Run
from firesteel.runtime import cpu, native
from firesteel.schedule import plan as steps

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
# Enough that a stride of a row does not jump over it. It takes only addresses.
_GUARD = 256 * mmap.PAGESIZE
# NaN in floats of 16 bits or more. Each byte differs, so no leftover of the real run matches both.
_FILLS = {False: 0xFFFF, True: 0x7FFE}
_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Fenced:
    """Bytes between two guards. Pages are whole, so they touch only the first or only the last."""

    def __init__(self, size, at_start):
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        memory = np.frombuffer(mmap.mmap(-1, pages + 2 * _GUARD, flags), np.uint8)
        for start in (0, _GUARD + pages):
            assert _mprotect(memory.ctypes.data + start, _GUARD, 0) == 0
        memory[_GUARD : _GUARD + pages].view(np.uint16)[:] = _FILLS[at_start]
        start = _GUARD if at_start else _GUARD + pages - size
        self.bytes, self.address = memory[start : start + size], memory.ctypes.data + start
        self._memory = memory

    @classmethod
    def copy_of(cls, array, at_start):
        copy = cls(array.nbytes, at_start)
        ctypes.memmove(copy.address, array.ctypes.data, array.nbytes)
        return copy


def guarded(array, at_start=False):
    """A copy that ends, or starts, at a page that cannot be touched."""
    dense = np.asarray(array, order="C")
    return Fenced.copy_of(dense, at_start).bytes.view(dense.dtype).reshape(dense.shape)


class _Twin:
    """A context's run once more, with a table of functions that hands out fenced memory."""

    def __init__(self, own, inputs, results, at_start):
        self.at_start, self.blocks, module = at_start, {}, own.module
        self.context = context = module.new_context({})
        context.tensors[:], context.state[Run.SEED] = own.tensors[:], own.state[Run.SEED]
        parts = module.image.parts(f"{module.program.target}/weights")
        weights = [Fenced.copy_of(part, at_start) for part in parts]
        addresses = native.words([weight.address for weight in weights])
        context.state[Run.WEIGHTS] = ctypes.addressof(addresses)
        # An output that is the very memory of an input stays so.
        self.copies, manifest = {}, module.image.manifest
        # A picture's input spans all its planes and what lies between. Tests guard the planes.
        spans = {picture.name for picture in manifest.pictures}
        specs = manifest.inputs + manifest.outputs
        starts = context.input_starts + context.output_starts
        for spec, start, array in zip(specs, starts, [*inputs, *results], strict=True):
            if array is not None:
                is_span = spec.name in spans and start in context.input_starts
                context.tensors[start] = array.ctypes.data if is_span else self._fenced(array)
        table = {"allocate": (self._allocate, 4), "launch": (self._launch, 7)}
        entries = {name: native.signature(n)(function) for name, (function, n) in table.items()}
        for name, entry in entries.items():
            context._table[abi.TABLE.index(name)] = ctypes.cast(entry, ctypes.c_void_p).value
        self.status = context.entry(context.address)

    def _fenced(self, array):
        if (key := (array.ctypes.data, array.nbytes)) not in self.copies:
            self.copies[key] = array, Fenced.copy_of(array, self.at_start)
        return self.copies[key][1].address

    def agrees(self):
        return all(x.tobytes() == copy.bytes.tobytes() for x, copy in self.copies.values())

    def _allocate(self, _, number, size, keep):
        old = self.blocks.get(number)
        if old is None or len(old.bytes) != size:
            try:
                self.blocks[number] = Fenced(size, self.at_start)
            except OSError:
                return 0
            if old is not None:
                kept = min(keep, size, len(old.bytes))
                self.blocks[number].bytes[:kept] = old.bytes[:kept]
        return self.blocks[number].address

    def _launch(self, run, site, code, arguments, tasks, scratch_bytes, cycles):
        scratch = Fenced(scratch_bytes, self.at_start)
        scratch.bytes[:8] = 0  # The kernel's `memo`.
        if tasks > 0:
            _KERNEL(code)(arguments, 0, tasks, scratch.address)
        return native.signature(1)(self.context.pool.functions["synchronize"])(run)


@contextlib.contextmanager
def watching():
    execute = cpu._CpuContext.execute

    def thrice(context, inputs, results):
        if context.program.host_calls or context.program.functions:  # Users' code may count calls.
            return execute(context, inputs, results)
        twins = [_Twin(context, inputs, results, at_start) for at_start in (False, True)]
        status = execute(context, inputs, results)
        for twin in twins:
            assert twin.status == status
            assert status or twin.agrees(), "a result depends on where memory is, or what it held"
        return status

    with mock.patch.object(cpu._CpuContext, "execute", thrice):
        yield


@contextlib.contextmanager
def temporaries_apart():
    """Builds give each temporary a block of its own, so that no neighbour can hide an overrun."""
    plan_memory = schedule.plan_memory

    def spread(plan, step):
        for body in steps.bodies(step):
            body[:] = [new for inner in body for new in spread(plan, inner)]
        if not isinstance(step, steps.Allocate) or any(x.block is not None for x in step.offsets):
            return [step]
        first, plan.blocks = plan.blocks, plan.blocks + len(step.offsets)
        return [steps.Allocate(n, x.bytes, 0, {x: 0}) for n, x in enumerate(step.offsets, first)]

    def apart(plan):
        plan_memory(plan)
        plan.steps = [new for step in plan.steps for new in spread(plan, step)]

    with mock.patch.object(schedule, "plan_memory", apart):
        yield
