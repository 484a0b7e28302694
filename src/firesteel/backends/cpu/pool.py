"""The CPU's function table, and the thread pool behind its `launch`.

There is no queue and no lock. A caller offers a seat of its job to each idle worker, through that
worker's mailbox, and works on the first seat itself. Each seat starts on its own stretch of the
tasks, which keeps data in one core's cache from kernel to kernel, and then helps with the others.
Offers that nobody took are withdrawn, so a sleeping or busy worker never holds a job up.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from firesteel import errors, lang
from firesteel.dtypes import FLOAT64, INT32, INT64
from firesteel.format import abi
from firesteel.format.abi import Run
from firesteel.lang import INDEX, WORDS, Function, Number, Pointer, Type, call, kernel

_INT = Type(INT32)
# Words between things that different cores write: two lines, as cores fetch lines in pairs.
_APART = 16
_IDLE, _BUSY = 0, 1
# Long enough to bridge the gap between two runs in a Python loop.
_SPIN_NANOSECONDS = 200_000
_SPINS_PER_LOOK = 256
# Each thread costs the caller about this much, so the best count is the root of the work over it.
_CYCLES_PER_THREAD = 1_000
# To look at another seat is a cache miss. With chunks shorter than this, a worker tries only a few.
_CYCLES_WORTH_A_TOUR, _FEW_SEATS = 4_000, 3
_CHUNKS_PER_SEAT = 16
# A cancelled run stops at the end of a chunk: about 10 ms.
_CYCLES_PER_CHUNK = 30_000_000
# About 0.1 s. Ctrl-C feels prompt, and a wait for Python's lock costs the run little.
_CYCLES_PER_CHECK_IN = 300_000_000
_CYCLES_PER_LAUNCH = 200
_HUGE_PAGE, _MADV_HUGEPAGE, _CLOCK_MONOTONIC = 2 << 20, 14, 1
_SIG_SETMASK, _SIGNAL_SET_WORDS = 2, 16


class _Worker(IntEnum):
    MAILBOX = 0  # Idle, busy, or the address of the seat that it is offered.
    IS_ASLEEP = 1
    THREAD = 2
    SEMAPHORE = 4


class _Seat(IntEnum):
    NEXT = 0
    END = 1
    IS_DONE = 2
    NUMBER = 3
    WORKER = 4
    SEATS = 5
    CHUNK = 6
    KERNEL = 7
    ARGUMENTS = 8
    SCRATCH = 9
    RUN = 10
    CHUNK_CYCLES = 11
    THREAD = 12  # This and the times are for the log.
    STARTED = 13
    ENDED = 14


def functions() -> list[Function]:
    """The native object. Its table is the functions named in `abi.TABLE`."""
    bodies: dict[str, tuple[Any, int]] = {
        "allocate": (_allocate, 3),
        "launch": (_launch, 6),
        "copy": (_copy, 3),
        "synchronize": (_synchronize, 0),
        "release": (_release, 0),
        "start_workers": (_start_workers, 1),
        "worker": (_worker, 0),
    }
    return [
        lang.trace(abi.PREFIX + name, [WORDS, *[INDEX] * count], INDEX, body)
        for name, (body, count) in bodies.items()
    ]


def _words(address: Any) -> Pointer:
    return lang.pointer(address, INT64)


def _now() -> Number:
    time = lang.local(INT64, 2)
    call("clock_gettime", _INT, lang.number(_CLOCK_MONOTONIC, INT32), time)
    return time[0] * 10**9 + time[1]


@kernel
def _allocate(run: Pointer, number: Number, size: Number, keep: Number) -> Number:
    block = _words(run[Run.BLOCKS]) + 2 * number
    if (size > block[1]) | (block[0] == 0):
        size = lang.maximum(size, 2 * keep)  # What grows a row at a time is copied rarely.
        alignment = lang.select(size >= _HUGE_PAGE, _HUGE_PAGE, lang.CACHE_LINE)
        size = (size + alignment) & -alignment
        if keep == 0:
            call("free", None, block[0])
            block[0], block[1] = 0, 0
        memory = call("aligned_alloc", INDEX, alignment, size)
        if memory == 0:
            lang.finish(0)
        if alignment == _HUGE_PAGE:
            call("madvise", _INT, memory, size, lang.number(_MADV_HUGEPAGE, INT32))
        call("memcpy", INDEX, memory, block[0], lang.minimum(keep, block[1]))
        call("free", None, block[0])
        block[0], block[1] = memory, size
    return block[0]


@kernel
def _release(run: Pointer) -> int:
    blocks = _words(run[Run.BLOCKS])
    for number in range(run[Run.BLOCK_COUNT]):
        call("free", None, blocks[2 * number])
        blocks[2 * number], blocks[2 * number + 1] = 0, 0
    return 0


def _copy(run: Pointer, destination: Number, source: Number, size: Number) -> Number:
    call("memcpy", INDEX, destination, source, size)
    return _synchronize(run)


def _synchronize(run: Pointer) -> Number:
    cancelled = lang.select(run.atomic("load", Run.CANCEL), errors.CancelledError.code, 0)
    return lang.select(run[Run.FAILURE], errors.DataError.code, cancelled)


@kernel
def _launch(
    run: Pointer,
    site: Number,
    code: Number,
    arguments: Number,
    tasks: Number,
    scratch_bytes: Number,
    cycles: Number,
) -> Number:
    started = lang.number(0)
    if run[Run.LOG]:
        started = _now()
    shares = lang.cast(lang.maximum(cycles // _CYCLES_PER_THREAD, 1), FLOAT64)
    count = lang.minimum(lang.cast(lang.unary("sqrt", shares), INT64), run[Run.THREADS])
    count = lang.maximum(lang.minimum(count, tasks), 1)
    stride = scratch_bytes + 8 * _APART
    scratch = call(abi.PREFIX + "allocate", INDEX, run, run[Run.BLOCK_COUNT] - 1, count * stride, 0)
    if scratch == 0:
        lang.finish(errors.OutOfMemoryError.code)
    seats = lang.local(INT64, abi.MAX_THREADS * _APART)
    if (count == 1) & (cycles < _CYCLES_PER_CHUNK):
        _words(scratch)[0] = 0
        if tasks > 0:
            call(code, None, arguments, 0, tasks, scratch)
        _account(run, cycles + _CYCLES_PER_LAUNCH)
    else:
        chunks = lang.maximum(count * _CHUNKS_PER_SEAT, cycles // _CYCLES_PER_CHUNK)
        chunk = lang.maximum(tasks // chunks, 1)
        chunk_cycles = cycles // lang.maximum(tasks, 1) * chunk
        for number in range(count):
            seat = seats + number * _APART
            seat[_Seat.NEXT] = tasks * number // count
            seat[_Seat.END] = tasks * (number + 1) // count
            seat[_Seat.IS_DONE], seat[_Seat.WORKER], seat[_Seat.THREAD] = 0, 0, 0
            seat[_Seat.NUMBER], seat[_Seat.SEATS] = number, count
            seat[_Seat.CHUNK], seat[_Seat.CHUNK_CYCLES] = chunk, chunk_cycles
            seat[_Seat.KERNEL], seat[_Seat.ARGUMENTS] = code, arguments
            seat[_Seat.SCRATCH], seat[_Seat.RUN] = scratch + number * stride, run.address
        _offer(_words(run[Run.DEVICE]), seats, count)
        _work(seats, is_caller=True)
        _collect(seats, count)
    if run[Run.LOG]:
        # The caller's entry spans the whole launch.
        seats[_Seat.STARTED], seats[_Seat.ENDED] = started, _now()
        seats[_Seat.THREAD] = call("pthread_self", INDEX)
        _log(run, site, seats, count)
    return _synchronize(run)


@kernel
def _account(run: Pointer, cycles: Number) -> None:
    """Count the caller's work, and let it handle signals once in a while."""
    run[Run.CYCLES] += cycles
    if run[Run.CYCLES] > _CYCLES_PER_CHECK_IN:
        run[Run.CYCLES] = 0
        if call("pthread_self", INDEX) == run[Run.SIGNAL_THREAD]:
            _check_in(run)


