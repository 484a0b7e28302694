"""The kernel language: Python functions, decorated with `@kernel`, that become loop IR."""

# ruff: noqa: F401
from firesteel.lang import instructions, math
from firesteel.lang.broadcasting import elementwise
from firesteel.lang.control import (
    WORDS,
    Counted,
    call,
    finish,
    function_address,
    loop,
    parallel,
    pause,
    trace,
    trace_kernel,
    when,
)
from firesteel.lang.ir import BYTES, CACHE_LINE, INDEX, Function, Type
from firesteel.lang.memory import (
    Pointer,
    Registers,
    Variable,
    local,
    memo,
    pointer,
    pointer_argument,
    scratch,
)
from firesteel.lang.parser import kernel, unroll
from firesteel.lang.tensors import Tensor, check, features, lanes
from firesteel.lang.values import (
    Number,
    across,
    any_lane,
    argument,
    binary,
    bitcast,
    cast,
    first_lanes,
    fma,
    join,
    lane_numbers,
    maximum,
    minimum,
    number,
    part,
    reinterpret,
    select,
    shuffle,
    size,
    splat,
    unary,
    vector,
)
from firesteel.symbolic import ceil_div
