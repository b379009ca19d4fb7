"""Bytes to upright RGB uint8 at the model's size. The only decoder, for fitting and serving."""

import hashlib
import io
import math
import os
import threading
import traceback
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from oodguard import bit_depth, repairs
from oodguard.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from oodguard.formats import format_of
from oodguard.framing import framed, source_box
from oodguard.image_files import MAX_IMAGE_BYTES as MAX_IMAGE_BYTES
from oodguard.image_files import BarePng, bytes_of, open_image

Pixels = NDArray[np.uint8]
ImageSource = bytes | bytearray | memoryview | str | os.PathLike[str] | Image.Image | NDArray[Any]

MAX_DECODED_PIXELS = 70_000_000
MAX_STORED_PIXELS = 260_000_000
MAX_SIDE = 65_535

# These two are part of the decoding rule: a change would move scores.
LARGE_IMAGE_PIXELS = 2_000_000
# By the rule's version: a box filter first shrinks an image to no less than this times the size.
REDUCING_GAPS = {"1": 3.0, "2": 1.0}
DECODING_RULES = (
    "^((stretch|crop|cropfloor|squash|border)-(bicubic|bilinear|nearest|lanczos)-1"
    "|stretch-mixed-2)$"
)
BLACK = (0, 0, 0)

THUMBNAIL_BYTES, THUMBNAIL_PIXELS = 16_384, 64 * 64

STRIP_PIXELS = 4_000_000

UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class InputSpec(BaseModel):
    """The size that a graph takes, and the named rule that brings any image to it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    height: PositiveInt
    width: PositiveInt
    decoding: str = Field("stretch-bicubic-1", pattern=DECODING_RULES)
    fill: tuple[int, int, int] = Field(BLACK, exclude_if=BLACK.__eq__, description="Of padding.")
    crop: float = Field(1, gt=0, le=2, description="The share of the side that is kept.")
    white_level: int | None = Field(
        bit_depth.FULL_RANGE,
        ge=255,
        le=bit_depth.FULL_RANGE,
        description="The 16-bit sample that is white. Null also ignores a TIFF's own tags.",
    )


class Thumbnail(bytes):
    """Bytes that have passed `is_thumbnail`."""


class Budget(Protocol):
    def hold(self, pixels: int, /) -> AbstractContextManager[None]: ...


class PixelBudget:
    """Bounds the pixels being decoded at once, and so the memory, across threads."""

    def __init__(self, pixels: int) -> None:
        self._free = pixels
        self._released = threading.Condition()

    @contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        with self._released:
            self._released.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._released:
                self._free += pixels
                self._released.notify_all()


# Larger than any one image, so that ordinary photos pass while the largest is decoded.
PIXELS_AT_ONCE = MAX_DECODED_PIXELS + 10_000_000
_budget: Budget = PixelBudget(PIXELS_AT_ONCE)


def decode_within(budget: Budget) -> None:
    """Replace this process's own budget, as with one that several processes share."""
    global _budget
    _budget = budget


def decode(source: ImageSource, spec: InputSpec) -> Pixels:
    """Return `source` as uint8 [height, width, 3], or raise an ImageError with the cause."""
    if bare := _bare_thumbnail(source):
        with suppress(ValueError):  # The usual way will name the damage.
            image = bare.decoded()
            fits = bare.mode == "RGB" and bare.size == (spec.width, spec.height) and spec.crop == 1
            return np.asarray(image) if fits else decode(image, spec)
    with _explained():
        if isinstance(source, Image.Image):
            return _resized(source, spec, is_own=False)
        if isinstance(source, np.ndarray):
            return _resized(_from_array(source, spec.white_level), spec)
        data = bytes_of(source)
        try:
            if repairs.lacks_end_marker(data):
                raise OSError("it ends before its last pixel")
            return _resized(open_image(data), spec)
        except (OSError, ValueError) as error:
            if (repaired := _repaired(data, error, spec)) is None:
                raise
        return _resized(open_image(repaired), spec)


