"""The layers that a prototxt has at test time, from any of Caffe's three syntaxes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from firesteel.errors import LimitError
from firesteel.importers.caffe.text import Message
from firesteel.importers.names import unique

MAX_LAYERS = 20_000
_BLOCKS, _NAMES, _SIZES = Sequence[Message], Sequence[str], Sequence[int]
_NET_FIELDS = [
    "name",
    "input",
    "input_shape",
    "input_dim",
    "force_backward",
    "state",
    "debug_info",
    "layer",
    "layers",
]

# The oldest syntax has short types, and a layer's fields without a section of their own.
_OLDEST_TYPES = {"conv": "Convolution", "pool": "Pooling", "images": "ImageData"}
_OLDEST_SECTIONS = {
    "conv": "convolution_param",
    "im2col": "convolution_param",
    "innerproduct": "inner_product_param",
    "pool": "pooling_param",
    "lrn": "lrn_param",
    "concat": "concat_param",
}
_OLDEST_FIELDS = {"biasterm": "bias_term", "kernelsize": "kernel_size"}
_OLDEST_COMMON = ("name", "type", "blobs_lr", "weight_decay")

_READERS = {"data", "imagedata", "hdf5data", "windowdata", "annotateddata", "videodata"}
_FEEDS = {*_READERS, "input", "memorydata", "dummydata"}
_SOFTMAX_LOSSES = {"softmaxloss", "softmaxwithloss"}
_MEASURES = {
    *("accuracy", "detectionevaluate", "hdf5output", "contrastiveloss", "euclideanloss"),
    *("hingeloss", "infogainloss", "multinomiallogisticloss", "sigmoidcrossentropyloss"),
}


def spelling(kind: str) -> str:
    """What `InnerProduct`, `INNER_PRODUCT` and `innerproduct` have in common."""
    return kind.replace("_", "").lower()


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    block: Message


@dataclass(frozen=True)
class Definition:
    """A net in which every blob is written once. A shape is None if the file gives none."""

    inputs: dict[str, Sequence[int] | None]
    layers: list[Layer]
    outputs: list[str]

    def between(
        self, starts: Collection[str], ends: Collection[str]
    ) -> tuple[list[Layer], set[str]]:
        """The layers that lead from these blobs to those, and every blob on the way."""
        live, needed = set(ends), []
        for layer in reversed(self.layers):
            if any(top in live and top not in starts for top in layer.tops):
                needed.append(layer)
                live.update(layer.bottoms)
        return needed[::-1], live


def define(net: Message) -> Definition:
    if "net" in net.fields or "base_lr" in net.fields:
        raise net.error("this is a solver's file. Give the prototxt of the net itself")
    net.refuse_others(_NET_FIELDS)
    blocks = [*_upgraded(net.get("layers", _BLOCKS, ())), *net.get("layer", _BLOCKS, ())]
    if len(blocks) > MAX_LAYERS:
        raise LimitError(f"the prototxt has more than {MAX_LAYERS} layers")
    inputs, layers, silenced = _net_inputs(net), [], set[str]()
    for block in blocks:
        if not _is_included(block, net.section("state")):
            continue
        layer = _layer(block)
        kind = spelling(layer.type)
        if kind in _FEEDS:
            inputs.update(zip(layer.tops, _fed_shapes(layer, kind), strict=True))
        elif kind in _SOFTMAX_LOSSES:
            tops = layer.tops[-1:] or (layer.name,)
            layers.append(replace(layer, type="Softmax", bottoms=layer.bottoms[:1], tops=tops))
        elif kind == "silence":
            silenced.update(layer.bottoms)
        elif kind not in _MEASURES:
            layers.append(layer)
    layers = _written_once(inputs, layers)
    used = silenced.union(*(layer.bottoms for layer in layers))
    outputs = [top for layer in layers for top in layer.tops if top not in used]
    if not outputs:
        raise net.error("the net has no layer that gives an output at test time")
    return Definition(inputs, layers, outputs)


def _layer(block: Message) -> Layer:
    bottoms, tops = block.get("bottom", _NAMES, ()), block.get("top", _NAMES, ())
    name = block.get("name", str, tops[0] if tops else "")
    if not block.get("type", str) or "" in tops:
        raise block.error(f"layer {name!r} needs a type, and a name for each top")
    return Layer(name, block.get("type", str), bottoms, tops, block)


def _upgraded(blocks: Sequence[Message]) -> Iterator[Message]:
    """The older syntax differs only in spelling. The oldest has a block inside each layer."""
    paddings: dict[str, tuple[list[str], list[int]]] = {}
    for block in blocks:
        if "layer" not in block.fields:
            yield block
            continue
        inner = block.section("layer")
        kind = inner.get("type", str, "")
        fields = {k: v for k, v in block.fields.items() if k != "layer"}
        own = {_OLDEST_FIELDS.get(k, k): v for k, v in inner.fields.items()}
        fields |= {key: own.pop(key) for key in _OLDEST_COMMON if key in own}
        if kind == "padding":
            padding = fields.get("bottom", []), own.get("pad", [])
            paddings.update(dict.fromkeys(block.get("top", _NAMES, ()), padding))
            continue
        if kind in _OLDEST_SECTIONS:
            if kind in ("conv", "pool") and block.get("bottom", str) in paddings:
                fields["bottom"], own["pad"] = paddings[block.get("bottom", str)]
            fields[_OLDEST_SECTIONS[kind]] = [Message(own, inner.line)]
        yield Message(fields | {"type": [_OLDEST_TYPES.get(kind, kind)]}, block.line)


def _is_included(block: Message, state: Message) -> bool:
    level, stages = state.get("level", int, 0), set(state.get("stage", _NAMES, ()))

    def holds(
        *,
        phase: Literal["TRAIN", "TEST"] = "TEST",
        min_level: int = level,
        max_level: int = level,
        stage: Sequence[str] = (),
        not_stage: Sequence[str] = (),
    ) -> bool:
        in_stages = stages.issuperset(stage) and stages.isdisjoint(not_stage)
        return phase == "TEST" and min_level <= level <= max_level and in_stages

    include, exclude = (
        [holds(**rule.keywords(holds)) for rule in block.get(name, _BLOCKS, ())]
        for name in ("include", "exclude")
    )
    return any(include) if include else not any(exclude)


def shape_of(block: Message) -> Sequence[int]:
    block.refuse_others(["dim"])
    return block.get("dim", _SIZES, ())


def _net_inputs(net: Message) -> dict[str, Sequence[int] | None]:
    names, sizes = net.get("input", _NAMES, ()), net.get("input_dim", _SIZES, ())
    shapes = list(map(shape_of, net.get("input_shape", _BLOCKS, ())))
    shapes += [sizes[n : n + 4] for n in range(0, len(sizes), 4)]
    if len(sizes) % 4 or len(shapes) not in (0, len(names)) or "" in names:
        raise net.error("each `input` needs a name, and four `input_dim` or one `input_shape`")
    return dict(zip(names, shapes, strict=True)) if shapes else dict.fromkeys(names)


def _fed_shapes(layer: Layer, kind: str) -> Sequence[Sequence[int] | None]:
    """Only the database knows the shapes of a layer that reads one."""
    count, shapes = len(layer.tops), list[Sequence[int] | None]()
    if kind == "memorydata":
        section = layer.block.section("memory_data_param")
        shape = [section.get(x, int, 0) for x in ("batch_size", "channels", "height", "width")]
        return [shape, *[shape[:1]] * count][:count]
    if kind not in _READERS:
        section = layer.block.section("input_param" if kind == "input" else "dummy_data_param")
        shapes += map(shape_of, section.get("shape", _BLOCKS, ()))
    if len(shapes) not in (0, 1, count):
        raise layer.block.error(f"layer {layer.name!r} has {len(shapes)} shapes for {count} tops")
    return shapes if len(shapes) == count else (shapes or [None]) * count


def _written_once(inputs: Collection[str], layers: Sequence[Layer]) -> list[Layer]:
    """As in Caffe, a blob's name means its last value. An earlier one becomes `blob@layer`."""
    last = {top: n for n, layer in enumerate(layers) for top in layer.tops}
    current, taken, renamed = {name: name for name in inputs}, {*inputs, *last}, []
    for n, layer in enumerate(layers):
        for bottom in layer.bottoms:
            if bottom not in current:
                complaint = f"layer {layer.name!r} reads {bottom!r}, which no layer above it writes"
                raise layer.block.error(complaint)
        bottoms = tuple(current[bottom] for bottom in layer.bottoms)
        for top in layer.tops:
            if layer.tops.count(top) > 1 or (top in current and top not in layer.bottoms):
                raise layer.block.error(f"layer {layer.name!r} writes {top!r}, which exists")
            is_last = last[top] == n and top not in inputs
            current[top] = top if is_last else unique(f"{top}@{layer.name}", taken)
        renamed.append(
            replace(layer, bottoms=bottoms, tops=tuple(map(current.__getitem__, layer.tops)))
        )
    return renamed
