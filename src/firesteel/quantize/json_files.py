"""Reading the files that users may edit: calibration caches, and the precisions of layers."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from firesteel.errors import FileError, OptionError


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    name = repr(os.fspath(path))
    try:
        content = json.loads(Path(path).read_bytes(), object_pairs_hook=_unrepeated)
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise OptionError(f"{name} must hold one JSON object, in braces")
    return content


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"{key!r} is there {count} times")
    return dict(pairs)
