"""Seeded and bounded damage to bytes and to JSON. FIRESTEEL_FUZZ=20 tries 20 times as many."""

import copy
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EDGES = [None, True, 0, 1, -1, 2**31, 2**63, 2**64, 10**400, 1e30, -1e30, 1e-45, "", "1", "\ud800"]
VALUES = st.recursive(
    st.sampled_from(_EDGES) | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def seeded(examples):
    return settings(
        max_examples=examples * int(os.environ.get("FIRESTEEL_FUZZ", 1)),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def changed(document, choices):
    """A copy in which one value, at any depth, is removed or is another."""
    holder = result = copy.deepcopy(document)
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        inner = holder[key := choices.draw(st.sampled_from(keys))]
        if not (isinstance(inner, dict | list) and inner and choices.draw(st.integers(0, 4)) < 4):
            break
        holder = inner
    if choices.draw(st.integers(0, 5)) == 5:
        del holder[key]
    else:
        holder[key] = choices.draw(VALUES)
    return result


def spliced(data, choices):
    """The bytes with a few of them, or all the rest, replaced by a few others."""
    place = choices.draw(st.integers(0, len(data)))
    cut = choices.draw(st.sampled_from([0, 1, 2, 8, len(data)]))
    return data[:place] + choices.draw(st.binary(max_size=8)) + data[place + cut :]
