"""What this machine's processor can run."""

import ctypes
import functools
import platform
from collections.abc import Sequence

AARCH64_CAPABILITIES = {"dotprod": 1 << 20}
"""The features that LLVM does not report, and their bits in Linux's AT_HWCAP."""
_AT_HWCAP = 16


@functools.cache
def _features() -> frozenset[str]:
    import llvmlite.binding as llvm

    # LLVM also asks whether the operating system saves the registers of each extension.
    found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if platform.machine() == "aarch64":
        bits = ctypes.CDLL(None).getauxval(_AT_HWCAP)
        found |= {name for name, bit in AARCH64_CAPABILITIES.items() if bits & bit}
    return frozenset(found)


def identity() -> list[str]:
    """All that decides which code the target "host" stands for."""
    return [platform.machine(), *sorted(_features())]


def lacks(architecture: str, features: Sequence[str]) -> list[str]:
    """What this machine is missing to run code for that architecture with those features."""
    if architecture != platform.machine():
        return [architecture]
    return [name for name in features if name not in _features()]
