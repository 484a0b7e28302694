import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import firesteel as fs

pytestmark = pytest.mark.heavy


def example(name, *arguments):
    command = [sys.executable, "-m", f"examples.{name}", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_classify_a_folder(tmp_path):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from PIL import Image

    from benchmarks import models, pictures

    y, x = np.indices((300, 480))
    patterns = {
        "a.PNG": (x // 30 + y // 30) % 2,
        "b.jpg": np.sin(np.hypot(x - 240, y - 150) / 5) > 0,
    }
    for name, pattern in patterns.items():
        Image.fromarray(np.uint8(pattern[..., None] * [250, 200, 90])).save(tmp_path / name)
    (tmp_path / "broken.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:2000])
    printed = example("classify_folder", tmp_path, "--output", tmp_path / "labels")

    config = json.loads(Path(hf_hub_download("microsoft/resnet-18", "config.json")).read_text())
    session, expected = onnxruntime.InferenceSession(models.fetch("resnet18")), []
    for path in map(tmp_path.joinpath, patterns):
        (logits,) = session.run(None, {"pixel_values": pictures.open_pillow(path, drafts=False)})
        expected.append({"name": str(path), "value": config["id2label"][str(logits.argmax())]})
    assert lines(tmp_path / "labels") == expected
    assert "broken.jpg" in printed and "The bottleneck is" in printed


def test_find_text_in_a_video(tmp_path):
    example("find_text", tmp_path / "drawn.mp4", "--lines", tmp_path / "boxes")
    frames = [item.value for item in fs.pipeline.video(tmp_path / "drawn.mp4")]
    assert len(frames) == 24
    for frame, line in zip(frames, lines(tmp_path / "boxes"), strict=True):
        boxes, answers = line["value"]
        assert answers == [False, True]
        edges = [fs.pipeline.to_rgb(frame)[round(top), round(left) + 50] for left, top, *_ in boxes]
        np.testing.assert_allclose(edges, [(0, 170, 0), (230, 0, 0)], atol=50)
