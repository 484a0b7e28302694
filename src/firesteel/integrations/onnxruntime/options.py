"""The options of a session and of a run, and execution providers."""

from __future__ import annotations

import enum
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NoReturn, TypeAlias

import firesteel as fs
from firesteel.arguments import of_type

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0  # With 0, one for each core.
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    precision: str = "model"  # Firesteel's own: what `build` takes.
    free_sizes: dict[str, int] = field(default_factory=dict)
    optimized_model_filepath: str = ""
    # The rest tune parts of ONNX Runtime that an engine does not have.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_sizes[name] = operator.index(size)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise fs.OptionError(f"there is no session config entry {key!r}")
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise fs.UnsupportedError(
            f"{path!r} has operators for ONNX Runtime, which an engine cannot call. Write them as "
            "`fs.Operator`s, build the model with those, and give the engine to the session"
        )


class RunOptions:
    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._is_terminated, self._runs = False, set[fs.Future[Any]]()

    @property
    def terminate(self) -> bool:
        """While this is set, the runs that have these options stop with `CancelledError`."""
        return self._is_terminated

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        self._is_terminated = is_set
        for run in self._runs.copy() if is_set else ():
            run.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """The entries tune parts of ONNX Runtime that an engine does not have."""

    def govern(self, run: fs.Future[Any]) -> None:
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        if self._is_terminated:
            run.cancel()


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    has_gpu = find_spec("triton") and any(device.kind == "cuda" for device in fs.devices())
    return [CUDA, CPU] if has_gpu else [CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose_providers(
    providers: Providers | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[dict[str, dict[str, str]], fs.Device]:
    """The providers that can be had, best first and with their options, and the first's device."""
    listed = list(of_type("providers", providers, Iterable | None, "a list") or ())
    of_type("provider_options", options, Sequence | None, "a list")
    is_paired = options is None or len(options) == len(listed)
    if isinstance(providers, str) or not is_paired:
        raise fs.OptionError("providers must be a list, and provider_options one of that length")
    chosen: dict[str, dict[str, str]] = {}
    for entry, paired in zip(listed, options or [{}] * len(listed), strict=True):
        of_type("a provider", entry, str | tuple | list, "a name, or a name and its options")
        name, settings = (entry, paired) if isinstance(entry, str) else entry
        if name == CPU or name in get_available_providers():
            chosen.setdefault(name, {str(key): str(value) for key, value in settings.items()})
        else:
            warnings.warn(f"{name} is not available, so it is passed over", stacklevel=3)
    chosen.setdefault(CPU, {})
    is_gpu = next(iter(chosen)) == CUDA
    return chosen, fs.Device(f"cuda:{chosen[CUDA].get('device_id', 0)}" if is_gpu else "cpu")
