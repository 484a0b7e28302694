"""Custom operators: PowerDifference, a style-transfer network that uses it, and a fused lookup.

It needs a C++ compiler, Pillow, and for its default photo scikit-image. By default the style
network is an untrained one, which only tints and softens the photo. For a real style, give --model,
such as candy.onnx of microsoft/Windows-Machine-Learning.
"""

import argparse
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import firesteel as fs
from firesteel import lang, ops
from firesteel.extras import require

# 1. PowerDifference: (x - y) ** p, with broadcasting.


def power_rule(x, y, *, p):
    if p < 1 or x.dtype != y.dtype:
        raise ValueError(f"it needs inputs of one type and p >= 1, not {x}, {y} and {p}")
    return ops.broadcast(x, y)[0]


def power_numpy(x, y, *, p):
    return (x - y) ** p


@lang.kernel
def power_kernel(x, y, out, *, p):
    # `p` is known while compiling, so the power is a few multiplications.
    lang.elementwise(lambda a, b: (a - b) ** p, out, x, y)


def power_difference_with(**body) -> fs.Operator:
    return fs.Operator(
        "PowerDifference", domain="example", attributes={"p": 2}, rule=power_rule, **body
    )


power_difference = power_difference_with(kernel=power_kernel, fixed_sizes=True)


def show_power_difference() -> None:
    print("PowerDifference of x, float32[1, 256, 256, 3], and y. Median microseconds:\n")
    print(f"{'y':<18}{'p':>2}{'NumPy':>9}{'NumPy body':>12}{'kernel':>9}{'NumPy / kernel':>16}")
    random, in_numpy = np.random.default_rng(0), power_difference_with(numpy=power_numpy)
    x = random.standard_normal((1, 256, 256, 3), np.float32)
    for shape, p in itertools.product([(1, 1, 1, 3), x.shape], [2, 3]):
        y = random.standard_normal(shape, np.float32)
        runs = [lambda: power_numpy(x, y, p=p)]  # noqa: B023
        for operator in (in_numpy, power_difference):
            network = fs.Network()
            inputs = network.input("x", x.dtype, x.shape), network.input("y", y.dtype, y.shape)
            network.output("z", operator(*inputs, p=p))
            runs.append(lambda engine=fs.build(network): engine.run([x, y])["z"])  # noqa: B008, B023
            np.testing.assert_allclose(runs[-1](), runs[0](), rtol=1e-6)
        plain, hosted, compiled = (1e6 * seconds for seconds in median_seconds(runs))
        times = f"{plain:>9.0f}{hosted:>12.0f}{compiled:>9.0f}{plain / compiled:>16.1f}"
        print(f"{list(shape)!s:<18}{p:>2}{times}")


# 2. That kernel, for the squared differences of every InstanceNormalization node of a model.


def normalize(x, scale, bias, *, epsilon):
    pixels = ops.transpose(x, (0, 2, 3, 1))  # As convolutions store them, so nothing is copied.
    mean = ops.mean(pixels, (1, 2), keepdims=True)
    variance = ops.mean(power_difference(pixels, mean, p=2), (1, 2), keepdims=True)
    normal = (pixels - mean) * (scale / ops.sqrt(variance + epsilon)) + bias
    return ops.transpose(normal, (0, 3, 1, 2))


instance_norm = fs.Operator("InstanceNormalization", attributes={"epsilon": 1e-5}, ops=normalize)


