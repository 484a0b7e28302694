"""Label each picture under a folder with its ImageNet class.

    python -m examples.classify_folder FOLDER [--output labels.jsonl]

It needs the `examples` extra. The first run downloads ResNet-18 and exports it to ONNX.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import firesteel as fs
from benchmarks import models

BATCH = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output", type=Path, help="also write a line of JSON for each picture")
    arguments = parser.parse_args()
    paths = fs.pipeline.files(arguments.folder)

    config = Path(hf_hub_download("microsoft/resnet-18", "config.json"))
    classes = json.loads(config.read_text())["id2label"]
    image = fs.ImageInput(
        fit="crop", shorter=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    )
    # A fixed batch lets the compiler choose its kernels for that size. The last one is padded.
    shapes = {"pixel_values": (BATCH, 3, 224, 224)}
    engine = fs.build(models.fetch("resnet18"), images={"pixel_values": image}, shapes=shapes)

    def label(outputs: dict[str, np.ndarray]) -> str:
        return classes[str(outputs["logits"].argmax())]

    pictures = paths.read().decode(workers=engine.threads, shrink_for=engine)
    labels = pictures.batch(BATCH).infer(engine, workers=engine.threads).unbatch().map(label)
    if arguments.output:
        labels = labels.write_lines(arguments.output)
    with labels.start(progress=True) as run:
        for item in run:
            print(f"{item.name!r}: {item.value}")
    print(run.report())


if __name__ == "__main__":
    try:
        main()
    except fs.Error as error:
        raise SystemExit(error) from None
