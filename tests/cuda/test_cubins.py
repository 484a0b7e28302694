"""Ahead-of-time builds, which need no GPU, and the instructions in what they make."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import firesteel as fs
from firesteel import graph, ops
from firesteel.backends.cuda import tiles
from firesteel.backends.cuda.targets import HOPPER, Settings
from firesteel.format import cuda
from tests import graphs
from tests.cuda import engines
from tests.cuda.test_kernels import attention
from tests.quantize import networks

pytestmark = pytest.mark.heavy


def kernels(engine, tmp_path):
    """Each variant, the length of its result's rows, and its machine code as text."""
    import triton

    (program,) = engine.image.manifest.programs
    lengths = {x.kernel: int(re.findall(r"\d+", x.result)[-1]) for x in program.launches}
    for n, kernel in enumerate(cuda.from_parts(engine.image.parts(f"{program.target}/kernels"))):
        for variant in kernel.variants:
            (file := tmp_path / "kernel.cubin").write_bytes(variant.cubin)
            command = [triton.knobs.nvidia.nvdisasm.path, "-c", file]
            yield variant, lengths[n], subprocess.check_output(command, text=True)


def check(engine, tmp_path, is_half, tf32=False):
    products = 0
    for variant, length, code in kernels(engine, tmp_path):
        uses_tensor_cores = bool(re.search(r"\bHG?MMA\b", code))
        is_product = variant.name in ("tiledmatmul", "tiledconv", "flashattention")
        assert uses_tensor_cores == (is_product and (is_half or tf32)), variant.tile
        assert bool(variant.ptx) != variant.starts_early
        assert b"device.py" not in variant.cubin + variant.ptx
        # Rows of a ragged length are unaligned.
        if variant.name == "tiledconv" or (
            length % 8 == 0 and (is_product or variant.name == "reduce")
        ):
            assert re.search(r"\b(LDG|LDGSTS)\.E[.\w]*\.(64|128)\b|UTMALDG", code), variant.tile
        products += is_product
    assert products >= 4


@pytest.mark.parametrize(
    ("target", "precision", "tf32"),
    [
        ("cuda:sm_90", "fp16", False),
        ("cuda:sm_80", "bf16", False),
        ("cuda:sm_90", "model", False),
        ("cuda:sm_80", "model", True),
        ("cuda:sm_90", "model", True),
    ],
)
@pytest.mark.parametrize("name", ["transformer", "residual"])
def test_tensor_cores_and_vector_loads(name, target, precision, tf32, tmp_path):
    if name == "transformer":
        model, shapes = networks.transformer(384, 6), {"x": (8, 128, 384), "keep": (8, 1, 1, 128)}
    else:
        model, shapes = networks.residual_network(64, 224), {"x": (8, 3, 224, 224)}
    keywords = {"precision": precision, "options": {"tf32": tf32}, "shapes": shapes}
    check(fs.build(model, target=target, **keywords), tmp_path, precision != "model", tf32)


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_80"])
@pytest.mark.parametrize("name", ["transformer", "residual"])
def test_int8_takes_the_integer_tensor_cores(name, target, tmp_path):
    if name == "transformer":
        model, sample = networks.transformer(384, 6), networks.transformer_inputs(8, 128, 384)
    else:
        model, sample = networks.residual_network(64, 224), {"x": graphs.random(8, 3, 224, 224)}
    shapes = {name: x.shape for name, x in sample.items()}
    engine = fs.build(model, target=target, precision="int8", calibration=[sample], shapes=shapes)
    products = [x for x in kernels(engine, tmp_path) if x[0].name.startswith("tiled")]
    assert len(products) >= 4
    for variant, _, code in products:
        assert re.search(r"\bIG?MMA\b", code) and not re.search(r"\bHG?MMA\b", code), variant.tile
        assert re.search(r"\b(LDG|LDGSTS)\.E[.\w]*\.(64|128)\b|UTMALDG", code), variant.tile


@pytest.mark.parametrize("precision", ["model", "fp16"])
@pytest.mark.parametrize("name", ["resnet50", "minilm", "vit_base"])
def test_benchmark_models(name, precision, tmp_path):
    from benchmarks import models

    shapes = {name: x.shape for name, x in models.inputs(name).items()}
    engine = fs.build(models.fetch(name), target="cuda:sm_90", precision=precision, shapes=shapes)
    check(engine, tmp_path, precision == "fp16")


def test_with_no_gpu_an_engine_builds_and_says_why_it_cannot_run(tmp_path):
    script = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import firesteel as fs
from tests import onnx_models
model = onnx_models.parse("g (float[n] x) => (y) { y = Relu(x) }")
for target in ("cuda", "cuda:sm_80"):
    try:
        fs.build(model, target=target).run([[1.0]])
    except fs.DeviceError as error:
        print(error)
print(fs.build(model, target=["cuda:sm_90", "host"]).device.name)
"""
    root = Path(__file__).parents[2]
    lines = subprocess.check_output(
        [sys.executable, "-c", script], text=True, cwd=root
    ).splitlines()
    assert "NVIDIA driver" in lines[0] and "cuda:sm_80 or cuda:sm_90" in lines[0]
    assert "NVIDIA driver" in lines[1] and lines[2] == "cpu"


def test_an_unknown_architecture():
    with pytest.raises(fs.TargetError, match="cuda, cuda:sm_80, cuda:sm_90"):
        fs.build(networks.residual_network(), target="cuda:sm_35")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_attention_with_long_heads_fits_the_least_shared_memory(dtype):
    traced = graphs.trace(attention, *[(dtype, ("b", "n", 256))] * 3, ("b", "n", "n"))
    engine = engines.build(traced, "cuda:sm_80")
    (kernel,) = cuda.from_parts(engine.image.parts("cuda:sm_80/kernels"))
    assert all(variant.shared_bytes <= 99 << 10 for variant in kernel.variants)


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_80"])
def test_blocks_of_any_size_are_clipped_to_bytes(target, tmp_path):
    def function(x):
        clipped = (ops.rint(ops.clip(y, -128, 127)) for y in (x, x[:1], x[:2], x[:4]))
        return [ops.cast(ops.cast(y, "int32"), "int8") for y in clipped]

    for _, _, code in kernels(engines.build(graphs.trace(function, (999,)), target), tmp_path):
        assert re.search(r"\b[FI]2IP\b", code) and "FRND" not in code


@pytest.mark.parametrize("result", ["float16", "float32", "float64"])
def test_resident_tiles_leave_room_for_their_results(result, tmp_path):
    w = graph.constant(graphs.random(512, 512, dtype="float16"))
    traced = graphs.trace(lambda x: ops.cast(x @ w, result), ("float16", ("n", 512)))
    for tile in [x for x in tiles.for_product(w.dtype, Settings(HOPPER)) if x.residents]:
        with mock.patch.object(tiles, "for_product", lambda *_, only=tile: [only]):
            ((variant, _, _),) = kernels(engines.build(traced, HOPPER.name), tmp_path)
        assert "resident" in variant.tile or result != "float16"
