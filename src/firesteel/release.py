"""Which Firesteel this is, for what it caches."""

import functools
from pathlib import Path

import xxhash


@functools.cache
def source_hash() -> str:
    """Unlike the version, it changes with every edit of a checkout."""
    digest = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
