"""A seeded generator of graphs, with broadcasts, views, odd and empty sizes and special values.

Every operation is exact on the small whole numbers that it is given, or is a single rounding, or
comes last. So any difference from NumPy is a fault, and never rounding that a comparison blew up.
"""

import random

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.ops import Window
from tests import graphs

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33)
FREE = ("n", "m")
MAX_ELEMENTS = 30_000
SPECIAL = (np.nan, np.inf, -np.inf, -0.0)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = self.random.choice(["float32"] * 5 + ["int32", "int64", "float64"])
        self.is_float = self.dtype.startswith("float")
        self.shapes = [self.shape() for _ in range(self.random.randint(1, 2))]
        self.graph = graphs.trace(self.body, *((self.dtype, shape) for shape in self.shapes))

    def shape(self):
        while True:
            sizes = SIZES + FREE * 2 + ((0,) if self.random.random() < 0.1 else ())
            shape = tuple(
                self.random.choice(sizes)
                for _ in range(self.random.choice([0, 1, 2, 2, 3, 3, 4, 4]))
            )
            if np.prod([20 if n in FREE else n for n in shape]) < MAX_ELEMENTS:
                return shape

    def inputs(self):
        sizes = {name: self.random.choice([0, 1, 1, 2, 3, 7, 8, 13, 19]) for name in FREE}
        arrays = [self.array([sizes.get(n, n) for n in shape]) for shape in self.shapes]
        for array in arrays:
            if self.is_float and array.size and self.random.random() < 0.3:
                array.flat[self.random.randrange(array.size)] = self.random.choice(SPECIAL)
        return arrays

    def array(self, shape):
        return np.asarray(self.numbers.integers(-3, 4, shape), self.dtype)

    def body(self, *inputs):
        self.pool = list(inputs)
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.random.randint(3, 16)):
            x = self.random.choice(self.pool[-2:] * 3 + self.pool)
            y = self.random.choice(steps)(x)
            largest = dict.fromkeys(symbolic.symbols(*y.shape) if y is not None else (), 20)
            if y is not None and y.rank <= 5 and symbolic.evaluate(y.size, largest) < MAX_ELEMENTS:
                self.pool.append(y)
        outputs = [self.pool[-1], *self.random.sample(self.pool, self.random.randint(0, 1))]
        return [self.inexact(y) for y in outputs]

    def inexact(self, x):
        if not self.is_float or not x.rank or self.random.random() < 0.6:
            return x
        choices = (ops.softmax, ops.log_softmax, lambda x, axis: ops.standardize(x, axis, 0.1))
        return self.random.choice(choices)(x, self.axis(x))

    def axis(self, x):
        return self.random.randrange(x.rank)

    def like(self, x):
        """Another value that broadcasts with `x`: an earlier one, or a constant."""
        fitting = [
            y
            for y in self.pool
            if y.rank <= x.rank
            and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        if fitting and self.random.random() < 0.6:
            return self.random.choice(fitting)
        shape = [n if isinstance(n, int) and self.random.random() < 0.6 else 1 for n in x.shape]
        return ops.constant(self.array(shape[self.random.randint(0, x.rank) :]))

    def small(self, x):
        """Keep sums and products exact. NaN passes through."""
        return ops.clip(x, -9, 9)

    def step_binary(self, x):
        function = self.random.choice(
            [ops.add, ops.subtract, ops.multiply, ops.minimum, ops.maximum]
        )
        return (
            function(self.small(x), self.like(x))
            if function is ops.multiply
            else function(x, self.like(x))
        )

    def step_unary(self, x):
        return self.random.choice(
            [abs, ops.relu, lambda x: -x, lambda x: x * 1, lambda x: x * 2 + 1]
        )(x)

    def step_where(self, x):
        return ops.where(x < self.like(x), self.like(x), x)

    def step_transpose(self, x):
        return ops.transpose(x, self.random.sample(range(x.rank), x.rank))

    def step_reshape(self, x):
        if x.rank < 2:
            return ops.unsqueeze(x, self.random.randint(0, x.rank))
        at = self.random.randrange(x.rank - 1)
        a, b = x.shape[at : at + 2]
        factors = [(k, a * b // k) for k in (2, 3, 4, 8) if a * b % k == 0]
        return ops.reshape(
            x,
            (*x.shape[:at], *self.random.choice([(a * b,), (b, a), *factors]), *x.shape[at + 2 :]),
        )

    def step_slice(self, x):
        ends = [self.random.choice([None, None, 0, 1, 2, -1, -3, 5, 100]) for _ in range(2)]
        return (
            ops.slice_axis(x, self.axis(x), *ends, self.random.choice([1, 1, 2, 3, -1, -2]))
            if x.rank
            else None
        )

    def step_broadcast(self, x):
        at = self.random.randint(0, x.rank)
        size = self.random.choice([2, 3, 8, *self.pool[0].shape])
        return ops.broadcast_to(ops.unsqueeze(x, at), (*x.shape[:at], size, *x.shape[at:]))

    def step_pad(self, x):
        before, after = ([self.random.choice([0, 0, 1, 3]) for _ in x.shape] for _ in range(2))
        return ops.pad(x, before, after, self.random.choice([0, 2]))

    def step_concat(self, x):
        return (
            ops.concat(
                [x, ops.broadcast_to(self.like(x), x.shape), -x][: self.random.randint(2, 3)],
                self.axis(x),
            )
            if x.rank
            else None
        )

    def step_reduce(self, x):
        axes = self.random.sample(range(x.rank), self.random.randint(min(1, x.rank), x.rank))
        function = self.random.choice(["add", "add", "max", "min"])
        y = self.small(ops.reduce(function, self.small(x), axes, keepdims=True))
        return self.random.choice([y, x - y, ops.squeeze(y, axes)])

    def step_take(self, x):
        if not x.rank or symbolic.bounds(n := x.shape[axis := self.axis(x)])[0] <= 0:
            return None
        source = self.random.choice(self.pool)
        whole = ops.where(ops.is_nan(source), 0, self.small(source))
        return (
            ops.take(x, ops.fmod(ops.cast(whole, dtypes.INT64), n), axis)
            if x.rank + source.rank <= 6
            else None
        )

    def step_scatter(self, x):
        if not x.rank or symbolic.bounds(n := x.shape[axis := self.axis(x)])[0] <= 0:
            return None
        index = ops.fmod(ops.cast(ops.where(ops.is_nan(x), 0, self.small(x)), dtypes.INT64), n)
        function = self.random.choice([None, "add", "max"])
        return ops.scatter(x, self.small(x) + 1, *ops.along_axis(x, index, axis), function=function)

    def step_scan(self, x):
        return (
            ops.scan(self.random.choice(["add", "max"]), self.small(x), self.axis(x))
            if x.rank
            else None
        )

    def step_sort(self, x):
        return (
            ops.cast(ops.argsort(x, self.axis(x), self.random.random() < 0.5), x.dtype)
            if x.rank
            else None
        )

    def step_matmul(self, x):
        if x.rank < 2:
            return None
        if isinstance(x.shape[-1], int) and self.random.random() < 0.6:
            other = ops.constant(self.array([x.shape[-1], self.random.choice(SIZES)]))
        else:
            other = self.small(ops.move_axis(x, -1, -2))
        return self.small(self.small(x) @ other)

    def windows(self, x):
        sliding = []
        for n in x.shape[2:]:
            size, dilation = self.random.choice([1, 2, 3]), self.random.choice([1, 1, 2])
            before = self.random.choice([0, 1, 2])
            missing = (size - 1) * dilation + 1 - before - symbolic.bounds(n)[0]
            # A stride keeps Winograd out, which is not exact.
            sliding.append(
                Window(
                    size,
                    self.random.choice([1, 2]) if sliding else 2,
                    dilation,
                    before,
                    max(missing, 0),
                )
            )
        return sliding

    def step_conv(self, x):
        if x.rank < 3 or not isinstance(channels := x.shape[1], int) or not channels:
            return None
        groups = self.random.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
        sliding = self.windows(x)
        filters = groups * self.random.choice([1, 2] if groups > 2 else SIZES)
        w = self.array([filters, channels // groups, *(window.size for window in sliding)])
        return self.small(ops.conv(self.small(x), ops.constant(w), sliding, groups))

    def step_pool(self, x):
        if x.rank not in (3, 4):
            return None
        return ops.reduce_max(ops.windows(x, self.windows(x), -9), range(2 - x.rank, 0))

    def step_branch(self, x):
        is_positive = ops.to_size(ops.reduce_sum(self.small(x)) > 0)
        other = self.like(x)
        return (
            ops.branch(
                is_positive, lambda: [x + other], lambda: [self.step_slice(x) if x.rank else x]
            )[0]
            if self.random.random() < 0.4
            else None
        )

    def step_loop(self, x):
        if not x.rank or self.random.random() < 0.6:
            return None
        start = ops.reduce_max(self.small(x), 0)
        last, stacked = ops.loop(
            x.shape[0], [start], lambda n, c: (1, [self.small(c[0] + x[n])], [c[0] * 2])
        )
        return self.random.choice(last + stacked)

    def step_select(self, x):
        if not x.rank or self.random.random() < 0.6:
            return None
        rows = ops.flat_nonzero(ops.reduce_sum(self.small(x), range(1, x.rank)) > 0)
        return ops.take(x, rows, 0)
