"""Video files, through PyAV. A frame's planes stay in the decoder's own pool."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from firesteel.arguments import of_type
from firesteel.errors import DataError, Error, FileError
from firesteel.format.pictures import FORMATS
from firesteel.pipeline import decoding, resizing, writing
from firesteel.pipeline.queues import Port
from firesteel.pipeline.stages import Items
from firesteel.runtime import native
from firesteel.runtime.pictures import Picture

VIDEO_ENDINGS = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm")
_IN_PLACE = {"yuv420p": "i420", "yuvj420p": "i420", "nv12": "nv12", "nv21": "nv21"}
_IN_PLACE |= {"rgb24": "rgb", "bgr24": "bgr", "rgba": "rgba", "bgra": "bgra"}
# FFmpeg's codes, which are those of H.273. Like FFmpeg, take any other for BT.601.
_BT709, _LIMITED, _FULL = 1, 1, 2
_MATRICES = {_BT709: "bt709", 9: "bt2020", 10: "bt2020"}


def from_frame(frame: Any, matrix: str | None = None) -> Picture:
    """A PyAV frame, upright, with the matrix and range that it is tagged with."""
    of_type("the frame", frame, decoding.library("av").VideoFrame, "a frame of PyAV's")
    is_full = frame.color_range == _FULL or frame.format.name.startswith("yuvj")
    matrix, turn = matrix or _MATRICES.get(frame.colorspace, "bt601"), _turn(frame)
    if frame.format.name not in _IN_PLACE:
        is_yuv = len(frame.format.components) > 1 and not frame.format.is_rgb
        span = _FULL if is_full else _LIMITED
        same = {"src_color_range": span, "dst_color_range": span} if is_yuv else {}
        frame = frame.reformat(format="yuv420p" if is_yuv else "rgb24", **same)
    format, planes = _IN_PLACE[frame.format.name], []
    for plane, step in zip(frame.planes, FORMATS[format].steps, strict=True):
        shape, strides = (plane.height, plane.width, step), (plane.line_size, step, 1)
        array = native.array_at(plane.buffer_ptr, np.dtype(np.uint8), shape, strides, frame)
        array.flags.writeable = False  # The decoder predicts later frames from it.
        planes.append(turn.view(array))
    data = planes if len(planes) > 1 else planes[0]
    return Picture(data, format, matrix=matrix, range="full" if is_full else "limited")


def _turn(frame: Any) -> decoding.Turn:
    """The display matrix, to the nearest right angle. It may mirror too, which `rotation` hides."""
    if (tag := frame.side_data.get("DISPLAYMATRIX")) is None:
        return decoding.UPRIGHT
    a, b, _, c, d = struct.unpack_from("5i", bytes(tag))  # (x, y) goes to (ax + cy, bx + dy).
    swaps = abs(b) > abs(a)
    return decoding.Turn(swaps, *(-1 if n < 0 else 1 for n in ((b, c) if swaps else (d, a))))


@contextlib.contextmanager
def _stream(path: Any, max_pixels: int) -> Iterator[Any]:
    av = decoding.library("av")
    with decoding.opened(path):
        # A file may be a playlist, and must not send FFmpeg to the network.
        options = {"protocol_whitelist": "file", "max_pixels": str(min(max_pixels, 2**31 - 1))}
    try:
        with av.open(f"file:{os.fspath(path)}", options=options) as file:
            if (stream := file.streams.best("video")) is None or stream.codec_context is None:
                raise DataError("it has no video that FFmpeg can decode")
            decoder = stream.codec_context
            decoding.check_size(decoder.height, decoder.width, max_pixels)
            decoder.options = {"max_pixels": options["max_pixels"]}
            yield stream
    except av.FFmpegError as error:
        raise DataError(f"it is damaged, or no video: {error.strerror}") from error


def frames(
    path: Any, threads: int | None, matrix: str | None, max_pixels: int
) -> Iterator[Picture]:
    with _stream(path, max_pixels) as stream:
        stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", threads or 0
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise DataError("it is damaged, or cut short")
            for frame in packet.decode():
                yield from_frame(frame, matrix)


def frame_rate(path: str | os.PathLike[str]) -> Fraction:
    """The frames in a second of a video file."""
    try:
        with _stream(path, decoding.MAX_PIXELS) as stream:
            rate = stream.guessed_rate or stream.average_rate or 25
            return Fraction(rate.numerator, rate.denominator)  # PyAV has a type of its own.
    except Error as error:
        raise type(error)(f"cannot read {str(path)!r}: {error}") from error


def written(port: Port, path: Path, rate: Fraction, codec: str | None) -> Items:
    """A run that stops early still leaves a file that plays."""
    av = decoding.library("av")
    try:
        with writing.creating(path), av.open(f"file:{path}", "w") as file:
            stream = file.add_stream(codec or file.default_video_codec, rate)
            encoder = stream.codec_context
            encoder.pix_fmt, encoder.colorspace, encoder.color_range = "yuv420p", _BT709, _LIMITED
            try:
                for item in port:
                    if item.is_live:
                        file.mux(stream.encode(_frame_for(encoder, item.value)))
                    yield item
            finally:
                if encoder.is_open:
                    file.mux(stream.encode())
    except av.codec.codec.UnknownCodecError as error:
        raise FileError(f"cannot write {str(path)!r}: there is no video codec {error}") from error
    except (av.FFmpegError, ValueError) as error:
        raise FileError(f"cannot write {str(path)!r}: {error}") from error


def _frame_for(encoder: Any, picture: Any) -> Any:
    """The first picture sets the stream's size, with the even sides that 4:2:0 needs."""
    frame = decoding.library("av").VideoFrame.from_numpy_buffer(resizing.dense_rgb(picture))
    if not encoder.is_open:
        encoder.width, encoder.height = (n + n % 2 for n in (frame.width, frame.height))
    colours = {"dst_colorspace": "ITU709", "dst_color_range": _LIMITED}
    return frame.reformat(encoder.width, encoder.height, "yuv420p", **colours)
