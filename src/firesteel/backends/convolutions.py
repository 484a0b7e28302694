"""Forms of convolution that every back end lowers alike."""

from firesteel import ops, symbolic
from firesteel.graph import Value
from firesteel.graph.products import Conv


def depthwise(conv: Conv, x: Value, w: Value) -> Value:
    """A sum over each window, as pooling is."""
    rank = len(conv.windows)
    patches = ops.windows(x, conv.windows)
    shape = (x.shape[0], w.shape[0], *patches.shape[2:])
    sample, filter, *rest = symbolic.axes(shape)
    patches = ops.view(patches, shape, (sample, filter // (w.shape[0] // conv.groups), *rest))
    by_tap = ops.move_axis(ops.squeeze(w, 1), 0, -1)
    weights = ops.view(by_tap, shape, (*rest[rank:], filter))
    return ops.reduce_sum(patches * weights, range(-rank, 0))
