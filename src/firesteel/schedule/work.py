"""How much a launch has to compute and to move, whatever the algorithm. Profiles compare its time
with what those would take at the machine's limits."""

from firesteel import symbolic
from firesteel.schedule.plan import Buffer, Launch, Step, Strided, extent, touches, volume
from firesteel.symbolic import Dim, Index


def operations(launch: Launch) -> Dim:
    """Multiplications and additions. For a convolution they are those of the direct method."""
    kernel = launch.kernel
    if kernel.primitive is None:
        return volume([*kernel.rows, *kernel.columns]) * sum(
            t.kind == "apply" for t in kernel.terms
        )
    shapes = [x.shape for x in kernel.operands if isinstance(x, Strided)]
    return 2 * kernel.primitive.products(tuple(map(extent, kernel.rows)), *shapes)


def usually_touches(step: Step) -> list[Buffer]:
    if not isinstance(step, Launch) or (primitive := step.kernel.primitive) is None:
        return list(touches(step))
    operands = enumerate(step.kernel.operands)
    rare = {x.slot for n, x in operands if isinstance(x, Strided) and primitive.rarely_reads(n)}
    return [buffer for slot, buffer in enumerate(step.buffers) if slot not in rare]


def traffic(launch: Launch) -> Dim:
    """The bytes of all that it reads and writes, each counted once."""
    kernel = launch.kernel
    sizes: dict[int, Dim] = {}
    for term in kernel.terms:
        if term.kind == "load":
            loops = [loop for loop in term.symbols if isinstance(loop, Index)]
            touched = volume(loops) * term.dtype.itemsize
            sizes[term.detail] = symbolic.minimum(launch.buffers[term.detail].bytes, touched)
    for n, x in enumerate(kernel.operands):
        if isinstance(x, Strided) and kernel.primitive and not kernel.primitive.rarely_reads(n):
            sizes[x.slot] = symbolic.product(x.shape) * x.dtype.itemsize
    return sum(sizes.values())
