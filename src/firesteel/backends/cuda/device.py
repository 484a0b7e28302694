# mypy: ignore-errors
"""The Triton functions that generated kernels call. Only a compile of one imports this."""

import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def wait():
    """Wait for the launches before this one, and then let the next one get ready."""
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses):
    """Start to bring some lines into the second-level cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1
    )


@triton.jit
def read(addresses, mask):
    addresses, mask = tl.broadcast(addresses, mask)
    return tl.load(addresses, mask, 0)


@triton.jit
def write(addresses, values, mask):
    addresses, values = tl.broadcast(addresses, values)
    tl.store(addresses, values, mask)


@triton.jit
def largest(x):
    """The largest lane of a block or a scalar."""
    return tl.max(x + tl.zeros([1], x.dtype))


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def mul(a, b):
    return a * b


@triton.jit
def min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(a, b):
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def sqrt(x):
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
    else:
        return tl.sqrt(x)


@triton.jit
def floor_divide(a, b):
    """For a positive `b`."""
    return tl.where(a < 0, a - b + 1, a) // b


@triton.jit
def quotient(a, b):
    """Toward zero, and defined for a divisor of 0 and for the lowest value over -1."""
    negates = (b < 0) & (~b == 0)
    result = a // tl.where((b == 0) | negates, 1, b)
    return tl.where(b == 0, 0, tl.where(negates, -result, result))


@triton.jit
def remainder(a, b):
    return a % tl.where((b == 0) | ((b < 0) & (~b == 0)), 1, b)


@triton.jit
def shift_left(x, count):
    fits = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    return tl.where(fits, x << tl.where(fits, count, 0), 0)


@triton.jit
def shift_right(x, count):
    fits = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    nearly = x >> tl.where(fits, count, x.dtype.primitive_bitwidth - 1)
    return tl.where(fits, nearly, nearly >> 1)


@triton.jit
def truncate(x, dtype: tl.constexpr):
    """A float as an integer, with the lowest one for NaN and for whatever does not fit."""
    low: tl.constexpr = dtype.get_int_min_value()
    fits = ((x >= low * 1.0) | (x > low - 1.0)) & (x < dtype.get_int_max_value() + 1.0)
    return tl.where(fits, tl.where(fits, x, 0.0).to(dtype), tl.full([], low, dtype))


@triton.constexpr_function
def _to_bytes(dtype, rounding, count):
    """Of two conversions and their packing, the assembler makes one instruction."""
    pack = f"cvt.pack.sat.{'s8' if dtype.is_int_signed() else 'u8'}.s32.b32"
    whole = "".join(f"cvt.{rounding}.s32.f32 n{n}, ${n % count + 1}; " for n in range(4))
    return f"{{ .reg .b32 n<5>; {whole}{pack} n4, n3, n2, 0; {pack} $0, n1, n0, n4; }}"


@triton.jit
def saturate(x, dtype: tl.constexpr, rounding: tl.constexpr):
    """A float32 as a byte, clipped, or 0 for NaN. `rounding` is PTX's "rni" or "rzi"."""
    if x.numel < 4:
        one: tl.constexpr = _to_bytes(dtype, rounding, 1)
        return tl.inline_asm_elementwise(one, "=r,f", [x], tl.int32, True, 1).to(dtype)
    else:
        four: tl.constexpr = _to_bytes(dtype, rounding, 4)
        return tl.inline_asm_elementwise(four, "=r,f,f,f,f", [x], tl.int8, True, 4).to(dtype)


@triton.jit
def sort_key(x):
    """An integer that sorts as `x` should: NaN is last, and the two zeros are equal."""
    if x.dtype.is_floating():
        bits: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int64
        size = tl.abs(x).to(bits, bitcast=True)
        return tl.where(x == x, tl.where(x < 0, -size, size), bits.get_int_max_value())
    else:
        return x


@triton.jit
def exp2(x):
    """The hardware's own, which flushes a result below 2**-126 to zero."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def rough_exp(x):
    return tl.exp2(x * LOG2_E)


@triton.jit
def rough_erf(x):
    """Within 1e-6: 1 - 2**p(|x|), with p fitted up to 4, where erf is 1 in float32. The fit is
    closest in the tails, where GELU takes the difference from 1."""
    size = min(tl.abs(x), 4.0)
    p = tl.fma(size, 0.0002444453, -0.0041813613)
    p = tl.fma(p, size, 0.031821415)
    p = tl.fma(p, size, -0.15041138)
    p = tl.fma(p, size, -0.9179405)
    p = tl.fma(p, size, -1.6279466)
    result = (1.0 - exp2(p * size)).to(tl.uint32, bitcast=True)
    return (result | x.to(tl.uint32, bitcast=True) & 0x80000000).to(tl.float32, bitcast=True)


@triton.jit
def fma(a, b, c):
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    return tl.fma(a, b, c)


@triton.jit
def overlaps(a0, a1, a2, a3, b0, b1, b2, b3, threshold):
    """Whether two boxes share more than this much of their union. Each is two opposite corners."""
    a0, a1, a2, a3 = min(a0, a2), min(a1, a3), max(a0, a2), max(a1, a3)
    b0, b1, b2, b3 = min(b0, b2), min(b1, b3), max(b0, b2), max(b1, b3)
    shared = max(min(a2, b2) - max(a0, b0), 0.0) * max(min(a3, b3) - max(a1, b1), 0.0)
    union = (a2 - a0) * (a3 - a1) + (b2 - b0) * (b3 - b1) - shared
    return (shared > 0) & (tl.div_rn(shared, union) > threshold)


@triton.jit
def softmax_step(scores, peak, is_rough: tl.constexpr):
    """The weights of some more scores, how much the earlier ones fade, and the new row maxima."""
    highest = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(highest == -float("inf"), 0.0, highest)
    if is_rough:
        # The difference comes first: a mask of -3e38 would overflow in the product.
        return exp2((scores - base[:, None]) * LOG2_E), exp2((peak - base) * LOG2_E), highest
    else:
        return libdevice.exp(scores - base[:, None]), libdevice.exp(peak - base), highest