def untrained_style_network(path: Path) -> Path:
    """Johnson's network: down twice, five residual blocks, and up twice."""
    network, random = fs.Network(), np.random.default_rng(0)

    def convolve(x, filters, size, stride=1):
        shape = (filters, x.shape[1], size, size)
        weights = random.normal(0, 0.2 / np.prod(shape[1:]) ** 0.5, shape).astype(np.float32)
        # Near the identity, or the picture would be noise: each filter keeps one colour.
        weights[range(filters), np.arange(filters) % 3, size // 2, size // 2] += 1
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2}
        return network.node("Conv", x, network.constant(weights), **window)

    def layer(x, filters, size, stride=1):
        scale, bias = (network.constant(np.full(filters, n, np.float32)) for n in (1, 2))
        convolved = convolve(x, filters, size, stride)
        return network.node("InstanceNormalization", convolved, scale, bias)

    x = network.input("photo", "float32", (1, 3, "height", "width")) - 128
    for filters, size, stride in ((16, 9, 1), (32, 3, 2), (64, 3, 2)):
        x = ops.relu(layer(x, filters, size, stride))
    for _ in range(5):
        x = x + layer(ops.relu(layer(x, 64, 3)), 64, 3)
    for filters in (32, 16):
        twice = network.constant(np.array([1, 1, 2, 2], np.float32))
        x = ops.relu(layer(network.node("Resize", x, None, twice, mode="linear"), filters, 3))
    network.output("styled", ops.tanh(convolve(x - 2, 3, 9) * 0.7) * 127.5 + 127.5)
    network.save(path)
    return path


def show_style_transfer(model: Path | None, photo: Path | None, size: int, folder: Path) -> None:
    images = require("PIL.Image", "examples", "reading a photo")
    model = model or untrained_style_network(folder / "untrained.onnx")
    spec = fs.read(model).inputs[0]
    shape = (1, 3, *(n if isinstance(n, int) else size for n in spec.shape[2:]))
    if photo is None:
        picture = images.fromarray(require("skimage.data", "examples", "the photo").astronaut())
    else:
        picture = images.open(photo).convert("RGB")
    picture = picture.resize((shape[3], shape[2]))
    picture.save(folder / "photo.ppm")
    planes = np.asarray(picture, np.float32).transpose(2, 0, 1)[None, ::-1].copy()

    def stylize(engine: fs.Engine) -> np.ndarray:
        styled = next(iter(engine.run(planes).values()))
        return np.rint(styled[0, ::-1].transpose(1, 2, 0).clip(0, 255)).astype(np.uint8)

    standard = fs.build(model, shapes={spec.name: shape})
    custom = fs.build(model, shapes={spec.name: shape}, operators=[instance_norm])
    custom.save(folder / "style.engine")
    custom = fs.load(folder / "style.engine")  # The kernel is in the file: no `operators`.
    styled = stylize(custom)
    images.fromarray(styled).save(folder / "python.png")
    uses = sum(launch.kind == "kernelbody" for launch in custom.program.launches)
    gap = np.abs(styled.astype(int) - stylize(standard)).max()
    runs = [lambda: custom.run(planes), lambda: standard.run(planes)]
    ours, theirs = (1e3 * seconds for seconds in median_seconds(runs))
    print(f"\n{model.name} at {shape[3]} x {shape[2]}, with the kernel in {uses} instance norms:\n")
    print(f"  Python: {ours:.0f} ms, against {theirs:.0f} ms with the built-in, fused norms.")
    print(f"  The two pictures differ by at most {gap} of 255 levels.")

    library = fs.export.to_c(custom, folder, name="style")[0]
    source = Path(__file__).with_name("stylize.cpp")
    flags = ["-std=c++17", "-O1", f"-I{folder}", "-Wl,-rpath,$ORIGIN", "-o", folder / "stylize"]
    subprocess.run(["c++", source, library, *flags], check=True)
    subprocess.run([folder / "stylize", folder / "photo.ppm", folder / "cpp.ppm"], check=True)
    is_same = np.array_equal(images.open(folder / "cpp.ppm"), styled)
    print(f"  C++: {'the same picture, bit for bit' if is_same else 'ANOTHER PICTURE'}.")
    print(f"  The pictures, the engine and the C++ program are in {folder}")
    if gap > 1 or not is_same:
        raise SystemExit("The pictures should agree.")


# 3. A recommender's input: look up each sparse field in its own table, and join the rows.

AHEAD = 4  # Rows whose lookups are on their way while one is copied.


def lookup_rule(ids, *tables):
    ops.conform(ids, (ids.shape[0], len(tables)), "the ids")
    return tables[0].dtype, (ids.shape[0], sum(table.shape[1] for table in tables))


