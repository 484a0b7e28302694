"""The operator library.

Each `GraphOperator` here takes a network's tensors, arrays or buffers, or the values of a graph
that is being traced. The functions that are only imported are the compiler's own: they take values
alone, and trust their caller with indices and ranges.
"""

# ruff: noqa: F401
from firesteel.calling import GraphOperator, Spec, engine_cache, graph
from firesteel.graph import Value, constant
from firesteel.graph.products import Window
from firesteel.ops import (
    activations,
    basics,
    decoding,
    elementwise,
    heads,
    layers,
    normalization,
    operators,
    padding,
    paging,
    products,
    projections,
    reductions,
    sizes,
    views,
)
from firesteel.ops.basics import binary as _binary
from firesteel.ops.basics import unary as _unary
from firesteel.ops.block_weights import QuantizedWeights, quantize_weights
from firesteel.ops.control import branch, branch_between, loop, resuming
from firesteel.ops.einsum import einsum as _einsum
from firesteel.ops.elementwise import apply, check, widen
from firesteel.ops.flow import as_value, for_loop, if_else, while_loop
from firesteel.ops.indexing import (
    along_axis,
    checked_index,
    flat_nonzero,
    positions,
    scatter,
    take,
    take_along_axis,
    take_unchecked,
)
from firesteel.ops.indexing import gather as gather_unchecked
from firesteel.ops.products import conv, conv_transpose
from firesteel.ops.reductions import arg_extreme, reduce, scan
from firesteel.ops.sizes import (
    assume,
    from_sizes,
    iota,
    is_required,
    known_sizes,
    opaque,
    require,
    to_size,
    to_sizes,
)
from firesteel.ops.views import (
    broadcast,
    broadcast_shapes,
    conform,
    narrow,
    normalize_axes,
    normalize_axis,
    slice_axis,
    view,
    windows,
)

add = GraphOperator(_binary("add", "`a + b`."), "add")
subtract = GraphOperator(_binary("sub", "`a - b`."), "subtract")
multiply = GraphOperator(_binary("mul", "`a * b`."), "multiply")
divide = GraphOperator(elementwise.divide)
floor_divide = GraphOperator(elementwise.floor_divide)
mod = GraphOperator(elementwise.mod)
fmod = GraphOperator(elementwise.fmod)
power = GraphOperator(elementwise.power)
minimum = GraphOperator(_binary("min", "The lesser element. NaN wins."), "minimum")
maximum = GraphOperator(_binary("max", "The greater element. NaN wins."), "maximum")
clip = GraphOperator(elementwise.clip)
negative = GraphOperator(_unary("neg", "`-x`."), "negative")
absolute = GraphOperator(_unary("abs", "`abs(x)`."), "absolute")
floor = GraphOperator(_unary("floor", "Round down."), "floor")
ceil = GraphOperator(_unary("ceil", "Round up."), "ceil")
trunc = GraphOperator(_unary("trunc", "Round toward zero."), "trunc")
rint = GraphOperator(_unary("round", "Round to nearest, and ties to even."), "rint")
sqrt = GraphOperator(_unary("sqrt", "The square root."), "sqrt")
exp = GraphOperator(_unary("exp", "The exponential."), "exp")
log = GraphOperator(_unary("log", "The natural logarithm."), "log")
erf = GraphOperator(_unary("erf", "The error function."), "erf")
sin = GraphOperator(_unary("sin", "The sine."), "sin")
cos = GraphOperator(_unary("cos", "The cosine."), "cos")
cast = GraphOperator(elementwise.cast)
bitcast = GraphOperator(elementwise.bitcast)

equal = GraphOperator(_binary("equal", "Where the elements are equal."), "equal")
not_equal = GraphOperator(basics.not_equal)
less = GraphOperator(_binary("less", "`a < b`."), "less")
less_equal = GraphOperator(_binary("less_equal", "`a <= b`."), "less_equal")
greater = GraphOperator(_binary("less", "`a > b`.", mirrored=True), "greater")
greater_equal = GraphOperator(_binary("less_equal", "`a >= b`.", mirrored=True), "greater_equal")
is_nan = GraphOperator(elementwise.is_nan)
where = GraphOperator(elementwise.where)
bitwise_and = GraphOperator(_binary("and", "`a & b`, for integers or bools."), "bitwise_and")
bitwise_or = GraphOperator(_binary("or", "`a | b`, for integers or bools."), "bitwise_or")
bitwise_xor = GraphOperator(_binary("xor", "`a ^ b`, for integers or bools."), "bitwise_xor")
bitwise_not = GraphOperator(_unary("not", "`~x`, for integers or bools."), "bitwise_not")
shift_left = GraphOperator(_binary("shift_left", "`a << b`."), "shift_left")
shift_right = GraphOperator(_binary("shift_right", "`a >> b`."), "shift_right")

