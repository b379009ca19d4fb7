"""Files that hold every pixel, but that Pillow refuses for what lies around the pixels."""

import hashlib
import io
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator

from PIL import Image, JpegImagePlugin, PngImagePlugin

MOST_SEGMENTS, MOST_CHUNKS = 10_000, 200_000
PIECE_BYTES = 262_144

START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN = b"\xff\xd8\xff", b"\xff\xd9", 0xDA
START_OF_FRAME = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # Stuffing and restarts belong to a scan.
# A scan may end in a few zeros. More are the unwritten part of a download.
ZEROS_KEPT = 4
# Arbitrary scan data, behind each restart marker that the decoder may be waiting for. One filler
# may start as libjpeg's own padding does, with "end of block", so each starts with other bits.
FILLERS = [
    b"".join(
        bytes([start])
        + hashlib.shake_128(bytes([start, n])).digest(256).replace(b"\xff", b"")
        + bytes([0xFF, 0xD0 + n % 8])
        for n in range(9)
    )
    for start in (0x55, 0xAA, 0xE7)
]

METADATA_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
XMP = b"XML:com.adobe.xmp\0"
MOST_XMP_CHUNKS_READ = 4


class Jpeg(JpegImagePlugin.JpegImageFile):
    """A JPEG of any size, which the caller must check once it has chosen a scale.

    Pillow would refuse a 200 MP photo as a bomb, and its limit is the whole program's. So its
    parser is shown a height of 1.
    """

    def __init__(self, data: bytes) -> None:
        at = _height_field(data)
        height, width = struct.unpack_from(">HH", data, at) if at else (0, 0)
        if height * width <= (Image.MAX_IMAGE_PIXELS or math.inf):
            super().__init__(io.BytesIO(data))
        else:
            super().__init__(io.BytesIO(b"".join([data[:at], b"\0\1", data[at + 2 :]])))
            if self.size != (width, 1):
                raise OSError("its header gives two sizes")
            self.fp, self._size = io.BytesIO(data), (width, height)
        self.decodermaxblock = len(data)  # Each block would wait for the GIL.


def lacks_end_marker(data: bytes) -> bool:
    """libjpeg would take whatever follows a cut, such as zeros, for the missing pixels."""
    if not data.startswith(START_OF_IMAGE) or data.endswith(END_OF_IMAGE):
        return False
    end = _end_of_last_scan(data)
    return end is not None and not data.startswith(END_OF_IMAGE, end)


def with_end_marker(data: bytes, fingerprint: Callable[[Image.Image], object]) -> bytes | None:
    """End a JPEG after its last scan, unless pixels are missing.

    libjpeg makes up what a scan lacks. If it lacks nothing, what follows it changes no pixel.
    """
    if (end := _end_of_last_scan(data)) is None:
        return None
    end = min(end, len(data[:end].rstrip(b"\0")) + ZEROS_KEPT)
    scans = data[:end].rstrip(b"\xff")
    ended = scans + END_OF_IMAGE
    plain = fingerprint(Jpeg(ended))
    filled = (fingerprint(Jpeg(scans + filler + END_OF_IMAGE)) for filler in FILLERS)
    return ended if all(each == plain for each in filled) else None


def without_bulky_metadata(data: bytes) -> bytes | None:
    """Drop a PNG's text and colour profile, but for the start of its XMP, which may turn it."""
    kept, at, xmp_chunks = [data[:8]], 8, 0
    for _ in range(MOST_CHUNKS):
        if at + 8 > len(data) or data[at + 4 : at + 8] == b"IEND":
            return b"".join([*kept, data[at:]])
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk, at = data[at : at + length + 12], at + length + 12
        if kind not in METADATA_CHUNKS:
            kept.append(chunk)
        elif kind == b"iTXt" and chunk.startswith(XMP, 8) and xmp_chunks < MOST_XMP_CHUNKS_READ:
            xmp_chunks += 1
            kept.append(_start_of_xmp(chunk[8 + len(XMP) : -4]))
    return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The kind of each of a JPEG's segments, and where its content starts and ends."""
    at = 2
    for _ in range(MOST_SEGMENTS):
        if (marker := _next_marker(data, at)) is None or marker[0] == END_OF_IMAGE:
            return
        start = marker.end()
        at = start + int.from_bytes(data[start : start + 2])
        yield marker[0][1], start + 2, at


def _height_field(data: bytes) -> int:
    """Where the height stands, with the width after it. 0 if the JPEG has no whole field."""
    start = next((start for kind, start, _ in _segments(data) if kind in START_OF_FRAME), len(data))
    return start + 1 if start + 5 <= len(data) else 0


def _end_of_last_scan(data: bytes) -> int | None:
    """Where the scan ends that gives the last coefficient its last bit. None if none does."""
    lacking = set[tuple[int, int]]()
    for kind, start, at in _segments(data):
        header = data[start:at]
        if kind in START_OF_FRAME:
            lacking = {(component, k) for component in header[6:18:3] for k in range(64)}
        elif kind == START_OF_SCAN and len(header) >= 6:
            first, last, approximation = header[-3:]
            if approximation & 0xF == 0:
                lacking -= {(c, k) for c in header[1:-3:2][:4] for k in range(first, last + 1)}
            if not lacking:
                return following.start() if (following := _next_marker(data, at)) else len(data)
    return None


def _next_marker(data: bytes, at: int) -> re.Match[bytes] | None:
    """Search in pieces, between which other threads get the GIL."""
    starts = range(at, len(data), PIECE_BYTES)
    return next(filter(None, (MARKER.search(data, s, s + PIECE_BYTES + 1) for s in starts)), None)


def _start_of_xmp(content: bytes) -> bytes:
    text, most = content[2:].split(b"\0", 2)[-1], PngImagePlugin.MAX_TEXT_CHUNK
    text = zlib.decompressobj().decompress(text, most) if content[0] else text[:most]
    body = b"iTXt" + XMP + bytes(4) + text
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
