import pytest

from tests import graphs
from tests.random_graphs import Generator


def agrees(seed):
    generator = Generator(seed)
    engine = graphs.build(generator.graph, graphs.TILE_TABLES[seed % len(graphs.TILE_TABLES)])
    for _ in range(4):
        graphs.agree(generator.graph, engine, *generator.inputs(), tolerance=1e-4)


@pytest.mark.parametrize("seed", range(120))
def test_engine_agrees_with_numpy_on_the_unoptimized_graph(seed):
    agrees(seed)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(120, 600))
def test_more_graphs(seed):
    agrees(seed)