def deep_samples(path: Path) -> bit_depth.Samples | None:
    """A file's samples as they are stored, if they have more than 8 bits."""
    with _explained():
        image = open_image(bytes_of(path))
        if not (image.mode.startswith("I;16") or bit_depth.is_deep_colour(image)):
            return None
        _check_size(image, pixels := image.width * image.height, pixels)
        with _budget.hold(pixels):
            return np.asarray(image) if image.mode[0] == "I" else bit_depth.colour_samples(image)


def png_of(pixels: Pixels, spec: InputSpec) -> bytes:
    """A file that decodes to exactly `pixels`. What the rule would crop away is their mirror."""
    framing = spec.decoding.split("-")[0]
    left, top, right, bottom = source_box(framing, spec.crop, Image.fromarray(pixels), spec.fill)
    margins = np.array([(-top, bottom - spec.height), (-left, right - spec.width), (0, 0)])
    pixels = np.pad(pixels[max(top, 0) : bottom, max(left, 0) : right], margins.clip(0), "reflect")
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def is_thumbnail(source: ImageSource) -> bool:
    """Whether these are the bytes of a PNG or JPEG that is sure to decode in no time."""
    if isinstance(source, Thumbnail) or _bare_thumbnail(source):
        return True
    if not isinstance(source, bytes) or len(source) > THUMBNAIL_BYTES:
        return False
    try:
        common = (known := format_of(source)) is not None and known.name in ("JPEG", "PNG")
        return common and math.prod(open_image(source).size) <= THUMBNAIL_PIXELS
    except Exception:  # `decode` will name the cause
        return False


