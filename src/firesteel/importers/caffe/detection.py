"""The layers that SSD adds to find boxes. A box is `(left, top, right, bottom)`, from 0 to 1."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from firesteel.importers.caffe.registry import layer
from firesteel.importers.caffe.text import Message
from firesteel.importers.caffe.writer import END, FLOAT, INT64, Tensor, Writer, check, unsupported

_Coding = Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"]
_LOWEST = float(np.finfo(np.float32).min)
_MAX_SETTINGS = 256


def _floats(x: Tensor) -> Tensor:
    return x.then("Cast", to=FLOAT)


def _range(count: Tensor) -> Tensor:
    return count.writer.node("Range", 0, count.reshape(), 1)


def _side_by_side(shape: Tensor, *columns: Tensor) -> Tensor:
    """The columns, each broadcast to `shape`, along the last axis."""
    return shape.writer.node("Concat", *(x.then("Expand", shape) for x in columns), axis=-1)


@layer("PriorBox", section="prior_box_param")
def prior_box(
    net: Writer,
    features: Tensor,
    image: Tensor,
    *,
    min_size: Sequence[float],
    max_size: Sequence[float] = (),
    aspect_ratio: Sequence[float] = (),
    flip: bool = True,
    clip: bool = False,
    variance: Sequence[float] = (0.1,),
    img_size: int = 0,
    img_h: int = 0,
    img_w: int = 0,
    step: float = 0,
    step_h: float = 0,
    step_w: float = 0,
    offset: float = 0.5,
) -> Tensor:
    """`[1, 2, 4 * boxes]`: the boxes of each pixel of `features`, and their variances."""
    check(features.rank == image.rank == 4, "its bottoms must have four axes")
    check(len(variance) in (1, 4), "it takes one variance or four")
    sides = np.array(_prior_sides(min_size, max_size, aspect_ratio, flip))

    def across_and_down(x: Tensor) -> Tensor:
        return _floats(net.vector(x.sizes(3, 4), x.sizes(2, 3)))

    extent, steps = (
        [float(img_w or img_size), float(img_h or img_size)],
        [step_w or step, step_h or step],
    )
    whole = net.constant(extent) if all(extent) else across_and_down(image)
    pitch = net.constant(steps) if all(steps) else whole / across_and_down(features)
    rows, columns = (_floats(_range(features.sizes(n, n + 1))) for n in (2, 3))
    pixels = net.vector(features.sizes(2), 1, 1)
    centres = (_side_by_side(pixels, columns.aligned(1, 4), rows.aligned(0, 4)) + offset) * pitch
    boxes = ((centres - sides / 2) / whole).then("Concat", (centres + sides / 2) / whole, axis=-1)
    boxes = boxes.then("Clip", 0.0, 1.0) if clip else boxes
    variances = net.node("Expand", list(variance), boxes.sizes())
    return boxes.then("Concat", variances, axis=0).reshape(1, 2, boxes.count(0))


def _prior_sides(
    smallest: Sequence[float], largest: Sequence[float], asked: Sequence[float], flip: bool
) -> list[tuple[float, float]]:
    check(len(largest) in (0, len(smallest)), "it takes no max_size, or one for each min_size")
    check(min(*smallest, *largest, *asked, 1) > 0, "its sizes and ratios must be positive")
    check(len(smallest) + len(asked) <= _MAX_SETTINGS, "it has too many sizes and ratios")
    ratios = [1.0]
    for ratio in asked:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sides = list[tuple[float, float]]()
    # SSD drops a size's fraction, so that is what its models were trained with.
    for n, side in enumerate(map(int, smallest)):
        squares = [side, *(math.sqrt(side * int(large)) for large in largest[n : n + 1])]
        sides += zip(squares, squares, strict=True)
        sides += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sides


@layer("DetectionOutput", section="detection_output_param")
def detection_output(
    net: Writer,
    offsets: Tensor,
    confidences: Tensor,
    priors: Tensor,
    image: Tensor | None = None,
    *,
    num_classes: int,
    share_location: bool = True,
    background_label_id: int = 0,
    nms_param: Message | None = None,
    code_type: _Coding = "CORNER",
    variance_encoded_in_target: bool = False,
    keep_top_k: int = -1,
    confidence_threshold: float = _LOWEST,
    clip: bool = False,
    save_output_param: Message | None = None,
    visualize: bool = False,
    visualize_threshold: float = 0,
    save_file: str = "",
) -> Tensor:
    """`[1, 1, detections, 7]`: image, label, score and box, by image, then label, then score."""
    check(0 < num_classes < 2**20 and priors.rank >= 3, "it needs num_classes, and priors last")
    labels = [n for n in range(num_classes) if n != background_label_id]
    check(labels, "it has no class but the background")
    overlap, most = _suppression(**(nms_param or Message()).keywords(_suppression))
    images, count = offsets.count(0, 1), priors.count(2) / 4

    offsets = offsets.reshape(images, count, 1 if share_location else num_classes, 4)
    offsets = offsets if share_location else offsets.then("Gather", labels, axis=2)
    priors = priors.slice(0, 0, 1)
    if not variance_encoded_in_target:
        offsets *= priors.slice(1, 1, 2).reshape(count, 1, 4)
    boxes = _decoded(offsets, priors.slice(1, 0, 1).reshape(count, 1, 4), code_type)
    boxes = boxes.then("Clip", 0.0, 1.0) if clip else boxes
    scores = confidences.reshape(images, count, num_classes).then("Gather", labels, axis=2)
    scores = scores.then("Transpose", perm=[0, 2, 1])

    # Few boxes pass the threshold, so only as many are sorted as the fullest class has.
    passing = (scores > confidence_threshold).then("Cast", to=INT64).reduce("Sum", [2])
    longest = (
        passing.reduce("Max", [0, 1]).reshape(1).then("Clip", 1, max(most, 1) if most >= 0 else END)
    )
    scores, order = net.many(2, "TopK", [scores, longest], {"axis": 2})
    boxes = boxes.then("Transpose", perm=[0, 2, 1, 3])
    boxes = boxes.then("Expand", net.vector(scores.sizes(0, 2), count, 4))
    boxes = boxes.then("GatherND", order.aligned(0, 4), batch_dims=2)
    kept = _survivors(boxes, scores, overlap, confidence_threshold if most else math.inf)
    if keep_top_k >= 0:
        kept = _best_of_each_image(kept, scores, keep_top_k)

    numbers = _floats(_range(images))
    heads = (
        numbers.aligned(0, 4),
        net.constant(np.array(labels, np.float32).reshape(-1, 1, 1)),
        scores.aligned(0, 4),
    )
    rows = _side_by_side(net.vector(scores.sizes(), 1), *heads).then("Concat", boxes, axis=-1)
    found = rows.reshape(scores.count(0), 7).then("Compress", kept.reshape(scores.count(0)), axis=0)
    # With no detection at all, Caffe gives each image one row of -1.
    blanks = numbers.aligned(0, 2).then("Pad", [0, 0, 0, 6], -1.0)
    is_empty = found.sizes(0, 1).then("Equal", [0]).then("Cast", to=INT64)
    return found.then("Concat", blanks.slice(0, 0, images * is_empty), axis=0).then(
        "Unsqueeze", [0, 1]
    )


def _suppression(
    *, nms_threshold: float = 0.3, top_k: int = -1, eta: float = 1
) -> tuple[float, int]:
    if eta != 1:
        raise unsupported("adaptive suppression, with an eta other than 1,")
    return nms_threshold, top_k


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return boxes.slice(-1, 0, 2), boxes.slice(-1, 2, 4)


def _decoded(offsets: Tensor, anchors: Tensor, coding: _Coding) -> Tensor:
    if coding == "CORNER":
        return anchors + offsets
    low, high = _corners(anchors)
    if coding == "CORNER_SIZE":
        return anchors + offsets * (high - low).then("Tile", [1, 1, 2])
    shift, growth = _corners(offsets)
    centres = shift * (high - low) + (low + high) / 2
    halves = growth.then("Exp") * (high - low) / 2
    return (centres - halves).then("Concat", centres + halves, axis=-1)


def _mask(like: Tensor, places: Tensor, operator: str, **attributes: int) -> Tensor:
    """True at these places, in the shape of `like`."""
    net, updates = like.writer, places.sizes(0, -1 if operator == "ScatterND" else None)
    zeros, ones = net.node("Expand", 0.0, like.sizes()), net.node("Expand", 1.0, updates)
    return zeros.then(operator, places, ones, **attributes) > 0


def _survivors(boxes: Tensor, scores: Tensor, overlap: float, threshold: float) -> Tensor:
    """Which of `[images, classes, candidates]` pass the threshold, and are not suppressed."""
    low, high = _corners(boxes.reshape(scores.count(0, 2), scores.sizes(2), 4))
    # ONNX would turn a box that is inside out. To Caffe it is empty.
    proper = low.then("Concat", high.then("Max", low), axis=-1)
    rows = scores.reshape(scores.count(0, 2), 1, scores.sizes(2))
    chosen = proper.then("NonMaxSuppression", rows, scores.sizes(2), [overlap], [threshold])
    return _mask(rows, chosen, "ScatterND").reshape(scores.sizes())


def _best_of_each_image(kept: Tensor, scores: Tensor, most: int) -> Tensor:
    ranked = kept.then("Where", scores, -math.inf).then("Flatten")
    _, best = kept.writer.many(2, "TopK", [ranked, ranked.sizes(1).then("Min", [most])], {})
    return kept & _mask(ranked, best, "ScatterElements", axis=1).reshape(kept.sizes())
