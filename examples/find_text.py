"""Find each line of text in a video, tell whether it is upside down, and draw the result.

    python -m examples.find_text OUTPUT.mp4 [--video INPUT.mp4] [--lines boxes.jsonl]

It needs the `examples` extra. The first run downloads PaddleOCR's detector and its classifier of
direction. Without --video it makes a short clip to work on.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np

import firesteel as fs
from benchmarks import models

GREEN, RED = (0, 170, 0), (230, 0, 0)
# Both models take BGR from -1 to 1.
DETECTED = fs.ImageInput(size=(384, 640), fit="letterbox", channels="bgr", mean=0.5, std=0.5)
CLASSIFIED = fs.ImageInput(size=(48, 192), channels="bgr", mean=0.5, std=0.5)

Outputs = dict[str, np.ndarray]


def sample_frame(n: int) -> np.ndarray:
    """Two lines drift across the frame, the lower one upside down."""
    frame = np.full((720, 1280, 3), 235, np.uint8)
    for text in ("Handle with care", "This side up"):
        frame = frame[::-1, ::-1].copy()
        cv2.putText(frame, text, (200 + 10 * n, 220), cv2.FONT_HERSHEY_DUPLEX, 2.5, (30, 30, 60), 5)
    return frame


def text_boxes(pair: tuple[fs.Picture, Outputs]) -> np.ndarray:
    """The detector marks the core of each line, which is then grown to the whole of it."""
    frame, (chances,) = pair[0], pair[1].values()
    _, _, regions, _ = cv2.connectedComponentsWithStats((chances[0, 0] > 0.3).astype(np.uint8))
    left, top, width, height, area = regions[1:].T
    margin = 0.8 * width * height / (width + height)
    boxes = np.stack([left - margin, top - margin, left + width + margin, top + height + margin], 1)
    return DETECTED.picture_boxes(boxes[area > 16], frame.height, frame.width)


def is_upside_down(outputs: Outputs) -> bool:
    (chances,) = outputs.values()
    return bool(chances.argmax())


def draw(found: tuple[fs.Picture, np.ndarray, list[bool]]) -> np.ndarray:
    frame, boxes, answers = found
    canvas = fs.pipeline.to_rgb(frame)
    for box, is_turned in zip(boxes.round().astype(int).tolist(), answers, strict=True):
        text, colour = ("upside down", RED) if is_turned else ("upright", GREEN)
        cv2.rectangle(canvas, box[:2], box[2:], colour, 4)
        cv2.putText(canvas, text, (box[0], box[1] - 10), cv2.FONT_HERSHEY_SIMPLEX, 0.8, colour, 2)
    return canvas


def annotate(video: Path, output: Path, lines: Path | None) -> fs.pipeline.Report:
    rate = fs.pipeline.frame_rate(video)
    detector = fs.build(models.fetch("ppocr_det"), images=DETECTED)
    classifier = fs.build(models.fetch("ppocr_cls"), images=CLASSIFIED)

    frames = fs.pipeline.video(video)
    boxes = fs.pipeline.join(frames, frames.infer(detector, name="detect")).map(text_boxes)
    regions = fs.pipeline.join(frames, boxes).crop()
    outputs = regions.batch(16).infer(classifier, name="classify").unbatch()
    answers = outputs.map(is_upside_down).gather()
    ends = [fs.pipeline.join(frames, boxes, answers).map(draw).write_video(output, rate)]
    if lines:
        ends.append(fs.pipeline.join(boxes, answers).write_lines(lines))
    return fs.pipeline.run(*ends, progress=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--video", type=Path)
    parser.add_argument("--lines", type=Path, help="also write each frame's boxes as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if (video := arguments.video) is None:
            video = Path(folder, "sample.mp4")
            fs.pipeline.items(range(24)).map(sample_frame).write_video(video, 12).run()
        print(annotate(video, arguments.output, arguments.lines))


if __name__ == "__main__":
    try:
        main()
    except fs.Error as error:
        raise SystemExit(error) from None
