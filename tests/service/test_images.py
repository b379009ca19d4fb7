import struct
import subprocess
import sys
import threading

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from oodguard import image_files, images
from oodguard.errors import ImageError, ImageTooLargeError, UnsupportedImageError
from oodguard.images import DECODING_RULES, InputSpec, PixelBudget, decode, is_thumbnail, png_of
from tests.support.pictures import encode, png, scene

SPEC = InputSpec(height=32, width=48)
PHOTO = scene(0)
CLEAN = np.asarray(PHOTO.resize((48, 32), Image.Resampling.BICUBIC))
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"]


def distance(first, second):
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize(
    "twin",
    [
        encode(PHOTO, "PNG"),
        encode(PHOTO, "BMP"),
        encode(PHOTO, "TIFF", compression="tiff_lzw"),
        encode(PHOTO, "WEBP", lossless=True),
        encode(PHOTO.convert("RGBA"), "PNG"),
        encode(PHOTO.convert("CMYK"), "TIFF"),
        encode(PHOTO, "PNG", save_all=True, append_images=[scene(1)]),
        encode(PHOTO, "TIFF", save_all=True, append_images=[scene(1)]),
        encode(PHOTO, "WEBP", lossless=True, save_all=True, append_images=[scene(1)]),
        png(
            96,
            64,
            16,
            2,
            [(row * np.uint16(257)).astype(">u2").tobytes() for row in np.array(PHOTO)],
        ),
        PHOTO,
        np.asarray(PHOTO),
    ],
    ids=lambda twin: type(twin).__name__,
)
def test_lossless_twins_give_the_same_pixels(twin):
    assert np.array_equal(decode(twin, SPEC), CLEAN)


@pytest.mark.parametrize(
    "lossy",
    [
        encode(PHOTO, "JPEG", quality=95, progressive=True),
        encode(PHOTO.convert("CMYK"), "JPEG", quality=95),
        encode(PHOTO, "MPO", quality=95, save_all=True, append_images=[scene(1)]),
        encode(PHOTO, "AVIF", quality=90),
        encode(PHOTO, "GIF", save_all=True, append_images=[scene(1)]),
    ],
    ids=["progressive", "cmyk", "mpo", "avif", "gif"],
)
def test_lossy_copies_stay_close(lossy):
    assert distance(decode(lossy, SPEC), CLEAN) < 3


def test_heic_is_read_with_the_extra_and_named_without_it(tmp_path, monkeypatch):
    pillow_heif.from_pillow(PHOTO).save(tmp_path / "photo", quality=95)
    assert distance(decode(tmp_path / "photo", SPEC), CLEAN) < 3
    image_files._heic_reader.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnsupportedImageError, match=r"make install EXTRAS=heic"):
        decode(tmp_path / "photo", SPEC)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse turn
    tagged = PHOTO.copy()
    tagged.info["exif"] = exif.tobytes()
    stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(tagged)))
    exif[0x0112] = orientation
    pixels = decode(encode(stored, format, exif=exif, lossless=True, quality=95), SPEC)
    assert distance(pixels, CLEAN) <= (3 if format in ("JPEG", "AVIF") else 0)


@pytest.mark.parametrize("size", [(96, 64), (67, 131), (40, 40)])
def test_cropping_keeps_what_torchvision_keeps(size):
    from torchvision import transforms

    spec = InputSpec(height=28, width=28, decoding="crop-bilinear-1", crop=0.875)
    expected = transforms.CenterCrop(28)(transforms.Resize(32)(scene(5, size)))
    assert np.abs(decode(scene(5, size), spec) - np.asarray(expected, int)).max() <= 1


def test_broken_exif_does_not_lose_the_photo():
    data = encode(PHOTO, "JPEG", quality=95, exif=b"Exif\0\0nonsense")
    assert distance(decode(data, SPEC), CLEAN) < 3


def test_sixteen_bit_grey_is_scaled():
    grey = np.asarray(PHOTO.convert("L"))
    for format in ("PNG", "TIFF"):
        deep = encode(grey.astype(np.uint16) * 257, format)
        assert np.array_equal(decode(deep, SPEC), decode(encode(grey), SPEC))


def test_palette_images_are_resized_as_colours():
    indexed = PHOTO.quantize(64)
    assert np.array_equal(decode(encode(indexed), SPEC), decode(indexed.convert("RGB"), SPEC))


@pytest.mark.parametrize(
    ("data", "levels"),
    [
        (png(2, 1, 8, 4, [bytes([9, 0, 0, 128])]), [255, 127]),
        (png(2, 1, 8, 3, [b"\0\1"], PLTE=bytes([9] * 3 + [17] * 3), tRNS=b"\0"), [255, 17]),
        (png(2, 1, 4, 0, [b"\x31"], tRNS=b"\0\3"), [255, 17]),
        (png(2, 1, 16, 0, [b"\x09\x01\x11\x11"], tRNS=b"\x09\x01"), [255, 17]),
        (png(2, 1, 16, 2, [b"\x09\x01" * 3 + b"\x11" * 6], tRNS=b"\x09\x01" * 3), [255, 17]),
    ],
    ids=["alpha", "palette", "4-bit key", "16-bit grey key", "16-bit colour key"],
)
def test_transparency_goes_on_white(data, levels):
    pixels = decode(data, InputSpec(height=1, width=2))
    assert pixels.tolist() == [[[level] * 3 for level in levels]]


