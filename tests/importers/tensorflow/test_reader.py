import subprocess
import sys

import numpy as np
import pytest

import firesteel as fs
from tests.onnx_models import assert_close, random
from tests.tensorflow_models import POWER_DIFFERENCE, keras_application

pytestmark = pytest.mark.heavy
X, W, B = random(2, 6, 8, 3), random(3, 3, 3, 4), random(4)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="module")
def frozen(tf, tmp_path_factory):
    """The path of a graph whose placeholder has no rank, and TensorFlow's value of its tensors."""
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, name="x")
        gain = v1.placeholder_with_default(2.0, (), "gain")
        tf.constant(1, name="stray")
        hidden = tf.nn.relu(tf.nn.conv2d(x, W, 1, "SAME") + B, "hidden")
        tf.multiply(tf.nn.depth_to_space(hidden, 2), gain, "y")
        tf.math.top_k(tf.reduce_mean(hidden, (1, 2)), 2, name="best")
        values = session.run(
            {n: f"{n}:0" for n in ("hidden", "y", "best")} | {"best:1": "best:1"}, {x: X}
        )
    path = tmp_path_factory.mktemp("frozen") / "model.pb"
    whole = graph.as_graph_def()
    for node in whole.node:
        node.device = "/gpu:3"
    path.write_bytes(whole.SerializeToString())
    return path, values


def test_a_frozen_graph_finds_its_own_ends(frozen):
    path, values = frozen
    with pytest.raises(fs.ShapeError, match=r"rank 'x' has. Give it in `shapes`"):
        fs.read(path)
    engine = fs.build(path, shapes={"x": ("n", "h", fs.Range(1, 9, "w"), 3)})
    assert [(x.name, x.shape) for x in engine.inputs] == [("x", ("n", "h", "w", 3))]
    assert_close(engine.run({"x": X})["y"], values["y"])
    launches = engine.image.manifest.programs[0].launches
    assert any(("Conv2D", "Conv") in map(tuple, launch.layers) for launch in launches)
    assert list(engine.run({"x:0": X})) == ["y", "best", "best:1"]
    assert_close(engine.run([X])["best:1"], values["best:1"])


def test_names_with_and_without_a_port(frozen):
    path, values = frozen
    engine = fs.build(
        path.read_bytes(),
        shapes={"x:0": X.shape},
        outputs=["hidden:0", "y"],
        dtypes={"hidden": "float64"},
        constants={"gain": 6},
    )
    found = engine.run({"x:0": X})
    assert_close(found["hidden:0"], values["hidden"].astype(np.float64), rtol=1e-4, atol=1e-5)
    assert_close(found["y"], values["y"] * 3)
    for name in ("absent", "y:1"):
        with pytest.raises(fs.InputError, match=f"names '{name}', but the model has no such"):
            fs.read(path, outputs=[name])


def test_a_graph_as_text_is_cut(tf, frozen, tmp_path):
    path, values = frozen
    text = tmp_path / "graph.pbtxt"
    text.write_text(str(tf.compat.v1.GraphDef.FromString(path.read_bytes())), "utf-8-sig")
    shapes = {"hidden": values["hidden"].shape}
    engine = fs.build(text, inputs=["hidden", "gain"], outputs=["y"], shapes=shapes)
    assert_close(engine.run([values["hidden"], np.float32(1)])["y"], values["y"] / 2)


