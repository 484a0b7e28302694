"""A Llama-style language model, built from its safetensors with the operator library.

With no arguments it answers one question in fp32, int8 and int4, and then compares their speed
and perplexity. It needs the `examples` extra.
"""

import argparse
import json
import pydoc_data.topics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the checkpoint's bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import firesteel as fs
from firesteel import ops

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
# The bits of the layers' weights, and of the embeddings, which also make the logits.
MODES = {"fp32": (None, None), "int8": (8, 8), "int4": (4, 8)}
PAGE = 32
# A long prompt goes in pieces, whose activations stay in cache.
PIECE = 256
# Perplexity scores the second half of each window, so that every token has some context.
WINDOW = 512


class Checkpoint:
    """A model's settings, tokenizer and weights, from a folder or from the Hugging Face Hub."""

    def __init__(self, source: str = REPOSITORY) -> None:
        self.folder = Path(source)
        if not self.folder.is_dir():
            wanted = ["config.json", "tokenizer.json", "model*.safetensors"]
            self.folder = Path(snapshot_download(source, allow_patterns=wanted))
        self.config = config = json.loads((self.folder / "config.json").read_bytes())
        extras = ("rope_scaling", "rope_parameters", "attention_bias", "mlp_bias")
        if config.get("model_type") != "llama" or any(map(config.get, extras)):
            raise ValueError(f"{source} must be a Llama model with none of {', '.join(extras)}")
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.tensors: dict[str, np.ndarray] = {}
        for file in sorted(self.folder.glob("model*.safetensors")):
            self.tensors |= load_file(file)

    def weight(self, *names: str, bits: int | None = None) -> Any:
        """Matrices that multiply the same input are stacked, to be read in one pass."""
        parts = [self.tensors[f"{name}.weight"] for name in names]
        stacked = np.concatenate(parts, dtype=np.float32)
        return stacked if bits is None else ops.quantize_weights(stacked, bits)


@ops.graph
def mlp(x: Any, gate_and_up: Any, down: Any) -> Any:
    return ops.linear(ops.swiglu(ops.linear(x, gate_and_up)), down)


