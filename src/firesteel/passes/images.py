"""Put the preprocessing of pictures in front of a network."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from firesteel import dtypes, ops, symbolic
from firesteel.errors import InputError, OptionError, ShapeError
from firesteel.format.image_input import ImageInput
from firesteel.format.manifest import Batching, PictureSpec
from firesteel.format.pictures import COLUMNS, FORMATS, MAX_SIDE, native_names
from firesteel.graph import (
    Graph,
    Network,
    Node,
    Source,
    Value,
    builder,
    building,
    emit_all,
    layer,
    rewrite,
)
from firesteel.graph.control import Bind
from firesteel.graph.primitives import View
from firesteel.ops import pictures
from firesteel.ops.resize import from_float
from firesteel.passes import batching
from firesteel.symbolic import Dim

_CHANNELS = (3, 1)


@dataclass(repr=False)
class WithPictures(Network):
    """Its graph takes the native inputs of each picture."""

    pictures: tuple[PictureSpec, ...] = ()
    plain: Graph = field(default_factory=Graph)  # It has one input for each that users give.


def picture_specs(network: Network) -> tuple[PictureSpec, ...]:
    return network.pictures if isinstance(network, WithPictures) else ()


def batchings(network: Network, refittable: bool) -> tuple[Batching, ...]:
    """The proved ways to batch, in which a picture input's rows are its pictures."""
    if not isinstance(network, WithPictures):
        return batching.batchings(network.graph, refittable)
    names = [x.name for x in network.plain.inputs]
    wanted = {names.index(x.name): (x.image.layout or "").find("n") for x in network.pictures}
    proved = batching.batchings(network.plain, refittable)
    return tuple(way for way in proved if all(way.inputs[n] == axis for n, axis in wanted.items()))


