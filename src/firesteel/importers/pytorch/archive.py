"""Reading a `.pt2` file without running any of it.

`torch.export.load` unpickles the example inputs and some weights, passes the text of each size to
`eval`, imports the modules that the file names, and writes the file's names into Python source.
Here PyTorch sees only the raw tensors, and the graph after every string in it has been checked.
"""

import ast
import io
import json
import os
import re
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export.pt2_archive import _package, constants
from torch.utils import _pytree as pytree

from firesteel.errors import Error, ModelError, UnsupportedError
from firesteel.importers.pytorch import translation
from firesteel.importers.unknown import unknown_operators

_MODEL = "model"
_GRAPH = constants.MODELS_FILENAME_FORMAT.format(_MODEL)
_RAW = (constants.WEIGHT_FILENAME_PREFIX, constants.TENSOR_CONSTANT_FILENAME_PREFIX)
_IF_TRUSTED = "If you trust the file, give Firesteel the result of torch.export.load"
_NAME, _PATH = re.compile(r"\w*"), re.compile(r"[\w.-]*")
_PATHS = ("parameter_name", "buffer_name", "tensor_constant_name")  # Through a model's modules.
_OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)")
_FUNCTIONS = {
    *(f"{function.__module__}.{function.__name__}" for function in serialize._SYM_OPS),
    "_operator.getitem",
    *(f"torch.ops.higher_order.{name}" for name in ("cond", "scan", "while_loop")),
    *(f"torch.ops.higher_order.wrap_with_{name}" for name in ("autocast", "set_grad_enabled")),
}
# They reach outside the model, even while it is only traced.
_EFFECTS = ("aten::from_file", "aten::_print")
# What SymPy writes for a size, besides the names in `torch.utils._sympy.functions`.
_ALGEBRA = """Abs Add And Equality ExprCondPair Float GreaterThan Integer LessThan Max Min Mul Not
    Or Piecewise Pow Rational StrictGreaterThan StrictLessThan Symbol Unequality ceiling false floor
    oo true""".split()  # noqa: SIM905


def load(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Any:
    is_path = isinstance(source, str | os.PathLike)
    what = repr(str(source)) if is_path else "the model"
    try:
        file = os.fspath(source) if is_path else io.BytesIO(source)  # type: ignore[arg-type]
        with _package.PT2ArchiveReader(file) as archive:
            _refuse_code(archive, what)
            return _program(archive, what)
    except Error:
        raise
    except Exception as error:
        cause = translation.cause_of(error)
        raise ModelError(
            f"{what} is damaged, or is no .pt2 file that PyTorch {torch.__version__} reads: {cause}"
        ) from error


def _refuse_code(archive: Any, what: str) -> None:
    names = archive.get_file_names()
    if _GRAPH not in names:
        raise UnsupportedError(
            f"{what} has no graph from torch.export.save. It is an AOTInductor package, which "
            "holds only compiled code, or is from an old PyTorch. Export the model again"
        )
    for config, folder in (
        (constants.WEIGHTS_CONFIG_FILENAME_FORMAT, constants.WEIGHTS_DIR),
        (constants.CONSTANTS_CONFIG_FILENAME_FORMAT, constants.CONSTANTS_DIR),
    ):
        if f"{folder}{_MODEL}.pt" in names:
            raise UnsupportedError(f"{what} has its weights in a pickle. {_IF_TRUSTED}")
        payloads = _package._load_payload_config(archive, config.format(_MODEL))
        for name, entry in payloads.config.items():
            if entry.use_pickle or not entry.path_name.startswith(_RAW):
                raise UnsupportedError(
                    f"{what} has {name!r} in a pickle, and to open that would run its code. "
                    f"{_IF_TRUSTED}"
                )
            _check_name(name, what, _PATH)


def _program(archive: Any, what: str) -> Any:
    document = json.loads(archive.read_bytes(_GRAPH))
    rules, module = document.pop("guards_code", []), document["graph_module"]
    document.pop("torch_version", None)
    module.pop("treespec_namedtuple_fields", None)
    call = module.pop("module_call_graph")[0]["signature"]
    missing: list[tuple[str, str]] = []
    _check(document, "", missing, what)
    if missing:
        raise unknown_operators(missing)
    given, returned = (_plain(json.loads(call[side])[1]) for side in ("in_spec", "out_spec"))
    count = len(pytree.tree_leaves(given))
    signature = {
        "inputs": [],
        "outputs": [],
        "in_spec": pytree.treespec_dumps(pytree.tree_structure(((0,) * count, {}))),
        "out_spec": pytree.treespec_dumps(pytree.tree_structure(returned)),
    }
    module["module_call_graph"] = [{"fqn": "", "signature": signature}]
    program = serialize.ExportedProgramDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.ExportedProgram, document),
        _package._load_state_dict(archive, _MODEL),
        _package._load_constants(archive, _MODEL),
    )
    program._guards_code = rules  # Only parsed, by `guards`.
    return program


