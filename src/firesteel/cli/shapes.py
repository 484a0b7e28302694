"""Shapes as the command line spells them."""

import re
from collections.abc import Iterable
from typing import Any

import firesteel as fs

NUMBER = r"[0-9]{1,18}"
_RANGE = re.compile(rf"(?:(.+):)?({NUMBER})?\.\.({NUMBER})?")
_NAME = re.compile(r"[^\W\d][\w.\[\]]*")


def pairs(texts: Iterable[str] | None, option: str, form: str) -> dict[str, str]:
    """`NAME=TEXT` arguments, where only the name may hold `=`."""
    found: dict[str, str] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise fs.OptionError(f"{option} takes {form}, not {text!r}")
        if name in found:
            raise fs.OptionError(f"{option} is given twice for {name!r}")
        found[name] = value.strip()
    return found


def shapes(texts: Iterable[str] | None, option: str = "--shape") -> dict[str, list[Any]]:
    given = pairs(texts, option, "NAME=SIZES, such as x=1,3,224,224")
    return {name: _shape(text) for name, text in given.items()}


def _shape(text: str) -> list[Any]:
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    # An "x" may be part of a name, so it separates sizes only in a shape that has no names.
    has_names = not re.fullmatch(r"[-0-9.?x× ]*[0-9.?]", text)
    sizes = re.split("," if has_names else "[x×]", text.removesuffix(",")) if text else []
    return [_size(size.strip(), text) for size in sizes]


def _size(text: str, shape: str) -> Any:
    if text in ("?", "-1", "None"):
        return None
    if re.fullmatch(NUMBER, text):
        return int(text)
    if bounded := _RANGE.fullmatch(text):
        from firesteel.symbolic import MAX_SIZE

        name, low, high = bounded.groups()
        return fs.Range(int(low or 0), int(high or MAX_SIZE), name)
    # "batchx3x224" is a shape that lacks its commas.
    if _NAME.fullmatch(text) and not re.search(r"x\d+x|\.\.", text):
        return text
    raise fs.OptionError(
        f"cannot read {text!r} in the shape {shape!r}. Put commas between sizes. Each is a number "
        "(224), a name (height), a range (1..8 or batch:1..8), or ? to keep the model's"
    )
