import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firesteel import symbolic
from firesteel.symbolic import at_least, axes, equal, flatten, maximum, minimum, symbol, unflatten

A, B = symbol("a", 0, 50), symbol("b", 1, 9)
I = symbolic.index("i", A * B + 1)  # noqa: E741

# Each rule once on expressions, and once on Python's own integers.
RULES = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (minimum, min),
    (maximum, max),
    (at_least, lambda x, y: int(x >= y)),
    (equal, lambda x, y: int(x == y)),
    (lambda x, y: x // maximum(y, 1), lambda x, y: x // max(y, 1)),
    (lambda x, y: x % maximum(y, 1), lambda x, y: x % max(y, 1)),
    (lambda x, y: symbolic.select(at_least(x, 3), x, y), lambda x, y: x if x >= 3 else y),
]
TREES = st.recursive(
    st.sampled_from("abi") | st.integers(-4, 12),
    lambda inner: st.tuples(st.sampled_from(RULES), inner, inner),
    max_leaves=9,
)


def fold(tree, leaves, side):
    if isinstance(tree, tuple):
        return tree[0][side](fold(tree[1], leaves, side), fold(tree[2], leaves, side))
    return leaves.get(tree, tree)


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(TREES, st.integers(0, 50), st.integers(1, 9), st.integers(0, 450))
def test_the_normal_form_keeps_the_value_and_bounds_it(tree, a, b, i):
    i %= a * b + 1
    dim = fold(tree, {"a": A, "b": B, "i": I}, 0)
    expected = fold(tree, {"a": a, "b": b, "i": i}, 1)
    assert symbolic.evaluate(dim, {A: a, B: b, I: i}) == expected
    assert symbolic.substitute(dim, {A: a, B: b, I: i}) == expected
    low, high = symbolic.bounds(dim)
    assert low <= expected <= high
    assert expected >= 0 or not symbolic.never_negative(dim)


def test_equal_expressions_are_one_object():
    assert (A + 1) * (B + 2) is A * B + 2 * A + B + 2
    assert (A - 1) // 2 + 1 is (A + 1) // 2


def test_a_reshape_and_its_inverse_cancel():
    shape = (symbol("batch"), symbol("length") + 1, 12, 32)
    assert unflatten(flatten(axes(shape), shape), shape) == axes(shape)
    (offset,) = axes([symbolic.product(shape)])
    assert flatten(unflatten(offset, shape), shape) is offset


def test_sizes_stay_small_through_many_layers():
    height = symbol("height")
    for _ in range(5):
        height = (height + 2 - 3) // 2 + 1
    assert str(height) == "((height + 31) // 32)"


def test_affine_finds_strides_or_refuses():
    i, j = axes([A, 8])
    assert symbolic.affine(i * B + 2 * j + A, [i, j]) == (A, (B, 2))
    assert symbolic.affine(i // 2 + j, [i, j]) is None
    assert symbolic.affine(i * j, [i, j]) is None


def test_an_expression_has_no_truth_value():
    with pytest.raises(TypeError, match="run time"):
        bool(A)


def test_a_product_is_the_same_in_either_order():
    n = symbolic.symbol("n")
    lengths = [symbolic.maximum(n - cut, 0) for cut in range(1, 4)]
    lengths += [symbolic.maximum(n - 9, low) for low in (-1, -2)]
    assert all(a * b is b * a for a in lengths for b in lengths)


def test_an_extent_is_not_negative_where_an_index_runs_over_it():
    shape = (12, symbol("h") - 2, symbol("w") // 8 - 1)
    position = axes(shape)
    offset, plane = flatten(position, shape), shape[1] * shape[2]
    assert unflatten(offset, shape) == position
    assert offset // (4 * plane) == position[0] // 4
    assert not symbolic.never_negative(plane)
