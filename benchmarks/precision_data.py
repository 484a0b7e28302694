"""The models and data of the reduced-precision benchmark, and the peers' quantized models."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import exporting, models

Labelled = list[tuple[models.Inputs, int]]

SUITE = list(models.MODELS)
DISTILBERT, T5 = "distilbert_sst2", "t5_small_encoder"
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CALIBRATION_SENTENCES = 100


def _export_text(repository: str, kind: str, attention: str, target: Path) -> None:
    exporting.export(
        partial(exporting.trained, repository, kind, attention),
        lambda: {name: np.ones((2, 9), np.int64) for name in _tokens()},
        {0: "batch", 1: "sequence"},
        target,
        dynamo=True,
    )


def _tokens() -> models.Inputs:
    inputs = models.inputs("minilm")
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


def fetch(name: str, source: Path | None) -> Path:
    exports = {
        DISTILBERT: partial(_export_text, _SST2, "AutoModelForSequenceClassification", "sdpa"),
        # The exporter fails on this model's fused attention.
        T5: partial(_export_text, "google-t5/t5-small", "T5EncoderModel", "eager"),
    }
    if name in exports:
        models.MODELS[name] = models.Model(exports[name], {"1x128": _tokens})
    return models.fetch(name, source)


def quantized(name: str, kind: str) -> Path:
    """A model after ONNX Runtime's "static" or "dynamic" quantizer. It is only ever timed."""
    write = partial(_quantize, kind, models.fetch(name), models.inputs(name))
    models.MODELS[f"{name}.{kind}"] = models.Model(write, {})
    return models.fetch(f"{name}.{kind}")


def _quantize(kind: str, source: Path, inputs: models.Inputs, target: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter([inputs])

        def get_next(self) -> models.Inputs | None:
            return next(self.samples, None)

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer transposes weights, and keeps their old shapes.
    if kind == "dynamic":
        quantization.quantize_dynamic(model, target, op_types_to_quantize=["MatMul"])
        return
    is_text = "input_ids" in inputs
    quantization.quantize_static(
        model,
        target,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul"] if is_text else None,
        extra_options={"MatMulConstBOnly": True},
    )


def pictures(folder: Path) -> tuple[Labelled, Labelled]:
    """From `calibration/` and `evaluation/`: 224x224 JPEG files, each named by its class."""
    from PIL import Image

    def read(path: Path) -> tuple[models.Inputs, int]:
        pixels = np.asarray(Image.open(path).convert("RGB")) / 255
        normal = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        return {"pixel_values": normal.transpose(2, 0, 1)[None].astype("f", "C")}, int(path.stem)

    first, second = (
        sorted((folder / part).glob("*.jpg")) for part in ("calibration", "evaluation")
    )
    return list(map(read, first)), list(map(read, second))


def sentences(path: Path) -> tuple[Labelled, Labelled]:
    """From lines of a sentence, a tab and a label. The first ones calibrate, and are not scored."""
    from huggingface_hub import hf_hub_download
    from tokenizers import BertWordPieceTokenizer

    tokenizer, found = BertWordPieceTokenizer(hf_hub_download(_SST2, "vocab.txt")), []
    for line in path.read_text(encoding="utf-8").splitlines():
        sentence, label = line.rsplit("\t", 1)
        ids = np.array([tokenizer.encode(sentence).ids])
        found.append(({"input_ids": ids, "attention_mask": np.ones_like(ids)}, int(label)))
    return found[:CALIBRATION_SENTENCES], found[CALIBRATION_SENTENCES:]


def top_1(run: Callable[[models.Inputs], dict[str, np.ndarray]], data: Sequence) -> float:
    """The percentage of right answers."""
    return 100 * float(np.mean([next(iter(run(x).values())).argmax() == y for x, y in data]))
