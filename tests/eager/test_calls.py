import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import firesteel as fs
from firesteel import lang, ops
from tests.graphs import assert_same, random


@pytest.fixture
def cache():
    cache = ops.engine_cache()
    limit, cache.compilations = cache.limit, 0
    cache.clear()
    yield cache
    cache.limit = limit


def test_one_compilation_serves_all_sizes(cache):
    for rows, columns in (4, 4), (1, 3), (70, 33), (0, 5):
        x, b = random(rows, columns), random(columns)
        assert_same(ops.add(x, b), x + b)
    assert cache.compilations == 1


def test_a_new_broadcast_type_or_setting_gets_its_own_engine(cache):
    x = random(3, 4)
    assert_same(ops.add(x, x), x + x)
    assert_same(ops.add(x, x[:, :1]), x + x[:, :1])
    assert_same(ops.add(x.T, x.T), x.T + x.T)
    assert cache.compilations == 2
    zeros = np.zeros(1, np.float32)
    assert [np.signbit(ops.multiply(zeros, sign))[0] for sign in (0.0, -0.0)] == [False, True]
    assert ops.add(np.arange(2, dtype=">i2"), 1).tolist() == [1, 2]


def test_sizes_that_the_function_needs_as_numbers_are_compiled_in(cache):
    columns = ops.graph(lambda x: sum(x[:, n] * n for n in range(x.shape[1])))
    for shape in (2, 3), (9, 3), (2, 2):
        x = random(*shape)
        assert_same(columns(x), x @ np.arange(shape[1], dtype=np.float32))
    assert cache.compilations == 2


def test_a_function_may_compare_sizes():
    def function(x, y):
        return -x if y.shape[0] == 2 else x

    x = random(2)
    for operator in ops.graph(function), ops.graph(fixed=["y"])(function):
        assert_same(operator(x, random(3)), x)
        assert_same(operator(x, random(2)), -x)


@pytest.mark.parametrize(
    "is_two", [lambda n: n in {2}, lambda n: {2: True}.get(n), lambda n: n % 2 == 0]
)
def test_a_function_may_look_sizes_up_or_compare_what_follows_from_them(is_two):
    operator = ops.graph(lambda x: -x if is_two(x.shape[0]) else x)
    assert_same(operator(random(3)), random(3))
    assert_same(operator(random(2)), -random(2))


def test_a_kernel_gets_numbers_for_the_sizes_that_it_needs(cache):
    @lang.kernel
    def kernel(x, out):
        for row in range(x.shape[0]):
            for column in lang.unroll(x.shape[1]):
                out[row, column] = x[row, column] * (2.0 if x.shape[1] == 3 else 1.0)

    operator = fs.Operator("Twice", rule=lambda x: x, kernel=kernel)
    for shape, factor in ((4, 2), 1), ((4, 3), 2), ((9, 3), 2):
        assert_same(operator(random(*shape)), random(*shape) * factor)
    assert cache.compilations == 2


def test_a_change_around_a_function_compiles_it_again(cache):
    scale, shift, log, x = 2.0, np.zeros(3, np.float32), [], random(3)

    @ops.graph
    def affine(x):
        log.append(x.shape)
        return x * scale + shift

    outer = ops.graph(lambda x: -affine(x))
    assert_same(outer(x), -2 * x)
    scale = 3.0
    assert_same(outer(x), -3 * x)
    shift[1] = 1
    assert_same(outer(x), -3 * x - shift)
    scale = float("3")
    log.clear()
    assert_same(outer(x), -3 * x - shift)
    assert (cache.compilations, len(cache)) == (3, 1)


def test_a_method_may_be_a_graph_operator_and_sees_its_attributes_change(cache):
    class Scaled:
        def __init__(self, weight):
            self.weights, self.calls = [weight], 0

        @ops.graph
        def forward(self, x):
            return x * self.weights[0]

    x, one, other = random(3), Scaled(2.0), Scaled(5.0)
    for each, factor in (one, 2), (other, 5), (one, 2):
        each.calls += 1
        assert_same(each.forward(x), x * factor)
    one.weights[0] = 4.0
    assert_same(one.forward(x), x * 4)
    assert (one.forward.infer_shapes(x), cache.compilations) == (ops.Spec([3]), 3)


def test_a_change_around_a_kernel_compiles_it_again():
    factor = 2.0

    @lang.kernel
    def kernel(x, out):
        lang.elementwise(lambda a: a * factor, out, x)

    operator = fs.Operator("Scale", rule=lambda x: x, kernel=kernel)
    assert_same(operator(random(3)), random(3) * 2)
    factor = 3.0
    assert_same(operator(random(3)), random(3) * 3)


def test_an_array_may_give_sizes():
    assert ops.reshape(random(6), np.array([2, 3])).shape == (2, 3)


def test_graph_operators_nest_with_constants_and_structured_results(cache):
    w = random(8, 4)
    project = ops.graph(lambda x: ops.linear(x, w))

    @ops.graph
    def block(pair, scale=1.0):
        return {"parts": ops.split(project(pair[0] + pair[1]) * scale, -1, parts=2), "n": 3}

    for rows in 1, 5:
        x = random(rows, 4)
        result = block((x, x), scale=0.5)
        assert_same(np.concatenate(result["parts"], -1), x @ w.T)
    assert (result["n"], cache.compilations) == (3, 1)


def test_a_product_with_an_operand_is_right_for_few_rows_and_for_many(cache):
    both, w = ops.graph(lambda x, w: ops.linear(x, w) @ w), random(9, 20)
    for rows in 7, 0, 1, 4, 5:
        x = random(1, rows, 20)
        assert_same(both(x, w), x @ w.T @ w)
    assert cache.compilations == 1