@kernel
def _check_in(run: Pointer) -> None:
    run[Run.HOST_CALL] = abi.CHECK_IN
    if call(_words(run[Run.TABLE])[abi.TABLE.index("call_host")], INDEX, run):
        run.atomic("exchange", Run.CANCEL, 1)


@kernel
def _log(run: Pointer, site: Number, seats: Pointer, count: Number) -> None:
    if run[Run.LOGGED] + count > abi.LOG_ENTRIES:
        _check_in(run)
    for number in range(count):
        seat = seats + number * _APART
        if (seat[_Seat.THREAD] != 0) & (run[Run.LOGGED] < abi.LOG_ENTRIES):
            entry = _words(run[Run.LOG]) + run[Run.LOGGED] * len(abi.LOG_FIELDS)
            entry[0], entry[1], entry[2] = site, number, seat[_Seat.THREAD]
            entry[3], entry[4] = seat[_Seat.STARTED], seat[_Seat.ENDED]
            run[Run.LOGGED] += 1


@kernel
def _offer(pool: Pointer, seats: Pointer, count: Number) -> None:
    number, candidate, workers = lang.number(1), lang.number(0), pool.atomic("load", 0)
    for ahead in range(1, count):
        pool.prefetch(ahead * _APART)
    while (number < count) & (candidate < workers):
        candidate += 1
        worker, seat = pool + candidate * _APART, seats + number * _APART
        seat[_Seat.WORKER] = worker.address
        if worker.atomic("compare_exchange", _Worker.MAILBOX, _IDLE, seat.address) == _IDLE:
            number += 1
            if worker.atomic("load", _Worker.IS_ASLEEP):
                if worker.atomic("exchange", _Worker.IS_ASLEEP, 0):
                    call("sem_post", _INT, worker + _Worker.SEMAPHORE)
        else:
            seat[_Seat.WORKER] = 0