def make_network(checkpoint: Checkpoint, mode: str) -> fs.Network:
    """One step of one sequence: any number of new tokens in, the logits of some of them out."""
    config, weight, (bits, table_bits) = checkpoint.config, checkpoint.weight, MODES[mode]
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    cache_type = "float32" if bits is None else "float16"

    def norm(x: Any, name: str) -> Any:
        return ops.rms_norm(x, weight(name), epsilon=config["rms_norm_eps"])

    network = fs.Network()
    ids = network.input("ids", "int64", (1, "tokens"))
    wanted = network.input("wanted", "int64", ("wanted",))
    table = network.input("table", "int64", (1, "pages in use"))
    length = network.input("length", "int64", (1,))
    tokens = ids.shape[1]
    cos, sin = ops.rotary_tables(ops.arange(tokens) + length - tokens, size, config["rope_theta"])
    embeddings = weight("model.embed_tokens", bits=table_bits)
    x = ops.embedding(ids, embeddings)

    for n in range(config["num_hidden_layers"]):
        layer = f"model.layers.{n}"
        keys = network.input(f"keys.{n}", cache_type, ("pages", shared, size, PAGE))
        values = network.input(f"values.{n}", cache_type, ("pages", shared, PAGE, size))
        qkv = weight(*(f"{layer}.self_attn.{part}_proj" for part in "qkv"), bits=bits)
        projected = ops.linear(norm(x, f"{layer}.input_layernorm"), qkv)
        every_head = ops.split_heads(projected, heads + 2 * shared)
        q, k, v = ops.split(every_head, 1, [heads, shared, shared])
        q, k = ops.rotary_embedding(q, cos, sin), ops.rotary_embedding(k, cos, sin)
        keys, values = ops.write_cache(k, v, keys, values, table, length)
        attended = ops.merge_heads(ops.paged_attention(q, keys, values, table, length))
        x = x + ops.linear(attended, weight(f"{layer}.self_attn.o_proj", bits=bits))
        x = x + mlp(
            norm(x, f"{layer}.post_attention_layernorm"),
            weight(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj", bits=bits),
            weight(f"{layer}.mlp.down_proj", bits=bits),
        )
        network.output(f"new keys.{n}", keys)
        network.output(f"new values.{n}", values)

    is_tied = config.get("tie_word_embeddings", False)
    head = embeddings if is_tied else weight("lm_head", bits=table_bits)
    network.output("logits", ops.linear(norm(ops.gather(x[0], wanted), "model.norm"), head))
    return network


class Conversation:
    """One sequence of up to `capacity` tokens, and its cache."""

    def __init__(self, engine: fs.Engine, capacity: int) -> None:
        self.engine, self.length, pages = engine, 0, -(-capacity // PAGE)
        self.table = np.arange(pages)[None]
        self.cache = {
            spec.name: fs.Buffer((pages, *spec.shape[1:]), spec.dtype).numpy()
            for spec in engine.inputs[4:]
        }
        # An output that is given the memory of the input it updates is written in place.
        self.updated = {f"new {name}": memory for name, memory in self.cache.items()}

    def step(self, ids: Sequence[int], wanted: Sequence[int]) -> np.ndarray:
        """Append tokens, and return the logits that follow the `wanted` ones among them."""
        length = self.length + len(ids)
        inputs = {
            "ids": np.array([ids], np.int64),
            "wanted": np.array(wanted, np.int64),
            "table": self.table[:, : -(-length // PAGE)],
            "length": np.array([length], np.int64),
        }
        logits = self.engine.run(inputs | self.cache, out=self.updated)["logits"]
        self.length = length
        return logits

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """Append tokens, and return the logits of the next one."""
        *pieces, last = (ids[first : first + PIECE] for first in range(0, len(ids), PIECE))
        for piece in pieces:
            self.step(piece, [])
        return self.step(last, [-1])[0]


def generate(
    engine: fs.Engine, prompt: Sequence[int], most: int, stops: Sequence[int] = (), **sampling: Any
) -> Iterator[int]:
    """The tokens that follow a prompt, each as soon as it is known. By default, the likeliest."""
    conversation, new = Conversation(engine, len(prompt) + most), prompt
    for _ in range(most):
        token = int(ops.sample(conversation.feed(new), **{"temperature": 0, **sampling}))
        if token in stops:
            return
        yield token
        new = [token]


def speeds(engine: fs.Engine, ids: Sequence[int], decoded: int = 128) -> tuple[float, float]:
    """Tokens per second: for `ids` as a prompt, and for some of them one at a time."""
    conversation, start = Conversation(engine, len(ids)), time.perf_counter()
    conversation.feed(ids)
    conversation.length, middle = 0, time.perf_counter()
    for token in ids[:decoded]:
        conversation.feed([token])
    return len(ids) / (middle - start), decoded / (time.perf_counter() - middle)


def sample_text() -> str:
    """English that every Python has: a part of its language reference."""
    topics = pydoc_data.topics.topics
    return " ".join(" ".join(topics[name] for name in ("objects", "naming", "execmodel")).split())


def perplexity(engine: fs.Engine, ids: Sequence[int], windows: int = 4) -> float:
    losses = []
    for window in np.reshape(ids[: windows * WINDOW], (windows, WINDOW)):
        scored = np.arange(WINDOW // 2, WINDOW - 1)
        logits = Conversation(engine, WINDOW).step(window, scored)
        losses.append(-ops.log_softmax(logits)[np.arange(len(scored)), window[scored + 1]])
    return float(np.exp(np.mean(losses)))


def stream(engine: fs.Engine, checkpoint: Checkpoint, options: argparse.Namespace) -> None:
    tokenizer, config = checkpoint.tokenizer, checkpoint.config
    can_chat = tokenizer.token_to_id("<|im_start|>") is not None
    prompt = tokenizer.encode(CHAT.format(options.question) if can_chat else options.question).ids
    room = config["max_position_embeddings"] - len(prompt)
    if not prompt or room < 1:
        raise ValueError(f"the model cannot continue a prompt of {len(prompt)} tokens")
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p")}
    stops = np.ravel(config["eos_token_id"]).tolist()
    decoder = DecodeStream(skip_special_tokens=True)
    for token in generate(engine, prompt, min(options.tokens, room), stops, **sampling):
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print("\n")


def run(options: argparse.Namespace) -> None:
    checkpoint, rows = Checkpoint(options.model), []
    ids = checkpoint.tokenizer.encode(sample_text()).ids
    for mode in options.weights or MODES:
        print(f"[{mode}] {options.question}", flush=True)
        engine = fs.load(fs.build(make_network(checkpoint, mode)), threads=options.threads)
        stream(engine, checkpoint, options)
        if not options.no_report:
            loss = perplexity(engine, ids)
            prompt, decode = speeds(engine, ids[:WINDOW])
            rows.append(f"{mode:8}{prompt:16.0f}{decode:17.0f}{loss:12.2f}")
    if rows:
        print("weights  prompt tokens/s  decode tokens/s  perplexity", *rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--weights", choices=MODES, action="append", help="default: each in turn")
    parser.add_argument("--model", default=REPOSITORY, help="a folder, or a name on the Hub")
    parser.add_argument("--tokens", type=int, default=100, help="the longest answer")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1)
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--no-report", action="store_true", help="skip speed and perplexity")
    try:
        run(parser.parse_args())
    except (fs.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
