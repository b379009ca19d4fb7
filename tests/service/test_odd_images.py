"""Deep samples, and files whose pixels are whole but whose surroundings are not."""

import io
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from oodguard.bundle import Bundle
from oodguard.errors import ImageError, UnsupportedImageError
from oodguard.images import InputSpec, decode
from tests.support.pictures import encode, png, scene
from tests.support.processes import ROOT

SPEC = InputSpec(height=64, width=96)
COLOUR = np.asarray(scene(0))
GREY = COLOUR[..., 0]
TRAILERS = {
    "none": b"",
    "zeros": bytes(100_000),
    "panorama": b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data" + np.random.default_rng(0).bytes(50_000),
}
JPEGS = {
    "baseline": {},
    "optimised": {"optimize": True, "subsampling": 0},
    "restarts": {"restart_marker_rows": 1},
    "progressive": {"progressive": True},
}


def tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


def as_rgb(levels):
    return levels if levels.ndim == 3 else np.dstack([levels] * 3)


def deepened(levels, bits):
    """Every low bit is set, so that rounding the wrong way would show."""
    return (levels.astype(np.uint16) << (bits - 8)) | (2 ** (bits - 8) - 1)


def twelve_bit_tiff(levels):
    """tifffile needs a codec to pack 12 bits, so pack them here and correct its tags."""
    bits = np.unpackbits(deepened(levels, 12).astype(">u2").view(np.uint8).reshape(-1, 2), axis=1)
    file = io.BytesIO(tiff(np.packbits(bits[:, 4:]).reshape(len(levels), -1)))
    with tifffile.TiffFile(file, mode="r+b") as written:
        written.pages[0].tags["ImageWidth"].overwrite(levels.shape[1])
        written.pages[0].tags["BitsPerSample"].overwrite(12)
    return file.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", ["<", ">"])
def test_a_tiff_is_read_as_its_tags_say(compression, byteorder):
    options = {"compression": compression, "byteorder": byteorder}
    inverted = tiff(~deepened(GREY, 16), photometric="miniswhite", **options)
    for data in (twelve_bit_tiff(GREY), inverted):
        assert np.array_equal(decode(data, SPEC), as_rgb(GREY))


def test_a_tiff_that_pillow_cannot_read_is_not_called_damaged():
    with pytest.raises(UnsupportedImageError, match="bit depth"):
        decode(tiff(GREY.astype(np.uint64)), SPEC)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
def test_the_white_level_holds_for_every_container(levels, bits):
    samples, spec = deepened(levels, bits), SPEC.model_copy(update={"white_level": 2**bits - 1})
    options = [
        {},
        {"byteorder": ">"},
        {"compression": "zlib", "predictor": True},
        {"tile": (16, 16)},
    ]
    for source in (samples, encode(levels), *(tiff(samples, **each) for each in options)):
        assert np.array_equal(decode(source, spec), as_rgb(levels))


@pytest.mark.parametrize("colour_type", [0, 2, 4, 6])
def test_the_white_level_holds_for_every_kind_of_png(colour_type):
    levels = COLOUR if colour_type & 2 else GREY
    opaque = [np.full_like(GREY, 65_535, np.uint16)] if colour_type & 4 else []
    samples = np.dstack([deepened(levels, 12), *opaque]).astype(">u2")
    data = png(96, 64, 16, colour_type, [row.tobytes() for row in samples])
    spec = SPEC.model_copy(update={"white_level": 4095})
    assert np.array_equal(decode(data, spec), as_rgb(levels))


def test_samples_above_the_white_level_are_white():
    spec = InputSpec(height=1, width=3, white_level=4095)
    assert decode(np.array([[16, 4096, 65535]], np.uint16), spec)[0, :, 0].tolist() == [1, 255, 255]


def test_a_stored_bundle_keeps_its_decoding_even_when_written_again(tmp_path):
    stored = shutil.copytree(ROOT / "tests/fixtures/format-1/models/first", tmp_path / "first")
    manifest = Bundle.open(stored).manifest
    (stored / "manifest.json").write_text(json.dumps(manifest.model_dump(mode="json")))
    white = np.full((8, 8), 255, np.uint8)
    for spec in (manifest.input, Bundle.open(stored).manifest.input):
        assert decode(twelve_bit_tiff(white), spec).max() == 15
        assert decode(tiff(deepened(white, 16), photometric="miniswhite"), spec).min() == 255


@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("size", [(150, 100), (4000, 600)])
def test_a_jpeg_needs_its_pixels_but_no_end_marker(size, kind, trailer):
    whole = encode(scene(1, size), "JPEG", **JPEGS[kind])
    assert np.array_equal(decode(whole[:-2] + TRAILERS[trailer], SPEC), decode(whole, SPEC))
    with pytest.raises(ImageError, match="cut short"):
        decode(whole[: len(whole) * 3 // 4] + TRAILERS[trailer], SPEC)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_cut_at_any_byte_is_refused_or_whole(kind):
    noise = np.random.default_rng(0).integers(0, 256, (32, 16, 3), np.uint8)
    whole = encode(noise, "JPEG", quality=60, **JPEGS[kind])
    for end in range(whole.index(b"\xff\xda"), len(whole) - 2):
        try:
            pixels = decode(whole[:end], SPEC)
        except ImageError:
            continue
        assert np.array_equal(pixels, decode(whole, SPEC)), end


@pytest.mark.parametrize("after_pixels", [False, True])
def test_a_png_with_large_xmp_is_read_and_turned(after_pixels):
    xmp = '<x:xmpmeta tiff:Orientation="3">' + "<rdf:li>ancestor</rdf:li>" * 200_000
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    text.chunks = [(*text.chunks[0][:2], after_pixels)]
    data = encode(COLOUR, pnginfo=text)
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(data)).load()
    assert np.array_equal(decode(data, SPEC), COLOUR[::-1, ::-1])
    with pytest.raises(ImageError, match="cut short"):
        decode(data[: data.index(b"IDAT") + 500], SPEC)


def test_a_png_with_a_large_colour_profile_is_read():
    assert np.array_equal(decode(encode(COLOUR, icc_profile=bytes(3_000_000)), SPEC), COLOUR)
