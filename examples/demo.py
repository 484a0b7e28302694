"""Semantic search with a compiled MiniLM: build, save, reload, rank, and check the answers.

Run it with `make demo`, or install the `demo` extra and run this file.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import firesteel as fs

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
THREADS = 2
TOLERANCE = 1e-4

QUERY = "How do I start a campfire when I have no matches?"
SENTENCES = [
    "The central bank left interest rates unchanged on Thursday.",
    "Scrape a steel blade along a flint to throw sparks onto dry tinder.",
    "Our team has not won any of its last five matches.",
    "Pitch your tent on level ground, well away from the river.",
    "A magnifying glass can focus enough sunlight to set dry grass on fire.",
    "Let the dough rise overnight before you bake it.",
    "A compiler translates source code into machine instructions.",
]


def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
    """Turn texts into the model's inputs, padded to the longest."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([text.ids for text in encodings], np.int64),
        "attention_mask": np.array([text.attention_mask for text in encodings], np.int64),
        "token_type_ids": np.array([text.type_ids for text in encodings], np.int64),
    }


def mean_pool(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Average each text's token vectors, without the padding, into one unit vector."""
    means = (tokens * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def median_ms(runs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Time the runtimes in alternating turns, so that noise hits them alike."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(3):
        for name, run in runs.items():
            time.sleep(0.25)  # The last runtime's idle threads are still spinning.
            for _ in range(20):
                start = time.perf_counter()
                run()
                samples[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(ms) for name, ms in samples.items()}


def compare(engine: fs.Engine, model: str, inputs: dict[str, np.ndarray]) -> None:
    """Print the engine's speed and error beside ONNX Runtime's, and fail if it is wrong."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    batch, length = inputs["input_ids"].shape
    print(f"\nMedian time for {batch} texts of {length} tokens, on {THREADS} threads:")
    runs = {
        "Firesteel": lambda: engine.run(inputs),
        "ONNX Runtime": lambda: session.run(None, inputs),
    }
    for name, ms in median_ms(runs).items():
        print(f"  {name:<13}{ms:7.2f} ms")

    (expected,) = session.run(None, inputs)
    difference = engine.run(inputs)["last_hidden_state"] - expected
    error = np.abs(difference).max() / np.abs(expected).max()
    print(f"Relative error against ONNX Runtime: {error:.1e}")
    if not error < TOLERANCE:  # Written so that NaN fails too.
        raise SystemExit(f"The error should be under {TOLERANCE:.0e}.")


def main() -> None:
    print(f"Fetching {REPOSITORY}")
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    inputs = tokenize([QUERY, *SENTENCES])

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "minilm.engine")
        start = time.perf_counter()
        fs.build(model).save(path)  # No shapes given: one engine serves any batch and length.
        seconds, megabytes = time.perf_counter() - start, path.stat().st_size / 1e6
        print(f"Built and saved {path.name} ({megabytes:.0f} MB) in {seconds:.1f} s")

        start = time.perf_counter()
        engine = fs.load(path, threads=THREADS)
        print(f"Loaded it in {(time.perf_counter() - start) * 1e3:.0f} ms")

        vectors = mean_pool(engine.run(inputs)["last_hidden_state"], inputs["attention_mask"])
        similarities = vectors[1:] @ vectors[0]
        print(f"\n{QUERY}")
        for i in np.argsort(-similarities):
            print(f"  {similarities[i]:5.2f}  {SENTENCES[i]}")

        compare(engine, model, inputs)


if __name__ == "__main__":
    main()
