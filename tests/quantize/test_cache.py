"""Seeded properties of the calibration cache."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import firesteel as fs
from firesteel import graph
from firesteel.quantize import cache
from firesteel.quantize.int8 import Encoding
from tests import fuzzing
from tests.quantize import networks

WIDTH = 4
MODEL, SAMPLES = networks.chain(WIDTH), networks.rows(width=WIDTH)


def numbers(low, high, *counts):
    lists = (st.lists(st.floats(low, high), min_size=n, max_size=n) for n in counts)
    return st.one_of(*lists).map(cache.short)


def encodings(largest_mean):
    ends, smoothing = (st.floats(-1e30, 0), st.floats(0, 1e30)), (1, cache.MOST_SMOOTHING)
    means = numbers(-largest_mean, largest_mean, 0, WIDTH)
    return st.builds(Encoding, *ends, numbers(*smoothing, 1, WIDTH), means)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "cache.json"


@pytest.fixture(scope="module")
def whole(path):
    path.unlink(missing_ok=True)
    networks.quantized(MODEL, "int8", calibration=fs.Calibrator(SAMPLES, cache=path))
    return path.read_bytes()


@fuzzing.seeded(50)
@given(st.dictionaries(st.text(), encodings(0.5), max_size=3))
def test_any_names_and_ranges_read_back_exactly(path, written):
    def facts(by_name):
        return {k: (x.low, x.high, list(x.smoothing), list(x.means)) for k, x in by_name.items()}

    cache.write(path, model := cache.Fingerprint("model", "weights"), {"a": 1}, written)
    settings, _, found = cache.read(path, model, dict.fromkeys(written, WIDTH))
    assert (settings, facts(found)) == ({"a": 1}, facts(written))


def works_or_is_refused(path, data):
    """A range may be useless, but it must not bring NaN into an answer."""
    path.write_bytes(data)
    try:
        narrow = networks.quantized(MODEL, "int8", calibration=path)
    except fs.OptionError as error:
        assert path.name in str(error)
        return
    assert np.isfinite(graph.evaluate(narrow, [SAMPLES[0]["x"]])[0]).all()


@pytest.mark.filterwarnings("error", "ignore:.*another release")
@fuzzing.seeded(150)
@given(st.data())
def test_any_value_in_any_field(path, whole, choices):
    works_or_is_refused(path, json.dumps(fuzzing.changed(json.loads(whole), choices)).encode())


@pytest.mark.filterwarnings("ignore:.*another release")
@fuzzing.seeded(50)
@given(st.data())
def test_any_damage_to_the_bytes(path, whole, choices):
    works_or_is_refused(path, fuzzing.spliced(whole, choices))


@pytest.mark.filterwarnings("error")
@fuzzing.seeded(30)
@given(encodings(1e30))
def test_any_range_that_is_well_formed(path, whole, encoding):
    content = json.loads(whole)
    content["activations"][1] |= {k: np.asarray(x).tolist() for k, x in vars(encoding).items()}
    works_or_is_refused(path, json.dumps(content).encode())
