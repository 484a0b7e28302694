import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs

pytestmark = pytest.mark.heavy
SCRIPT = Path(__file__).parents[2] / "examples" / "llama.py"


@pytest.fixture(scope="module")
def theirs():
    """The model and the tokenizer of transformers."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.llama import REPOSITORY

    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(REPOSITORY)


def greedy(model, prompt, count):
    import torch

    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return ids[0, len(prompt) :].tolist()


def example(folder, *arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_it_answers_as_transformers_does_and_quantizing_costs_little(theirs, tmp_path):
    from examples.llama import QUESTION

    done = example(tmp_path)
    assert done.returncode == 0, done.stderr
    model, tokenizer = theirs
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.decode(greedy(model, prompt, 100), skip_special_tokens=True)
    assert f"[fp32] {QUESTION}\n{answer}\n\n[int8]" in done.stdout
    losses = dict(re.findall(r"^(\w+) +\d+ +\d+ +([\d.]+)$", done.stdout, re.MULTILINE))
    whole, bytes_, nibbles = (float(losses[mode]) for mode in ("fp32", "int8", "int4"))
    assert bytes_ < 1.02 * whole and nibbles < 1.4 * whole


def test_greedy_tokens_after_a_prompt_of_several_pieces(theirs):
    from examples import llama

    checkpoint = llama.Checkpoint()
    engine = fs.build(llama.make_network(checkpoint, "fp32"))
    assert len(engine.program.updates) == 2 * checkpoint.config["num_hidden_layers"]
    prompt = checkpoint.tokenizer.encode(llama.sample_text()).ids[: llama.PIECE + 19]
    expected = greedy(theirs[0], prompt, 24)
    np.testing.assert_array_equal(list(llama.generate(engine, prompt, len(expected))), expected)


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    done = example(tmp_path, "--model", ".")
    assert done.returncode == 1 and "must be a Llama model" in done.stderr
    assert "Traceback" not in done.stderr
