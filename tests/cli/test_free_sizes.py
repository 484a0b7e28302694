import pytest

from firesteel.cli.free_sizes import filled_in


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("float32[n, 8*((x[2] + 31) // 32), n.1]", "float32[2, 56, 5]"),
        ("int64[min(n, other)]", "int64[min(2, other)]"),
        ("float32[n, size#3]", "float32[2, size#3]"),
    ],
)
def test_sizes_are_filled_in(text, expected):
    assert filled_in(text, {"n": 2, "x[2]": 224, "n.1": 5}) == expected
