"""The operators of language models, which a GPU runs as their expansions."""

import numpy as np
import pytest

import firesteel as fs
from firesteel import ops
from tests import graphs
from tests.cuda import engines
from tests.graphs import assert_same, random
from tests.ops.test_language_operators import real
from tests.ops.test_paging import Cache
from tests.schedule.test_in_place import refuses_and_writes_nothing


class OnDevice:
    """An engine whose cache stays in the GPU's memory."""

    def __init__(self, cache, gpu):
        self.engine = engines.build(cache.trace())
        self.held = [fs.Buffer.from_array(x, gpu) for x in (cache.keys, cache.values)]

    def run(self, inputs, out):
        updated = dict(zip(out, self.held, strict=True))
        return self.engine.run([*inputs[:3], *self.held, *inputs[5:]], out=updated)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_paged_cache_is_updated_in_place(gpu, is_real, dtype):
    cache = Cache(**({} if is_real else {"heads": 2, "shared": 1, "size": 4}), dtype=dtype)
    engine = OnDevice(cache, gpu)
    assert engine.engine.program.updates == ((1, 3), (2, 4))
    for which, tokens in ([0], 35), ([1], 3), ([0, 1], 1), ([1, 0], 1), ([0, 1], 1):
        cache.advance(engine, which, tokens)
    cache.table[0, 1], before = 10, [x.numpy().tobytes() for x in engine.held]
    with pytest.raises(fs.errors.DataError, match="has page 10, but the cache has 10 pages"):
        cache.advance(engine, [0], 1)
    assert [x.numpy().tobytes() for x in engine.held] == before


@pytest.mark.parametrize("width", [3, 64])
def test_a_refused_update_writes_nothing(gpu, width):
    refuses_and_writes_nothing(engines.build, gpu, width)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights(gpu, bits):
    weight, ids = ops.quantize_weights(random(50, 64), bits), np.int64([49, 0, 17])
    traced = graphs.trace(lambda x: ops.linear(ops.embedding(x, weight), weight), ("int64", ("n",)))
    assert_same(engines.build(traced).run(ids)["y0"], real(weight)[ids] @ real(weight).T)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_decoder_layer(gpu, dtype):
    def layer(x, positions):
        tables = ops.rotary_tables(positions, 16)
        q = ops.rotary_embedding(ops.split_heads(ops.rms_norm(x), 4), *tables)
        return ops.swiglu(ops.merge_heads(ops.attention(q, q[:, :2], q[:, 2:], causal=True)))

    x, positions = random(2, 21, 64, dtype=dtype), np.arange(42).reshape(2, 21)
    engines.check(layer, x, positions, tolerance=4e-3 if dtype == "float16" else None)


def test_sampling(gpu, is_real):
    def draw(logits, uniform):
        return [ops.sample(logits, uniform, top_k=k, top_p=p) for k, p in ((0, 1), (5, 0.9))]

    engines.check(draw, 4 * random(3, 50_000 if is_real else 300), np.float32([0.1, 0.5, 0.8]))
