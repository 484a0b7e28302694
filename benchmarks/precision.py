"""Time and score the reduced precisions beside the peers', and print Markdown tables.

    python -m benchmarks.precision [--imagenet FOLDER] [--sst2 FILE] [--only speed,accuracy,halves]

The runtimes take turns as in `benchmarks.peers`. bf16 is timed only on a CPU that has it.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import firesteel as fs
from benchmarks import models, peers
from benchmarks import precision_data as data

PARTS = ("speed", "accuracy", "halves")
_ORT, _OPENVINO_BF16 = "ONNX Runtime", "OpenVINO bf16"
Cells = list[str]


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.threads = arguments, arguments.threads
        self.has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
        self.labelled = {}
        if arguments.imagenet:
            self.labelled["resnet50"] = data.pictures(arguments.imagenet)
        if arguments.sst2:
            self.labelled[data.DISTILBERT] = data.sentences(arguments.sst2)
        # The int8 engines that are timed are those that are scored.
        self.int8 = functools.cache(functools.partial(self.engine, precision="int8"))

    def path(self, name: str) -> Path:
        return data.fetch(name, self.arguments.source)

    def engine(self, name: str, precision: str) -> fs.Engine:
        print(f"{name}: building {precision}", file=sys.stderr)
        path = self.path(name)
        model, inputs = models.MODELS[name], models.inputs(name)
        keywords: dict[str, Any] = {
            "shapes": {key: inputs[key].shape for key in model.pinned_shapes},
            "constants": {key: inputs[key] for key in model.pinned_values},
        }
        if precision == "int8":
            samples = self.labelled[name][0] if name in self.labelled else [(inputs, 0)]
            keywords["calibration"] = [x for x, _ in samples]
        return fs.build(path, precision=precision, **keywords)

    def ours(self, name: str, precision: str) -> peers.Run:
        engine = self.int8(name) if precision == "int8" else self.engine(name, precision)
        return peers.load_firesteel(engine, models.inputs(name), self.threads)

    def expected(self, name: str) -> Sequence[Any]:
        return peers.load_onnxruntime(self.path(name), models.inputs(name), self.threads)()

    def rivals(self, name: str, precision: str) -> dict[str, peers.Run]:
        path, common = self.path(name), (models.inputs(name), self.threads)
        if precision == "bf16":
            return {_OPENVINO_BF16: peers.load_openvino(path, *common, "bf16")}
        kind = "fp32"
        if precision == "int8":
            path, kind = data.quantized(name, "static"), "int8"
        runs = {
            f"{_ORT} {kind}": peers.load_onnxruntime(path, *common),
            f"OpenVINO {kind}": peers.load_openvino(path, *common),
        }
        if precision == "int8" and name == data.DISTILBERT:
            dynamic = data.quantized(name, "dynamic")
            runs[f"{_ORT} dynamic int8"] = peers.load_onnxruntime(dynamic, *common)
        return runs

    def race(self, runs: Mapping[str, peers.Run]) -> dict[str, float]:
        samples: dict[str, list[float]] = {key: [] for key in runs}
        for _ in range(self.arguments.rounds):
            for key, run in runs.items():
                time.sleep(peers.SETTLE_SECONDS)
                peers.time_calls(run, peers.WARM_UP_SECONDS, at_least=1)
                samples[key] += peers.time_calls(run, peers.TURN_SECONDS, at_least=3)
        return {key: statistics.median(ms) for key, ms in samples.items()}

    def speed(self) -> Iterator[Cells]:
        yield ["Model", "Mode", "ms", "Peers, ms", "Faster peer / Firesteel", "Relative error"]
        contests = [("resnet50", "int8", "int8"), (data.DISTILBERT, "int8", "int8")]
        for theirs in ["fp32", "bf16"] if self.has_bf16 else ["fp32"]:
            contests += [("vit_base", "int16", theirs), ("minilm", "int16", theirs)]
        # OpenVINO cannot read silero_vad.
        names = [name for name in self.available(data.SUITE) if name != "silero_vad"]
        contests += [(name, "bf16", "bf16") for name in names if self.has_bf16]
        ratios = []
        for name, precision, theirs in contests:
            rivals, run = self.rivals(name, theirs), self.ours(name, precision)
            expected, ms = self.expected(name), self.race({"": run, **rivals})
            # The benchmark's own input is unlike the data that int8 is calibrated on.
            error = "" if precision == "int8" else f"{peers.relative_error(run(), expected):.1e}"
            if theirs == "bf16":
                error += (
                    f" (OpenVINO {peers.relative_error(rivals[_OPENVINO_BF16](), expected):.1e})"
                )
            own = ms.pop("")
            ratios += [min(ms.values()) / own] if precision == "bf16" else []
            others = ", ".join(f"{key} {time:.4g}" for key, time in ms.items())
            yield [name, precision, f"{own:.4g}", others, f"{min(ms.values()) / own:.2f}", error]
        mean = f"{statistics.geometric_mean(ratios):.2f}" if ratios else "this CPU has no bf16"
        yield ["Geometric mean", "bf16", "", "", mean, ""]

    def accuracy(self) -> Iterator[Cells]:
        yield ["Model", "Calibrated on", "Scored on", "fp32 top-1", "int8 top-1", "Points lost"]
        for name, (calibration, scored) in self.labelled.items():
            engines = self.engine(name, "model"), self.int8(name)
            full, narrow = (
                data.top_1(fs.load(x, threads=self.threads).run, scored) for x in engines
            )
            scores = (f"{x:.1f}" for x in (full, narrow, full - narrow))
            yield [name, str(len(calibration)), str(len(scored)), *scores]

    def halves(self) -> Iterator[Cells]:
        yield ["Model", "fp16's relative error", "bf16's"]
        for name in self.available([*data.SUITE, data.T5]):
            expected = self.expected(name)
            errors = (
                peers.relative_error(self.ours(name, x)(), expected) for x in ("fp16", "bf16")
            )
            yield [name, *(f"{error:.1e}" for error in errors)]

    def available(self, names: Sequence[str]) -> Iterator[str]:
        for name in names:
            try:
                self.path(name)
            except models.UnavailableError as error:
                print(f"{name}: skipped: {error}", file=sys.stderr)
            else:
                yield name


def main() -> None:
    parser = argparse.ArgumentParser(description="Time and score the reduced precisions.")
    parser.add_argument("--imagenet", type=Path, metavar="FOLDER", help=data.pictures.__doc__)
    parser.add_argument("--sst2", type=Path, metavar="FILE", help=data.sentences.__doc__)
    parser.add_argument("--only", default=",".join(PARTS), help=f"some of {','.join(PARTS)}")
    parser.add_argument("--threads", type=int, default=2, help="for every runtime (default: 2)")
    parser.add_argument("--rounds", type=int, default=5, help="turns per runtime (default: 5)")
    parser.add_argument(
        "--from", dest="source", type=Path, metavar="FOLDER", help="holds models with no download"
    )
    arguments = parser.parse_args()
    parts = arguments.only.split(",")
    if not set(parts) <= set(PARTS) or min(arguments.threads, arguments.rounds) < 1:
        parser.error(f"--only takes some of {','.join(PARTS)}, and counts must be at least 1")
    benchmark = Benchmark(arguments)
    if "accuracy" in parts and not benchmark.labelled:
        print("accuracy: skipped: give --imagenet or --sst2", file=sys.stderr)
        parts.remove("accuracy")
    for part in parts:
        heading, *rows = getattr(benchmark, part)()
        for cells in (heading, ["---"] * len(heading), *rows):
            print(f"| {' | '.join(cells)} |")
        print(flush=True)
    machine = ", ".join(f"{key} {value}" for key, value in peers.describe_machine().items())
    print(f"Medians with threads={arguments.threads}. {machine}.")


if __name__ == "__main__":
    main()
