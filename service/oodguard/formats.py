"""The image file formats, and how each is recognised by its name or its first bytes."""

import re
from typing import NamedTuple

SIGNATURE_BYTES = 32


class Format(NamedTuple):
    name: str
    suffixes: str
    signature: bytes  # a regular expression for the start of a file
    supported: bool = True


FORMATS = (
    Format("JPEG", ".jpg .jpeg .jpe .jfif .mpo", rb"\xff\xd8\xff"),
    Format("PNG", ".png .apng", rb"\x89PNG"),
    Format("WebP", ".webp", rb"RIFF.{4}WEBP"),
    Format("AVIF", ".avif", rb".{4}ftypavi[fs]"),
    Format("GIF", ".gif", rb"GIF8[79]a"),
    Format("BMP", ".bmp .dib", rb"BM.{4}\0{4}"),
    Format("TIFF", ".tif .tiff", rb"II[*+]\0|MM\0[*+]"),
    Format("HEIC", ".heic .heif .hif", rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)"),
    # Listed so that a folder's photos in these formats are reported, not passed over.
    Format("JPEG 2000", ".jp2 .j2k .jpf .jpx", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", False),
    Format("JPEG XL", ".jxl", rb"\0\0\0\x0cJXL |\xff\x0a", False),
    Format("Netpbm", ".ppm .pgm .pbm .pnm .pam .pfm", rb"P[1-6]\s+(#|\d+\s+\d+\s)", False),
    Format("Photoshop", ".psd", rb"8BPS\0", False),
    Format("OpenEXR", ".exr", rb"v/1\x01", False),
    Format("QOI", ".qoi", rb"qoif", False),
    Format("TGA", ".tga", rb"(?!)", False),  # It has no signature.
    Format("camera raw", ".cr3 .raf .orf .rw2", rb".{4}ftypcrx |FUJIFILMCCD|IIRO|IIU\0", False),
)
IMAGE_SUFFIXES = frozenset(suffix for each in FORMATS for suffix in each.suffixes.split())
_SIGNATURES = [(re.compile(each.signature, re.DOTALL), each) for each in FORMATS]


def format_of(data: bytes) -> Format | None:
    """Recognise a file by its first bytes."""
    head = data[:SIGNATURE_BYTES]
    return next((each for signature, each in _SIGNATURES if signature.match(head)), None)
