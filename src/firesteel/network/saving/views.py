"""A view as the ONNX operators that it came from, or else as a Gather."""

from collections.abc import Sequence

from firesteel import symbolic
from firesteel.graph.primitives import View
from firesteel.network.saving.writer import Writer
from firesteel.ops.views import broadcast_stride
from firesteel.symbolic import Dim, Shape

# For putting strides in order. Any size but 0 and 1 would do.
_SOME_SIZE = 3


def narrow_view(writer: Writer, view: View, x: str, source: Shape) -> tuple[str, Shape]:
    """A tensor that broadcasts to the view, and its shape, which may lack leading axes."""
    axes = symbolic.axes(view.shape)
    ends = zip(source[::-1], view.index[::-1], view.shape[::-1], axes[::-1], strict=False)
    if len(source) <= len(axes) and all(_broadcasts(*end) for end in ends):
        return x, source
    used = symbolic.symbols(*view.index)
    narrow = tuple(n if axis in used else 1 for n, axis in zip(view.shape, axes, strict=True))
    offset = symbolic.flatten(view.index, source)
    found = _as_slices(writer, view, x, source) or _as_reshape(writer, view, x, source, offset)
    if found is None:
        flat = writer.add("Reshape", x, writer.sizes([-1]))
        return writer.add(
            "Gather", flat, writer.expand(writer.grid(offset, view.shape), narrow)
        ), narrow
    x, places = found
    if places != sorted(places):
        x = writer.add("Transpose", x, perm=[places.index(n) for n in sorted(places)])
    x = writer.along("Unsqueeze", x, [n for n in range(len(axes)) if n not in places])
    return x, tuple(n if axis in places else 1 for axis, n in enumerate(view.shape))


def _broadcasts(have: Dim, index: Dim, need: Dim, axis: Dim) -> bool:
    if have in (1, need):
        return have == 1 or index == axis
    return axis != 0 and symbolic.equal(have, 1) != 0 and index == axis * broadcast_stride(have)


def _as_slices(writer: Writer, view: View, x: str, source: Shape) -> tuple[str, list[int]] | None:
    """A tensor, and for each of its axes the one of the view that it is."""
    axes, places, dropped = symbolic.axes(view.shape), list[int](), list[int]()
    cuts: list[Sequence[Dim]] = []
    for n, (index, extent) in enumerate(zip(view.index, source, strict=True)):
        if (form := symbolic.affine(index, axes)) is None:
            return None
        start, strides = form
        moving = [place for place, stride in enumerate(strides) if stride != 0]
        count, step = (view.shape[moving[0]], strides[moving[0]]) if moving else (1, 1)
        if len(moving) > 1 or set(moving) & set(places) or not isinstance(step, int):
            return None
        places += moving
        dropped += [] if moving else [n]
        if (start, count, step) != (0, extent, 1):
            # To ONNX, a negative end counts from the back.
            stop = start + count * step
            stop = symbolic.select(symbolic.at_least(stop, 0), stop, -symbolic.MAX_SIZE - 1)
            cuts.append((start, stop, n, step))
    if cuts:
        x = writer.add("Slice", x, *map(writer.sizes, zip(*cuts, strict=True)))
    return writer.along("Squeeze", x, dropped), places


def _as_reshape(
    writer: Writer, view: View, x: str, source: Shape, offset: Dim
) -> tuple[str, list[int]] | None:
    axes = symbolic.axes(view.shape)
    if (form := symbolic.affine(offset, axes)) is None:
        return None
    start, strides = form
    sizes = dict.fromkeys(symbolic.symbols(*strides), _SOME_SIZE)
    places = [n for n, stride in enumerate(strides) if stride != 0]
    places.sort(key=lambda n: -symbolic.evaluate(strides[n], sizes))
    if places == sorted(places):
        places = [n for n, size in enumerate(view.shape) if n in places or size == 1]
    shape = [view.shape[n] for n in places]
    if start + symbolic.flatten([axes[n] for n in places], shape) != offset:
        return None
    if (count := symbolic.product(shape)) != symbolic.product(source):
        flat = writer.add("Reshape", x, writer.sizes([-1]))
        x = writer.add("Slice", flat, writer.sizes([start]), writer.sizes([start + count]))
    return writer.reshape(x, shape), places
