"""The operator library: functions that add primitives to the graph being built."""

# ruff: noqa: F401
from firesteel.graph import constant
from firesteel.graph.products import Window
from firesteel.ops import operators as _operators
from firesteel.ops.control import branch, loop
from firesteel.ops.elementwise import (
    add,
    apply,
    bitcast,
    cast,
    ceil,
    check,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    fmod,
    is_nan,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    mod,
    multiply,
    power,
    relu,
    rint,
    sigmoid,
    sin,
    sqrt,
    subtract,
    tanh,
    trunc,
    where,
    widen,
)
from firesteel.ops.indexing import (
    along_axis,
    checked_index,
    flat_nonzero,
    gather,
    positions,
    scatter,
    take,
    take_along_axis,
    take_unchecked,
)
from firesteel.ops.linear import conv, conv_transpose, matmul
from firesteel.ops.reductions import (
    arg_extreme,
    argsort,
    log_softmax,
    mean,
    reduce,
    reduce_max,
    reduce_min,
    reduce_sum,
    scan,
    softmax,
    standardize,
)
from firesteel.ops.sizes import (
    arange,
    from_sizes,
    iota,
    is_required,
    known_sizes,
    require,
    to_size,
    to_sizes,
)
from firesteel.ops.views import (
    broadcast,
    broadcast_shapes,
    broadcast_to,
    concat,
    conform,
    flip,
    full,
    move_axis,
    narrow,
    normalize_axes,
    normalize_axis,
    pad,
    reshape,
    select_index,
    slice_axis,
    split,
    squeeze,
    stack,
    transpose,
    unsqueeze,
    view,
    windows,
)

_operators.install()
