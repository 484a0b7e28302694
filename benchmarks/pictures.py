"""From 1080p JPEG files and video to resnet18's labels, against loops around ONNX Runtime.

    python -m benchmarks.pictures --photos FOLDER

Each photo of the folder becomes a 1080p JPEG, and some become a clip. These are cached beside the
models. The contenders take turns, each round on another third of the files, and a figure is the
median of the rounds. Starting and draining a pipeline or a thread pool is part of each turn.
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

import firesteel as fs
from benchmarks import models
from firesteel import pipeline

WIDTH, HEIGHT, SHORTER, SIDE = 1920, 1080, 256, 224
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
THREADS, BATCH, ROUNDS = 2, 4, 3
SCENES, SCENE_FRAMES = 12, 8
OURS = "Firesteel"
IMAGE = fs.ImageInput(fit="crop", shorter=SHORTER, mean=MEAN, std=STD)

Contender = Callable[[Sequence[Path]], list[int]]


def full_hd(path: Path, grain: np.ndarray) -> np.ndarray:
    """A photo at this height, mirrored out to the width. One that was enlarged gets a sensor's
    grain, or its file would be several times smaller and faster to decode than a camera's."""
    photo = pipeline.decode(path).array()
    width = max(round(photo.shape[1] * HEIGHT / len(photo)), 1)
    is_small = len(photo) < HEIGHT
    rgb = cv2.resize(
        photo, (width, HEIGHT), None, 0, 0, cv2.INTER_CUBIC if is_small else cv2.INTER_AREA
    )
    extra = max(WIDTH - width + 1, 0) // 2
    rgb = cv2.copyMakeBorder(rgb, 0, 0, extra, extra, cv2.BORDER_REFLECT)
    rgb = rgb[:, (rgb.shape[1] - WIDTH) // 2 :][:, :WIDTH]
    return cv2.add(rgb, grain, dtype=cv2.CV_8U) if is_small else rgb


def prepare(photos: Path, cache: Path) -> tuple[list[Path], Path]:
    sources = [item.value for item in pipeline.files(photos)]
    key = hashlib.sha256(repr([(x.name, x.stat().st_size) for x in sources]).encode()).hexdigest()
    folder = cache / f"pictures-{key[:12]}"
    if not folder.exists():
        noise = np.random.default_rng(0).normal(0, 3, (HEIGHT, WIDTH + SCENE_FRAMES * 4, 1))
        grain = noise.round().astype(np.int8).repeat(3, 2)
        stills = pipeline.items(sources).map(partial(full_hd, grain=grain[:, :WIDTH].copy()))
        scenes = pipeline.items(sources[:: max(len(sources) // SCENES, 1)][:SCENES])

        def panning(path: Path) -> Iterator[np.ndarray]:
            still = full_hd(path, grain[:, :WIDTH].copy())
            return (np.roll(still, 4 * n, 1) for n in range(SCENE_FRAMES))

        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "new")
            stills.encode(90).write(draft).run()
            scenes.split(panning).write_video(draft / "clip.mp4", 30).run()
            draft.rename(folder)
    return sorted(folder.glob("*.jpg"), key=lambda x: int(x.stem)), folder / "clip.mp4"


def window(width: int, height: int) -> tuple[tuple[int, int], int, int]:
    """Torchvision's Resize and CenterCrop, for a wide picture: the size, the left and the top."""
    wide = SHORTER * width // height
    return (wide, SHORTER), round((wide - SIDE) / 2), (SHORTER - SIDE) // 2


def by_pillow(image: Image.Image) -> np.ndarray:
    size, left, top = window(*image.size)
    small = image.resize(size, Image.Resampling.BILINEAR).crop((left, top, left + SIDE, top + SIDE))
    planes = np.asarray(small).transpose(2, 0, 1).astype(np.float32, order="C")
    return ((planes / 255 - MEAN[:, None, None]) / STD[:, None, None])[None]


def by_opencv(bgr: np.ndarray) -> np.ndarray:
    size, left, top = window(bgr.shape[1], bgr.shape[0])
    small = cv2.resize(bgr, size)[top : top + SIDE, left : left + SIDE]
    return (
        cv2.dnn.blobFromImage(small, 1 / 255, mean=(255 * MEAN).tolist(), swapRB=True)
        / STD[:, None, None]
    )


def open_pillow(path: Path, drafts: bool) -> np.ndarray:
    with Image.open(path) as image:
        if drafts:
            image.draft("RGB", window(*image.size)[0])
        return by_pillow(image)


def opencv_frames(path: Path) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    while (frame := capture.read()[1]) is not None:
        yield frame


def av_frames(path: Path) -> Iterator[av.VideoFrame]:
    with av.open(str(path)) as file:
        yield from file.decode(video=0)


def peers(model: Path) -> tuple[dict[str, Contender], dict[str, Contender]]:
    """A thread for each core, each with a batch of its own, is the fastest use of the session."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    cv2.setNumThreads(1)

    def loop(preprocess: Callable[..., np.ndarray], sources: Iterable[object]) -> list[int]:
        def label(batch: list[object]) -> list[int]:
            pixels = np.concatenate(list(map(preprocess, batch)))
            return session.run(None, {"pixel_values": pixels})[0].argmax(1).tolist()

        labels, pending, remaining = [], deque(), iter(sources)
        with ThreadPoolExecutor(THREADS) as pool:
            while batch := list(islice(remaining, BATCH)):
                pending.append(pool.submit(label, batch))
                if len(pending) > THREADS:
                    labels += pending.popleft().result()
        return labels + [x for future in pending for x in future.result()]

    reduced = cv2.IMREAD_REDUCED_COLOR_4
    files = {
        "Pillow": partial(loop, partial(open_pillow, drafts=False)),
        "Pillow, draft mode": partial(loop, partial(open_pillow, drafts=True)),
        "OpenCV": partial(loop, lambda path: by_opencv(cv2.imread(str(path)))),
        "OpenCV, reduced": partial(loop, lambda path: by_opencv(cv2.imread(str(path), reduced))),
    }
    video = {
        "PyAV and Pillow": lambda x: loop(lambda frame: by_pillow(frame.to_image()), av_frames(*x)),
        "OpenCV": lambda x: loop(by_opencv, opencv_frames(*x)),
    }
    return files, video


def classify(pictures: pipeline.Flow, engine: fs.Engine) -> list[int]:
    answers = pictures.batch(BATCH).infer(engine, workers=THREADS).unbatch()
    return [int(item.value["logits"].argmax()) for item in answers]


def race(
    title: str,
    contenders: dict[str, Contender],
    rounds: Sequence[Sequence[Path]],
    warm_up: Callable[[str], object],
) -> None:
    rates = {name: [] for name in contenders}
    labels = {name: [] for name in contenders}
    for paths in rounds:
        for name, contender in contenders.items():
            warm_up(name)
            start = time.perf_counter()
            found = contender(paths)
            rates[name].append(len(found) / (time.perf_counter() - start))
            labels[name] += found
    print(f"\n| {title} | A second | {OURS}'s gain | Same label as {OURS} |\n|---|--:|--:|--:|")
    for name, own in rates.items():
        gain = statistics.median(np.divide(rates[OURS], own))
        same = np.mean(np.equal(labels[name], labels[OURS]))
        print(f"| {name} | {statistics.median(own):.1f} | {gain:.2f} | {same:.1%} |", flush=True)


def preprocessing(path: Path) -> None:
    """One decoded picture to the model's input, on one thread."""
    rgb = pipeline.decode(path).array()
    whole, i420 = Image.fromarray(rgb), cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    network = fs.Network()
    network.output("y", network.input("x", "float32", (1, 3, SIDE, SIDE)))
    pillow, opencv = (
        fs.load(fs.build(network, images=replace(IMAGE, like=like)), threads=1).run
        for like in ("pillow", "opencv")
    )
    yuv = fs.Picture(i420, "i420")
    cases = {
        "RGB, like Pillow": (lambda: pillow(rgb), lambda: by_pillow(whole)),
        "BGR, like OpenCV": (lambda: opencv(fs.Picture(rgb, "bgr")), lambda: by_opencv(rgb)),
        "I420, like OpenCV": (
            lambda: opencv(yuv),
            lambda: by_opencv(cv2.cvtColor(i420, cv2.COLOR_YUV2BGR_I420)),
        ),
        "I420 to RGB at full size, against OpenCV": (
            lambda: pipeline.to_rgb(yuv),
            lambda: cv2.cvtColor(i420, cv2.COLOR_YUV2RGB_I420),
        ),
    }
    print(f"\n| Preprocessing | {OURS}, ms | That library, ms | Gain |\n|---|--:|--:|--:|")
    for name, pair in cases.items():
        ours, theirs = (statistics.median(timeit.repeat(f, number=1, repeat=21)) for f in pair)
        print(f"| {name} | {1e3 * ours:.2f} | {1e3 * theirs:.2f} | {theirs / ours:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photos", type=Path, required=True, metavar="FOLDER", help="real photos")
    parser.add_argument("--count", type=int, default=432, help="the most photos to time")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    model = models.fetch("resnet18")
    files, clip = prepare(arguments.photos, model.parent)
    files = files[: arguments.count]
    engine = fs.build(model, images=IMAGE, shapes={"pixel_values": (BATCH, 3, SIDE, SIDE)})
    for_files, for_video = peers(model)
    size = statistics.mean(path.stat().st_size for path in files)
    print(f"{len(files)} files of {size / 1e3:.0f} kB, and a clip of {clip.stat().st_size:,} bytes")

    def from_files(paths: Sequence[Path]) -> list[int]:
        return classify(pipeline.files(paths).decode(workers=THREADS, shrink_for=engine), engine)

    for_files = {OURS: from_files} | for_files

    def warm_up(name: str) -> None:
        """Each turn begins with both threads through the model, whose weights have lain idle."""
        for_files.get(name, for_files["OpenCV"])(files[: THREADS * BATCH])

    race(
        "JPEG files",
        for_files,
        [part for n in range(ROUNDS) if (part := files[n::ROUNDS])],
        warm_up,
    )
    ours = {OURS: lambda paths: classify(pipeline.video(paths, threads=1), engine)}
    race("Frames", ours | for_video, [[clip]] * ROUNDS, warm_up)
    preprocessing(files[0])


if __name__ == "__main__":
    main()
