"""The tiles of products and of attention, and estimates of how long each takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from firesteel import dtypes
from firesteel.backends.cuda.targets import Settings, Target
from firesteel.dtypes import FLOAT32, INT8, DType


@dataclass(frozen=True)
class Tile:
    """The part of a result that one block computes. For attention the columns are keys."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    splits: int = 1  # How many blocks share its depth.
    uses_maps: bool = False  # Plain matrices come through the copy engine.
    residents: int = 0  # If not 0, this many blocks on each processor take tile after tile.

    def __str__(self) -> str:
        extras = f"/{self.splits}" * (self.splits > 1) + " maps" * self.uses_maps
        extras += f" resident{self.residents}" * (self.residents > 0)
        return f"{self.rows}x{self.columns}x{self.depth} w{self.warps} s{self.stages}{extras}"


@dataclass(frozen=True)
class Sizes:
    batches: int
    rows: int
    columns: int
    depth: int


_MAPPED = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 256, 64, 8, 3, residents=1),
    Tile(128, 192, 64, 8, 4),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 64, 8, 4, residents=1),
    Tile(128, 64, 64, 4, 3),
    Tile(64, 192, 64, 4, 3),
    Tile(64, 128, 64, 4, 3),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 128, 4, 3),
    Tile(64, 32, 128, 4, 4),
    Tile(64, 32, 128, 4, 4, splits=2),
)
_HOPPER = (
    *(replace(tile, uses_maps=True) for tile in _MAPPED),
    Tile(128, 128, 64, 8, 3),
    Tile(128, 64, 64, 4, 3),
    Tile(128, 64, 64, 8, 3),
    Tile(128, 64, 32, 4, 3),
    Tile(64, 128, 64, 4, 2),
    Tile(64, 64, 64, 4, 3),
    Tile(64, 32, 64, 4, 4),
    Tile(64, 32, 128, 4, 4),
    Tile(64, 32, 128, 4, 4, splits=4),
    Tile(32, 32, 128, 4, 5),
    Tile(16, 32, 256, 4, 4),
)
_AMPERE = (
    Tile(128, 128, 32, 4, 4),
    Tile(128, 64, 32, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(32, 32, 128, 4, 4),
    Tile(32, 32, 64, 4, 4, splits=4),
    Tile(16, 32, 128, 4, 4),
)
_WITHOUT_TENSOR_CORES = (
    Tile(128, 64, 16, 4, 3),
    Tile(64, 64, 16, 4, 3),
    Tile(32, 32, 32, 4, 3),
    Tile(32, 32, 32, 4, 3, splits=4),
    Tile(16, 32, 32, 2, 3, splits=8),
    Tile(16, 16, 32, 2, 3),
)
# With no `dot` for a type, a block forms every product of a step.
_WITHOUT_DOT = (Tile(32, 32, 8, 4, 1),)

_ATTENTION = (Tile(64, 64, 0, 4, 2), Tile(64, 32, 0, 4, 3), Tile(16, 128, 0, 4, 2))
_FLOAT32_ATTENTION = (Tile(32, 32, 0, 4, 2),)
_LAUNCH_CYCLES = 3250


def uses_tensor_cores(dtype: DType, settings: Settings) -> bool:
    return dtypes.is_half(dtype) or dtype == INT8 or (dtype == FLOAT32 and settings.tf32)


def for_product(dtype: DType, settings: Settings) -> list[Tile]:
    if not uses_tensor_cores(dtype, settings):
        return list(_WITHOUT_TENSOR_CORES if dtype == FLOAT32 else _WITHOUT_DOT)
    # A step of any type then moves as many bytes as a 16-bit one, and takes as long.
    halves = _HOPPER if settings.target.is_hopper else _AMPERE
    return [replace(tile, depth=2 * tile.depth // dtype.itemsize) for tile in halves]


def fitting(
    found: Sequence[Tile], dtype: DType, columns: int, depth: int, can_map: bool
) -> list[Tile]:
    """The tiles, cut down to a product with at most so many columns and so much depth."""

    def fitted(tile: Tile) -> Tile:
        deep = min(tile.depth, max(1 << (depth - 1).bit_length(), 32 if dtype == INT8 else 16))
        splits = tile.splits if depth >= 2 * deep * tile.splits else 1
        # Stages that are never filled would only keep other blocks off the processor.
        stages = tile.stages if tile.residents else min(tile.stages, _ceil(depth, deep * splits))
        uses_maps = tile.uses_maps and can_map
        return replace(tile, depth=deep, splits=splits, stages=max(stages, 1), uses_maps=uses_maps)

    narrow = [tile for tile in found if tile.columns < 2 * max(columns, 32)]
    return list(dict.fromkeys(map(fitted, narrow or found)))


def with_room(tile: Tile, dtype: DType, result: DType, target: Target) -> Tile:
    """A result passes through shared memory. It takes the place of the stages, unless the block is
    resident and already fills them again."""
    both = _stage_bytes(tile, dtype) * tile.stages + tile.rows * tile.columns * result.itemsize
    return tile if both <= target.shared_bytes else replace(tile, residents=0)


def _stage_bytes(tile: Tile, dtype: DType) -> int:
    return (tile.rows + tile.columns) * tile.depth * dtype.itemsize


def for_attention(dtype: DType) -> list[Tile]:
    return list(_ATTENTION if dtypes.is_half(dtype) else _FLOAT32_ATTENTION)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def product_cycles(
    tile: Tile, sizes: Sizes, dtype: DType, has_cores: bool, target: Target
) -> float:
    """The time that a processor's units are busy, plus the waits of each wave of its blocks.

    The numbers are a fit to every 16-bit tile's time on an H100, over the products of ResNet-50,
    BERT and ViT at batch 1, 8 and 32. There its first choices were 5% slower than the best.
    """
    blocks = sizes.batches * _ceil(sizes.rows, tile.rows) * _ceil(sizes.columns, tile.columns)
    each = _ceil(blocks * tile.splits, target.processors)
    steps = _ceil(sizes.depth, tile.depth * tile.splits)
    area, step_bytes = tile.rows * tile.columns, _stage_bytes(tile, dtype)
    by_memory = target.shared_bytes // (step_bytes * tile.stages + 1024)
    by_registers = 65536 // (area + 48 * 32 * tile.warps)
    waves = _ceil(each, tile.residents or max(min(by_memory, by_registers), 1))
    rate = (7350 if tile.rows >= 64 else 370) * 2 / dtype.itemsize if has_cores else 128
    products = area * tile.depth / rate
    busy = steps * max(products, step_bytes / 66.5) + 0.127 * area
    step = max(products + 44 + 37 * tile.uses_maps, 342 / max(tile.stages - 1, 1))
    waits = steps * step + 289 + 99 * tile.uses_maps + 0.477 * area / tile.warps
    gathering = 1280 + 0.311 * area * tile.splits * waves if tile.splits > 1 else 0
    return _LAUNCH_CYCLES + each * busy + waves * waits + gathering


def attention_cycles(tile: Tile, sizes: Sizes, target: Target) -> float:
    """Fewer than 64 rows cannot use warp-group products, and take about twice as long for each."""
    each = _ceil(sizes.batches * _ceil(sizes.rows, tile.rows), target.processors)
    steps = _ceil(sizes.columns, tile.columns)
    return _LAUNCH_CYCLES + each * steps * (tile.columns * max(tile.rows, 30) / 4 + 20)
