"""PyTorch networks as ONNX files. The `bench` extra is imported only when one is exported."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Axes = Mapping[int, str]
Network = tuple[Any, Callable[..., Any]]
"""A module, and a function that runs it on the inputs, given by name."""


def export(
    load: Callable[[], Network],
    example: Callable[[], dict[str, np.ndarray]],
    free: Axes | Mapping[str, Axes],
    target: Path,
    *,
    outputs: Sequence[str] = ("output",),
    dynamo: bool = False,
) -> None:
    """Write one file. `free` names the free axes of all inputs alike, or of each one.

    In the example no free size may be 1: the exporters take that size for a constant.
    """
    import torch

    torch.manual_seed(0)
    (module, run), inputs = load(), example()
    is_by_input = any(isinstance(key, str) for key in free)
    axes: dict[str, Any] = {name: free[name] if is_by_input else free for name in inputs}

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.m = module

        def forward(self, *tensors: torch.Tensor) -> Any:
            return run(**dict(zip(inputs, tensors, strict=True)))

    options = {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            Positional().eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            target,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamo=dynamo,
            external_data=False,
            verbose=False,
            **options,
        )


def _pretrained(repository: str, kind: str, attention: str | None) -> Any:
    import transformers

    loader = getattr(transformers, kind)
    return loader.from_pretrained(repository, attn_implementation=attention, dtype="float32")


def _first_output(module: Any) -> Network:
    return module, lambda **inputs: module(**inputs)[0]


def trained(repository: str, kind: str, attention: str | None = "eager") -> Network:
    """A model of transformers, with its first output. Of Whisper, the encoder."""
    module = _pretrained(repository, kind, attention)
    return _first_output(module.encoder if kind == "WhisperModel" else module)


def decoder(repository: str) -> Network:
    """One step of a language model, which takes its cache as `past*` and returns it longer."""
    from transformers import DynamicCache

    module = _pretrained(repository, "AutoModelForCausalLM", "sdpa")

    def run(**inputs: Any) -> Any:
        past = [inputs.pop(name) for name in list(inputs) if name.startswith("past")]
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = module(**inputs, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    return module, run


def transcriber(repository: str) -> Network:
    """Whisper's decoder, on the encoder's output and without a cache."""
    module = _pretrained(repository, "WhisperForConditionalGeneration", "sdpa")
    return (
        module,
        lambda input_ids, audio: (
            module(decoder_input_ids=input_ids, encoder_outputs=(audio,), use_cache=False).logits
        ),
    )


def untrained(kind: str, **settings: Any) -> Network:
    """A picture model of transformers with random weights, and its first output."""
    import torch
    import transformers

    architecture = getattr(transformers, kind)
    if "backbone_config" in settings:
        settings["backbone_config"] = transformers.ResNetConfig(**settings["backbone_config"])
    module = architecture(architecture.config_class(**settings))
    if hasattr(module, "efficientnet"):
        # Its own is a window far larger than the picture, which OpenVINO refuses.
        module.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
    # Batch norms learn their statistics, or activations would fade into subnormal numbers.
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.reset_parameters()
            part.momentum = None
    with torch.no_grad():
        module.train()(torch.rand(2, 3, 224, 224) * 2 - 1)
    return _first_output(module)


def unet(widths: Sequence[int] = (32, 64, 128, 256, 512)) -> Network:
    """Ronneberger's U-Net at half its width, with padding. Random weights."""
    import torch
    from torch import nn

    def block(given: int, made: int) -> nn.Module:
        first, second = (nn.Conv2d(n, made, 3, padding=1) for n in (given, made))
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    narrower = widths[-2::-1]
    down = nn.ModuleList(map(block, (3, *widths), widths))
    enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in narrower)
    up = nn.ModuleList(block(2 * n, n) for n in narrower)
    head = nn.Conv2d(widths[0], 2, 1)

    def run(pixel_values: torch.Tensor) -> torch.Tensor:
        levels = [down[0](pixel_values)]
        for layer in down[1:]:
            levels.append(layer(nn.functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for double, layer in zip(enlarge, up, strict=True):
            x = layer(torch.cat([levels.pop(), double(x)], 1))
        return head(x)

    return nn.ModuleList([down, enlarge, up, head]), run


def espcn() -> Network:
    """Shi's sub-pixel network, which triples a picture's size. Random weights."""
    from torch import nn

    first, second = nn.Conv2d(1, 64, 5, padding=2), nn.Conv2d(64, 32, 3, padding=1)
    last = nn.Conv2d(32, 9, 3, padding=1)
    module = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last, nn.PixelShuffle(3))
    return module, lambda pixel_values: module(pixel_values)


def lstm_language_model(words: int = 10_000, width: int = 200) -> Network:
    """Zaremba's small model of the Penn Treebank: two LSTM layers. Random weights."""
    from torch import nn

    embed, head = nn.Embedding(words, width), nn.Linear(width, words)
    lstm = nn.LSTM(width, width, 2, batch_first=True)
    return nn.ModuleList([embed, lstm, head]), lambda input_ids: head(lstm(embed(input_ids))[0])


def deep_speech(width: int = 256) -> Network:
    """A small Deep Speech 2: two convolutions, then three two-way GRUs. Random weights."""
    from torch import nn

    front = nn.Sequential(
        nn.Conv2d(1, 32, (41, 11), (2, 2), (20, 5)),
        nn.Hardtanh(0, 20),
        nn.Conv2d(32, 32, (21, 11), (2, 1), (10, 5)),
        nn.Hardtanh(0, 20),
        nn.Flatten(1, 2),
    )
    gru, head = nn.GRU(32 * 20, width, 3, bidirectional=True), nn.Linear(2 * width, 29)

    def run(spectrogram: Any) -> Any:
        frames = front(spectrogram[:, None]).permute(2, 0, 1)
        return head(gru(frames)[0]).log_softmax(-1)

    return nn.ModuleList([front, gru, head]), run
