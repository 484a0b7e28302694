"""Layer files and calibration caches, as editors save them."""

import json

import pytest

import firesteel as fs
from firesteel.quantize import json_files

CONTENT = {"première 層": "fp32", "Conv": "int16"}
TEXT = json.dumps(CONTENT, indent=2, ensure_ascii=False)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_and_any_line_ending(encoding, ending, tmp_path):
    (path := tmp_path / "a.json").write_text(f"\n{TEXT}\n \n", encoding, newline=ending)
    assert json_files.read(path) == CONTENT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("gbk"), "not valid JSON.*utf-8"),
        (b'{"a": "fp32",\n}', "line [12]"),
        (b'// A comment\n{"a": "fp32"}', "line 1"),
        (b'{"a": "fp32", "a": "int8"}', "'a' is there 2 times"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "one JSON object"),
        (b"", "not valid JSON"),
    ],
    ids=range(7),
)
def test_what_is_not_json_is_refused_by_name(data, message, tmp_path):
    (path := tmp_path / "a.json").write_bytes(data)
    with pytest.raises(fs.OptionError, match=rf"a\.json.*{message}"):
        json_files.read(path)
