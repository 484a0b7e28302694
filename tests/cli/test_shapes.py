import pytest
from hypothesis import given
from hypothesis import strategies as st

import firesteel as fs
from firesteel.cli import free_sizes, images, values
from firesteel.cli.building import Recipe
from firesteel.cli.shapes import shapes
from firesteel.symbolic import MAX_SIZE
from tests import fuzzing
from tests.engines import mlp
from tests.onnx_models import parse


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


NAMES = st.from_regex(r"[a-wyzé_][a-z_]{0,5}", fullmatch=True)
NUMBERS = st.integers(0, MAX_SIZE)
RANGES = st.builds(
    lambda a, b, n: fs.Range(*sorted([a, b]), n), NUMBERS, NUMBERS, st.none() | NAMES
)


def spelled(size):
    if isinstance(size, fs.Range):
        return f"{size.name + ':' if size.name else ''}{size.low}..{size.high}"
    return "?" if size is None else str(size)


@fuzzing.seeded(150)
@given(
    st.text(min_size=1),
    st.lists(st.none() | NUMBERS | NAMES | RANGES, max_size=5),
    st.sampled_from([",", ", ", " , "]),
    st.sampled_from(["{}", " {} ", "[{}]", "( {} )"]),
)
def test_any_shape_reads_back(name, sizes, comma, form):
    assert shapes([f"{name}={form.format(comma.join(map(spelled, sizes)))}"]) == {name: sizes}


WORDS = [
    *"0123x×,.:?-=[]() n'/~²٣",
    "..",
    "-1",
    "None",
    "1e9",
    "9" * 18,
    "9" * 5000,
    "\udce9",
    "\n",
]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=7).map("".join)
MODEL = parse("g (float[n, m] x, float[m] w) => (y) { y = Add(x, w) }")
OPTIONS = {
    "--shape": lambda text: fs.read(MODEL, **Recipe(shapes=[f"x={text}"]).reading()),
    "--dtype": lambda text: fs.read(MODEL, **Recipe(dtypes=[f"x=int{text}"]).reading()),
    "--constant": lambda text: fs.read(MODEL, **Recipe(constants=[f"w={text}"]).reading()),
    "--size": lambda text: next(
        free_sizes.candidates(mlp(), free_sizes.asked([f"n={text}"], mlp().inputs), {})
    ),
    "--input": lambda text: mlp().run(values.given_inputs([values.assignment(text)], mlp().inputs)),
    "--image": lambda text: images.image_inputs([f"size={text}"]),
    "--tune": lambda text: Recipe(tuning_points=[f"n={text}"]).compiling(),
}


def works_or_is_refused(function, *arguments, **keywords):
    try:
        assert function(*arguments, **keywords)
    except fs.Error as error:
        assert not isinstance(error, fs.CompilerError)


@pytest.mark.parametrize("option", OPTIONS)
@fuzzing.seeded(120)
@given(TEXTS)
def test_any_text_works_or_is_refused(option, text):
    works_or_is_refused(OPTIONS[option], text)


SIZES = fuzzing.VALUES | RANGES | NAMES | NUMBERS


@pytest.mark.parametrize("keyword", ["shapes", "dtypes", "constants", "inputs", "outputs"])
@fuzzing.seeded(80)
@given(SIZES | st.dictionaries(st.sampled_from("xw"), SIZES | st.lists(SIZES, max_size=2)))
def test_any_value_of_a_keyword_works_or_is_refused(keyword, value):
    works_or_is_refused(fs.read, MODEL, **{keyword: value})
