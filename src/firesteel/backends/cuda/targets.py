"""The GPU architectures."""

from collections.abc import Callable
from dataclasses import dataclass

from firesteel.errors import DeviceError, TargetError


@dataclass(frozen=True)
class Target:
    capability: int
    processors: int  # Of its largest GPU.
    shared_bytes: int  # The most that a block gets on every GPU that runs its code.

    @property
    def name(self) -> str:
        return f"cuda:sm_{self.capability}"

    @property
    def is_hopper(self) -> bool:
        """Whether it has warp-group products, the copy engine and dependent launches. Code with
        the first runs on no other architecture, not even a later one."""
        return self.capability == 90


@dataclass(frozen=True)
class Settings:
    """All that decides a kernel's source, beside the kernel itself and its tile."""

    target: Target
    tf32: bool = False
    large_tensors: bool = False
    # The slots that hold weights in every launch, and those that may be unaligned in any.
    constants: frozenset[int] = frozenset()
    unaligned: frozenset[int] = frozenset()
    writes_output: bool = False  # In any launch.


PORTABLE, HOPPER = Target(80, 108, 99 << 10), Target(90, 132, 227 << 10)
TARGETS = {target.name: target for target in (PORTABLE, HOPPER)}


def find(name: str, capability: Callable[[], int]) -> Target:
    """The target of this name. "cuda" is the best one for a GPU of this machine's capability."""
    if name in TARGETS:
        return TARGETS[name]
    if name != "cuda":
        raise TargetError(f"there is no target {name!r}. Use one of: cuda, {', '.join(TARGETS)}")
    try:
        present = capability()
    except DeviceError as error:
        raise DeviceError(
            f"{error}. To build without a GPU, name its architecture: {' or '.join(TARGETS)}"
        ) from error
    if present < PORTABLE.capability:
        raise TargetError(f"this GPU is sm_{present}, and Firesteel needs sm_80 or later")
    return HOPPER if present == HOPPER.capability else PORTABLE
