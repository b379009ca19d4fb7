"""From a path or bytes to a Pillow image whose pixels are not yet decoded."""

import io
import os
import re
import stat
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from oodguard import repairs
from oodguard.errors import ImageError, ImageTooLargeError, UnsupportedImageError, needs_extra
from oodguard.formats import FORMATS, format_of

MAX_IMAGE_BYTES = 100_000_000
PILLOW_FORMATS = ("PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
BARE_PNG_HEAD = re.compile(
    rb"\x89PNG\r\n\x1a\n\0\0\0\r(IHDR(.{4})(.{4})\x08([\0\2])\0\0\0)(.{4})(.{4})IDAT", re.DOTALL
)
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class BarePng(NamedTuple):
    """A PNG with only 8-bit grey or RGB pixels, in one chunk, as most libraries write a small one.

    For a thumbnail, Pillow's parser and the search for metadata cost more than the pixels do.
    """

    mode: str
    size: tuple[int, int]
    compressed: bytes

    @classmethod
    def of(cls, data: bytes) -> BarePng | None:
        if not (head := BARE_PNG_HEAD.match(data)):
            return None
        header, width, height, colour, checksum, length = head.groups()
        end, size = (
            head.end() + int.from_bytes(length),
            (int.from_bytes(width), int.from_bytes(height)),
        )
        if (
            data[end + 4 :] != PNG_END
            or zlib.crc32(header) != int.from_bytes(checksum)
            or 0 in size
        ):
            return None
        return cls("L" if colour == b"\0" else "RGB", size, data[head.end() : end])

    def decoded(self) -> Image.Image:
        return Image.frombytes(self.mode, self.size, self.compressed, "zip", self.mode)


def bytes_of(source: object) -> bytes:
    if isinstance(source, str | os.PathLike):
        return _read(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        _check_length(len(data := bytes(source)))
        return data
    raise UnsupportedImageError(
        f"An image is a path, bytes, a PIL image or an array, not {type(source).__name__}."
    )


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device may never end.
            raise ImageError("The file cannot be read: it is a folder, a pipe or a device.")
        _check_length(status.st_size)
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"The file cannot be read: {error.strerror}.") from error


def open_image(data: bytes) -> Image.Image:
    if not data:
        raise ImageError("The image is empty (0 bytes).")
    known = format_of(data)
    if known and known.name == "JPEG":
        return repairs.Jpeg(data)
    try:
        return Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    except UnidentifiedImageError as error:
        if known and known.name == "HEIC":
            return _heic_reader()(io.BytesIO(data))
        if known and known.name == "TIFF":
            _refuse_unknown_samples(data)
        if known and known.supported:
            raise ImageError("The image's header is cut short or damaged.") from error
        *others, last = (each.name for each in FORMATS if each.supported)
        raise UnsupportedImageError(
            f"The data is {f'{known.name}, ' if known else ''}not an image in a supported format "
            f"({', '.join(others)} or {last})."
        ) from error


def _refuse_unknown_samples(tiff: bytes) -> None:
    try:
        TiffImagePlugin.TiffImageFile(io.BytesIO(tiff))
    except SyntaxError as error:
        if "unknown pixel mode" in str(error):
            raise UnsupportedImageError(
                "The TIFF's bit depth, byte order or channels are not supported; save it as a "
                "PNG, or as grey or RGB with 8 or 16 unsigned bits and 0 for black."
            ) from error


@cache
def _heic_reader() -> Callable[[io.BytesIO], Image.Image]:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise UnsupportedImageError(
            f"{needs_extra('A HEIC image', 'heic')} Or send a JPEG."
        ) from error
    reader: Callable[[io.BytesIO], Image.Image] = HeifImageFile
    return reader


def _check_length(length: int) -> None:
    if length > MAX_IMAGE_BYTES:
        raise ImageTooLargeError(
            f"The image has {length:,} bytes; the limit is {MAX_IMAGE_BYTES:,}."
        )