def pinned_shapes(network: Network, images: Any, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """If an `ImageInput` fixes a free side, `shapes` for reading the model again with it fixed."""
    pinned = {}
    for x, image in _settled(network, images).items():
        sizes, layout = _sizes(x, image.layout), image.layout or ""
        if image.size and (sizes["h"], sizes["w"]) != image.size:
            given = dict(zip(layout, shapes.get(x.name, [None] * x.rank), strict=True))
            pinned[x.name] = list((given | dict(zip("hw", image.size, strict=True))).values())
    return {**shapes, **pinned} if pinned else {}


def attach(network: Network, images: Any) -> WithPictures:
    chosen, old = _settled(network, images), network.graph
    defined = {n for x in old.inputs if x not in chosen for n in x.shape}
    with building(Graph(outputs=old.outputs)) as graph:
        for x in old.inputs:
            if x not in chosen:
                graph.inputs.append(x)
                continue
            with layer(source := Source(operator=f"picture {x.name!r}")):
                y = _preprocessed(x, chosen[x], graph, defined)
            # The model's nodes go on reading `x`, until the rewrite drops this view.
            graph.nodes.append(Node(View(x.shape, symbolic.axes(x.shape)), (y,), source, (x,)))
    graph.nodes += old.nodes
    names = [x.name for x in graph.inputs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"the model has an input {twice[0]!r}, and a picture needs that name")
    specs = tuple(_spec(x, image) for x, image in chosen.items())
    about = network.output_names, network.metadata, network.origin
    return WithPictures(rewrite(graph, []), *about, pictures=specs, plain=old)


def _settled(network: Network, images: Any) -> dict[Value, ImageInput]:
    """Each picture input's settings, with those that follow from the model filled in."""
    inputs = {x.name: x for x in network.graph.inputs}
    if isinstance(images, ImageInput):
        ranked = [name for name, x in inputs.items() if x.rank == 4] or list(inputs)
        if len(ranked) != 1:
            raise OptionError(f"say by name which of the inputs {list(inputs)} takes pictures")
        images = {ranked[0]: images}
    is_mapping = isinstance(images, Mapping)
    if not (is_mapping and all(isinstance(image, ImageInput) for image in images.values())):
        raise OptionError(f"`images` maps names of inputs to an ImageInput each, unlike {images!r}")
    # In TensorFlow, `x` and `x:0` are one tensor.
    named = {f"{name}:0": x for name, x in inputs.items()}
    named |= {name.removesuffix(":0"): x for name, x in inputs.items()} | inputs
    if unknown := [name for name in images if name not in named]:
        raise InputError(f"`images` names {unknown[0]!r}, but the inputs are {list(inputs)}")
    return {named[name]: _completed(named[name], image) for name, image in images.items()}


def _completed(x: Value, image: ImageInput) -> ImageInput:
    what, is_float = f"input {x.name!r} ({x})", dtypes.is_float(x.dtype)
    if not (is_float or dtypes.is_integer(x.dtype)):
        raise InputError(f"{what} is not numbers, so it cannot take pictures")
    fitting = [
        layout
        for layout in ([image.layout] if image.layout else ["nchw", "nhwc", "chw", "hwc", "hw"])
        if len(layout) == x.rank and _sizes(x, layout)["c"] in _CHANNELS
    ]
    if not fitting:
        raise ShapeError(
            f"{what} cannot take pictures as {image.layout or 'nchw, nhwc, chw, hwc or hw'}, with "
            "1 or 3 channels. Give its `layout`, or fix its free sizes with `shapes`"
        )
    sizes = _sizes(x, fitting[0])
    own = sizes["h"], sizes["w"]
    fixed = [n for n in own if isinstance(n, int)]
    size = image.size or (own if len(fixed) == 2 else None)
    if size is None and (fixed or image.fit != "stretch"):
        raise OptionError(f"{what} has a free height or width. Give a `size` to fit pictures to")
    if any(isinstance(n, int) and n != m for n, m in zip(own, size or (), strict=False)):
        raise ShapeError(f"{what} cannot take a height and width of {size}")
    if max(map(len, (image.fill, image.mean, image.std))) > sizes["c"]:
        raise OptionError(f"{what} has one channel, so fill, mean and std are one number each")
    scale = (1 / 255 if is_float else 1) if image.scale is None else image.scale
    return replace(image, layout=fitting[0], size=size, scale=scale)


def _sizes(x: Value, layout: str | None) -> dict[str, Any]:
    return {"n": 1, "c": 1} | dict(zip(layout or "", x.shape, strict=True))


def _preprocessed(x: Value, image: ImageInput, graph: Graph, defined: set[Dim]) -> Value:
    """Add the native inputs that replace `x`. The sizes in `defined` have their values."""
    sizes, layout = _sizes(x, image.layout), image.layout or ""
    largest = sizes["h"], sizes["w"]
    if image.size is not None:
        for own, wanted in zip(largest, image.size, strict=True):
            if isinstance(own, symbolic.Symbol) and own not in defined:
                failure = builder.failure(ShapeError, f"{own} cannot be {wanted}")
                emit_all(Bind(own, failure), ops.constant(wanted, dtypes.INT64))
                defined.add(own)
        largest = (
            symbolic.symbol(f"{x.name}.height", 0, MAX_SIDE, hint=720),
            symbolic.symbol(f"{x.name}.width", 0, MAX_SIDE, hint=1280),
        )
    size = symbolic.symbol(f"{x.name}.bytes", 0, pictures.MAX_BYTES, 1 << 20)
    types = (
        (dtypes.UINT8, (size,)),
        (dtypes.INT64, (sizes["n"], int(COLUMNS))),
        (dtypes.UINT8, (0, *largest)),
    )
    memory, table, extent = (
        Value(*type, name=name) for type, name in zip(types, native_names(x.name), strict=True)
    )
    graph.inputs += [memory, table, extent]
    y = pictures.prepared(
        memory, table, largest, image, image.channels if sizes["c"] == 3 else "gray"
    )
    y = ops.squeeze(y, [n for n, axis in enumerate("nchw") if axis not in layout])
    y = ops.transpose(y, [sorted(layout, key="nchw".index).index(axis) for axis in layout])
    return ops.conform(from_float(y, x.dtype), x.shape, "the picture")


def _spec(x: Value, image: ImageInput) -> PictureSpec:
    """The input as one dense tensor, which is how servers and made-up samples give it."""
    sizes, layout = _sizes(x, image.layout), FORMATS[image.format]
    count = sizes["n"] if isinstance(sizes["n"], int) else str(sizes["n"])
    low, high = symbolic.bounds(sizes["n"])
    shape: list[int | str] = [count, f"{x.name}.height", f"{x.name}.width", layout.steps[0]]
    bounds = [(low, None if high >= symbolic.MAX_SIZE else high), (1, MAX_SIDE), (1, MAX_SIDE)]
    if layout.is_yuv:
        shape[1:], bounds[1:] = [f"{x.name}.rows", shape[2]], [(3, MAX_SIDE), (2, MAX_SIDE)]
    else:
        bounds.append((layout.steps[0], layout.steps[0]))
    return PictureSpec(x.name, dtypes.UINT8, tuple(shape), tuple(bounds), image)
