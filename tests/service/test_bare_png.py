"""The quick way for bare PNG thumbnails gives what the usual way does, errors included."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from oodguard.errors import ImageError
from oodguard.image_files import BarePng
from oodguard.images import InputSpec, decode
from tests.support.pictures import encode, scene

SIDES = st.sampled_from([1, 12, 16, 33])
SPECS = st.builds(
    InputSpec,
    height=st.sampled_from([12, 16]),
    width=st.just(16),
    decoding=st.sampled_from(
        ["stretch-mixed-2", "crop-bicubic-1", "border-lanczos-1", "squash-nearest-1"]
    ),
    crop=st.sampled_from([1, 0.875, 1.15]),
)
DAMAGE = st.lists(st.tuples(st.integers(-20, 120), st.integers(0, 255)), max_size=1)


def outcome(source, spec):
    try:
        return decode(source, spec).tolist()
    except ImageError as error:
        return str(error)


@settings(max_examples=400)
@given(st.one_of(st.just((16, 16)), st.tuples(SIDES, SIDES)), st.booleans(), SPECS, DAMAGE)
def test_both_ways_agree(size, is_grey, spec, damage):
    data = bytearray(encode(scene(0, size).convert("L" if is_grey else "RGB")))
    assert BarePng.of(bytes(data))
    for at, byte in damage:
        data[at % len(data)] = byte
    assert outcome(bytes(data), spec) == outcome(data, spec)  # A bytearray goes the usual way.


def test_it_gives_the_stored_pixels_and_leaves_metadata_to_the_usual_way():
    image, spec = scene(0, (16, 16)), InputSpec(height=16, width=16)
    assert np.array_equal(decode(encode(image), spec), image)
    (upside_down := image.getexif())[274] = 3
    assert np.array_equal(decode(encode(image, exif=upside_down), spec), np.rot90(image, 2))
