import functools
import types

import numpy as np
import pytest

from firesteel import ops
from firesteel.eager import surroundings

SETTINGS = {"scale": 2.0}
UNRELATED = [0]


def holding(function, *arguments):
    checks = surroundings.checks(ops.graph(function), arguments)
    return lambda: all(check() for check in checks)


def scaled(x):
    return x * SETTINGS["scale"]


@pytest.mark.parametrize("name", sorted(ops.LIBRARY))
def test_the_library_needs_no_checks(name):
    assert surroundings.checks(ops.LIBRARY[name], (np.float32, np.dtype(int), tuple, 1)) == []


def test_globals_are_followed_through_helpers(monkeypatch):
    holds = holding(lambda x: functools.partial(scaled, x)().UNRELATED)
    monkeypatch.setitem(globals(), "UNRELATED", [1])
    assert holds()
    monkeypatch.setitem(SETTINGS, "scale", 3.0)
    assert not holds()


def test_attributes_are_followed_in_arguments_properties_slots_and_classes():
    class Layer:
        __slots__ = ("inner",)
        shift = 0.0

        @property
        def scale(self):
            return self.inner.factor + self.shift

    layer = Layer()
    layer.inner = types.SimpleNamespace(factor=1, other=1)
    for holder, name, value in (layer.inner, "factor", 2), (Layer, "shift", -0.0):
        holds = holding(lambda x, layer: x * layer.scale, layer)
        layer.inner.other += 1
        assert holds()
        setattr(holder, name, value)
        assert not holds()


def test_a_large_array_is_seen_to_change_as_a_whole():
    weight = np.ones((300, 400), np.float32).T
    holds = holding(lambda x: x @ weight)
    assert holds()
    weight *= 2
    assert not holds()
