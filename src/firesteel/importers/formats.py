"""Which format a model has, and the way out for the formats that Firesteel does not read.

Contents decide where they can, as `.pb`, `.pt` and `.engine` each stand for several formats.
"""

import enum
import io
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from firesteel.errors import FileError, ModelError, UnsupportedError
from firesteel.format.container import MAGIC

# Enough for a licence in comments before a text file's first layer.
_HEAD = 1 << 18


class Format(enum.Enum):
    ONNX = "an ONNX model"
    CAFFE_TEXT = "a Caffe model"
    CAFFE_WEIGHTS = "a Caffe model's weights"
    GRAPH = "a frozen TensorFlow graph"
    GRAPH_TEXT = "a frozen TensorFlow graph as text"
    SAVED_MODEL = "a TensorFlow SavedModel"
    KERAS = "a Keras file"
    TENSORFLOW = "a TensorFlow or Keras object"
    PYTORCH = "a PyTorch model"


_ORIGINAL = "Give the ONNX, TensorFlow, Caffe or PyTorch model that it was made from"
_FROM_TORCH = (
    "Load it into its PyTorch module, and call fs.build(module, example_inputs=...), or save "
    "a .pt2 file with torch.export.save"
)
_PLAN = f"a TensorRT plan, which holds code for one GPU and no graph. {_ORIGINAL}"
_ASCEND = f"an Ascend offline model, which ATC compiled for one chip. {_ORIGINAL}"
_PICKLE = f"a Python pickle, which Firesteel never opens, as that would run its code. {_FROM_TORCH}"
_MINDSPORE = (
    "a MindSpore or Ascend graph. Export the network again, with "
    'mindspore.export(..., file_format="ONNX")'
)
_CHECKPOINT = (
    "part of a TensorFlow checkpoint. Restore it in TensorFlow, and export a SavedModel or a "
    "frozen graph"
)
_ARCHIVE = "an archive. Unpack it, and give the model inside"
_BY_CONTENTS = {
    rb"[pf]trt": _PLAN,
    rb"IMOD": _ASCEND,
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"[^\x08]...TFL3": (
        f"a TensorFlow Lite model. {_ORIGINAL}, or convert it: "
        "python -m tf2onnx.convert --tflite MODEL --output model.onnx"
    ),
    rb"[^\x08]...ORTM": f"in ONNX Runtime's own format. {_ORIGINAL}",
    rb"GGUF": "a GGUF file, which has weights but no graph. Export the model to ONNX",
    rb"....\0\0\0\0\{\"": f"a safetensors file, which has weights but no graph. {_FROM_TORCH}",
    rb"7767517\s": f"an ncnn model. {_ORIGINAL}",
    rb"(<\?xml[^>]*>\s*)?<net\s": f"an OpenVINO model. {_ORIGINAL}",
    rb"\x1f\x8b\x08|[^\x08].{256}ustar(\0|  )": _ARCHIVE,
}
_BY_SUFFIX = {
    ".air": _MINDSPORE,
    ".mindir": _MINDSPORE,
    ".om": _ASCEND,
    ".plan": _PLAN,
    ".trt": _PLAN,
    ".pkl": _PICKLE,
    ".pickle": _PICKLE,
    ".meta": _CHECKPOINT,
    ".index": _CHECKPOINT,
    ".pdmodel": "a PaddlePaddle model. Convert it to ONNX with paddle2onnx",
    ".mlmodel": f"a Core ML model. {_ORIGINAL}",
}
# A node's length, its name's length and its name, and then its operator.
_GRAPH = re.compile(rb"\n[\x80-\xff]*[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][ -~]+\x12[\x01-\x7f]\w")
_CAFFE_TEXT = re.compile(rb"(?<![\w/])layers?\s*:?\s*[{<\[]")
_GRAPH_TEXT = re.compile(rb"(?m)^\W*node\s*:?\s*[{<]")


def recognize(model: Any) -> Format:
    """A model's format. What is nothing else is left to the ONNX importer to read or refuse."""
    if isinstance(model, bytes | bytearray | memoryview):
        data = bytes(model)
        return _of_contents(data[:_HEAD], io.BytesIO(data), "", "the model")
    if isinstance(model, str | os.PathLike):
        try:
            return _of_path(Path(model), repr(str(model)))
        except OSError as error:
            raise FileError(f"cannot read {str(model)!r}: {error.strerror}") from None
    # By name, so that neither framework is imported for the other's sake.
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if packages & {"tensorflow", "keras", "tf_keras"}:
        return Format.TENSORFLOW
    return Format.PYTORCH if "torch" in packages else Format.ONNX


