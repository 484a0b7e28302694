"""Check that each model builds with no host operator, and matches ONNX Runtime at several sizes.

    python -m benchmarks.agreement [NAME ...] [--also FOLDER_OR_FILE ...]

The names are those of `benchmarks.models`, all by default. `--also` adds other ONNX files, and
`--only` leaves the named ones out. The inputs of MODEL.onnx are the files MODEL.*.npz beside it,
or else made up. Nothing is pinned, and one engine serves every size.

Some models amplify rounding past the tolerance. Where that is missed, ONNX Runtime runs again
with its optimizer off and the last bit of its weights changed at random, and the table shows how
far that moves its own answer. A difference of that order is "unstable": it neither shows a fault
nor rules one out.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

import firesteel as fs
from benchmarks import models, peers
from firesteel.cli import free_sizes, samples

TOLERANCE = 1e-4
# Runtimes round to 16 bits at different points, and each rounding costs 5e-4.
HALF_TOLERANCE = 1e-2
# A long sum rounds at every step, and so errs by several times what a last bit of its terms does.
NOISE_MARGIN = 10


@dataclass(frozen=True)
class Difference:
    error: float
    noise: float | None = None  # Measured only for an error that misses the tolerance.

    def __str__(self) -> str:
        return f"{self.error:.1e}" + ("" if self.noise is None else f" (own: {self.noise:.1e})")


@dataclass
class Row:
    model: str
    differences: list[Difference] = field(default_factory=list)  # One for each set of inputs.
    build_seconds: float | None = None
    failure: str = ""

    @property
    def verdict(self) -> str:
        misses = [each for each in self.differences if each.noise is not None]
        if self.failure or not all(each.error < NOISE_MARGIN * each.noise for each in misses):
            return "fails"
        return "unstable" if misses else "agrees"

    def __str__(self) -> str:
        cells = [
            self.model,
            f"{self.verdict} {self.failure}".strip(),
            ", ".join(map(str, self.differences)),
            "" if self.build_seconds is None else f"{self.build_seconds:.1f}",
        ]
        return f"| {' | '.join(cells)} |"


def benchmark_inputs(name: str) -> list[models.Inputs]:
    """The inputs that a model is timed on, and others of different sizes cut from the first."""
    cases = [make() for make in models.MODELS[name].cases.values()]
    first = cases[0]
    key, x = next(iter(first.items()))
    pair = np.concatenate([x, x[..., ::-1]])
    match name:
        case "ppocr_det":
            others = [{key: pair[..., :96, :160]}, {key: x[..., :32, :64]}]
        case "ppocr_rec":
            others = [{key: pair[..., :133]}, {key: x[..., :32]}]
        case "piper":
            others = [{key: x[:, :n], "input_lengths": np.array([n])} for n in (3, 28)]
        case "silero_vad":
            state = np.random.default_rng(0).uniform(-1, 1, (2, 2, 128)).astype(np.float32)
            others = [{key: pair, "state": state}, {key: x[:, ::2], "sr": np.array(8000)}]
        case _:
            others = [{key: pair}] if len(first) == 1 else []
    return cases + [first | other for other in others]


def file_inputs(path: Path, engine: fs.Engine) -> list[models.Inputs]:
    if files := sorted(path.parent.glob(f"{path.stem}.*.npz")):
        return [dict(np.load(file)) for file in files]
    first = samples.sample(engine, [], {}).inputs
    usual = free_sizes.within(engine.inputs, first)
    if not usual:
        return [first]
    halved = {name: 2 if n == 1 else n // 2 for name, n in usual.items()}
    # A decoder's cache is empty at first, and its mask covers both the past and the new tokens.
    past = {name: n + 5 for name, n in halved.items() if name.startswith(("past", "total"))}
    return [first, samples.sample(engine, [], halved | past).inputs]


def rounding_noise(path: Path, inputs: models.Inputs, expected: Sequence[np.ndarray]) -> float:
    """How far ONNX Runtime's outputs move with other kernels and other last bits of weights."""
    import onnxruntime

    model, random = onnx.load(path), np.random.default_rng(0)
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for tensor in [*model.graph.initializer, *constants]:
        # Scalars and vectors may be exponents, or the scales of a Resize.
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            weights = onnx.numpy_helper.to_array(tensor)
            nudged = np.nextafter(weights, weights * random.integers(0, 3, weights.shape, np.int8))
            tensor.CopyFrom(onnx.numpy_helper.from_array(nudged, tensor.name))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3  # Errors only.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    noise = peers.relative_error(session.run(None, inputs), expected)
    return noise if np.isfinite(noise) else 0.0


def compare(engine: fs.Engine, path: Path, inputs: models.Inputs) -> Difference:
    expected = peers.load_onnxruntime(path, inputs, threads=1)()
    error = peers.relative_error(list(engine.run(inputs).values()), expected)
    is_half = any(spec.dtype == np.float16 for spec in engine.outputs)
    if error < (HALF_TOLERANCE if is_half else TOLERANCE):
        return Difference(error)
    return Difference(error, rounding_noise(path, inputs, expected))


def check(row: Row, path: Path, cases: Sequence[models.Inputs]) -> Row:
    try:
        start = time.perf_counter()
        engine = fs.build(path, options={"host_operators": False})
        row.build_seconds = time.perf_counter() - start
        for inputs in cases or file_inputs(path, engine):
            row.differences.append(compare(engine, path, inputs))
    except Exception as error:
        row.failure = _one_line(error)
    return row


def check_apart(name: str, path: Path, cases: Sequence[models.Inputs] = ()) -> Row:
    """Check in a fresh process, so that a crash costs that model alone."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(check, Row(name), path, cases).result()
    except Exception as error:
        return Row(name, failure=_one_line(error))


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def rows(names: Sequence[str], source: Path | None, files: Sequence[Path]) -> Iterator[Row]:
    for name in names:
        try:
            yield check_apart(name, models.fetch(name, source), benchmark_inputs(name))
        except models.UnavailableError as error:
            print(f"{name}: skipped: {error}", file=sys.stderr)
    for file in files:
        yield check_apart(file.name, file)


def _model_files(text: str) -> list[Path]:
    path = Path(text)
    files = [path] if path.is_file() else sorted(path.glob("*.onnx"))
    if not files:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a file nor a folder of .onnx files")
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description="Check Firesteel against ONNX Runtime.")
    models.add_arguments(parser)
    paths = {"nargs": "+", "type": _model_files, "default": [], "metavar": "PATH"}
    parser.add_argument("--also", **paths, help="more .onnx files, or folders of them")
    parser.add_argument("--only", **paths, help="the same, in place of the named models")
    arguments = parser.parse_args()
    names = [] if arguments.only else arguments.names
    files = [file for found in arguments.also + arguments.only for file in found]

    print("| Model | Result | Relative error at each size | Build s |\n| --- | --- | --- | ---: |")
    verdicts = []
    for row in rows(names, arguments.source, files):
        print(row, flush=True)
        verdicts.append(row.verdict)
    print(
        f"\n{verdicts.count('agrees')} of {len(verdicts)} agree: each output's largest difference"
        f" is under {TOLERANCE:g} of its largest magnitude ({HALF_TOLERANCE:g} in float16)."
        f" Unstable: {verdicts.count('unstable')}. Failed: {verdicts.count('fails')}."
    )
    sys.exit(1 if "fails" in verdicts else 0)


if __name__ == "__main__":
    main()
