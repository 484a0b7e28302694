"""Knowing that weights have not changed, without reading them.

A tensor's version counter misses writes through `.data`, and a checksum of every weight would add
a tenth to each call. So each weight's storage is marked copy-on-write, with no second owner.
PyTorch clears that mark, copying nothing, whenever anything asks to write there, by whatever
alias. Only then is the checksum taken again. Memory that can be written without PyTorch's knowing
is never marked, and is summed at every call.
"""

import bisect
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from firesteel.runtime import native

Digest = tuple[int, int]
"""The checksum of a tensor's storage, and the tensor's place in it."""

is_marked = torch._C._is_cow_tensor
markings = 0
"""How often storages have been marked. While it stays the same, a mark means "unchanged". After
that, another graph may have seen a write and marked the storage again."""

_checksums: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_foreign: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


def digests(weights: Sequence[Any]) -> list[Digest]:
    """What each tensor holds now. Those that can be are marked."""
    global markings
    storages = [weight.untyped_storage() for weight in weights]
    aliased, file_mappings = _aliased(weights), cache(_FileMappings)
    with _lock:
        for storage, weight in dict(zip(storages, weights, strict=True)).items():
            if is_marked(weight) and storage in _checksums:
                continue
            if storage not in _foreign and storage not in aliased:
                markings += 1  # Before the mark, which another thread may see at once.
                if not _mark(weight) and _address(weight) in file_mappings():
                    storage._swap_data_ptr_(storage.clone())
                if not _mark(weight):
                    _foreign.add(storage)
            contents = native.array_at(_address(weight), np.dtype("uint8"), [storage.nbytes()])
            _checksums[storage] = xxhash.xxh3_128_intdigest(contents.data)
        return [(_checksums[x], w.storage_offset()) for x, w in zip(storages, weights, strict=True)]


def _aliased(weights: Sequence[Any]) -> set[Any]:
    """The storages that something besides these tensors holds. It may be a NumPy or DLPack array,
    which writes unseen. One that is taken later clears the mark, and so is found then."""
    own = {x for weight in weights for x in (weight, weight._base) if x is not None}
    views, tensors = Counter(x._base for x in own), Counter(x.untyped_storage() for x in own)
    # The Python object of a tensor, or of a storage, is one more holder.
    return {x.untyped_storage() for x in own if x._use_count() > views[x] + 1} | {
        x for x, count in tensors.items() if torch._C._storage_Use_Count(x._cdata) > count + 1
    }


def _address(weight: Any) -> int:
    """That of the storage, whose own `data_ptr` would count as a write."""
    return weight.const_data_ptr() - weight.storage_offset() * weight.element_size()


def _mark(weight: Any) -> bool:
    """Only memory from PyTorch's own allocator can be marked."""
    try:
        weight.detach()._lazy_clone()
    except RuntimeError:
        return False
    return True


class _FileMappings:
    """The memory that is privately mapped from files, as safetensors and `torch.load` map weights.
    No other process writes there, so it can be moved into memory that takes a mark."""

    def __init__(self) -> None:
        self._edges: list[int] = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, rights, _, _, inode, *_ = line.split()
            if rights.endswith(b"p") and inode != b"0":
                self._edges += [int(edge, 16) for edge in span.split(b"-")]

    def __contains__(self, address: int) -> bool:
        return bisect.bisect_right(self._edges, address) % 2 == 1
