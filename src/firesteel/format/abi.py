"""The native ABI. Everything in it is a 64-bit word, and a status is 0 or an error's code.

A program exports two functions, which each take the address of a `Run`:

    status run(run)    does the work, and fills in the outputs' descriptors
    status infer(run)  checks the inputs' sizes, and fills in the outputs' sizes (-1 for one that
                       comes from data) and WORKSPACE_BYTES

They reach the device only through its function table:

    address allocate(run, block, bytes, keep)  grow a block, keeping its first bytes; 0 if it cannot
    status launch(run, site, kernel, arguments, tasks, scratch_bytes, cycles)
    status copy(run, host, device, bytes)      wait for the device, then read its memory
    status synchronize(run)                    wait, and bring a kernel's failure into the run
    status call_host(run, number, descriptors)
    status release(run)                        free the blocks

A tensor's descriptor is its address and then its sizes. Its elements are in row-major order.
Stored engines hold code that relies on all this, so it can only ever be added to.
"""

from enum import IntEnum

PREFIX = "firesteel_"
TABLE = ("allocate", "launch", "copy", "synchronize", "call_host", "release")

MAX_DETAILS = 23
MAX_THREADS = 256
POOL_BYTES = 128 * (MAX_THREADS + 1)


class Run(IntEnum):
    """The words of one run's state. Runs that go on at the same time each have their own."""

    TABLE = 0
    DEVICE = 1  # The table's own state. For a CPU it is the pool.
    KERNELS = 2  # The address of a handle for each kernel.
    WEIGHTS = 3
    TENSORS = 4  # The address of the inputs' descriptors, and then the outputs'.
    BLOCKS = 5  # The address of an address and a size for each block.
    BLOCK_COUNT = 6  # One more than the program's, as the last is the kernels' scratch.
    THREADS = 7
    SEED = 8
    CANCEL = 9  # Another thread sets it to end the run early.
    TIMES = 10  # 0, or the address of a total of nanoseconds for each launch site.
    WORKSPACE_BYTES = 11
    DEVICE_FAILURE = 12  # Where kernels find the failure record. For a CPU it is FAILURE itself.
    FAILURE = 16  # 0, or the number of a message, followed by the integers that it quotes.
    WORDS = FAILURE + 1 + MAX_DETAILS
