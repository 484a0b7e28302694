import io
import os
import struct
import sys
import zlib
from fractions import Fraction

import numpy as np
import pytest

import firesteel as fs
from firesteel import pipeline
from firesteel.format.pictures import Column
from firesteel.runtime import context, native
from tests import pictures


@pytest.fixture
def pillow():
    from PIL import Image

    return Image


def scene(height=45, width=67):
    y, x = np.indices((height, width))
    return np.uint8(np.stack([255 * x / width, 255 * y / height, 255 - 120 * x / width], -1))


def encoded(image, format="JPEG", **settings):
    image.save(data := io.BytesIO(), format, quality=95, **settings)
    return data.getvalue()


def assert_close(picture, expected, error=2):
    assert picture.array().shape == expected.shape
    assert np.abs(picture.array() - expected.astype(float)).mean() <= error


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(fs.MissingExtraError, match=r'pip install "\.\[media\]"'):
        pipeline.items([]).decode()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("format", "mode", "settings"),
    [
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"subsampling": 0}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0damaged"}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "L", {}),
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        *((format, "RGB", {}) for format in ("BMP", "PPM", "WEBP")),
    ],
)
def test_ordinary_files(pillow, format, mode, settings):
    image = pillow.fromarray(scene()).convert(mode)
    assert_close(
        pipeline.decode(encoded(image, format, **settings)), np.asarray(image.convert("RGB"))
    )


@pytest.mark.heavy
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(pillow, format, orientation):
    from PIL import ImageOps

    image = pillow.fromarray(scene())
    image.getexif()[0x0112] = orientation
    image.save(data := io.BytesIO(), format, exif=image.getexif())
    assert_close(pipeline.decode(data.getvalue()), np.asarray(ImageOps.exif_transpose(image)), 3)


@pytest.mark.heavy
def test_a_jpegs_orientation_is_found_wherever_it_is_kept(pillow):
    def segment(body, marker=b"\xe1"):
        return b"\xff" + marker + (len(body) + 2).to_bytes(2) + body

    image = pillow.fromarray(scene())
    plain, tags = encoded(image), image.getexif()
    tags[0x0112] = 6
    exif = tags.tobytes()
    for segments, turns in [
        (segment(exif[:12]) + segment(b"Exif\0\0" + exif[12:]), -1),
        (segment(plain, b"\xed") + b"\xff\xff" + segment(exif), -1),
        (segment(b'http://ns.adobe.com/xap/1.0/\0<a tiff:Orientation="8"/>'), 1),
        (segment(encoded(image, exif=exif), b"\xed"), 0),  # That of a thumbnail does not count.
    ]:
        assert_close(pipeline.decode(plain[:2] + segments + plain[2:]), np.rot90(scene(), turns))


@pytest.mark.heavy
@pytest.mark.filterwarnings("error")
def test_a_photo_of_200_megapixels_is_within_the_limit(pillow):
    photo = encoded(pillow.new("L", (16320, 12240), 90))
    picture = pipeline.decode(photo, shrink_for=fs.ImageInput(size=224))
    assert_close(picture, np.full((1530, 2040, 3), 90), 0)


@pytest.mark.heavy
def test_16_bits_are_scaled_and_alpha_shows_the_background(pillow):
    import cv2

    deep, rgb = scene().astype(np.uint16) * 257, scene()
    assert_close(pipeline.decode(cv2.imencode(".png", deep[..., ::-1])[1]), rgb, 0)
    for ending in (".png", ".pgm", ".tif"):
        gray = pipeline.decode(cv2.imencode(ending, deep[..., 0])[1])
        assert_close(gray, rgb[..., :1].repeat(3, 2), 0)
    rgba = np.uint8([[(10, 20, 30, 255), (10, 20, 30, 0), (0, 0, 0, 102)]])
    data = encoded(pillow.fromarray(rgba), "PNG")
    assert pipeline.decode(data).array().tolist() == [[[10, 20, 30], [255] * 3, [153] * 3]]
    assert_close(pipeline.decode(data, background=None), rgba[..., :3], 0)


