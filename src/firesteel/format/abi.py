"""The native ABI, which docs/engine-format.md sets out. Everything in it is a 64-bit word.

Stored engines hold code that relies on all this, so it can only ever be added to.
"""

from enum import IntEnum

PREFIX = "firesteel_"
TABLE = ("allocate", "launch", "copy", "synchronize", "call_host", "release")

MAX_DETAILS = 23
MAX_THREADS = 256
POOL_BYTES = 128 * (MAX_THREADS + 1)

CHECK_IN = -1
"""As a host call's number: no operator, only a chance to handle signals and to empty the log."""
LOG_FIELDS = ("site", "seat", "thread", "start", "end")
LOG_ENTRIES = 16 * MAX_THREADS


class Run(IntEnum):
    """The words of one run's state. Runs that go on at the same time each have their own."""

    TABLE = 0
    DEVICE = 1  # The table's own state. For a CPU it is the pool.
    KERNELS = 2  # The address of a handle for each kernel.
    WEIGHTS = 3  # The address of the device address of each weight.
    TENSORS = 4  # The address of the inputs' descriptors, and then the outputs'.
    BLOCKS = 5  # The address of an address and a size for each block.
    BLOCK_COUNT = 6  # One more than the program's, as the last is the kernels' scratch.
    THREADS = 7
    CANCEL = 8  # Another thread sets it to end the run early.
    LOG = 9  # 0, or the address of room for `LOG_ENTRIES` entries.
    WORKSPACE = 10  # 0, or the address of the caller's `WORKSPACE_BYTES` of device memory.
    WORKSPACE_BYTES = 11
    DEVICE_FAILURE = 12  # Where kernels find the failure record. For a CPU it is FAILURE itself.
    SIGNAL_THREAD = 13  # The `pthread_t` that checks in during a long run, or 0.
    SEED = 14
    WORK = 15  # 0, or the address of running totals of operations and bytes for each launch site.
    FUNCTIONS = 16  # The address of the address of each of the program's C functions.
    # The rest are written during a run, and so are kept off the line where workers poll CANCEL.
    FAILURE = 24  # 0, or the number of a message, followed by the integers that it quotes.
    HOST_CALL = FAILURE + 1 + MAX_DETAILS  # For `call_host`: the call's number,
    HOST_TENSORS = HOST_CALL + 1  # and the address of its inputs' and outputs' descriptors.
    LOGGED = HOST_CALL + 2  # How many entries the log holds.
    CYCLES = HOST_CALL + 3  # An estimate of the work since the run began or last checked in.
    WORDS = 64
