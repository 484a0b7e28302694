"""Time models from transformers under `torch.compile`, and beside their ONNX exports.

    python -m benchmarks.pytorch calls [NAME ...]    Firesteel, Inductor and eager PyTorch in turns
    python -m benchmarks.pytorch first [NAME ...]    the first call, each in a new process
    python -m benchmarks.pytorch formats [NAME ...]  an engine from the module, and one from ONNX

`first` starts from empty caches. Inductor's C++ compiles take most of its time, and of the time of
`calls` until Inductor's cache holds them.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers

import firesteel as fs
from benchmarks import models, peers

# The class, the repository, and the ONNX model that takes the same inputs.
MODELS = {
    "resnet18": ("AutoModelForImageClassification", "microsoft/resnet-18", "resnet18"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", "resnet50"),
    "bert_base": ("AutoModel", "google-bert/bert-base-uncased", "minilm"),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", "minilm"),
}
ROUNDS = 5


def load(name: str) -> tuple[Any, dict[str, Any]]:
    kind, repository, inputs = MODELS[name]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module = getattr(transformers, kind).from_pretrained(repository).eval()
    return module, {key: torch.from_numpy(x) for key, x in models.inputs(inputs).items()}


def in_turns(runs: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The median milliseconds of each."""
    samples: dict[str, list[float]] = {label: [] for label in runs}
    for _ in range(ROUNDS):
        for label, run in runs.items():
            time.sleep(peers.SETTLE_SECONDS / 2)
            peers.time_calls(run, peers.WARM_UP_SECONDS, at_least=1)
            samples[label] += peers.time_calls(run, peers.TURN_SECONDS, at_least=3)
    return {label: statistics.median(ms) for label, ms in samples.items()}


def describe(ms: Mapping[str, float]) -> str:
    """The first is ours, and each of the others has its time over that."""
    (own, least), *others = ms.items()
    return ", ".join(
        [f"{own} {least:.2f} ms", *(f"{k} {t:.2f} ({t / least:.2f}x)" for k, t in others)]
    )


@torch.no_grad()
def calls(name: str, freezing: bool) -> str:
    module, inputs = load(name)
    runs = {
        "Firesteel": partial(torch.compile(module, backend="firesteel"), **inputs),
        "Inductor": partial(torch.compile(load(name)[0]), **inputs),
        "eager": partial(module, **inputs),
    }
    outputs = {label: [x.numpy() for x in run().values()] for label, run in runs.items()}
    if freezing:
        frozen = torch.compile(load(name)[0], options={"freezing": True})
        runs["Inductor with freezing"] = partial(frozen, **inputs)
        with torch._inductor.config.patch(freezing=True):  # Dynamo reads it too.
            frozen(**inputs)
    error = peers.relative_error(outputs["Firesteel"], outputs["eager"])
    return f"{describe(in_turns(runs))}, relative error {error:.1e}"


@torch.no_grad()
def first_call(name: str, backend: str) -> float:
    module, inputs = load(name)
    start = time.perf_counter()
    torch.compile(module, backend=backend)(**inputs)
    return time.perf_counter() - start


def first(name: str, _: bool) -> str:
    seconds = {}
    for backend in ("firesteel", "inductor"):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds[backend] = pool.submit(first_call, name, backend).result()
    return ", ".join(f"{backend} {time:.1f} s" for backend, time in seconds.items())


def formats(name: str, _: bool) -> str:
    """Both engines have the same free sizes."""
    if name not in models.MODELS:
        return "it has no ONNX model here"
    module, inputs = load(name)
    exported = fs.build(models.fetch(name))
    shapes = {spec.name: spec.shape for spec in exported.inputs}
    outputs = [spec.name for spec in exported.outputs]
    direct = fs.build(module, example_inputs=inputs, shapes=shapes, outputs=outputs)
    arrays = {key: x.numpy() for key, x in inputs.items()}
    runs = {"from ONNX": partial(exported.run, arrays), "from PyTorch": partial(direct.run, arrays)}
    theirs, ours = (list(run().values()) for run in runs.values())
    return f"{describe(in_turns(runs))}, relative error {peers.relative_error(ours, theirs):.1e}"


def main() -> None:
    parts = {"calls": calls, "first": first, "formats": formats}
    parser = argparse.ArgumentParser(description="Time PyTorch models, in fp32 on every core.")
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--freezing", action="store_true", help="add Inductor with fixed weights")
    arguments = parser.parse_args()
    for name in set(arguments.names) - MODELS.keys():
        parser.error(f"unknown model {name!r}")
    text = "minilm" if arguments.part == "formats" else "bert_base"
    for name in arguments.names or ["resnet50", text]:
        print(f"{name}: {parts[arguments.part](name, arguments.freezing)}", flush=True)
    cpu = peers.describe_machine()["CPU"]
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {cpu}")


if __name__ == "__main__":
    main()