@lang.kernel
def lookup_kernel(ids, *tensors):
    *tables, out = tensors
    for row in lang.parallel(ids.shape[0], cycles=30 * len(tables)):
        later, column = lang.minimum(row + AHEAD, ids.shape[0] - 1), 0
        for field, table in enumerate(tables):
            (count, width), wanted = table.shape, ids[row, field]
            fits = (wanted >= 0) & (wanted < count)
            lang.check(fits, f"field {field} has the id ", wanted, f", but only {count} rows")
            for line in lang.unroll(0, width, 16):
                table.prefetch((ids[later, field], line))  # It is harmless at any address.
            out.store((row, column), table.load((wanted, 0), width))
            column += width


lookup_concat = fs.Operator(
    "LookupConcat", domain="example", rule=lookup_rule, kernel=lookup_kernel
)


def show_lookup(fields: int = 26, batch: int = 2048) -> None:
    random = np.random.default_rng(0)
    counts, widths = np.geomspace(100, 200_000, fields).astype(int), itertools.cycle((8, 16, 32))
    tables = [random.random(shape, np.float32) for shape in zip(counts, widths, strict=False)]
    batches = [random.integers(0, counts, (batch, fields)) for _ in range(64)]

    def gathers(ids, *tables):
        return ops.concat([ops.gather(x, ids[:, n], 0) for n, x in enumerate(tables)], 1)

    def engine_of(function) -> Callable[[np.ndarray], np.ndarray]:
        network = fs.Network()
        ids = network.input("ids", "int64", ("batch", fields))
        network.output("features", function(ids, *map(network.constant, tables)))
        engine = fs.build(network)
        return lambda ids: engine.run(ids)["features"]

    ways = {
        "NumPy": lambda ids: np.hstack([x.take(ids[:, n], 0) for n, x in enumerate(tables)]),
        "gathers and a concat": engine_of(gathers),
        "LookupConcat": engine_of(lookup_concat),
    }
    for way in ways.values():
        np.testing.assert_array_equal(way(batches[0]), ways["NumPy"](batches[0]))
    fresh = itertools.cycle(batches)
    times = median_seconds([lambda way=way: way(next(fresh)) for way in ways.values()])
    print(f"\n{fields} sparse fields, {batch} rows. Median microseconds:\n")
    for name, seconds in zip(ways, times, strict=True):
        print(f"  {name:<22}{1e6 * seconds:>7.0f}")
    try:
        ways["LookupConcat"](np.full((1, fields), 100))
    except fs.DataError as error:
        print(f"\n  A bad id is an error: {error}")


def median_seconds(runs: list[Callable[[], object]]) -> list[float]:
    """They take turns, so that noise hits them alike."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(3):
        for run, times in zip(runs, samples, strict=True):
            end = time.perf_counter() + 0.04
            while (start := time.perf_counter()) < end:
                run()
                times.append(time.perf_counter() - start)
    return list(map(statistics.median, samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="an ONNX file from BGR 0-255 planes to the same")
    parser.add_argument("--photo", type=Path, help="by default, NASA's portrait of Eileen Collins")
    parser.add_argument("--size", type=int, default=512, help="for a model that takes any size")
    parser.add_argument("--output", type=Path, help="a folder. By default, a new temporary one")
    parser.add_argument("--only", choices=["power", "style", "lookup"], help="show just one part")
    options = parser.parse_args()
    if options.only in (None, "style") and not shutil.which("c++"):
        parser.error("the style transfer needs a C++ compiler, as `c++`")
    if options.only in (None, "power"):
        show_power_difference()
    if options.only in (None, "style"):
        folder = (options.output or Path(tempfile.mkdtemp(prefix="firesteel-style-"))).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        show_style_transfer(options.model, options.photo, options.size, folder)
    if options.only in (None, "lookup"):
        show_lookup()


if __name__ == "__main__":
    try:
        main()
    except (fs.Error, OSError) as error:
        sys.exit(str(error))
