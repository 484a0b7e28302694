"""What a release writes and every later one must open, and what its users may ask of that.

At each release, `python -m tests.format.release` adds an archive. Never replace an older one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

import firesteel as fs
from firesteel import errors
from firesteel.format import abi, cuda, pictures
from tests.onnx_models import parse

ARCHIVES = Path(__file__).with_name("releases")
TRIPLE = fs.Operator(
    "Triple", domain="local", attributes={"by": 1}, numpy=lambda x, by: x * by, rule=lambda x: x
)


def wave(*shape):
    return np.sin(np.arange(np.prod(shape)) * 0.7).astype(np.float32).reshape(shape)


def numbers():
    """Those that stored code has compiled in."""
    found = {f"error {kind.__name__}": code for code, kind in errors.BY_CODE.items()}
    for words in (abi.Run, cuda.Queue, cuda.Request, cuda.Entry, pictures.Column):
        found |= {f"{words.__name__} {name}": int(x) for name, x in words.__members__.items()}
    for names in (abi.TABLE, abi.LOG_FIELDS, pictures.FORMATS, pictures.MATRICES, pictures.RANGES):
        found |= {f"{name} after {next(iter(names))}": n for n, name in enumerate(names)}
    for module, names in (
        (abi, "PREFIX MAX_DETAILS MAX_THREADS POOL_BYTES CHECK_IN LOG_ENTRIES"),
        (cuda, "SCRATCH COUNTERS QUEUE_WORDS TABLE_PREFIX"),
        (pictures, "COLUMNS"),
    ):
        found |= {name: getattr(module, name) for name in names.split()}
    return found


def write(folder):
    layers = parse(
        """layers (float[n, 3, 6, 6] x) => (y) {
            [conv] c = Conv(x, w)  r = Relu(c)  f = Flatten(r)  [dense] p = MatMul(f, v)
            y = Softmax(p)
        }""",
        w=wave(4, 3, 3, 3),
        v=wave(64, 16) / 8,
    )
    control = parse(
        """control (int64[n] ids, string[m] words) => (y, found, doubled, tripled) {
            g = Gather(table, ids)  found = NonZero(ids)  doubled = StringConcat(words, words)
            trips = ReduceMax<keepdims = 0>(ids)  tripled = local.Triple<by = 3>(g)
            y = Loop(trips, "", g) <body = body (int64 i, bool go, float[n] a) => (bool on, b) {
                on = Identity(go)  b = Add(a, a)
            }>
        }""",
        table=wave(10),
    )
    onnx.save(layers, folder / "layers.onnx")
    cpus = ["x86-64-v3", "aarch64"]
    for name, model, keywords in [
        ("refittable", layers, {"target": cpus, "refittable": True}),
        ("pictures", layers, {"target": cpus, "images": fs.ImageInput(fit="crop")}),
        ("control", control, {"target": cpus, "operators": [TRIPLE]}),
        ("gpu", layers, {"target": "cuda:sm_90"}),
    ]:
        fs.build(model, **keywords).save(folder / f"{name}.engine")
    calibrator = fs.Calibrator([wave(8, 3, 6, 6)], cache=folder / "calibration.json")
    fs.build(layers, precision="int8", calibration=calibrator)
    (folder / "numbers.json").write_text(json.dumps(numbers()))


def refusal(call, *arguments):
    try:
        call(*arguments)
    except fs.Error as error:
        return repr(error)
    return "nothing was refused"


def answers(folder):
    """Pairs of a name and an array or a text."""
    engine, x = fs.load(folder / "refittable.engine", threads=2), wave(2000, 3, 6, 6)
    yield (
        "ends",
        repr([engine.inputs, engine.outputs, engine.infer_shapes(x), list(engine.weights)]),
    )
    workspace = np.empty(engine.workspace_size(x), np.uint8)
    with fs.Profiler() as profiler:
        yield "run", engine.run(x, workspace=workspace)["y"][::100]
    yield (
        "profile",
        repr(sorted((row.name, row.calls, row.operations) for row in profiler.layers())),
    )
    yield "wrong size", refusal(engine.run, wave(1, 3, 6, 7))
    yield "batches", repr(fs.Batcher(engine).independent)
    engine.refit({"v": wave(16, 64).T})
    yield "refit from arrays", engine.submit(x[:3]).result()["y"]
    engine.refit(folder / "layers.onnx")
    yield "refit from ONNX", engine.run(x[:3])["y"]

    frame = (127 * wave(18, 20, 3) + 127).astype(np.uint8)
    yuv = fs.Picture(frame[..., 0], "nv12", matrix="bt709").crop((2, 2, 15, 11))
    yield "pictures", fs.load(folder / "pictures.engine").run([frame, yuv])["y"]

    engine = fs.load(folder / "control.engine", operators=[TRIPLE])
    for name, output in engine.run({"ids": [3, 0, 2], "words": ["a", "é"]}).items():
        yield f"control {name}", repr(output.tolist()) if output.dtype.hasobject else output
    yield "bad index", refusal(engine.run, {"ids": [10], "words": []})


def main():
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        np.savez(folder / "answers.npz", **dict(answers(folder)))
        if (ARCHIVES / f"{fs.__version__}.zip").exists():
            raise SystemExit(f"{fs.__version__} has its archive, which must stay as it is")
        shutil.make_archive(ARCHIVES / fs.__version__, "zip", folder)


if __name__ == "__main__":
    main()
