"""Seeded properties of the engine file. `test_container` flips each of its bytes."""

import dataclasses
import json
import struct

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import firesteel as fs
from firesteel.format import container
from tests import fuzzing
from tests.engines import lookup, mlp

PARTS = st.lists(st.binary(max_size=130), max_size=4)


@fuzzing.seeded(100)
@given(st.dictionaries(st.text(), PARTS, max_size=3), st.dictionaries(st.text(), st.text()))
def test_any_sections_and_metadata_read_back(sections, metadata):
    manifest = dataclasses.replace(lookup().image.manifest, programs=(), metadata=metadata)
    data = container.assemble(manifest, sections).data
    found = container.read(data)
    assert found.manifest == manifest and found.data.tobytes() == data.tobytes()
    assert {name: list(map(bytes, x)) for name, x in found.sections.items()} == sections


def with_index(data, change):
    """The file with another index under a checksum that fits, as a faulty writer would make it."""
    (start,) = struct.unpack_from("<Q", data, 24)
    text = json.dumps(change(json.loads(data[32:start]))).encode()
    head = data[16:24] + struct.pack("<Q", 32 + len(text)) + text
    return data[:8] + struct.pack("<Q", xxhash.xxh3_64_intdigest(head)) + head + data[start:]


@fuzzing.seeded(600)
@given(st.data())
def test_any_value_in_the_index_is_read_or_refused(choices):
    data = with_index(mlp().image.data.tobytes(), lambda x: fuzzing.changed(x, choices))
    try:
        image = container.read(data)
    except fs.EngineFileError:
        return
    assert all(bytes(part) in data for parts in image.sections.values() for part in parts)


@fuzzing.seeded(200)
@given(st.data())
def test_any_damage_to_the_bytes_is_refused(choices):
    whole = lookup().image.data.tobytes()
    if (data := fuzzing.spliced(whole, choices)) != whole:
        with pytest.raises(fs.EngineFileError):
            fs.load(data)
