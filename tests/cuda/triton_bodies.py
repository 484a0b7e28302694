"""Triton kernels as users write them. Importing this needs Triton."""

import triton
import triton.language as tl

import firesteel as fs
from firesteel import lang
from tests.custom import bodies

ONE = tl.constexpr(1.0)


@triton.jit
def _power(x, p: tl.constexpr):
    result = x * 0 + ONE
    for _ in tl.static_range(p):
        result *= x
    return result


@triton.jit
def power_difference(x, y, powers, total, workspace, count, p: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        mask = at < count
        result = _power(tl.load(x + at, mask, 0.0) - tl.load(y + at, mask, 0.0), p)
        tl.store(powers + at, result, mask)
        sums += result
    tl.store(total, tl.sum(sums))


def with_triton(**more):
    launch = {"launch": lambda x, y: {"grid": 1, "count": x.size, "BLOCK": 64, "num_warps": 2}}
    return bodies.operator(triton=power_difference, **launch | more)


@triton.jit
def scaled_rows(x, out, columns, alpha, BLOCK: tl.constexpr = 16):
    row, at = tl.program_id(axis=1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(x + row * columns + at, at < columns) * alpha + tl.num_programs(1)
    tl.store(out + row * columns + at, scaled, at < columns)


SCALE = fs.Operator(
    "Scale",
    attributes={"alpha": float},
    rule=lambda x: x,
    triton=scaled_rows,
    launch=lambda x: {"grid": (lang.ceil_div(x.shape[1], 16), x.shape[0]), "columns": x.shape[1]},
)