def _refuse_foreign(head: bytes, what: str) -> None:
    """Raise if a file that begins like this is of a kind that Firesteel does not read."""
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{what} is a Git LFS pointer, not the model. Run `git lfs pull`")
    if head.startswith(MAGIC):
        raise ModelError(f"{what} is already an engine. Open it with fs.load")
    for pattern, kind in _BY_CONTENTS.items():
        if re.match(pattern, head, re.DOTALL):
            raise UnsupportedError(f"{what} is {kind}")


def contents(file: str | os.PathLike[str] | bytes, what: str) -> bytes:
    """All of a file that is of no foreign kind."""
    try:
        data = Path(file).read_bytes() if isinstance(file, str | os.PathLike) else bytes(file)
    except OSError as error:
        raise FileError(f"cannot read {what}: {error.strerror}") from None
    _refuse_foreign(data, what)
    return data


def _of_path(path: Path, what: str) -> Format:
    if path.is_dir():
        return _of_folder(path, what)
    if path.exists() and not path.is_file():  # A pipe cannot give its first bytes twice.
        return Format.ONNX
    with path.open("rb") as file:
        found = _of_contents(file.read(_HEAD), path, path.suffix.lower(), what)
    return Format.SAVED_MODEL if path.name in ("saved_model.pb", "saved_model.pbtxt") else found


def _of_folder(path: Path, what: str) -> Format:
    for name in ("saved_model.pb", "saved_model.pbtxt"):
        if (path / name).is_file():
            return _of_path(path / name, repr(str(path / name)))
    if (path / "checkpoint").is_file():
        raise UnsupportedError(f"{what} holds {_CHECKPOINT}")
    patterns = ("*.onnx", "*.pb", "*.prototxt", "*.pt2", "*.keras", "*/*.onnx", "*/saved_model.pb")
    inside = next((x for pattern in patterns for x in sorted(path.glob(pattern))), None)
    example = f", such as {str(inside)!r}" if inside else ""
    raise FileError(f"{what} is a directory, and no SavedModel. Give the model's file{example}")


def _of_contents(head: bytes, source: Path | io.BytesIO, suffix: str, what: str) -> Format:
    _refuse_foreign(head, what)
    if head.startswith(b"PK\x03\x04"):
        return _of_archive(source, what)
    if head.startswith(b"\x89HDF"):
        return Format.KERAS
    if suffix in _BY_SUFFIX:
        raise UnsupportedError(f"{what} is {_BY_SUFFIX[suffix]}")
    if suffix == ".caffemodel":
        return Format.CAFFE_WEIGHTS
    if head.startswith(b"\x08"):  # ONNX begins with its version.
        return Format.ONNX
    if suffix == ".pb" or _GRAPH.match(head):
        return Format.GRAPH
    if _GRAPH_TEXT.search(head) and suffix != ".prototxt":
        return Format.GRAPH_TEXT
    is_caffe = suffix == ".prototxt" or (suffix != ".onnx" and _CAFFE_TEXT.search(head))
    return Format.CAFFE_TEXT if is_caffe else Format.ONNX


def _of_archive(source: Path | io.BytesIO, what: str) -> Format:
    try:
        with zipfile.ZipFile(source) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise ModelError(f"{what} is a truncated or damaged zip archive ({error})") from None
    if names & {"archive_format", "serialized_exported_program.json"}:
        return Format.PYTORCH
    if {"config.json", "model.weights.h5"} <= names:
        return Format.KERAS
    if "constants.pkl" in names:
        raise UnsupportedError(
            f"{what} is a TorchScript file. Call fs.build(module, example_inputs=...) on the "
            "module that it was made from, or export that with torch.export or to ONNX"
        )
    raise UnsupportedError(f"{what} is {_PICKLE if 'data.pkl' in names else _ARCHIVE}")


def companions(path: Path) -> list[Path]:
    """The other files that may be part of a Caffe model or a SavedModel."""
    folder = path if path.is_dir() else path.parent
    patterns = ("*.caffemodel", "*.prototxt", "saved_model.pb*", "variables/*")
    return [file for pattern in patterns for file in folder.glob(pattern)]
