import numpy as np
import pytest

from firesteel import errors
from firesteel.graph.control import HostCall
from firesteel.importers.onnx import read
from tests.onnx_models import assert_close, compare, parse, random, run


def host_operators(model):
    calls = (node.primitive for node in read(model).graph.walk())
    return {call.name for call in calls if isinstance(call, HostCall)}


def test_a_sequence_of_known_length_needs_no_host_operator():
    model = parse(
        """g (float[n, 3] a, float[m, 3] b) => (float[?, 3] y, int64 count) {
            empty = SequenceEmpty()
            one = SequenceInsert(empty, a)
            two = SequenceInsert(one, b, first)
            three = SequenceInsert(two, b)
            rest = SequenceErase(three)
            doubled = SequenceMap<body = f (float[?, 3] x) => (float[?, 3] z) {
                z = Add(x, x)
            }>(rest)
            y = ConcatFromSequence<axis = 0>(doubled)
            count = SequenceLength(three)
        }""",
        first=-1,
    )
    assert not host_operators(model)
    compare(model, {"a": random(2, 3), "b": random(0, 3)})


PIECE = """g (float[2, n] x, int64 i) => (float[2, ?] y, int64 count) {
    pieces = SplitToSequence<axis = 1>(x, size)
    y = SequenceAt(pieces, i)
    count = SequenceLength(pieces)
}"""


@pytest.mark.parametrize("position", [0, 2, -1])
def test_pieces_of_a_free_size_are_views(position):
    model = parse(PIECE, size=3)
    assert not host_operators(model)
    compare(model, {"x": random(2, 7), "i": np.array(position)})


@pytest.mark.parametrize("size", [3, [3, 3, 1]])
@pytest.mark.parametrize("position", [3, -4])
def test_a_position_out_of_range_is_refused(size, position):
    with pytest.raises(errors.DataError, match=f"position {position} is out of range"):
        run(parse(PIECE, size=size), {"x": random(2, 7), "i": np.array(position)})


@pytest.mark.parametrize("size", [[2, 2, 2], [1, 5, 0]])
def test_a_position_from_data_in_a_known_sequence(size):
    compare(parse(PIECE, size=size), {"x": random(2, 6), "i": np.array(1)})


def test_a_map_over_a_number_of_rows_that_is_free():
    model = parse(
        """g (float[n, 3] x, float[3] b) => (float[3, n] y) {
            rows = SplitToSequence<keepdims = 0>(x)
            sums = SequenceMap<body = f (float[3] r, float[3] c) => (float[3] z) {
                z = Add(r, c)
            }>(rows, b)
            y = ConcatFromSequence<axis = -1, new_axis = 1>(sums)
        }"""
    )
    compare(model, {"x": random(4, 3), "b": random(3)})


def test_a_split_by_a_list_of_free_length():
    model = parse(
        """g (float[n] x, int64[k] sizes) => (float[?] y) {
            pieces = SplitToSequence(x, sizes)
            rest = SequenceErase(pieces, second)
            y = ConcatFromSequence<axis = 0>(rest)
        }""",
        second=1,
    )
    compare(model, {"x": random(6), "sizes": np.array([1, 2, 3])})
    with pytest.raises(errors.ShapeError, match="cannot split"):
        run(model, {"x": random(6), "sizes": np.array([1, 2])})


GROWING = """g (float[2] x, int64 trips) => (float[?] y) {
    empty = SequenceEmpty()
    last, items = Loop<body = f (int64 i, bool go, float[2] v, seq(float) s)
                               => (bool again, float[2] w, seq(float) t) {
        again = Identity(go)
        w = Add(v, v)
        t = SequenceInsert(s, w)
    }>(trips, "", x, empty)
    y = ConcatFromSequence<axis = 0>(items)
}"""


def test_a_sequence_that_grows_in_a_loop_keeps_each_trips_own_tensor():
    (y,) = run(parse(GROWING), {"x": np.float32([1, 3]), "trips": np.array(3)})
    assert y.tolist() == [2, 6, 4, 12, 8, 24]
    with pytest.raises(errors.ShapeError, match="ConcatFromSequence"):
        run(parse(GROWING), {"x": np.float32([1, 3]), "trips": np.array(0)})


