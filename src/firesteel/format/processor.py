"""What this machine's processor can run."""

import functools
import platform
from collections.abc import Sequence


@functools.cache
def _features() -> frozenset[str]:
    import llvmlite.binding as llvm

    # LLVM also asks whether the operating system saves the registers of each extension.
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def lacks(architecture: str, features: Sequence[str]) -> list[str]:
    """What this machine is missing to run code for that architecture with those features."""
    if architecture != platform.machine():
        return [architecture]
    return [name for name in features if name not in _features()]
