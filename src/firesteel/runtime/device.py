"""What every device is. Each kind is a subclass of `Device`, in a module of its own."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Self

from firesteel.errors import DeviceError
from firesteel.format import processor
from firesteel.format.container import Image
from firesteel.format.manifest import Program

if TYPE_CHECKING:
    from firesteel.runtime.context import Module

# The module and the class of each kind, and its number in DLPack.
KINDS = {
    "cpu": ("firesteel.runtime.cpu", "CpuDevice", 1),
    "cuda": ("firesteel.runtime.cuda", "CudaDevice", 2),
}

_bound: ContextVar[tuple[Device, ...]] = ContextVar("bound devices", default=())


@dataclass(frozen=True)
class Usage:
    total_bytes: int
    free_bytes: int
    load: float | None  # The share of its time that the device is busy, if it tells.


class Device:
    """Where engines run and buffers live: "cpu", some cores such as "cpu:0-3,8", or "cuda:0"."""

    kind: ClassVar[str]
    name: str  # In full. Devices with equal names are the same.
    index = 0  # Among those of its kind, as DLPack counts.

    def __new__(cls, name: str = "cpu", **_: Any) -> Self:
        if cls is Device and not (isinstance(name, str) and name.partition(":")[0] in KINDS):
            raise DeviceError(f"there is no device {name!r}. The kinds are: {', '.join(KINDS)}")
        kind: Any = device_class(name.partition(":")[0]) if cls is Device else cls
        return super().__new__(kind)

    def __init__(self, name: str = "cpu", *, cores: Sequence[int] | None = None) -> None:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Device({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name,)

    def bind(self) -> None:
        """Make this the calling thread's device: the one for its new engines and buffers."""
        self.attend()
        _bound.set((*_bound.get()[:-1], self))

    def __enter__(self) -> Self:
        """Bind this device until the block ends."""
        self.attend()
        _bound.set((*_bound.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _bound.set(_bound.get()[:-1])
        (bound() or Device()).attend()

    # The rest is for each kind to define.

    @classmethod
    def present(cls) -> list[Device]:
        """The whole devices of this kind. With no driver there are none."""
        raise NotImplementedError

    @property
    def description(self) -> str:
        raise NotImplementedError

    def usage(self) -> Usage:
        raise NotImplementedError

    def attend(self) -> None:
        """The calling thread has just bound this device."""

    def lacks(self, program: Program) -> list[str]:
        """What this machine is missing to run a program for this kind of device."""
        return processor.lacks(program.processor.architecture, program.processor.features)

    def link(self, image: Image, program: Program, threads: int | None) -> Module:
        raise NotImplementedError

    def allocate(self, size: int) -> tuple[int, object]:
        """The address of new memory, and an object that frees it when dropped."""
        raise NotImplementedError

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy bytes, and wait for that. Either address may also be the host's."""
        raise NotImplementedError

    def await_producer(self, tensor: Any) -> dict[str, Any]:
        """Wait until another library's tensor is ready. Returns keywords for its `__dlpack__`."""
        return {}

    def follow(self, stream: int) -> None:
        """The same, for a library that only tells which of this device's streams it works on."""


def device_class(kind: str) -> type[Device]:
    module, name, _ = KINDS[kind]
    return getattr(import_module(module), name)


def devices() -> list[Device]:
    """The CPU, and then each GPU."""
    return [device for kind in KINDS for device in device_class(kind).present()]


def bound() -> Device | None:
    return next(reversed(_bound.get()), None)


def chosen(device: Device | str | None) -> Device | None:
    """The device that a caller names, or else the one that it has bound."""
    return device if isinstance(device, Device) else bound() if device is None else Device(device)