def pixel_digest(pixels: Pixels) -> int:
    """Hash decoded pixels to 64 bits, so that a photo is known under any name or metadata."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])


def _bare_thumbnail(source: ImageSource) -> BarePng | None:
    if not isinstance(source, bytes) or len(source) > THUMBNAIL_BYTES:
        return None
    bare = BarePng.of(source)
    return bare if bare and math.prod(bare.size) <= THUMBNAIL_PIXELS else None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ImageError, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(
            f"The image decodes to more than the limit of {MAX_DECODED_PIXELS:,} pixels."
        ) from error
    except Exception as error:  # Pillow's parsers raise nearly every built-in type on bad data
        raise ImageError(f"The image is cut short or damaged: {error}.") from error


def _resized(image: Image.Image, spec: InputSpec, *, is_own: bool = True) -> Pixels:
    reduction = _reduction(image.size, spec)
    # `draft` changes the image, so a caller's own PIL image is left alone.
    is_drafted = is_own and image.format == "JPEG"
    with _room_for(image, reduction if is_drafted else 1):
        image, turn = _rgb(image, spec.white_level)
        if turn is not None:
            image = image.transpose(turn)
        if reduction > 1 and not is_drafted:
            image = image.reduce(reduction)
        size = spec.width, spec.height
        framing, kernel, version = spec.decoding.split("-")
        if kernel == "mixed":  # A bilinear enlargement is soft enough to cost accuracy.
            shrinks = image.width >= spec.width and image.height >= spec.height
            kernel = "bilinear" if shrinks else "bicubic"
        resampling, gap = Image.Resampling[kernel.upper()], REDUCING_GAPS[version]
        image = framed(image, framing, spec.crop, size, spec.fill, resampling, gap)
    return np.asarray(image)


def _room_for(image: Image.Image, jpeg_reduction: int) -> AbstractContextManager[None]:
    """Set a JPEG's scale, check the limits, and wait for the memory to decode."""
    stored = image.width * image.height
    if jpeg_reduction > 1:
        image.draft(None, (image.width // jpeg_reduction, image.height // jpeg_reduction))
    # A progressive JPEG holds all its coefficients in memory at any output scale.
    decoded = stored if image.info.get("progressive") else image.width * image.height
    _check_size(image, stored, decoded)
    # A thumbnail may be decoded on an event loop, which must never wait.
    return _budget.hold(decoded) if decoded > THUMBNAIL_PIXELS else nullcontext()


def _repaired(data: bytes, error: Exception, spec: InputSpec) -> bytes | None:
    def fingerprint(jpeg: Image.Image) -> list[int]:
        # The last scans of a progressive JPEG hold detail that a smaller scale would hide.
        with _room_for(jpeg, 1 if jpeg.info.get("progressive") else _reduction(jpeg.size, spec)):
            return [zlib.crc32(strip.tobytes()) for _, strip in _strips(jpeg)]

    traceback.clear_frames(error.__traceback__)  # They hold the pixels of the failed attempt.
    if data.startswith(repairs.START_OF_IMAGE):
        return repairs.with_end_marker(data, fingerprint)
    return repairs.without_bulky_metadata(data) if "MAX_TEXT" in str(error) else None


def _from_array(array: NDArray[Any], white: int | None) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    laid_out = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not laid_out or array.size == 0 or array.dtype not in (np.uint8, np.uint16):
        raise UnsupportedImageError(
            "An array must be uint8 or uint16, shaped [H, W], [H, W, 3] (RGB) or [H, W, 4], "
            f"not {array.dtype} {list(array.shape)}."
        )
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    levels = bit_depth.to_8_bits(array, white or bit_depth.FULL_RANGE)
    if array.shape[2:] == (4,):
        levels[..., 3] = array[..., 3] >> 8
    return Image.fromarray(levels)


def _check_size(image: Image.Image, stored: int, decoded: int) -> None:
    for amount, limit, unit in (
        (decoded, MAX_DECODED_PIXELS, "pixels to decode"),
        (stored, MAX_STORED_PIXELS, "pixels"),
        (max(image.size), MAX_SIDE, "pixels on one side"),
    ):
        if amount > limit:
            raise ImageTooLargeError(f"The image has {amount:,} {unit}; the limit is {limit:,}.")


def _reduction(size: tuple[int, int], spec: InputSpec) -> int:
    """Choose the first, cheap shrink of a large image: JPEG's own scales, or a box filter.

    Both average the same blocks, so a large JPEG and its PNG copy stay close.
    """
    if size[0] * size[1] <= LARGE_IMAGE_PIXELS:
        return 1
    room = min(size) / (1.5 * max(spec.height, spec.width) / spec.crop)
    return next((factor for factor in (8, 4, 2) if factor <= room), 1)


def _rgb(image: Image.Image, white: int | None) -> tuple[Image.Image, Image.Transpose | None]:
    """Return the image as RGB, and the turn that makes it upright."""
    transparent = _png_colour_key(image)
    rescales = white and white < bit_depth.FULL_RANGE and bit_depth.is_deep_colour(image)
    colours = bit_depth.colour_samples(image) if rescales else None
    image.load()
    turn = UPRIGHT_BY_ORIENTATION.get(_orientation(image))
    if image.mode in ("I", "F"):
        raise UnsupportedImageError(
            "The image has floating-point, signed or 32-bit samples, which have no fixed white; "
            "save it with 8 or 16 unsigned bits."
        )
    if image.mode.startswith("I;16"):
        image = Image.fromarray(bit_depth.grey_levels(image, white))
    elif white and colours is not None:
        alpha = image.getchannel("A") if image.mode == "RGBA" else None
        image = Image.fromarray(bit_depth.to_8_bits(colours, white))
        if alpha:
            image.putalpha(alpha)
            image = _on_white(image)
    elif image.has_transparency_data:
        if transparent is not None:
            image = image.copy()
            image.info["transparency"] = transparent
        image = _on_white(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image, turn


def _on_white(image: Image.Image) -> Image.Image:
    flat = Image.new("RGB", image.size, "white")
    for top, strip in _strips(image):
        strip = strip.convert("RGBA")
        flat.paste(strip, (0, top), strip)
    return flat


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Working strip by strip spares a large image one more copy of itself."""
    rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo with broken metadata as it is stored
        return 1


def _png_colour_key(image: Image.Image) -> tuple[int, ...] | None:
    """Rescale a PNG's transparent colour: Pillow cuts 16-bit samples to 8, but not the key."""
    key, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if image.format != "PNG" or key is None or not tiles:
        return None
    return tuple(channel >> 8 for channel in key) if tiles[0].args == "RGB;16B" else None