def custom_graph(tf, *kinds):
    """A convolution, these nodes of types that TensorFlow lacks, and another convolution."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (None, 6, 8, 3), "x")
        y = tf.nn.conv2d(x, W, 1, "SAME")
        for n in range(len(kinds)):
            y = tf.subtract(y, B, f"custom{n}")
        tf.nn.conv2d(y, W.transpose(0, 1, 3, 2), 2, "SAME", name="y")
    whole = graph.as_graph_def()
    for node, kind in zip((x for x in whole.node if x.op == "Sub"), kinds, strict=True):
        node.op, node.attr["p"].i = kind, 3
    return whole


def test_a_custom_node_binds_to_an_operator(tf):
    model = custom_graph(tf, "PowerDifference", "PowerDifference").SerializeToString()
    x = X / 40
    inner = ((tf.nn.conv2d(x, W, 1, "SAME") - B) ** 3 - B) ** 3
    expected = tf.nn.conv2d(inner, W.transpose(0, 1, 3, 2), 2, "SAME").numpy()
    found = fs.build(model, operators=[POWER_DIFFERENCE]).run({"x": x})["y"]
    assert_close(found, expected, atol=1e-5 * abs(expected).max())


def test_all_unknown_operators_are_named(tf):
    with pytest.raises(fs.UnsupportedError) as caught:
        fs.read(custom_graph(tf, "PowerDifference", "Magic", "Zeta", "Magic"))
    assert str(caught.value).splitlines()[1:4] == [
        "  Magic in nodes 'custom1', 'custom3'",
        "  PowerDifference in node 'custom0'",
        "  Zeta in node 'custom2'",
    ]
    unmapped = tf.function(lambda x: tf.math.digamma(tf.math.lgamma(x)))
    with pytest.raises(fs.UnsupportedError, match=r"(?s)Digamma.*Lgamma"):
        fs.read(unmapped, shapes={"x": [3]})


@pytest.fixture(scope="module")
def saved(tf, tmp_path_factory):
    module, specs = tf.Module(), [tf.TensorSpec((None, 4), name=name) for name in "ba"]
    module.w = tf.Variable(B)

    @tf.function(input_signature=specs)
    def both(b, a):
        total = tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y + a), (0, b))[1]
        return {"total": total, "again": total, "scaled": tf.math.squared_difference(a, module.w)}

    negate = tf.function(lambda b: -b, input_signature=specs[:1])
    folder = tmp_path_factory.mktemp("saved")
    tf.saved_model.save(module, folder, {"serving_default": both, "negate": negate})
    return folder


def test_a_saved_model_has_the_names_of_its_signature(saved):
    a, b = random(3, 4), random(3, 4, seed=1)
    found = fs.build(saved).run({"a": a, "b": b})
    assert list(found) == ["again", "scaled", "total"]
    assert_close(list(found.values()), [b + 3 * a, (a - B) ** 2, b + 3 * a])
    assert fs.read(saved / "saved_model.pb", signature="negate").input_names == ["b"]
    assert fs.read(saved, outputs=["scaled:0"]).input_names == ["a"]
    with pytest.raises(fs.OptionError, match="'negate', 'serving_default'"):
        fs.read(saved, signature="absent")


def test_a_state_with_one_name_and_a_lookup_table(tf, tmp_path):
    module, rows = tf.Module(), tf.lookup.KeyValueTensorInitializer(["a", "b"], np.array([5, 7]))
    module.table = tf.lookup.StaticHashTable(rows, -1)
    specs = [tf.TensorSpec([None], tf.string, "words"), tf.TensorSpec([None], tf.int64, "state")]
    add = tf.function(lambda words, state: {"state": state + module.table.lookup(words)}, specs)
    tf.saved_model.save(module, tmp_path, add)
    engine = fs.build(tf.saved_model.load(tmp_path), outputs=["state"])
    assert engine.run({"words": ["b", "z"], "state": [1, 3]})["state_out"].tolist() == [8, 2]
    with pytest.raises(fs.ModelError, match="reads a lookup table"):
        fs.read(add)


def test_the_ends_of_a_plain_function(tf):
    function = tf.function(lambda x: {2: x + 1, 1: None})
    engine = fs.build(function, shapes={"x": (1,)}, dtypes={"x:0": "int32"})
    assert_close(engine.run([[4]])["2"], np.int32([5]))


def test_a_model_takes_pictures(tf):
    start = tf.keras.Input((None, None, 3), name="image")
    model = tf.keras.Model(start, tf.keras.layers.Conv2D(4, 3, name="y")(start))
    frame = (X[0] * 40 + 128).clip(0, 255).astype(np.uint8)
    engine = fs.build(model, images={"image:0": fs.ImageInput("bgr", size=frame.shape[:2])})
    expected = model(frame[None, ..., ::-1] / np.float32(255)).numpy()
    assert_close(engine.run(frame)["y"], expected)


def test_a_saved_model_with_a_custom_node(saved, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    model = SavedModel.FromString((saved / "saved_model.pb").read_bytes())
    (meta,) = model.meta_graphs
    for operation in meta.meta_info_def.stripped_op_list.op:
        operation.name = operation.name.replace("SquaredDifference", "PowerDifference")
    for node in (x for function in meta.graph_def.library.function for x in function.node_def):
        if node.op == "SquaredDifference":
            node.op, node.attr["p"].i = "PowerDifference", 3
    (tmp_path / "saved_model.pb").write_bytes(model.SerializeToString())
    with pytest.raises(fs.UnsupportedError) as caught:
        fs.read(tmp_path)
    assert len(str(caught.value).splitlines()) == 3, caught.value
    with pytest.raises(fs.ModelError, match="variables"):
        fs.read(tmp_path, operators=[POWER_DIFFERENCE])
    (tmp_path / "variables").symlink_to(saved / "variables")
    engine = fs.build(tmp_path, operators=[POWER_DIFFERENCE], outputs=["scaled"])
    assert_close(engine.run([W[0, 0]])["scaled"], (W[0, 0] - B) ** 3)


def test_a_saved_model_of_tensorflow_1(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, training = v1.placeholder(tf.float32, (None, 4)), v1.placeholder(tf.bool, name="mode")
        w = v1.Variable(B, use_resource=False)
        y = tf.cond(training, lambda: x, lambda: x * w)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, str(tmp_path / "m"), {"x": x, "training": training}, {"y": y}
        )
        with pytest.raises(fs.ModelError, match="not frozen"):
            fs.read(graph)
    engine = fs.build(tmp_path / "m", constants={"training": False})
    assert_close(engine.run({"x": W[0, 0]})["y"], W[0, 0] * B)


def test_a_function_that_changes_a_variable_is_refused(tf):
    total = tf.Variable(0.0)
    with pytest.raises(fs.UnsupportedError, match="changes a variable"):
        fs.read(tf.function(lambda x: total.assign_add(x) + 0), shapes={"x": ()})


def test_damaged_graphs(frozen):
    data = frozen[0].read_bytes()
    for length in range(40, len(data) - 100, 83):
        with pytest.raises((fs.ModelError, fs.InputError)):
            fs.read(data[:length], shapes={"x": X.shape}, outputs=["best"])


@pytest.mark.parametrize("suffix", ["", ".keras", ".h5"])
def test_keras_models(tf, tmp_path, suffix):
    layers = tf.keras.layers
    image, words = (
        tf.keras.Input((None, None, 3), name="image"),
        tf.keras.Input((5,), dtype="int32", name="words"),
    )
    seen = layers.GlobalAveragePooling2D(name="seen")(
        layers.Dropout(0.5)(layers.Conv2D(4, 3)(image))
    )
    heard = layers.LSTM(4)(layers.Embedding(9, 3)(words))
    model = tf.keras.Model([words, image], [layers.Add(name="sum")([seen, heard]), seen])
    if suffix:
        model.save(tmp_path / f"model{suffix}")
    inputs = {"words": np.arange(10, dtype=np.int32).reshape(2, 5) % 9, "image": X}
    found = fs.build(tmp_path / f"model{suffix}" if suffix else model).run(inputs)
    assert_close([found["sum"], found["seen"]], [y.numpy() for y in model(list(inputs.values()))])


def test_what_tf2onnx_lacks(tf):
    layers = tf.keras.layers
    grouped = layers.Conv2D(6, 3, groups=3, activation="gelu")
    model = tf.keras.Sequential([tf.keras.Input(X.shape[1:]), grouped])
    call = tf.function(lambda x: tf.math.log1p(tf.math.expm1(model(x)) / 2))
    engine = fs.build(call, shapes={"x": X.shape}, refittable=True)
    assert_close(engine.run([X])["output_0"], call(X).numpy())
    grouped.kernel.assign(-grouped.kernel)
    engine.refit(fs.read(call, shapes={"x": X.shape}))
    assert_close(engine.run([X])["output_0"], call(X).numpy())


def test_a_keras_application_matches_and_moves_nothing(tmp_path):
    model, x = keras_application("MobileNetV2", 96, alpha=0.35)
    model.export(tmp_path, verbose=False)
    network = fs.read(tmp_path)
    engine, expected = fs.build(network), model(x).numpy()
    assert abs(expected[0] - expected[1]).max() > 0.1
    assert_close(list(engine.run([x]).values()), [expected], rtol=0, atol=1e-4)
    (program,) = engine.image.manifest.programs
    for launch in program.launches:
        assert {operator for _, operator in launch.layers} - {"Transpose", "Reshape"}, launch


def test_the_command_line(frozen, tmp_path):
    command = [sys.executable, "-m", "firesteel", "compare", frozen[0], "--shape", "x=1,h,w,3"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "best:1" in done.stdout
