"""A kernel's variants, and the one list of arguments that they share."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from firesteel.backends.cuda.source import SCRATCH, Source
from firesteel.backends.cuda.targets import Settings
from firesteel.backends.cuda.toolchain import Binary, Job
from firesteel.backends.program import Slot
from firesteel.format import cuda
from firesteel.schedule.plan import Launch


@dataclass(frozen=True)
class Use:
    """What the launches of one kernel have in common."""

    first: Launch
    settings: Settings

    @staticmethod
    def of(launches: Sequence[Launch], settings: Settings) -> Use:
        slots = list(enumerate(zip(*(launch.buffers for launch in launches), strict=True)))
        constants = frozenset(n for n, each in slots if all(x.data is not None for x in each))
        unaligned = frozenset(n for n, each in slots if any(x.offset % 16 != 0 for x in each))
        settings = replace(settings, constants=constants, unaligned=unaligned)
        writes_output = any(launch.buffers[0].is_external for launch in launches)
        return Use(launches[0], replace(settings, writes_output=writes_output))

    def arguments(self, sources: Sequence[Source]) -> dict[Hashable, int]:
        """The number of each but the first, which picks the variant."""
        keys: list[Hashable] = [Slot(n) for n in range(len(self.first.buffers))]
        for source in sources:
            keys += (key for matrix in source.matrices for key in matrix.arguments)
            keys += (key for key, _ in source.parameters if key != SCRATCH)
        return {key: n for n, key in enumerate(dict.fromkeys(keys), 1)}


def job(source: Source) -> Job:
    slots = set(map(Slot, source.settings.unaligned))
    unaligned = frozenset(name for (key, _), name in source.parameters.items() if key in slots)
    launch = source.warps, source.stages, source.settings.target.capability
    return Job(source.name, source.text, source.signature, unaligned, *launch)


def variant(
    source: Source, tile: object, binary: Binary, numbers: Mapping[Hashable, int]
) -> cuda.Variant:
    is_hopper = source.settings.target.is_hopper
    maps = [
        cuda.TensorMap(
            [numbers[key] for key in matrix.arguments],
            about["block_size"],
            about["swizzle"],
            matrix.dtype.itemsize,
        )
        for matrix, about in zip(source.matrices, binary.maps, strict=True)
    ]
    return cuda.Variant(
        name=source.name,
        tile=str(tile or ""),
        threads=binary.threads,
        shared_bytes=binary.shared_bytes,
        maps=maps,
        parameters=[
            cuda.SCRATCH if key == SCRATCH else numbers[key] for key, _ in source.parameters
        ],
        starts_early=is_hopper,
        cubin=binary.cubin,
        ptx=b"" if is_hopper else binary.ptx,
    )