def test_a_large_jpeg_stays_close_to_its_full_decode_and_its_png_copy(tmp_path):
    scene(2, (2001, 1503)).save(tmp_path / "large.jpg", quality=90)
    opened = Image.open(tmp_path / "large.jpg")
    reduced = decode(tmp_path / "large.jpg", SPEC)
    assert distance(reduced, decode(opened, SPEC)) < 1
    assert opened.size == (2001, 1503)
    assert distance(reduced, np.asarray(opened.resize((48, 32)))) < 1


def claimed_jpeg(width, height, **options):
    """A JPEG header for this size. libjpeg fills what follows the data with grey."""
    data = bytearray(encode(PHOTO, "JPEG", **options))
    frame = data.index(b"\xff\xc2" if options else b"\xff\xc0")
    data[frame + 5 : frame + 9] = struct.pack(">HH", height, width)
    return bytes(data)


@pytest.mark.filterwarnings("error")
def test_a_jpeg_past_the_programs_own_pixel_limit_decodes_the_same(monkeypatch):
    data = encode(scene(2, (2001, 1503)), "JPEG")
    expected = decode(data, SPEC)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_000_000)
    assert np.array_equal(decode(data, SPEC), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "data",
    [claimed_jpeg(16320, 12240), encode(scene(0, (1, 30_000)))],
    ids=["200 MP", "1 x 30,000"],
)
def test_extreme_shapes_decode_in_little_memory(data):
    script = """
import re, sys
from oodguard.images import InputSpec, decode
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
assert decode(sys.stdin.buffer.read(), InputSpec(height=224, width=224)).shape == (224, 224, 3)
print(peak() - before)
"""
    kilobytes = int(subprocess.check_output([sys.executable, "-c", script], input=data))
    assert kilobytes < 24_000


@pytest.mark.parametrize(
    "data",
    [
        png(9000, 9000, 8, 2, []),
        png(50_000, 50_000, 8, 2, []),
        png(1, 70_000, 8, 2, []),
        claimed_jpeg(16320, 12240, progressive=True),
        claimed_jpeg(60_000, 60_000),
    ],
    ids=["81 MP", "bomb", "tall", "progressive", "3,600 MP"],
)
def test_too_many_pixels_are_refused_from_the_header(data):
    with pytest.raises(ImageTooLargeError, match="limit"):
        decode(data, SPEC)


def test_too_many_bytes_are_refused(tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(images.MAX_IMAGE_BYTES + 1)
    with pytest.raises(ImageTooLargeError, match="bytes"):
        decode(tmp_path / "huge.jpg", SPEC)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.9])
def test_cut_short_images_are_refused(format, kept):
    data = encode(scene(3, (400, 300)), format)
    with pytest.raises(ImageError, match="cut short"):
        decode(data[: max(14, int(len(data) * kept))], SPEC)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"%PDF-1.7 and so on", "not an image"),
        (encode(PHOTO, "PPM"), "not an image"),
        (encode(PHOTO.convert("F"), "TIFF"), "floating-point"),
        ("no/such/file.jpg", "No such file"),
        (np.zeros((8, 8, 3)), "float64"),
        (np.zeros((3, 8, 8), np.uint8), r"\[3, 8, 8\]"),
        (None, "NoneType"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_input_is_refused_with_its_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        decode(source, SPEC)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 200), st.integers(0, 255)))
def test_damage_gives_pixels_or_an_image_error(format, edits):
    data = bytearray(encode(scene(4, (24, 16)), format))
    for position, value in edits.items():
        data[position % len(data)] = value
    try:
        pixels = decode(data, SPEC)
    except ImageError:
        return
    assert (pixels.shape, pixels.dtype) == ((32, 48, 3), np.uint8)


def test_the_pixel_budget_holds_back_what_does_not_fit():
    budget, entered = PixelBudget(10), threading.Event()

    def take_six():
        with budget.hold(6):
            entered.set()

    with budget.hold(6), budget.hold(4):
        threading.Thread(target=take_six).start()
        assert not entered.wait(0.1)
    assert entered.wait(30)


def test_the_second_rule_averages_whole_blocks_before_it_interpolates():
    pixels = np.random.default_rng(0).integers(0, 256, (32 * 3, 48 * 2, 3), np.uint8)
    spec = SPEC.model_copy(update={"decoding": "stretch-mixed-2"})
    blocks = pixels.reshape(32, 3, 48, 2, 3).mean(axis=(1, 3))
    assert np.abs(decode(pixels, spec) - blocks).max() <= 0.5


def test_the_second_rule_enlarges_as_the_first_does():
    small, spec = scene(3, (20, 20)), SPEC.model_copy(update={"decoding": "stretch-mixed-2"})
    assert np.array_equal(decode(small, spec), decode(small, SPEC))


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.from_regex(DECODING_RULES, fullmatch=True),
    st.floats(0.3, 1),
)
def test_the_png_of_decoded_pixels_decodes_to_them_again(height, width, decoding, crop):
    spec = InputSpec(height=height, width=width, decoding=decoding, crop=crop)
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    assert np.array_equal(decode(png_of(pixels, spec), spec), pixels)


def test_a_small_file_is_a_thumbnail_only_if_its_picture_is_small_too():
    small, large = (Image.new("1", (side, side)) for side in (64, 4000))
    assert is_thumbnail(encode(small))
    assert is_thumbnail(encode(small.convert("L"), "JPEG"))
    assert len(encode(large)) < 16_384
    assert not any(map(is_thumbnail, [encode(large), encode(small)[:12], encode(small, "GIF")]))
