"""The options that say how a model is read and built, for each command that takes a model."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import firesteel as fs
from firesteel.cli import images, operators, options, shapes, terminal, values

_READING, _COMPILING, _GPU = "Reading the model", "Compiling", "Compiling for a GPU"
_PRECISION = "Reduced precision"
# To NumPy, "float" has 64 bits, and to ONNX it has 32.
_TYPE_NAMES = {"float": "float32", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_Texts = list[str] | None


def _repeated(name: str, metavar: str, panel: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=f"{text} Repeatable.", rich_help_panel=panel)


def _single(name: str, metavar: str, text: str, panel: str = _PRECISION) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel)


def _flag(name: str, panel: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


@dataclass(frozen=True)
class Recipe:
    """Each field is an option."""

    shapes: Annotated[
        _Texts,
        _repeated(
            "--shape",
            "NAME=SIZES",
            _READING,
            "An input's shape: `x=1,3,224,224`, or with names and ranges, "
            "`x=batch:1..8,3,height,?`.",
        ),
    ] = None
    dtypes: Annotated[
        _Texts,
        _repeated(
            "--dtype", "NAME=TYPE", _READING, "The type of an input or an output: `x=uint8`."
        ),
    ] = None
    constants: Annotated[
        _Texts,
        _repeated(
            "--constant",
            "NAME=VALUE",
            _READING,
            "Pin an input to values or to a file's: `sr=16000`, `mask=mask.npy`.",
        ),
    ] = None
    cut_inputs: Annotated[
        _Texts, _repeated("--cut-input", "TENSOR", _READING, "Start at this tensor.")
    ] = None
    cut_outputs: Annotated[
        _Texts, _repeated("--cut-output", "TENSOR", _READING, "End at this tensor.")
    ] = None
    weights: Annotated[
        Path | None,
        _single("--weights", "FILE", "A .caffemodel that is not beside its prototxt.", _READING),
    ] = None
    signature: Annotated[
        str | None, _single("--signature", "NAME", "Which of a SavedModel's to read.", _READING)
    ] = None
    pictures: Annotated[
        _Texts,
        _repeated(
            "--image",
            "SETTINGS",
            _READING,
            "Take pictures of any size: perhaps an input's name, and the keywords of ImageInput. "
            "`'x fit=crop shorter=256 mean=0.485,0.456,0.406 std=0.229,0.224,0.225'`.",
        ),
    ] = None
    operator_files: options.Operators = None
    targets: Annotated[
        _Texts,
        _repeated(
            "--target",
            "TARGET",
            _COMPILING,
            "host (the default), x86-64-v2, x86-64-v3, x86-64-v4, aarch64, cuda or cuda:sm_90. "
            "Some CPU targets take +vnni, +bf16 or +dotprod.",
        ),
    ] = None
    is_refittable: Annotated[
        bool,
        _flag("--refittable", _COMPILING, "Let the engine take new weights without the compiler."),
    ] = False
    skipped_passes: Annotated[
        _Texts, _repeated("--skip-pass", "PASS", _COMPILING, "Leave out an optimization.")
    ] = None
    enabled_passes: Annotated[
        _Texts,
        _repeated("--enable-pass", "PASS", _COMPILING, "Add one that is off, such as unsafe-math."),
    ] = None
    refuses_host_operators: Annotated[
        bool, _flag("--no-host-operators", _COMPILING, "Fail if any operator would run in Python.")
    ] = False
    allowed_host_operators: Annotated[
        _Texts,
        _repeated(
            "--allow-host-operator",
            "TYPE",
            _COMPILING,
            "Let this type of operator run in Python, and refuse the others.",
        ),
    ] = None
    precision: Annotated[
        str,
        _single(
            "--precision",
            "PRECISION",
            "model (the types in the file), fp16, bf16, int16, int8 or all-fp16.",
        ),
    ] = "model"
    layer_rules: Annotated[
        _Texts,
        _repeated(
            "--layer",
            "LAYER=PRECISION",
            _PRECISION,
            "An exception for a layer's name, a pattern or an operator type: `Conv=fp32`.",
        ),
    ] = None
    layer_file: Annotated[
        Path | None,
        _single(
            "--layer-file", "FILE", "Such exceptions as JSON, as `firesteel tune` writes them."
        ),
    ] = None
    calibration_data: Annotated[
        Path | None,
        _single("--calibration", "FOLDER", "For int8: typical inputs, a .npz or .npy file each."),
    ] = None
    calibration_cache: Annotated[
        Path | None,
        _single(
            "--calibration-cache", "FILE", "Read the calibration from this JSON file, or write it."
        ),
    ] = None
    calibration_method: Annotated[
        str | None,
        _single(
            "--calibrator",
            "METHOD",
            "Such as percentile (the default), entropy or min-max. An unknown one lists them all.",
        ),
    ] = None
    smoothing: Annotated[
        float | None,
        _single(
            "--smoothing",
            "SHARE",
            "How much of a channel's excess range moves into the weights: 0 to 1, by default 0.5.",
        ),
    ] = None
    skips_bias_correction: Annotated[
        bool, _flag("--no-bias-correction", _PRECISION, "Leave the mean error of int8 weights in.")
    ] = False
    refuses_cpu_operators: Annotated[
        bool, _flag("--no-cpu-operators", _GPU, "Fail if any operator has no GPU kernel.")
    ] = False
    allowed_cpu_operators: Annotated[
        _Texts,
        _repeated(
            "--allow-cpu-operator",
            "TYPE",
            _GPU,
            "Let this type of operator run on the CPU, and refuse the others.",
        ),
    ] = None
    gpu_streams: Annotated[
        int, _single("--gpu-streams", "N", "The most independent launches to run at once.", _GPU)
    ] = 4
    allows_tf32: Annotated[
        bool, _flag("--tf32", _GPU, "Let float32 products round their operands to 10 bits.")
    ] = False
    has_large_tensors: Annotated[
        bool, _flag("--large-tensors", _GPU, "Index with 64 bits, for 2^31 elements or more.")
    ] = False
    tuning_points: Annotated[
        _Texts,
        _repeated(
            "--tune",
            "SIZES",
            _GPU,
            "Time tiles on this machine's GPU at these free sizes: `batch=1,length=128`, "
            'or `""` for a model that has none.',
        ),
    ] = None

    @property
    def is_default(self) -> bool:
        return self == Recipe(operator_files=self.operator_files)

    @property
    def only_reads(self) -> bool:
        return self.compiling() == Recipe().compiling()

    def pins(self) -> list[values.Assignment]:
        return list(map(values.assignment, self.constants or ()))

    def pinned(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for pin in self.pins():
            if pin.name is None:
                raise fs.OptionError("--constant takes NAME=VALUE, such as sr=16000")
            if pin.name in arrays:
                raise fs.OptionError(f"--constant is given twice for {pin.name!r}")
            arrays[pin.name] = pin.array()
        return arrays

    def reading(self) -> dict[str, Any]:
        """The keywords of `fs.read`."""
        types = shapes.pairs(self.dtypes, "--dtype", "NAME=TYPE, such as x=uint8")
        return {
            "shapes": shapes.shapes(self.shapes),
            "dtypes": {name: _element_type(text) for name, text in types.items()},
            "constants": self.pinned(),
            "inputs": self.cut_inputs or None,
            "outputs": self.cut_outputs or None,
            "operators": operators.load(self.operator_files) or None,
            "weights": self.weights,
            "signature": self.signature,
        }

    def compiling(self) -> dict[str, Any]:
        """The keywords that `fs.build` adds."""
        allowed = _listed(self.allowed_host_operators) or not self.refuses_host_operators
        on_cpu = _listed(self.allowed_cpu_operators) or not self.refuses_cpu_operators
        return {
            "target": _listed(self.targets) or ["host"],
            "images": images.image_inputs(self.pictures),
            "precision": self.precision,
            "layers": self._layers(),
            "calibration": self._calibration(),
            "refittable": self.is_refittable,
            "options": {
                "skip_passes": _listed(self.skipped_passes),
                "enable_passes": _listed(self.enabled_passes),
                "host_operators": allowed,
                "cpu_operators": on_cpu,
                "streams": self.gpu_streams,
                "tf32": self.allows_tf32,
                "large_tensors": self.has_large_tensors,
                "tune": list(map(_tuning_point, self.tuning_points or ())),
            },
        }

    def _layers(self) -> dict[str, str]:
        from firesteel.quantize import layers

        rules = layers.rules(self.layer_file)
        for text in self.layer_rules or ():
            layer, _, precision = text.rpartition("=")
            if not layer:
                raise fs.OptionError(
                    f"--layer takes LAYER=PRECISION, such as Conv=fp32, not {text!r}"
                )
            rules.pop(layer, None)  # The last rule wins.
            rules[layer] = precision
        return rules

    def _calibration(self) -> Any:
        data = self.samples(self.calibration_data)
        given: dict[str, Any] = {
            "data": data,
            "cache": self.calibration_cache,
            "method": self.calibration_method,
            "smoothing": self.smoothing,
            "bias_correction": False if self.skips_bias_correction else None,
        }
        given = {key: value for key, value in given.items() if value is not None}
        if given.keys() == {"data"}:
            return data
        return fs.Calibrator(**given) if given else None

    def samples(self, folder: Path | None) -> Any:
        """A folder of samples, as `calibration` and `data` take it."""
        return images.samples(folder) if self.pictures else folder

    def files(self) -> list[Path]:
        """Those that it reads, which no output may replace."""
        own = (self.weights, self.layer_file, self.calibration_cache, self.calibration_data)
        return [*values.paths(self.pins()), *filter(None, own), *(self.operator_files or ())]

    def build(self, model: Path, report: Callable[[str], object] = str) -> "fs.Engine":
        keywords = self.reading() | self.compiling()
        with terminal.progress_bar() as progress:
            return fs.build(model, progress=progress, report=report, **keywords)


def _element_type(text: str) -> str:
    name = _TYPE_NAMES.get(text.lower(), text.lower())
    # NumPy also reads lists of fields, and codes such as "i8", which has 64 bits.
    if not name.isidentifier() or len(name) < len("int8"):
        raise fs.OptionError(f"--dtype takes a type such as uint8, int32 or float16, not {text!r}")
    return name


def _tuning_point(text: str) -> dict[str, int]:
    form = "NAME=NUMBER for each free size, such as batch=1,length=128"
    sizes = shapes.pairs(_listed([text]) if text else (), "--tune", form)
    if not all(re.fullmatch(shapes.NUMBER, size) for size in sizes.values()):
        raise fs.OptionError(f"--tune takes {form}, not {text!r}")
    return {name: int(size) for name, size in sizes.items()}


def _listed(texts: _Texts) -> list[str]:
    """Unlike a tensor's name, these never hold a comma, so one may separate them."""
    return [word.strip() for text in texts or () for word in text.split(",")]


def takes_recipe(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command all of `Recipe`'s options, which it receives as its parameter `recipe`."""
    own, added = dict(inspect.signature(command).parameters), inspect.signature(Recipe).parameters
    del own["recipe"]

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        command(recipe=Recipe(**{name: given.pop(name) for name in added}), **given)

    parameters = [*own.values(), *added.values()]
    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {each.name: each.annotation for each in parameters}
    return gathering
