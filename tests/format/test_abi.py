import re
from pathlib import Path

from firesteel.format import abi


def test_the_documented_abi_is_current():
    page = (Path(__file__).parents[2] / "docs" / "engine-format.md").read_text()
    words = {name: int(at) for at, name in re.findall(r"^\| (\d+) \| `([A-Z_]+)` \|", page, re.M)}
    assert words | {"WORDS": 64} == {word.name: word.value for word in abi.Run}
    assert tuple(re.findall(r"^\| `(?!firesteel)(\w+)\(run", page, re.M)) == abi.TABLE
