"""The function table of a CUDA program. It queues launches, and asks the runtime for the rest."""

from __future__ import annotations

from typing import Any

from firesteel import lang
from firesteel.dtypes import INT64
from firesteel.format.abi import Run
from firesteel.format.cuda import QUEUE_WORDS, TABLE_PREFIX, Entry, Queue, Request
from firesteel.lang import INDEX, WORDS, Function, Number, Pointer, kernel


def functions() -> list[Function]:
    bodies: dict[str, tuple[Any, int]] = {
        "allocate": (_allocate, 3),
        "launch": (_launch, 6),
        "copy": (lambda run, *operands: _ask(run, Request.COPY, *operands), 3),
        "synchronize": (lambda run: _ask(run, Request.SYNCHRONIZE), 0),
        "release": (lambda run: 0, 0),  # The runtime owns the blocks.
    }
    return [
        lang.trace(TABLE_PREFIX + name, [WORDS, *[INDEX] * count], INDEX, body)
        for name, (body, count) in bodies.items()
    ]


def _ask(run: Pointer, request: Request, *operands: Number) -> Number:
    queue = lang.pointer(run[Run.DEVICE], INT64)
    for n, word in enumerate((int(request), *operands)):
        queue[Queue.REQUEST + n] = word
    return lang.call(queue[Queue.SERVE], INDEX, run)


@kernel
def _allocate(run: Pointer, block: Number, size: Number, keep: Number) -> Number:
    entry = lang.pointer(run[Run.BLOCKS], INT64) + 2 * block
    if (entry[0] == 0) | (entry[1] < size):
        if _ask(run, Request.ALLOCATE, block, size, keep):
            lang.finish(0)
    return entry[0]


@kernel
def _launch(
    run: Pointer,
    site: Number,
    handle: Number,
    arguments: Number,
    tasks: Number,
    scratch_bytes: Number,
    _cycles: Number,
) -> int:
    queue, count = lang.pointer(run[Run.DEVICE], INT64), handle & 0xFFFFFFFF
    if count == 0:
        lang.finish(_ask(run, Request.LAUNCH_ON_CPU, site, handle >> 32, arguments))
    if tasks > 0:
        if queue[Queue.USED] + count > QUEUE_WORDS - Queue.ENTRIES - Entry.ARGUMENTS:
            status = _ask(run, Request.FLUSH)
            if status:
                lang.finish(status)
        entry = queue + Queue.ENTRIES + queue[Queue.USED]
        entry[Entry.SITE], entry[Entry.HANDLE] = site, handle
        entry[Entry.TASKS], entry[Entry.SCRATCH_BYTES] = tasks, scratch_bytes
        for n in range(count):
            entry[n + Entry.ARGUMENTS] = lang.pointer(arguments, INT64)[n]
        queue[Queue.USED] = queue[Queue.USED] + count + Entry.ARGUMENTS
    return 0
