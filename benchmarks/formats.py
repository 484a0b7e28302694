"""Check and time models of other formats than ONNX, and print a Markdown table.

    python -m benchmarks.formats [NETWORK ...] [--engines FOLDER]
    python -m benchmarks.formats --files FOLDER

The first writes each network natively in every format, and compares each engine with the one from
ONNX. The second takes every `.prototxt` and `.pb` under a folder, and compares its engine with
OpenCV's `dnn` or with TensorFlow.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

import firesteel as fs
from benchmarks import format_twins, peers

ROUNDS, TURN_SECONDS = 15, 0.08


def timed(runs: Mapping[str, peers.Run], rounds: int, settle: float = 0) -> dict[str, float]:
    """Median ms, from short turns. `settle` is how long each turn runs before it is timed."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            peers.time_calls(run, settle, at_least=1)
            samples[name] += peers.time_calls(run, TURN_SECONDS, at_least=3)
    return {name: statistics.median(ms) for name, ms in samples.items()}


def runner(engine: fs.Engine, x: np.ndarray) -> peers.Run:
    return lambda: list(engine.run([x]).values())


def twin_rows(name: str, engines: Path, threads: int) -> Iterator[str]:
    x = np.random.default_rng(0).standard_normal((1, 3, *[format_twins.SIDE] * 2), np.float32)
    runs = {}
    for title, kind in format_twins.FORMATS.items():
        if not (path := engines / f"{name}-{title}.engine").exists():
            with tempfile.TemporaryDirectory() as folder:
                fs.build(kind().write(format_twins.NETWORKS[name], Path(folder))).save(path)
        given = x.transpose(0, 2, 3, 1).copy() if title == "TensorFlow" else x
        runs[title] = runner(fs.load(path, threads=threads), given)
    ms = timed(runs, ROUNDS)
    for title, run in runs.items():
        error = peers.relative_error(run(), runs["ONNX"]())
        yield f"| {name} | {title} | {ms[title]:.2f} | {ms[title] / ms['ONNX']:.3f} | {error:.0e} |"


def with_opencv(path: Path, threads: int) -> tuple[fs.Engine, np.ndarray, peers.Run]:
    import cv2

    cv2.setNumThreads(threads)
    engine, net = (
        fs.build(path),
        cv2.dnn.readNetFromCaffe(str(path), str(path.with_suffix(".caffemodel"))),
    )
    x = np.random.default_rng(0).uniform(-1, 1, (1, *engine.inputs[0].shape[1:])).astype("f4")
    names = [spec.name for spec in engine.outputs]

    def run() -> list[np.ndarray]:
        net.setInput(x)
        return list(net.forward(names))

    return engine, x, run


def with_tensorflow(path: Path, threads: int) -> tuple[fs.Engine, np.ndarray, peers.Run]:
    """For a graph that takes one picture, of any size. Its first filter gives the channels."""
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
    first = {op.type: op for op in reversed(graph.get_operations())}
    name, channels = first["Placeholder"].outputs[0].name, first["Conv2D"].inputs[1].shape[2]
    engine = fs.build(path, shapes={name: (1, "height", "width", channels)})
    x = np.random.default_rng(0).random((1, 240, 320, channels), np.float32)
    session = v1.Session(graph=graph, config=v1.ConfigProto(intra_op_parallelism_threads=threads))
    call = session.make_callable(
        [graph.as_graph_element(y.name).outputs[0] for y in engine.outputs], [name]
    )
    return engine, x, lambda: call(x)


def file_rows(folder: Path, threads: int) -> Iterator[str]:
    loaders = {"*.prototxt": ("OpenCV", with_opencv), "*.pb": ("TensorFlow", with_tensorflow)}
    for pattern, (peer, load) in loaders.items():
        for path in sorted(folder.rglob(pattern)):
            engine, x, theirs = load(path, threads)
            ours = runner(fs.load(engine.image.data, threads=threads), x)
            error = max(abs(a - b).max() for a, b in zip(ours(), theirs(), strict=True))
            ms = timed({"ours": ours, peer: theirs}, 3, peers.WARM_UP_SECONDS)
            figures = (
                f"{ms['ours']:.3g} | {ms[peer]:.3g} | {ms[peer] / ms['ours']:.1f} | {error:.0e}"
            )
            yield f"| {path.name} | {'×'.join(map(str, x.shape))} | {peer} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("networks", nargs="*", default=list(format_twins.NETWORKS))
    parser.add_argument("--files", type=Path, help="a folder of Caffe and TensorFlow models")
    parser.add_argument("--engines", type=Path, help="keep the networks' engines in this folder")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    print(f"{peers.describe_machine()['CPU']}, {arguments.threads} threads\n")
    if arguments.files:
        print("| Model | Input | Peer | ms | Peer's ms | Peer / Firesteel | Largest difference |")
        print(
            "|---|---|---|---:|---:|---:|---:|",
            *file_rows(arguments.files, arguments.threads),
            sep="\n",
        )
        return
    print("| Network | Format | ms | Over ONNX's | Relative difference |\n|---|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        engines = arguments.engines or Path(scratch)
        engines.mkdir(parents=True, exist_ok=True)
        for name in arguments.networks:
            print(*twin_rows(name, engines, arguments.threads), sep="\n")


if __name__ == "__main__":
    main()
