"""Graph to graph, for any device. Every rewrite also folds constants, merges equal nodes and
drops dead ones, since the builder does."""

from collections.abc import Callable, Collection

from firesteel.errors import OptionError
from firesteel.graph import Graph, Rule, rewrite
from firesteel.passes import (
    algebra,
    attention,
    broadcasts,
    convolutions,
    enlarging,
    reductions,
    rows,
    scaling,
)


def _local(rule: Rule) -> Callable[[Graph], Rule]:
    return lambda _: rule


# Each makes its rule after a look at the graph. The rules of one round share one walk over it.
_ROUNDS: tuple[dict[str, Callable[[Graph], Rule]], ...] = (
    {
        "unsafe-math": _local(algebra.unsafe_math),
        "identities": _local(algebra.identities),
        "powers": _local(algebra.powers),
        "casts": _local(algebra.casts),
        "fold-padding": _local(convolutions.fold_padding),
        "fold-cropping": _local(convolutions.fold_cropping),
        "fold-scales": _local(convolutions.fold_scales),
    },
    {"merge-factors": scaling.merge_factors},
    {"mix-first": _local(enlarging.mix_first), "pool-first": _local(convolutions.pool_first)},
    {"unread-rows": rows.only_those_read},
    {"attention": _local(attention.fuse)},
    {
        "split-reductions": _local(reductions.split),
        "broadcast-first": _local(broadcasts.broadcast_first),
    },
)
# A back end's lowering looks for these among the passes to skip.
OF_LOWERING = ("winograd", "fit-sizes", "pair-products")
NAMES = (*(name for rules in _ROUNDS for name in rules), *OF_LOWERING)
OPT_IN = ("unsafe-math",)
# A calibration cache has one range for what each layer of the model reads, and these change that.
_MOVE_LAYERS = ("mix-first", "pool-first", "broadcast-first")


def check_names(names: Collection[str]) -> None:
    if isinstance(names, str) or not isinstance(names, Collection):
        raise OptionError(f"give the names of passes in a list, unlike {names!r}")
    if unknown := [name for name in names if name not in NAMES]:
        raise OptionError(f"there is no pass {unknown[0]!r}. The passes are: {', '.join(NAMES)}")


def optimize(
    graph: Graph,
    skip: Collection[str] = (),
    enable: Collection[str] = (),
    is_calibrated: bool = False,
) -> Graph:
    """Run every pass but those to skip, and those that are off unless they are enabled."""
    off = {*skip, *(set(OPT_IN) - set(enable)), *(_MOVE_LAYERS if is_calibrated else ())}
    for rules in _ROUNDS:
        graph = rewrite(graph, [make(graph) for name, make in rules.items() if name not in off])
    return graph
