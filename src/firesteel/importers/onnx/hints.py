"""Typical sizes for a model that the usual guesses do not fit."""

from firesteel import symbolic
from firesteel.graph import Graph
from firesteel.graph.products import Conv
from firesteel.symbolic import Symbol

# A typical input leaves the coarsest convolution about this many places.
_TYPICAL_PLACES = 32
_MOST_DOUBLINGS = 12


def longer(graph: Graph) -> dict[Symbol, Symbol]:
    """Input sizes with larger hints, if at their own a convolution would have no output.

    A waveform has hundreds of samples for each token that a text would have.
    """
    free = symbolic.symbols(*(n for x in graph.inputs for n in x.shape))
    results = (node.outputs[0] for node in graph.walk() if isinstance(node.primitive, Conv))
    places = {n for y in results for n in y.shape[2:] if symbolic.symbols(n) <= free}
    empty = [n for n in places if symbolic.hint(n) < 1]
    for doublings in range(1, _MOST_DOUBLINGS + 1) if empty else ():
        grown = {
            s: symbolic.symbol(s.name, *s.bounds, s.hint << doublings)
            for s in symbolic.symbols(*empty)
        }
        if all(symbolic.hint(symbolic.substitute(n, grown)) >= _TYPICAL_PLACES for n in empty):
            return grown
    return {}
