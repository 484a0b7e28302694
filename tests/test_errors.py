import pickle
import re
from pathlib import Path

import firesteel as fs
from firesteel import errors


def test_the_documented_table_is_current():
    page = (Path(__file__).parents[1] / "docs" / "errors.md").read_text()
    documented = re.findall(r"^\| (\d+) \| `(\w+)` \| `(\w+)` \| (.*) \|$", page, re.MULTILINE)
    assert [(int(code), name, text) for code, name, _, text in documented] == [
        (code, kind.__name__, kind.__doc__) for code, kind in errors.BY_CODE.items()
    ]
    header = fs.export.tables.status_header()
    assert all(f" {constant} = {code}," in header for code, _, constant, _ in documented)


def test_each_error_has_its_own_code_and_crosses_processes():
    assert len(errors.BY_CODE) == 1 + len(fs.Error.__subclasses__())
    for kind in errors.BY_CODE.values():
        assert getattr(fs, kind.__name__) is kind
        assert repr(pickle.loads(pickle.dumps(kind("why")))) == repr(kind("why"))