@pytest.mark.heavy
def test_a_jpeg_shrinks_only_as_far_as_the_model_allows(pillow):
    image = pillow.fromarray(scene(405, 723))
    for size, shape in [
        (50, (51, 91)),
        (52, (102, 181)),
        ((10, 300), (203, 362)),
        (300, (405, 723)),
    ]:
        picture = pipeline.decode(encoded(image), shrink_for=fs.ImageInput(size=size))
        assert_close(picture, scene(*shape), 3)
    image.getexif()[0x0112] = 6
    turned = pipeline.decode(
        encoded(image, exif=image.getexif()), shrink_for=fs.ImageInput(size=(90, 50))
    )
    assert turned.shape == (91, 51)


@pytest.mark.heavy
@pytest.mark.parametrize("sampling", [0x41, 0x14])
def test_a_jpeg_of_a_rare_subsampling_shrinks_and_shows_its_damage(sampling):
    import cv2

    settings = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411]
    jpeg = bytearray(cv2.imencode(".jpg", scene(256, 256), settings)[1])
    jpeg[jpeg.index(b"\xff\xc0") + 11] = sampling  # A square has as many blocks either way.
    assert pipeline.decode(jpeg, shrink_for=fs.ImageInput(size=32)).shape == (32, 32)
    with pytest.raises(fs.DataError, match="damaged"):
        pipeline.decode(jpeg[: len(jpeg) // 2] + jpeg[-99:])


@pytest.mark.heavy
def test_bad_files_are_reported_by_name_while_the_rest_go_on(pillow, tmp_path):
    image = pillow.fromarray(pictures.noise(64, 64, 3))
    jpeg, png = encoded(image), encoded(image, "PNG")
    frame = jpeg.index(b"\xff\xc0") + 5

    def png_of(width, height):
        header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
        return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]

    bad = {
        "cut.jpg": (jpeg[:3000], "damaged"),
        "cut.png": (png[:3000], "damaged"),
        "empty.jpg": (b"", "empty"),
        "hole.jpg": (jpeg[:2000] + jpeg[-99:], "damaged"),
        "huge.jpg": (jpeg[:frame] + b"\xea\x60" * 2 + jpeg[frame + 4 :], "60000 by 60000"),
        "huge.png": (png_of(50_000, 50_000), "limit"),
        "long.png": (png_of(70_000, 1), "65,535 a side"),
        "text.png": (b"not a picture", "none of JPEG, PNG"),
    }
    good = {
        "A.JPG": jpeg,
        "named wrongly.jpg": png,
        "padded.jpeg": jpeg[:-2] + b"\0" * 40 + jpeg[-2:],
    }
    for name, data in (good | {name: data for name, (data, _) in bad.items()}).items():
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe.jpg")
    with (tmp_path / "vast.png").open("wb") as file:
        file.truncate(1 << 31)
    reasons = {name: reason for name, (_, reason) in bad.items()}
    reasons |= {"pipe.jpg": "not a regular file", "vast.png": "the limit is"}
    with pipeline.files(tmp_path).read().decode(workers=2).start() as run:
        assert [item.short_name for item in run] == list(good)
    failures = {os.path.relpath(x.name, tmp_path): x.reason for x in run.report().failures}
    assert failures.keys() == reasons.keys()
    assert all(reason in failures[name] for name, reason in reasons.items()), failures
    with pytest.raises(fs.LimitError, match=r"A\.JPG.*max_pixels"):
        pipeline.decode(tmp_path / "A.JPG", max_pixels=1000)


@pytest.fixture
def addresses_read(monkeypatch):
    """For each native run, where each picture's first plane starts."""
    runs, run = [], context.Context.run

    def spy(self, inputs, results):
        runs.append((native.address_of(inputs[0]) + inputs[1][:, Column.START]).tolist())
        run(self, inputs, results)

    monkeypatch.setattr(context.Context, "run", spy)
    return runs


@pytest.mark.heavy
def test_the_engine_reads_the_decoders_memory(pillow, monkeypatch, addresses_read):
    import simplejpeg

    written, decode = [], simplejpeg.decode_jpeg

    def spy(*arguments, **keywords):
        written.append((rgb := decode(*arguments, **keywords)).ctypes.data)
        return rgb

    monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
    files = [encoded(pillow.fromarray(scene(60 + n % 3, 70))) for n in range(120)]
    decoded = pipeline.items(files).decode().crop([(3, 4, 50, 55)])
    decoded.batch(3, None).infer(pictures.engine()).run(queue=1)
    assert addresses_read == np.reshape(written, (-1, 3)).tolist()
    assert all(address % 64 == 0 for address in written)
    assert len(set(written)) < 30


@pytest.mark.heavy
def test_encoded_files_read_back(tmp_path):
    given = [
        scene(),
        fs.Picture(scene()[..., ::-1].copy(), "bgr"),
        fs.Picture(scene(90, 67)).crop((0, 0, 67, 45)),
    ]
    paths = [x.value for x in pipeline.items(given).encode(95).write(tmp_path)]
    assert paths == [tmp_path / f"{n}.jpg" for n in range(3)]
    for path, expected in zip(paths, [scene(), scene(), scene(90, 67)[:45]], strict=True):
        assert_close(pipeline.decode(path), expected)


def clip(path, pixels="yuv420p", matrix=1, span=1, rotation=0, mirrors=False, count=5):
    import av

    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 10, {"crf": "5"}, width=70, height=46, pix_fmt=pixels)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, span
        file.metadata["title"] = stream.metadata["handler_name"] = "Cafe clip"
        if rotation or mirrors:
            stream.set_display_rotation(rotation, hflip=mirrors)
        frame = av.VideoFrame.from_ndarray(scene(46, 70))
        for _ in range(count):
            file.mux(
                stream.encode(
                    frame.reformat(format=pixels, dst_colorspace=matrix, dst_color_range=span)
                )
            )
        file.mux(stream.encode())
    return path


