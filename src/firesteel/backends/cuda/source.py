"""The text of one Triton kernel, and what its launch needs."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from firesteel.backends.cuda.targets import Settings
from firesteel.backends.program import Slot
from firesteel.dtypes import DType
from firesteel.symbolic import Dim

SCRATCH = "scratch"
"""As a parameter: `format.cuda.SCRATCH`."""

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from firesteel.backends.cuda import device


@triton.jit
"""


@dataclass(frozen=True)
class Code:
    """A name or a literal in the source."""

    text: str
    is_block: bool = False
    # The names of the masks outside which its lanes belong to no position of the loops.
    masks: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Matrix:
    """What a tensor map describes. Neighbouring columns are neighbours in memory."""

    slot: int
    dtype: DType
    offset: Dim
    rows: Dim
    columns: Dim
    stride: Dim
    box: tuple[int, int]

    @property
    def arguments(self) -> tuple[Hashable, ...]:
        return Slot(self.slot), self.offset, self.rows, self.columns, self.stride


def signature_type(dtype: DType) -> str:
    kind = {"bfloat16": "bf"}.get(dtype.name, "fp" if dtype.kind == "f" else dtype.kind)
    return f"{kind}{8 * dtype.itemsize}"


@dataclass
class Source:
    name: str
    settings: Settings
    warps: int = 4
    stages: int = 1
    tasks: Dim = 1
    scratch_bytes: Dim = 0
    requires: Dim = 1  # A condition on the sizes that it can run with.
    prelude: str = ""  # Source that comes before the kernel's own.
    lines: list[str] = field(default_factory=list)
    # The name of each, by its argument (as in `KernelCode`) and its type.
    parameters: dict[tuple[Hashable, str], str] = field(default_factory=dict)
    matrices: dict[Matrix, str] = field(default_factory=dict)
    # Its 32-bit arithmetic is right for as long as each of these fits.
    limits: dict[Dim, None] = field(default_factory=dict)
    _depth: int = 1
    _serial: Iterator[int] = field(default_factory=itertools.count)

    def write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def fresh(self, role: str = "v") -> str:
        return f"{role}{next(self._serial)}"

    def let(self, text: str, *parts: Code) -> Code:
        """Name the value of an expression over `parts`."""
        self.write(f"{(name := self.fresh())} = {text}")
        masks = frozenset[str]().union(*(part.masks for part in parts))
        return Code(name, any(part.is_block for part in parts), masks)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def parameter(self, argument: Hashable, type: str) -> Code:
        role = "buffer" if type.startswith("*") else "size"
        return Code(self.parameters.setdefault((argument, type), f"{role}{len(self.parameters)}"))

    def matrix(self, matrix: Matrix) -> str:
        return self.matrices.setdefault(matrix, f"matrix{len(self.matrices)}")

    def wait(self) -> None:
        """Memory that the launches before this one use may be touched only from here on."""
        if self.settings.target.is_hopper:
            self.write("device.wait()")

    @property
    def signature(self) -> dict[str, str]:
        maps = {
            name: f"tensordesc<{signature_type(matrix.dtype)}{list(matrix.box)}>"
            for matrix, name in self.matrices.items()
        }
        return maps | {name: type for (_, type), name in self.parameters.items()}

    @property
    def text(self) -> str:
        return "\n".join(
            [
                f"{self.prelude}{_HEADER}def {self.name}({', '.join(self.signature)}):",
                *self.lines,
                "",
            ]
        )