@kernel
def _work(own: Pointer, is_caller: bool) -> None:
    number, count, chunk = own[_Seat.NUMBER], own[_Seat.SEATS], own[_Seat.CHUNK]
    code, arguments, scratch = own[_Seat.KERNEL], own[_Seat.ARGUMENTS], own[_Seat.SCRATCH]
    run = _words(own[_Seat.RUN])
    _words(scratch)[0] = 0  # The kernel's `memo`.
    tours = is_caller or own[_Seat.CHUNK_CYCLES] > _CYCLES_WORTH_A_TOUR
    for step in range(lang.select(tours, count, lang.minimum(count, _FEW_SEATS))):
        seat = own + lang.select(number + step < count, step, step - count) * _APART
        end = seat[_Seat.END]
        while (seat.atomic("load", _Seat.NEXT) < end) & (run.atomic("load", Run.CANCEL) == 0):
            first = seat.atomic("add", _Seat.NEXT, chunk)
            if first < end:
                call(code, None, arguments, first, lang.minimum(first + chunk, end), scratch)
                if is_caller:
                    _account(run, own[_Seat.CHUNK_CYCLES])


@kernel
def _collect(seats: Pointer, count: Number) -> None:
    for ahead in range(1, count):
        seats.prefetch(ahead * _APART)
    for number in range(1, count):
        seat = seats + number * _APART
        if seat[_Seat.WORKER]:
            mailbox, spins = _words(seat[_Seat.WORKER]), lang.number(0)
            is_taken = seat.atomic("load", _Seat.IS_DONE) != 0
            if ~is_taken:
                is_taken = (
                    mailbox.atomic("compare_exchange", _Worker.MAILBOX, seat.address, _IDLE)
                    != seat.address
                )
            while is_taken & (seat.atomic("load", _Seat.IS_DONE) == 0):
                lang.pause()
                spins += 1
                if spins % (8 * _SPINS_PER_LOOK) == 0:  # It may be waiting for this very core.
                    call("sched_yield", _INT)


@kernel
def _worker(worker: Pointer) -> int:
    while True:
        offer = _await_offer(worker)
        if worker.atomic("compare_exchange", _Worker.MAILBOX, offer, _BUSY) == offer:
            seat = _words(offer)
            is_logged = _words(seat[_Seat.RUN])[Run.LOG] != 0
            if is_logged:
                seat[_Seat.THREAD], seat[_Seat.STARTED] = worker[_Worker.THREAD], _now()
            _work(seat, is_caller=False)
            if is_logged:
                seat[_Seat.ENDED] = _now()
            # Idle first, so that the caller's next launch is sure to find this worker free.
            worker.atomic("exchange", _Worker.MAILBOX, _IDLE)
            seat.atomic("exchange", _Seat.IS_DONE, 1)
    return 0


@kernel
def _await_offer(worker: Pointer) -> Number:
    offer, spins, deadline = worker.atomic("load", _Worker.MAILBOX), lang.number(0), lang.number(0)
    while offer == _IDLE:
        lang.pause()
        spins += 1
        if spins % _SPINS_PER_LOOK == 0:
            if deadline == 0:
                deadline = _now() + _SPIN_NANOSECONDS
            elif _now() > deadline:
                _sleep(worker)
                deadline = lang.number(0)
        offer = worker.atomic("load", _Worker.MAILBOX)
    return offer


@kernel
def _sleep(worker: Pointer) -> None:
    """Whoever clears the flag posts the semaphore, so no offer is missed and no post is left."""
    worker.atomic("exchange", _Worker.IS_ASLEEP, 1)
    waits = worker.atomic("load", _Worker.MAILBOX) == _IDLE
    if ~waits:
        waits = worker.atomic("exchange", _Worker.IS_ASLEEP, 0) == 0
    while waits:
        waits = call("sem_wait", _INT, worker + _Worker.SEMAPHORE) != 0  # A signal interrupts it.


@kernel
def _start_workers(pool: Pointer, count: Number) -> Number:
    """Grow a pool, which starts as `abi.POOL_BYTES` of zeros, and return how many workers it has.

    Where the system refuses a thread, the pool stays smaller and jobs still finish.
    """
    zero, is_refused = lang.number(0, INT32), lang.number(False)
    # Workers inherit a mask of every signal, so those reach a thread that can act on them.
    every, before = lang.local(INT64, _SIGNAL_SET_WORDS), lang.local(INT64, _SIGNAL_SET_WORDS)
    call("sigfillset", _INT, every)
    call("pthread_sigmask", _INT, lang.number(_SIG_SETMASK, INT32), every, before)
    while (pool[0] < count) & ~is_refused:
        worker = pool + (pool[0] + 1) * _APART
        call("sem_init", _INT, worker + _Worker.SEMAPHORE, zero, zero)
        start = lang.function_address(abi.PREFIX + "worker")
        is_refused = call("pthread_create", _INT, worker + _Worker.THREAD, 0, start, worker) != 0
        pool.atomic("add", 0, lang.cast(~is_refused, INT64))
    call("pthread_sigmask", _INT, lang.number(_SIG_SETMASK, INT32), before, every)
    return pool[0]
