"""Graph to graph, for any device. Every rewrite also folds constants, merges equal nodes and
drops dead ones, since the builder does."""

from collections.abc import Collection

from firesteel.errors import OptionError
from firesteel.graph import Graph, Rule, rewrite
from firesteel.passes import algebra, attention, convolutions, reductions

# The rules of one round share one walk over the graph.
_ROUNDS: tuple[dict[str, Rule], ...] = (
    {
        "identities": algebra.identities,
        "powers": algebra.powers,
        "casts": algebra.casts,
        "fold-padding": convolutions.fold_padding,
        "fold-scales": convolutions.fold_scales,
    },
    {"attention": attention.fuse},
    {"split-reductions": reductions.split},
)
NAMES = tuple(name for rules in _ROUNDS for name in rules)


def optimize(graph: Graph, skip: Collection[str] = ()) -> Graph:
    if unknown := set(skip) - set(NAMES):
        raise OptionError(f"there is no pass {min(unknown)!r}. The passes are: {', '.join(NAMES)}")
    for rules in _ROUNDS:
        graph = rewrite(graph, [rule for name, rule in rules.items() if name not in skip])
    return graph
