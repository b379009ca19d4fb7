"""Learning what white is in 16-bit files, of which a camera often fills only 10 or 12 bits."""

import random
from contextlib import suppress
from pathlib import Path

import numpy as np

from oodguard.bit_depth import FULL_RANGE
from oodguard.errors import ImageError
from oodguard.formats import SIGNATURE_BYTES, format_of
from oodguard.images import InputSpec, deep_samples
from oodguard.sources import find_photos
from oodguard_training.data.loading import parallel_map
from oodguard_training.progress import say

SAMPLED_FILES = 300
SENSOR_BITS = (8, 10, 12, 14, 16)
# A few hot pixels, or a few files from elsewhere, must not darken all the rest.
HOT_PIXEL_SHARE, ODD_FILE_SHARE = 1e-4, 0.02


def with_white_level(spec: InputSpec, source: Path, given: int | None = None) -> InputSpec:
    """Set the level to `given`, or else to that of the fewest bits that hold the photos."""
    return spec.model_copy(update={"white_level": given or _learn(find_photos(source))})


def _learn(paths: list[Path]) -> int:
    sample = random.Random(0).sample(paths, min(len(paths), SAMPLED_FILES))
    peaks = [peak for peak in parallel_map(_peak, sample) if peak is not None]
    if not peaks:
        return FULL_RANGE
    brightest = np.quantile(peaks, 1 - ODD_FILE_SHARE, method="lower")
    bits = next(bits for bits in SENSOR_BITS if brightest < 2**bits)
    white = (1 << bits) - 1
    if white < FULL_RANGE:
        clipped = sum(peak > white for peak in peaks)
        say(
            f"The 16-bit photos hold {bits}-bit samples, so white is {white}; {clipped} of the "
            f"{len(peaks)} checked are brighter. --white-level sets another."
        )
    return white


def _peak(path: Path) -> float | None:
    with suppress(ImageError, OSError):  # Reading the photos will report it.
        if path.is_file() and _may_be_deep(path) and (samples := deep_samples(path)) is not None:
            return float(np.quantile(samples, 1 - HOT_PIXEL_SHARE, method="lower"))
    return None


def _may_be_deep(path: Path) -> bool:
    with path.open("rb") as file:
        known = format_of(file.read(SIGNATURE_BYTES))
    return known is not None and known.name in ("PNG", "TIFF")
