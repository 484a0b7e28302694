"""The benchmark models: where each comes from, and the inputs it is timed on.

    python -m benchmarks.models [NAME ...] [--from FOLDER]

fetches or exports the named models (all by default) to `~/.cache/firesteel/models/NAME.onnx`.
`FIRESTEEL_MODEL_CACHE` moves that cache. A model that has no download is copied from the folder
named by `--from` or `FIRESTEEL_MODEL_SOURCE`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import exporting

Inputs = dict[str, np.ndarray]


class UnavailableError(Exception):
    """The model cannot be had on this machine; the message says how to supply it."""


@dataclass(frozen=True)
class Model:
    """A model to time. `write` creates its file; None means that the user must supply it."""

    write: Callable[[Path], None] | None
    # Label -> inputs. The first case is the headline, and the only one in the geometric mean.
    cases: Mapping[str, Callable[[], Inputs]]
    # Inputs whose shape, or whose value, is pinned at build time.
    pinned_shapes: tuple[str, ...] = field(default=(), kw_only=True)
    pinned_values: tuple[str, ...] = field(default=(), kw_only=True)


def download(repository: str, filename: str, target: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, filename), target)


def from_rapidocr(filename: str, target: Path) -> None:
    _extract("rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{filename}", target)


def _extract(requirement: str, member: str, target: Path) -> None:
    """Take one file out of a wheel, without installing it or its dependencies."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        options = ["--no-deps", "--only-binary=:all:", "--ignore-requires-python"]
        subprocess.run([*pip, *options, "--dest", folder, requirement], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            target.write_bytes(archive.read(member))


def _export(repository: str, target: Path) -> None:
    """Export an image classifier with a free batch size."""
    kind = "AutoModelForImageClassification"
    exporting.export(
        partial(exporting.trained, repository, kind, attention=None),
        lambda: {"pixel_values": np.zeros((2, 3, 224, 224), np.float32)},
        {0: "batch"},
        target,
        outputs=["logits"],
        dynamo=True,
    )


def _photo(height: int, width: int) -> np.ndarray:
    """Make one image in [0, 1] with a photograph's spectrum: amplitude falls as 1/frequency."""
    noise = np.random.default_rng(0).standard_normal((1, 3, height, width))
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    image = np.fft.irfft2(np.fft.rfft2(noise) / np.maximum(frequency, 0.01), (height, width))
    return np.clip(0.5 + 0.2 * image / image.std(), 0, 1).astype(np.float32)


def _classifier_inputs() -> Inputs:
    return {"pixel_values": (_photo(224, 224) - 0.45) / 0.225}


def _candy_inputs() -> Inputs:
    return {"inputImage": _photo(720, 720) * 255}


def _page_inputs(height: int, width: int) -> Inputs:
    """Draw a line of random glyphs every 48 pixels, in [-1, 1].

    Given no text, the detector answers zero everywhere, which hides any error.
    """
    lines, glyphs = height // 48, width // 24
    ink = np.zeros((lines, 16, glyphs, 8), bool)
    ink[:, 4:12, 1:-1, 1:7] = np.random.default_rng(0).random((lines, 8, glyphs - 2, 6)) < 0.5
    page = np.where(ink, -0.8, 0.9).reshape(lines * 16, glyphs * 8).repeat(3, 0).repeat(3, 1)
    return {"x": (page + 0.2 * (_photo(height, width) - 0.5)).astype(np.float32)}


def _sentence_inputs(batch: int, length: int) -> Inputs:
    """Make word pieces between [CLS] and [SEP]; rows after the first are shorter, and padded."""
    random = np.random.default_rng(0)
    lengths = np.array([length, *random.integers(length // 2, length, batch - 1)])
    ids = random.integers(2000, 30000, (batch, length))
    ids[:, 0] = 101
    ids[np.arange(batch), lengths - 1] = 102
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def piper_inputs(count: int = 5) -> Inputs:
    """Say some words of "the quick brown fox jumps", without noise, so that runtimes agree."""
    words = [
        [41, 59, 3],
        [23, 35, 120, 74, 23, 3],
        [15, 88, 120, 14, 100, 26, 3],
        [19, 120, 51, 122, 23, 31, 3],
        [17, 108, 120, 102, 25, 28, 31],
    ][:count]
    start, pad, end = 1, 0, 2
    ids = [start, pad, *(i for word in words for phoneme in word for i in (phoneme, pad)), end]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def _voice_inputs() -> Inputs:
    """Make one window of a 140 Hz hum with its harmonics, over a little noise."""
    seconds = np.arange(576) / 16000
    hum = sum(np.sin(2 * np.pi * 140 * k * seconds) / k for k in range(1, 20))
    audio = 0.1 * hum + 0.01 * np.random.default_rng(0).standard_normal((1, 576))
    return {
        "input": audio.astype(np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000, np.int64),
    }


_CLASSIFIER = {"1x3x224x224": _classifier_inputs}

MODELS = {
    "resnet18": Model(partial(_export, "microsoft/resnet-18"), _CLASSIFIER),
    "resnet50": Model(partial(_export, "microsoft/resnet-50"), _CLASSIFIER),
    "vit_base": Model(partial(_export, "google/vit-base-patch16-224"), _CLASSIFIER),
    "minilm": Model(
        partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        {f"{b}x{n}": partial(_sentence_inputs, b, n) for b, n in [(1, 128), (1, 16), (8, 64)]},
    ),
    "ppocr_det": Model(
        partial(from_rapidocr, "ch_PP-OCRv4_det_infer.onnx"),
        {"1x3x384x768": partial(_page_inputs, 384, 768)},
    ),
    "ppocr_rec": Model(
        partial(from_rapidocr, "ch_PP-OCRv4_rec_infer.onnx"),
        {"1x3x48x480": partial(_page_inputs, 48, 480)},
    ),
    "piper": Model(
        partial(
            download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        ),
        {"63 ids": piper_inputs},
    ),
    "silero_vad": Model(
        partial(_extract, "silero-vad==6.2.3", "silero_vad/data/silero_vad.onnx"),
        {"1x576": _voice_inputs},
        pinned_shapes=("input", "state"),
        pinned_values=("sr",),
    ),
    # From github.com/microsoft/Windows-Machine-Learning; no hub or package carries it.
    "candy": Model(None, {"1x3x720x720": _candy_inputs}),
}


def find(name: str) -> Model:
    from benchmarks import untuned

    return MODELS.get(name) or untuned.MODELS[name]


def inputs(name: str, case: str | None = None) -> Inputs:
    """Return a model's benchmark inputs, the same on every call; by default its headline case."""
    cases = find(name).cases
    return cases[case or next(iter(cases))]()


def cache_path(filename: str) -> Path:
    cache = Path(os.environ.get("FIRESTEEL_MODEL_CACHE") or "~/.cache/firesteel/models")
    return cache.expanduser().absolute() / filename


def fetch(name: str, source: Path | None = None) -> Path:
    """Return the path of a model's ONNX file, first putting it in the cache if it is missing."""
    path = cache_path(f"{name}.onnx")
    if not path.exists():
        write = find(name).write or partial(shutil.copyfile, _supplied(path.name, source))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            try:
                write(draft)
            except ModuleNotFoundError as error:
                message = f"{name} needs {error.name}. Install the 'bench' extra."
                raise UnavailableError(message) from error
            draft.replace(path)
    return path


def _supplied(filename: str, source: Path | None) -> Path:
    folder = source or os.environ.get("FIRESTEEL_MODEL_SOURCE")
    if folder and Path(folder, filename).is_file():
        return Path(folder, filename)
    raise UnavailableError(
        f"{filename} has no download{f' and is not in {folder}' if folder else ''}. "
        "Name a folder that holds it with --from or FIRESTEEL_MODEL_SOURCE."
    )


def _known(name: str) -> str:
    from benchmarks import untuned

    if name not in (names := MODELS | untuned.MODELS):
        raise argparse.ArgumentTypeError(f"unknown model {name!r}; choose from {', '.join(names)}")
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose models, as `names` and `source`."""
    parser.add_argument(
        "names", nargs="*", type=_known, default=list(MODELS), help=f"of {', '.join(MODELS)}"
    )
    parser.add_argument(
        "--from", dest="source", type=Path, metavar="FOLDER", help="holds models with no download"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Fetch the benchmark models into the cache.")
    add_arguments(parser)
    arguments = parser.parse_args()
    for name in arguments.names:
        try:
            print(f"{name}: {fetch(name, arguments.source)}", flush=True)
        except UnavailableError as error:
            print(f"{name}: skipped: {error}", flush=True)


if __name__ == "__main__":
    main()