@pytest.mark.heavy
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"matrix": 5},
        {"span": 2},
        {"pixels": "yuv444p", "span": 2},
        {"pixels": "yuv420p10le"},
        *({"rotation": angle} for angle in (90, 180, 270)),
        *({"rotation": angle, "mirrors": True} for angle in (0, 90, 180, 270)),
    ],
)
def test_video_comes_out_upright_and_in_its_own_colours(tmp_path, settings):
    frames = list(pipeline.video(clip(tmp_path / "clip.mp4", **settings)))
    assert [x.short_name for x in frames] == [f"clip.mp4#{n}" for n in range(5)]
    expected = np.rot90(scene(46, 70), settings.get("rotation", 0) // 90)
    expected = expected[:, ::-1] if settings.get("mirrors") else expected
    assert_close(fs.Picture(pipeline.to_rgb(frames[-1].value)), expected, 2.5)


@pytest.mark.heavy
@pytest.mark.filterwarnings("error")
def test_a_video_with_a_title_in_latin_1_is_copied_at_its_own_rate(tmp_path):
    path, copy = clip(tmp_path / "clip.mp4"), tmp_path / "copy.mp4"
    assert path.read_bytes().count(b"Cafe") == 2
    path.write_bytes(path.read_bytes().replace(b"Cafe", b"Caf\xe9"))
    pipeline.video(path).write_video(copy, pipeline.frame_rate(path)).run()
    assert (len(list(pipeline.video(copy))), pipeline.frame_rate(copy)) == (5, 10)


@pytest.mark.heavy
def test_the_engine_reads_the_video_decoders_memory(tmp_path, monkeypatch, addresses_read):
    written, wrap = [], pipeline.from_frame

    def spy(frame, matrix):
        written.append([frame.planes[0].buffer_ptr])
        return wrap(frame, matrix)

    monkeypatch.setattr(pipeline.videos, "from_frame", spy)
    pipeline.video(clip(tmp_path / "clip.mp4")).infer(pictures.engine()).run()
    assert addresses_read == written and len(written) == 5


@pytest.mark.heavy
def test_a_bad_video_is_reported_and_a_written_one_reads_back(tmp_path):
    pipeline.items([scene()] * 3).write_video(tmp_path / "in/b.MP4", 29.97).run()
    (tmp_path / "in/a.mp4").write_bytes((tmp_path / "in/b.MP4").read_bytes()[:300])
    with pipeline.video(tmp_path / "in").start() as run:
        frames = [item.value for item in run]
    assert [x.name for x in run.report().failures] == [str(tmp_path / "in/a.mp4")]
    rate = pipeline.frame_rate(tmp_path / "in/b.MP4")
    assert (len(frames), type(rate), rate) == (3, Fraction, Fraction("29.97"))
    assert_close(fs.Picture(pipeline.to_rgb(frames[0])), scene(46, 68), 4)
    (refusal,) = pipeline.video(tmp_path / "in/b.MP4", max_pixels=100).run().failures
    assert "max_pixels" in refusal.reason
    with pytest.raises(fs.FileError, match="is a file that the pipeline reads"):
        pipeline.video(tmp_path / "in").write_video(tmp_path / "in/b.MP4", 25)
