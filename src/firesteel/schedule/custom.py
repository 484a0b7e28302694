"""The launch of a custom operator. Nothing fuses with it, and it may have several results."""

from firesteel import dtypes, symbolic
from firesteel.graph import Node, terms
from firesteel.schedule.plan import Kernel, Launch, Strided
from firesteel.schedule.storage import Storage


def launch(node: Node, storage: Storage) -> Launch:
    results = [storage.written_dense(value) for value in node.outputs]
    inputs = [storage.contiguous(value) for value in node.inputs]
    buffers = tuple(dict.fromkeys([*results, *inputs]))
    operands = []
    for value, buffer in zip((*node.inputs, *node.outputs), [*inputs, *results], strict=True):
        strides = tuple(symbolic.product(value.shape[axis + 1 :]) for axis in range(value.rank))
        operands.append(Strided(buffers.index(buffer), value.dtype, value.shape, 0, strides))
    nothing = terms.constant(False, dtypes.BOOL)
    kernel = Kernel((), (), nothing, nothing, primitive=node.primitive, operands=tuple(operands))
    return Launch(kernel, buffers, (node.source,), written=len(results))
