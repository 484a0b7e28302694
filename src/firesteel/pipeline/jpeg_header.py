"""What a JPEG file says before its pixels.

Pillow's reader refuses a photo of 200 megapixels, and simplejpeg's a subsampling of 4:4:1.
"""

import re
from typing import NamedTuple

# A segment's marker and length. Searching for it passes over padding.
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SCAN, _APP1 = 0xDA, 0xE1
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_TAGS = {"exif": b"Exif\0\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}


class Header(NamedTuple):
    """A number that a damaged file lacks is 0. The tags are by Pillow's names."""

    height: int
    width: int
    components: int
    tags: dict[str, bytes]


def read(data: memoryview) -> Header:
    parts: dict[str, list[memoryview]] = {}  # A block of tags may span several segments.
    frame, end = data[:0], 0
    while (segment := _SEGMENT.search(data, end)) and (marker := segment[1][0]) != _SCAN:
        end = segment.start(2) + int.from_bytes(segment[2])
        body = data[segment.end() : end]
        if marker in _FRAMES:
            frame = body
        for name, start in _TAGS.items():
            if marker == _APP1 and body[: len(start)] == start:
                parts.setdefault(name, []).append(body[len(start) :])
    height, width, components = map(int.from_bytes, (frame[1:3], frame[3:5], frame[5:6]))
    return Header(height, width, components, {name: b"".join(x) for name, x in parts.items()})
