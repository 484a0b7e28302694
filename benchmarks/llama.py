"""The language model of examples/llama.py beside llama.cpp, at 8 and at 4 bits.

    python -m benchmarks.llama FOLDER ...

A folder has llama.cpp's programs: llama-bench, llama-perplexity and llama-quantize. The GGUF files
are made from the same checkpoint, once, and kept with the other benchmark models.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

import firesteel as fs
from benchmarks import models
from examples import llama

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
DECODED = 64
WINDOWS = 4
_LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


class Figures(NamedTuple):
    name: str
    size: int
    perplexity: float
    prompt: float
    decode: float


def write_gguf(checkpoint: llama.Checkpoint, path: Path) -> None:
    """The model in float32, for llama-quantize."""
    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    size = config["hidden_size"] // config["num_attention_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(
        [checkpoint.tokenizer.id_to_token(n) for n in range(config["vocab_size"])]
    )
    merges = json.loads(checkpoint.tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_tensor("token_embd.weight", checkpoint.weight("model.embed_tokens"))
    writer.add_tensor("output_norm.weight", checkpoint.weight("model.norm"))
    for n, (theirs, ours) in itertools.product(
        range(config["num_hidden_layers"]), _LAYER_TENSORS.items()
    ):
        weight = checkpoint.weight(f"model.layers.{n}.{ours}")
        if theirs in ("attn_q", "attn_k"):  # llama.cpp turns neighbours, not a head's halves.
            halves = weight.reshape(-1, 2, size // 2, weight.shape[1])
            weight = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(weight.shape)
        writer.add_tensor(f"blk.{n}.{theirs}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    """llama.cpp's programs, on one quantized file."""

    def __init__(self, programs: Path, checkpoint: llama.Checkpoint, kind: str, threads: int):
        self.programs, self.file = programs, models.cache_path(f"smollm2-135m-{kind}.gguf")
        self.kind, self.common = kind, ["-m", self.file, "-t", threads]
        if not self.file.exists():
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.file.parent) as folder:
                write_gguf(checkpoint, whole := Path(folder, "float32.gguf"))
                self._run(
                    "llama-quantize", whole, quantized := Path(folder, "quantized.gguf"), kind
                )
                quantized.rename(self.file)

    def _run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [str(part) for part in (self.programs / program, *arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        return done

    def measure(self, rounds: int) -> Figures:
        """It is credited with its best, with flash attention or without."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
            text.write(llama.sample_text())
            text.flush()
            sizes = ["-c", llama.WINDOW, "--chunks", WINDOWS, "-f", text.name]
            done = self._run("llama-perplexity", *self.common, *sizes)
        log = done.stdout + done.stderr
        (loss,) = re.findall(r"Final estimate: PPL = ([\d.]+)", log)
        features = re.findall(r"\b(SSE3|AVX2|AVX512|NEON) = 1", log)
        sizes = ["-p", llama.WINDOW, "-n", DECODED, "-r", rounds, "-fa", "0,1", "--no-warmup"]
        tests = json.loads(self._run("llama-bench", *self.common, *sizes, "-o", "json").stdout)
        prompt, decode = (
            max(speed for test in tests if test[count] for speed in test["samples_ts"])
            for count in ("n_prompt", "n_gen")
        )
        name = f"llama.cpp {self.kind}, {' '.join(features[-1:]) or 'generic'} build"
        return Figures(name, self.file.stat().st_size, float(loss), prompt, decode)


def measure(checkpoint: llama.Checkpoint, mode: str, options: argparse.Namespace) -> Figures:
    engine = fs.load(fs.build(llama.make_network(checkpoint, mode)), threads=options.threads)
    ids = checkpoint.tokenizer.encode(llama.sample_text()).ids
    loss = llama.perplexity(engine, ids, WINDOWS)
    # As many tries as the peer has, over its two settings.
    tries = [llama.speeds(engine, ids[: llama.WINDOW], DECODED) for _ in range(2 * options.rounds)]
    size = sum(map(len, engine.image.chunks()))
    return Figures(f"Firesteel {mode}", size, loss, *np.max(tries, 0))


def show(figures: Figures, ours: Figures | None = None) -> None:
    ratios = (
        f"{ours.prompt / figures.prompt:.2f}, {ours.decode / figures.decode:.2f}" if ours else ""
    )
    cells = f"{figures.size / 1e6:.0f} | {figures.perplexity:.2f} | {figures.prompt:.0f}"
    print(f"| {figures.name} | {cells} | {figures.decode:.0f} | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time examples/llama.py beside llama.cpp.")
    parser.add_argument("folders", type=Path, nargs="+", help="each has a build of llama.cpp")
    parser.add_argument("--threads", type=int, default=2, help="for both (default: 2)")
    parser.add_argument("--rounds", type=int, default=2, help="for each setting (default: 2)")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    for folder in options.folders:
        if not (folder / "llama-bench").is_file():
            parser.error(f"{folder} has no llama-bench")

    checkpoint = llama.Checkpoint()
    print("| Engine | MB | Perplexity | Prompt tokens/s | Decode tokens/s | Firesteel's lead |")
    print("|---|---:|---:|---:|---:|---:|")
    for mode in llama.MODES:
        show(ours := measure(checkpoint, mode, options))
        for folder in options.folders if mode in PEERS else ():
            show(
                Peer(folder, checkpoint, PEERS[mode], options.threads).measure(options.rounds), ours
            )
    print(
        f"\nThe best of {2 * options.rounds} tries on {options.threads} threads: a prompt of",
        end=" ",
    )
    print(f"{llama.WINDOW} tokens, and {DECODED} tokens decoded from an empty cache.")


if __name__ == "__main__":
    main()
