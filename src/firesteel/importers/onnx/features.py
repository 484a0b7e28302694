"""Classical machine learning on numbers: features, n-gram counts and decision trees."""

from collections.abc import Sequence

import numpy as np

from firesteel import dtypes, ops, symbolic
from firesteel.graph import Value
from firesteel.importers.onnx.refusals import choice, invalid, unsupported
from firesteel.importers.onnx.registry import classical, operator
from firesteel.symbolic import Dim

# For each mode of a tree's node: whether it holds for a feature below, at and above the split.
_OUTCOMES = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0] * 3], bool
)
_MEMBER = 6
_AGGREGATES = ("mean", "add", "min", "max")


@classical("ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return ops.take(x[None] if x.rank == 1 else x, ops.reshape(indices, [indices.size]), -1)


@classical("Binarizer")
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    number = x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT64)
    return ops.cast(number > threshold, x.dtype)


@classical("TreeEnsemble")
def tree_ensemble(
    x: Value,
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_missing_value_tracks_true: Sequence[int] | None = None,
    nodes_hitrates: np.ndarray | None = None,
    membership_values: np.ndarray | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    """Every row walks down every tree at once. A position below zero is the leaf `~position`."""
    count, leaves = len(nodes_featureids), len(leaf_targetids)
    (batch, width), features = x.shape, ops.widen(x)
    ids = np.array([nodes_falsenodeids, nodes_truenodeids], np.int64).T
    is_leaf = np.array([nodes_falseleafs, nodes_trueleafs], bool).T
    _check_ids("a node", [*tree_roots, *ids[~is_leaf]], count)
    _check_ids("a leaf", ids[is_leaf].tolist(), leaves)
    _check_ids("a mode", nodes_modes.tolist(), len(_OUTCOMES))
    _check_ids("a target", leaf_targetids, n_targets)
    _check_ids("a feature", nodes_featureids, symbolic.MAX_SIZE)
    needed = max(nodes_featureids) + 1
    ops.require(symbolic.at_least(width, needed), f"the trees need {needed} features, not ", width)
    children = np.where(is_leaf, ~ids, ids).reshape(count, 2)
    missing = np.reshape(nodes_missing_value_tracks_true or [0] * count, count).astype(bool)
    outcomes = np.column_stack([_OUTCOMES[nodes_modes], missing])
    # For each node, where to go if its feature is below, at or above the split, or is missing.
    moves = ops.constant(np.take_along_axis(children, outcomes.astype(int), 1))
    splits = ops.constant(nodes_splits.reshape(count), features.dtype)
    members = _members(nodes_modes, membership_values).astype(features.dtype)
    rows, _ = ops.positions((batch, len(tree_roots)))

    def descend(_: Dim, carried: list[Value]) -> tuple[Dim, Sequence[Value], Sequence[Value]]:
        (position,) = carried
        node = ops.maximum(position, 0)
        value = ops.gather_unchecked(
            features, rows, ops.gather_unchecked(ops.constant(nodes_featureids, int), node)
        )
        split = ops.gather_unchecked(splits, node)
        side = ops.where(value < split, 0, ops.where(value <= split, 1, 2))
        child = ops.gather_unchecked(moves, node, ops.where(ops.is_nan(value), 3, side))
        if members.size:
            found = ops.equal(ops.take_unchecked(ops.constant(members), node, 0), value[..., None])
            taken = ops.gather_unchecked(ops.constant(children[:, 1]), node)
            child = ops.where(ops.reduce_max(found, -1), taken, child)
        return 1, [ops.where(position < 0, position, child)], []

    roots = ops.broadcast_to(ops.constant(tree_roots, dtypes.INT64), rows.shape)
    leaf = ~ops.loop(_depth(tree_roots, children), [roots], descend)[0][0]
    weights = ops.gather_unchecked(ops.constant(leaf_weights.reshape(leaves), features.dtype), leaf)
    targets = ops.gather_unchecked(ops.constant(leaf_targetids, dtypes.INT64), leaf)
    _check_ids("the aggregate function", [aggregate_function], len(_AGGREGATES))
    scores = _aggregate(_AGGREGATES[aggregate_function], weights, targets, n_targets)
    return ops.cast(_post_transform(scores, post_transform), x.dtype)


def _check_ids(what: str, ids: Sequence[int], count: int) -> None:
    if wrong := [n for n in ids if not 0 <= n < count]:
        raise invalid(f"{what} has the invalid id {wrong[0]}")


def _depth(roots: Sequence[int], children: np.ndarray) -> int:
    level = np.array(roots, np.int64)
    for depth in range(len(children) + 1):
        if level.size == 0:
            return depth
        level = np.unique(children[level])
        level = level[level >= 0]
    raise invalid("a tree has a cycle")


def _members(modes: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    """For each node, the values that it tests for. NaN, which equals nothing, fills the rest."""
    values = np.empty(0) if values is None else values.astype(np.float64)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    table = np.full((len(modes), max(map(len, sets))), np.nan)
    for n, node in enumerate(np.flatnonzero(modes == _MEMBER)):
        table[node, : len(sets[n])] = sets[n]
    return table


def _aggregate(function: str, weights: Value, targets: Value, count: int) -> Value:
    """Combine `[rows, trees]` weights by target. One that no tree names scores zero."""
    rows, _ = ops.positions(weights.shape)
    zeros = ops.full((weights.shape[0], count), 0, weights.dtype)
    if function in ("min", "max"):
        start = ops.scatter(zeros, weights, rows, targets)
        return ops.scatter(start, weights, rows, targets, function=function)
    totals = ops.scatter(zeros, weights, rows, targets, function="add")
    return totals / weights.shape[1] if function == "mean" else totals


def _post_transform(scores: Value, kind: int) -> Value:
    if kind not in range(3):
        message = f"post_transform {kind} is not supported, only NONE, SOFTMAX and LOGISTIC"
        raise unsupported(message)
    return scores if kind == 0 else ops.softmax(scores) if kind == 1 else ops.sigmoid(scores)


@operator("TfIdfVectorizer")
def tf_idf(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if pool_strings or x.dtype == dtypes.OBJECT:
        raise unsupported("it does not take strings")
    _check_ids("an n-gram", ngram_indexes, symbolic.MAX_SIZE)
    tokens = ops.cast(x if x.rank == 2 else ops.reshape(x, (1, x.size)), dtypes.INT64)
    counts = ops.full((tokens.shape[0], max(ngram_indexes) + 1), 0, dtypes.FLOAT32)
    columns = iter(ngram_indexes)
    for size, flat in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts)[1:], 1):
        pool = flat.reshape(-1, size)
        targets = [next(columns, -1) for _ in pool]
        _check_ids("an n-gram", targets, symbolic.MAX_SIZE)
        if targets and min_gram_length <= size <= max_gram_length:
            gaps = range(1, max_skip_count + 2 if size > 1 else 2)
            grams = ops.concat([_grams(tokens, size, gap) for gap in gaps], 1)
            column, found = look_up(grams, pool, np.array(targets, np.int64))
            rows, _ = ops.positions(column.shape)
            counts = ops.scatter(
                counts, ops.cast(found, counts.dtype), rows, column, function="add"
            )
    if choice(mode, ("TF", "IDF", "TFIDF"), "mode") == "IDF":
        counts = ops.minimum(counts, 1)
    if weights and mode != "TF":
        by_column = np.ones(max(ngram_indexes) + 1, np.float32)
        by_column[list(ngram_indexes)] = np.reshape(weights, len(ngram_indexes))
        counts = counts * ops.constant(by_column)
    return counts if x.rank == 2 else counts[0]


def _grams(tokens: Value, size: int, gap: int) -> Value:
    shape = (tokens.shape[0], symbolic.maximum(tokens.shape[1] - (size - 1) * gap, 0), size)
    row, start, item = symbolic.axes(shape)
    return ops.view(tokens, shape, (row, start + item * gap))


def look_up(grams: Value, pool: np.ndarray, targets: np.ndarray) -> tuple[Value, Value]:
    """For each n-gram, by binary search: a target, and whether that is of its row of the pool."""
    order = np.lexsort(pool.T[::-1])
    table, steps = ops.constant(pool[order]), len(pool).bit_length()

    def halve(trip: Dim, carried: list[Value]) -> tuple[Dim, Sequence[Value], Sequence[Value]]:
        (low,) = carried
        probe = ops.minimum(low + (ops.from_sizes(1) << (steps - 1 - trip)), len(pool) - 1)
        entry = ops.take_unchecked(table, probe, 0)
        fits = entry[..., -1] <= grams[..., -1]
        for n in reversed(range(pool.shape[1] - 1)):
            ours, theirs = grams[..., n], entry[..., n]
            fits = ops.where(ops.equal(ours, theirs), fits, theirs < ours)
        return 1, [ops.where(fits, probe, low)], []

    (place,), _ = ops.loop(steps, [ops.full(grams.shape[:-1], 0, dtypes.INT64)], halve)
    found = ops.reduce_min(ops.equal(ops.take_unchecked(table, place, 0), grams), -1)
    return ops.gather_unchecked(ops.constant(targets[order]), place), found