def _plain(structure: dict[str, Any]) -> Any:
    """Nested inputs or outputs as lists and dicts, so that no class of the file's is imported."""
    if structure["type"] is None:
        return 0
    children, context = list(map(_plain, structure["children_spec"])), structure["context"]
    keys = json.loads(context) if isinstance(context, str) and context[:1] == "[" else None
    if keys and isinstance(keys[0], list):  # A dataclass lists its fields that are None apart.
        keys = keys[0]
    is_named = keys and len(keys) == len(children)
    return dict(zip(map(str, keys or ()), children, strict=True)) if is_named else children


def _check(item: Any, key: str, missing: list[tuple[str, str]], what: str) -> None:
    """Check each string by its role, and drop the notes on where nodes came from."""
    if isinstance(item, dict):
        if "metadata" in item and ("target" in item or "signature" in item):
            item["metadata"] = {}
        for name, child in item.items():
            if key != "range_constraints":  # Its keys are only compared.
                _check_name(name, what)
            if name in ("target", "as_operator") and isinstance(child, str):
                _check_operator(child, str(item.get("name", "")), missing)
            else:
                _check(child, name, missing, what)
    elif isinstance(item, list):
        for child in item:
            _check(child, key, missing, what)
    elif key == "expr_str":
        _check_size(item, what)
    elif isinstance(item, str) and key not in ("as_string", "as_strings"):  # Those stay literals.
        _check_name(item, what, _PATH if key in _PATHS else _NAME)


def _check_name(name: str, what: str, pattern: re.Pattern[str] = _NAME) -> None:
    if not pattern.fullmatch(name):
        raise UnsupportedError(
            f"{what} has the name {name[:80]!r}, which PyTorch would write into Python source. "
            f"{_IF_TRUSTED}"
        )


def _check_operator(target: str, node: str, missing: list[tuple[str, str]]) -> None:
    """Only tensor operators and arithmetic on sizes may be called."""
    if target in _FUNCTIONS:
        return
    if parts := _OPERATOR.fullmatch(target):
        name = f"{parts[1]}::{parts[2]}" + ("" if parts[3] == "default" else f".{parts[3]}")
        is_tensor_operator = torch._C._dispatch_has_kernel(name) or name.startswith("aten::sym_")
        if not is_tensor_operator or name.startswith(_EFFECTS):
            missing.append((name, node))
    else:
        missing.append((target, node))


def _check_size(text: str, what: str) -> None:
    """It may only apply SymPy's constructors to numbers, to each other, and to a symbol's name."""

    def is_safe(node: ast.AST, caller: str = "") -> bool:
        match node:
            case ast.Call(ast.Name(name) as function, operands, keywords):
                parts = [*operands, *(keyword.value for keyword in keywords)]
                return is_safe(function) and all(is_safe(part, name) for part in parts)
            case ast.Name(name):
                kind = getattr(torch.utils._sympy.functions, name, None)
                return name in _ALGEBRA or (isinstance(kind, type) and hasattr(kind, "is_Function"))
            case ast.Constant(str(literal)):
                pattern = {"Symbol": r"[a-z]+\d+", "Float": r"[\d.e+-]+"}.get(caller)
                return bool(pattern and re.fullmatch(pattern, literal))
            case ast.UnaryOp(ast.USub(), operand):
                return is_safe(operand)
        return isinstance(node, ast.Constant) and isinstance(node.value, int | float)

    if not is_safe(ast.parse(text, mode="eval").body):
        raise ModelError(f"{what} has {text[:80]!r} in place of a size")
