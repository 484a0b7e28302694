import pytest

import firesteel as fs
from firesteel.cli.shapes import shapes
from firesteel.symbolic import MAX_SIZE


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("1,3,224", [1, 3, 224]),
        ("1x3x224", [1, 3, 224]),
        ("1×3", [1, 3]),
        ("[1, 3]", [1, 3]),
        ("(3,)", [3]),
        ("", []),
        ("?,-1,max_index,x", [None, None, "max_index", "x"]),
        ("1..8x3", [fs.Range(1, 8), 3]),
        ("batch:1..8,..4,2..", [fs.Range(1, 8, "batch"), fs.Range(0, 4), fs.Range(2, MAX_SIZE)]),
    ],
)
def test_spellings(text, sizes):
    assert shapes([f"a=b:0={text}"]) == {"a=b:0": sizes}


@pytest.mark.parametrize(
    "text", ["1,,3", "1.5", "-2", "1-8", "8..1", "1 3", "Nx3x224", "1x3xHxW", "n..8", "9" * 5000]
)
def test_mistakes_are_not_taken_for_names(text):
    with pytest.raises(fs.OptionError):
        shapes([f"x={text}"])
