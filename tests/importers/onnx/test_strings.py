import numpy as np
import onnx
import pytest

from firesteel import errors
from tests.onnx_models import compare, one_node, parse, run


def texts(*items):
    return np.array(items, object)


def test_strings_are_gathered_and_joined_with_constants():
    model = parse(
        """g (string[n] x, int64[k] i) => (string[k] y, bool[k] same) {
            picked = Gather(x, i)
            y = StringConcat(picked, suffix)
            same = Equal(y, word)
        }""",
        suffix=texts("é"),
        word=texts("café"),
    )
    y, same = compare(model, {"x": texts("caf", "th"), "i": np.array([1, 0, 0])})
    assert (y.tolist(), same.tolist()) == (["thé", "café", "café"], [False, True, True])


@pytest.mark.parametrize("options", [{}, {"delimiter": " "}, {"maxsplit": 1}])
@pytest.mark.parametrize("x", [texts(["a b  c", ""], [" d", "e f g "]), texts()])
def test_split_has_a_size_that_comes_from_data(x, options):
    compare(*one_node("StringSplit", {"x": x}, free=["x"], outputs=2, **options))


def test_a_normalizer_that_drops_every_word_gives_one_empty_string():
    model, feeds = one_node("StringNormalizer", {"x": texts(["The", "a"])}, stopwords=["the", "A"])
    assert run(model, feeds)[0].tolist() == [[""]]


def test_regular_expressions_mean_what_they_do_in_re2():
    compare(*one_node("RegexFullMatch", {"x": texts("12", "١٢", "1\n", "")}, pattern=r"\d+$"))


@pytest.mark.parametrize("pattern", [r"\p{Greek}", "[[:alpha:]]", "("])
def test_patterns_that_python_would_misread_are_refused(pattern):
    with pytest.raises(errors.UnsupportedError, match="pattern"):
        run(*one_node("RegexFullMatch", {"x": texts("a")}, pattern=pattern))


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (texts("1.5", "-INF", "nan", "1e-5"), "FLOAT"),
        (texts("9007199254740993", "-4"), "INT64"),
        (np.array([0.25, 314.5, -np.inf, np.nan, 2], np.float32), "STRING"),
        (np.array([-7, 2**40]), "STRING"),
    ],
)
def test_casts(x, to):
    compare(*one_node("Cast", {"x": x}, to=getattr(onnx.TensorProto, to)))


def test_text_that_is_not_a_number_fails_the_cast():
    with pytest.raises(errors.DataError, match="'one'"):
        run(*one_node("Cast", {"x": texts("one")}, to=onnx.TensorProto.FLOAT))


@pytest.mark.parametrize(
    ("operator", "x", "attributes"),
    [
        ("LabelEncoder", np.float32([3, 2, 5]), {"keys_floats": [2.0, 3.0]}),
        ("LabelEncoder", texts("b", "z"), {"keys_strings": ["a", "b"]}),
        ("CategoryMapper", texts("b", "z"), {"cats_strings": ["a", "b"]}),
        ("CategoryMapper", np.array([8, 1]), {"cats_strings": ["a", "b"]}),
    ],
)
def test_labels(operator, x, attributes):
    numbers = {"values_int64s" if operator == "LabelEncoder" else "cats_int64s": [7, 8]}
    compare(*one_node(operator, {"x": x}, domain="ai.onnx.ml", free=["x"], **attributes, **numbers))


def test_nan_is_a_key_and_the_last_of_equal_keys_counts():
    lists = {"keys_floats": [2.0, np.nan, 2.0], "values_strings": ["a", "b", "c"]}
    x = np.float32([np.nan, 2, 5])
    (y,) = run(*one_node("LabelEncoder", {"x": x}, domain="ai.onnx.ml", **lists))
    assert y.tolist() == ["b", "c", "_Unused"]


@pytest.mark.parametrize(("kind", "dtype"), [("int64s", np.int64), ("floats", np.float32)])
def test_many_keys_in_no_order(kind, dtype):
    keys = np.random.default_rng(0).integers(-150, 150, 200).astype(dtype).tolist()
    x, table = np.arange(-160, 160, dtype=dtype), {key: n for n, key in enumerate(keys)}
    lists = {f"keys_{kind}": keys, "values_int64s": range(200)}
    (y,) = run(*one_node("LabelEncoder", {"x": x}, domain="ai.onnx.ml", **lists))
    assert y.tolist() == [table.get(item, -1) for item in x.tolist()]


def test_zip_map():
    x = np.float32([[0.25, 0.75], [1, 0]])
    (y,) = run(
        *one_node("ZipMap", {"x": x}, domain="ai.onnx.ml", classlabels_strings=["no", "yes"])
    )
    assert np.asarray(y).tolist() == [{"no": 0.25, "yes": 0.75}, {"no": 1, "yes": 0}]
