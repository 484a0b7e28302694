import firesteel as fs
from firesteel import ops
from tests import graphs


def weights(engine):
    """The address of each part that is large enough to be shared."""
    parts = engine.image.parts(f"{engine.program.target}/weights")
    return {part.ctypes.data for part in parts if len(part) >= 64 << 10}


def convolutions(*shapes, **keywords):
    w, windows = ops.constant(graphs.random(128, 128, 3, 3)), [ops.Window(3, 1, 1, 1, 1)] * 2
    traced = (graphs.trace(lambda x: ops.conv(x, w, windows), shape) for shape in shapes)
    return [graphs.build(each, **keywords) for each in traced]


def test_products_share_their_weights_for_any_number_of_rows():
    w = ops.constant(graphs.random(200, 300))
    engines = [graphs.build(graphs.trace(lambda x: x @ w, (rows, 200))) for rows in (1, 2, 50, "n")]
    assert len(set.union(*map(weights, engines))) == 1


def test_convolutions_share_their_filters_and_without_fitting_their_transformed_ones_too():
    shapes = (1, 128, 1, 1), (8, 128, 40, 40)
    direct, transformed = map(weights, engines := convolutions(*shapes))
    assert len(direct) == 1 and direct < transformed
    small, large = map(
        weights, engines := convolutions(*shapes, options={"skip_passes": ["fit-sizes"]})
    )
    assert len(small) == 2 and small == large
    assert all("winogradconv" in graphs.kinds(engine) for engine in engines)


def test_filters_that_were_left_in_the_file_still_serve(tmp_path):
    (engine,) = convolutions((1, 128, 40, 40))
    x = graphs.random(1, 128, 40, 40)
    x[0, 0, 3, 3] = 1e9
    expected = engine.run(x)["y0"]
    assert len(engine.program.spare_weights) == 1
    engine.save(tmp_path / "engine")
    del engine
    for copy in (False, True):
        graphs.assert_same(fs.load(tmp_path / "engine", copy=copy).run(x)["y0"], expected, 0)
