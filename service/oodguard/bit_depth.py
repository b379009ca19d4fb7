"""Images with more than 8 bits a sample, and the sample that counts as white in them."""

import io
import sys
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin

FULL_RANGE = 65_535
WHITE_IS_ZERO = 0
OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Samples = NDArray[np.uint16]


def to_8_bits(samples: Samples, white: int) -> NDArray[np.uint8]:
    """Divide 0 to `white` into 256 even steps. Anything brighter is white too."""
    levels = np.minimum(np.arange(FULL_RANGE + 1) * 256 // (white + 1), 255).astype(np.uint8)
    return levels[samples]


def grey_levels(image: Image.Image, white: int | None) -> NDArray[np.uint8]:
    """With no `white`, take the top 8 of 16 bits, whatever a TIFF declares."""
    samples = np.asarray(image)
    tags: Any = getattr(image, "tag_v2", {}) if white else {}
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    levels = to_8_bits(samples, min(white or FULL_RANGE, 2**bits - 1))
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        np.invert(levels, out=levels)
    if "transparency" in image.info:
        levels[samples == image.info["transparency"]] = 255
    return levels


def is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow, which has yet to load this file, will drop half of each colour sample."""
    if image.mode not in ("RGB", "RGBA") or not (tiles := getattr(image, "tile", None)):
        return False
    return image.format in ("PNG", "TIFF") and ";16" in _raw_mode(tiles[0])


def colour_samples(image: Image.Image) -> Samples:
    """All 16 bits of red, green and blue. Read in the other byte order, Pillow keeps the rest."""
    file = cast(io.BytesIO, cast(ImageFile.ImageFile, image).fp)
    file.seek(0)
    with Image.open(io.BytesIO(file.read()), formats=("PNG", "TIFF")) as twin:
        # Grey with alpha has no mode for the other order, but its second byte can pass for green.
        is_grey = _raw_mode(twin.tile[0]).startswith("LA")
        twin.tile = [_read_as(tile, "RGBA" if is_grey else None) for tile in twin.tile]
        low = np.asarray(twin)[..., slice(1, 2) if is_grey else slice(3)]
    samples = np.asarray(image)[..., :3].astype(np.uint16)
    samples <<= 8
    samples |= low
    return samples


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _read_as(tile: Any, mode: str | None) -> Any:
    mode = mode or _raw_mode(tile)[:-1] + OTHER_BYTE_ORDER[_raw_mode(tile)[-1]]
    return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
