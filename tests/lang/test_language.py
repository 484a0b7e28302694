import operator

import numpy as np
import pytest

import firesteel as fs
from firesteel import lang
from firesteel.backends.cpu import assembler, emitter, targets
from firesteel.lang import kernel, unroll
from firesteel.runtime import native

FLOATS = lang.Type(np.dtype("float32"), is_pointer=True)


def trace(function):
    return lang.trace("f", [FLOATS, lang.INDEX], lang.INDEX, function)


def run(function, array, n):
    target = targets.find("host")
    code = assembler.assemble(emitter.emit([trace(function)], target.architecture), target.machine)
    library = native.Library([np.frombuffer(code, np.uint8)], ["f"])
    return library.function("f", 2)(array.ctypes.data, n)


@kernel
def collatz(_, n):
    steps = 0
    while n != 1:
        if n % 2 == 0:  # noqa: SIM108
            following = n // 2
        else:
            following = 3 * n + 1
        n = following
        steps += 1
    return steps


def test_loops_and_branches_carry_their_variables():
    assert run(collatz, np.empty(0, "f"), 27) == 111


@pytest.mark.parametrize("n", [-7, -6, 0, 7])
def test_division_rounds_down(n):
    def body(_, x):
        return x // 3 * 10_000 + x % 3 * 1000 + x // 4 * 10 + x % 4

    assert run(body, np.empty(0, "f"), n) == body(None, n)


@pytest.mark.parametrize("n", [0, 5, 8, 19])
def test_vectors_masks_and_compile_time_values(n):
    scales = {"first": 2.0, "second": None}

    @kernel
    def scale(x, count):
        for i in range(0, count, 8):
            mask = lang.first_lanes(count - i, 8)
            for factor in scales.values():
                if factor is None:
                    continue
                x.store(i, x.load(i, 8, mask) * factor, mask)
        return 0

    array = np.ones(32, "f")
    run(scale, array, n)
    assert array.tolist() == [2.0] * n + [1.0] * (32 - n)


def test_registers_are_indexed_at_compile_time():
    @kernel
    def column_sums(x, rows):
        sums = lang.Registers((2,), lang.splat(0.0, 4))
        for row in range(rows):
            for j in unroll(2):
                sums[j] += x.load(row * 8 + j * 4, 4)
        x[0] = lang.across(lang.maximum, sums[0] + sums[1])
        return 0

    array = np.arange(24, dtype="f")
    run(column_sums, array, 3)
    assert array[0] == 3 + 7 + 11 + 15 + 19 + 23


@pytest.mark.parametrize("lanes", [1, 3, 6, 7, 24])
def test_every_lane_counts_across_a_vector(lanes):
    def total(x, _):
        x[0] = lang.across(operator.add, x.load(0, lanes))
        return 0

    array = 2 ** np.arange(24, dtype="f")
    run(total, array, 0)
    assert array[0] == 2**lanes - 1


def test_a_kernel_inside_a_kernel():
    @kernel
    def outer(x, n):
        @kernel
        def fill(first):
            for i in range(first, n):
                x[i] += lang.cast(7 % (i + 1), "float32")

        x.prefetch(10**9, to_write=True)
        for first in range(2):
            fill(first)
        return 0

    array = np.zeros(5, "f")
    run(outer, array, 5)
    assert array.tolist() == [0, 2, 2, 6, 4]


@kernel
def mixes_types(x, n):
    return x[0] + n


@kernel
def returns_early(x, n):
    if n > 0:
        return 1
    return 0


@kernel
def escapes_its_loop(x, n):
    seen = []
    for i in range(n):
        seen.append(i)
    return seen[0] + 1


@kernel
def uses_and(x, n):
    return n > 0 and n < 3


@kernel
def wraps_a_constant(x, n):
    return lang.cast(n, "uint8") < 300


@kernel
def fills_the_stack(x, n):
    return lang.local("int64", 10**7)[n]


@kernel
def sizes_the_stack_late(x, n):
    return lang.local("int64", n)[0]


@pytest.mark.parametrize(
    ("function", "line", "message"),
    [
        (mixes_types, 2, "differ in type"),
        (returns_early, 2, "only work at compile time"),
        (escapes_its_loop, 5, "outside the loop"),
        (uses_and, 2, "known only at run time"),
        (wraps_a_constant, 2, "300 does not fit uint8"),
        (fills_the_stack, 2, "up to 131072 elements.*use `scratch`"),
        (sizes_the_stack_late, 2, "a constant count"),
    ],
)
def test_an_error_points_at_the_line(function, line, message):
    line += function.__wrapped__.__code__.co_firstlineno
    with pytest.raises(fs.KernelError, match=rf"test_language.py, line {line}: .*{message}"):
        trace(function)


def test_a_parallel_loop_of_one_task_is_still_the_only_one():
    with pytest.raises(fs.KernelError, match="one parallel loop"):
        lang.trace_kernel("twice", lambda: [lang.parallel(1), lang.parallel(8)])