def appending(item, ending, output="float[?, ?] y"):
    return parse(
        f"""g (float[n, 2] x, int64 trips) => ({output}) {{
            empty = SequenceEmpty()
            items, last, counts = Loop<body = f (int64 i, bool go, seq(float) s, float[n, 2] v)
                    => (bool again, seq(float) t, float[n, 2] w, int64 count) {{
                again = Identity(go)
                count = Identity(i)
                w = Add(v, v)
                {item}
                t = SequenceInsert(s, item)
            }}>(trips, "", empty, x)
            y = {ending}
        }}""",
        zero=np.int64([0]),
    )


@pytest.mark.parametrize(
    ("item", "is_native"),
    [
        ("item = Neg(w)", True),
        ("end = Unsqueeze(i, zero)\n item = Slice(w, zero, end)", False),
        ("k = SequenceLength(s)\n c = Cast<to=1>(k)\n item = Add(w, c)", False),
    ],
)
def test_a_list_that_a_loop_only_appends_to_is_a_stack(item, is_native):
    model = appending(item, "ConcatFromSequence<axis = 0>(items)")
    assert is_native == (not host_operators(model))
    compare(model, {"x": random(4, 2), "trips": np.array(3)})


@pytest.mark.parametrize(
    ("ending", "output", "trips"),
    [
        ("ConcatFromSequence<axis = -1>(items)", "float[?, ?] y", 3),
        ("ConcatFromSequence<axis = -1, new_axis = 1>(items)", "float[?, ?, ?] y", 3),
        ("Identity(counts)", "int64[?] y", 3),
        ("Identity(items)", "seq(float) y", 3),
        ("Identity(items)", "seq(float) y", 0),
    ],
)
def test_a_stack_serves_as_its_list(ending, output, trips):
    compare(
        appending("item = Neg(w)", ending, output), {"x": random(4, 2), "trips": np.array(trips)}
    )


@pytest.mark.parametrize("choice", [True, False])
@pytest.mark.parametrize(("other", "is_native"), [("b, a", True), ("b", False)])
def test_sequences_cross_a_branch(choice, other, is_native):
    model = parse(
        f"""g (bool c, float[n] a, float[m] b) => (float[?] y) {{
            s = If<then_branch = t () => (seq(float) p) {{ p = SequenceConstruct(a, b) }},
                   else_branch = e () => (seq(float) q) {{ q = SequenceConstruct({other}) }}>(c)
            y = ConcatFromSequence<axis = 0>(s)
        }}"""
    )
    assert is_native == (not host_operators(model))
    compare(model, {"c": np.array(choice), "a": random(2), "b": random(3)})


def test_a_full_optional_is_its_content():
    model = parse(
        """g (float[n] x) => (float[n] y, bool full, bool empty) {
            some = Optional(x)
            none = Optional<type = float[2]>()
            y = OptionalGetElement(some)
            full = OptionalHasElement(some)
            empty = OptionalHasElement(none)
        }"""
    )
    assert not host_operators(model)
    assert_close(run(model, {"x": random(2)}), [random(2), True, False])


def test_an_optional_that_a_branch_fills():
    model = parse(
        """g (bool c, float[n] x) => (float[n] y) {
            o = If<then_branch = t () => (optional(float[n]) p) { p = Optional(x) },
                   else_branch = e () => (optional(float[n]) q) {
                       q = Optional<type = float[n]>()
                   }>(c)
            y = OptionalGetElement(o)
        }"""
    )
    compare(model, {"c": np.array(True), "x": random(3)})
    with pytest.raises(errors.DataError, match="empty"):
        run(model, {"c": np.array(False), "x": random(3)})


def test_one_sequence_cannot_hold_two_types():
    model = parse("g (float[2] a, int64[2] b) => (seq(float) s) { s = SequenceConstruct(a, b) }")
    with pytest.raises(errors.ModelError, match="both float32 and int64"):
        read(model)