def test_a_graph_operator_may_hold_a_custom_one(cache):
    cube = fs.Operator("Cube", rule=lambda x: (x.dtype, x.shape), numpy=lambda x: x**3)
    outer = ops.graph(lambda x: cube(x + 1) - 1)
    for x in random(3), random(8):
        assert_same(outer(x), (x + 1) ** 3 - 1)
    assert_same(outer(fs.Buffer.from_array(x)).numpy(), (x + 1) ** 3 - 1)


def test_lists_and_numbers_stand_for_tensors():
    assert ops.gather(ops.arange(5), [4, -2]).tolist() == [4, 3]
    assert ops.gather(x=[1.5, 2.5], indices=1) == np.float32(2.5)


def test_bools_are_counted():
    counts = ops.graph(lambda x: (ops.reduce_sum(x > 0), ops.cumsum(x > 0)))
    assert [x.tolist() for x in counts(np.array([1, 0, 2]))] == [2, [1, 1, 2]]


def test_a_size_that_turns_negative_fails_the_call():
    steps = ops.graph(lambda x: ops.arange(x.shape[0] - 3))
    assert steps(random(5)).tolist() == [0, 1]
    with pytest.raises(fs.ShapeError, match="cannot have size -2"):
        steps(random(1))


def test_buffers_give_buffers_and_data_may_decide_a_size():
    x = np.array([0, 3, 0, 1], np.float32)
    (found,) = ops.nonzero(fs.Buffer.from_array(x))
    assert isinstance(found, fs.Buffer) and found.numpy().tolist() == [1, 3]
    assert ops.nonzero.infer_shapes(ops.Spec([4])) == (ops.Spec([None], "int64"),)


def test_the_explicit_form_uses_the_callers_memory(cache):
    @ops.graph
    def chain(x, w):
        return ops.softmax(x @ w) @ w, ops.argmax(x)

    specs = ops.Spec((5, 8)), ops.Spec((8, 8))
    results = chain.infer_shapes(*specs)
    assert (results, cache.compilations) == ((ops.Spec((5, 8)), ops.Spec([5], "int64")), 0)
    workspace = np.full(chain.workspace_size(*specs), 255, np.uint8)
    out = [fs.Buffer(spec.shape, spec.dtype) for spec in results]
    x, w, stream = random(5, 8), random(8, 8), fs.Stream()
    staged = fs.Buffer(x.shape, x.dtype)
    staged.copy_from(x, stream)
    chain.execute(staged, w, out=out, workspace=workspace, stream=stream).result()
    weights = np.exp(x @ w)
    assert_same(out[0].numpy(), weights / weights.sum(1, keepdims=True) @ w)
    assert_same(out[1].numpy(), x.argmax(1))
    assert (workspace != 255).any()
    with pytest.raises(fs.OutOfMemoryError, match="the workspace has 8 bytes"):
        chain.execute(staged, w, out=out, workspace=workspace[:8]).result()
    with pytest.raises(fs.InputError, match="2 results, but `out` has 1"):
        chain.execute(staged, w, out=out[0])


def test_the_cache_drops_what_was_used_least_recently(cache):
    cache.limit, x = 2, random(3)
    for operator in ops.negative, ops.absolute, ops.negative, ops.relu, ops.negative:
        operator(x)
    assert (len(cache), cache.compilations) == (2, 3)
    ops.absolute(x)
    assert cache.compilations == 4
    with pytest.raises(fs.OptionError, match="positive"):
        cache.limit = 0


def test_threads_share_one_compilation(cache):
    inputs = [random(n % 7 + 1, 5, seed=n) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(ops.relu, inputs), strict=True):
            assert_same(y, np.maximum(x, 0))
    assert cache.compilations == 1


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda x: ops.matmul(x, x), fs.ShapeError, r"cannot multiply \[2, 3\] by \[2, 3\]"),
        (lambda x: ops.add(x, x.astype(int)), fs.ModelError, "one type"),
        (lambda x: ops.gather(x, np.array([2])), fs.DataError, "index 2 .*out of range"),
        (lambda x: ops.softmax(x, "last"), fs.OptionError, "softmax failed"),
        (lambda x: ops.softmax([[1], []]), fs.OptionError, "inhomogeneous"),
        (lambda x: ops.relu(np.array(["a"])), fs.InputError, "cannot take <U1 for 'x'"),
        (lambda x: ops.relu(ops.Spec([2])), fs.InputError, "cannot stand for a tensor"),
        (lambda x: ops.mean(x, {0}), fs.OptionError, "neither a tensor nor hashable"),
        (lambda x: ops.graph(lambda y: y * (y != 1))(x), fs.OptionError, "ops.not_equal"),
        (lambda x: ops.graph(lambda y: y * (y == -y))(x), fs.OptionError, "ops.equal"),
        (lambda x: ops.multiply(x.astype(int), x[0, 0]), fs.ModelError, "int64 cannot hold"),
        (lambda x: ops.graph(lambda y: None)(x), fs.OptionError, "must return tensors"),
        (lambda x: ops.graph(lambda y: 1 / 0)(x), fs.OptionError, "ZeroDivisionError"),
    ],
)
def test_a_mistake_is_reported_at_its_line(mistake, error, words):
    line = mistake.__code__.co_firstlineno
    with pytest.raises(error, match=f"^test_calls.py:{line}: .*{words}"):
        mistake(random(2, 3))


def test_defining_an_operator_imports_no_graph():
    program = (
        "import sys; from firesteel.calling import graph; graph(abs); "
        "assert not {'firesteel.graph', 'onnx'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
