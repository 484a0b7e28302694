"""Rewrite passes of the user's own."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from firesteel.calling.mistakes import Located
from firesteel.errors import OptionError

if TYPE_CHECKING:
    from firesteel.network.network import Network

Pass = Callable[["Network"], Any]


def rewrite(*operators: str) -> Callable[[Callable[..., Any]], Callable[[Network], int]]:
    """Make a pass of a rule for each chain of layers of these types, as `Network.match` finds them.

    The rule takes the chain's layers, and returns what replaces the last, or None to leave it.
    The pass takes a network, walks over it once, and returns how many chains it replaced.
    """
    if not operators or not all(isinstance(operator, str) for operator in operators):
        raise OptionError('a rewrite needs the types of a chain, as in @fs.rewrite("Sub", "Pow")')

    def make(rule: Callable[..., Any]) -> Callable[[Network], int]:
        @wraps(rule)
        def run(network: Network) -> int:
            count = 0
            with Located(f"the rewrite {run.__name__}"):
                for chain in network.match(*operators):
                    # An earlier replacement may have taken the chain apart.
                    if network.has_chain(chain):
                        with network.scope(run.__name__):
                            new = rule(*chain)
                        if new is not None:
                            network.replace(chain[-1], new)
                            count += 1
            return count

        return run

    return make
