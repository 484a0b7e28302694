"""A GPU as a device."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from firesteel.errors import DeviceError
from firesteel.format.container import Image
from firesteel.format.manifest import Program
from firesteel.runtime.context import Module
from firesteel.runtime.cuda import driver
from firesteel.runtime.cuda.context import CudaModule
from firesteel.runtime.device import Device, Usage

_NAME = re.compile(r"cuda(?::([0-9]{1,9}))?")


class CudaDevice(Device):
    kind = "cuda"

    def __init__(self, name: str = "cuda", *, cores: Sequence[int] | None = None) -> None:
        if (parsed := _NAME.fullmatch(name)) is None or cores is not None:
            raise DeviceError(
                f"there is no device {name!r}. A GPU is 'cuda' or 'cuda:0', and has no cores"
            )
        self.index = int(parsed[1] or 0)
        self.name, self.gpu = f"cuda:{self.index}", driver.gpu(self.index)

    @classmethod
    def present(cls) -> list[Device]:
        try:
            return [cls(f"cuda:{n}") for n in range(driver.count())]
        except DeviceError:
            return []

    @property
    def description(self) -> str:
        return f"{self.gpu.name}, sm_{self.gpu.capability}, {self.gpu.processors} multiprocessors"

    def usage(self) -> Usage:
        with self.gpu:
            free, total = self.gpu.memory()
        return Usage(total, free, None)

    def lacks(self, program: Program) -> list[str]:
        missing = super().lacks(program)
        if not driver.can_run(self.gpu.capability, program.target):
            missing.append(f"such a GPU ({self.name} is sm_{self.gpu.capability})")
        return missing

    def link(self, image: Image, program: Program, threads: int | None) -> Module:
        return CudaModule(image, program, self, self.gpu, threads)

    def allocate(self, size: int) -> tuple[int, object]:
        with self.gpu:
            memory = self.gpu.allocate(size)
        return memory.address, memory

    def copy(self, destination: int, source: int, size: int) -> None:
        with self.gpu:
            self.gpu.copy(destination, source, size)
            self.gpu.wait()

    def await_producer(self, tensor: Any) -> dict[str, Any]:
        return {"stream": self._consumer()}

    def follow(self, stream: int) -> None:
        if (theirs := stream or driver.LEGACY_STREAM) != (ours := self._consumer()):
            with self.gpu:
                self.gpu.order(theirs, ours)

    def _consumer(self) -> int:
        """The stream that must wait for a producer. Every thread's own default stream waits for the
        legacy one, and a submitted run may be on any thread."""
        stream = int(self.gpu.current.stream)
        return driver.LEGACY_STREAM if stream == driver.THREAD_STREAM else stream