relu = GraphOperator(elementwise.relu)
sigmoid = GraphOperator(elementwise.sigmoid)
tanh = GraphOperator(_unary("tanh", "The hyperbolic tangent."), "tanh")
leaky_relu = GraphOperator(activations.leaky_relu)
elu = GraphOperator(activations.elu)
gelu = GraphOperator(activations.gelu)
hard_sigmoid = GraphOperator(activations.hard_sigmoid)
softplus = GraphOperator(activations.softplus)
mish = GraphOperator(activations.mish)
silu = GraphOperator(activations.silu)
glu = GraphOperator(activations.glu)
swiglu = GraphOperator(activations.swiglu)
geglu = GraphOperator(activations.geglu)
softmax = GraphOperator(reductions.softmax)
log_softmax = GraphOperator(reductions.log_softmax)

reduce_sum = GraphOperator(basics.reduce_sum)
reduce_max = GraphOperator(reductions.reduce_max)
reduce_min = GraphOperator(reductions.reduce_min)
mean = GraphOperator(reductions.mean)
argmax = GraphOperator(basics.argmax)
argmin = GraphOperator(basics.argmin)
cumsum = GraphOperator(basics.cumsum)
argsort = GraphOperator(reductions.argsort)
top_k = GraphOperator(basics.top_k)
nonzero = GraphOperator(basics.nonzero)

reshape = GraphOperator(basics.reshape)
transpose = GraphOperator(views.transpose)
move_axis = GraphOperator(views.move_axis)
squeeze = GraphOperator(views.squeeze)
unsqueeze = GraphOperator(views.unsqueeze)
broadcast_to = GraphOperator(basics.broadcast_to)
flip = GraphOperator(views.flip)
pad = GraphOperator(views.pad)
tile = GraphOperator(padding.tile)
concat = GraphOperator(basics.concat)
stack = GraphOperator(views.stack)
split = GraphOperator(basics.split)
subscript = GraphOperator(basics.subscript)
gather = GraphOperator(basics.gather)
gather_along_axis = GraphOperator(basics.gather_along_axis)
scatter_along_axis = GraphOperator(basics.scatter_along_axis)
shape = GraphOperator(basics.shape)
arange = GraphOperator(basics.arange)
full = GraphOperator(basics.full)

matmul = GraphOperator(products.matmul)
linear = GraphOperator(projections.linear, fixed=["weight", "bias"])
embedding = GraphOperator(projections.embedding, fixed=["weight"])
einsum = GraphOperator(_einsum)
convolution = GraphOperator(layers.convolution, fixed=["weight", "bias"])
transposed_convolution = GraphOperator(layers.transposed_convolution, fixed=["weight", "bias"])
max_pool = GraphOperator(layers.max_pool)
average_pool = GraphOperator(layers.average_pool)
interpolate = GraphOperator(layers.interpolate)

standardize = GraphOperator(reductions.standardize)
batch_norm = GraphOperator(layers.batch_norm)
layer_norm = GraphOperator(normalization.layer_norm)
rms_norm = GraphOperator(normalization.rms_norm)

attention = GraphOperator(heads.attention)
split_heads = GraphOperator(heads.split_heads)
merge_heads = GraphOperator(heads.merge_heads)
rotary_embedding = GraphOperator(heads.rotary_embedding)
rotary_tables = GraphOperator(heads.rotary_tables)
write_cache = GraphOperator(paging.write_cache)
paged_attention = GraphOperator(paging.paged_attention)
sample = GraphOperator(decoding.sample)

LIBRARY = {name: each for name, each in globals().items() if isinstance(each, GraphOperator)}
_OTHERS = (
    "GraphOperator",
    "QuantizedWeights",
    "Spec",
    "quantize_weights",
    "engine_cache",
    "for_loop",
    "graph",
    "if_else",
    "while_loop",
)


def __dir__() -> list[str]:
    return sorted([*LIBRARY, *_OTHERS])


operators.install(Value, {name: each.function for name, each in LIBRARY.items()})
